"""N-grams as hashes: computing them, looking them up, and finding those that a row repeats."""

from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 1 << 64)
_MOST_SIEVE_BITS = 25
_CACHED_POWERS = 1 << 17


def by_width(rows: Array) -> Iterator[Array]:
    """For n = 1, 2, ..., L: the 64-bit hash [..., L - n + 1] of each n-gram of rows [..., L].

    Stored rewards hold the top 32 bits of these, so the hash can never change.
    """
    tokens = (rows.astype(np.uint64) + 1) * np.uint64(0xBF58476D1CE4E5B9)
    state = tokens
    for width in range(1, rows.shape[-1] + 1):
        yield state
        state = state[..., :-1]
        state = (state ^ (state >> 29)) * np.uint64(_BASE) + tokens[..., width:]


def hashes(ids: Array, width: int) -> Array:
    """The n-grams that end at each id. Callers mask those that reach into another row."""
    result = np.zeros(ids.size, np.uint64)
    for n, keys in zip(range(width), by_width(ids.ravel()), strict=False):
        result[n:] = keys
    return result.reshape(ids.shape)


def short(keys: Array) -> Array:
    return (keys >> 32).astype(np.uint32)


def recurs(keys: Array, reach: int | None = None) -> Array:
    """[R, L]: whether each key occurs earlier in its row, less than `reach` positions back."""
    # Each key carries its position, because a plain sort is far quicker than a stable argsort.
    tagged = np.sort(short(keys).astype(np.int64) << 31 | np.arange(keys.shape[1]), axis=1)
    in_order, positions = tagged >> 31, tagged & (1 << 31) - 1
    again = in_order[:, 1:] == in_order[:, :-1]
    if reach:
        again &= np.diff(positions, axis=1) < reach
    row, column = np.nonzero(again)
    result = np.zeros(keys.shape, bool)
    result[row, positions[row, column + 1]] = True
    return result


def repeats(rows: Array, width: int) -> Array:
    """[R, L]: whether the n-gram that ends here also ends earlier in the row."""
    result = np.zeros(rows.shape, bool)
    result[:, width - 1 :] = recurs(hashes(rows, width)[:, width - 1 :])
    return result


class Hasher:
    """A rolling hash of any spans of one sequence of ids, for long passages of a whole corpus.

    A span costs the same at any length. `by_width` cannot serve there: it takes a pass over the
    corpus for each token of the width, and a prompt may have thousands.
    """

    def __init__(self, ids: Array) -> None:
        terms = (ids.ravel().astype(np.uint64) + np.uint64(1)) * _powers(_BASE, ids.size)
        self._sums = np.zeros(ids.size + 1, np.uint64)
        np.cumsum(terms, out=self._sums[1:])
        # Dividing the position out leaves a polynomial in the span's ids alone.
        self._divisors = _powers(_INVERSE, ids.size, first=0)

    def spans(self, start: Array, stop: Array) -> Array:
        """No span may be empty."""
        result: Array = (self._sums[stop] - self._sums[start]) * self._divisors[stop - 1]
        return result

    def ending_at_each(self, width: int) -> Array:
        """For each id, the hash of the `width` ids that end with it, or of as many as there are."""
        result = self._sums[1:].copy()
        result[width:] -= self._sums[1:-width]
        result *= self._divisors
        return result


def unigram_bits(ids: Array) -> float:
    """The unigram entropy in bits, and at least 1. Lengths in bits suit any tokenizer."""
    share = np.unique(ids, return_counts=True)[1] / max(len(ids), 1)
    return max(1.0, float(-(share * np.log2(share)).sum()))


def _powers(base: int, count: int, first: int = 1) -> Array:
    known = _first_powers(base) if count < _CACHED_POWERS else _powers_from_zero(base, count + 1)
    return known[first : first + count]


@cache
def _first_powers(base: int) -> Array:
    return _powers_from_zero(base, _CACHED_POWERS)


def _powers_from_zero(base: int, count: int) -> Array:
    factors = np.full(count, base, np.uint64)
    factors[0] = 1
    return np.cumprod(factors)


class GramSet:
    """A sorted set of hashes, of 32 or 64 bits."""

    def __init__(self, keys: Array) -> None:
        ordered = np.sort(keys)
        self.keys = ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(keys)]]

    def find(self, keys: Array) -> Array:
        """The index of each key in `self.keys`, or -1 if it is not there."""
        result, likely = np.full(keys.shape, -1), self._may_hold(keys)
        result[likely] = self.search(keys[likely])
        return result

    def found(self, keys: Array) -> Array:
        """The indices of those keys that are there."""
        index = self.search(keys[self._may_hold(keys)])
        result: Array = index[index >= 0]
        return result

    def search(self, keys: Array) -> Array:
        """The same as `find`, and faster where most of the keys are there."""
        if not len(self.keys):
            return np.full(keys.shape, -1)
        wanted, last = keys.ravel(), len(self.keys) - 1
        at = self._first.take(_slots(wanted, len(self._first)))
        found = self.keys.take(at)
        behind = np.flatnonzero(found < wanted)
        while len(behind := behind[at[behind] < last]):
            at[behind] += 1
            found[behind] = self.keys.take(at[behind])
            behind = behind[found[behind] < wanted[behind]]
        return np.where(found == wanted, at, -1).reshape(keys.shape)

    def _may_hold(self, keys: Array) -> Array:
        return self._sieve.take(_slots(keys, len(self._sieve)))

    @cached_property
    def _first(self) -> Array:
        """By a hash's top bits, where its search starts. This needs evenly spread keys."""
        size = 2 << min(len(self.keys).bit_length(), 23)
        counts = np.bincount(_slots(self.keys, size), minlength=size)
        first: Array = np.minimum(np.cumsum(counts) - counts, len(self.keys) - 1)
        return first.astype(np.int32)

    @cached_property
    def _sieve(self) -> Array:
        sieve = np.zeros(1 << min(len(self.keys).bit_length() + 6, _MOST_SIEVE_BITS), bool)
        sieve[_slots(self.keys, len(sieve))] = True
        return sieve


def _slots(keys: Array, count: int) -> Array:
    """The top bits of each key, as one of `count` slots, which is a power of 2."""
    slots: Array = keys >> 8 * keys.itemsize + 1 - count.bit_length()
    return slots.view(f"i{keys.itemsize}")
