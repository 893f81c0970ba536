"""`train`: from one or more datasets to a reward model, and how well it holds."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from rewardcli.dataset.identify import Identified, identify
from rewardcli.dataset.integrity import scan
from rewardcli.dataset.reader import Dataset, open_dataset
from rewardcli.errors import (
    ConfigurationError,
    DatasetError,
    RewardDataPrepError,
    TokenizationMismatchError,
    command,
)
from rewardcli.files import sha256
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import check_author, open_base_model
from rewardcli.models.runtime import pick_device, using_threads
from rewardcli.progress import Progress, silent
from rewardcli.reward import advice, language_models, store
from rewardcli.reward.card import TOKENIZER, Card
from rewardcli.reward.evaluation import Metrics, evaluate, fresh_win_rates, within_budget
from rewardcli.reward.examples import LEAST_BLOCKS, Examples, load_examples, without_validation_text
from rewardcli.reward.language_models import KeptModels, LanguageModels
from rewardcli.reward.recipes import BOUNDARY, recipe_named
from rewardcli.reward.samplers import ROBUSTNESS, Drawer, Sampler
from rewardcli.reward.scorer import Scorer
from rewardcli.reward.training import Curve, TrainingJob
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.chat import ChatEncoder, ChatTemplate, template_for
from rewardcli.tokenization.detection import HIGH_IDS, NO_CHOICE, IdSpread, TokenizerChoice
from rewardcli.tokenization.ids import IdsTokenizer
from rewardcli.tokenization.info import TokenizationInfo

# Fresh samples cost about this many operations, within these counts: a minute or two on a CPU.
_DRAWING_FLOPS = 5e12
_NEGATIVES_RANGE, _PAIRS_RANGE = (600, 100_000), (200, 1000)


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    recipe: str = BOUNDARY.name
    model: str | None = None
    """The base model, which wrote the samples."""
    judge: str | None = None
    """A language model that knows natural text better than the base model does."""
    epochs: int | None = None
    """The most passes over the training data. None leaves that to the recipe."""
    max_tokens: int = 6_000_000
    """The most sample tokens to read from each split."""
    judge_tokens: int = 150_000
    """The most tokens of each split that the judge reads."""
    seed: int = 42
    device: str = "auto"
    """Where language models run. What is trained is small, and stays on the CPU."""
    threads: int | None = None

    def __post_init__(self) -> None:
        recipe = recipe_named(self.recipe)
        if recipe.needs_model and self.model is None:
            raise ConfigurationError(
                f"--recipe {self.recipe} is trained on a base model, and none is given.",
                "Add --model with the checkpoint that the dataset was sampled from.",
            )
        if self.judge and not recipe.reads_models:
            raise ConfigurationError(
                f"--recipe {self.recipe} cannot use a judge.", "Drop --recipe or --judge."
            )
        for name in ("epochs", "max_tokens", "judge_tokens", "threads"):
            if (value := getattr(self, name)) is not None and value < 1:
                flag = "--" + name.replace("_", "-")
                raise ConfigurationError(f"{flag} is {value}; it must be 1 or more.")


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    output_dir: Path
    recipe: str
    model: str | None
    judge: str | None
    samples: dict[str, int]
    """How many were used, by split."""
    block_size: int
    metrics: Metrics
    robustness: dict[str, float]
    """The win rate against each sampler that the reward was tested on."""
    untested: tuple[str, ...]
    """The usual samplers that it was not tested on."""
    curve: Curve
    seconds: float
    reads_text: bool
    """Whether the folder holds a tokenizer that reads text."""
    better_command: str | None
    """Where it learned little: a command that should learn more."""
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class _Inputs:
    """Everything that `train` reads, known to belong together."""

    datasets: list[Dataset]
    train: Examples
    val: Examples
    info: TokenizationInfo | None
    tokenizer: BaseTokenizer | None
    chat_template: ChatTemplate | None
    base: LanguageModel | None
    judge: LanguageModel | None
    warnings: list[str]
    notes: list[str]

    @property
    def vocab_size(self) -> int:
        return self.info.vocab_size if self.info else self.train.largest_id + 1

    @property
    def samplers(self) -> list[Sampler | None]:
        return [Sampler.of(dataset.manifest) for dataset in self.datasets]

    def affordable(self, count_range: tuple[int, int], samplers: int = 1) -> int:
        """How many fresh samples to draw with each of that many samplers."""
        flops = self.base.parameters() * self.train.block_size if self.base else 1
        return int(np.clip(_DRAWING_FLOPS / flops / samplers, *count_range))


def train_reward(
    data_dirs: Sequence[Path],
    output_dir: Path,
    settings: TrainSettings,
    *,
    choice: TokenizerChoice = NO_CHOICE,
    overwrite: bool = False,
    progress: Progress = silent,
) -> TrainResult:
    started = time.monotonic()
    recipe, device = recipe_named(settings.recipe), pick_device(settings.device)
    inputs = _read_inputs(data_dirs, settings, choice, progress)
    with store.drafting(output_dir, overwrite) as draft, using_threads(settings.threads):
        stage, kept = draft.stage, KeptModels()
        if inputs.tokenizer:
            inputs.tokenizer.save(stage / TOKENIZER)
        if recipe.reads_models:
            kept = language_models.keep(
                stage, inputs.base, inputs.judge, inputs.info, inputs.tokenizer
            )
        draft.check_names(recipe.weights)

        progress("Loading", 0, 0)
        tokens = 2 * inputs.train.samples.ids.size
        models = kept.open(stage, inputs.info, inputs.tokenizer, device, tokens)
        scorer, curve = _fit(inputs, settings, models, device, progress)
        val = within_budget(inputs.val, models.judge, settings.judge_tokens)
        evaluation = evaluate(scorer, val, progress)
        metrics = evaluation.metrics(guess=inputs.train.labels.mean())
        rates = evaluation.by_sampler(inputs.samplers)
        if models.base:
            rates |= fresh_win_rates(
                scorer,
                val,
                Drawer(models.base.generator, models.base.vocab_size, val.end_ids),
                [sampler for sampler in ROBUSTNESS if sampler not in rates],
                pairs=_PAIRS_RANGE[0] if models.judge else inputs.affordable(_PAIRS_RANGE, 6),
                seed=settings.seed,
                progress=progress,
            )
        in_order = dict.fromkeys(s for s in (*ROBUSTNESS, *rates) if s in rates)
        robustness = {sampler.name: rates[sampler] for sampler in in_order}

        scorer.save(stage / recipe.weights)
        record = {"datasets": list(map(str, data_dirs)), "samples": len(inputs.train.samples)}
        record |= asdict(settings) | asdict(metrics)
        draft.publish(
            Card(
                recipe=recipe.name,
                block_size=val.block_size,
                tokenization=inputs.info,
                has_tokenizer=inputs.tokenizer is not None,
                uses_base_model=kept.base is not None,
                base_model=kept.base,
                judge=kept.judge,
                rows=val.rows,
                chat_template=inputs.chat_template,
                max_tokens=settings.max_tokens,
                judge_tokens=settings.judge_tokens,
                learned=metrics.learned,
                weights_sha256=sha256(stage / recipe.weights),
                training=record | {"robustness": robustness, "curve": asdict(curve)},
            )
        )
    reads_text = inputs.tokenizer is not None and inputs.tokenizer.input_kind == "text"
    return TrainResult(
        output_dir=output_dir,
        recipe=recipe.name,
        model=inputs.base.name if inputs.base else None,
        judge=settings.judge,
        samples={"train": len(inputs.train.samples), "val": len(val.samples)},
        block_size=val.block_size,
        metrics=metrics,
        robustness=robustness,
        untested=tuple(sampler.name for sampler in ROBUSTNESS if sampler not in rates),
        curve=curve,
        seconds=time.monotonic() - started,
        reads_text=reads_text,
        better_command=_better_command(inputs, settings, choice, output_dir, metrics, reads_text),
        warnings=(*inputs.warnings, *kept.warnings, *advice.weaknesses(metrics, robustness)),
        notes=(*inputs.notes, *models.notes),
    )


def _fit(
    inputs: _Inputs,
    settings: TrainSettings,
    models: LanguageModels,
    device: torch.device,
    progress: Progress,
) -> tuple[Scorer, Curve]:
    rng = np.random.default_rng(settings.seed % 2**64)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        job = TrainingJob(
            examples=inputs.train,
            samplers=inputs.samplers,
            vocab_size=inputs.vocab_size,
            tokenizer=inputs.tokenizer,
            models=models,
            base=inputs.base,
            device=device,
            most_negatives=inputs.affordable(_NEGATIVES_RANGE),
            judge_tokens=settings.judge_tokens,
            epochs=settings.epochs,
            rng=rng,
            progress=progress,
        )
        return recipe_named(settings.recipe).train(job)


def _read_inputs(
    data_dirs: Sequence[Path], settings: TrainSettings, choice: TokenizerChoice, progress: Progress
) -> _Inputs:
    """Every refusal of the datasets and the models is here."""
    datasets = [open_dataset(folder) for folder in data_dirs]
    whole, val = (load_examples(datasets, name, settings.max_tokens) for name in ("train", "val"))
    train, notes = without_validation_text(whole, val, datasets), []
    if left_out := whole.blocks - train.blocks:
        notes.append(f"{left_out:,} train blocks are left out: another dataset validates on them.")
    _check_sizes(datasets[0], train, val)
    if train.rows and not recipe_named(settings.recipe).takes_rows:
        raise ConfigurationError(
            f"--recipe {settings.recipe} learns only from blocks, and the rows of "
            f"{datasets[0].folder} are {train.rows.kind}.",
            "Leave out --recipe.",
        )
    faults = [warning for dataset in datasets for warning in _faults(dataset, progress)]

    base = open_base_model(settings.model) if settings.model else None
    if settings.judge and base is None and (base := _recorded_model(datasets[0])):
        notes.append(f"The base model is {base.name}, which wrote {datasets[0].folder}.")
    judge = open_base_model(settings.judge) if settings.judge else None
    largest = max(whole.largest_id, val.largest_id)
    ids = IdSpread(whole.samples.ids.size, largest, float(np.mean(whole.samples.ids >= HIGH_IDS)))
    found = _identify(datasets, choice, ids, base)
    if base:
        check_author(base, found.info, largest, train.block_size)

    # Ids are enough to train on, so a tokenizer that is not at hand is only a warning.
    tokenizer, reason = found.for_display()
    warnings = [f"The result holds no tokenizer, so alone it scores only ids. {reason}"]
    warnings = (warnings if reason else []) + faults
    if len(whole.samples) < (stored := sum(d.split("train").samples for d in datasets)):
        warnings.append(
            f"Only {len(whole.samples):,} of {stored:,} train samples were used, spread evenly. "
            "Raise --max-tokens to use more."
        )
    warnings += [
        *(_follow_writer(base, datasets) if base else ()),
        *(judge.warnings if judge else ()),
    ]
    template = None
    if train.rows and train.rows.kind == "chat" and not reason:
        template = _chat_template(datasets[0], tokenizer, base)
        if template is None:
            warnings.append(
                f"The template that wrote {datasets[0].folder} was not found, so `score` will need "
                "--chat-template to read chat records."
            )
    if judge and not base:
        warnings.append("A judge tells most beside the model that wrote the samples: add --model.")
    return _Inputs(
        datasets=datasets,
        train=train,
        val=val,
        info=found.info,
        tokenizer=None if reason else tokenizer,
        chat_template=template,
        base=base,
        judge=judge,
        warnings=warnings,
        notes=notes,
    )


def _follow_writer(base: LanguageModel, datasets: list[Dataset]) -> list[str]:
    """Run the base model as it ran for the dataset that it wrote. Returns warnings about it."""
    made = [(m.model, m.run) for d in datasets if (m := d.manifest) and m.model]
    for writer, run in made:
        if writer.sha256 == base.sha256():
            base.bos = run.bos_id if run else base.bos
            return list(base.warnings)
    other = [
        f"{base.name} is not the model that wrote the samples, which was {w.name}."
        for w, _ in made[:1]
    ]
    return [*base.warnings, *other]


def _chat_template(
    dataset: Dataset, tokenizer: BaseTokenizer, base: LanguageModel | None
) -> ChatTemplate | None:
    """The tokenizer's or the model's, if it gives the dataset's first prompt its stored ids."""
    split = dataset.split("train")
    first, exchange = split.take_natural(np.arange(1)), next(split.exchanges())
    writer = base or (dataset.manifest.model if dataset.manifest else None)
    with suppress(RewardDataPrepError):
        if template := template_for(tokenizer.info(), writer.name if writer else None):
            messages = [*exchange["prompt"], exchange["answer"]]
            encoder = ChatEncoder(template, tokenizer)
            turn = next(encoder.turns(messages, [len(messages) - 1], exchange.get("tools")))
            size = first.prompt_length[0]
            return template if np.array_equal(turn.ids[:size], first.ids[0, :size]) else None
    return None


