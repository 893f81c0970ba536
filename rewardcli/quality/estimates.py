"""Figures with their noise, by a jackknife over groups of prompts.

A figure is computed once on all prompts, and once without each group. Figures on the same prompts
can then be subtracted or blended, and the noise that they share cancels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from rewardcli.quality.check import Array

GROUPS = 32


@dataclass(frozen=True)
class Figure:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    values: Array  # [1 + GROUPS]: on all prompts, and then without each group

    @classmethod
    def exact(cls, value: float) -> "Estimate":
        return cls(np.full(1 + GROUPS, value))

    @property
    def value(self) -> float:
        return float(self.values[0])

    @property
    def error(self) -> float:
        return float(self.values[1:].std() * (GROUPS - 1) ** 0.5)

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.values - other.values)

    def figure(self, is_share: bool = True) -> Figure:
        reach = errors_for(0.05) * self.error
        high = min(1.0, self.value + reach) if is_share else self.value + reach
        return Figure(self.value, max(0.0, self.value - reach), high)


def errors_for(chance: float) -> float:
    """How many standard errors noise exceeds, either way, with this chance (Student's t)."""
    z, freedom = NormalDist().inv_cdf(1 - chance / 2), GROUPS - 1
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def groups_of(count: int) -> Array:
    """The group of each prompt. Neighbours in the corpus are alike, so they share a group."""
    return np.arange(count) * GROUPS // count


def totals(amounts: Array, group: Array) -> Array:
    """[1 + GROUPS]: the sum of all the amounts, and the sum without each group."""
    by_group = np.bincount(group, amounts, GROUPS)
    result: Array = by_group.sum() - np.append(0, by_group)
    return result


def ratio(hits: Array, trials: Array, group: Array) -> Estimate:
    return Estimate(totals(hits, group) / totals(trials, group).clip(min=1))


def blend(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    return Estimate(np.asarray(weights) @ np.stack([estimate.values for estimate in estimates]))
