"""nanoGPT's character vocabulary. Its entries may also be longer than one character."""

import re
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
from numpy.typing import NDArray

from rewardcli.errors import ConfigurationError, TokenizationError
from rewardcli.tokenization.base import BaseTokenizer, Ids, IdsLike, id_dtype
from rewardcli.tokenization.coverage import UnknownCharacterError, code_points
from rewardcli.tokenization.offsets import utf8
from rewardcli.tokenization.spelling import Spelling, decoded_bytes, spelling_of


class CharTokenizer(BaseTokenizer):
    """With neither `vocabulary` nor `meta_path`, `fit` learns the sorted alphabet.

    `spelling` says how the entries are turned into text. By default, the entries themselves tell.
    """

    name = "char"
    checks_own_text = True

    def __init__(
        self,
        vocabulary: list[str] | None = None,
        meta_path: Path | None = None,
        spelling: str | None = None,
    ) -> None:
        if meta_path is not None:
            from rewardcli.tokenization.meta import read_vocabulary

            vocabulary, recorded = read_vocabulary(Path(meta_path))
            spelling = spelling or recorded
        if spelling not in (None, *get_args(Spelling)):
            raise ConfigurationError(
                f"The char tokenizer has no spelling {spelling!r}.",
                f"Choose one of: {', '.join(get_args(Spelling))}.",
            )
        self._entries = list(vocabulary or [])
        self._given_spelling = spelling
        self._spelling = cast(Spelling, spelling or spelling_of(self._entries))
        if self._spelling not in ("plain", "unknown"):
            self.input_kind = "none"

    @property
    def needs_fit(self) -> bool:
        return not self._entries

    def fit(self, inputs: Iterable[str], /) -> None:
        seen = np.zeros(sys.maxunicode + 1, bool)
        for text in inputs:
            if text.isascii():  # dropping the known bytes is several times faster than marking them
                text = (
                    text.encode()
                    .translate(None, bytes(np.flatnonzero(seen[:128]).tolist()))
                    .decode()
                )
            seen[code_points(text)] = True
        self._entries = [chr(point) for point in np.flatnonzero(seen)]

    @property
    def vocab_size(self) -> int:
        if self.needs_fit:
            raise TokenizationError(
                "The char tokenizer has no vocabulary.", "Give a meta.pkl with --meta-path."
            )
        return len(self._entries)

    def encode(self, text: str, /) -> Ids:
        if self.input_kind == "none":
            raise TokenizationError(
                f"This is a {self._spelling} vocabulary. It can decode ids, but encoding text "
                "also needs its merges or scores, which a meta.pkl does not hold.",
                "Use the token files, or give its tokenizer.json with --tokenizer-path.",
            )
        if self._long_entries:
            return self._encode_longest_first(text)
        if text.isascii() and self._byte_table:
            ids: Ids = np.frombuffer(text.encode().translate(self._byte_table), np.uint8)
            unknown = 255
        else:
            ids, unknown = self._table.take(code_points(text)), self.vocab_size
        if ids.max(initial=0) == unknown:
            raise UnknownCharacterError(text[int(ids.argmax())])
        return ids.astype(id_dtype(self.vocab_size))

    def _encode_longest_first(self, text: str) -> Ids:
        try:
            ids = [self._ids[piece] for piece in self._pieces.findall(text)]
        except KeyError as error:
            raise UnknownCharacterError(error.args[0]) from None
        return np.array(ids, id_dtype(self.vocab_size))

    def decode(self, ids: IdsLike, /) -> str:
        if self._spelling in ("plain", "unknown"):
            return "".join([self._entries[i] for i in self.checked(ids)])
        text = b"".join(self._decoded_bytes(self.checked(ids))).decode(errors="replace")
        return text.removeprefix(" ") if self._spelling in ("sentencepiece", "wordpiece") else text

    def _decoded_bytes(self, ids: list[int]) -> list[bytes]:
        return decoded_bytes((self._token_table[i] for i in ids), self._spelling)

    @property
    def decoding_doubt(self) -> str | None:
        if self._spelling != "unknown":
            return None
        return (
            "The vocabulary's entries are words or subwords, and it is not known how they are "
            "joined into text. If nothing goes between them, add --tokenizer-option spelling=plain."
        )

    def cut_point(self, text: str, start: int) -> int | None:
        # No entry can span two characters that are neighbours in none of them.
        cuts = range(max(start, 1), len(text))
        return next((i for i in cuts if text[i - 1 : i + 1] not in self._inner_pairs), None)

    def tokens(self) -> Iterable[bytes]:
        return map(utf8, self._entries)

    def options(self) -> dict[str, Any]:
        given = {"spelling": self._given_spelling} if self._given_spelling else {}
        return {"vocabulary": list(self._entries), **given}

    def details(self) -> dict[str, str]:
        alphabet = "".join(entry for entry in self._entries if len(entry) == 1)
        details = {"alphabet": repr(alphabet[:200]) + (" ..." if len(alphabet) > 200 else "")}
        if longer := self._long_entries:
            details["longer entries"] = f"{len(longer):,}, such as {longer[:5]}"
        if self._spelling != "plain":
            details["spelling"] = self._spelling
        return details

    def nanogpt_meta(self) -> dict[str, Any]:
        itos = dict(enumerate(self._entries))
        return {"vocab_size": self.vocab_size, "itos": itos, "stoi": self._ids}

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {self._entries[i]: i for i in range(self.vocab_size) if self._entries[i]}

    @cached_property
    def _long_entries(self) -> list[str]:
        return sorted((entry for entry in self._ids if len(entry) > 1), key=len, reverse=True)

    @cached_property
    def _inner_pairs(self) -> set[str]:
        return {entry[i : i + 2] for entry in self._long_entries for i in range(len(entry) - 1)}

    @cached_property
    def _pieces(self) -> re.Pattern[str]:
        return re.compile("|".join([*map(re.escape, self._long_entries), "."]), re.DOTALL)

    @cached_property
    def _table(self) -> NDArray[np.uint32]:
        """Code point -> id, or `vocab_size` for a character that has none."""
        table = np.full(sys.maxunicode + 1, self.vocab_size, np.uint32)
        table[[ord(entry) for entry in self._ids]] = list(self._ids.values())
        return table

    @cached_property
    def _byte_table(self) -> bytes | None:
        """The table for ASCII text and the much faster `bytes.translate`. 255 marks no id."""
        ids = [self._ids.get(chr(byte)) for byte in range(128)]
        if any(i is not None and i >= 255 for i in ids):
            return None
        return bytes(255 if i is None else i for i in ids).ljust(256, b"\xff")
