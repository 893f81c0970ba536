"""`reward.json`, and the names of the parts that it describes. Needs no torch."""

from typing import Annotated, Any

from pydantic import Field

from rewardcli.dataset.record import VersionedRecord
from rewardcli.tokenization.info import TokenizationInfo

CARD = "reward.json"
BASE_MODEL = "base_model"
TOKENIZER = "tokenizer"


class Card(VersionedRecord):
    format_version: int = 1
    recipe: str
    block_size: Annotated[int, Field(ge=2)]
    tokenization: TokenizationInfo | None
    has_tokenizer: bool
    uses_base_model: bool
    learned: bool
    """Whether it beat a constant guess."""
    weights_sha256: str
    training: dict[str, Any]
    """The settings and results, for people. Nothing reads them back."""
    files: list[str] | None = None
    """Every other file that `train` wrote. Only these are ever replaced or removed."""
