"""Displaced negatives: after K, a row goes on with the text of another row, its lender."""

import re
import unicodedata
from functools import cache, cached_property
from random import Random

import numpy as np
from numpy.typing import NDArray

from rewardcli.dataset.negatives.rows import Made, SourceRows
from rewardcli.dataset.samples import Integers

_NEAR = 4  # rows on each side that may lend a passage of the same document
_ALIKE = 16  # rows on each side, in order of length, that may lend their text
_TAG = re.compile(r"<[/|]?[^\s<>\d]{2,30}>|\[/?[A-Z_]{2,30}\]")  # such as </think>
_SPACE, _NEWLINE, _UNSPACED = map(ord, " \n\t")


class Displacer:
    def __init__(self, rows: SourceRows) -> None:
        self._rows, self._tokenizer = rows, rows.tokenizer
        self._prompt, self._ended = rows.prompt, rows.ended

    def displace(self, row: int, random: Random) -> Made | None:
        """Half of the answers are replaced whole. In the other rows, K lies between two words."""
        lenders = self._lenders(row, random)
        ways = random.sample([self._spliced, self._swapped], 2)
        made = (way(row, lender, random) for way in ways for lender in lenders)
        return next(filter(None, made), None)

    @cached_property
    def _by_size(self) -> tuple[Integers, Integers]:
        """The rows in order of ending and length, and each row's place in that order."""
        order = np.lexsort((self._rows.keys, self._rows.size, self._ended))
        return order, np.argsort(order)

    @cached_property
    def _by_offset(self) -> tuple[Integers, Integers, Integers]:
        """The rows in the corpus's order, each one's place in it, and the document it ends in."""
        natural, mark = self._rows.natural, self._tokenizer.end_of_text if self._tokenizer else None
        offset = np.arange(len(natural)) if natural.offset is None else natural.offset
        order = np.argsort(offset, kind="stable")
        marks = self._rows.end_ids or ([] if mark is None else [mark])
        ends = (np.isin(natural.ids, marks) & natural.is_natural).sum(axis=1)
        place = np.argsort(order)
        return order, place, np.cumsum(ends[order])[place] - self._ended

    def _lenders(self, row: int, random: Random) -> list[int]:
        """Rows with another prompt and the same kind of ending, best first."""

        def around(order: Integers, place: Integers, reach: int) -> list[int]:
            rows = order[max(0, place[row] - reach) : place[row] + reach + 1]
            rows = rows[self._ended[rows] == self._ended[row]]
            rows = rows[self._rows.prompt_keys[rows] != self._rows.prompt_keys[row]]
            return random.sample(rows.tolist(), len(rows))

        size, alike = self._rows.size, around(*self._by_size, _ALIKE)
        alike.sort(key=lambda other: abs(size[other] - size[row]) // (1 + size[row] // 16))
        if self._prompt[row]:
            return alike
        order, place, document = self._by_offset
        return [r for r in around(order, place, _NEAR) if document[r] == document[row]] + alike

    @cached_property
    def _seams(self) -> NDArray[np.int32]:
        """[rows, N]: a code for the kind of word boundary before each token, or 0 inside a word."""
        seams = np.zeros(self._rows.natural.ids.shape, np.int32)
        for row, (text, starts) in enumerate(self._rows.texts if self._tokenizer else ()):
            kinds = np.fromiter(map(_kind_of, f"\0{text}\0\0"), np.int32)
            before, first, second = (kinds[starts[:-1].clip(min=0) + i] for i in range(3))
            was_blank, is_blank = ((k == _SPACE) | (k == _NEWLINE) for k in (before, first))
            is_gap = (is_blank & ~was_blank) | ((before == _NEWLINE) & ~is_blank)
            is_gap |= (first == _UNSPACED) & ~was_blank
            kind = before << 16 | first << 8 | second * is_blank
            seams[row, : len(kind)] = kind * (is_gap & (starts[:-1] > 0))
        if not (seams.any() or (self._tokenizer and self._prompt.any())):  # signals, or DNA
            seams[:, :: self._rows.alignment] = 1
        return seams

    def _swapped(self, row: int, lender: int, random: Random) -> Made | None:
        """The row's prompt with the lender's answer."""
        prompt, size = int(self._prompt[row]), int(self._rows.size[row])
        answer = self._rows.ids(lender)[self._prompt[lender] :]
        if self._ended[row]:
            # The length may change as much either way, or a reward would learn that short is wrong.
            slack = min(max(2, size // 4), self._rows.natural.ids.shape[1] - prompt - size)
        else:
            answer, slack = answer[:size], 0
        if abs(len(answer) - size) <= slack and all(map(self._has_clean_start, (row, lender))):
            return self._joined(row, prompt, answer)
        return None

    def _has_clean_start(self, row: int) -> bool:
        """Whether the row has a prompt that does not end inside a word."""
        if not (self._prompt[row] and self._tokenizer):
            return bool(self._prompt[row])
        text, starts = self._rows.texts[row]
        at = starts[self._prompt[row]]
        return at > 0 and not all(chr(_kind_of(c)).isalnum() for c in text[at - 1 : at + 1])

    def _spliced(self, row: int, lender: int, random: Random) -> Made | None:
        """Replaces the row's last tokens with as many of the lender's, at like word boundaries."""
        length, other = int(self._rows.length[row]), int(self._rows.length[lender])
        most = int(min(self._rows.size[row], self._rows.size[lender])) - 1
        counts = np.arange(1 + self._ended[row], most + 1)
        ours, theirs = self._seams[row, length - counts], self._seams[lender, other - counts]
        if not len(counts := counts[(ours == theirs) & (ours > 0)]):
            return None
        count = int(counts[random.randrange(len(counts))])
        suffix = self._rows.ids(lender)[-count:]
        if self._tokenizer and self._prompt[row]:  # reasoning must still be closed exactly once
            lost, lent = map(self._tokenizer.decode, (self._rows.ids(row)[-count:], suffix))
            if _TAG.findall(lost) != _TAG.findall(lent):
                return None
        return self._joined(row, length - count, suffix)

    def _joined(self, row: int, k: int, suffix: list[int]) -> Made | None:
        ids, end = self._rows.ids(row), -1 if self._ended[row] else None
        read = self._tokenizer.decode if self._tokenizer else str
        if read(ids[k:end]).casefold().split() == read(suffix[:end]).casefold().split():
            return None
        new = ids[:k] + suffix
        return (new, k) if self._rows.is_canonical(row, new, k, k) else None


@cache
def _kind_of(character: str) -> int:
    """A character's class, under 128. Word boundaries between the same classes look alike."""
    if character.isspace():
        return _NEWLINE if character in "\r\n" else _SPACE
    if character.isdecimal():
        return ord("0")
    if character.isalpha() and unicodedata.east_asian_width(character) == "W":
        return ord("a") if "HANGUL" in unicodedata.name(character, "") else _UNSPACED
    if unicodedata.category(character)[0] in "LM":
        return ord("A" if character.isupper() else "a")
    return ord(character) if character.isascii() else 127
