"""Matrix products for few rows, over weights that are packed once."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from rewardcli.models.decoders.compiled.simd import (
    WIDE,
    Vec,
    exp,
    fma,
    fma_rows,
    half_of,
    if_less,
    inlined,
    kernel,
    load,
    on_stack,
    prefetch,
    repeated,
    signed,
    store,
)

Floats = NDArray[np.float32]

# How x @ weight.T + bias is stored: as it is, added to the output, or after an activation.
SET, ADD, GELU, GELU_TANH, SWIGLU = range(5)

_HUGE_PAGE = 1 << 21
_TILE_ROWS = 12 if WIDE == 32 else 6  # their sums fill three quarters of the vector registers
_BAND_ROWS = 192  # of x, which stay in the CPU's cache while all the weights are read


def aligned(*shape: int) -> Floats:
    """Uninitialised, and starting on a cache line or, if it is large, on a huge page."""
    count = int(np.prod(shape))
    edge = _HUGE_PAGE if 4 * count >= _HUGE_PAGE // 4 else 64
    raw = np.empty(count + edge // 2, np.float32)  # NumPy asks for huge pages from 4 MB up
    return raw[-raw.ctypes.data % edge // 4 :][:count].reshape(shape)


def padded(width: int) -> int:
    return -(-width // WIDE) * WIDE


def paired(weight: Floats) -> Floats:
    """Reorder [gate; up] for SWIGLU, so that each panel holds some gates and then their ups."""
    hidden, rest = len(weight) // 2, weight.shape[1:]
    halves = np.zeros((2, padded(hidden), *rest), np.float32)
    halves[:, :hidden] = weight.reshape(2, hidden, *rest)
    return halves.reshape(2, -1, WIDE // 2, *rest).swapaxes(0, 1).reshape(-1, *rest)


class Linear:
    """Weights as panels [out / WIDE, in, WIDE], each of which is read from first to last."""

    def __init__(self, weight: Floats, bias: Floats | None) -> None:
        self.outputs, inputs = weight.shape
        whole, rest = divmod(self.outputs, WIDE)
        self._panels = aligned(whole + bool(rest), inputs, WIDE)
        self._panels[:whole] = weight[: whole * WIDE].reshape(whole, WIDE, inputs).swapaxes(1, 2)
        self._panels[whole:] = 0
        self._panels[whole:, :, :rest] = weight[whole * WIDE :].T
        self._bias = np.zeros(padded(self.outputs), np.float32)
        if bias is not None:
            self._bias[: self.outputs] = bias

    def __call__(self, x: Floats, out: Floats, finish: int = SET) -> None:
        """x is [rows, >= in] and out is [rows, padded(out)], or half as wide for SWIGLU."""
        _multiply(x, self._panels, self._bias, out, finish)


@kernel
def _multiply(x: Floats, panels: Floats, bias: Floats, out: Floats, finish: int) -> None:
    rows, count = len(x), len(panels)
    bands = -(-rows // _BAND_ROWS)
    for task in numba.prange(bands * count):
        band, panel = divmod(signed(task), count)
        _band(x, rows * band // bands, rows * (band + 1) // bands, panels, panel, bias, out, finish)


@inlined
def _band(
    x: Floats, first: int, last: int, panels: Floats, panel: int, bias: Any, out: Any, finish: int
) -> None:
    size = panels.shape[1] * WIDE
    tiles = -(-(last - first) // _TILE_ROWS)
    pace = -(-WIDE // tiles)  # the tiles share the work of fetching the next panel from memory
    for tile in range(tiles):
        row = first + (last - first) * tile // tiles
        height = first + (last - first) * (tile + 1) // tiles - row
        ahead = (panel + 1) * size + size * tile // tiles
        start = load(bias, panel * WIDE, WIDE)
        # Constant heights let the compiler drop the rows that a tile lacks.
        if height == _TILE_ROWS:
            sums = on_stack(_tile(x, row, _TILE_ROWS, panels, panel * size, start, ahead, pace))
        elif height == _TILE_ROWS - 1:
            sums = on_stack(_tile(x, row, _TILE_ROWS - 1, panels, panel * size, start, ahead, pace))
        elif height == _TILE_ROWS - 2:
            sums = on_stack(_tile(x, row, _TILE_ROWS - 2, panels, panel * size, start, ahead, pace))
        else:
            sums = on_stack(_tile(x, row, height, panels, panel * size, start, ahead, pace))
        for i in range(height):
            _finish(sums[i], out, (row + i) * out.shape[1], panel * WIDE, finish)


@inlined
def _tile(
    x: Floats, row: int, height: int, panels: Floats, at: int, start: Vec, ahead: int, pace: int
) -> tuple[Vec, ...]:
    stride = x.shape[1]
    sums: tuple[Vec, ...] = repeated(start, _TILE_ROWS)
    for k in range(panels.shape[1]):
        prefetch(panels, ahead + k * pace)
        weights = load(panels, at + k * WIDE, WIDE)
        sums = fma_rows(x, row * stride + k, stride, weights, sums, height)
    return sums


@inlined
def _finish(y: Vec, out: Floats, row_at: int, column: int, finish: int) -> None:
    if finish == SWIGLU:
        gate = half_of(y, 0)
        store(out, row_at + column // 2, gate / (1.0 + exp(0.0 - gate)) * half_of(y, 1))
        return
    at = row_at + column
    if finish == ADD:
        y = y + load(out, at, WIDE)
    elif finish == GELU:
        y = y * _normal_cdf(y)
    elif finish == GELU_TANH:  # (1 + tanh u) / 2 is the logistic function of 2u
        y = y / (1.0 + exp(y * fma(y * y, 0.044715, 1.0) * (-2 * np.sqrt(2 / np.pi))))
    store(out, at, y)


@inlined
def _normal_cdf(x: Vec) -> Vec:
    """Abramowitz and Stegun's 7.1.26, whose error (under 1e-7) is below float32's own near 1."""
    t = 1.0 / fma(if_less(x, 0.0, 0.0 - x, x), 0.3275911 / np.sqrt(2.0), 1.0)
    series = fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736)
    tail = fma(series, t, 0.254829592) * t * exp(x * x * -0.5) * 0.5
    return if_less(x, 0.0, tail, 1.0 - tail)
