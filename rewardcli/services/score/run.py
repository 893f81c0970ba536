"""`score`: on texts, or on a dataset, for which it gives the figures that `train` reports."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rewardcli.corpus.layout import is_reward_dataset
from rewardcli.dataset.checks import CHECKS
from rewardcli.dataset.reader import open_dataset
from rewardcli.errors import (
    ConfigurationError,
    TokenizationMismatchError,
)
from rewardcli.files import WORK
from rewardcli.models.runtime import using_threads
from rewardcli.reward.budget import Budget
from rewardcli.reward.evaluation import Metrics, evaluate, within_budget
from rewardcli.reward.examples import load_examples, load_splits
from rewardcli.reward.inputs import checker, without_right
from rewardcli.reward.store import Reward, open_reward
from rewardcli.services.api import public
from rewardcli.services.arguments import ScoreOptions, TrainOptions
from rewardcli.services.inputs import check
from rewardcli.services.score.inputs import STANDARD_INPUT
from rewardcli.services.score.loaded import Scored
from rewardcli.services.score.texts import TextScores, score_texts, unused
from rewardcli.tokenization.info import TokenizationInfo

_FOR_TEXTS = ("output", "explain", "min_score", "false_positive_rate", "calibrate", "label_field")


@dataclass(frozen=True, kw_only=True)
class DatasetScores(Metrics):
    dataset: Path
    samples: int
    block_size: int
    leaked: int
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(kw_only=True)
class Scores(TextScores):
    texts: list[Scored] = field(default_factory=list)
    scores: list[float | None] = field(default_factory=list)


def stream(
    options: ScoreOptions, on_scored: Callable[[list[Scored]], None]
) -> TextScores | DatasetScores:
    """The results of texts go to `on_scored`, and are not held."""
    check(options)
    files = [options.files] if isinstance(options.files, str | os.PathLike) else options.files
    paths = list(map(Path, files or [STANDARD_INPUT]))
    if datasets := [path for path in paths if is_reward_dataset(path) or (path / WORK).is_dir()]:
        if len(paths) > 1:
            raise ConfigurationError(f"{datasets[0]} is a dataset, so it must be the only input.")
        return _score_dataset(options, datasets[0])
    return score_texts(options, paths, on_scored)


def run(options: ScoreOptions) -> Scores | DatasetScores:
    """Say how natural each text in some files is, or how well the reward does on a dataset."""
    texts: list[Scored] = []
    if isinstance(result := stream(options, texts.extend), DatasetScores):
        return result
    return Scores(**vars(result), texts=texts, scores=[text.score for text in texts])


score = public("score", ScoreOptions, run)


def _score_dataset(options: ScoreOptions, data_dir: Path) -> DatasetScores:
    """The figures that `train` reports, for the validation split of any dataset."""
    for name in filter(options.changed().__contains__, _FOR_TEXTS):
        raise ConfigurationError(
            f"{options.flag_of(name)} is for texts, and {data_dir} is a dataset.",
            "To score its samples one by one, `export` it and give the file, with --ids.",
        )
    dataset = open_dataset(data_dir)
    split = dataset.split("val")
    with using_threads(options.threads):
        tokens = split.samples * split.block_size
        reward = open_reward(options.reward, options.device, tokens, options.precision)
        card = reward.card
        most = card.max_tokens if card else TrainOptions.max_tokens
        if "train" in dataset.splits and dataset.split("train").samples:
            splits = load_splits([dataset], most)
            val, train, leaked, notes = splits.val, splits.train, splits.leaks.count, splits.notes
        else:
            val = train = load_examples([dataset], "val", most)
            leaked, notes = 0, ()
        _check_ids(reward, data_dir, dataset.tokenization, val.largest_id)
        tokenizer = reward.tokenizer() if card and card.has_tokenizer else None
        if card and card.check in CHECKS and val.natural.prompt_length.any():
            is_right = checker(card.check, dataset, tokenizer, val.end_ids)
            train, val = (without_right(part, is_right, dataset) for part in (train, val))
        if card:
            budget = Budget(card.base_tokens, card.judge_tokens or sys.maxsize)
            val = within_budget(val, reward.models.judge, budget)
        evaluation = evaluate(reward.scorer, val, tokenizer, options.progress)
        metrics = evaluation.metrics(train.labels.mean())
    warnings = [*reward.warnings, *unused(options, on_dataset=True)]
    ours, theirs = (rows.kind if rows else "blocks" for rows in (card and card.rows, val.rows))
    if ours != theirs:
        warnings.append(f"The dataset's rows are {theirs}, and the reward was trained on {ours}.")
    if val.block_size != reward.scorer.block_size:
        warnings.append(
            f"The samples have {val.block_size:,} tokens, and the reward was trained on "
            f"{reward.scorer.block_size:,}, so these figures are not comparable with its own."
        )
    return DatasetScores(
        dataset=data_dir,
        samples=len(val.samples),
        block_size=val.block_size,
        leaked=leaked,
        **vars(metrics),
        warnings=tuple(warnings),
        notes=notes,
    )


def _check_ids(reward: Reward, data_dir: Path, info: TokenizationInfo | None, largest: int) -> None:
    ours, size = reward.tokenization, reward.vocab_size
    difference = ours.difference(info) if ours and info else None
    if size and largest >= size:
        difference = f"the dataset holds id {largest:,}, and the reward knows {size:,} ids"
    if difference:
        raise TokenizationMismatchError(
            f"{reward.source} and {data_dir} use different tokenizers: {difference}.",
            "To score the samples as text, `export` the dataset and give the file.",
        )
