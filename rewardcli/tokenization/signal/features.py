"""Closed-form features. Each function maps patches (n, samples) to named columns (n,)."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Columns = Mapping[str, Floats]

_OCTAVES = (64, 32, 16, 8, 4, 2)  # a band ends at 1/N cycles per sample
_RECURRENCE_POINTS = 32  # pairs of points grow as the square


def _ratio(top: Floats, bottom: Floats) -> Floats:
    """0 where `bottom` is, as it is for a flat patch."""
    result: Floats = np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)
    return result


def _centred(patches: Floats) -> Floats:
    shifted = patches - patches[:, :1]  # so that a flat patch gives exact zeros
    result: Floats = shifted - shifted.mean(1, keepdims=True)
    return result


def _without_rounding(powers: Floats) -> Floats:
    """Rounding leaves a trace where there is nothing, which scaling the feature would blow up."""
    return np.where(powers > 1e-14 * powers.max(1, keepdims=True), powers, 0.0)


def _sign_changes(values: Floats) -> Floats:
    result: Floats = np.diff(values > 0).mean(1)
    return result


def statistical(patches: Floats) -> Columns:
    """Level, spread, shape and crossings."""
    centred, steps = _centred(patches), np.diff(patches)
    spread = centred.std(1)
    unit = _ratio(centred, spread[:, None])
    square = unit * unit
    low, lower, median, upper, high = np.quantile(patches, [0, 0.25, 0.5, 0.75, 1], axis=1)
    return {
        "mean": patches.mean(1),
        "median": median,
        "minimum": low,
        "maximum": high,
        "standard deviation": spread,
        "interquartile range": upper - lower,
        "mean step": np.abs(steps).mean(1),
        "skewness": (square * unit).mean(1),
        "kurtosis": (square * square).mean(1),
        "mean crossings": _sign_changes(centred),
        "turning points": _sign_changes(steps),
    }


def frequency(patches: Floats) -> Columns:
    """Octave bands, whose squares sum to the variance, and the shape of the spectrum."""
    length = patches.shape[1]
    power = np.abs(np.fft.rfft(_centred(patches))[:, 1:] / length) ** 2
    rates = np.fft.rfftfreq(length)[1:]
    power[:, rates < 0.5] *= 2  # the mirrored half
    power = _without_rounding(power)
    columns = {}
    for start, stop in pairwise((np.inf, *_OCTAVES)):
        band = (rates > 1 / start) & (rates <= 1 / stop)
        columns[f"band to 1/{stop}"] = np.sqrt(power[:, band].sum(1))
    shares = _ratio(power, power.sum(1, keepdims=True))
    centroid = shares @ rates
    return columns | {
        "spectral centroid": centroid,
        "spectral spread": np.sqrt((shares * (rates - centroid[:, None]) ** 2).sum(1)),
        "spectral entropy": -(shares * np.log(shares + 1e-30)).sum(1) / np.log(len(rates)),
    }


def geometry(patches: Floats, dimensions: int, delay: int) -> Columns:
    """The path of the points (x[t], x[t + delay], ...)."""
    count = patches.shape[1] - (dimensions - 1) * delay
    axes = [patches[:, i * delay : i * delay + count] for i in range(dimensions)]
    path = np.stack([_centred(axis) for axis in axes], axis=1)  # (n, dimensions, count)
    variances = np.linalg.eigvalsh(path @ path.mT / count)[:, ::-1]
    extents = np.sqrt(_without_rounding(variances))
    radii = np.linalg.norm(path, axis=1)

    steps = np.diff(path)
    lengths = np.linalg.norm(steps, axis=1)
    headings = _ratio(steps, lengths[:, None])
    cosines = (headings[..., 1:] * headings[..., :-1]).sum(1).clip(-1, 1)
    turns = np.arccos(cosines) * (lengths[:, 1:] * lengths[:, :-1] > 0)

    points = path[..., :: -(-count // _RECURRENCE_POINTS)]
    first, second = np.triu_indices(points.shape[2], 1)
    distances = np.linalg.norm(points[..., first] - points[..., second], axis=1)
    return {
        "centre": patches.mean(1),
        "lowest reach": patches.min(1),
        "highest reach": patches.max(1),
        **{f"extent {i + 1}": extents[:, i] for i in range(dimensions)},
        "radius": radii.mean(1),
        "arc length": lengths.sum(1),
        "curvature": _ratio(turns.mean(1), lengths.mean(1)),
        "recurrence": (distances <= radii.mean(1, keepdims=True) / 2).mean(1),
    }


def decorrelation_lag(patches: Floats, longest: int) -> int:
    """The lag nearest the autocorrelation's first zero: for a sine, a quarter of its period."""
    centred, length = _centred(patches), patches.shape[1]
    power = (np.abs(np.fft.rfft(centred, 2 * length)) ** 2).sum(0)
    correlation = np.fft.irfft(power)[: longest + 1] / (length - np.arange(longest + 1))
    crossed = np.flatnonzero(correlation[1:] <= 0)
    if not len(crossed):
        return longest
    lag = int(crossed[0]) + 1
    return lag - 1 if lag > 1 and correlation[lag - 1] < -correlation[lag] else lag
