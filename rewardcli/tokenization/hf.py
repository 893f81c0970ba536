"""Any Hugging Face `tokenizer.json`, from a folder, a file or the hub."""

import re
import shutil
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rewardcli import hub
from rewardcli.errors import ConfigurationError, TokenizationError, first_line, require
from rewardcli.files import read_json_object, read_small
from rewardcli.tokenization import gpt2, sentencepiece
from rewardcli.tokenization.base import BaseTokenizer, Ids, IdsLike

_CANDIDATE_CUT = re.compile(r"(?<=\S)(?= \S)|(?<=[^\W_])(?=[\n。，])")
_WINDOW = 256  # characters on each side of a cut that are encoded to test it
_TRIES = 8


class HfTokenizer(BaseTokenizer):
    name = "hf"

    def __init__(self, path: str | None = None, end_of_text: str | None = None) -> None:
        if path is None:
            raise ConfigurationError(
                "The hf tokenizer needs a tokenizer.json.",
                "Give its folder or hub name with --tokenizer-path.",
            )
        self._path = hub.anchored(str(path))
        is_file = Path(path).is_file()
        self._source = str(Path(path).parent) if is_file else self._path
        file = Path(path) if is_file else hub.fetch(self._source, "tokenizer.json")
        if file is None:
            raise TokenizationError(
                f"{path} holds no tokenizer.json.", "Give a folder that does with --tokenizer-path."
            )
        self._file = file
        self._ordinary = self._load(special_as_text=True)
        self._end_of_text = end_of_text or self._configured_end_of_text()
        if end_of_text and self.end_of_text is None:
            raise ConfigurationError(f"{path} has no token {end_of_text!r} to end documents with.")

    def _load(self, *, special_as_text: bool) -> Any:
        tokenizers = require("tokenizers", "hf", "A tokenizer.json")
        data = read_small(self._file)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        except Exception as error:  # the library raises plain Exception
            raise TokenizationError(
                f"{self._file} is not a Hugging Face tokenizer: {first_line(error)}",
                "For a tokenizer that `tokenize` saved, give its folder.",
            ) from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = special_as_text
        return tokenizer

    def _configured_end_of_text(self) -> str | None:
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            path = hub.fetch(self._source, name, optional=True)
            if path and (token := read_json_object(path, TokenizationError).get("eos_token")):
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
    def special_tokens(self) -> Sequence[str]:
        added = self._ordinary.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special]

    def encode(self, text: str, /) -> Ids:
        return _encode(self._ordinary, text)

    def encode_special(self, text: str, /) -> Ids:
        return _encode(self._with_special, text)

    def decode(self, ids: IdsLike, /) -> str:
        return str(self._ordinary.decode(self.checked(ids), skip_special_tokens=False))

    def _decoded_bytes(self, ids: list[int]) -> list[bytes]:
        tokens = [self._token_table[i] for i in ids]
        return tokens if self._is_byte_level else sentencepiece.decoded_bytes(tokens)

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
        alphabet = gpt2.byte_alphabet() if self._is_byte_level else {}
        for i in range(self.vocab_size):
            token = self._ordinary.id_to_token(i) or ""
            spelt = all(character in alphabet for character in token)
            yield gpt2.unspell(token) if spelt else token.encode()

    def options(self) -> dict[str, Any]:
        return {"path": self._path, "end_of_text": self._end_of_text if self._has_end else None}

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
        shutil.copyfile(self._file, folder / "tokenizer.json")
        return True


def _run(tokenizer: Any, text: str, method: str) -> Any:
    try:
        # The batch calls release the GIL; `encode` does not.
        return getattr(tokenizer, method)([text], add_special_tokens=False)[0]
    except Exception as error:
        raise TokenizationError(
            f"The tokenizer cannot encode this text: {first_line(error)}"
        ) from error


def _encode(tokenizer: Any, text: str) -> Ids:
    return np.array(_run(tokenizer, text, "encode_batch_fast").ids, np.uint32)


def _splits(tokenizer: Any, left: str, right: str) -> bool:
    """Whether a word ends between the two, and encoding them apart gives the same ids."""
    whole = _run(tokenizer, left + right, "encode_batch")
    first, second = _encode(tokenizer, left).tolist(), _encode(tokenizer, right).tolist()
    if not (first and second) or whole.ids != first + second:
        return False
    return bool(whole.word_ids[len(first) - 1] != whole.word_ids[len(first)])
