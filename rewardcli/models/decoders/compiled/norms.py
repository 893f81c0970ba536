"""LayerNorm and RMSNorm, and the norm and rotation of each head's query and key."""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np

from rewardcli.models.decoders.compiled.linear import Floats
from rewardcli.models.decoders.compiled.simd import (
    LANES,
    fma,
    kernel,
    load,
    signed,
    splat,
    store,
    total,
)


@kernel
def normalize(
    x: Floats, weight: Floats, bias: Floats, eps: float, is_centred: bool, out: Floats
) -> None:
    """Over the first len(weight) columns, a multiple of LANES. RMSNorm is not centred."""
    width = len(weight)
    for row in numba.prange(len(x)):
        at = signed(row) * x.shape[1]
        sums = squares = splat(0.0, LANES)
        for i in range(0, width if is_centred else 0, LANES):
            sums = sums + load(x, at + i, LANES)
        mean = total(sums) / width
        for i in range(0, width, LANES):
            centred = load(x, at + i, LANES) - mean
            squares = fma(centred, centred, squares)
        factor = 1 / np.sqrt(total(squares) / width + eps)
        for i in range(0, width, LANES):
            normed = (load(x, at + i, LANES) - mean) * factor
            store(out, at + i, fma(normed, load(weight, i, LANES), load(bias, i, LANES)))


@cache
def head_norm_kernel(width: int) -> Callable[[Floats, Floats, float], None]:
    @kernel
    def normalize_heads(qkv: Floats, weights: Floats, eps: float) -> None:
        """RMSNorm in place, of as many heads of each row as `weights` [heads, width] has."""
        for row in numba.prange(len(qkv)):
            for head in range(len(weights)):
                at = signed(row) * qkv.shape[1] + head * width
                x = load(qkv, at, width)
                factor = 1 / np.sqrt(total(x * x) / width + eps)
                store(qkv, at, x * factor * load(weights, head * width, width))

    return normalize_heads


@cache
def rotation_kernel(width: int) -> Callable[[Floats, int, Floats, Floats], None]:
    half = width // 2

    @kernel
    def rotate(qkv: Floats, heads: int, cosines: Floats, sines: Floats) -> None:
        """Rotate each row's first `heads` heads in place. The tables are [rows, width / 2]."""
        for task in numba.prange(len(qkv)):
            row = signed(task)
            cos, sin = load(cosines, row * half, half), load(sines, row * half, half)
            for head in range(heads):
                at = row * qkv.shape[1] + head * width
                a, b = load(qkv, at, half), load(qkv, at + half, half)
                store(qkv, at, a * cos - b * sin)
                store(qkv, at + half, b * cos + a * sin)

    return rotate
