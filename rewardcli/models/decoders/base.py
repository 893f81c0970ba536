"""The small interface between the sampling loop and any model, and the choice of how to run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rewardcli.errors import ConfigurationError, ModelError

Indices = NDArray[np.int64]

LOGIT_COPIES = 4  # the logits and the tensors of the same size that drawing a token makes


@dataclass(frozen=True, kw_only=True)
class Runtime:
    device: torch.device
    precision: str = "float32"
    kernel: str = "torch"
    """Either "torch" or, for the CPU kernels, "compiled"."""

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.precision)
        return dtype


@dataclass(frozen=True)
class Rows:
    """Rows in order of `start`, so that those live at any position are a leading slice."""

    block: Indices
    start: Indices
    """The position of each row's last natural token: the first one that it is stepped at."""

    def prefixes(self, most_tokens: int) -> Iterator[tuple[Indices, Indices]]:
        """(blocks, tokens needed of each), in groups of like length and of bounded size."""
        needed = np.zeros(self.block.max() + 1, np.int64)
        np.maximum.at(needed, self.block, self.start)
        waiting = np.argsort(-needed, kind="stable")[: np.count_nonzero(needed)]
        while len(waiting):
            count = max(1, most_tokens // int(needed[waiting[0]]))
            group, waiting = waiting[:count], waiting[count:]
            yield group, needed[group]


class Decoder(ABC):
    """Runs each natural block once for all its rows, then steps the rows together."""

    device: torch.device

    @abstractmethod
    def row_bytes(self, block_size: int, rows_per_block: int) -> int:
        """The memory that one row needs, on average."""

    @abstractmethod
    def prefill(self, blocks: Tensor, rows: Rows) -> None:
        """Begin a batch. `blocks` is [blocks, N]; each row inherits what precedes its start."""

    @abstractmethod
    def step(self, tokens: Tensor, position: int) -> Tensor:
        """The live rows' tokens at `position` -> float32 logits [live, rows] for the next."""


def pick_device(name: str, local_rank: int = 0) -> torch.device:
    name = name.lower()
    if name == "auto":
        is_mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if is_mps else "cpu"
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
    return torch.device(kind, int(index) if index else local_rank % count)


def pick_precision(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if has_bfloat16 else "float32"
