"""The interface that every tokenizer implements, whether it is built in or a plug-in."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rewardcli.errors import TokenizationError
from rewardcli.files import StrPath
from rewardcli.tokenization.coverage import LosslessEncoder, probe_unknown_id
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.offsets import Offsets, ends_by_decoding, ends_of_pieces, utf8

Ids = NDArray[np.integer[Any]]
IdsLike = Ids | Sequence[int]


def id_dtype(vocab_size: int) -> np.dtype[Any]:
    """The type that ids of this vocabulary have on disk."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def fingerprint_of(tokens: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for token in tokens:
        digest.update(len(token).to_bytes(4, "little") + token)
    return digest.hexdigest()


class BaseTokenizer(ABC):
    """Subclasses give `name`, `vocab_size`, `encode` and `decode`; the rest has defaults.

    The constructor's annotated keyword parameters are the tokenizer's options. One called `path`
    receives `--tokenizer-path`.
    """

    name: ClassVar[str]
    """The name that it is registered under."""
    input_kind: str = "text"
    """What `encode` takes: "text", "signal", or "none"."""
    display_kind: ClassVar[str] = "text"
    """What `decode` gives: "text", "signal", or "numbers"."""
    checks_own_text: ClassVar[bool] = False
    """Whether `encode` itself refuses text that it would lose, so that no other check is needed."""

    _given: dict[str, Any] | None = None  # set by `build_tokenizer`

    @property
    @abstractmethod
    def vocab_size(self) -> int: ...

    @abstractmethod
    def encode(self, text: Any, /) -> IdsLike:
        """Ids for the input, with nothing added before or after. Called from several threads."""

    @abstractmethod
    def decode(self, ids: IdsLike, /) -> str:
        """The ids as a person would read them. For display and export only."""

    def decode_with_ends(self, ids: IdsLike, /) -> tuple[str, Offsets]:
        """`decode(ids)`, and the offset in its UTF-8 bytes at which each token ends.

        The offsets never decrease, and the last is the length of the text. A token that holds
        only part of a character ends inside that character.
        """
        tokens = self.checked(ids)
        text = self.decode(ids)  # rewardcli: ignore[retokenization, cross-tokenizer]
        data, pieces = utf8(text), self._decoded_bytes(tokens)
        ends = None if pieces is None else ends_of_pieces(pieces, data)
        return text, ends_by_decoding(tokens, self.decode, len(data)) if ends is None else ends

    def _decoded_bytes(self, ids: list[int]) -> list[bytes] | None:
        """The bytes that each of `ids` is expected to add to a decoded text."""
        return [self._token_table[i] for i in ids] if self._token_table else None

    @cached_property
    def _token_table(self) -> list[bytes]:
        tokens = self.tokens()
        return [] if tokens is None else list(tokens)

    def traces(self, ids: IdsLike, /) -> dict[str, NDArray[np.floating[Any]]] | None:
        """A signal's decoded samples, by "channel" or "stream/channel". None for other ids.

        `ids` start on a block boundary. Every channel is present, and the traces of `ids[:k]` are
        prefixes of those of `ids`, so their lengths say where id `k` falls in each.
        """
        return None

    @property
    def block_alignment(self) -> int:
        """Blocks start at multiples of this many ids."""
        return 1

    @property
    def end_of_text(self) -> int | None:
        """The id that is written between documents, if there is one."""
        return None

    @property
    def special_tokens(self) -> Sequence[str]:
        """Markers such as <|endoftext|>. Only `encode_special` turns them into their own ids."""
        return ()

    @property
    def markers(self) -> Sequence[str]:
        """The special tokens, and any added tokens that are not flagged as special."""
        return self.special_tokens

    def markers_among(self, ids: Iterable[int]) -> tuple[int, ...]:
        """Those of `ids` that ordinary text does not hold, so that they can end a row."""
        known = [i for i in ids if 0 <= i < self.vocab_size]
        return tuple(
            i for i in known if (text := self.decode([i]).strip()) and text in self.markers
        )

    def encode_special(self, text: str, /) -> IdsLike:
        return self.encode(text)

    def encode_with_markers(self, parts: Sequence[str], /) -> IdsLike:
        """Encodes text and special tokens in turn. Markers within the text stay text."""
        encoded = [
            self.encode_special(part) if i % 2 else self.encode_checked(part)
            for i, part in enumerate(parts)
        ]
        return np.concatenate([np.asarray(ids, np.int64) for ids in encoded])

    def encode_checked(self, text: str, /, *, allow_special: bool = False) -> IdsLike:
        """Encodes users' text, and raises `UnknownCharacterError` if any of it would be lost."""
        if self.checks_own_text:
            return self.encode_special(text) if allow_special else self.encode(text)
        ids: IdsLike = self._lossless_encoders[allow_special](text)
        return ids

    @cached_property
    def _lossless_encoders(self) -> list[LosslessEncoder]:
        token = probe_unknown_id(self.encode)
        is_known = token is not None and 0 <= token < self.vocab_size
        unknown = (token, self.decode([token])) if token is not None and is_known else None
        return [LosslessEncoder(encode, unknown) for encode in (self.encode, self.encode_special)]

    @property
    def reads_whole_words(self) -> bool:
        """Whether half of a word has no id, so that the splits must be cut between two words."""
        return False

    @property
    def decoding_doubt(self) -> str | None:
        """Why `decode` may not give the real text, in which case no text is shown or exported."""
        return None

    def cut_point(self, text: str, start: int) -> int | None:
        """An index, at or after `start`, at which `text` can be cut without changing its ids.

        That must be true whatever surrounds `text`. If this returns None, no cut is made.
        """
        return None

    @property
    def needs_fit(self) -> bool:
        """Whether the vocabulary has yet to be learnt from a corpus, by `fit`."""
        return False

    def fit(self, inputs: Iterable[Any], /) -> None:
        raise TokenizationError(f"The {self.name} tokenizer learns nothing from a corpus.")

    def tokens(self) -> Iterable[bytes] | None:
        """What each id stands for, in id order; None where that is not known."""
        return (self.decode([i]).encode(errors="surrogatepass") for i in range(self.vocab_size))

    @cached_property
    def fingerprint(self) -> str | None:
        tokens = self.tokens()
        return None if tokens is None else fingerprint_of(tokens)

    def options(self) -> dict[str, Any]:
        """JSON values from which `build_tokenizer` makes this tokenizer again."""
        return dict(self._given or {})

    def details(self) -> dict[str, str]:
        """Facts that are particular to this kind of tokenizer, for debug output."""
        return {}

    def info(self, meta_path: str | None = None) -> TokenizationInfo:
        return TokenizationInfo(
            self.name,
            self.vocab_size,
            meta_path,
            fingerprint=self.fingerprint,
            options=self.options(),
        )

    def save(self, folder: StrPath) -> None:
        """Write the files from which this tokenizer can be built again, with no download."""
        folder, options = Path(folder), self.options()
        folder.mkdir(parents=True, exist_ok=True)
        if self.save_files(folder):
            options["path"] = "."  # read as relative to the metadata file
        meta = {"tokenizer": self.name, "vocab_size": self.vocab_size}
        meta |= {"fingerprint": self.fingerprint, "options": options}
        (folder / "meta.json").write_text(json.dumps(meta, indent=2) + "\n", encoding="utf-8")

    def save_files(self, folder: Path) -> bool:
        """Write the files that the `path` option reads; False if there are none."""
        return False

    def nanogpt_meta(self) -> dict[str, Any] | None:
        """The content of a `meta.pkl` from which nanoGPT learns this vocabulary, or None."""
        return None

    def checked(self, ids: IdsLike) -> list[int]:
        """Returns `ids` as a list, and raises if one of them is outside the vocabulary."""
        result: list[int] = np.asarray(ids, dtype=np.int64).tolist()
        for bound in (min(result, default=0), max(result, default=0)):
            if not 0 <= bound < self.vocab_size:
                raise TokenizationError(
                    f"Id {bound:,} is outside the vocabulary of {self.vocab_size:,} ids."
                )
        return result
