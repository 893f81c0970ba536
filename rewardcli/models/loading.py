"""Whether a model is of the kind, and knows the ids, that some data calls for."""

from rewardcli.errors import ModelError, TokenizationMismatchError
from rewardcli.files import StrPath
from rewardcli.models.language_model import BaseModel, open_model
from rewardcli.tokenization.detection import Detection, Evidence
from rewardcli.tokenization.fit import check_fit
from rewardcli.tokenization.info import TokenizationInfo

_WRONG_MODEL = "--model takes the model that wrote the samples."


def open_generator(name: StrPath) -> BaseModel:
    model = open_model(name)
    if not model.is_generator:
        raise ModelError(
            f"{name} is a reward model: it scores text and cannot write any.",
            "Give the base model's checkpoint with --model.",
        )
    return model


def evidence_of(model: BaseModel | None) -> Evidence:
    return Evidence(model=model.tokenizer(), model_rows=model.rows) if model else Evidence()


def check_tokenizer(model: BaseModel, info: TokenizationInfo, why: str) -> None:
    check_fit(Detection(info, "certain", (why,)), evidence_of(model), model.name)


def check_author(
    model: BaseModel, info: TokenizationInfo | None, largest_id: int, block_size: int
) -> None:
    """Refuse a model that cannot have written a dataset's samples."""
    if info:
        check_tokenizer(model, info, "the dataset's record, or else its ids, say so")
    if largest_id >= model.rows:
        raise TokenizationMismatchError(
            f"The data holds id {largest_id:,}, but {model.name} has only {model.rows:,} rows.",
            _WRONG_MODEL,
        )
    if model.context and block_size > model.context:
        raise ModelError(
            f"The samples have {block_size:,} tokens, but the context of {model.name} is "
            f"{model.context:,}.",
            _WRONG_MODEL,
        )
