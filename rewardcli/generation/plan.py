"""Which blocks are used, and every random number: a function of (seed, split, block, sample)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Keys = NDArray[np.uint64]

_SPLIT_CODES = {"train": 0, "val": 1}


def _mix(keys: Keys, counters: NDArray[np.integer] | int) -> Keys:
    """Output number `counters` of the SplitMix64 streams that start at `keys`."""
    steps = np.atleast_1d(np.asarray(counters, np.uint64)) + np.uint64(1)
    z = keys + steps * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def uniforms(keys: Keys, positions: Integers) -> NDArray[np.float64]:
    """[positions, rows] in [0, 1): the number that draws each row's token at each position."""
    return (_mix(keys[None], positions[:, None]) >> np.uint64(11)) * 2.0**-53


def crossovers(keys: Keys, block_size: int) -> Integers:
    """Each row's K in 1..N-1, from the number of position 0, which is never sampled."""
    numbers = uniforms(keys, np.zeros(1, np.int64)).ravel()
    return 1 + (numbers * (block_size - 1)).astype(np.int64)


def labels(crossover: Integers, block_size: int) -> NDArray[np.float32]:
    return np.array(np.stack([crossover, block_size - crossover], 1) / block_size, np.float32)


@dataclass(frozen=True, kw_only=True)
class SplitPlan:
    """Computes any stretch of the plan on demand, so its size costs no memory."""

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
        """Where planned blocks `start` to `stop` stand among all the split's blocks."""
        spread = [i * self.available // self.blocks for i in range(start, stop)]
        return np.array(spread, np.int64)

    def offsets(self, start: int, stop: int) -> Integers:
        return self._numbers(start, stop) * self.stride

    def keys(self, start: int, stop: int) -> Keys:
        """One for each row. A block keeps its keys under any `max_blocks` or `per_block`."""
        root = _mix(_mix(np.zeros(1, np.uint64), int(self.seed) % 2**64), _SPLIT_CODES[self.split])
        blocks = _mix(root, self._numbers(start, stop))
        return _mix(blocks[:, None], np.arange(self.per_block)).ravel()

    def generated(self, start: int, stop: int) -> int:
        """How many tokens the model writes for those blocks."""
        return int((self.block_size - crossovers(self.keys(start, stop), self.block_size)).sum())
