"""Opens the datasets and models that `train` is given, and refuses those that do not fit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

from rewardcli import hub
from rewardcli.dataset.checks import RIGHT, Check, check_of, verdicts
from rewardcli.dataset.identify import Identified, identify, model_sources
from rewardcli.dataset.integrity import scan
from rewardcli.dataset.reader import Dataset, open_dataset
from rewardcli.dataset.samples import Samples
from rewardcli.errors import (
    ConfigurationError,
    DatasetError,
    TokenizationError,
    TokenizationMismatchError,
    command,
)
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import check_author
from rewardcli.progress import Progress
from rewardcli.reward.base_model import follow_writer, memorised, pairing_faults, recorded_model
from rewardcli.reward.examples import LEAST_BLOCKS, Examples, load_splits, with_held_out
from rewardcli.reward.recipes import NO_MODEL, Recipe
from rewardcli.reward.samplers import Sampler
from rewardcli.reward.scorer import Array
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.chat import ChatEncoder
from rewardcli.tokenization.chat_template import ChatTemplate, template_for
from rewardcli.tokenization.detection import HIGH_IDS, IdSpread, TokenizerChoice
from rewardcli.tokenization.ids import IdsTokenizer
from rewardcli.tokenization.info import TokenizationInfo


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Everything that `train` reads, known to belong together."""

    datasets: list[Dataset]
    train: Examples
    val: Examples
    leaked: int
    info: TokenizationInfo | None
    tokenizer: BaseTokenizer | None
    chat_template: ChatTemplate | None
    base: LanguageModel | None
    judge: LanguageModel | None
    is_right: Callable[[Samples], Array] | None
    """Says which samples pass the check, if there is one. `train` and `val` hold none of those."""
    warnings: list[str]
    notes: list[str]

    @property
    def vocab_size(self) -> int:
        return self.info.vocab_size if self.info else self.train.largest_id + 1

    @property
    def samplers(self) -> list[Sampler | None]:
        return [Sampler.of(dataset.manifest) for dataset in self.datasets]


def read_inputs(
    data_dirs: Sequence[Path],
    *,
    recipe: Recipe,
    model: str | None,
    judge_name: str | None,
    check: str | Check | None,
    max_tokens: int,
    choice: TokenizerChoice,
    open_model: Callable[..., LanguageModel],
    device: torch.device,
    precision: str,
    progress: Progress,
) -> Inputs:
    datasets = [open_dataset(folder) for folder in data_dirs]
    for first, second in combinations(data_dirs, 2):
        if first.samefile(second):
            raise ConfigurationError(f"The dataset {second} is given twice.")
    splits = load_splits(datasets, max_tokens)
    whole, val, notes = splits.train, splits.val, list(splits.notes)
    _check_sizes(datasets[0], whole, val)
    train = with_held_out(whole)
    if repeated := whole.blocks - train.blocks:
        if train.blocks < LEAST_BLOCKS or not train.first_held_out:
            raise DatasetError(
                f"The train split of {datasets[0].folder} repeats itself: its last tenth, which "
                f"decides when to stop, has the text of {repeated:,} other blocks.",
                "Remove the repeated text from the corpus, and prepare it again.",
            )
        notes.append(
            f"{repeated:,} train blocks are left out, because they repeat the last tenth, which "
            "decides when to stop."
        )
    if train.rows and not recipe.takes_rows:
        raise ConfigurationError(
            f"--recipe {recipe.name} learns only from blocks, and the rows of "
            f"{datasets[0].folder} are {train.rows.kind}.",
            "Leave out --recipe.",
        )
    faults = [warning for dataset in datasets for warning in _faults(dataset, progress)]

    base, missing = None, ""
    if model and model != NO_MODEL:
        base = open_model(model)
    elif not model and recipe.reads_models:
        base, missing = recorded_model(datasets[0], open_model, device, bool(judge_name))
    judge = open_model(judge_name) if judge_name else None
    largest = max(whole.largest_id, val.largest_id)
    ids = IdSpread(whole.samples.ids.size, largest, float(np.mean(whole.samples.ids >= HIGH_IDS)))
    found = _identify(datasets, choice, ids, base)
    if base:
        check_author(base, found.info, largest, train.block_size)

    # Ids are enough to train on, so a tokenizer that is not at hand is only a warning.
    tokenizer, reason = found.for_display()
    warnings = [f"The reward holds no tokenizer, so `score` will need one, or --ids. {reason}"]
    warnings = (warnings if reason else []) + faults
    if splits.samples_read < (stored := sum(d.split("train").samples for d in datasets)):
        warnings.append(
            f"Only {splits.samples_read:,} of {stored:,} train samples were used, spread evenly. "
            "Raise --max-tokens, and any --minutes, to use more."
        )
    warnings += [
        *(follow_writer(base, datasets) if base else ()),
        *(judge.warnings if judge else ()),
    ]
    if base and not model:
        size = min(found.info.vocab_size if found.info else base.vocab_size, base.vocab_size)
        # A hub model was not trained on this split, and a judge corrects what one has memorised.
        if not (judge or base.revision) and (
            gap := memorised(base, size, train, val, device, precision)
        ):
            notes.append(
                f"{base.name} wrote the samples, but its loss is {gap:.0%} lower on the training "
                "text than on new text, which would mislead the reward. So it is left out, and the "
                "reward will see form only. To teach it content, give a --judge."
            )
            base = None
        else:
            notes.append(f"The base model is {base.name}, which wrote {datasets[0].folder}.")
    template = None
    if train.rows and train.rows.kind == "chat" and not reason:
        template = _chat_template(datasets[0], tokenizer, base)
        if template is None:
            warnings.append(
                f"The template that wrote {datasets[0].folder} was not found, so `score` will need "
                "--chat-template to read chat records."
            )
    is_right = None
    if check:
        is_right = checker(check, datasets[0], None if reason else tokenizer, train.end_ids)
        total = len(train.samples) + len(val.samples)
        train, val = (without_right(part, is_right, datasets[0]) for part in (train, val))
        right = total - len(train.samples) - len(val.samples)
        notes.append(f"{right:,} of {total:,} samples pass the check, so they are not negatives.")
    warnings += pairing_faults(base, judge, missing)
    return Inputs(
        datasets=datasets,
        train=train,
        val=val,
        leaked=splits.leaks.count,
        info=found.info,
        tokenizer=None if reason else tokenizer,
        chat_template=template,
        base=base,
        judge=judge,
        is_right=is_right,
        warnings=warnings,
        notes=notes,
    )


