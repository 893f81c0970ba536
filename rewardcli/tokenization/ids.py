"""A tokenizer for ids whose tokens are not known. It knows only the vocabulary size."""

from typing import Any

from rewardcli.errors import ConfigurationError, TokenizationError
from rewardcli.tokenization.base import BaseTokenizer, Ids, IdsLike
from rewardcli.tokenization.info import IDS_ONLY


class IdsTokenizer(BaseTokenizer):
    name = IDS_ONLY
    input_kind = "none"
    checks_own_text = True
    display_kind = "numbers"

    def __init__(self, vocab_size: int | None = None) -> None:
        if vocab_size is None or not 0 < vocab_size <= 1 << 32:
            raise ConfigurationError(
                "The ids tokenizer needs a vocabulary size from 1 to 2**32.",
                "Give --tokenizer-option vocab_size=N.",
            )
        self._size = vocab_size

    @property
    def vocab_size(self) -> int:
        return self._size

    def encode(self, text: str, /) -> Ids:
        raise TokenizationError(
            f"Only the size of the vocabulary is known ({self._size:,}): text cannot be encoded.",
            "Use token files, or name the tokenizer with --meta-path or --tokenizer-path.",
        )

    def decode(self, ids: IdsLike, /) -> str:
        return "".join(f"{i} " for i in self.checked(ids))

    def tokens(self) -> None:
        return None

    def options(self) -> dict[str, Any]:
        return {"vocab_size": self._size}

    def details(self) -> dict[str, str]:
        return {"tokens": "not known; ids are shown as numbers"}
