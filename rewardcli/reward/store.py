"""A reward model's folder: writing it so that a kill loses nothing, and opening it again."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rewardcli.errors import (
    ModelError,
    OutputError,
    TokenizationError,
    TokenizationMismatchError,
    command,
)
from rewardcli.files import (
    StrPath,
    locked,
    scratch,
    sha256,
    sync_folder,
)
from rewardcli.models.decoders.base import pick_device
from rewardcli.models.formats.nanogpt import Checkpoint, read_checkpoint
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import check_tokenizer, evidence_of
from rewardcli.reward.card import BASE_MODEL, CARD, TOKENIZER, Card
from rewardcli.reward.classic.model import ClassicModel
from rewardcli.reward.recipes import BOUNDARY, CLASSIC, RECIPES, Recipe
from rewardcli.reward.scorer import Scorer
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.detection import NO_CHOICE, TokenizerChoice, weigh
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.meta import read_meta
from rewardcli.tokenization.registry import restore

_STAGE = ".rewardcli-reward"
_PARTS = (*(recipe.weights for recipe in RECIPES.values()), BASE_MODEL, TOKENIZER, CARD)


@dataclass(frozen=True, kw_only=True)
class Reward:
    """A reward model, opened."""

    source: Path
    scorer: Scorer
    tokenization: TokenizationInfo | None
    checkpoint: Checkpoint | None = None
    warnings: tuple[str, ...] = ()

    @property
    def vocab_size(self) -> int | None:
        if self.tokenization:
            return self.tokenization.vocab_size
        return self.checkpoint.vocab_size if self.checkpoint else None

    def tokenizer(self, choice: TokenizerChoice = NO_CHOICE) -> BaseTokenizer:
        if choice == NO_CHOICE and (self.source / TOKENIZER).is_dir():
            choice = TokenizerChoice(meta_path=self.source / TOKENIZER / "meta.json")
        return _find_tokenizer(self.source, self.tokenization, choice, self.checkpoint)


@contextmanager
def writing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder whose content replaces the reward model in `folder` if all goes well."""
    with locked(folder):
        _finish_moving(folder)
        ours = _parts(folder) if (folder / CARD).exists() else set()
        if taken := [name for name in _PARTS if name not in ours and (folder / name).exists()]:
            raise OutputError(
                f"{folder} holds a {taken[0]} that `train` did not write.",
                "Choose another --output-dir; --overwrite does not replace it.",
            )
        if ours and not overwrite:
            raise OutputError(
                f"{folder} already holds a reward model.",
                "Add --overwrite to replace it, or choose another --output-dir.",
            )
        with scratch(folder / _STAGE) as stage:
            yield stage
        (folder / CARD).unlink(missing_ok=True)
        _finish_moving(folder)


def _is_moving(folder: Path) -> bool:
    """The card is the last part to be staged, the first to leave and the last to arrive."""
    return (folder / _STAGE / CARD).exists() and not (folder / CARD).exists()


def _finish_moving(folder: Path) -> None:
    """Move a staged model into place, from whatever step an earlier try had reached."""
    if not _is_moving(folder):
        return
    stage = folder / _STAGE
    kept = _parts(stage)
    for name in _PARTS:
        old, new = folder / name, stage / name
        if new.exists() or name not in kept:
            if old.is_dir():
                shutil.rmtree(old)
            old.unlink(missing_ok=True)
        if new.exists():
            new.replace(old)
            sync_folder(folder)
    stage.rmdir()


def open_reward(source: StrPath, device: str = "auto") -> Reward:
    """A folder from `train`, or a reward checkpoint of the old fork or its folder."""
    path, where = Path(source), pick_device(device)
    if path.is_file() and path.name in (CARD, BOUNDARY.weights):
        path = path.parent
    if _is_moving(path):
        raise ModelError(
            f"{path} is unfinished: `train` was stopped while it moved the model into place.",
            "Run the same command again; it completes the move first.",
        )
    if not (path / CARD).is_file():
        checkpoint = _reward_checkpoint(path / CLASSIC.weights if path.is_dir() else path, path)
        scorer = ClassicModel.of(checkpoint, checkpoint.spec.context, where)
        return Reward(source=path, scorer=scorer, tokenization=None, checkpoint=checkpoint)

    card = Card.read(path / CARD, ModelError)
    recipe = _recipe(path, card)
    weights = path / recipe.weights
    if not weights.is_file() or sha256(weights) != card.weights_sha256:
        raise ModelError(
            f"{weights} is {'not the file that was trained' if weights.exists() else 'missing'}.",
            "Copy the whole folder again, or train again.",
        )
    useless = f"{path} learned nothing in training, so its scores say nothing about a text."
    return Reward(
        source=path,
        scorer=recipe.load(path, card, where),
        tokenization=card.tokenization,
        warnings=() if card.learned else (useless,),
    )


def _recipe(folder: Path, card: Card) -> Recipe:
    if card.recipe not in RECIPES:
        raise ModelError(
            f"{folder / CARD} names the recipe {card.recipe!r}, which this release does not have.",
            "Upgrade rewardcli.",
        )
    return RECIPES[card.recipe]


def _parts(folder: Path) -> set[str]:
    card = Card.read(folder / CARD, ModelError)
    optional = {BASE_MODEL: card.uses_base_model, TOKENIZER: card.has_tokenizer}
    return {CARD, _recipe(folder, card).weights, *(name for name in optional if optional[name])}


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
