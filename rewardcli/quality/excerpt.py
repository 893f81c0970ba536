"""The seeded subsample that the statistics work on, so that their cost has a ceiling."""

import math
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from rewardcli.dataset.reader import SplitData
from rewardcli.dataset.samples import Samples
from rewardcli.quality.check import Array

_RUN = 40  # neighbouring rows are drawn together: a block's samples are, and duplicates with them


@dataclass(frozen=True)
class Excerpt(Samples):
    @cached_property
    def natural_ids(self) -> Array:
        """All the natural text that is known, with each block once, as one flat array."""
        return self.known_natural.ids[self.known_natural.is_natural]

    @cached_property
    def bits_per_token(self) -> float:
        """The entropy of the natural ids taken singly: near 4.8 for characters, 9 for GPT-2."""
        share = np.unique(self.natural_ids, return_counts=True)[1] / max(len(self.natural_ids), 1)
        return max(1.0, float(-(share * np.log2(share)).sum()))

    def tokens_for(self, bits: float) -> int:
        """How long a passage is that says this much, whatever the tokenizer."""
        return math.ceil(bits / self.bits_per_token)

    def thinned(self, tokens: int, rng: np.random.Generator) -> "Excerpt":
        count = min(len(self), max(1, tokens // self.block_size))
        return self.select(np.sort(rng.choice(len(self), count, replace=False)))


def draw_rows(start: int, stop: int, wanted: int, run: int, rng: np.random.Generator) -> Array:
    """About `wanted` ascending rows from `start` to `stop`, in runs; all, if they are no more."""
    runs = -(-(stop - start) // run)
    chosen = np.sort(rng.choice(runs, min(runs, max(1, -(-wanted // run))), replace=False))
    rows: Array = (start + chosen[:, None] * run + np.arange(run)).ravel()
    return rows[rows < stop]


def draw(split: SplitData, tokens: int, rng: np.random.Generator, start: int = 0) -> Excerpt:
    run = min(split.per_block or _RUN, _RUN)
    rows = draw_rows(start, split.samples, tokens // split.block_size, run, rng)
    samples = split.take(rows)
    return Excerpt(*(getattr(samples, field.name) for field in fields(samples)))
