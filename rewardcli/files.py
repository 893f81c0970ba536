"""File operations that survive a kill, and the limit on files that are read whole."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rewardcli.errors import InputError, OutputError, RewardDataPrepError, first_line

StrPath = str | os.PathLike[str]

LOCK = ".rewardcli-lock"
WORK = ".rewardcli-work"  # in a dataset's folder, while it is being written
WHOLE_FILE_LIMIT = 256 * 10**6


def read_small(path: Path) -> bytes:
    """The bytes of a metadata file, which no real one has many of."""
    size = path.stat().st_size
    if size > WHOLE_FILE_LIMIT:
        raise InputError(
            f"{path} is {size:,} bytes; the limit for this kind of file is 256 MB.",
            "Check that this is the file you meant.",
        )
    return path.read_bytes()


def refuse_lfs_pointer(
    path: Path, head: bytes, what: str, fault: type[RewardDataPrepError]
) -> None:
    """A file begins like this when its content was never fetched."""
    if head.startswith(b"version https://git-lfs"):
        raise fault(f"{path} is a Git LFS pointer, not the {what}.", "Run: git lfs pull")


def read_json_object(path: Path, fault: type[RewardDataPrepError]) -> dict[str, Any]:
    data = read_small(path)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise fault(f"{path} is not JSON: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise fault(f"{path} is not a JSON object.")
    return content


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
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot
                raise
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


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One writer at a time. The operating system drops the lock when its owner dies.

    The folder is made if need be, and goes again if the writer leaves nothing in it.
    """
    from filelock import FileLock, Timeout

    created = [path for path in (folder, *folder.parents) if not path.exists()]
    if not (existing := created[-1].parent if created else folder).is_dir():
        raise OutputError(f"{existing} is a file.", "Give a folder, new or existing, to write to.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise OutputError(
            f"Another rewardcli run is writing to {folder}.",
            "Wait for it, stop it, or choose another --output-dir.",
        ) from error
    try:
        yield
    finally:
        # While it is held: filelock turns down a lock on a file that has been unlinked.
        with suppress(OSError):
            (folder / LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for path in created:
                path.rmdir()


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """An empty folder to build in, whatever a killed run left there. A failure removes it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder)
        raise
