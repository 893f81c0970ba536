"""Edited negatives: one number or name changes, and K is the first changed token."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from random import Random
from typing import NamedTuple

import numpy as np

from rewardcli.dataset.negatives.rows import CONTEXT, Made, SourceRows
from rewardcli.tokenization.words import word_pattern

_MENTIONS_TRIED = 4  # in a row, as the one to change or as its replacement
_VALUES_TRIED = 16  # from other rows, as its replacement
_OWN_SHARE = 0.25  # of edits first try another number or name from the same row
# Ordinals and the like are skipped, since "7nd" would give an edit away.
_NUMBER = re.compile(
    r"(?<![A-Za-z_\d])(?<!\d\.)(?>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?)(?![A-Za-z_])"
)


class _Mention(NamedTuple):
    """A number or a name in a row's text."""

    value: str  # without the commas of a number
    start: int  # in characters
    stop: int

    @property
    def is_number(self) -> bool:
        return self.value[0].isdecimal()


class Editor:
    def __init__(self, rows: SourceRows) -> None:
        self._rows, self._tokenizer = rows, rows.tokenizer
        self._prompt, self._ended = rows.prompt, rows.ended

    def edit(self, row: int, random: Random, final: bool | None) -> Made | None:
        """Half of the edits change every mention from K on, and the others only one."""
        is_final = final or (final is None and self._prompt[row] > 0 and random.random() < 0.5)
        is_throughout = random.random() < 0.5
        made = self._edit(row, is_final, is_throughout, random)
        if not made and is_final and not final:
            return self._edit(row, False, is_throughout, random)
        return made

    @cached_property
    def _mentions(self) -> list[list[_Mention]]:
        """A name is a word that is capitalised inside a sentence more often than it is not."""
        inside, lower, capitalised = Counter[str](), Counter[str](), []
        for text, _ in self._rows.texts:
            lower.update(word_pattern().findall(text))
            found = []
            for match in word_pattern().finditer(text):
                if match[0][0].isupper():
                    word, start = re.split("['’]", match[0])[0], match.start()
                    if len(word) > 2 and word[1:].islower() and word.isalpha():
                        found.append(_Mention(word, start, start + len(word)))
                        before = text[max(0, start - 2) : start]
                        inside[word] += before == ", " or (before.islower() and before[-1] == " ")
            capitalised.append(found)
        mentions = []
        for (text, _), found in zip(self._rows.texts, capitalised, strict=True):
            names = [m for m in found if inside[m.value] > lower[m.value.lower()]]
            numbers = [_Mention(m[0].replace(",", ""), *m.span()) for m in _NUMBER.finditer(text)]
            whole = (m for m in names + numbers if m.stop < len(text))  # N may cut the last one
            mentions.append(sorted(whole, key=lambda m: m.start))
        return mentions

    def _tokens_of(self, row: int, mention: _Mention) -> tuple[int, int]:
        """The span of the tokens that hold a mention, widened to whole characters."""
        starts = self._rows.texts[row][1]
        first = np.flatnonzero((starts >= 0) & (starts <= mention.start))[-1]
        return int(first), int(np.argmax(starts >= mention.stop))

    def _shape(self, row: int, mention: _Mention) -> str:
        """What a replacement must match: a name's token count, or a number's pattern of digits."""
        if not mention.is_number:
            start, stop = self._tokens_of(row, mention)
            return f"name of {stop - start}"
        zeros = re.sub(r"\d", lambda digit: chr(ord(digit[0]) - int(digit[0])), mention.value)
        return f"{zeros} {mention.value[0] == zeros[0]}"

    def _changeable(self, row: int) -> list[_Mention]:
        first = max(1, int(self._prompt[row]))
        starts = self._rows.texts[row][1][first:]
        start = starts[np.argmax(starts >= 0)] if len(starts) else 0
        return [mention for mention in self._mentions[row] if mention.start >= start]

    def _final(self, row: int) -> list[_Mention]:
        return [m for m in self._changeable(row) if m.is_number][-1:] if self._ended[row] else []

    @cached_property
    def _stock(self) -> dict[tuple[bool, str], list[str]]:
        """The split's own values, by (is a final answer, shape). Random digits would stand out."""
        stock = defaultdict(list)
        for row in np.argsort(self._rows.keys).tolist():
            for is_final, mentions in ((False, self._changeable(row)), (True, self._final(row))):
                for mention in mentions:
                    stock[is_final, self._shape(row, mention)].append(mention.value)
        return dict(stock)

    def _edit(self, row: int, is_final: bool, is_throughout: bool, random: Random) -> Made | None:
        changeable = self._changeable(row)
        targets = self._final(row) if is_final else random.sample(changeable, len(changeable))
        # Changing what the text has already said contradicts it, so such mentions come first.
        first = {m.value: m for m in reversed(self._mentions[row])}
        targets.sort(key=lambda mention: first[mention.value] is mention)
        for target in targets[:_MENTIONS_TRIED]:
            changed = [target]
            if is_throughout:
                start = 0 if is_final else target.start
                changed = [m for m in changeable if m.value == target.value and m.start >= start]
            for value in self._replacements(row, target, is_final, random):
                if value != target.value and (made := self._replaced(row, changed, value)):
                    return made
        return None

    def _replacements(self, row: int, old: _Mention, final: bool, random: Random) -> Iterator[str]:
        shape = self._shape(row, old)
        if random.random() < _OWN_SHARE:
            own = [m.value for m in self._mentions[row] if self._shape(row, m) == shape]
            yield from random.sample(own, min(len(own), _MENTIONS_TRIED))
        for is_final in (True, False) if final else (False,):
            if stock := self._stock.get((is_final, shape)):
                yield from random.choices(stock, k=_VALUES_TRIED)
        if old.is_number:  # no other number has its shape, so its first digit changes
            zero = ord(old.value[0]) - int(old.value[0])
            yield from (chr(zero + d) + old.value[1:] for d in random.sample(range(1, 10), 9))

    def _replaced(self, row: int, mentions: list[_Mention], value: str) -> Made | None:
        """The row with `value` for each mention, if that takes as many tokens."""
        assert self._tokenizer
        (text, starts), old, new = self._rows.texts[row], self._rows.ids(row), self._rows.ids(row)
        spans = [self._tokens_of(row, mention) for mention in mentions]
        for mention, (start, stop) in zip(mentions, spans, strict=True):
            word, digits = value, iter(value)
            if mention.is_number:
                written = text[mention.start : mention.stop]
                word = "".join(c if c == "," else next(digits) for c in written)
            # Some tokenizers add a space at the start of a text, so the context is encoded too.
            lead = new[max(0, start - CONTEXT) : start]
            context = self._tokenizer.decode(lead)  # rewardcli: ignore[retokenization]
            piece = text[starts[start] : mention.start] + word + text[mention.stop : starts[stop]]
            before, after = self._rows.encode(context), self._rows.encode(context + piece)
            if after[: len(before)] != before or len(after) - len(before) != stop - start:
                return None
            new[start:stop] = after[len(before) :]
        if new == old or not all(self._rows.is_canonical(row, new, *span) for span in spans):
            return None
        return new, next(i for i, (a, b) in enumerate(zip(old, new, strict=True)) if a != b)
