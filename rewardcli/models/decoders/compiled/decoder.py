"""Our transformer on the compiled kernels."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from rewardcli.models.decoders.base import Decoder, Indices, Passage, Rows
from rewardcli.models.decoders.compiled import linear
from rewardcli.models.decoders.compiled.attention import LANES, attention_kernel, layer_norm
from rewardcli.models.decoders.compiled.linear import Floats, Linear, aligned, padded
from rewardcli.models.transformer import Transformer, rotate

_PREFILL_TOKENS = 768


def share_threads() -> int:
    """Give numba as many threads as torch has. Starting numba's pool can reset torch's count."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)
    return int(numba.get_num_threads())


class CompiledDecoder(Decoder):
    """The cache holds each text's keys once, and each row's own keys from its start on."""

    device = torch.device("cpu")

    def __init__(self, gpt: Transformer) -> None:
        self._spec = spec = gpt.spec
        self._threads = share_threads()
        self._attend = attention_kernel(spec.head_width)
        self._gelu = linear.GELU_TANH if spec.gelu == "tanh" else linear.GELU
        self._rotation = spec.rotation() if spec.rotary_base else None
        self.vocab_size, self.context = spec.vocab_size, spec.context
        self._buffers: dict[str, Floats] = {}
        self._pack(gpt)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._pack(Transformer(self._spec, weights).with_weights(weights).to("cpu"))

    def _pack(self, gpt: Transformer) -> None:
        self._norms: dict[str, tuple[Floats, Floats]] = {}
        self._linears: dict[str, Linear] = {}
        self._tables: dict[str, Floats] = {}
        weights = {name: tensor.contiguous().numpy() for name, tensor in gpt.weights.items()}
        for name in (key.removesuffix(".weight") for key in weights if key.endswith(".weight")):
            weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
            if name in ("wte", "wpe"):
                self._tables[name] = weight
            elif weight.ndim == 1:
                self._norms[name] = weight, np.zeros_like(weight) if bias is None else bias
            else:
                self._linears[name] = Linear(weight, bias)

    def _buffer(self, name: str, *shape: int) -> Floats:
        """Kept between calls: fresh memory costs a page fault for each page."""
        count = math.prod(shape)
        if len(self._buffers.get(name, ())) < count:
            self._buffers.pop(name, None)
            self._buffers[name] = aligned(count + count // 8)
        return self._buffers[name][:count].reshape(shape)

    def cache_bytes(self, columns: int, tokens: float) -> float:
        spec = self._spec
        return 4 * (tokens * 2 * spec.layers * spec.width + 6 * spec.width + spec.hidden)

    def prefill(self, texts: Tensor, rows: Rows) -> None:
        spec, (count, columns) = self._spec, texts.shape
        self._shift = np.zeros_like(rows.start) if rows.shift is None else rows.shift.copy()
        groups = list(rows.prefixes(_PREFILL_TOKENS))
        sizes = np.concatenate([np.zeros(count, np.int64), columns - 1 - self._shift - rows.start])
        for group, lengths in groups:
            sizes[group] = lengths
        first_slot = np.cumsum(sizes) - sizes  # of each text, then of each row

        shape = spec.layers, 2, spec.heads, int(sizes.sum()), spec.head_width
        self._cache = self._buffer("cache", *shape)
        self._logits = self._buffer("logits", len(rows.text), padded(spec.vocab_size))
        for group, lengths in groups:
            text = np.repeat(group, lengths)
            position = np.concatenate([np.arange(n) for n in lengths])
            none = np.zeros_like(text)
            spans = np.stack([np.arange(len(text)), none, none, first_slot[text], position + 1], 1)
            self._run(texts.numpy()[text, position], position, spans, self._cache, keys_only=True)

        shared, own = first_slot[rows.text], first_slot[count:]
        owned = 1 - rows.start - self._shift  # in column 0; a step adds its column
        spans = np.stack([np.arange(len(own)), shared, rows.start, own, owned], 1)
        self._spans = spans[np.argsort(rows.text, kind="stable")]

    def step(self, tokens: Tensor, column: int, first: int = 0) -> Tensor:
        live, places = len(tokens), self._spans[:, 0]
        spans = self._spans[(first <= places) & (places < first + live)]
        spans[:, 0] -= first
        spans[:, 4] += column
        positions = column - self._shift[first : first + live]
        features = self._run(tokens.numpy(), positions, spans, self._cache)
        self._linears["lm_head"](features, self._logits[:live])
        return torch.from_numpy(self._logits[:live, : self._spec.vocab_size])

    def move(self, sources: Indices, targets: Indices) -> None:
        place = np.arange(len(self._spans))
        place[sources], place[targets] = targets, sources
        self._spans[:, 0] = place[self._spans[:, 0]]
        self._shift[targets] = self._shift[sources]

    def release(self) -> None:
        """The buffers are kept for the next batch."""

    def read(self, passages: Sequence[Passage]) -> Iterator[Tensor]:
        """Each distinct token is run once, and its keys go in the slot of the same number."""
        spec = self._spec
        shared, parent, first = np.array([(p.shared, p.parent, p.first) for p in passages]).T
        sizes = np.array([len(passage.ids) for passage in passages]) - shared
        first_slot = np.cumsum(sizes) - sizes
        ids = np.concatenate([passage.ids[passage.shared :] for passage in passages])
        slot, owner = np.arange(len(ids)), np.repeat(np.arange(len(passages)), sizes)
        own = slot - first_slot[owner]
        positions = shared[owner] + own
        spans = np.stack(
            [slot, first_slot[parent[owner]], shared[owner], first_slot[owner], own + 1], 1
        )
        cache = self._buffer("cache", spec.layers, 2, spec.heads, len(ids), spec.head_width)
        for part in np.array_split(slot, -(-len(ids) // _PREFILL_TOKENS)):
            is_wanted = positions[part] >= first[owner[part]]
            spans[part, 0] -= part[0]
            features = self._run(
                ids[part], positions[part], spans[part], cache, keys_only=not is_wanted.any()
            )[is_wanted]
            for start in range(0, len(features), self.chunk_tokens):
                chunk = features[start : start + self.chunk_tokens]
                logits = aligned(len(chunk), padded(spec.vocab_size))  # the caller may keep it
                self._linears["lm_head"](chunk, logits)
                yield torch.from_numpy(logits[:, : spec.vocab_size])

    def _run(
        self,
        ids: Indices,
        positions: Indices,
        spans: Indices,
        cache: Floats,
        keys_only: bool = False,
    ) -> Floats:
        spec, linears, norms = self._spec, self._linears, self._norms
        widths = {"qkv": 3 * spec.width, "hidden": spec.hidden, "x": spec.width, "y": spec.width}
        qkv, hidden, x, y = (self._buffer(name, len(ids), padded(n)) for name, n in widths.items())
        scores = self._buffer("scores", self._threads, padded(spec.context + LANES))
        x[:, : spec.width] = self._tables["wte"][ids]
        if self._rotation is None:
            x[:, : spec.width] += self._tables["wpe"][positions]
        for i in range(spec.layers):
            layer_norm(x, *norms[f"h.{i}.ln_1"], spec.eps, y)
            linears[f"h.{i}.attn.c_attn"](y, qkv)
            if self._rotation is not None:
                qk = torch.from_numpy(qkv)[:, : 2 * spec.width].view(len(ids), 2 * spec.heads, -1)
                qk.copy_(rotate(qk, *(table[positions, None] for table in self._rotation)))
            self._attend(qkv, cache[i], spans, scores, y)
            if keys_only and i == spec.layers - 1:
                return y
            linears[f"h.{i}.attn.c_proj"](y, x, linear.ADD)
            layer_norm(x, *norms[f"h.{i}.ln_2"], spec.eps, y)
            linears[f"h.{i}.mlp.c_fc"](y, hidden, self._gelu)
            linears[f"h.{i}.mlp.c_proj"](hidden, x, linear.ADD)
        layer_norm(x, *norms["ln_f"], spec.eps, y)
        return y
