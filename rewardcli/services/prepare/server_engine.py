"""Runs a job's units on servers. Each reply is kept as it arrives, so a failure loses none."""

import time

import numpy as np

from rewardcli.dataset.manifest import RunRecord
from rewardcli.dataset.work import Unit
from rewardcli.generation.request import Request
from rewardcli.generation.server.model import ServedModel
from rewardcli.progress import Progress
from rewardcli.services.prepare.assembly import Assembly
from rewardcli.services.prepare.job import Job

# The servers drain at the end of a unit, so a unit fills them many times over.
_WAVES, _FEWEST_SAMPLES, _MOST_SAMPLES = 32, 1024, 16384
_TRIAL_TOKENS = 32


class ServerEngine:
    def __init__(self, job: Job, model: ServedModel) -> None:
        self._job, self._generator = job, model.generator()
        self._concurrency = model.pool.concurrency
        self.kernel, self.notes = self._generator.kernel, self._generator.notes
        self.products = self.kv_cache = None
        self.likely_rate = 1000.0

    def resize(self, job: Job) -> None:
        self._job = job

    def plan_units(self) -> RunRecord:
        samples = min(max(_WAVES * self._concurrency, _FEWEST_SAMPLES), _MOST_SAMPLES)
        return RunRecord(
            device="server",
            precision="unknown",
            kernel=self.kernel,
            blocks_per_unit=max(1, samples // self._job.config.samples_per_chunk),
            rows_per_batch=self._concurrency,
            bos_id=self._job.model.bos,
        )

    def measure(self, run: RunRecord) -> float:
        """Time one wave of short requests. Returns tokens a second."""
        plan = self._job.plans["train"]
        blocks = min(plan.blocks, -(-self._concurrency // plan.per_block))
        requests = self._job.requests(Unit("train", 0, blocks))[0][: self._concurrency]
        short = [Request(r.prompt, min(r.limit, _TRIAL_TOKENS), r.key) for r in requests]
        started = time.perf_counter()
        written = self._generator.generate(short, self._job.sampling)
        return sum(map(len, written)) / (time.perf_counter() - started)

    def sample_units(self, units: list[Unit], assembly: Assembly, progress: Progress) -> int:
        """Sample what these units still lack. Returns how many tokens the servers wrote."""
        work, total = assembly.work, sum(self._job.samples.values())
        self._generator.bos = work.record.run.bos_id
        done, tokens = total - sum(map(work.samples, units)), 0
        assembly.fold()
        for unit in units:
            requests, join = self._job.requests(unit)
            written = {i: np.array(new, np.int64) for i, new in work.replies(unit).items()}
            left = [i for i in range(len(requests)) if i not in written]
            progress("Sampling", done + len(written), total, "samples")
            for i, new in self._generator.as_finished(
                [requests[i] for i in left], self._job.sampling
            ):
                work.save_reply(unit, left[i], new)
                written[left[i]], tokens = new, tokens + len(new)
                progress("Sampling", done + len(written), total, "samples")
            work.save(unit, join([written[i] for i in range(len(requests))]))
            assembly.fold()
            done += len(requests)
        return tokens
