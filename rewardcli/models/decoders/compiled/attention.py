"""Attention over a shared prefix and a row's own keys, in a float32 or a float16 KV cache."""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np
from numpy.typing import NDArray

from rewardcli.models.decoders.base import Indices
from rewardcli.models.decoders.compiled.linear import Floats
from rewardcli.models.decoders.compiled.simd import (
    LANES,
    dot,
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

Cache = Floats | NDArray[np.uint16]  # numba has no float16 arrays, so uint16 holds their bits

_LINE_BYTES = 64


@cache
def attention_kernel(
    width: int, is_half: bool
) -> Callable[[Floats, int, Cache, Indices, Floats, Floats], None]:
    """Compiled for one head width, so that a whole head stays in registers."""
    scale = width**-0.5
    line = _LINE_BYTES // (2 if is_half else 4)
    lines = -(-width // (2 * line))  # of keys, and of values, to fetch with each one that is used

    @kernel
    def attend(
        qkv: Floats, group: int, cache: Cache, spans: Indices, scratch: Floats, out: Floats
    ) -> None:
        """cache is [2, KV heads, slots, width]; scratch has a row of scores for each thread.

        A span is (row of qkv, first shared slot, shared slots, first own slot, own slots). The
        query's key and value go into its last own slot. The spans of one text stand together, and
        so do the `group` query heads of one KV head, so each key comes from memory once.
        """
        heads, slots, count = cache.shape[1], cache.shape[2], len(spans)
        values = heads * slots * width
        for task in numba.prange(heads * count):
            head, i = divmod(signed(task), count)
            source = spans[i, 0] * qkv.shape[1] + (heads * group + head) * width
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
                # The next task's own keys and values are fetched at an even pace during this one.
                next_head, next_i = divmod(task + 1, count)
                ahead = (next_head * slots + spans[next_i, 3]) * width
                pace = min(
                    spans[next_i, 4] * width // (2 * group * (shared + own)) + 1, lines * line
                )

                for column in range(head * group * width, (head + 1) * group * width, width):
                    query = load(qkv, row * qkv.shape[1] + column, width) * scale
                    top = np.float32(-np.inf)
                    for at, n, first in ((shared_at, shared, 0), (own_at, own, shared)):
                        for j in range(n):
                            _fetch(cache, ahead, values, lines, line)
                            ahead += pace
                            key = load(cache, at + j * width, width)
                            # float32 keeps the rounding that stored datasets were made with.
                            score = dot(query, key) if is_half else total(query * key)
                            store(scratch, scores + first + j, splat(score, 1))
                            top = max(top, score)
                    weight = _exponentiate(scratch, scores, shared + own, top)

                    mixed = splat(0.0, width)
                    for at, n, first in ((shared_at, shared, 0), (own_at, own, shared)):
                        for j in range(n):
                            _fetch(cache, ahead, values, lines, line)
                            ahead += pace
                            value = load(cache, values + at + j * width, width)
                            mixed = fma(item(scratch, scores + first + j), value, mixed)
                    store(out, row * out.shape[1] + column, mixed / weight)

    return attend


@inlined
def _fetch(cache: Cache, at: int, values: int, lines: int, line: int) -> None:
    for i in range(lines):
        prefetch(cache, at + i * line)
        prefetch(cache, values + at + i * line)


@inlined
def _exponentiate(scores: Floats, start: int, count: int, top: np.float32) -> np.float32:
    """Replace the scores with exp(score - top), and return their sum."""
    store(scores, start + count, splat(-np.inf, LANES))
    sums = splat(0.0, LANES)
    for at in range(start, start + count, LANES):
        weights = exp(load(scores, at, LANES) - top)
        store(scores, at, weights)
        sums = sums + weights
    weight: np.float32 = total(sums)
    return weight


def within_window(spans: Indices, window: int) -> Indices:
    """The spans without the slots that lie before each query's sliding window."""
    surplus = (spans[:, 2] + spans[:, 4] - window).clip(min=0)
    shared = np.minimum(surplus, spans[:, 2])
    own = surplus - shared
    return np.array(spans + np.stack([np.zeros_like(own), shared, -shared, own, -own], 1))
