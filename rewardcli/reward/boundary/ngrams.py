"""How often each n-gram was seen in natural text, in sampled text, and earlier in its own row.

Everything here looks only at a token and those before it, so padding on the right is harmless.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise

import numpy as np

from rewardcli.progress import Progress, silent
from rewardcli.reward.scorer import Array

# Stored tables depend on these two and on `_keys`: changing one makes a new format version.
LEVELS_PER_NAT = 16  # a count c is kept in one byte, as 16 ln(1 + c)
REPEAT_ORDERS = (1, 2, 4, 8, 16, 32)

_MAX_ORDER = 8
_MAX_ENTRIES = 8_000_000  # 48 MB on disk
_USEFUL_SHARE = 0.05


@dataclass(frozen=True)
class CountTable:
    """The n-grams of one order."""

    keys: Array  # [entries] uint32, sorted
    levels: Array  # [entries, 2] uint8: in natural text, in sampled text

    def look_up(self, keys: Array) -> Array:
        """The levels [..., 2] of these keys, and 0 for those that it lacks."""
        shift, first, entries = self._index
        wanted = keys.ravel()
        at = first.take(wanted >> shift)
        found = entries.take(at)
        behind = np.flatnonzero(found >> 16 < wanted)
        while len(behind):
            at[behind] += 1
            found[behind] = entries.take(at[behind])
            behind = behind[found[behind] >> 16 < wanted[behind]]
        levels: Array = (found * (found >> 16 == wanted)).astype("<u2")
        return levels.view(np.uint8).reshape(*keys.shape, 2)

    @cached_property
    def _index(self) -> tuple[int, Array, Array]:
        """Keys are hashes, so their top bits say where to start: far quicker than a binary search.

        It is a shift, the first entry for each value of the top bits, and the entries, each a key
        with its two levels in its low bytes. A last entry is larger than every key.
        """
        shift = 32 - min(max(len(self.keys).bit_length(), 1), 24)
        counts = np.bincount(self.keys >> shift, minlength=1 << 32 - shift)
        levels = np.ascontiguousarray(self.levels).view("<u2")[:, 0]
        entries = np.append(self.keys.astype(np.int64) << 16 | levels, 1 << 48)
        return shift, (np.cumsum(counts) - counts).astype(np.int32), entries


def count(
    rows: Array, sides: Array, folds: Array, progress: Progress
) -> tuple[list[CountTable], Array]:
    """Tables for orders 1, 2, ..., and each row's levels [R, N, orders, 2] with its fold left out.

    `sides` [R, N, 2] says which tokens count as natural and as sampled. `folds` [R] is sorted.
    Leaving out a stretch of the corpus, and not one block, makes a training row look as unfamiliar
    as new text will: neighbouring blocks share their names and topics.
    """
    tables: list[CountTable] = []
    levels = []
    edges = np.searchsorted(folds, np.arange(folds[-1] + 2))
    for order, keys in enumerate(islice(_keys(rows), _MAX_ORDER), start=1):
        progress("Counting n-grams", order - 1, _MAX_ORDER)
        distinct, index = np.unique(keys, return_inverse=True)
        counted = sides[:, order - 1 :]
        totals = _tally(index, counted, len(distinct))
        elsewhere = np.zeros(sides.shape, np.uint8)
        for start, stop in pairwise(edges):
            fold = index[start:stop]
            others = totals - _tally(fold, counted[start:stop], len(distinct))
            elsewhere[start:stop, order - 1 :] = _level(others[fold])
        seen = totals.any(axis=1)
        familiar = np.count_nonzero(elsewhere[sides[..., 0], 0]) / np.count_nonzero(sides[..., 0])
        entries = np.count_nonzero(seen) + sum(len(table.keys) for table in tables)
        if tables and (familiar < _USEFUL_SHARE or entries > _MAX_ENTRIES):
            break
        tables.append(CountTable(distinct[seen], _level(totals[seen])))
        levels.append(elsewhere)
    return tables, np.stack(levels, axis=2)


def tables_of(rows: Array, is_natural: Array) -> list[CountTable]:
    """Tables of natural text alone. `is_natural` [R, N] says which tokens count."""
    sides = np.stack([is_natural, np.zeros_like(is_natural)], -1)
    return count(rows, sides, np.arange(len(rows)) * 2 // len(rows), silent)[0]


def levels_elsewhere(rows: Array, is_counted: Array, folds: Array, orders: int) -> Array:
    """[R, N, orders]: the level of each n-gram among the counted tokens of the other folds."""
    levels = np.zeros((*rows.shape, orders), np.uint8)
    size = int(folds.max()) + 1
    for i, keys in enumerate(islice(_keys(rows), orders)):
        distinct, index = np.unique(keys, return_inverse=True)
        own = index * size + folds[:, None]
        counts = np.bincount(own[is_counted[:, i:]], minlength=len(distinct) * size)
        levels[:, i:, i] = _level(counts.reshape(-1, size).sum(1)[index] - counts[own])
    return levels


def look_up(tables: list[CountTable], rows: Array) -> Array:
    """Levels [R, L, orders, 2] of the n-grams that end at each token."""
    levels = np.zeros((*rows.shape, len(tables), 2), np.uint8)
    for i, (table, keys) in enumerate(zip(tables, _keys(rows), strict=False)):
        levels[:, i:, i] = table.look_up(keys)
    return levels


def repeats(rows: Array, reach: int) -> Array:
    """[R, L]: how many of REPEAT_ORDERS fit in the longest repeat that ends at each token.

    A repeat counts within `reach` tokens, as far as training rows could show one. The longest
    order counts at any distance, or a loop longer than a block would go unseen.
    """
    result = np.zeros(rows.shape, np.uint8)
    for order, keys in enumerate(islice(_keys(rows), REPEAT_ORDERS[-1]), start=1):
        if order not in REPEAT_ORDERS:
            continue
        # Each key carries its position, because a plain sort is far quicker than a stable argsort.
        tagged = np.sort(keys.astype(np.int64) << 31 | np.arange(keys.shape[1]), axis=1)
        in_order, positions = tagged >> 31, tagged & (1 << 31) - 1
        again = in_order[:, 1:] == in_order[:, :-1]
        if order != REPEAT_ORDERS[-1]:
            again &= np.diff(positions, axis=1) < reach
        row, column = np.nonzero(again)
        result[row, positions[row, column + 1] + order - 1] = REPEAT_ORDERS.index(order) + 1
    return result


def _keys(rows: Array) -> Iterator[Array]:
    """For n = 1, 2, ..., L: a 32-bit hash [R, L - n + 1] of each n-gram."""
    tokens = (rows.astype(np.uint64) + 1) * np.uint64(0xBF58476D1CE4E5B9)
    state = tokens
    for order in range(1, rows.shape[1] + 1):
        yield (state >> 32).astype(np.uint32)
        state = state[:, :-1]
        state = (state ^ (state >> 29)) * np.uint64(0x9E3779B97F4A7C15) + tokens[:, order:]


def _tally(index: Array, sides: Array, size: int) -> Array:
    return np.stack([np.bincount(index[sides[..., s]], minlength=size) for s in (0, 1)], axis=1)


def _level(counts: Array) -> Array:
    scaled: Array = np.rint(LEVELS_PER_NAT * np.log1p(counts, dtype=np.float32))
    return scaled.clip(max=255).astype(np.uint8)
