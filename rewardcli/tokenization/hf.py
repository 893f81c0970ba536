"""A Hugging Face tokenizer: a `tokenizer.json`, or a `vocab.json` with `merges.txt`."""

import json
import re
import uuid
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rewardcli import hub
from rewardcli.errors import ConfigurationError, TokenizationError, first_line, require
from rewardcli.files import read_small
from rewardcli.tokenization import spelling, vocab_merges
from rewardcli.tokenization.base import BaseTokenizer, Ids, IdsLike
from rewardcli.tokenization.coverage import Encode, LosslessEncoder

_CANDIDATE_CUT = re.compile(r"(?<=\S)(?= \S)|(?<=[^\W_])(?=[\n。，])")
_WINDOW = 256  # characters on each side of a cut that are encoded to test it
_TRIES = 8
_NOT_A_TOKEN = "\0no such token\0"
_ALLOW = "To encode it anyway, and lose that text, add --tokenizer-option allow_unknown=true."


class HfTokenizer(BaseTokenizer):
    """With `allow_unknown`, text that the vocabulary lacks is dropped or gets the unknown id."""

    name = "hf"
    checks_own_text = True

    def __init__(
        self, path: str | None = None, end_of_text: str | None = None, allow_unknown: bool = False
    ) -> None:
        if path is None:
            raise ConfigurationError(
                "The hf tokenizer needs a tokenizer.json.",
                "Give its folder or hub name with --tokenizer-path.",
            )
        self._path = hub.recorded(str(path))
        is_file = Path(path).is_file()
        self._source = str(Path(path).parent) if is_file else self._path
        file = Path(path) if is_file else hub.fetch(self._source, "tokenizer.json")
        self._file = file or f"The vocabulary of {path}"
        converted = None if file else vocab_merges.as_json(self._source)
        if not (file or converted):
            raise TokenizationError(
                f"{path} holds no tokenizer.json, and no vocab.json with merges.txt.",
                "Give a folder that does with --tokenizer-path.",
            )
        self._json = read_small(file) if file else str(converted).encode()
        self._allow_unknown = allow_unknown
        self._ordinary = self._load(special_as_text=True)
        self._end_of_text = end_of_text or self._configured_end_of_text()
        if end_of_text and self.end_of_text is None:
            raise ConfigurationError(f"{path} has no token {end_of_text!r} to end documents with.")

    def _load(self, *, special_as_text: bool) -> Any:
        tokenizers = require("tokenizers", "hf", "A tokenizer.json")
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._json.decode("utf-8-sig"))
        except Exception as error:  # the library raises plain Exception
            raise TokenizationError(
                f"{self._file} is not a Hugging Face tokenizer: {first_line(error)}",
                "For a tokenizer that `tokenize` saved, give its folder.",
            ) from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = special_as_text
        if not self._allow_unknown and getattr(tokenizer.model, "unk_token", "") is None:
            # BPE with no unknown token drops what it lacks. With a missing one, it raises instead.
            tokenizer.model.unk_token = _NOT_A_TOKEN
        return tokenizer

    def _encoder(self, tokenizer: Any) -> Encode:
        if self._allow_unknown:
            return partial(_encode_or_explain, tokenizer)
        model = tokenizer.model
        if hasattr(model, "unk_token"):
            unknown = model.token_to_id(model.unk_token)
        else:  # Unigram, which does not expose it
            unknown = json.loads(self._json)["model"].get("unk_id")
        can_lose = unknown is not None or type(model).__name__ == "BPE"
        return LosslessEncoder(
            partial(_encode, tokenizer),
            None if unknown is None else (unknown, tokenizer.id_to_token(unknown)),
            whole_words=self.reads_whole_words,
            hints=[_ALLOW] if can_lose else [],
        )

    @cached_property
    def _encode_ordinary(self) -> Encode:
        return self._encoder(self._ordinary)

    @cached_property
    def _encode_with_special(self) -> Encode:
        return self._encoder(self._with_special)

    def _configured_end_of_text(self) -> str | None:
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            if token := hub.settings_of(self._source, name).get("eos_token"):
                return str(token["content"] if isinstance(token, dict) else token)
        return next((t for t in ("<|endoftext|>", "</s>") if t in self.special_tokens), None)

    @cached_property
    def _with_special(self) -> Any:
        return self._load(special_as_text=False)

    @cached_property
    def _size(self) -> int:
        return int(max(self._ordinary.get_vocab().values(), default=0)) + 1

    @property
    def vocab_size(self) -> int:
        return self._size

    @property
    def end_of_text(self) -> int | None:
        token: int | None = self._ordinary.token_to_id(self._end_of_text or "")
        return token

    @property
    def reads_whole_words(self) -> bool:
        return type(self._ordinary.model).__name__ == "WordLevel"

    @property
    def special_tokens(self) -> Sequence[str]:
        added = self._ordinary.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special]

    @cached_property
    def _added(self) -> list[str]:
        return [token.content for token in self._ordinary.get_added_tokens_decoder().values()]

    @property
    def markers(self) -> Sequence[str]:
        return self._added

    def encode(self, text: str, /) -> Ids:
        ids: Ids = self._encode_ordinary(text)
        return ids

    def encode_special(self, text: str, /) -> Ids:
        ids: Ids = self._encode_with_special(text)
        return ids

    def encode_with_markers(self, parts: Sequence[str], /) -> Ids:
        # Encoded apart, a text could gain a leading space, or keep one that its marker would strip.
        for text in parts[::2]:
            self.encode(text)  # raises if any of it would be lost
        tokenizer, aliases, real_ids = self._with_aliases
        text = "".join(aliases[part] if i % 2 else part for i, part in enumerate(parts))
        return np.array([real_ids.get(i, i) for i in _encode(tokenizer, text).tolist()], np.uint32)

    @cached_property
    def _with_aliases(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """A tokenizer that knows each special token only by a random name, which no text holds."""
        added_token = require("tokenizers", "hf", "A tokenizer.json").AddedToken
        tokenizer = self._load(special_as_text=True)
        specials = [t for t in tokenizer.get_added_tokens_decoder().values() if t.special]
        aliases = {token.content: f"<{uuid.uuid4().hex}>" for token in specials}
        tokenizer.add_tokens(
            [
                added_token(
                    aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
                )
                for t in specials
            ]
        )
        id_of = tokenizer.token_to_id
        return tokenizer, aliases, {id_of(alias): id_of(name) for name, alias in aliases.items()}

    def added_by_default(self) -> list[int]:
        """The ids, such as BOS, that transformers adds to any text. `encode` adds none."""
        return list(self._with_special.encode("").ids)

    def decode(self, ids: IdsLike, /) -> str:
        return str(self._ordinary.decode(self.checked(ids), skip_special_tokens=False))

    def _decoded_bytes(self, ids: list[int]) -> list[bytes]:
        tokens = [self._token_table[i] for i in ids]
        return spelling.decoded_bytes(tokens, "plain" if self._is_byte_level else "sentencepiece")

    @cached_property
    def _is_byte_level(self) -> bool:
        return type(self._ordinary.decoder).__name__ == "ByteLevel"

    def cut_point(self, text: str, start: int) -> int | None:
        # Normalisers and pre-tokenizers are arbitrary, so each cut is tested on the text around it.
        candidates = _CANDIDATE_CUT.finditer(text, max(start, _WINDOW), len(text) - _WINDOW)
        for match in islice(candidates, _TRIES):
            cut = match.start()
            left, right = text[cut - _WINDOW : cut], text[cut : cut + _WINDOW]
            if all(_splits(t, left, right) for t in (self._ordinary, self._with_special)):
                return cut
        return None

    def tokens(self) -> Iterable[bytes]:
        # Byte-level tokens count as their bytes, so that GPT-2 has one fingerprint everywhere.
        as_bytes = spelling.byte_level if self._is_byte_level else str.encode
        return (as_bytes(self._ordinary.id_to_token(i) or "") for i in range(self.vocab_size))

    def options(self) -> dict[str, Any]:
        options = {"path": self._path, "end_of_text": self._end_of_text if self._has_end else None}
        return options | ({"allow_unknown": True} if self._allow_unknown else {})

    @property
    def _has_end(self) -> bool:
        return self.end_of_text is not None

    def details(self) -> dict[str, str]:
        return {
            "source": self._path,
            "algorithm": type(self._ordinary.model).__name__,
            "special tokens": " ".join(self.special_tokens[:8]) or "none",
            "end of text": f"{self._end_of_text} (id {self.end_of_text})"
            if self._has_end
            else "none",
        }

    def save_files(self, folder: Path) -> bool:
        (folder / "tokenizer.json").write_bytes(self._json)
        return True


def _encode(tokenizer: Any, text: str) -> Ids:
    # The batch calls release the GIL; `encode` does not.
    return np.array(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.uint32)


def _encode_or_explain(tokenizer: Any, text: str) -> Ids:
    try:
        return _encode(tokenizer, text)
    except Exception as error:  # the library raises plain Exception
        raise TokenizationError(
            f"The tokenizer cannot encode this text: {first_line(error)}"
        ) from error


def _splits(tokenizer: Any, left: str, right: str) -> bool:
    """Whether a word ends between the two, and encoding them apart gives the same ids."""
    try:
        whole = tokenizer.encode_batch([left + right], add_special_tokens=False)[0]
        first, second = _encode(tokenizer, left).tolist(), _encode(tokenizer, right).tolist()
    except Exception:  # the window may cut a word; a real fault is reported when it is encoded
        return False
    if not (first and second) or whole.ids != first + second:
        return False
    return bool(whole.word_ids[len(first) - 1] != whole.word_ids[len(first)])
