"""The one rule for what is held out. A validation row has leaked if the training text has

- its prompt, or
- all of its text, at any offset, or
- a tenth of its text, in passages that are longer than a common phrase.

Text that training repeats all the time is boilerplate, which new text would have too. So a prompt
that most training rows share is no leak, and a boilerplate passage does not count toward the tenth.
"""

import hashlib
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from rewardcli.ngrams import Array, GramSet, Hasher, unigram_bits
from rewardcli.progress import Progress, counting, silent

LOT_TOKENS = 1 << 16  # a lot is a batch of rows that is hashed at once, and fits the CPU cache
LEAKED = "text that the training split also has"
TOLERATED_SHARE = 0.02  # of validation rows, before a leak is worth a warning

_PASSAGE_BITS = 200  # a passage's unigram entropy: about 42 characters, or 22 GPT-2 tokens
_SHORTEST_PASSAGE_BITS = 110
_LEAKED_SHARE = 0.1
_STOCK_SHARE, _STOCK_COUNT = 0.01, 8  # boilerplate is in over 1% of training rows, and over 8
_KEYS_HELD = 1 << 20  # validation hashes in memory; more take another pass over the training text
# The kinds of hash, added to its top bits. _SHORTENED is of a prompt without its last token.
_PASSAGE, _PROMPT, _WHOLE, _SHORTENED = range(4)


class Rows(NamedTuple):
    ids: Array  # [rows, N]
    length: Array  # [rows], with the prompt
    prompt_length: Array  # [rows]
    offset: Array | None = None
    """[rows]: where blocks begin in their stream, so that a passage can span neighbours."""


@dataclass(frozen=True)
class Text:
    """One split, which can be read any number of times."""

    lots: Callable[[], Iterable[Rows]]
    tokens: int
    """An estimate. It sizes the progress bar, and the stride between the passages looked for."""
    stands_alone: bool
    """Whether each row is a document or an answer, and not a cut from a stream."""

    @classmethod
    def of_stream(cls, chunks: Callable[[], Iterable[Array]], tokens: int) -> "Text":
        def lots() -> Iterator[Rows]:
            for chunk in chunks():
                for start in range(0, len(chunk), LOT_TOKENS):
                    ids = chunk[None, start : start + LOT_TOKENS]
                    yield Rows(ids, np.array([ids.size]), np.zeros(1, np.int64))

        return cls(lots, tokens, stands_alone=False)

    @classmethod
    def of(cls, parts: Sequence[Rows], stands_alone: bool) -> "Text":
        def lots() -> Iterator[Rows]:
            for rows in parts:
                for lot in lots_of(len(rows.ids), rows.ids.shape[1]):
                    offset = None if rows.offset is None else rows.offset[lot]
                    yield Rows(rows.ids[lot], rows.length[lot], rows.prompt_length[lot], offset)

        return cls(lots, sum(int(rows.length.sum()) for rows in parts), stands_alone)


def lots_of(count: int, width: int) -> Iterator[Array]:
    """The indices of `count` rows of that width, in batches of about `LOT_TOKENS` ids."""
    step = max(1, LOT_TOKENS // max(width, 1))
    return (np.arange(start, min(start + step, count)) for start in range(0, count, step))


@dataclass(frozen=True)
class Leaks:
    is_leaked: Array  # [validation rows]
    shared_prompts: int
    """How many of the leaked rows have a prompt that train has."""
    passage_tokens: int

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.is_leaked))

    def sentence(self, rows: str) -> str:
        verb = "is" if self.count == 1 else "are"
        return f"{self.count:,} of {len(self.is_leaked):,} validation {rows} {verb} {LEAKED}"


def passage_tokens(ids: Array, longest: float = math.inf) -> int:
    """The tokens in a passage of text like `ids`, whose longest unbroken run is `longest`."""
    bits = unigram_bits(ids)
    wanted = min(_PASSAGE_BITS / bits, longest * 3 / 4)
    return math.ceil(max(_SHORTEST_PASSAGE_BITS / bits, wanted))


