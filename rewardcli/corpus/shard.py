"""Runs of ids in files, read in pieces so that memory stays flat at any size."""

import os
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np

from rewardcli.errors import BinaryFileError
from rewardcli.files import stamp
from rewardcli.tokenization.base import Ids
from rewardcli.tokenization.meta import Claim

CHUNK_BYTES = 1 << 20  # stays in the processor's cache between the read and the scan


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Shard:
    """`count` ids of `dtype`, from byte `offset` of a file."""

    path: Path
    format: str
    dtype: np.dtype[Any]
    offset: int
    count: int
    claim: Claim | None = None
    """What its header or side files say about the tokenizer."""
    width_is_recorded: bool = True
    unnamed: IO[bytes] | None = field(default=None, compare=False)
    """Holds the ids instead of `path`: a temporary file that vanishes with the process."""
    opened_as: tuple[int, int] | None = None
    """The file's stamp when its header was read."""

    def read(self, start: int, stop: int) -> Ids:
        ids = np.empty(stop - start, self.dtype)
        self._fill(ids, start)
        return ids

    def chunks(self) -> Iterator[Ids]:
        """Every id, through one buffer: a chunk is valid until the next is asked for."""
        step = CHUNK_BYTES // self.dtype.itemsize
        buffer = np.empty(min(step, self.count), self.dtype)
        for start in range(0, self.count, step):
            chunk = buffer[: self.count - start]
            self._fill(chunk, start)
            yield chunk

    def _fill(self, ids: Ids, start: int) -> None:
        source = self.unnamed.fileno() if self.unnamed else self.path
        with open(source, "rb", buffering=0, closefd=self.unnamed is None) as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            view = ids.view(np.uint8).data
            while view:
                if not (count := file.readinto(view)):
                    raise BinaryFileError(f"{self.path} became shorter while it was being read.")
                view = view[count:]
        if self.opened_as and stamp(self.path) != self.opened_as:
            raise BinaryFileError(
                f"{self.path} was rewritten while it was being read.",
                "Run the command again once nothing writes to it.",
            )

    def part(self, start: int, stop: int) -> "Shard":
        return replace(self, offset=self.offset + start * self.dtype.itemsize, count=stop - start)


class TokenSequence:
    """Shards read as one sequence."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = tuple(shards)
        self._starts = [0, *accumulate(shard.count for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def part(self, start: int, stop: int) -> "TokenSequence":
        parts = []
        for i in range(bisect_right(self._starts, start) - 1, len(self.shards)):
            first, shard = self._starts[i], self.shards[i]
            if first >= stop:
                break
            parts.append(shard.part(max(start - first, 0), min(stop - first, shard.count)))
        return TokenSequence(parts)

    def read(self, start: int, stop: int) -> Ids:
        parts = [shard.read(0, shard.count) for shard in self.part(start, stop).shards]
        return np.concatenate(parts) if parts else np.empty(0, np.uint16)

    def chunks(self) -> Iterator[Ids]:
        for shard in self.shards:
            yield from shard.chunks()

    def array(self) -> Ids:
        """A read-only memory map. Several shards are first joined in a temporary file."""
        if not len(self):
            return np.empty(0, np.uint16)
        if len(self.shards) == 1:
            shard = self.shards[0]
            source: Any = shard.unnamed or shard.path
            return np.memmap(source, shard.dtype, "r", shard.offset, (shard.count,))
        dtype = np.result_type(*(shard.dtype for shard in self.shards))
        with tempfile.TemporaryFile() as joined:
            for chunk in self.chunks():
                joined.write(chunk.astype(dtype).data)
            joined.flush()
            return np.memmap(joined, dtype, "r")
