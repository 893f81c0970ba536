"""`reward.json`, the record of a reward model's folder. Needs no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from rewardcli.dataset.manifest import RowsRecord
from rewardcli.dataset.record import StoredRecord, VersionedRecord
from rewardcli.tokenization.chat_template import ChatTemplate
from rewardcli.tokenization.info import TokenizationInfo

CARD = "reward.json"
CALIBRATION = "calibration.safetensors"
TOKENIZER = "tokenizer"
BASE_MODEL = "base_model"
JUDGE = "judge"
JUDGE_TOKENIZER = "judge_tokenizer"

HALF_PRECISIONS = ("bfloat16", "float16")


class StoredModel(StoredRecord):
    """A language model that the reward runs. A local one is copied, and a hub model is named."""

    name: str
    revision: str | None = None
    """The hub's commit. None for a local model, whose copy is in the reward's folder."""
    sha256: str | None = None
    """None in version 1, which recorded none."""
    bos_id: int | None = None
    """The id that it is given as hidden context before every text."""
    has_tokenizer: bool = False
    """Whether it has a tokenizer of its own, which is then in the reward's folder."""


class Card(VersionedRecord):
    format_version: int = 3
    recipe: str
    block_size: Annotated[int, Field(ge=2)]
    tokenization: TokenizationInfo | None
    has_tokenizer: bool
    uses_base_model: bool
    learned: bool
    """Whether it beat a constant guess."""
    weights_sha256: str
    training: dict[str, Any]
    """The settings and results, for people and for the command that would train it again."""

    # Version 1 has none of the following.
    files: list[str] | None = None
    """Every other file that `train` wrote. Only these are ever replaced or removed."""
    base_model: StoredModel | None = None
    judge: StoredModel | None = None
    calibration_sha256: str | None = None
    """None before version 3, and where the datasets had no natural blocks."""
    rows: RowsRecord | None = None
    """What the datasets' rows were. None for blocks."""
    chat_template: ChatTemplate | None = None
    """The template that wrote them, for chat, if it could be found."""
    max_tokens: Annotated[int, Field(ge=1)] = 6_000_000
    judge_tokens: Annotated[int, Field(ge=1)] | None = None
    # Version 2 has neither of the next two.
    base_tokens: Annotated[int, Field(ge=1)] | None = None
    check: str | None = None
    """These four chose the validation samples, and choose them again for `score`."""
    precision: dict[str, Annotated[str, Field(pattern="^b?float16$")]] = Field(default_factory=dict)
    """Any half precision that it was trained in, by type of device. There, it is the default."""

    def to_bytes(self) -> bytes:
        """A dataset may record absolute paths, which the reward does not need and must not show."""
        info, template = self.tokenization, self.chat_template
        if info and self.has_tokenizer and "path" in info.options:
            info = replace(info, options={**info.options, "path": _private(info.options["path"])})
        if template:
            template = replace(template, origin=_private(template.origin))
        changes: dict[str, Any] = {"tokenization": info, "chat_template": template}
        for part, model in (("base_model", self.base_model), ("judge", self.judge)):
            changes[part] = model and model.model_copy(update={"name": _private(model.name)})
        return VersionedRecord.to_bytes(self.model_copy(update=changes))


def _private(path: str) -> str:
    return f"./{Path(path).name}" if Path(path).is_absolute() else path
