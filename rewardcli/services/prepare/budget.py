"""`prepare --minutes`: chooses the blocks and the samples of each that fit in the time."""

import math
import time
from dataclasses import replace
from pathlib import Path

from rewardcli.dataset.manifest import Budget, Settings, Split
from rewardcli.models.runtime import Runtime
from rewardcli.progress import Progress
from rewardcli.services.prepare.config import LONG_JOB, LONG_JOB_HINT
from rewardcli.services.prepare.engine import AnyEngine, likely_rate, open_engine
from rewardcli.services.prepare.job import Job
from rewardcli.services.prepare.repeat import Original
from rewardcli.services.prepare.resume import differences, earlier_runs
from rewardcli.units import duration

_MARGIN = 0.92  # for what the trial does not time: small batches, and writing the files
_RAGGED_MARGIN = 0.75  # where rows end early, the last steps of a batch are nearly empty
_READ_COST = 0.7  # to read a natural token, which needs no logits; to sample one costs 1
_TRIAL_SECONDS = 4
_WANTED_VAL_BLOCKS = 100


def sized(
    job: Job,
    runtime: Runtime,
    original: Original | None,
    ranks: int,
    started: float,
    progress: Progress,
) -> tuple[Job, AnyEngine | None]:
    """A resumed or repeated run takes its size from the record. A new one times a batch.

    In that case the engine is returned too, set for the new size.
    """
    config = job.config
    if config.minutes is None:
        return job, None
    recorded = original.making.identity.settings.budget if original else None
    if recorded and recorded.minutes == config.minutes:
        return _resized(job, config.samples_per_chunk, recorded.blocks), None
    same = None
    for earlier in earlier_runs(Path(config.output_dir)):
        same = as_recorded(job, earlier.identity.settings)
        if not differences(earlier.identity, same.identity(progress), earlier.run, config):
            return same, None
    if same and not (config.overwrite or config.dry_run):  # it is refused next, so needs no timing
        return same, None

    engine = open_engine(job, runtime, progress)
    progress("Timing a trial", 0, 0)
    # A first use compiles, which must not leave a short run with nothing.
    spent = time.monotonic() - started + _TRIAL_SECONDS
    seconds = max(60 * config.minutes - spent, 30 * config.minutes)
    guess = _largest(job, seconds * ranks * engine.likely_rate)
    engine.resize(timed := _resized(job, guess.config.samples_per_chunk, {}))
    rate, plan = engine.measure(engine.plan_units()) * ranks, timed.plans["train"]
    rate *= 1 + _READ_COST * plan.prefill_tokens / max(1, plan.expected_tokens(1))
    margin = _RAGGED_MARGIN if job.rows else _MARGIN
    engine.resize(job := _largest(job, margin * seconds * rate))
    return job, engine


def as_recorded(job: Job, settings: Settings) -> Job:
    """The job at the size that an earlier run chose. Flags that the user changed still count."""
    per_block = job.config.changed().get("samples_per_chunk", settings.samples_per_chunk)
    return _resized(job, per_block, settings.budget.blocks if settings.budget else {})


def notes_if_long(job: Job, runtime: Runtime, ranks: int) -> list[str]:
    if job.server:  # whose speed is not known
        return []
    seconds = job.expected_tokens / (likely_rate(job, runtime) * ranks)
    return [f"This will take roughly {duration(seconds)}. {LONG_JOB_HINT}"] * (seconds > LONG_JOB)


def _largest(job: Job, tokens: float) -> Job:
    """The most blocks that cost no more than sampling `tokens`, and then the most samples."""
    most, total = job.config.samples_per_chunk, sum(plan.blocks for plan in job.plans.values())
    is_given = "samples_per_chunk" in job.config.changed()
    for per_block in [most] if is_given else range(most, 0, -1):
        plan = replace(job.plans["train"], per_block=per_block)
        # Small models write longer endings than the corpus has, but rarely fill the row.
        written = math.sqrt(plan.expected_tokens(100) * plan.most_tokens(100)) / 100
        fitting = int(tokens / (per_block * (written + _READ_COST * plan.prefill_tokens)))
        if fitting >= total:
            return _resized(job, per_block, {})
    in_proportion = fitting * job.plans["val"].blocks // total
    val = min(job.plans["val"].blocks, max(1, in_proportion, min(_WANTED_VAL_BLOCKS, fitting // 5)))
    return _resized(job, per_block, {"train": max(1, fitting - val), "val": val})


def _resized(job: Job, per_block: int, blocks: dict[Split, int]) -> Job:
    plans = {
        split: replace(
            plan, per_block=per_block, max_blocks=min(plan.blocks, blocks.get(split, plan.blocks))
        )
        for split, plan in job.plans.items()
    }
    assert job.config.minutes
    counts = {split: plan.blocks for split, plan in plans.items()}
    budget = Budget(minutes=job.config.minutes, blocks=counts)
    config = replace(job.config, samples_per_chunk=per_block)
    return replace(job, config=config, plans=plans, budget=budget)
