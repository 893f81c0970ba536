"""Finds a reward model's tokenizer, and checks a base model against one."""

from pathlib import Path

from rewardcli.errors import TokenizationError, TokenizationMismatchError
from rewardcli.models.base import BaseModel
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.detection import Evidence, TokenizerChoice, weigh
from rewardcli.tokenization.fit import rows_fit
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.meta import read_meta
from rewardcli.tokenization.registry import restore

NO_CHOICE = TokenizerChoice()


def find_tokenizer(
    source: Path,
    recorded: TokenizationInfo | None,
    choice: TokenizerChoice,
    model: BaseModel | None,
) -> BaseTokenizer:
    """Flags come first, then the record, then what the model says. Flags must match the record."""
    if recorded and choice == NO_CHOICE:
        return restore(recorded)
    evidence = Evidence(
        claims=[read_meta(choice.meta_path)] if choice.meta_path else [],
        model=model.tokenizer() if model else None,
        model_rows=model.rows if model else None,
    )
    detection = weigh(choice, evidence)
    if detection.confidence == "assumed":
        raise TokenizationError(
            f"{source} does not record its tokenizer.",
            "Name it with --meta-path, --tokenizer-path or --tokenization.",
        )
    if recorded and (difference := detection.info.difference(recorded)):
        raise TokenizationMismatchError(
            f"{source} was made with another tokenizer: {difference}.",
            f"The one given: {detection.evidence[0]}.",
        )
    return restore(detection.info)


def check_model(model: BaseModel, info: TokenizationInfo) -> None:
    """Refuse a model whose ids stand for other tokens than `info`'s."""
    own = claim.info() if (claim := model.tokenizer()) else None
    hint = "Use the model and the tokenizer that the dataset was prepared with."
    if own and own.fingerprint and info.fingerprint:
        if difference := info.difference(own):
            raise TokenizationMismatchError(
                f"{model.name} uses another tokenizer: {difference}.", hint
            )
    elif not rows_fit(model.rows, info.vocab_size):
        raise TokenizationMismatchError(
            f"The tokenizer has {info.vocab_size:,} ids ({info.method}), but {model.name} has "
            f"{model.rows:,} rows.",
            hint,
        )