def checker(
    check: str | Check, dataset: Dataset, tokenizer: BaseTokenizer | None, end_ids: Sequence[int]
) -> Callable[[Samples], Array]:
    """A function that says which samples reach their natural row's final answer."""
    if not (dataset.rows and dataset.rows.kind != "documents"):
        raise ConfigurationError(
            f"--check compares answers, and the rows of {dataset.folder} have no prompts.",
            "Leave out --check, or prepare the dataset from chat records or with --prompt-field.",
        )
    if not (tokenizer and tokenizer.display_kind == "text"):
        raise TokenizationError(
            f"--check reads answers as text, and the ids of {dataset.folder} cannot be decoded.",
            "Name the dataset's tokenizer with --meta-path or --tokenizer-path.",
        )
    function = check_of(check)
    return lambda samples: verdicts(function, samples, tokenizer, end_ids) == RIGHT


def without_right(
    examples: Examples, is_right: Callable[[Samples], Array], dataset: Dataset
) -> Examples:
    is_kept = ~is_right(examples.samples)
    if not is_kept.any():
        raise DatasetError(
            f"Every sample in a split of {dataset.folder} passes the check, so it has no negative.",
            "Prepare it again from harder prompts, or leave out --check.",
        )
    return examples.of_samples(is_kept)


def _chat_template(
    dataset: Dataset, tokenizer: BaseTokenizer, base: LanguageModel | None
) -> ChatTemplate | None:
    """The tokenizer's or the model's, if it gives the dataset's first prompt its stored ids."""
    split = dataset.split("train")
    first, exchange = split.take_natural(np.arange(1)), next(split.exchanges())
    messages, size = [*exchange["prompt"], exchange["answer"]], first.prompt_length[0]
    for writer in [base.name] if base else [*model_sources(dataset), None]:
        with hub.if_at_hand():
            if template := template_for(tokenizer.info(), writer):
                encoder = ChatEncoder(template, tokenizer)
                turn = next(encoder.turns(messages, [len(messages) - 1], exchange.get("tools")))
                if np.array_equal(turn.ids[:size], first.ids[0, :size]):
                    return template
    return None


def _identify(
    datasets: list[Dataset], choice: TokenizerChoice, ids: IdSpread, base: LanguageModel | None
) -> Identified:
    """What the datasets and the flags say, and where that is little, what the base model says."""
    each = [identify(dataset, choice, ids) for dataset in datasets]
    found = max(each, key=lambda one: (bool(one.info and one.info.fingerprint), bool(one.info)))
    for dataset, other in zip(datasets, each, strict=True):
        if found.info and other.info and (difference := found.info.difference(other.info)):
            raise TokenizationMismatchError(
                f"{datasets[each.index(found)].folder} and {dataset.folder} use different "
                f"tokenizers: {difference}.",
                "One reward reads one tokenizer's ids. Train on the datasets that share one.",
            )
    if base is None or (found.info and found.info.fingerprint):
        return found
    claim = base.tokenizer()
    own = claim.info() if claim else IdsTokenizer(base.vocab_size).info()
    if found.info and (not own.fingerprint or found.info.difference(own)):
        return found
    if ids.largest >= own.vocab_size:
        raise TokenizationMismatchError(
            f"{datasets[0].folder} holds id {ids.largest:,}, outside the vocabulary of "
            f"{base.name} ({own}).",
            "Give the model that wrote the samples.",
        )
    return Identified(own)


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


def _faults(dataset: Dataset, progress: Progress) -> Iterator[str]:
    found = scan(dataset, progress)
    see = f"See: {command('inspect', dataset.folder)}"
    # Labels are changed on purpose for a control run. Nothing else is.
    is_damaged = "sizes" in found.faults or any(
        table.recorded_sha256 not in (None, found.sha256.get(table.path.name))
        for split in dataset.splits.values()
        for table in split.tables
        if table is not split.y
    )
    if is_damaged:
        raise DatasetError(
            f"{dataset.folder} is damaged. {' '.join(found.faults.values())}",
            "Copy or make the dataset again.",
            see,
        )
    if found.faults:
        yield f"{dataset.folder} fails its integrity checks ({', '.join(found.faults)}). {see}"
    if not dataset.split("train").blocks:
        yield (
            f"{dataset.folder} stores no natural blocks, so it gives no win rate, and only its "
            "samples' prefixes show natural text. `prepare` stores them."
        )
