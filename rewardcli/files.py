"""File operations that survive a kill, and the limit on files that are read whole."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rewardcli.errors import InputError

StrPath = str | os.PathLike[str]

WHOLE_FILE_LIMIT = 256 * 10**6
LFS_POINTER = b"version https://git-lfs"  # how a file begins when its content was never fetched


def read_small(path: Path) -> bytes:
    """The bytes of a metadata file, which no real one has many of."""
    size = path.stat().st_size
    if size > WHOLE_FILE_LIMIT:
        raise InputError(
            f"{path} is {size:,} bytes; the limit for this kind of file is 256 MB.",
            "Check that this is the file you meant.",
        )
    return path.read_bytes()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: Path) -> tuple[int, int]:
    """Changes when the file is written to."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def sync_folder(folder: Path) -> None:
    """Make renames and removals in `folder` durable. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[BinaryIO]:
    """A file that appears at `path` whole and on disk, or not at all.

    Where two processes may write the same path, each names itself as `writer`.
    """
    partial = path.with_name(f".{path.name}{writer}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)
