"""Batched, cached decoding in plain torch: the path for GPUs and for small jobs."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rewardcli.models.decoders.base import (
    Decoder,
    Indices,
    Passage,
    Rows,
    kernel_failure,
    read_padded,
)
from rewardcli.models.runtime import Runtime
from rewardcli.models.transformer import Transformer


class DenseCache:
    """Keys and values for every row and column: [rows, heads, columns, head width] a layer."""

    def __init__(self) -> None:
        self.reset(0, 0, None)

    def reset(self, rows: int, columns: int, shift: Tensor | None) -> None:
        self._shape = rows, columns
        self._layers: dict[int, list[Tensor]] = {}
        self.shift = shift
        self.column = self.first = 0
        self.copy_to: tuple[Tensor, Tensor] | None = None
        """While prefilling: the rows to fill, and the place in the batch of each one's text."""

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new keys and values, and return all that their queries may attend to."""
        if layer not in self._layers:
            rows, columns = self._shape
            # A mask does not hide NaN, so the padding before a shifted row must hold numbers.
            make = key.new_empty if self.shift is None else key.new_zeros
            self._layers[layer] = [
                make((rows, t.shape[1], columns, t.shape[3])) for t in (key, value)
            ]
        keys, values = self._layers[layer]
        if self.copy_to is not None:
            self._fill(keys, key, *self.copy_to)
            self._fill(values, value, *self.copy_to)
            return key, value
        live, stop = slice(self.first, self.first + len(key)), self.column + 1
        keys[live, :, self.column : stop] = key
        values[live, :, self.column : stop] = value
        return keys[live, :, :stop], values[live, :, :stop]

    def _fill(self, stored: Tensor, new: Tensor, rows: Tensor, sources: Tensor) -> None:
        length = new.shape[2]
        if self.shift is None:
            stored[rows, :, :length] = new[sources]
            return
        # A text may be longer than the row needs. The surplus is overwritten before it is read.
        columns = self.shift[rows, None] + torch.arange(length, device=new.device)
        columns = columns.clamp(max=stored.shape[2] - 1)
        stored[rows[:, None], :, columns] = new[sources].transpose(1, 2)

    def move(self, sources: Tensor, targets: Tensor) -> None:
        for pair in self._layers.values():
            for stored in pair:
                stored[targets, :, : self.column + 1] = stored[sources, :, : self.column + 1]
        if self.shift is not None:
            self.shift[targets] = self.shift[sources]


class DenseDecoder(Decoder):
    """Rows are padded on the left. Where none is shifted, there is no padding and no mask."""

    def __init__(self, device: torch.device, token_bytes: int) -> None:
        self.device, self._token_bytes = device, token_bytes
        self._cache = DenseCache()

    @abstractmethod
    def _run_prefix(self, ids: Tensor) -> None: ...

    @abstractmethod
    def _run_step(self, ids: Tensor, positions: Tensor | None, visible: Tensor | None) -> Tensor:
        """`ids` is [rows, 1]. Shifted rows come with positions [rows, 1] and a mask of columns."""

    def cache_bytes(self, columns: int, tokens: float) -> float:
        return columns * self._token_bytes

    def prefill(self, texts: Tensor, rows: Rows) -> None:
        cache = self._cache
        shift = None if rows.shift is None else self._tensor(rows.shift.copy())
        cache.reset(len(rows.text), texts.shape[1] - 1, shift)
        for group, lengths in rows.prefixes(1024 if self.device.type == "cpu" else 32768):
            places, sources = np.nonzero(rows.text[:, None] == group)
            cache.copy_to = self._tensor(places), self._tensor(sources)
            self._run_prefix(texts[self._tensor(group), : int(lengths[0])])
            rows.on_read(int(lengths.sum()))
        cache.copy_to = None

    def step(self, tokens: Tensor, column: int, first: int = 0) -> Tensor:
        cache = self._cache
        cache.column, cache.first = column, first
        if cache.shift is None:
            return self._run_step(tokens[:, None], None, None)
        shift = cache.shift[first : first + len(tokens), None]
        visible = torch.arange(column + 1, device=self.device) >= shift
        return self._run_step(tokens[:, None], column - shift, visible)

    def move(self, sources: Indices, targets: Indices) -> None:
        self._cache.move(self._tensor(sources), self._tensor(targets))

    def release(self) -> None:
        self._cache.reset(0, 0, None)

    def _tensor(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self.device)


class TorchDecoder(DenseDecoder):
    def __init__(self, gpt: Transformer, runtime: Runtime) -> None:
        spec = gpt.spec
        token_bytes = spec.layers * sum(spec.qkv_widths[1:]) * runtime.dtype.itemsize
        super().__init__(runtime.device, token_bytes)
        self.vocab_size, self.context = spec.vocab_size, spec.context
        self._gpt, self._dtype = gpt.to(runtime.device, runtime.dtype), runtime.dtype

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._gpt = Transformer.copied(self._gpt.spec, weights).to(self.device, self._dtype)

    def read(self, passages: Sequence[Passage]) -> Iterator[Tensor]:
        def logits_at(ids: Tensor, places: Tensor) -> Tensor:
            return self._gpt.head(self._gpt.features(ids).flatten(0, 1)[places])

        return read_padded(passages, logits_at, self)

    def _run_prefix(self, ids: Tensor) -> None:
        self._gpt.features(ids, 0, self._cache.update)

    def _run_step(self, ids: Tensor, positions: Tensor | None, visible: Tensor | None) -> Tensor:
        start = self._cache.column if positions is None else positions
        return self._gpt.head(self._gpt.features(ids, start, self._cache.update, visible)[:, 0])


def gpt_decoder(gpt: Transformer, runtime: Runtime) -> Decoder:
    notes: tuple[str, ...] = ()
    # The compiled norm takes 8 numbers at a time.
    if runtime.kernel == "compiled" and gpt.spec.width % 8 == 0:
        try:
            from rewardcli.models.decoders.compiled.decoder import CompiledDecoder  # slow to import

            compiled = CompiledDecoder(gpt, runtime)
            compiled.compile()
            return compiled
        except Exception as error:  # numba and LLVM fail in many ways, and torch can always do it
            notes = (kernel_failure(error),)
    decoder = TorchDecoder(gpt, runtime)
    decoder.notes = notes
    return decoder
