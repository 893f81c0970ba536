"""Chooses how a job runs (device, precision, kernel, unit size), and runs its units."""

import time
from collections.abc import Callable

import numpy as np
import torch

from rewardcli.dataset.manifest import RunRecord
from rewardcli.dataset.work import Unit
from rewardcli.errors import ConfigurationError
from rewardcli.generation.generator import sample_blocks
from rewardcli.generation.plan import Integers, crossovers
from rewardcli.models.decoders.base import Runtime, pick_device, pick_precision
from rewardcli.services.prepare.config import parse_size
from rewardcli.services.prepare.job import Job

_DEFAULT_MEMORY = 4 * 10**9
_WORTH_COMPILING = 2e11  # FLOPs: a few seconds in plain torch, against a compilation of ten

# A unit aims at `usual` FLOPs and never passes `most`: seconds, and a few minutes. Under
# `fewest` rows the weights cost more to fetch than to use; over `plenty`, nothing is gained.
_CPU = {"usual": 5e11, "most": 1.5e13, "fewest": 160, "plenty": 640}
_GPU = {"usual": 1e14, "most": 2e15, "fewest": 1024, "plenty": 32768}


def pick_runtime(job: Job, local_rank: int, recorded: RunRecord | None = None) -> Runtime:
    """A resumed run keeps its precision and kernel, and with them its bytes."""
    config = job.config
    device = pick_device(config.device, local_rank)
    precision = recorded.precision if recorded else pick_precision(config.precision, device)
    can_compile = device.type == "cpu" and precision == "float32"
    if config.kernel == "compiled" and not can_compile:
        raise ConfigurationError(
            f"--kernel compiled runs float32 on the CPU, not {precision} on {device.type}.",
            "Drop --kernel, or add --device cpu --precision float32.",
        )
    kernel = recorded.kernel if recorded else config.kernel
    if kernel == "auto":
        is_large = 2 * job.model.parameters() * job.expected_tokens >= _WORTH_COMPILING
        kernel = "compiled" if is_large else "torch"
    return Runtime(device=device, precision=precision, kernel=kernel if can_compile else "torch")


class Engine:
    def __init__(self, job: Job, runtime: Runtime) -> None:
        self._job, self._runtime = job, runtime
        self._decoder = job.model.decoder(runtime)
        self._row_flops = job.model.parameters() * job.block_size  # 2 a weight, N / 2 tokens
        # Compiles the kernels or wakes the GPU now, so that it is not counted as sampling.
        self._trial(1, min(4, job.block_size), rows_per_batch=1, per_block=1)

    @property
    def rows_in_memory(self) -> int:
        job, device = self._job, self._runtime.device
        memory = _DEFAULT_MEMORY
        if job.config.memory:
            memory = parse_size(job.config.memory) or 0
        elif device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory // 2
        return max(
            1, memory // self._decoder.row_bytes(job.block_size, job.config.samples_per_chunk)
        )

    def plan_units(self) -> RunRecord:
        runtime, per_block = self._runtime, self._job.config.samples_per_chunk
        limits = _CPU if runtime.device.type == "cpu" else _GPU
        rows = min(max(limits["usual"] / self._row_flops, limits["fewest"]), limits["plenty"])
        rows = max(1, int(min(rows, limits["most"] / self._row_flops, self.rows_in_memory)))
        blocks = self._job.plans["train"].blocks
        units = -(-blocks // max(1, rows // per_block))
        return RunRecord(
            device=runtime.device.type,
            precision=runtime.precision,
            kernel=runtime.kernel,
            blocks_per_unit=-(-blocks // units),  # even sizes: a small last unit would be slow
            rows_per_batch=rows,
        )

    def sample(self, unit: Unit, run: RunRecord, on_tokens: Callable[[int], None]) -> Integers:
        job = self._job
        blocks = job.blocks(unit.split, unit.start, unit.stop)
        keys = job.plans[unit.split].keys(unit.start, unit.stop)
        rows = min(run.rows_per_batch, self.rows_in_memory)  # --memory may have been lowered
        return sample_blocks(self._decoder, blocks, keys, job.sampling, rows, on_tokens)

    def measure(self, run: RunRecord) -> float:
        """Tokens a second on one batch, its blocks shortened if it would take long."""
        job = self._job
        per_block = min(job.config.samples_per_chunk, run.rows_per_batch)
        limits = _CPU if self._runtime.device.type == "cpu" else _GPU
        share = limits["usual"] / (run.blocks_per_unit * per_block * self._row_flops)
        length = min(job.block_size, max(8, int(job.block_size * share)))
        started = time.perf_counter()
        tokens = self._trial(run.blocks_per_unit, length, run.rows_per_batch, per_block)
        return tokens / (time.perf_counter() - started)

    def _trial(self, count: int, length: int, rows_per_batch: int, per_block: int) -> int:
        job = self._job
        keys = job.plans["train"].keys(0, count).reshape(count, -1)[:, :per_block].ravel()
        blocks = job.blocks("train", 0, count)[:, :length]
        sample_blocks(self._decoder, blocks, keys, job.sampling, rows_per_batch)
        return int(np.sum(length - crossovers(keys, length)))
