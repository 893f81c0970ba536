"""The loop of each rank: claim a unit, sample it, save it.

torchrun's ranks talk through its key-value store, not through collectives.
"""

import json
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from rewardcli.corpus.shard import usable_cores
from rewardcli.dataset.work import Unit, Work, WorkRecord
from rewardcli.errors import OutputError
from rewardcli.files import write_errors
from rewardcli.models.runtime import using_threads
from rewardcli.progress import Progress, silent
from rewardcli.services.prepare import budget
from rewardcli.services.prepare.assembly import Assembly
from rewardcli.services.prepare.engine import Engine, pick_runtime
from rewardcli.services.prepare.job import Job
from rewardcli.services.prepare.resume import differences
from rewardcli.torchrun import is_one_of_several, local_rank, lost_contact, rank_threads

_POLL_SECONDS = 0.05
_GREETING_SECONDS = 600  # torchrun starts all ranks together, and they greet after their imports
_REPORT_SECONDS = 0.1
_PATIENCE_SECONDS = 30.0
_SHARED_FOLDER_SECONDS = 60  # by default, NFS remembers this long that a folder was missing
WORK_IS_KEPT = "Finished work is kept. Free some space or fix the cause, then run the same command."


class Team:
    """A team of one process. Rank 0 leads: it holds the lock and finishes the dataset."""

    rank = local_rank = 0
    size = 1

    def __init__(self) -> None:
        self._counters: Counter[str] = Counter()

    def add(self, counter: str, amount: int) -> int:
        """Add to a shared counter atomically, and return its new value."""
        self._counters[counter] += amount
        return self._counters[counter]

    def post(self, key: str, value: str) -> None:
        """Set a value that the other ranks can wait for."""

    def wait(self, key: str) -> str:
        raise NotImplementedError("a leader waits for nobody")


class _Torchrun(Team):
    def __init__(self) -> None:
        self.local_rank = local_rank() or 0
        self._store, self.rank, self.size = next(rendezvous("env://", timeout=timedelta(hours=1)))
        self._prefix = "rewardcli/"
        attempt = self._greet_others() if self.rank == 0 else self._greet_leader()
        self._prefix += f"{attempt}/"

    # The store outlives a restart, and nodes may count restarts differently. So each attempt gets
    # a fresh key prefix, which the leader posts under a random name that each rank has just sent.

    def _greet_leader(self) -> str:
        name = uuid.uuid4().hex
        self.post(f"hello/{self.rank}", name)
        attempt = self.wait(f"welcome/{name}")
        self.add(f"joined/{attempt}", 1)
        return attempt

    def _greet_others(self) -> str:
        attempt, deadline = uuid.uuid4().hex, time.monotonic() + _GREETING_SECONDS
        while self.add(f"joined/{attempt}", 0) < self.size - 1:
            if time.monotonic() > deadline:
                raise OutputError("Some ranks never joined.", "See the logs of the other nodes.")
            for key in (f"hello/{rank}" for rank in range(1, self.size)):
                if self._store.check([self._prefix + key]):
                    self.post(f"welcome/{self.wait(key)}", attempt)
            time.sleep(_POLL_SECONDS)
        return attempt

    def add(self, counter: str, amount: int) -> int:
        return int(self._store.add(self._prefix + counter, amount))

    def post(self, key: str, value: str) -> None:
        self._store.set(self._prefix + key, value)

    def wait(self, key: str) -> str:
        # We poll, because a blocking wait ignores Ctrl-C.
        while not self._store.check([self._prefix + key]):
            time.sleep(_POLL_SECONDS)
        return str(self._store.get(self._prefix + key).decode())


@contextmanager
def join(threads: int | None) -> Iterator[Team]:
    """This process's team, with torch set to its share of the cores for as long as it lasts."""
    try:
        with using_threads(rank_threads(threads, usable_cores())):
            yield _Torchrun() if is_one_of_several() else Team()
    except dist.DistError as error:
        raise lost_contact(error) from error