def find_leaks(val: Text, train: Text, progress: Progress = silent, width: int = 0) -> Leaks:
    """Which rows of `val` have leaked. Memory holds a byte a row, and a bounded set of hashes."""
    lots = iter(val.lots())
    if (first := next(lots, None)) is None:
        return Leaks(np.zeros(0, bool), 0, 0)
    ids, start = _joined(first)
    run_start, run_stop = _runs(first, start)
    width = width or passage_tokens(ids, (run_stop - run_start).max())
    stride = max(1, width // 2, val.tokens // _KEYS_HELD)

    held: list[_Sought] = []
    results, keys = [], 0
    for rows in chain([first], lots):
        if keys >= 2 * _KEYS_HELD:
            results.append(_search(held, train, width, progress))
            held, keys = [], 0
        held.append(_sought(rows, val.stands_alone, width, stride))
        keys += len(held[-1].keys)
    results.append(_search(held, train, width, progress))
    masks, prompts = zip(*results, strict=True)
    return Leaks(np.concatenate(masks), sum(prompts), width)


def find_copies(val: Text, train: Text) -> Leaks:
    """Like `find_leaks`, but only a row that `train` has whole counts."""

    def lots() -> Iterator[Rows]:
        return (rows._replace(prompt_length=0 * rows.length) for rows in val.lots())

    longer_than_any = 1 + next(lots()).ids.shape[1]
    return find_leaks(replace(val, lots=lots), train, width=longer_than_any)


class _Sought(NamedTuple):
    keys: Array
    kind: Array  # [keys]
    row: Array  # [keys], within its lot
    length: Array  # [rows]


def _sought(rows: Rows, stands_alone: bool, width: int, stride: int) -> _Sought:
    """The hashes to look for in train: of each row's passages, its prompt, or all of it."""
    ids, start = _joined(rows)
    first, stop = start + rows.prompt_length, start + rows.length
    run_start, run_stop = _runs(rows, start)
    # A block that is shorter than a passage is judged by the passage around it.
    is_short = stop - first < width
    can_reach = is_short & (run_stop - run_start >= width) & (not stands_alone)
    around = np.clip((start + stop - width) // 2, run_start, run_stop - width)
    first = np.where(can_reach, around, first)
    room = np.where(can_reach, 0, stop - first - width)
    counts = np.where(room >= 0, 1 + -(-room // stride), 0)
    row = np.repeat(np.arange(len(counts)), counts)
    step = np.arange(len(row)) - np.repeat(np.cumsum(counts) - counts, counts)
    at = first[row] + np.minimum(step * stride, room[row])

    # The natural prefixes of an old dataset may be a token or two, and would match by chance.
    is_whole = (rows.length > 0) if stands_alone else (rows.length == rows.ids.shape[1])
    hasher, prompt = Hasher(ids), rows.prompt_length
    # A prompt's last token may merge with the answer, so one prompt has two lengths in ids.
    parts = [
        (hasher.spans(at, at + width), row, _PASSAGE),
        (*_keys(hasher, start, rows.length * (is_whole & (counts == 0)), _WHOLE), _WHOLE),
        (*_keys(hasher, start, prompt, _PROMPT), _PROMPT),
        (*_keys(hasher, start, prompt, _SHORTENED), _PROMPT),
        (*_keys(hasher, start, prompt - 1, _PROMPT), _PROMPT),
    ]
    keys, numbers, kinds = zip(*parts, strict=True)
    kind = np.repeat(np.array(kinds, np.int8), list(map(len, keys)))
    return _Sought(
        np.concatenate(keys), kind, np.concatenate(numbers).astype(np.int32), rows.length
    )


def _keys(hasher: Hasher, start: Array, size: Array, kind: int) -> tuple[Array, Array]:
    """The hash of each row's first `size` ids, and the rows that have any."""
    rows = np.flatnonzero(size > 0)
    return hasher.spans(start[rows], (start + size)[rows]) + np.uint64(kind << 62), rows


def _search(
    held: Sequence[_Sought], train: Text, width: int, progress: Progress
) -> tuple[Array, int]:
    """Which of these rows have leaked, and how many of them through their prompts."""
    keys, kind, row, length = map(np.concatenate, zip(*held, strict=True))
    sizes = [len(lot.length) for lot in held]
    row += np.repeat(np.cumsum(sizes) - sizes, [len(lot.keys) for lot in held])
    wanted = GramSet(keys)
    uses, train_rows, train_tokens = _count(wanted, train, width, progress)
    uses = uses[wanted.find(keys)]

    def in_each_row(is_counted: Array) -> Array:
        return np.bincount(row[is_counted], minlength=len(length))

    is_passage, is_found = kind == _PASSAGE, uses > 0
    is_stock = uses > max(_STOCK_COUNT, _STOCK_SHARE * train_tokens / max(1, length.mean()))
    passages, found = in_each_row(is_passage), in_each_row(is_passage & is_found)
    rare = in_each_row(is_passage & is_found & ~is_stock)
    has_text = (found > 0) & ((found == passages) | (rare >= _LEAKED_SHARE * passages))
    asked = np.bincount(row, uses * (kind == _PROMPT), len(length))
    has_prompt = (asked > 0) & (2 * asked <= train_rows)
    has_row = in_each_row((kind == _WHOLE) & is_found) > 0
    return has_text | has_prompt | has_row, int(has_prompt.sum())


def _count(wanted: GramSet, train: Text, width: int, progress: Progress) -> tuple[Array, int, int]:
    """How often `train` has each key, and how many rows and tokens it has."""
    uses, tail, rows_read, tokens = np.zeros(len(wanted.keys), np.int64), np.zeros(0, int), 0, 0
    advance = counting(progress, "Comparing the splits", train.tokens, "tokens")
    for rows in train.lots() if len(uses) else ():
        # A passage across two rows that are not neighbours matches nothing, so none is masked.
        new, start = _joined(rows)
        ids, start = np.concatenate([tail, new]), start + len(tail)
        hasher = Hasher(ids)
        np.add.at(uses, wanted.found(hasher.ending_at_each(width)[width - 1 :]), 1)
        sizes = {
            _PROMPT: rows.prompt_length,
            _SHORTENED: rows.prompt_length - 1,
            _WHOLE: rows.length,
        }
        for kind, size in sizes.items():
            np.add.at(uses, wanted.found(_keys(hasher, start, size, kind)[0]), 1)
        tail = ids[max(0, len(ids) - width + 1) :]
        rows_read, tokens = rows_read + len(start), tokens + len(new)
        advance(len(new))
    return uses, rows_read, tokens


def _joined(rows: Rows) -> tuple[Array, Array]:
    """The rows end to end without their padding, and where each begins."""
    is_full = rows.length.min() == (width := rows.ids.shape[1])
    ids = rows.ids.ravel() if is_full else rows.ids[np.arange(width) < rows.length[:, None]]
    return ids, np.cumsum(rows.length) - rows.length


def _runs(rows: Rows, start: Array) -> tuple[Array, Array]:
    """For each row, where the unbroken text that holds it begins and ends."""
    is_first = np.ones(len(start), bool)
    if rows.offset is not None:
        is_first[1:] = np.diff(rows.offset) != rows.length[:-1]
    edges = np.append(start[is_first], start[-1] + rows.length[-1])
    run = np.cumsum(is_first) - 1
    return edges[run], edges[run + 1]


class PromptSplit:
    """Cuts records into two splits so that each conversation, and each prompt, lies in one.

    Where none repeats, validation is the last records. Hashes wait on disk, and only those of the
    last records are held in memory.
    """

    def __init__(self, by_prompt: bool = True) -> None:
        self._by_prompt = by_prompt
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115

    def add(self, opening: str, prompt: str) -> None:
        """`opening` is the first question, and `prompt` is all that precedes the last answer."""
        alone = f"\0{self._count}"  # the key of a record that is a group by itself
        for text in (opening, prompt, alone) if self._by_prompt else [alone] * 3:
            data = text.strip().encode(errors="surrogatepass")
            self._file.write(hashlib.blake2b(data, digest_size=8).digest())
        self._count += 1

    def in_validation(self, train_split: float) -> Iterator[bool]:
        """For each record that was added, whether it goes to the validation split."""
        total = self._count
        cut = max(1, min(int(total * train_split), total - 1))
        # Records are grouped by their opening. Where that is too common, such as "Hi", they are
        # grouped by their prompt. Where that is too common as well, each record is its own group.
        too_common: list[Array] = []
        with self._file:
            for most in (min(max(total - cut, _STOCK_COUNT), total // 2), total // 2, total):
                groups, first, size = self._last_groups(cut, too_common)
                if not (size > most).any():
                    break
                too_common.append(groups[size > most])
            latest = np.argsort(-first)
            after = np.cumsum(size[latest])
            chosen = GramSet(groups[latest][(after - size[latest] < total - cut) & (after < total)])
            for _, keys in self._groups(0, too_common):
                yield from (chosen.find(keys) >= 0).tolist()

    def _last_groups(self, cut: int, too_common: list[Array]) -> tuple[Array, Array, Array]:
        """The groups of the records from `cut` on, with each one's first record and its size."""
        last = [keys for _, keys in self._groups(cut, too_common)]
        groups = GramSet(np.concatenate([np.zeros(0, np.uint64), *last]))
        first, size = np.full(len(groups.keys), self._count), np.zeros(len(groups.keys), np.int64)
        for start, keys in self._groups(0, too_common):
            index = groups.find(keys)
            np.minimum.at(first, index[index >= 0], start + np.flatnonzero(index >= 0))
            np.add.at(size, index[index >= 0], 1)
        return groups.keys, first, size

    def _groups(self, first: int, too_common: list[Array]) -> Iterator[tuple[int, Array]]:
        self._file.seek(24 * first)
        for start in range(first, self._count, LOT_TOKENS):
            levels = np.frombuffer(self._file.read(24 * LOT_TOKENS), "<u8").reshape(-1, 3)
            keys = levels[:, 0]
            for level, common in enumerate(too_common, 1):
                keys = np.where(np.isin(keys, common), levels[:, level], keys)
            yield start, keys
