"""Runs of ids in files, read in pieces so that memory stays flat at any size."""

import os
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from rewardcli.errors import BinaryFileError
from rewardcli.files import stamp
from rewardcli.tokenization.base import Ids
from rewardcli.tokenization.meta import Claim

CHUNK_BYTES = 1 << 20  # stays in the processor's cache between the read and the scan
_TAIL_STEP = 1 << 18
REMAKE = "Copy or make the file again."

Offsets = NDArray[np.int64]
# Gives, in rising batches, the byte of a token file at which each of its documents ends.
DocumentIndex = Callable[[], Iterator[Offsets]]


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
    """A temporary file that holds the ids in place of `path`, and vanishes with the process."""
    opened_as: tuple[int, int] | None = None
    """The file's stamp when its header was read."""
    document_index: DocumentIndex | None = field(default=None, compare=False)

    def read(self, start: int, stop: int) -> Ids:
        ids = np.empty(stop - start, self.dtype)
        self._fill(ids, start)
        return ids

    def chunks(self) -> Iterator[Ids]:
        """Yields every id. The chunks share a buffer, so each is valid only until the next."""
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

    def document_ends(self, end_of_text: int | None) -> Iterator[Offsets]:
        """Token offsets from the index, or where there is none, just past each `end_of_text`."""
        if self.document_index:
            for places in self.document_index():
                ends = (places - self.offset) // self.dtype.itemsize
                yield ends[(ends > 0) & (ends <= self.count)]
            return
        position = 0
        for chunk in self.chunks():
            yield np.flatnonzero(chunk == end_of_text) + position + 1
            position += len(chunk)

    def end_before_run(self, value: int) -> int:
        """The count of ids without the run of `value` that they end in."""
        for end in range(self.count, 0, -_TAIL_STEP):
            start = max(0, end - _TAIL_STEP)
            if len(others := np.flatnonzero(self.read(start, end) != value)):
                return start + int(others[-1]) + 1
        return 0

    def part(self, start: int, stop: int) -> "Shard":
        return replace(self, offset=self.offset + start * self.dtype.itemsize, count=stop - start)


def counted_shard(
    path: Path, name: str, dtype: Any, offset: int, count: int, by: str, claim: Claim | None = None
) -> Shard:
    """A shard whose token count is recorded in `by`. The file's size must agree with it."""
    dtype = np.dtype(dtype)
    size, expected = path.stat().st_size, offset + count * dtype.itemsize
    if size != expected:
        raise BinaryFileError(
            f"{path}: {by} counts {count:,} tokens of {dtype.name} ({expected:,} bytes), but the "
            f"file has {size:,} bytes.",
            REMAKE,
        )
    if count <= 0:
        raise BinaryFileError(f"{path} is empty: {by} counts no tokens.", REMAKE)
    return Shard(path, name, dtype, offset, count, claim)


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

    def joined(self, rest: "TokenSequence") -> "TokenSequence":
        """This sequence and then `rest`. A file that was cut between the two is whole again."""
        first, second = list(self.shards), list(rest.shards)
        if first and second and first[-1].path == second[0].path:
            last = first.pop()
            second[0] = replace(last, count=last.count + second[0].count)
        return TokenSequence(first + second)

    def read(self, start: int, stop: int) -> Ids:
        parts = [shard.read(0, shard.count) for shard in self.part(start, stop).shards]
        return np.concatenate(parts) if parts else np.empty(0, np.uint16)

    def chunks(self) -> Iterator[Ids]:
        for shard in self.shards:
            yield from shard.chunks()

    def document_ends(self, end_of_text: int | None) -> Iterator[Offsets]:
        """Strictly rising offsets, in batches. The last is the length of the sequence."""
        last = 0
        for start, shard in zip(self._starts, self.shards, strict=False):
            for ends in shard.document_ends(end_of_text):
                ends = np.unique(ends + start)  # an index may list empty documents
                if len(ends := ends[ends > last]):
                    last = int(ends[-1])
                    yield ends
        if last < len(self):
            yield np.array([len(self)], np.int64)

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
