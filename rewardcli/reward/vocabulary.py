"""Finds a reward model's tokenizer."""

from dataclasses import replace
from pathlib import Path

from rewardcli.errors import TokenizationError, TokenizationMismatchError
from rewardcli.models.language_model import BaseModel
from rewardcli.models.loading import check_tokenizer, evidence_of
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.detection import NO_CHOICE, TokenizerChoice, weigh
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.meta import read_meta
from rewardcli.tokenization.registry import restore


def find_tokenizer(
    source: Path,
    recorded: TokenizationInfo | None,
    choice: TokenizerChoice,
    model: BaseModel | None,
) -> BaseTokenizer:
    """Flags come first, then the record, then what the model says. Flags must match the record."""
    if recorded and choice == NO_CHOICE:
        return restore(recorded)
    claims = [read_meta(choice.meta_path)] if choice.meta_path else []
    detection = weigh(choice, replace(evidence_of(model), claims=claims))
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
    if model and not recorded:
        check_tokenizer(model, detection.info, detection.evidence[0])
    return restore(detection.info)
