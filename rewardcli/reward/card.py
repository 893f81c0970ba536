"""`reward.json`, and the names of the parts that it describes. Needs no torch."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rewardcli.dataset.record import VersionedRecord
from rewardcli.tokenization.info import TokenizationInfo

CARD = "reward.json"
WEIGHTS = "reward.safetensors"
CHECKPOINT = "ckpt.pt"
BASE_MODEL = "base_model"
TOKENIZER = "tokenizer"

Recipe = Literal["boundary", "classic"]


class Card(VersionedRecord):
    format_version: int = 1
    recipe: Recipe
    block_size: Annotated[int, Field(ge=2)]
    tokenization: TokenizationInfo | None
    has_tokenizer: bool
    uses_base_model: bool
    learned: bool
    """Whether it beat a constant guess."""
    weights_sha256: str
    training: dict[str, Any]
    """The settings and results, for people. Nothing reads them back."""

    def parts(self) -> set[str]:
        optional = {BASE_MODEL: self.uses_base_model, TOKENIZER: self.has_tokenizer}
        return {CARD, weights_name(self.recipe), *(name for name in optional if optional[name])}


def weights_name(recipe: Recipe) -> str:
    return CHECKPOINT if recipe == "classic" else WEIGHTS
