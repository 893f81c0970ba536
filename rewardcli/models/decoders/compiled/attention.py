"""Attention over a shared prefix and a row's own keys, and layer normalisation."""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np

from rewardcli.models.decoders.base import Indices
from rewardcli.models.decoders.compiled.linear import Floats
from rewardcli.models.decoders.compiled.simd import (
    exp,
    fma,
    inlined,
    item,
    kernel,
    load,
    prefetch,
    signed,
    splat,
    store,
    total,
)

LANES = 8
_LINE = 16  # floats in a cache line


@cache
def attention_kernel(width: int) -> Callable[[Floats, Floats, Indices, Floats, Floats], None]:
    """Compiled for one head width, so that a whole head stays in registers."""
    scale = width**-0.5

    @kernel
    def attend(qkv: Floats, cache: Floats, spans: Indices, scratch: Floats, out: Floats) -> None:
        """cache is [2, heads, slots, width]; scratch has a row of scores for each thread.

        A span is (row of qkv, first shared slot, shared slots, first own slot, own slots). The
        query's key and value go into its last own slot. The spans of one text stand together,
        so its shared keys come from memory once.
        """
        heads, slots, count = cache.shape[1], cache.shape[2], len(spans)
        values = heads * slots * width
        for task in numba.prange(heads * count):
            head, i = divmod(signed(task), count)
            source = spans[i, 0] * qkv.shape[1] + (heads + head) * width
            slot = (head * slots + spans[i, 3] + spans[i, 4] - 1) * width
            store(cache, slot, load(qkv, source, width))
            store(cache, values + slot, load(qkv, source + heads * width, width))

        threads = len(scratch)
        for thread in numba.prange(threads):
            mine = signed(thread)
            scores = mine * scratch.shape[1]
            for task in range(
                heads * count * mine // threads, heads * count * (mine + 1) // threads
            ):
                head, i = divmod(task, count)
                row, shared, own = spans[i, 0], spans[i, 2], spans[i, 4]
                shared_at = (head * slots + spans[i, 1]) * width
                own_at = (head * slots + spans[i, 3]) * width
                next_at = (head * slots + spans[min(i + 1, count - 1), 3]) * width
                query = load(qkv, row * qkv.shape[1] + head * width, width) * scale

                top = np.float32(-np.inf)
                for at, n, first in ((shared_at, shared, 0), (own_at, own, shared)):
                    for j in range(n):
                        for line in range(0, width, _LINE):
                            prefetch(cache, values + at + j * width + line)
                        score = total(query * load(cache, at + j * width, width))
                        store(scratch, scores + first + j, splat(score, 1))
                        top = max(top, score)
                weight = _exponentiate(scratch, scores, shared + own, top)

                mixed = splat(0.0, width)
                for j in range(shared):
                    value = load(cache, values + shared_at + j * width, width)
                    mixed = fma(item(scratch, scores + j), value, mixed)
                for j in range(own):
                    for line in range(0, width, _LINE):
                        prefetch(cache, next_at + j * width + line)
                    value = load(cache, values + own_at + j * width, width)
                    mixed = fma(item(scratch, scores + shared + j), value, mixed)
                store(out, row * out.shape[1] + head * width, mixed / weight)

    return attend


@inlined
def _exponentiate(scores: Floats, start: int, count: int, top: np.float32) -> np.float32:
    """In place; returns their sum."""
    store(scores, start + count, splat(-np.inf, LANES))
    sums = splat(0.0, LANES)
    for at in range(start, start + count, LANES):
        weights = exp(load(scores, at, LANES) - top)
        store(scores, at, weights)
        sums = sums + weights
    weight: np.float32 = total(sums)
    return weight


@kernel
def layer_norm(x: Floats, weight: Floats, bias: Floats, eps: float, out: Floats) -> None:
    """Over the first len(weight) columns, a multiple of LANES."""
    width = len(weight)
    for row in numba.prange(len(x)):
        at = signed(row) * x.shape[1]
        sums = squares = splat(0.0, LANES)
        for i in range(0, width, LANES):
            sums = sums + load(x, at + i, LANES)
        mean = total(sums) / width
        for i in range(0, width, LANES):
            centred = load(x, at + i, LANES) - mean
            squares = fma(centred, centred, squares)
        factor = 1 / np.sqrt(total(squares) / width + eps)
        for i in range(0, width, LANES):
            normed = (load(x, at + i, LANES) - mean) * factor
            store(out, at + i, fma(normed, load(weight, i, LANES), load(bias, i, LANES)))
