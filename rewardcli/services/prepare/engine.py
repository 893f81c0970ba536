"""Chooses how a job runs (device, precision, kernel, unit size), and runs its units."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from rewardcli.dataset.manifest import RunRecord
from rewardcli.dataset.work import Unit, Work
from rewardcli.generation.generator import Generator
from rewardcli.generation.plan import RowPlan, requests_for
from rewardcli.generation.request import Integers, Request
from rewardcli.generation.server.model import ServedModel
from rewardcli.models import runtime as runtimes
from rewardcli.models.runtime import Runtime
from rewardcli.models.trial import LONGEST_TRIAL_ROW, TRIAL_TOKENS, fastest_decoder
from rewardcli.progress import Progress
from rewardcli.services.prepare.job import Job
from rewardcli.services.prepare.server_engine import ServerEngine
from rewardcli.tokenization.base import Ids
from rewardcli.torchrun import is_one_of_several
from rewardcli.units import parse_size

# A unit is the blocks that are sampled and saved together. It aims at `usual` FLOPs (a few seconds)
# and never passes `most`. With under `fewest` rows, fetching the weights takes longer than using
# them. With over `plenty`, it is no faster.
_CPU = {"usual": 5e11, "most": 1.5e13, "fewest": 160, "plenty": 640}
_GPU = {"usual": 1e14, "most": 2e15, "fewest": 1024, "plenty": 32768}

# A kill costs the batch in flight, so on the CPU a batch is also held to this many seconds. It is
# never cut so far that an average step has under `_BUSY_ROWS`, which would leave the cores idle.
_BATCH_SECONDS, _BUSY_ROWS = 45, 32
_THREAD_FLOPS = {"compiled": 8e10, "torch": 4e10}  # a second
_GPU_FLOPS = 3e13
_OVERHEAD_FLOPS = 3e6  # for each token, whatever the size of the model
_KV_BYTE_FLOPS = 5  # attending to a byte of the KV cache takes about as long as this many FLOPs
_SAVE_SECONDS = 5.0  # between saves of the finished samples of a unit
_NO_16_BITS = (
    "This machine lacks the 16-bit arithmetic of the earlier run, so float32 is used. The samples "
    "follow the same distribution, but their bytes may differ."
)


def pick_runtime(job: Job, local_rank: int, recorded: RunRecord | None = None) -> Runtime:
    """A resumed or repeated run keeps its arithmetic, so that it writes the same bytes."""
    if job.server:  # this process then runs no model
        return Runtime(device=torch.device("cpu"))
    config = job.config
    flops = 2 * job.model.parameters() * job.expected_tokens
    precision = recorded.precision if recorded else config.precision
    rank = local_rank if is_one_of_several() else None
    runtime = runtimes.pick_runtime(flops, config.device, precision, config.kernel, rank)
    if recorded and runtime.can_compile:
        products = "int16" if recorded.products == "int16" else None
        return replace(
            runtime, kernel=recorded.kernel, products=products, kv_cache=recorded.kv_cache
        )
    return runtime


def likely_rate(job: Job, runtime: Runtime) -> float:
    """Roughly how many tokens a second one rank will write, before anything has been timed."""
    plan, threads = job.plans["train"], torch.get_num_threads()
    flops = 2 * job.model.parameters() * (1 + plan.prefill_tokens / max(1, plan.expected_tokens(1)))
    if runtime.device.type != "cpu":
        return _GPU_FLOPS / (flops + _OVERHEAD_FLOPS)
    return _THREAD_FLOPS[runtime.kernel] * threads / (flops + _OVERHEAD_FLOPS)


def _trial_texts(job: Job) -> list[Ids]:
    """The start of the corpus, cut into rows. No flag that shapes the batches can change it."""
    size = min(job.block_size, LONGEST_TRIAL_ROW)
    ids = job.tokens["train"].read(0, max(size, TRIAL_TOKENS))
    return np.split(ids, range(size, len(ids), size))


class _Keeper:
    """Saves finished samples by the clock, so a unit that takes a moment is written only once."""

    def __init__(
        self,
        work: Work,
        units: Sequence[Unit],
        requests: Sequence[Request],
        on_tokens: Callable[[int], None],
    ) -> None:
        self._work, self._requests, self._count = work, requests, on_tokens
        self._places: list[tuple[Unit, int]] = []
        self.done: dict[int, Integers] = {}
        """What an earlier run kept, by the request's number."""
        for unit in units:
            first = len(self._places)
            self.done |= {first + i: np.array(n, np.int64) for i, n in work.replies(unit).items()}
            self._places += [(unit, i) for i in range(work.samples(unit))]
        self._known = set(self.done)
        self._unsaved: list[tuple[int, Integers]] = []
        self._saved_at = time.monotonic()

    def on_done(self, number: int, new: Integers) -> None:
        if number not in self._known:
            self._known.add(number)
            self._unsaved.append((number, new))
            if unneeded := self._requests[number].limit - len(new):
                self._count(unneeded)

    def on_tokens(self, count: int) -> None:
        if self._unsaved and time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.save()
        self._count(count)

    def save(self) -> None:
        while self._unsaved:
            number, new = self._unsaved.pop()
            self._work.save_reply(*self._places[number], new)
        self._saved_at = time.monotonic()


