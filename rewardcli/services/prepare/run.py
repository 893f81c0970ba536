"""`prepare`: plan the job, sample its units, and publish the dataset."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rewardcli.dataset import staging
from rewardcli.dataset.manifest import read_manifest
from rewardcli.dataset.work import Identity, Work, WorkRecord
from rewardcli.errors import ConfigurationError, ModelError, OutputError
from rewardcli.files import write_errors
from rewardcli.flags import refuse
from rewardcli.generation.server.client import ServerError
from rewardcli.progress import Progress, silent
from rewardcli.services.api import naming_keywords
from rewardcli.services.prepare import budget, ranks
from rewardcli.services.prepare.assembly import Assembly
from rewardcli.services.prepare.config import RewardDataConfig, command_of
from rewardcli.services.prepare.engine import AnyEngine, open_engine, pick_runtime
from rewardcli.services.prepare.job import Job, plan_job
from rewardcli.services.prepare.repeat import Original
from rewardcli.services.prepare.report import (
    Report,
    as_loaded,
    report_of,
    up_to_date,
    with_earlier_work,
)
from rewardcli.services.prepare.resume import check_space, examine, needs_no_writing, refresh
from rewardcli.services.prepare.server_engine import ServerEngine

OnPlan = Callable[[Report], None]


def prepare(
    config: RewardDataConfig, *, progress: Progress = silent, on_plan: OnPlan = lambda plan: None
) -> Report:
    """Write the dataset that `config` describes, or continue it.

    Under torchrun, call this on every rank.
    """
    if not isinstance(config, RewardDataConfig):
        raise ConfigurationError(f"config cannot be {config!r:.80}.", "Give a RewardDataConfig.")
    with naming_keywords(config):
        refuse(config.wrong_types())
        return run(config, None, progress, on_plan)


def repeat(
    original: Original, *, progress: Progress = silent, on_plan: OnPlan = lambda plan: None
) -> Report:
    """Make a dataset again, and say whether the result has the same bytes."""
    report = run(original.config, original, progress, on_plan)
    if report.repeats is None or report.dry_run:
        return report
    repeats = replace(report.repeats, same_bytes=original.has_bytes_of(report.output_dir))
    if repeats.same_bytes or repeats.changes or report.servers:
        return replace(report, repeats=repeats)
    warning = (
        f"The settings are those of {original.path}, but some bytes differ. Float rounding can "
        "change a sampled token on another processor, thread count or version of torch."
    )
    return replace(report, repeats=repeats, warnings=(*report.warnings, warning))


def run(
    config: RewardDataConfig, original: Original | None, progress: Progress, on_plan: OnPlan
) -> Report:
    revision, started = original.revision if original else None, time.monotonic()
    with ranks.join(config.threads) as team:
        if team.rank:
            job = ranks.follow(plan_job(config, silent, revision), team)
            return report_of(job, pick_runtime(job, team.local_rank), team)
        outcome = "failed"
        try:
            job = plan_job(config, progress, revision)
            report = _lead(job, original, team, started, progress, on_plan)
            outcome = "done"
            return report
        finally:
            team.post("orders", "null")  # releases ranks that are waiting, whatever happened
            team.post("finished", outcome)


def _lead(
    job: Job,
    original: Original | None,
    team: ranks.Team,
    started: float,
    progress: Progress,
    on_plan: OnPlan,
) -> Report:
    """Rank 0's part: keep a dataset that is up to date, or sample what is missing and publish."""
    runtime = pick_runtime(job, team.local_rank)  # A bad --device is refused before the hashing.
    job, engine = budget.sized(job, runtime, original, team.size, started, progress)
    identity = job.identity(progress)
    if original:
        original = replace(original, config=job.config)  # --minutes may have set its size
        job = _as_repetition(job, identity, original)
        if engine is None:
            runtime = pick_runtime(job, team.local_rank, original.rounded_run(identity))
    config, folder, plan = job.config, Path(job.config.output_dir), report_of(job, runtime, team)
    if config.dry_run:
        on_plan(plan := replace(plan, warnings=(*plan.warnings, *_refusal(job, identity))))
        engine = engine or open_engine(job, runtime, progress)
        progress("Timing a trial", 0, 0)
        rate = engine.measure(engine.plan_units()) * team.size
        return replace(as_loaded(plan, engine), estimated_seconds=job.expected_tokens / rate)
    if needs_no_writing(config, identity):  # asked before locking, as the folder may be read-only
        return up_to_date(plan, read_manifest(folder))

    with staging.writing(folder):
        found = examine(config, identity)
        if found.finished:
            return up_to_date(plan, found.finished, *refresh(config, found.finished, identity))

        resumed = Assembly(job, found.work) if found.work else None
        if found.work:
            runtime, engine = pick_runtime(job, team.local_rank, found.work.record.run), None
        plan = with_earlier_work(report_of(job, runtime, team), resumed)
        if not (engine or plan.resumed_samples):  # with an engine, it was just fitted to --minutes
            plan = replace(
                plan, notes=(*plan.notes, *budget.notes_if_long(job, runtime, team.size))
            )
        on_plan(plan)
        total = sum(job.samples.values())
        check_space(folder, job.dataset_bytes * (total - plan.resumed_samples) // total)

        engine = engine or open_engine(job, runtime, progress)
        plan = as_loaded(plan, engine)
        assembly = resumed or Assembly(job, _begin(job, identity, engine, original))
        return _sample_and_publish(job, engine, assembly, plan, team, progress)


def _as_repetition(job: Job, identity: Identity, original: Original) -> Job:
    repeats, warnings = original.compare(identity, job.corpus.files)
    config = original.config_for(repeats)
    made, bos = original.making.identity, original.making.run.bos_id
    is_same = (made.model.sha256, made.ids_sha256) == (identity.model.sha256, identity.ids_sha256)
    if is_same and "bos" not in original.chosen and job.model.bos != bos:
        # The tokenizer's files, or our reading of them, have changed since.
        job.model.bos, config = bos, replace(config, bos=bos is not None)
    return replace(job, config=config, repeats=repeats, warnings=(*job.warnings, *warnings))


def _refusal(job: Job, identity: Identity) -> list[str]:
    """A dry run's warning, if the real run could not write to the folder."""
    try:
        examine(job.config, identity)
        check_space(Path(job.config.output_dir), job.dataset_bytes)
    except OutputError as error:
        return [" ".join(["The real run would be refused:", error.message, *error.hints])]
    return []


def _sample_and_publish(
    job: Job,
    engine: AnyEngine,
    assembly: Assembly,
    plan: Report,
    team: ranks.Team,
    progress: Progress,
) -> Report:
    work, units, started = assembly.work, assembly.missing(), time.perf_counter()
    with _resumable(plan.output_dir, work):
        ranks.post_orders(team, work, units)
        if isinstance(engine, ServerEngine):
            generated = engine.sample_units(units, assembly, progress)
        else:
            kept = sum(len(new) for unit in units for new in work.replies(unit).values())
            ranks.sample_units(job, engine, work, units, team, progress, assembly)
            generated = sum(assembly.sampled_tokens[unit] for unit in units) - kept
        seconds = time.perf_counter() - started
        progress("Finishing", 0, 0)
        assembly.publish()
    return replace(plan, generated_tokens=generated, sampling_seconds=seconds)


def _begin(job: Job, identity: Identity, engine: AnyEngine, original: Original | None) -> Work:
    folder, run = Path(job.config.output_dir), engine.plan_units()
    if original and job.repeats and not job.repeats.changes:
        run = original.batched(run)
    staging.discard_work(folder)
    record = WorkRecord(
        identity=identity,
        run=run,
        blocks={split: plan.blocks for split, plan in job.plans.items()},
        command=command_of(job.config),
        started_in=str(Path.cwd()),
        output_dir=str(folder),
        splits_by_prompt=True,
    )
    work = Work(folder, record)
    work.create()
    return work


@contextmanager
def _resumable(folder: Path, work: Work) -> Iterator[None]:
    try:
        with write_errors(folder, ranks.WORK_IS_KEPT):
            yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"Finished work is kept. Continue with: {work.resume_command()}")
        raise
    except ModelError as error:
        if not work.samples_done():  # there is nothing to keep, so a corrected command can start
            staging.discard_work(folder)
        elif isinstance(error, ServerError):
            error.add_note(f"Finished work is kept. Continue with: {work.resume_command()}")
        raise
