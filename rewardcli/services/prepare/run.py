"""`prepare`: plan the job, sample its units, and publish the dataset."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rewardcli.dataset import staging
from rewardcli.dataset.work import Identity, Unit, Work, WorkRecord
from rewardcli.errors import ModelError, OutputError
from rewardcli.files import write_errors
from rewardcli.progress import Progress, silent
from rewardcli.services.prepare import ranks
from rewardcli.services.prepare.assembly import Assembly
from rewardcli.services.prepare.config import RewardDataConfig, command_of
from rewardcli.services.prepare.engine import Engine, pick_runtime
from rewardcli.services.prepare.job import Job, plan_job
from rewardcli.services.prepare.report import Report, report_of
from rewardcli.services.prepare.resume import check_space, differences, examine
from rewardcli.services.prepare.worker import sample_units

_WORK_IS_KEPT = (
    "Finished work is kept. Free some space or fix the cause, then run the same command."
)


def prepare(
    config: RewardDataConfig,
    *,
    progress: Progress = silent,
    on_plan: Callable[[Report], None] = lambda plan: None,
) -> Report:
    """Write the dataset that `config` describes, or continue it. Under torchrun, on every rank."""
    with ranks.join(config.threads) as team:
        if team.rank:
            return _follow(config, team)
        outcome = "failed"
        try:
            report = _lead(plan_job(config, progress), team, progress, on_plan)
            outcome = "done"
            return report
        finally:
            team.post("orders", "null")  # releases ranks that are waiting, whatever happened
            team.post("finished", outcome)


def _lead(
    job: Job, team: ranks.Team, progress: Progress, on_plan: Callable[[Report], None]
) -> Report:
    config, folder = job.config, Path(job.config.output_dir)
    runtime = pick_runtime(job, team.local_rank)
    if config.dry_run:
        report = report_of(job, runtime, team)
        try:
            examine(config, job.identity(progress))
            check_space(folder, job.dataset_bytes)
        except OutputError as error:
            refusal = " ".join(["The real run would be refused:", error.message, *error.hints])
            report = replace(report, warnings=(*report.warnings, refusal))
        on_plan(report)
        progress("Timing a trial", 0, 0)
        engine = Engine(job, runtime)
        rate = engine.measure(engine.plan_units()) * team.size
        return replace(report, estimated_seconds=job.expected_tokens / rate)

    identity, total = job.identity(progress), sum(job.samples.values())
    up_to_date = replace(report_of(job, runtime, team), up_to_date=True, resumed_samples=total)
    has_leftovers = (folder / staging.WORK).exists() or staging.is_publishing(folder)
    if not has_leftovers and examine(config, identity).is_up_to_date:
        return up_to_date  # without the lock, so that the folder may be read-only
    with staging.writing(folder):
        found = examine(config, identity)
        if found.is_up_to_date:
            if config.overwrite or not (folder / staging.WORK / staging.RUN).exists():
                staging.discard_work(folder)
            return up_to_date

        work, done = found.work, found.work.samples_done() if found.work else 0
        runtime = pick_runtime(job, team.local_rank, work.record.run if work else None)
        report = replace(report_of(job, runtime, team), resumed_samples=done)
        on_plan(report)
        check_space(folder, job.dataset_bytes * (total - done) // total)
        compiling = ", and compiling if this is the first time" * (runtime.kernel == "compiled")
        progress(f"Loading the model{compiling}", 0, 0)
        engine = Engine(job, runtime)

        work = work or _begin(job, identity, engine)
        started = time.perf_counter()
        with _resumable(folder, work):
            assembly = Assembly(job, work)
            units = assembly.missing()
            team.post("orders", _orders(work, units))
            sample_units(job, engine, work, units, team, progress, assembly)
            seconds = time.perf_counter() - started
            progress("Finishing", 0, 0)
            assembly.publish()
    return replace(
        report,
        resumed_samples=total - sum(map(work.samples, units)),
        generated_tokens=sum(job.plans[u.split].generated(u.start, u.stop) for u in units),
        sampling_seconds=seconds,
    )


def _follow(config: RewardDataConfig, team: ranks.Team) -> Report:
    job = plan_job(config, silent)
    identity = job.identity(silent)
    if orders := json.loads(team.wait("orders")):
        work = Work(Path(config.output_dir), WorkRecord.model_validate(orders["work"]))
        record = work.record
        changes = differences(record.identity, identity, "", "auto")
        units = [Unit(*unit) for unit in orders["units"]]
        # Once every unit is claimed, the leader may remove the work folder at any time.
        is_lost = not work.path.is_dir() and team.add("claimed", 0) < len(units)
        if changes or is_lost:
            raise OutputError(
                f"Rank {team.rank} does not see what rank 0 sees: "
                f"{'; '.join(changes) or f'{work.path} is not there'}.",
                "Every rank needs the same command and files, and one shared --output-dir.",
            )
        engine = Engine(job, pick_runtime(job, team.local_rank, record.run))
        with write_errors(Path(config.output_dir), _WORK_IS_KEPT), suppress(FileNotFoundError):
            sample_units(job, engine, work, units, team, silent, None)
    # Also because torchrun gives a node that ends early only minutes to wait.
    if team.wait("finished") != "done":
        raise OutputError("Rank 0 has stopped; its own message says why.")
    return report_of(job, pick_runtime(job, team.local_rank), team)


def _begin(job: Job, identity: Identity, engine: Engine) -> Work:
    folder = Path(job.config.output_dir)
    staging.discard_work(folder)
    record = WorkRecord(
        identity=identity,
        run=engine.plan_units(),
        blocks={split: plan.blocks for split, plan in job.plans.items()},
        command=command_of(job.config),
        started_in=str(Path.cwd()),
        output_dir=str(folder),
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
    except ModelError:
        if not work.samples_done():  # nothing to keep, so let a corrected command start afresh
            staging.discard_work(folder)
        raise
