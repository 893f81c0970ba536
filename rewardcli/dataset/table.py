"""One data file of a dataset. Every read confirms that it is still the file that was opened."""

import hashlib
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rewardcli.errors import DatasetError

_WINDOW_BYTES = 1 << 22
_GAP_BYTES = 1 << 16  # reading through a gap this long costs less than a second read


class FileState(NamedTuple):
    """What changes when a file is written to, or another is moved into its place."""

    size: int
    modified: int
    inode: int


def file_state(file: Path | int) -> FileState | None:
    """The state of a path or an open descriptor. None if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116 - it may be a descriptor
    except (FileNotFoundError, NotADirectoryError):
        return None
    is_file = S_ISREG(status.st_mode)
    return FileState(status.st_size, status.st_mtime_ns, status.st_ino) if is_file else None


def changed_while_read(path: Path) -> DatasetError:
    return DatasetError(
        f"{path} was changed or replaced while the dataset was being read.",
        "Wait until the program that writes the dataset has finished, then start again.",
    )


@dataclass
class Table:
    """A file of rows that all have the same width."""

    path: Path
    dtype: np.dtype[Any]
    rows: int
    columns: int
    recorded_sha256: str | None = None
    state: FileState | None = field(init=False, compare=False)
    """As the file was when the dataset was opened."""

    def __post_init__(self) -> None:
        self.state = file_state(self.path)

    @property
    def size(self) -> int:
        """The file's size in bytes, or 0 if it is missing."""
        return self.state.size if self.state else 0

    @property
    def _row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    def size_fault(self) -> str | None:
        if self.state is None:
            return f"{self.path} is missing"
        if self.size != (expected := self.rows * self._row_bytes):
            return (
                f"{self.path} has {self.size:,} bytes, but {self.rows:,} rows of {self.columns:,} "
                f"{self.dtype.name} need {expected:,}"
            )
        return None

    def windows(self) -> Iterator[tuple[int, int]]:
        """The (start, stop) of each few megabytes of rows, for a pass in flat memory."""
        step = self._window_rows
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    @property
    def _window_rows(self) -> int:
        return max(1, _WINDOW_BYTES // max(1, self._row_bytes))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """A copy of the rows from `start` to `stop`, or to the end if that comes first."""
        with self._reading() as file:
            return self._read(file, start, min(stop, self.rows))

    def take(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        """A copy of the ascending `rows`, read at most a window at a time."""
        is_far = np.diff(rows) * self._row_bytes > _GAP_BYTES
        cuts = np.flatnonzero(is_far | (np.diff(rows // self._window_rows) > 0)) + 1
        with self._reading() as file:
            parts = [
                self._read(file, int(group[0]), int(group[-1]) + 1)[group - group[0]]
                for group in np.split(rows, cuts)
                if len(group)
            ]
        return np.concatenate(parts) if parts else np.empty((0, self.columns), self.dtype)

    def chunks(self) -> Iterator[memoryview]:
        """All of the file's bytes, a window at a time."""
        self._require_size()
        for window in self.windows():
            yield self.read(*window).view(np.uint8).ravel().data

    def map(self) -> NDArray[Any]:
        """The whole file, read-only and memory-mapped. It is confirmed now, and not afterwards."""
        with self._reading() as file:
            return self.map_file(file)

    def map_file(self, file: FileIO) -> NDArray[Any]:
        """Maps a `file` from `open`, for a caller that keeps it to call `confirm` on."""
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""
        return np.frombuffer(data, self.dtype).reshape(self.rows, self.columns)

    def open(self) -> FileIO:
        self._require_size()
        try:
            file = FileIO(self.path)
        except FileNotFoundError:
            raise changed_while_read(self.path) from None
        try:
            self.confirm(file)
        except BaseException:
            file.close()
            raise
        return file

    def confirm(self, file: FileIO) -> None:
        """Raises unless `file` holds what this path held when the dataset was opened."""
        state = file_state(file.fileno())
        if state == self.state:
            return
        # A file that was only touched, or copied again, still matches the manifest.
        if not (state and state.size == self.size and self._matches_manifest(state)):
            raise changed_while_read(self.path)
        self.state = state

    def _matches_manifest(self, state: FileState) -> bool:
        if self.recorded_sha256 is None or file_state(self.path) != state:
            return False
        with self.path.open("rb") as file:  # opened anew, since forked workers share an offset
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return digest == self.recorded_sha256 and file_state(file.fileno()) == state

    def _require_size(self) -> None:
        if fault := self.size_fault():
            raise DatasetError(f"{fault}.", "Copy or make the dataset again.")

    @contextmanager
    def _reading(self) -> Iterator[FileIO]:
        with self.open() as file:
            before = file_state(file.fileno())
            yield file
            if file_state(file.fileno()) != before:
                raise changed_while_read(self.path)

    def _read(self, file: FileIO, start: int, stop: int) -> NDArray[Any]:
        rows = np.empty((max(0, stop - start), self.columns), self.dtype)
        unread = rows.view(np.uint8).ravel().data
        file.seek(start * self._row_bytes)
        while len(unread):
            if not (count := file.readinto(unread)):
                raise changed_while_read(self.path)
            unread = unread[count:]
        return rows
