"""A reward model's folder: writing it so that a kill loses nothing, and opening it again."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from rewardcli.dataset.manifest import Record
from rewardcli.dataset.staging import locked
from rewardcli.errors import ModelError, OutputError, command, first_line
from rewardcli.files import StrPath, read_small, sha256, sync_folder, write_atomically
from rewardcli.models.base import open_model
from rewardcli.models.checkpoint import Checkpoint, read_checkpoint
from rewardcli.models.decoder import pick_device
from rewardcli.reward.boundary import BASE_MODEL, WEIGHTS, BoundaryModel
from rewardcli.reward.classic import CHECKPOINT, ClassicModel
from rewardcli.reward.likelihood import Likelihood
from rewardcli.reward.scorer import Scorer
from rewardcli.reward.vocabulary import NO_CHOICE, check_model, find_tokenizer
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.detection import TokenizerChoice
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.version import __version__

FORMAT_VERSION = 1
CARD = "reward.json"
TOKENIZER = "tokenizer"
_STAGE = ".rewardcli-reward"
_PARTS = (WEIGHTS, CHECKPOINT, BASE_MODEL, TOKENIZER, CARD)  # in order of arrival

Recipe = Literal["boundary", "classic"]


class Card(Record):
    """`reward.json`."""

    format_version: int = FORMAT_VERSION
    written_by: str = f"rewardcli {__version__}"
    recipe: Recipe
    block_size: Annotated[int, Field(ge=2)]
    tokenization: TokenizationInfo | None
    has_tokenizer: bool
    uses_base_model: bool
    weights_sha256: str
    training: dict[str, Any]
    """The settings and results, for people. Nothing reads them back."""

    def parts(self) -> set[str]:
        optional = {BASE_MODEL: self.uses_base_model, TOKENIZER: self.has_tokenizer}
        return {CARD, weights_name(self.recipe), *(name for name in optional if optional[name])}


@dataclass(frozen=True, kw_only=True)
class Reward:
    """A reward model, opened."""

    source: Path
    scorer: Scorer
    tokenization: TokenizationInfo | None
    checkpoint: Checkpoint | None = None

    @property
    def vocab_size(self) -> int | None:
        if self.tokenization:
            return self.tokenization.vocab_size
        return self.checkpoint.rows if self.checkpoint else None

    def tokenizer(self, choice: TokenizerChoice = NO_CHOICE) -> BaseTokenizer:
        if choice == NO_CHOICE and (self.source / TOKENIZER).is_dir():
            choice = TokenizerChoice(meta_path=self.source / TOKENIZER / "meta.json")
        tokenizer = find_tokenizer(self.source, self.tokenization, choice, self.checkpoint)
        if self.checkpoint and not self.tokenization:
            check_model(self.checkpoint, tokenizer.info())
        return tokenizer


def weights_name(recipe: Recipe) -> str:
    return CHECKPOINT if recipe == "classic" else WEIGHTS


@contextmanager
def writing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder whose content replaces the reward model in `folder` if all goes well."""
    stage = folder / _STAGE
    with locked(folder):
        _finish_moving(folder)
        ours = _read_card(folder / CARD).parts() if (folder / CARD).exists() else set()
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
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir()
        try:
            yield stage
        except BaseException:
            shutil.rmtree(stage)
            raise
        (folder / CARD).unlink(missing_ok=True)
        _finish_moving(folder)


def write_card(stage: Path, card: Card) -> None:
    write_atomically(stage / CARD, (json.dumps(card.model_dump(), indent=2) + "\n").encode())


def _is_moving(folder: Path) -> bool:
    """The card is the last part to be staged, the first to leave and the last to arrive."""
    return (folder / _STAGE / CARD).exists() and not (folder / CARD).exists()


def _finish_moving(folder: Path) -> None:
    """Move a staged model into place, from whatever step an earlier try had reached."""
    if not _is_moving(folder):
        return
    stage = folder / _STAGE
    kept = _read_card(stage / CARD).parts()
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
    if path.is_file() and path.name in (CARD, WEIGHTS):
        path = path.parent
    if _is_moving(path):
        raise ModelError(
            f"{path} is unfinished: `train` was stopped while it moved the model into place.",
            "Run the same command again; it completes the move first.",
        )
    if not (path / CARD).is_file():
        checkpoint = _reward_checkpoint(path / CHECKPOINT if path.is_dir() else path, path)
        scorer = ClassicModel.of(checkpoint, checkpoint.spec.context, where)
        return Reward(source=path, scorer=scorer, tokenization=None, checkpoint=checkpoint)

    card = _read_card(path / CARD)
    info, weights = card.tokenization, path / weights_name(card.recipe)
    if not weights.is_file() or sha256(weights) != card.weights_sha256:
        raise ModelError(
            f"{weights} is {'not the file that was trained' if weights.exists() else 'missing'}.",
            "Copy the whole folder again, or train again.",
        )
    if card.recipe == "classic":
        checkpoint = _reward_checkpoint(weights, path)
        scorer = ClassicModel.of(checkpoint, card.block_size, where)
        return Reward(source=path, scorer=scorer, tokenization=info, checkpoint=checkpoint)
    likelihood = None
    if card.uses_base_model:
        base = open_model((path / BASE_MODEL).absolute())  # a relative path may be a hub name
        likelihood = Likelihood(base, info.vocab_size if info else None, card.block_size, where)
    model = BoundaryModel.load(path, card.block_size, likelihood)
    return Reward(source=path, scorer=model, tokenization=info)


def _reward_checkpoint(path: Path, source: Path) -> Checkpoint:
    hint = f"Make one with: {command('train', 'DATASET', '--output-dir', 'DIR')}"
    if not path.is_file():
        fault = f"holds no {CARD} or {CHECKPOINT}" if source.is_dir() else "does not exist"
        raise ModelError(f"{source} is not a reward model: it {fault}.", hint)
    checkpoint = read_checkpoint(path)
    if checkpoint.is_generator:
        raise ModelError(f"{path} is a language model: it has no reward head.", hint)
    return checkpoint


def _read_card(path: Path) -> Card:
    data = read_small(path)
    try:
        content = json.loads(data)
        version = content.get("format_version") if isinstance(content, dict) else None
        if type(version) is int and version > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format version {version}; rewardcli {__version__} reads reward "
                f"models up to version {FORMAT_VERSION}.",
                "Upgrade rewardcli.",
            )
        return Card.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "its content"
        raise ModelError(f"{path} is damaged: {where}: {fault['msg']}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON: {first_line(error)}") from error