def sample_units(
    job: Job,
    engine: Engine,
    work: Work,
    units: list[Unit],
    team: Team,
    progress: Progress,
    assembly: Assembly | None,
) -> None:
    """Claim units until none is left, then, with an assembly, stay until all are in it."""
    total, expected = job.expected_tokens, job.plans["train"].expected_tokens

    def to_do(some: list[Unit]) -> int:
        return expected(sum(work.samples(unit) - len(work.replies(unit)) for unit in some))

    resumed = total - to_do(units)
    # A sample counts for its expected tokens, so the total is known without planning every unit.
    # Reading the prompts takes its share of that, so that progress moves before any is written.
    count = job.samples["train"]
    written = expected(count) / (expected(count) + count * job.plans["train"].prefill_tokens)
    unreported = left = next_report = 0.0

    def report(tokens: float = 0) -> None:
        nonlocal unreported, left, next_report
        unreported, left = unreported + min(tokens, left), max(0, left - tokens)
        if time.monotonic() >= next_report:
            whole, unreported = divmod(unreported, 1)
            progress(
                "Sampling", min(total, resumed + team.add("tokens", int(whole))), total, "tokens"
            )
            next_report = time.monotonic() + _REPORT_SECONDS

    def sample(group: list[Unit]) -> None:
        nonlocal left
        most = sum(job.plans[unit.split].generated(unit.start, unit.stop) for unit in group)
        left, weight = to_do(group), written * expected(sum(map(work.samples, group))) / most
        done = engine.sample(
            group, work, lambda n: report(n * weight), lambda n: report(n * written)
        )
        for unit, samples in zip(group, done, strict=True):
            work.save(unit, samples)
        report(left)

    # With several ranks, a small unit is better left to a rank that would otherwise be idle.
    run = work.record.run
    groups = engine.groups(units, run) if team.size == 1 else [[unit] for unit in units]
    report()
    while (claimed := team.add("claimed", 1)) <= len(groups):
        sample(groups[claimed - 1])
        if assembly:
            assembly.fold()

    heard, heard_at = -1, 0.0
    while assembly and not assembly.fold():
        report()
        if (count := team.add("tokens", 0)) != heard:
            heard, heard_at = count, time.monotonic()
        elif time.monotonic() - heard_at > _PATIENCE_SECONDS:
            # A rank on another node has died, and torchrun does not tell this node. Do its work.
            for unit in assembly.missing():
                sample([unit])
        time.sleep(_POLL_SECONDS)


def post_orders(team: Team, work: Work, units: list[Unit]) -> None:
    spans = [(unit.split, unit.start, unit.stop) for unit in units]
    team.post("orders", json.dumps({"work": work.record.model_dump(), "units": spans}))


def follow(job: Job, team: Team) -> Job:
    """The part of every rank but 0. Returns the job, at the size that rank 0 chose."""
    config, folder = job.config, Path(job.config.output_dir)
    identity = None if config.minutes else job.identity(silent)  # hashed while rank 0 does so
    if orders := json.loads(team.wait("orders")):
        record = WorkRecord.model_validate(orders["work"])
        if identity is None:
            job = budget.as_recorded(job, record.identity.settings)
            identity = job.identity(silent)
        changes = differences(record.identity, identity, record.run, config)
        work, units = Work(folder, record), [Unit(*unit) for unit in orders["units"]]
        if changes or not _finds_folder(work, len(units), team):
            raise OutputError(
                f"Rank {team.rank} does not see what rank 0 sees: "
                f"{'; '.join(changes) or f'{work.path} is not there'}.",
                "Every rank needs the same command and files, and one shared --output-dir.",
            )
        engine = Engine(job, pick_runtime(job, team.local_rank, record.run))
        with write_errors(folder, WORK_IS_KEPT), suppress(FileNotFoundError):
            sample_units(job, engine, work, units, team, silent, None)
    # Stay to the end, since torchrun lets a node that has finished wait only a few minutes.
    if team.wait("finished") != "done":
        raise OutputError("Rank 0 has stopped; its own message says why.")
    return job


def _finds_folder(work: Work, units: int, team: Team) -> bool:
    """Wait until this rank sees the work folder, or until the others have claimed every unit."""
    deadline = time.monotonic() + _SHARED_FOLDER_SECONDS
    # Once every unit is claimed, the leader may remove the work folder at any time.
    while not work.path.is_dir() and team.add("claimed", 0) < units:
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
