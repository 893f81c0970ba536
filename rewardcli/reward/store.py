"""A reward model's folder: writing it so that a kill loses nothing, and opening it again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from rewardcli import publish
from rewardcli.errors import (
    ModelError,
    OutputError,
    TokenizationError,
    TokenizationMismatchError,
    command,
)
from rewardcli.files import StrPath, sha256, write_atomically
from rewardcli.models.formats.nanogpt import Checkpoint, read_checkpoint
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import check_tokenizer, evidence_of
from rewardcli.models.runtime import pick_device
from rewardcli.reward.advice import how_to_learn
from rewardcli.reward.card import CALIBRATION, CARD, TOKENIZER, Card
from rewardcli.reward.classic.model import ClassicModel
from rewardcli.reward.language_models import KeptModels, LanguageModels, idle_precision
from rewardcli.reward.percentile import Calibration
from rewardcli.reward.recipes import BOUNDARY, CLASSIC, RECIPES, Recipe
from rewardcli.reward.scorer import Scorer
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.detection import NO_CHOICE, TokenizerChoice, weigh
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.meta import read_meta
from rewardcli.tokenization.registry import restore

_VERSION_1_STAGE = ".rewardcli-reward"


@dataclass(frozen=True, kw_only=True)
class RewardFiles:
    """A reward model that has been found and checked. Nothing of it is on a device yet."""

    source: Path
    tokenization: TokenizationInfo | None
    checkpoint: Checkpoint | None = None
    card: Card | None = None
    """This is set for a folder from `train`, and `checkpoint` for a bare checkpoint."""
    warnings: tuple[str, ...] = ()

    @property
    def vocab_size(self) -> int | None:
        if self.tokenization:
            return self.tokenization.vocab_size
        return self.checkpoint.vocab_size if self.checkpoint else None

    def tokenizer(self, choice: TokenizerChoice = NO_CHOICE) -> BaseTokenizer:
        if (
            choice == NO_CHOICE
            and self.card
            and self.card.has_tokenizer
            and (self.source / TOKENIZER).is_dir()
        ):
            choice = _saved_tokenizer(self.source)
        return _find_tokenizer(self.source, self.tokenization, choice, self.checkpoint)

    def opened(self, device: torch.device, tokens: float, precision: str = "auto") -> "Reward":
        """`tokens` is about how many it will score, which decides whether to compile kernels."""
        path, card, info = self.source, self.card, self.tokenization
        if card is None:
            assert self.checkpoint
            scorer = ClassicModel.of(self.checkpoint, self.checkpoint.spec.context, device)
            return Reward(**vars(self), scorer=scorer)
        kept, tokenizer = KeptModels.of(card), None
        if kept.judge and kept.judge.has_tokenizer:
            tokenizer = _find_tokenizer(path, info, _saved_tokenizer(path), None)
        if precision == "auto":
            precision = card.precision.get(device.type, precision)
        models = kept.open(path, info, tokenizer, device, tokens, precision)
        return Reward(
            **vars(self),
            scorer=_recipe(path, card).load(path, card, models, device),
            models=models,
            calibration=Calibration.load(path / CALIBRATION) if card.calibration_sha256 else None,
        )


@dataclass(frozen=True, kw_only=True)
class Reward(RewardFiles):
    scorer: Scorer
    models: LanguageModels = field(default_factory=LanguageModels)
    calibration: Calibration | None = None


@dataclass(frozen=True)
class Draft:
    """A reward model that is being written. The earlier one stays whole until `publish`."""

    stage: Path
    """The empty folder to write the new files in."""
    owned: list[str]
    """The files of the earlier reward model."""

    def check_names(self, *planned: str) -> None:
        """Refuse now if the staged or planned files would replace anything of the user's."""
        names = [*publish.files_in(self.stage), *planned, CARD]
        publish.check_names(self.stage.parent, names, self.owned)

    def publish(self, card: Card) -> None:
        listed = card.model_copy(update={"files": publish.files_in(self.stage)})
        write_atomically(self.stage / CARD, listed.to_bytes())
        publish.swap(self.stage, self.owned, last=[CARD])


@contextmanager
def drafting(folder: Path, overwrite: bool) -> Iterator[Draft]:
    with publish.staged(folder) as stage:
        _finish_version_1_move(folder)
        owned = _owned(folder)
        if owned and not overwrite:
            raise OutputError(
                f"{folder} already holds a reward model.",
                "Add --overwrite to replace it, or choose another --output-dir.",
            )
        yield Draft(stage, owned)


