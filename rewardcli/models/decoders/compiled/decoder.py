"""Decoding and reading on the compiled kernels, with keys shared between rows."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rewardcli.models.decoders.base import Decoder, Indices, Passage, Rows
from rewardcli.models.decoders.compiled.attention import Cache
from rewardcli.models.decoders.compiled.linear import Floats, aligned, padded
from rewardcli.models.decoders.compiled.operations import CompiledOperations
from rewardcli.models.decoders.compiled.simd import HAS_FLOAT16, HAS_INT16
from rewardcli.models.runtime import Runtime
from rewardcli.models.transformer import Transformer

_PREFILL_TOKENS = 768
_LARGEST_FLOAT16 = 65504.0


class CompiledDecoder(Decoder):
    """The cache holds each text's keys once, and each row's own keys from its start on."""

    device, kernel = torch.device("cpu"), "compiled"
    is_batch_invariant = True

    def __init__(self, gpt: Transformer, runtime: Runtime) -> None:
        self.products = runtime.products if HAS_INT16 else None
        if runtime.kv_cache and HAS_FLOAT16 and _fits_float16(gpt):
            self.kv_cache = runtime.kv_cache
        self._spec, self._ops = gpt.spec, CompiledOperations(gpt, bool(self.products))
        self.vocab_size, self.context = gpt.spec.vocab_size, gpt.spec.context

    def compile(self) -> None:
        """Run every kernel once, so that any failure comes now."""
        list(self.read([Passage(np.zeros(1, np.int64))]))

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self.products = self.kv_cache = None  # only the old weights were shown to suit them
        self._ops.pack(Transformer.copied(self._spec, weights).to("cpu"), is_int16=False)

    def cache_bytes(self, columns: int, tokens: float) -> float:
        spec = self._spec
        activations = 2 * spec.width + spec.qkv_widths[0] + sum(spec.qkv_widths) + spec.hidden
        cached = tokens * spec.layers * sum(spec.qkv_widths[1:])
        return (2 if self.kv_cache else 4) * cached + 4 * activations

    def _new_cache(self, slots: int) -> Cache:
        spec = self._spec
        shape = spec.layers, 2, spec.kv_heads, slots, spec.head_width
        if not self.kv_cache:
            return self._ops.buffer("cache", *shape)
        return self._ops.buffer("cache", math.prod(shape) // 2).view(np.uint16).reshape(shape)

    def prefill(self, texts: Tensor, rows: Rows) -> None:
        spec, (count, columns) = self._spec, texts.shape
        self._shift = np.zeros_like(rows.start) if rows.shift is None else rows.shift.copy()
        groups = list(rows.prefixes(_PREFILL_TOKENS))
        sizes = np.concatenate([np.zeros(count, np.int64), columns - 1 - self._shift - rows.start])
        for group, lengths in groups:
            sizes[group] = lengths
        first_slot = np.cumsum(sizes) - sizes  # of each text, then of each row

        self._cache = self._new_cache(int(sizes.sum()))
        self._logits = self._ops.buffer("logits", len(rows.text), padded(spec.vocab_size))
        for group, lengths in groups:
            text = np.repeat(group, lengths)
            position = np.concatenate([np.arange(n) for n in lengths])
            none = np.zeros_like(text)
            spans = np.stack([np.arange(len(text)), none, none, first_slot[text], position + 1], 1)
            self._ops.run(
                texts.numpy()[text, position], position, spans, self._cache, keys_only=True
            )
            rows.on_read(len(text))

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
        features = self._ops.run(tokens.numpy(), positions, spans, self._cache)
        return self._ops.head(features, self._logits[:live])

    def move(self, sources: Indices, targets: Indices) -> None:
        place = np.arange(len(self._spans))
        place[sources], place[targets] = targets, sources
        self._spans[:, 0] = place[self._spans[:, 0]]
        self._shift[targets] = self._shift[sources]

    def release(self) -> None:
        """The buffers are kept for the next batch."""

    def read(self, passages: Sequence[Passage]) -> Iterator[Tensor]:
        for features in self._features(passages):
            for start in range(0, len(features), self.chunk_tokens):
                chunk = features[start : start + self.chunk_tokens]
                logits = aligned(len(chunk), padded(self.vocab_size))  # the caller may keep it
                yield self._ops.head(chunk, logits)

    def _features(self, passages: Sequence[Passage]) -> Iterator[Floats]:
        """Each distinct token is run once, and its keys go in the slot of the same number."""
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
        cache = self._new_cache(len(ids))
        for part in np.array_split(slot, -(-len(ids) // _PREFILL_TOKENS)):
            is_wanted = positions[part] >= first[owner[part]]
            spans[part, 0] -= part[0]
            yield self._ops.run(
                ids[part], positions[part], spans[part], cache, keys_only=not is_wanted.any()
            )[is_wanted]


def _fits_float16(gpt: Transformer) -> bool:
    """Whether no input at all can make a key or a value overflow.

    A norm's output, before its gain and bias, is a vector no longer than sqrt(width). So the
    Cauchy-Schwarz inequality bounds each key and value from the weights alone.
    """
    spec, weights, zero = gpt.spec, gpt.weights, torch.zeros(1)
    queries, keys, _ = spec.qkv_widths
    turning = math.sqrt(2) * (spec.rotary_scaling.gain if spec.rotary_scaling else 1)
    for layer in (f"h.{i}" for i in range(spec.layers)):
        matrix = weights[f"{layer}.attn.c_attn.weight"][queries:]
        offset = weights.get(f"{layer}.attn.c_attn.bias", zero.expand(queries + 2 * keys))[queries:]
        offset = offset + matrix @ weights.get(f"{layer}.ln_1.bias", zero.expand(spec.width))
        lengths = (matrix * weights[f"{layer}.ln_1.weight"]).norm(dim=1)
        key, value = (math.sqrt(spec.width) * lengths + offset.abs()).chunk(2)
        if spec.qk_norm:
            key = math.sqrt(spec.head_width) * weights[f"{layer}.attn.k_norm.weight"].abs()
        if not (turning * key.max() < _LARGEST_FLOAT16 and value.max() < _LARGEST_FLOAT16):
            return False
    return True