def _recorded_model(dataset: Dataset) -> LanguageModel | None:
    """The model that wrote a dataset, if it is still where the manifest says, and unchanged."""
    if not (dataset.manifest and (record := dataset.manifest.model)):
        return None
    if not (record.revision or Path(record.name).exists()):  # a lost path is no hub name
        return None
    try:
        model = open_base_model(record.name, record.revision)
        return model if model.sha256() == record.sha256 else None
    except RewardDataPrepError:
        return None  # the warning that follows asks for --model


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
    # Only a warning, since labels are changed on purpose for a control run.
    if faults := scan(dataset, progress).faults:
        yield (
            f"{dataset.folder} fails its integrity checks ({', '.join(faults)}). "
            f"See: {command('inspect', dataset.folder)}"
        )
    if not dataset.split("train").blocks:
        yield (
            f"{dataset.folder} stores no natural blocks, so it gives no win rate, and only its "
            "samples' prefixes show natural text. `prepare` stores them."
        )


def _better_command(
    inputs: _Inputs,
    settings: TrainSettings,
    choice: TokenizerChoice,
    output_dir: Path,
    metrics: Metrics,
    reads_text: bool,
) -> str | None:
    manifest = inputs.datasets[0].manifest
    writer = manifest.model if manifest else None
    model = inputs.base.name if inputs.base else writer.name if writer else None
    better = replace(settings, recipe=BOUNDARY.name, model=model)
    if reads_text and settings.recipe == BOUNDARY.name:
        better = replace(better, judge=settings.judge or advice.fitting_judge(model))
    if not advice.learned_little(metrics) or settings.judge or better == settings:
        return None
    words: list[object] = [dataset.folder for dataset in inputs.datasets]
    for flag, value in (("--model", better.model), ("--judge", better.judge)):
        words += [flag, value] if value else []
    return command("train", *words, *choice.flags(), "--output-dir", output_dir, "--overwrite")
