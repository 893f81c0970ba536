"""A tokenizer for ids whose tokens are not known. It knows only the vocabulary size."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardcli.errors import ConfigurationError, InputError, TokenizationError, first_line
from rewardcli.tokenization.base import BaseTokenizer, Ids, IdsLike
from rewardcli.tokenization.info import IDS_ONLY


class IdsTokenizer(BaseTokenizer):
    name = IDS_ONLY
    input_kind = "none"
    checks_own_text = True
    display_kind = "numbers"

    def __init__(self, vocab_size: int | None = None, end_of_text: int | None = None) -> None:
        if vocab_size is None or not 0 < vocab_size <= 1 << 32:
            raise ConfigurationError(
                "The ids tokenizer needs a vocabulary size from 1 to 2**32.",
                "Give --tokenizer-option vocab_size=N.",
            )
        if end_of_text is not None and not 0 <= end_of_text < vocab_size:
            raise ConfigurationError(
                f"The end-of-text id, {end_of_text}, is outside the vocabulary of {vocab_size:,}."
            )
        self._size, self._end_of_text = vocab_size, end_of_text

    @property
    def vocab_size(self) -> int:
        return self._size

    @property
    def end_of_text(self) -> int | None:
        return self._end_of_text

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
        end = {} if self._end_of_text is None else {"end_of_text": self._end_of_text}
        return {"vocab_size": self._size} | end

    def details(self) -> dict[str, str]:
        return {"tokens": "not known; ids are shown as numbers"}


def parse_ids(text: str, name: str, tokenizer: BaseTokenizer) -> NDArray[np.int64]:
    """The numbers in `text`, which must be ids of `tokenizer`. Errors call the text `name`."""
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    try:
        return np.array(tokenizer.checked([int(word) for word in words]), np.int64)
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{name} is not a list of this model's ids: {first_line(error)}",
            "--ids takes whole numbers with spaces or commas between them.",
        ) from error