def _owned(folder: Path) -> list[str]:
    """The files that the reward model in `folder` lists as its own."""
    publish.check_names(folder, [], [CARD])
    if not (folder / CARD).exists():
        return []
    try:
        if not (names := Card.read(folder / CARD, ModelError).files):
            raise ModelError(f"{folder / CARD} lists no files.")
    except ModelError as error:
        raise OutputError(
            f"{error.message} So it is not known which files in {folder} may be replaced.",
            "Remove the old reward model yourself, or choose another --output-dir.",
        ) from error
    # A part that the user has replaced with a link is the user's now.
    return [name for name in names if not (folder / name.split("/")[0]).is_symlink()] + [CARD]


def _finish_version_1_move(folder: Path) -> None:
    """Release 0.1.0 removed the old card, then moved each part in, and the new card last."""
    stage = folder / _VERSION_1_STAGE
    if (stage / CARD).is_file() and not (folder / CARD).exists():
        publish.swap(stage, publish.files_in(stage), last=[CARD])


def open_reward(
    source: StrPath,
    device: str = "auto",
    tokens: float = 0,
    precision: str = "auto",
    *,
    to: str | None = None,
) -> Reward:
    where = pick_device(device)
    reward = find_reward(source, to=to).opened(where, tokens, precision)
    return replace(reward, warnings=reward.warnings + idle_precision(precision, reward.models))


def find_reward(source: StrPath, *, to: str | None = None) -> RewardFiles:
    """A folder from `train`, or a nanoGPT checkpoint with a reward head, or its folder.

    `to` says what its scores will decide, such as "steer". A reward that learned nothing is then
    refused.
    """
    path = Path(source)
    if path.is_file() and path.name in (CARD, BOUNDARY.weights):
        path = path.parent
    publish.settle(path)
    if (path / _VERSION_1_STAGE / CARD).is_file() and not (path / CARD).exists():
        with publish.writing(path):
            _finish_version_1_move(path)
    if not (path / CARD).is_file():
        checkpoint = _reward_checkpoint(path / CLASSIC.weights if path.is_dir() else path, path)
        useless = _check_learned(path.parent, card, to) if (card := _card_of(path)) else ()
        warnings = (*checkpoint.warnings, *useless)
        return RewardFiles(source=path, tokenization=None, checkpoint=checkpoint, warnings=warnings)

    card = Card.read(path / CARD, ModelError)
    digests = {_recipe(path, card).weights: card.weights_sha256}
    digests |= {CALIBRATION: card.calibration_sha256} if card.calibration_sha256 else {}
    for name, digest in digests.items():
        if not (file := path / name).is_file() or sha256(file) != digest:
            raise ModelError(
                f"{file} is {'not the file that was trained' if file.exists() else 'missing'}.",
                "Copy the whole folder again, or train again.",
            )
    useless = _check_learned(path, card, to)
    return RewardFiles(source=path, card=card, tokenization=card.tokenization, warnings=useless)


def _card_of(checkpoint: Path) -> Card | None:
    """The record of a checkpoint that was named in place of its folder from `train`."""
    if not (checkpoint.is_file() and checkpoint.with_name(CARD).is_file()):
        return None
    card = Card.read(checkpoint.with_name(CARD), ModelError)
    return card if card.weights_sha256 == sha256(checkpoint) else None


def _check_learned(folder: Path, card: Card, to: str | None) -> tuple[str, ...]:
    """The warning about a reward that learned nothing, where its scores are only shown."""
    if card.learned:
        return ()
    if to:
        raise ModelError(
            f"{folder} learned nothing in training, so it cannot {to}.", how_to_learn(folder, card)
        )
    return (f"{folder} learned nothing in training, so its scores say nothing about a text.",)


def _saved_tokenizer(folder: Path) -> TokenizerChoice:
    return TokenizerChoice(meta_path=folder / TOKENIZER / "meta.json")


def _recipe(folder: Path, card: Card) -> Recipe:
    if card.recipe not in RECIPES:
        raise ModelError(
            f"{folder / CARD} names the recipe {card.recipe!r}, which this release does not have.",
            "Upgrade rewardcli.",
        )
    return RECIPES[card.recipe]


def _reward_checkpoint(path: Path, source: Path) -> Checkpoint:
    hint = f"Make one with: {command('train', 'DATASET', '--output-dir', 'DIR')}"
    if not path.is_file():
        fault = f"holds no {CARD} or {CLASSIC.weights}" if source.is_dir() else "does not exist"
        raise ModelError(f"{source} is not a reward model: it {fault}.", hint)
    checkpoint = read_checkpoint(path)
    if checkpoint.writes_text:
        raise ModelError(f"{path} is a language model: it has no reward head.", hint)
    return checkpoint


def _find_tokenizer(
    source: Path,
    recorded: TokenizationInfo | None,
    choice: TokenizerChoice,
    model: LanguageModel | None,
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
