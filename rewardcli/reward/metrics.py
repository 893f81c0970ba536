"""How good a reward model is, measured on samples that it has not seen."""

from dataclasses import dataclass

import numpy as np

from rewardcli.reward.examples import Examples
from rewardcli.reward.scorer import Array

_LEAST_GAIN = 0.03  # of the constant guess's error
_STANDARD_ERRORS = 2.5


@dataclass(frozen=True, kw_only=True)
class Metrics:
    val_mse: float
    constant_mse: float
    """Of always guessing the mean label of train."""
    boundary_error: float
    """The mean distance between the predicted and the true K, in tokens."""
    constant_boundary_error: float
    win_rate: float | None
    """How often a natural block outscores its own sample; a tie is half a win. None without
    natural blocks."""
    learned: bool
    """Whether the gain over the constant guess is too large to be chance, and worth having."""


def measure(val: Examples, scores: Array, natural_scores: Array | None, guess: float) -> Metrics:
    """`scores` are for the samples of `val`, and `natural_scores` for its blocks."""
    miss, constant_miss = scores - val.labels, guess - val.labels
    gain = constant_miss**2 - miss**2
    # The samples of a block share a prefix, so blocks are the independent draws.
    spread = np.linalg.norm(np.bincount(val.block, gain - gain.mean())) / len(gain)
    needed = max(_STANDARD_ERRORS * spread, _LEAST_GAIN * np.mean(constant_miss**2))
    win_rate = None
    if natural_scores is not None:
        win_rate = float(np.mean(np.sign(natural_scores[val.block] - scores)) + 1) / 2
    return Metrics(
        val_mse=float(np.mean(miss**2)),
        constant_mse=float(np.mean(constant_miss**2)),
        boundary_error=float(np.mean(np.abs(miss))) * val.block_size,
        constant_boundary_error=float(np.mean(np.abs(constant_miss))) * val.block_size,
        win_rate=win_rate,
        learned=bool(val.blocks > 1 and gain.mean() > needed),
    )
