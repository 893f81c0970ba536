"""The service behind `rewardcli train`."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from rewardcli.dataset.identify import Identified, identify
from rewardcli.dataset.integrity import scan
from rewardcli.dataset.reader import Dataset, open_dataset
from rewardcli.errors import (
    ConfigurationError,
    DatasetError,
    TokenizationMismatchError,
    command,
)
from rewardcli.files import sha256
from rewardcli.models.decoders.base import pick_device
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import check_author, open_base_model
from rewardcli.progress import Progress, silent
from rewardcli.reward import store
from rewardcli.reward.card import TOKENIZER, Card
from rewardcli.reward.examples import LEAST_BLOCKS, Examples, load_examples
from rewardcli.reward.metrics import Metrics, measure
from rewardcli.reward.recipes import BOUNDARY, recipe_named
from rewardcli.reward.scorer import Scorer, score_rows
from rewardcli.reward.training import Curve, TrainingJob
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.detection import HIGH_IDS, NO_CHOICE, IdSpread, TokenizerChoice
from rewardcli.tokenization.ids import IdsTokenizer
from rewardcli.tokenization.info import TokenizationInfo


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    recipe: str = BOUNDARY.name
    model: str | None = None
    """The base model: the classic recipe's trunk, or more features for the default."""
    epochs: int | None = None
    """At most; None leaves it to the recipe."""
    max_tokens: int = 6_000_000
    """Of samples, read from each split."""
    seed: int = 42
    device: str = "auto"
    """Of the base model. What is trained is small, and stays on the CPU."""

    def __post_init__(self) -> None:
        if recipe_named(self.recipe).needs_model and self.model is None:
            raise ConfigurationError(
                f"--recipe {self.recipe} is trained on a base model, and none is given.",
                "Add --model with the checkpoint that the dataset was sampled from.",
            )
        for flag, value in (("--epochs", self.epochs), ("--max-tokens", self.max_tokens)):
            if value is not None and value < 1:
                raise ConfigurationError(f"{flag} is {value}; it must be 1 or more.")


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    output_dir: Path
    recipe: str
    samples: dict[str, int]
    """That were used, by split."""
    block_size: int
    metrics: Metrics
    curve: Curve
    seconds: float
    reads_text: bool
    """Whether the folder holds a tokenizer that reads text."""
    warnings: tuple[str, ...]


def train_reward(
    data_dir: Path,
    output_dir: Path,
    settings: TrainSettings,
    *,
    choice: TokenizerChoice = NO_CHOICE,
    overwrite: bool = False,
    progress: Progress = silent,
) -> TrainResult:
    started = time.monotonic()
    recipe, device = recipe_named(settings.recipe), pick_device(settings.device)
    dataset = open_dataset(data_dir)
    train, val = (load_examples(dataset, name, settings.max_tokens) for name in ("train", "val"))
    _check_sizes(dataset, train, val)
    base = open_base_model(settings.model) if settings.model else None
    found = _identify(dataset, choice, [train, val], base)
    info = found.info
    if base:
        check_author(base, info, max(train.largest_id, val.largest_id), train.block_size)
    tokenizer, warnings = _tokenizer(found)
    warnings += _warnings(dataset, train, base, progress)

    with store.drafting(output_dir, overwrite) as draft:
        stage = draft.stage
        if tokenizer:
            tokenizer.save(stage / TOKENIZER)
        draft.check_names(recipe.weights)
        scorer, curve = _fit(train, settings, info, tokenizer, base, device, progress)
        natural = None if val.natural is None else score_rows(scorer, val.natural, progress)
        scores = score_rows(scorer, val.rows, progress)
        metrics = measure(val, scores, natural, guess=train.labels.mean())
        scorer.save(stage / recipe.weights)
        record = {
            "dataset": str(data_dir),
            "samples": len(train.rows),
            **asdict(settings),
            **asdict(metrics),
        }
        card = Card(
            recipe=settings.recipe,
            block_size=train.block_size,
            tokenization=info,
            has_tokenizer=tokenizer is not None,
            uses_base_model=base is not None and recipe.reads_models,
            learned=metrics.learned,
            weights_sha256=sha256(stage / recipe.weights),
            training=record | {"curve": asdict(curve)},
        )
        draft.publish(card)
    return TrainResult(
        output_dir=output_dir,
        recipe=settings.recipe,
        samples={"train": len(train.rows), "val": len(val.rows)},
        block_size=train.block_size,
        metrics=metrics,
        curve=curve,
        seconds=time.monotonic() - started,
        reads_text=tokenizer is not None and tokenizer.input_kind == "text",
        warnings=tuple(warnings),
    )


