"""The crossover plan: which blocks `prepare` uses, and at which position K the model takes over.

A sample is the first K tokens of a natural block, continued by the model to N tokens. All of it is
a function of (seed, split, block, sample).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rewardcli.generation.request import Integers, Keys, Request, keys_of, uniforms
from rewardcli.tokenization.base import Ids

_SPLIT_CODES = {"train": 0, "val": 1}


def crossovers(keys: Keys, block_size: int) -> Integers:
    """Each row's K in 1..N-1, from the number of position 0, which is never sampled."""
    numbers = uniforms(keys, np.zeros(1, np.int64)).ravel()
    return 1 + (numbers * (block_size - 1)).astype(np.int64)


def requests_for(blocks: Ids, keys: Keys) -> list[Request]:
    """[blocks, N] and a key for each sample, a block's samples together -> a request for each."""
    size, per_block, rows = blocks.shape[1], len(keys) // len(blocks), list(blocks.astype(np.int64))
    pairs = zip(crossovers(keys, size).tolist(), keys.tolist(), strict=True)
    return [Request(rows[i // per_block][:k], size - k, key) for i, (k, key) in enumerate(pairs)]


def samples_of(blocks: Ids, continuations: Sequence[Integers]) -> Integers:
    """[samples, N]: each sample's block, with its end replaced by what the model wrote."""
    size = blocks.shape[1]
    samples = np.repeat(blocks.astype(np.int64), len(continuations) // len(blocks), axis=0)
    lengths = np.fromiter(map(len, continuations), np.int64)
    samples[np.arange(size) >= size - lengths[:, None]] = np.concatenate(continuations)
    return samples


@dataclass(frozen=True, kw_only=True)
class SplitPlan:
    """Any range of blocks is computed on demand, so a large plan takes no memory."""

    split: str
    tokens: int
    block_size: int
    per_block: int
    seed: int
    alignment: int = 1
    max_blocks: int | None = None

    @property
    def stride(self) -> int:
        return -(-self.block_size // self.alignment) * self.alignment

    @property
    def available(self) -> int:
        return max(0, (self.tokens - self.block_size) // self.stride + 1)

    @property
    def blocks(self) -> int:
        return min(self.available, self.max_blocks or self.available)

    @property
    def samples(self) -> int:
        return self.blocks * self.per_block

    def _numbers(self, start: int, stop: int) -> Integers:
        """The numbers, among all the split's blocks, of planned blocks `start` to `stop`."""
        spread = [i * self.available // self.blocks for i in range(start, stop)]
        return np.array(spread, np.int64)

    def offsets(self, start: int, stop: int) -> Integers:
        return self._numbers(start, stop) * self.stride

    def keys(self, start: int, stop: int) -> Keys:
        """A key for each sample. It does not depend on `max_blocks` or `per_block`."""
        blocks, samples = self._numbers(start, stop)[:, None], np.arange(self.per_block)
        return keys_of(self.seed, _SPLIT_CODES[self.split], blocks, samples).ravel()

    def labels(self, start: int, stop: int) -> NDArray[np.float32]:
        """[samples, 2]: the natural and the sampled share of each sample of those blocks."""
        natural = crossovers(self.keys(start, stop), self.block_size)
        shares = np.stack([natural, self.block_size - natural], 1) / self.block_size
        return np.array(shares, np.float32)

    def generated(self, start: int, stop: int) -> int:
        """How many tokens the model writes for those blocks."""
        return int((self.block_size - crossovers(self.keys(start, stop), self.block_size)).sum())

    def expected_tokens(self, samples: int) -> int:
        """About how many tokens the model writes for that many samples. K is uniform, so half."""
        return samples * self.block_size // 2

    @property
    def distinct_tokens(self) -> float:
        """The tokens that a sample adds, on average, if its block's samples share their prompts."""
        return self.block_size * (1 / 2 + 1 / (self.per_block + 1))
