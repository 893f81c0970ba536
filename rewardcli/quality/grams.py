"""N-grams as 64-bit hashes: computing them, looking them up, and reading them from a split."""

from dataclasses import dataclass

import numpy as np

from rewardcli.dataset.reader import SplitData
from rewardcli.quality.check import Array

_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 1 << 64)
_SIEVE_BITS = 24


def hashes(ids: Array, width: int) -> Array:
    """For each id, the hash of the `width` ids that end with it, in the order of `ids.ravel()`.

    It costs the same at any width. Callers mask the n-grams that reach into another row.
    """
    size = ids.size
    terms = (ids.ravel().astype(np.uint64) + np.uint64(1)) * _powers(_BASE, size)
    sums = np.cumsum(terms)
    sums[width:] -= sums[:-width].copy()
    # Dividing the position out leaves a polynomial in the window's ids alone.
    result: Array = sums * _powers(_INVERSE, size) * np.uint64(_BASE)
    return result.reshape(ids.shape)


def unigram_bits(ids: Array) -> float:
    """The entropy of the ids taken singly, and at least 1. Lengths in bits suit any tokenizer."""
    share = np.unique(ids, return_counts=True)[1] / max(len(ids), 1)
    return max(1.0, float(-(share * np.log2(share)).sum()))


def _powers(base: int, count: int) -> Array:
    return np.cumprod(np.full(count, base, np.uint64))


class GramSet:
    def __init__(self, keys: Array) -> None:
        ordered = np.sort(keys)
        self.keys = ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(keys)]]
        # Most look-ups miss, and this table finds that out much faster than a binary search.
        self._sieve = np.zeros(1 << _SIEVE_BITS, bool)
        self._sieve[self._slots(self.keys)] = True

    @staticmethod
    def _slots(keys: Array) -> Array:
        return (keys >> np.uint64(64 - _SIEVE_BITS)).view(np.int64)

    def find(self, keys: Array) -> Array:
        """The index of each key in `self.keys`, or -1 if it is not there."""
        result = np.full(keys.shape, -1)
        likely = self._sieve[self._slots(keys)]
        wanted = keys[likely]
        index = np.searchsorted(self.keys, wanted).clip(max=len(self.keys) - 1)
        result[likely] = np.where(self.keys[index] == wanted, index, -1)
        return result


@dataclass(frozen=True)
class NaturalText:
    """Natural rows, joined into one text where they follow one another in the corpus."""

    ids: Array  # [rows, N]
    depth: Array  # [rows, N]: the length of the unbroken natural text that ends with each id

    @classmethod
    def read(cls, split: SplitData, rows: Array) -> "NaturalText":
        """`rows` are ascending indices for `split.take_natural`."""
        natural = split.take_natural(rows)
        depth = np.arange(1, split.block_size + 1)
        if split.rows:  # each row stands alone, and its text starts after its prompt
            depth = depth - natural.prompt_length[:, None]
        elif natural.offset is not None:
            is_first = np.ones(len(rows), bool)
            is_first[1:] = np.diff(natural.offset) != split.block_size
            is_first[1:] |= natural.length[:-1] != split.block_size
            number = np.arange(len(rows))
            rows_before = number - np.maximum.accumulate(number * is_first)
            depth = rows_before[:, None] * split.block_size + depth
            if natural.length.min(initial=split.block_size) == split.block_size:
                return cls(natural.ids, depth)
        return cls(natural.ids, depth * natural.is_natural)

    def grams(self, width: int) -> Array:
        result: Array = hashes(self.ids, width)[self.depth >= width]
        return result
