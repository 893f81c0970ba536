"""`prepare`: plan the job, sample its units, and publish the dataset."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rewardcli.dataset import staging
from rewardcli.dataset.manifest import Manifest, RunRecord, read_manifest
from rewardcli.dataset.work import Identity, Unit, Work, WorkRecord
from rewardcli.errors import ConfigurationError, ModelError, OutputError
from rewardcli.files import write_errors
from rewardcli.flags import refuse
from rewardcli.generation.server.client import ServerError
from rewardcli.generation.server.model import ServedModel
from rewardcli.models.runtime import Runtime
from rewardcli.progress import Progress, silent
from rewardcli.services.api import naming_keywords
from rewardcli.services.prepare import budget, ranks
from rewardcli.services.prepare.assembly import Assembly
from rewardcli.services.prepare.config import LONG_JOB, LONG_JOB_HINT, RewardDataConfig, command_of
from rewardcli.services.prepare.engine import Engine, likely_rate, pick_runtime
from rewardcli.services.prepare.job import Job, plan_job
from rewardcli.services.prepare.repeat import Original
from rewardcli.services.prepare.report import Report, report_of
from rewardcli.services.prepare.resume import (
    check_space,
    differences,
    earlier_identity,
    examine,
    needs_no_writing,
    refresh,
)
from rewardcli.services.prepare.server_engine import ServerEngine
from rewardcli.units import duration

OnPlan = Callable[[Report], None]
AnyEngine = Engine | ServerEngine

_TRIAL_SECONDS = 4
_SHARED_FOLDER_SECONDS = 60  # by default, NFS remembers this long that a folder was missing
_WORK_IS_KEPT = (
    "Finished work is kept. Free some space or fix the cause, then run the same command."
)


def prepare(
    config: RewardDataConfig,
    *,
    progress: Progress = silent,
    on_plan: OnPlan = lambda plan: None,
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
            return _follow(plan_job(config, silent, revision), team)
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
    engine = None
    if job.config.minutes:
        job, engine = _in_minutes(job, runtime, original, team.size, started, progress)
    identity = job.identity(progress)
    if original:
        repeats, warnings = original.compare(identity, job.corpus.files)
        config, warnings = original.config_for(repeats), [*job.warnings, *warnings]
        config = replace(config, samples_per_chunk=job.config.samples_per_chunk)  # of --minutes
        made, bos = original.making.identity, original.making.run.bos_id
        is_same = made.model.sha256 == identity.model.sha256
        is_same &= made.ids_sha256 == identity.ids_sha256
        if is_same and "bos" not in original.chosen and job.model.bos != bos:
            # The tokenizer's files, or our reading of them, have changed since.
            job.model.bos, config = bos, replace(config, bos=bos is not None)
        job = replace(job, config=config, repeats=repeats, warnings=tuple(warnings))
        if engine is None:
            runtime = pick_runtime(job, team.local_rank, original.rounded_run(identity))
    config, folder, plan = job.config, Path(job.config.output_dir), report_of(job, runtime, team)
    if config.dry_run:
        return _dryrun(job, identity, plan, engine, team, progress, on_plan)
    if needs_no_writing(config, identity):  # asked before locking, as the folder may be read-only
        return _up_to_date(plan, read_manifest(folder))

    with staging.writing(folder):
        found = examine(config, identity)
        if found.finished:
            return _up_to_date(plan, found.finished, *refresh(config, found.finished, identity))

        resumed = Assembly(job, found.work) if found.work else None
        if found.work:
            runtime, engine = pick_runtime(job, team.local_rank, found.work.record.run), None
        plan = _with_earlier_work(report_of(job, runtime, team), resumed)
        plan = replace(plan, notes=(*plan.notes, *_if_long(job, runtime, plan)))
        on_plan(plan)
        total = sum(job.samples.values())
        check_space(folder, job.dataset_bytes * (total - plan.resumed_samples) // total)

        engine = engine or _open_engine(job, runtime, progress)
        plan = _as_loaded(plan, engine)
        assembly = resumed or Assembly(job, _begin(job, identity, engine, original))
        return _sample_and_publish(job, engine, assembly, plan, team, progress)


def _dryrun(
    job: Job,
    identity: Identity,
    plan: Report,
    engine: AnyEngine | None,
    team: ranks.Team,
    progress: Progress,
    on_plan: OnPlan,
) -> Report:
    try:
        examine(job.config, identity)
        check_space(plan.output_dir, job.dataset_bytes)
    except OutputError as error:
        refusal = " ".join(["The real run would be refused:", error.message, *error.hints])
        plan = replace(plan, warnings=(*plan.warnings, refusal))
    on_plan(plan)
    engine = engine or _open_engine(job, pick_runtime(job, team.local_rank), progress)
    progress("Timing a trial", 0, 0)
    rate = engine.measure(engine.plan_units()) * team.size
    return replace(_as_loaded(plan, engine), estimated_seconds=job.expected_tokens / rate)


def _in_minutes(
    job: Job,
    runtime: Runtime,
    original: Original | None,
    size: int,
    started: float,
    progress: Progress,
) -> tuple[Job, AnyEngine | None]:
    """A resumed or repeated run takes its size from the record. A new one times a trial."""
    config = job.config
    assert config.minutes
    if original and original.recorded.minutes == config.minutes:
        return budget.as_recorded(job, original.making.identity.settings), None
    if earlier := earlier_identity(Path(config.output_dir)):
        same = budget.as_recorded(job, earlier.settings)
        # Without --overwrite, a run that differs is refused next, and needs no trial.
        if not config.overwrite or same.identity(progress) == earlier:
            return same, None
    engine = _open_engine(job, runtime, progress)
    progress("Timing a trial", 0, 0)
    # A first use compiles, which must not leave a short run with nothing.
    seconds = max(
        60 * config.minutes - (time.monotonic() - started) - _TRIAL_SECONDS, 30 * config.minutes
    )
    return budget.fitted(job, engine, size, seconds), engine


def _if_long(job: Job, runtime: Runtime, plan: Report) -> list[str]:
    if job.budget or job.server or plan.resumed_samples:
        return []
    seconds = job.expected_tokens / (likely_rate(job, runtime) * plan.ranks)
    return [f"This will take roughly {duration(seconds)}. {LONG_JOB_HINT}"] * (seconds > LONG_JOB)


def _open_engine(job: Job, runtime: Runtime, progress: Progress) -> AnyEngine:
    compiling = ", and compiling if this is the first time" * (runtime.kernel == "compiled")
    progress(f"Loading the model{compiling}", 0, 0)
    if isinstance(job.model, ServedModel):
        return ServerEngine(job, job.model)
    return Engine(job, runtime)


def _as_loaded(plan: Report, engine: AnyEngine) -> Report:
    """Only once the model has been loaded is it known whether it must take a slower path."""
    return replace(
        plan,
        kernel=engine.kernel,
        products=engine.products,
        kv_cache=engine.kv_cache,
        notes=(*plan.notes, *engine.notes),
    )


def _with_recorded_bos(plan: Report, run: RunRecord | None) -> Report:
    if run is None or run.bos_id == plan.bos_id:
        return plan
    how, flag = ("without", "--bos") if run.bos_id is None else ("with", "--no-bos")
    warning = (
        f"{plan.output_dir} was begun {how} a BOS token before each sample, and stays so. To make "
        f"it again the other way, add {flag} --overwrite."
    )
    return replace(plan, bos_id=run.bos_id, warnings=(*plan.warnings, warning))


def _up_to_date(plan: Report, made: Manifest | None, *notes: str) -> Report:
    plan, total = _with_recorded_bos(plan, made.run if made else None), sum(plan.samples.values())
    if made and (run := made.run) and not plan.servers:
        plan = replace(plan, products=run.products or run.precision, kv_cache=run.kv_cache)
    return replace(plan, up_to_date=True, resumed_samples=total, notes=(*plan.notes, *notes))


def _with_earlier_work(plan: Report, assembly: Assembly | None) -> Report:
    if assembly is None:
        return plan
    plan = _with_recorded_bos(plan, assembly.work.record.run)
    work, warnings = assembly.work, plan.warnings
    if damaged := sum(map(work.samples, assembly.damaged)):
        warnings += (f"{damaged:,} samples in {work.path} look damaged, and are sampled again.",)
    left = sum(work.samples(unit) - len(work.replies(unit)) for unit in assembly.missing())
    done = sum(plan.samples.values()) - left
    return replace(plan, resumed_samples=done, warnings=warnings)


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
        team.post("orders", _orders(work, units))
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


def _follow(job: Job, team: ranks.Team) -> Report:
    config, identity = job.config, None if job.config.minutes else job.identity(silent)
    if orders := json.loads(team.wait("orders")):
        work = Work(Path(config.output_dir), WorkRecord.model_validate(orders["work"]))
        record = work.record
        if identity is None:  # only rank 0 knew the size of the job
            job = budget.as_recorded(job, record.identity.settings)
            identity = job.identity(silent)
        changes = differences(record.identity, identity, record.run, "auto")
        units = [Unit(*unit) for unit in orders["units"]]
        if changes or not _finds_folder(work, len(units), team):
            raise OutputError(
                f"Rank {team.rank} does not see what rank 0 sees: "
                f"{'; '.join(changes) or f'{work.path} is not there'}.",
                "Every rank needs the same command and files, and one shared --output-dir.",
            )
        engine = Engine(job, pick_runtime(job, team.local_rank, record.run))
        with write_errors(Path(config.output_dir), _WORK_IS_KEPT), suppress(FileNotFoundError):
            ranks.sample_units(job, engine, work, units, team, silent, None)
    # Stay to the end, since torchrun lets a node that has finished wait only a few minutes.
    if team.wait("finished") != "done":
        raise OutputError("Rank 0 has stopped; its own message says why.")
    return report_of(job, pick_runtime(job, team.local_rank), team)


def _finds_folder(work: Work, units: int, team: ranks.Team) -> bool:
    """Wait until this rank sees the work folder, or until the others have claimed every unit."""
    deadline = time.monotonic() + _SHARED_FOLDER_SECONDS
    # Once every unit is claimed, the leader may remove the work folder at any time.
    while not work.path.is_dir() and team.add("claimed", 0) < units:
        if time.monotonic() > deadline:
            return False
        time.sleep(ranks.POLL_SECONDS)
    return True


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


def _orders(work: Work, units: list[Unit]) -> str:
    spans = [(unit.split, unit.start, unit.stop) for unit in units]
    return json.dumps({"work": work.record.model_dump(), "units": spans})


@contextmanager
def _resumable(folder: Path, work: Work) -> Iterator[None]:
    try:
        with write_errors(folder, _WORK_IS_KEPT):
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