class Engine:
    def __init__(self, job: Job, runtime: Runtime) -> None:
        self._runtime, self.likely_rate = runtime, likely_rate(job, runtime)
        if runtime.device.type == "cuda":  # or else every rank would also open a context on GPU 0
            torch.cuda.set_device(runtime.device)
        memory = parse_size(job.config.memory) if job.config.memory else None
        texts, temperature = _trial_texts(job), job.config.effective_temperature
        decoder = fastest_decoder(job.model, runtime, texts, job.expected_tokens, temperature)
        self.products, self.kv_cache = decoder.products or runtime.precision, decoder.kv_cache
        self._generator = Generator(decoder, memory=memory)
        self._can_join, self._cache_bytes = decoder.is_batch_invariant, decoder.cache_bytes
        self.kernel, self.notes = self._generator.kernel, self._generator.notes
        if {runtime.products, runtime.kv_cache} - {None, self.products, self.kv_cache}:
            self.notes = (*self.notes, _NO_16_BITS)
        self.resize(job)
        # Compiles the kernels or wakes the GPU now, so that it is not counted as sampling.
        self._trial(1, min(4, job.block_size), rows_per_batch=1, per_block=1)

    def resize(self, job: Job) -> None:
        """Take the job, which may have other numbers of blocks and samples than before."""
        self._job, plan = job, job.plans["train"]
        self._row_flops = job.model.parameters() * plan.expected_tokens(2)
        # This sizes the units, which the torch kernel's bytes depend on, so no clock decides it.
        flops = self._row_flops + 2 * job.model.parameters() * plan.prefill_tokens
        speed = _THREAD_FLOPS[self.kernel] * torch.get_num_threads()
        steps = max(1, plan.expected_tokens(1))  # of the N that a batch takes
        self._fewest_rows = _BUSY_ROWS * job.block_size // steps
        self._timely_rows = self._rows_in_time(flops / speed)

    def _rows_in_time(self, row_seconds: float) -> int:
        return max(self._fewest_rows, int(_BATCH_SECONDS / max(row_seconds, 1e-9)))

    def plan_units(self) -> RunRecord:
        runtime, per_block = self._runtime, self._job.config.samples_per_chunk
        limits = _CPU if runtime.device.type == "cpu" else _GPU
        rows = min(max(limits["usual"] / self._row_flops, limits["fewest"]), limits["plenty"])
        plan = self._job.plans["train"]
        in_memory = self._generator.rows_in_memory(
            plan.block_size, plan.distinct_tokens, self._job.sampling
        )
        rows = max(1, int(min(rows, limits["most"] / self._row_flops, in_memory)))
        if runtime.device.type == "cpu":
            rows = min(rows, self._timely_rows)
        blocks = plan.blocks
        units = -(-blocks // max(1, rows // per_block))
        return RunRecord(
            device=runtime.device.type,
            precision=runtime.precision,
            kernel=self.kernel,
            products=self.products,
            kv_cache=self.kv_cache,
            blocks_per_unit=-(-blocks // units),  # even sizes: a small last unit would be slow
            rows_per_batch=rows,
            bos_id=self._job.model.bos,
        )

    def groups(self, units: Sequence[Unit], run: RunRecord) -> list[list[Unit]]:
        """The units to sample together. A small one joins the one before, if that changes no id.

        Each step of a batch reads all the weights, so a few rows cost nearly as much as dozens.
        """
        per_block = self._job.config.samples_per_chunk
        groups: list[list[Unit]] = []
        room = 0
        for unit in units:
            rows = (unit.stop - unit.start) * per_block
            if self._can_join and rows <= min(room, run.rows_per_batch // 2):
                groups[-1].append(unit)
                room -= rows
            else:
                groups.append([unit])
                room = run.rows_per_batch * 3 // 2 - rows
        return groups

    def sample(
        self,
        units: Sequence[Unit],
        work: Work,
        on_tokens: Callable[[int], None],
        on_read: Callable[[int], None],
    ) -> list[Integers]:
        """Each unit's samples. The units are one of `groups`.

        Finished samples are kept in `work` every few seconds, and those found there are used.
        `on_tokens` also counts the tokens that a sample did not need because it ended early.
        """
        job, run = self._job, work.record.run
        self._generator.bos = run.bos_id  # a run that began without BOS must end without it
        asked = [job.requests(unit) for unit in units]
        everything = [request for requests, _ in asked for request in requests]
        most_rows = run.rows_per_batch if len(units) == 1 else len(everything)
        if self._can_join:  # the units may have been sized elsewhere, and batches change no id
            most_rows = min(most_rows, self._timely_rows * 3 // 2)
        keeper, started = _Keeper(work, units, everything, on_tokens), time.monotonic()
        try:
            results = self._generator.generate(
                everything,
                job.sampling,
                keeper.on_tokens,
                most_rows=most_rows,
                done=keeper.done,
                on_done=keeper.on_done,
                on_read=on_read,
            )
        except KeyboardInterrupt:
            keeper.save()
            raise
        if (rows := len(everything) - len(keeper.done)) >= self._fewest_rows:
            self._timely_rows = self._rows_in_time((time.monotonic() - started) / rows)
        written = iter(results)
        return [join(list(islice(written, len(requests)))) for requests, join in asked]

    def measure(self, run: RunRecord) -> float:
        """Time one batch, with shorter rows if it would take long. Returns full rows' tokens/s."""
        job = self._job
        per_block = min(job.config.samples_per_chunk, run.rows_per_batch)
        limits = _CPU if self._runtime.device.type == "cpu" else _GPU
        share = limits["usual"] / (run.blocks_per_unit * per_block * self._row_flops)
        length = min(job.block_size, max(8, int(job.block_size * share)))
        started = time.perf_counter()
        tokens = self._trial(run.blocks_per_unit, length, run.rows_per_batch, per_block)
        rate = tokens / (time.perf_counter() - started)
        return rate * self._token_flops(length) / self._token_flops(job.block_size)

    def _token_flops(self, length: int) -> float:
        """The mean cost of a token in rows of that length, since attention grows with it."""
        context = length * 2 // 3  # where the mean sampled token stands
        cached = self._cache_bytes(context, context)
        return 2 * self._job.model.parameters() + _KV_BYTE_FLOPS * cached

    def _trial(self, count: int, length: int, rows_per_batch: int, per_block: int) -> int:
        job, plan = self._job, self._job.plans["train"]
        if isinstance(plan, RowPlan):
            requests = plan.trial_requests(count, per_block, length / job.block_size)
        else:
            keys = plan.keys(0, count).reshape(count, -1)[:, :per_block].ravel()
            requests = requests_for(job.blocks("train", 0, count)[:, :length], keys)
        written = self._generator.generate(requests, job.sampling, most_rows=rows_per_batch)
        return sum(map(len, written))


AnyEngine = Engine | ServerEngine


def open_engine(job: Job, runtime: Runtime, progress: Progress) -> AnyEngine:
    if isinstance(job.model, ServedModel):
        return ServerEngine(job, job.model)
    compiling = ", and compiling if this is the first time" * (runtime.kernel == "compiled")
    progress(f"Loading the model{compiling}", 0, 0)
    return Engine(job, runtime)
