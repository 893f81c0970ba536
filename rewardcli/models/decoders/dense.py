"""Batched, cached decoding in plain torch: the path for GPUs and for small jobs."""

from abc import abstractmethod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rewardcli.models.decoders.base import LOGIT_COPIES, Decoder, Rows, Runtime
from rewardcli.models.transformer import Transformer


class DenseCache:
    """Keys and values for every row and position: [rows, heads, N, head width] a layer."""

    def __init__(self) -> None:
        self.reset(0, 0)

    def reset(self, rows: int, length: int) -> None:
        self._shape = rows, length
        self._layers: dict[int, list[Tensor]] = {}
        self.position = 0
        self.copy_to: tuple[Tensor, Tensor] | None = None
        """While prefilling: the rows to fill, and the place in the batch of each one's block."""

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new keys and values; return all that their queries may attend to."""
        if layer not in self._layers:
            rows, length = self._shape
            self._layers[layer] = [
                t.new_empty(rows, t.shape[1], length, t.shape[3]) for t in (key, value)
            ]
        keys, values = self._layers[layer]
        if self.copy_to is not None:
            rows_to_fill, source = self.copy_to
            keys[rows_to_fill, :, : key.shape[2]] = key[source]
            values[rows_to_fill, :, : key.shape[2]] = value[source]
            return key, value
        live, stop = len(key), self.position + 1
        keys[:live, :, self.position : stop] = key
        values[:live, :, self.position : stop] = value
        return keys[:live, :, :stop], values[:live, :, :stop]


class DenseDecoder(Decoder):
    """All live rows stand at one position, so no padding or mask is needed."""

    def __init__(self, device: torch.device, token_bytes: int, model_rows: int) -> None:
        self.device = device
        self._token_bytes, self._model_rows = token_bytes, model_rows
        self._cache = DenseCache()

    @abstractmethod
    def _run_prefix(self, ids: Tensor) -> None: ...

    @abstractmethod
    def _run_step(self, ids: Tensor) -> Tensor: ...

    def row_bytes(self, block_size: int, rows_per_block: int) -> int:
        return block_size * self._token_bytes + LOGIT_COPIES * 4 * self._model_rows

    def prefill(self, blocks: Tensor, rows: Rows) -> None:
        cache = self._cache
        cache.reset(len(rows.block), blocks.shape[1] - 1)
        for group, lengths in rows.prefixes(1024 if self.device.type == "cpu" else 32768):
            places, sources = np.nonzero(rows.block[:, None] == group)
            cache.copy_to = self._tensor(places), self._tensor(sources)
            self._run_prefix(blocks[self._tensor(group), : int(lengths[0])])
        cache.copy_to = None

    def step(self, tokens: Tensor, position: int) -> Tensor:
        self._cache.position = position
        return self._run_step(tokens[:, None])

    def _tensor(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices).to(self.device)


class TorchDecoder(DenseDecoder):
    def __init__(self, gpt: Transformer, runtime: Runtime) -> None:
        spec = gpt.spec
        token_bytes = 2 * spec.layers * spec.width * runtime.dtype.itemsize
        super().__init__(runtime.device, token_bytes, spec.vocab_size)
        self._gpt = gpt.to(runtime.device, runtime.dtype)

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = self._cache.update(layer, key, value)
        return F.scaled_dot_product_attention(query, key, value, is_causal=query.shape[2] > 1)

    def _run_prefix(self, ids: Tensor) -> None:
        self._gpt.features(ids, 0, self._attend)

    def _run_step(self, ids: Tensor) -> Tensor:
        return self._gpt.head(self._gpt.features(ids, self._cache.position, self._attend)[:, 0])


def gpt_decoder(gpt: Transformer, runtime: Runtime) -> Decoder:
    if runtime.kernel == "compiled" and gpt.spec.width % 8 == 0:  # its norm takes 8 at a time
        from rewardcli.models.decoders.compiled.decoder import (
            CompiledDecoder,  # numba is slow to import
        )

        return CompiledDecoder(gpt)
    return TorchDecoder(gpt, runtime)
