"""The fitted half of a signal tokenizer: raw features -> vectors -> ids -> prototype patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rewardcli.errors import TokenizationError, require
from rewardcli.tokenization.signal.features import Floats

VECTORS_PER_CODE = 4  # with fewer, a code would be a memorised patch
_DISTANCES = 1 << 20  # held at once


@dataclass(frozen=True)
class Projection:
    centre: Floats
    """(channels, features). Each channel has its own, so that units do not matter."""
    scale: Floats
    axes: Floats
    """(features, feature_dim): principal axes, then zeros if there are too few features."""

    @classmethod
    def fit(cls, features: Sequence[Floats], is_flat: Sequence[bool], feature_dim: int) -> Self:
        """What spread the features of a flat channel have is rounding, and is not scaled up."""
        centre = np.stack([f.mean(0, dtype=np.float64) for f in features])
        spread = np.stack([f.std(0, dtype=np.float64) for f in features])
        spread[list(is_flat)] = 0
        scale = np.where(spread > 1e-12 * np.abs(centre), spread, 1.0)
        width = centre.shape[1]
        scatter = np.zeros((width, width))
        for channel, raw in enumerate(features):
            unit = _squashed(raw, centre[channel], scale[channel])
            scatter += unit.T @ unit
        principal = np.linalg.eigh(scatter).eigenvectors[:, ::-1]
        return cls(centre, scale, principal @ np.eye(width, feature_dim))

    def __call__(self, raw: Floats, channel: int) -> NDArray[np.float32]:
        unit = _squashed(raw, self.centre[channel], self.scale[channel])
        return (unit @ self.axes).astype(np.float32)


def _squashed(raw: Floats, centre: Floats, scale: Floats) -> Floats:
    """Logarithmic far from the centre, so that a few spikes do not take most of the codes."""
    result: Floats = np.arcsinh((raw - centre) / scale)
    return result


@dataclass(frozen=True)
class Codebook:
    centres: Floats
    """(ids, feature_dim), shared by all channels."""
    counts: NDArray[np.int64]
    """How many of the vectors that it was fitted on fell to each id."""
    prototypes: Floats
    """(ids, samples): each channel's nearest training patch, the channels side by side."""

    @classmethod
    def fit(cls, vectors: Sequence[Floats], patches: Sequence[Floats], size: int) -> Self:
        """`vectors` and `patches` hold an array for each channel."""
        pooled = np.concatenate(vectors)
        distinct = len(np.unique(pooled.round(3), axis=0))
        if distinct < 2:
            raise TokenizationError(
                f"All {len(patches[0]):,} training patches are alike: there is nothing to encode.",
                "Check that the right columns are read, and that they vary.",
            )
        size = min(size, distinct, max(2, len(pooled) // VECTORS_PER_CODE))
        cluster = require("sklearn.cluster", "signal", "Fitting a codebook")
        k_means = cluster.KMeans(size, n_init=1, max_iter=50, random_state=0)
        centres = k_means.fit(pooled).cluster_centers_
        counts = np.bincount(nearest(pooled, centres), minlength=size)
        prototypes = [p[nearest(centres, v)] for v, p in zip(vectors, patches, strict=True)]
        return cls(centres, counts, np.hstack(prototypes, dtype=np.float32))

    def use(self) -> str:
        shares = self.counts[self.counts > 0] / self.counts.sum()
        perplexity = np.exp(-(shares * np.log(shares)).sum())
        return (
            f"{len(shares):,} of {len(self.counts):,} ids on {self.counts.sum():,} training "
            f"vectors; perplexity {perplexity:,.0f}; the commonest takes {shares.max():.1%}"
        )


def nearest(vectors: Floats, among: Floats) -> NDArray[np.intp]:
    """For each of `vectors`, the index of the closest of `among`."""
    points: NDArray[Any] = among.astype(np.float64)  # so that batching cannot tip a near tie
    halves = (points * points).sum(1) / 2
    step = max(1, _DISTANCES // len(points))
    parts = [vectors[start : start + step] for start in range(0, len(vectors), step)]
    return np.concatenate([(part @ points.T - halves).argmax(1) for part in parts])
