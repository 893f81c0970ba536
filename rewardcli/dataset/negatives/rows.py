"""The natural rows that negatives are made from, as ids and as text."""

import hashlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rewardcli.dataset.samples import Integers, NaturalRows
from rewardcli.errors import TokenizationError
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.offsets import utf8

CONTEXT = 6  # tokens on each side of a change that are encoded again to test it

Made = tuple[list[int], int]  # a negative without padding, and its K


class SourceRows:
    def __init__(
        self,
        natural: NaturalRows,
        tokenizer: BaseTokenizer | None,
        end_ids: Sequence[int],
        seed: int,
    ) -> None:
        self.natural, self.end_ids, self._seed = natural, list(end_ids), seed
        self.alignment = tokenizer.block_alignment if tokenizer else 1
        is_text = tokenizer and tokenizer.display_kind == "text" and not tokenizer.decoding_doubt
        self.tokenizer = tokenizer if is_text else None
        self.prompt, self.length = natural.prompt_length, natural.length
        self.size = self.length - self.prompt
        self.ended = np.isin(natural.ids[np.arange(len(natural)), self.length - 1], self.end_ids)

    def ids(self, row: int) -> list[int]:
        ids: list[int] = self.natural.ids[row, : self.length[row]].tolist()
        return ids

    def _digests(self, lengths: Integers) -> Integers:
        """[rows]: a hash of the seed and of each row's first `lengths` ids."""
        starts = (ids[:n].astype("<u4") for ids, n in zip(self.natural.ids, lengths, strict=True))
        hashes = (hashlib.sha256(b"%d " % self._seed + s.tobytes()).digest()[:8] for s in starts)
        return np.frombuffer(b"".join(hashes), "<i8")

    @cached_property
    def keys(self) -> Integers:
        return self._digests(self.length)

    @cached_property
    def prompt_keys(self) -> Integers:
        return np.where(self.prompt > 0, self._digests(self.prompt), self.keys)

    @cached_property
    def texts(self) -> list[tuple[str, NDArray[np.int32]]]:
        """Each row's text, and the character at which each token starts: -1 inside a character."""
        assert self.tokenizer
        texts = []
        for row in range(len(self.natural)):
            text, ends = self.tokenizer.decode_with_ends(self.ids(row))
            is_first = np.frombuffer(utf8(text) + b" ", np.uint8) & 0xC0 != 0x80
            starts = np.where(is_first, np.cumsum(is_first) - 1, -1)[np.append(0, ends)]
            texts.append((text, starts.astype(np.int32)))
        return texts

    def is_canonical(self, row: int, new: list[int], start: int, stop: int) -> bool:
        """Whether `new` survives decoding and encoding around the change from `start` to `stop`.

        Where the natural row does not survive either, the negative cannot stand out.
        """

        def survives(ids: list[int]) -> bool:
            assert self.tokenizer
            window = ids[max(0, start - CONTEXT) : stop + CONTEXT]
            text = self.tokenizer.decode(window)  # rewardcli: ignore[retokenization]
            again = self.encode(text)
            inner = ids[max(0, start - 2) : stop + 2]
            return any(again[i : i + len(inner)] == inner for i in range(len(again)))

        return not self.tokenizer or survives(new) or not survives(self.ids(row))

    def encode(self, text: str) -> list[int]:
        assert self.tokenizer
        try:
            return self.tokenizer.checked(self.tokenizer.encode_special(text))
        except TokenizationError:
            return []
