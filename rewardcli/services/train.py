"""`train`: from one or more datasets to a reward model, and how well it holds."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from rewardcli.errors import ConfigurationError, command
from rewardcli.files import sha256
from rewardcli.metrics import METRICS, Log, check_tensorboard, logging_to
from rewardcli.models.runtime import pick_device, using_threads
from rewardcli.models.trial import TRIAL_TOKENS
from rewardcli.progress import Progress
from rewardcli.reward import advice, language_models, store
from rewardcli.reward.budget import sample_tokens
from rewardcli.reward.card import CALIBRATION, HALF_PRECISIONS, TOKENIZER, Card
from rewardcli.reward.evaluation import (
    Metrics,
    calibration_of,
    evaluate,
    fresh_samples,
    within_budget,
)
from rewardcli.reward.inputs import Inputs, read_inputs
from rewardcli.reward.language_models import KeptModels, LanguageModels
from rewardcli.reward.plan import Plan, Planner
from rewardcli.reward.recipes import BOUNDARY, NO_MODEL, recipe_named
from rewardcli.reward.samplers import ROBUSTNESS, Drawer
from rewardcli.reward.scorer import Scorer
from rewardcli.reward.training import Curve, TrainingJob
from rewardcli.services.api import public
from rewardcli.services.arguments import TrainOptions
from rewardcli.services.discovery import find_dataset
from rewardcli.services.inputs import check, choice_of, open_model
from rewardcli.units import duration

_LONG_SECONDS = 600
_RECORDED = (
    "recipe",
    "epochs",
    "max_tokens",
    "judge_tokens",
    "minutes",
    "seed",
    "device",
    "threads",
)


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    output_dir: Path
    recipe: str
    model: str | None
    judge: str | None
    samples: dict[str, int]
    """How many were used, by split."""
    leaked: int
    """How many validation blocks no figure counts, because the training split also has them."""
    block_size: int
    metrics: Metrics
    robustness: dict[str, float]
    """The win rate against each sampler that the reward was tested on."""
    untested: tuple[str, ...]
    """The usual samplers that it was not tested on."""
    conclusion: str
    """One sentence on what the reward tells from natural text, and what it does not."""
    curve: Curve
    seconds: float
    reads_text: bool
    """Whether the folder holds a tokenizer that reads text."""
    better_command: str | None
    """Where it learned little: a command that should learn more."""
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def run(
    options: TrainOptions, on_long_plan: Callable[[str], None] = lambda note: None
) -> TrainResult:
    """Train a reward model on one dataset or several, and save it in `output_dir`.

    The keywords are the flags of `rewardcli train`.
    """
    started, idle, progress = time.monotonic(), check(options), options.progress
    given = options.datasets
    if given is None or isinstance(given, str | os.PathLike):
        folder, found = find_dataset(given)
        data_dirs = [folder]
    elif not (data_dirs := list(map(Path, given))):
        raise ConfigurationError("The list of datasets is empty.", "Give a folder from `prepare`.")
    else:
        found = []
    model, judge = (os.fspath(name) if name else None for name in (options.model, options.judge))
    output_dir, overwrite, choice = Path(options.output_dir), options.overwrite, choice_of(options)
    tensorboard = Path(options.tensorboard) if options.tensorboard else None
    recipe, device = recipe_named(options.recipe), pick_device(options.device)
    check_tensorboard(tensorboard)
    max_tokens = sample_tokens(options.max_tokens, options.minutes)
    inputs = read_inputs(
        data_dirs,
        recipe=recipe,
        model=model,
        judge_name=judge,
        check=options.check,
        max_tokens=max_tokens,
        choice=choice,
        open_model=open_model,
        device=device,
        precision=options.precision,
        progress=progress,
    )
    with store.drafting(output_dir, overwrite) as draft, using_threads(options.threads):
        stage, kept = draft.stage, KeptModels()
        if inputs.tokenizer:
            inputs.tokenizer.save(stage / TOKENIZER)
        if recipe.reads_models:
            kept = language_models.keep(
                stage, inputs.base, inputs.judge, inputs.info, inputs.tokenizer
            )
        draft.check_names(recipe.weights, METRICS, CALIBRATION)

        progress("Loading", 0, 0)
        tokens = 2 * inputs.train.samples.ids.size
        first = np.arange(min(inputs.train.blocks, TRIAL_TOKENS))
        trial = inputs.train.natural.select(first).unpadded()
        models = kept.open(
            stage, inputs.info, inputs.tokenizer, device, tokens, options.precision, trial
        )
        misreadings = advice.misreadings(models.judge, inputs.train.natural)
        planner = Planner(inputs, models, options.epochs)
        if options.minutes:
            plan = planner.within(options.minutes, started, options.judge_tokens)
        else:
            plan = planner.by_default(options.judge_tokens, device, is_named=bool(model))
            if recipe.reads_models and plan.seconds > _LONG_SECONDS:
                on_long_plan(
                    f"Training will take about {duration(plan.seconds)}. To finish sooner, give "
                    "--minutes."
                )
        fitting, testing = plan.as_one_task(progress) if recipe.reads_models else (progress,) * 2
        with logging_to(stage / METRICS, tensorboard) as log:
            scorer, curve = _fit(inputs, options, models, device, plan, log, fitting)

        budget, fresh = plan.budget, {}
        val = within_budget(inputs.val, models.judge, budget)
        if drawer := _drawer(inputs, models):
            fresh = fresh_samples(
                val,
                drawer,
                plan.untried,
                pairs=plan.pairs,
                seed=options.seed,
                budget=budget,
                progress=testing,
            )
        with models.remembering():
            evaluation = evaluate(scorer, val, inputs.tokenizer, testing, fresh)
            if calibration := calibration_of(scorer, val, inputs.tokenizer, testing):
                calibration.save(stage / CALIBRATION)
        metrics = evaluation.metrics(guess=inputs.train.labels.mean())
        robustness = {s.name: wins for s, wins in evaluation.by_sampler(inputs.samplers).items()}

        scorer.save(stage / recipe.weights)
        record = {"datasets": list(map(str, data_dirs)), "samples": len(inputs.train.samples)}
        record |= {name: getattr(options, name) for name in _RECORDED}
        record |= {"model": model, "judge": judge} | asdict(metrics)
        is_half = options.precision in HALF_PRECISIONS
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
                max_tokens=max_tokens,
                judge_tokens=budget.judge_tokens,
                base_tokens=budget.base_tokens,
                check="function" if callable(options.check) else options.check,
                precision={device.type: options.precision} if is_half else {},
                learned=metrics.learned,
                weights_sha256=sha256(stage / recipe.weights),
                calibration_sha256=sha256(stage / CALIBRATION) if calibration else None,
                training=record | {"robustness": robustness, "curve": asdict(curve)},
            )
        )
    reads_text = inputs.tokenizer is not None and inputs.tokenizer.input_kind == "text"
    return TrainResult(
        output_dir=output_dir,
        recipe=recipe.name,
        model=inputs.base.name if inputs.base else None,
        judge=judge,
        samples={"train": len(inputs.train.samples), "val": len(val.samples)},
        leaked=inputs.leaked,
        block_size=val.block_size,
        metrics=metrics,
        robustness=robustness,
        untested=tuple(sampler.name for sampler in ROBUSTNESS if sampler.name not in robustness),
        conclusion=advice.conclusion(metrics),
        curve=curve,
        seconds=time.monotonic() - started,
        reads_text=reads_text,
        better_command=_better_command(inputs, options, metrics, reads_text),
        warnings=(
            *idle,
            *inputs.warnings,
            *kept.warnings,
            *language_models.idle_precision(options.precision, models),
            *misreadings,
            *advice.weaknesses(metrics, robustness),
        ),
        notes=(*found, *inputs.notes, *models.notes, *_unread(inputs, plan, options)),
    )


train_reward = public("train_reward", TrainOptions, run)


def _fit(
    inputs: Inputs,
    options: TrainOptions,
    models: LanguageModels,
    device: torch.device,
    plan: Plan,
    log: Log,
    progress: Progress,
) -> tuple[Scorer, Curve]:
    rng = np.random.default_rng(options.seed % 2**64)
    deadline = plan.budget.deadline - sum(plan.testing.values())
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
            most_negatives=plan.negatives,
            drawer=_drawer(inputs, models),
            budget=replace(plan.budget, deadline=deadline),
            reading=plan.reading,
            epochs=options.epochs,
            rng=rng,
            progress=progress,
            log=log,
        )
        return recipe_named(options.recipe).train(job)


def _drawer(inputs: Inputs, models: LanguageModels) -> Drawer | None:
    if not (base := models.base):
        return None
    return Drawer(base.generator, base.vocab_size, inputs.train.end_ids, inputs.is_right)


def _unread(inputs: Inputs, plan: Plan, options: TrainOptions) -> Iterator[str]:
    if inputs.base and (share := plan.reading.blocks / inputs.train.blocks) < 1:
        more = "Raise --judge-tokens" if options.judge else "Give --minutes, or name it as --model,"
        drawn = f", and drew {plan.pairs:,} samples to test each other sampler" * bool(plan.untried)
        yield (
            f"The base model read about {share:.0%} of train's blocks{drawn}. "
            f"{'Raise --minutes' if options.minutes else more} to read more."
        )


def _better_command(
    inputs: Inputs,
    options: TrainOptions,
    metrics: Metrics,
    reads_text: bool,
) -> str | None:
    manifest = inputs.datasets[0].manifest
    writer = inputs.base or (manifest and manifest.model)
    model = None if options.model == NO_MODEL else options.model
    better = replace(options, recipe=BOUNDARY.name, model=model)
    if reads_text and better == options:
        better = replace(better, judge=advice.fitting_judge(writer.name if writer else None))
    if not advice.learned_little(metrics) or options.judge or better == options:
        return None
    names = better.changed().keys() - {
        "datasets",
        "epochs",
        "minutes",
        *(["check"] if callable(options.check) else []),
        "tensorboard",
        "output_dir",
        "overwrite",
    }
    words = [*(dataset.folder for dataset in inputs.datasets), *better.words(names)]
    return command("train", *words, "--output-dir", options.output_dir, "--overwrite")
