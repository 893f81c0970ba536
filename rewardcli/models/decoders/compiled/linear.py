"""Matrix products for few rows, over weights that are packed once."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from rewardcli.models.decoders.compiled.simd import (
    LANES,
    WIDE,
    Vec,
    exp,
    fma,
    fma_rows,
    from_int32,
    half_of,
    if_less,
    inlined,
    item,
    kernel,
    largest,
    load,
    on_stack,
    prefetch,
    repeated,
    signed,
    splat,
    store,
    store_rounded,
    total,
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
    """Weights as panels [out / WIDE, in, WIDE], each of which is read from first to last.

    With int16 products, each element of a panel holds the weights of two inputs.
    """

    def __init__(self, weight: Floats, bias: Floats | None, is_int16: bool = False) -> None:
        self.outputs, self._steps, words = len(weight), None, weight
        if is_int16 and weight.shape[1] % LANES == 0:
            words, steps = to_int16(np.ascontiguousarray(weight), weight.shape[1])
            self._steps = np.pad(steps, (0, padded(self.outputs) - self.outputs))
        whole, rest = divmod(self.outputs, WIDE)
        inputs = words.shape[1]
        self._panels = aligned(whole + bool(rest), inputs, WIDE).view(words.dtype)
        self._panels[:whole] = words[: whole * WIDE].reshape(whole, WIDE, inputs).swapaxes(1, 2)
        self._panels[whole:] = 0
        self._panels[whole:, :, :rest] = words[whole * WIDE :].T
        self._bias = np.zeros(padded(self.outputs), np.float32)
        if bias is not None:
            self._bias[: self.outputs] = bias

    def __call__(self, x: Floats, out: Floats, finish: int = SET) -> None:
        """x is [rows, >= in] and out is [rows, padded(out)], or half as wide for SWIGLU."""
        steps = None
        if self._steps is not None:
            x, steps = to_int16(x, 2 * self._panels.shape[1])
        _multiply(x, steps, self._panels, self._steps, self._bias, out, finish)


@kernel
def to_int16(x: Floats, width: int) -> tuple[Any, Floats]:
    """The first `width` numbers of each row as pairs of int16, and the value of 1 in each row.

    No rounded row has a Euclidean norm over 46,340, the square root of 2**31. By the
    Cauchy-Schwarz inequality, no sum of products of two such rows can overflow an int32.
    A row that holds NaN or infinity gets the step NaN, which passes into all its products.
    """
    pairs, steps = np.empty((len(x), width // 2), np.int32), np.empty(len(x), np.float32)
    for row in numba.prange(len(x)):
        steps[row] = _round_row(x, signed(row), width, pairs)
    return pairs, steps


@inlined
def _round_row(x: Floats, row: int, width: int, pairs: Any) -> float:
    at, tops, squares = row * x.shape[1], splat(0.0, LANES), splat(0.0, LANES)
    for i in range(at, at + width, LANES):
        numbers = load(x, i, LANES)
        sizes = if_less(numbers, 0.0, 0.0 - numbers, numbers)
        tops = if_less(tops, sizes, sizes, tops)
    top = max(largest(tops), 1e-30)
    unit = min(top, 1e30)  # in which the squares neither overflow nor vanish
    for i in range(at, at + width, LANES):
        numbers = load(x, i, LANES) * (1 / unit)
        squares = fma(numbers, numbers, squares)
    # Rounding lengthens a row by sqrt(width) / 2 at most. The rest is for the error of the sum.
    step = unit * np.sqrt(total(squares)) / (46_300 - np.sqrt(width) / 2)
    step = np.float32(top / 32_767 if step < top / 32_767 else step)
    for i in range(0, width, LANES):
        store_rounded(pairs, (row * width + i) // 2, load(x, at + i, LANES) * (1.0 / step))
    return float(step) if step < np.inf else np.nan


@kernel
def _multiply(
    x: Any, x_steps: Any, panels: Any, steps: Any, bias: Floats, out: Floats, finish: int
) -> None:
    """The steps, of x's rows and of the weights' rows, are None for float32."""
    rows, count = len(x), len(panels)
    bands = -(-rows // _BAND_ROWS)
    for task in numba.prange(bands * count):
        band, panel = divmod(signed(task), count)
        first, last = rows * band // bands, rows * (band + 1) // bands
        _band(x, x_steps, first, last, panels, steps, panel, bias, out, finish)


@inlined
def _band(
    x: Any,
    x_steps: Any,
    first: int,
    last: int,
    panels: Any,
    steps: Any,
    panel: int,
    bias: Floats,
    out: Floats,
    finish: int,
) -> None:
    size = panels.shape[1] * WIDE
    tiles = -(-(last - first) // _TILE_ROWS)
    pace = -(-WIDE // tiles)  # the tiles share the work of fetching the next panel from memory
    for tile in range(tiles):
        row = first + (last - first) * tile // tiles
        height = first + (last - first) * (tile + 1) // tiles - row
        ahead = (panel + 1) * size + size * tile // tiles
        start = load(bias, panel * WIDE, WIDE) if steps is None else splat(0.0, WIDE)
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
            y = sums[i]
            if steps is not None:
                y = from_int32(y) * load(steps, panel * WIDE, WIDE)
                y = fma(y, item(x_steps, row + i), load(bias, panel * WIDE, WIDE))
            _finish(y, out, (row + i) * out.shape[1], panel * WIDE, finish)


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
