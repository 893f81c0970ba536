"""How a model is run: on which device, in which precision, and with which kernels."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from rewardcli.errors import ConfigurationError, ModelError

T = TypeVar("T")

_WORTH_COMPILING = 2e11  # FLOPs: plain torch takes a few seconds for these, and compiling takes ten


@dataclass(frozen=True, kw_only=True)
class Runtime:
    device: torch.device
    precision: str = "float32"
    kernel: str = "torch"
    """Either "torch" or, for the CPU kernels, "compiled"."""
    products: str | None = None
    kv_cache: str | None = None
    """The compiled kernels use "int16" products and a "float16" cache where they can."""
    may_round: bool = False
    """Whether a trial may choose those two."""

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.precision)
        return dtype

    @property
    def can_compile(self) -> bool:
        return self.device.type == "cpu" and self.precision == "float32"


def pick_runtime(
    flops: float,
    device: str = "auto",
    precision: str = "auto",
    kernel: str = "auto",
    local_rank: int | None = None,
) -> Runtime:
    """Resolve each "auto" for a job of about `flops` operations."""
    where = pick_device(device, local_rank)
    plain = Runtime(device=where, precision=pick_precision(precision, where))
    if kernel == "compiled" and not plain.can_compile:
        raise ConfigurationError(
            f"--kernel compiled runs float32 on the CPU, not {plain.precision} on {where.type}.",
            "Drop --kernel, or add --device cpu --precision float32.",
        )
    if kernel == "auto":
        kernel = "compiled" if plain.can_compile and flops >= _WORTH_COMPILING else "torch"
    return replace(plain, kernel=kernel, may_round=precision == "auto" and kernel == "compiled")


def pick_device(name: str, local_rank: int | None = None) -> torch.device:
    """Without an index, CUDA means this rank's device if a rank is given, or else the current one.

    "auto" never means MPS, where each new attention shape can compile a graph that is never freed.
    """
    name = name.lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise ConfigurationError(f"--device {name} is not auto, cpu, cuda, cuda:N or mps.")
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if kind == "cuda" else int(torch.backends.mps.is_available())
    if int(index or 0) >= count:
        raise ModelError(
            f"--device {name} is not available: torch sees {count} {kind} devices here.",
            "Use --device cpu, or leave it to --device auto.",
        )
    if index or kind == "mps":
        return torch.device(kind, int(index or 0))
    if local_rank is None:
        return torch.device(kind, torch.cuda.current_device())
    return torch.device(kind, local_rank % count)


def pick_precision(name: str, device: torch.device) -> str:
    if name == "auto":
        # Asked of this device, since `is_bf16_supported` knows only the current one.
        has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return "bfloat16" if has_bfloat16 else "float32"
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if device.type == "mps" and name != "float32" and version < (2, 13):
        raise ConfigurationError(
            f"On MPS, {name} gives wrong results before torch 2.13, and this is "
            f"{torch.__version__}.",
            "Use --precision float32, or upgrade torch.",
        )
    return name


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Give torch that many CPU threads for a while. None leaves its setting as it is."""
    before = torch.get_num_threads()
    if count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count:
            torch.set_num_threads(before)


def free_memory(device: torch.device) -> int:
    """On a CUDA device: what is free, and what torch has reserved but is not using."""
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + spare)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = ("out of memory", "can't allocate", "cannot allocate memory", "not enough memory")
    return isinstance(error, RuntimeError | OSError) and any(s in str(error).lower() for s in signs)


@contextmanager
def loading(name: object) -> Iterator[None]:
    """Turn running out of memory into a plain error about that model."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        raise ModelError(
            f"There is not enough memory to load {name}.",
            "Free some memory, or use a smaller model or another --device. Where the command has "
            "--precision, bfloat16 halves what a model needs on a GPU.",
        ) from error


class BatchSize:
    """The most rows to run at once. It is halved whenever the device runs out of memory."""

    def __init__(self, most: int, device: torch.device) -> None:
        self.most, self._device = most, device

    def run(self, work: Callable[[int], T], rows: int) -> tuple[T, int]:
        """Call `work(count)` with as many of `rows` as fit. Returns its result and that count."""
        while True:
            count = min(rows, self.most)
            try:
                return work(count), count
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if count == 1:
                    raise ModelError(
                        f"The {self._device.type} device ran out of memory, even with one "
                        "sequence at a time.",
                        "Use shorter sequences, a smaller model, or a device with more memory.",
                    ) from error
            self.most = count // 2
            # Only out here is the traceback gone, and with it the tensors of the failed attempt.
            if self._device.type == "cuda":
                torch.cuda.empty_cache()
