"""The seeded subsample that the statistics work on, so that their cost has a ceiling."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rewardcli.dataset.blocks import infer_blocks, most_natural_rows
from rewardcli.dataset.reader import SplitData
from rewardcli.quality.check import Array

_RUN = 40  # neighbouring rows are drawn together: a block's samples are, and duplicates with them


@dataclass(frozen=True)
class Excerpt:
    x: Array  # [rows, N]
    k: Array  # [rows]
    block: Array  # [rows], ascending; equal for the samples of one block
    truth: Array | None  # [rows, N]: each row's natural block, where those are stored

    def __len__(self) -> int:
        return len(self.x)

    @property
    def block_size(self) -> int:
        return int(self.x.shape[1])

    @cached_property
    def is_sampled(self) -> Array:
        """[rows, N]"""
        sampled: Array = np.arange(self.block_size) >= self.k[:, None]
        return sampled

    @cached_property
    def natural(self) -> tuple[Array, Array]:
        """Each block once: its ids [blocks, N], and how many of them are known [blocks]."""
        longest = most_natural_rows(self.k, self.block)
        if self.truth is None:
            return self.x[longest], self.k[longest]
        return self.truth[longest], np.full(len(longest), self.block_size)

    @cached_property
    def natural_ids(self) -> Array:
        ids, known = self.natural
        flat: Array = ids[np.arange(self.block_size) < known[:, None]]
        return flat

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
        rows = np.sort(rng.choice(len(self), count, replace=False))
        truth = None if self.truth is None else self.truth[rows]
        return Excerpt(self.x[rows], self.k[rows], self.block[rows], truth)


def draw_rows(start: int, stop: int, wanted: int, run: int, rng: np.random.Generator) -> Array:
    """About `wanted` ascending rows from `start` to `stop`, in runs; all, if they are no more."""
    runs = -(-(stop - start) // run)
    chosen = np.sort(rng.choice(runs, min(runs, max(1, -(-wanted // run))), replace=False))
    rows: Array = (start + chosen[:, None] * run + np.arange(run)).ravel()
    return rows[rows < stop]


def draw(split: SplitData, tokens: int, rng: np.random.Generator, start: int = 0) -> Excerpt:
    run = min(split.per_block or _RUN, _RUN)
    rows = draw_rows(start, split.samples, tokens // split.block_size, run, rng)
    x, k = split.x.take(rows), split.crossovers(split.y.take(rows))
    if split.natural and split.per_block:
        block = rows // split.per_block
        return Excerpt(x, k, block, split.natural.take(block))
    return Excerpt(x, k, infer_blocks(x, k), None)
