"""`prepare --minutes`: chooses the blocks and the samples of each that fit in the time."""

import math
from dataclasses import replace

from rewardcli.dataset.manifest import Budget, Settings, Split
from rewardcli.services.prepare.engine import Engine
from rewardcli.services.prepare.job import Job
from rewardcli.services.prepare.server_engine import ServerEngine

_MARGIN = 0.92  # for what the trial does not time: longer contexts, and writing the files
_READ_COST = 0.7  # of a natural token against a sampled one, as it needs no logits
_WANTED_VAL_BLOCKS = 100


def as_recorded(job: Job, settings: Settings) -> Job:
    """The job at the size that an earlier run chose. Flags that the user changed still count."""
    per_block = job.config.changed().get("samples_per_chunk", settings.samples_per_chunk)
    return _resized(job, per_block, settings.budget.blocks if settings.budget else {})


def fitted(job: Job, engine: Engine | ServerEngine, ranks: int, seconds: float) -> Job:
    """Times one batch, and leaves the engine set for the job that it returns."""
    guess = _largest(job, seconds * ranks * engine.likely_rate)
    timed = _resized(job, guess.config.samples_per_chunk, {})
    engine.resize(timed)
    rate = engine.measure(engine.plan_units()) * ranks
    plan = timed.plans["train"]
    rate *= 1 + _READ_COST * plan.prefill_tokens / max(1, plan.expected_tokens(1))
    job = _largest(job, _MARGIN * seconds * rate)
    engine.resize(job)
    return job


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