def _fit(
    train: Examples,
    settings: TrainSettings,
    info: TokenizationInfo | None,
    tokenizer: BaseTokenizer | None,
    base: LanguageModel | None,
    device: torch.device,
    progress: Progress,
) -> tuple[Scorer, Curve]:
    rng = np.random.default_rng(settings.seed % 2**64)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        job = TrainingJob(
            examples=train,
            vocab_size=info.vocab_size if info else train.largest_id + 1,
            tokenizer=tokenizer,
            base=base,
            device=device,
            epochs=settings.epochs,
            rng=rng,
            progress=progress,
        )
        return recipe_named(settings.recipe).train(job)


def _identify(
    dataset: Dataset, choice: TokenizerChoice, splits: list[Examples], base: LanguageModel | None
) -> Identified:
    """What the dataset and the flags say, and where that is little, what the base model says."""
    rows = splits[0].rows
    ids = IdSpread(rows.size, max(s.largest_id for s in splits), float(np.mean(rows >= HIGH_IDS)))
    found = identify(dataset, choice, ids)
    if base is None or (found.info and found.info.fingerprint):
        return found
    claim = base.tokenizer()
    own = claim.info() if claim else IdsTokenizer(base.vocab_size).info()
    if found.info and (not own.fingerprint or found.info.difference(own)):
        return found
    if ids.largest >= own.vocab_size:
        raise TokenizationMismatchError(
            f"{dataset.folder} holds id {ids.largest:,}, outside the vocabulary of {base.name} "
            f"({own}).",
            "Give the model that wrote the samples.",
        )
    return Identified(own)


def _tokenizer(found: Identified) -> tuple[BaseTokenizer | None, list[str]]:
    """The tokenizer; or, since ids are enough to train on, a warning that it is not at hand."""
    tokenizer, reason = found.for_display()
    if reason is None:
        return tokenizer, []
    return None, [f"The result holds no tokenizer, so alone it scores only ids. {reason}"]


def _check_sizes(dataset: Dataset, train: Examples, val: Examples) -> None:
    if train.blocks < LEAST_BLOCKS:
        raise DatasetError(
            f"The train split of {dataset.folder} has {train.blocks} blocks; training needs "
            f"{LEAST_BLOCKS} to hold some out, and hundreds to learn.",
            "Prepare it again from a larger corpus, or with a larger --max-blocks.",
        )
    if train.block_size != val.block_size:
        raise DatasetError(
            f"The samples of {dataset.folder} have {train.block_size:,} tokens in train, but "
            f"{val.block_size:,} in val."
        )


def _warnings(
    dataset: Dataset, train: Examples, base: LanguageModel | None, progress: Progress
) -> Iterator[str]:
    # Only a warning, since labels are changed on purpose for a control run.
    if faults := scan(dataset, progress).faults:
        yield (
            f"{dataset.folder} fails its integrity checks ({', '.join(faults)}). "
            f"See: {command('inspect', dataset.folder)}"
        )
    if len(train.rows) < (samples := dataset.split("train").samples):
        yield (
            f"Only {len(train.rows):,} of {samples:,} train samples were used, spread evenly. "
            "Raise --max-tokens to use more."
        )
    if train.natural is None:
        yield (
            f"{dataset.folder} stores no natural blocks, so there is no win rate, and only the "
            "samples' prefixes show natural text. `prepare` stores them."
        )
    sampler = dataset.manifest.model if dataset.manifest else None
    if base and sampler and base.sha256() != sampler.sha256:
        yield f"{base.name} is not the model that wrote the samples, which was {sampler.name}."
