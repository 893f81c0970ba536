"""File operations that survive a kill, and the limit on files that are read whole."""

import errno
import hashlib
import json
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rewardcli.errors import InputError, OutputError, RewardDataPrepError, first_line

StrPath = str | os.PathLike[str]

LOCK = ".rewardcli-lock"
WORK = ".rewardcli-work"  # in a dataset's folder, while it is being written
WHOLE_FILE_LIMIT = 256 * 10**6
_ACL = "system.posix_acl_access"
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link", stat.S_IFIFO: "pipe"}


def read_small(path: Path) -> bytes:
    """Read a metadata file whole. One that is far larger than any real one is refused."""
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
    """Refuse a file that Git LFS left as a pointer, because its content was never fetched."""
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
    """The file's size and mtime, which change when it is written to."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def kind_of(path: Path) -> str | None:
    """What is at `path`, in a word, without following a link. None if nothing is."""
    try:
        mode = path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _KINDS.get(stat.S_IFMT(mode), "device")


def check_folder(folder: Path) -> None:
    """Refuse an output folder that is not a folder and cannot become one."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        kind = kind_of(nearest)
        what = "link that does not lead to a folder" if kind == "link" else kind
        raise OutputError(f"{nearest} is a {what}.", "Give a folder, new or existing, to write to.")


class _WriteError(OutputError, OSError):
    """Also an OSError, so that a caller may catch a full disk as either."""


@contextmanager
def write_errors(folder: Path, *hints: str) -> Iterator[None]:
    """Report the system's errors about `folder` as failed writes. Others pass through."""
    try:
        yield
    except OSError as error:
        path = Path(error.filename).absolute() if isinstance(error.filename, str | Path) else None
        is_elsewhere = path and not (
            path.is_relative_to(folder.absolute()) or path in folder.absolute().parents
        )
        if is_elsewhere or not error.errno or isinstance(error, OutputError | BrokenPipeError):
            raise
        failure = _WriteError(
            f"Could not write {error.filename if path else f'to {folder}'}: {error.strerror}.",
            *(hints or ["Any earlier result is unchanged. Fix the cause, then try again."]),
        )
        failure.errno = error.errno
        raise failure from error


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add `path` to errors that name no file, such as those of `write` and `fsync`."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def sync_file(path: Path) -> None:
    # Windows syncs only a file that is open for writing.
    with naming(path), path.open("rb" if os.name == "posix" else "rb+") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make renames and removals in `folder` durable. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with naming(folder):
                os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot
                raise
        finally:
            os.close(descriptor)


def copy_access(old: Path, new: Path, most: int = 0o777, least: int = 0) -> None:
    """Give `new` the owner, group, ACL and mode of `old`, as `mode & most | least`."""
    if os.name != "posix" or kind_of(old) != "file":
        return
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # only root may give a file away
            os.chown(new, owner, group)
    if new.stat().st_gid != status.st_gid:
        most &= ~stat.S_IRWXG
    if sys.platform == "linux":
        with suppress(OSError):  # drop any ACL that it inherited from the folder
            os.removexattr(new, _ACL)
        with suppress(OSError):
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    with suppress(OSError):  # FAT and some network mounts have no modes
        new.chmod(status.st_mode & most | least)


@contextmanager
def partial_file(path: Path, writer: str = "") -> Iterator[tuple[Path, BinaryIO]]:
    """A hidden file beside `path`, as private as `path` is. It is removed unless it is renamed."""
    partial = path.with_name(f".{path.name}{writer}.partial")
    partial.unlink(missing_ok=True)  # a killed run may have left one
    mode = 0o600 if kind_of(path) == "file" else 0o666
    file = open(partial, "x+b", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    try:
        copy_access(path, partial, least=0o600)
        yield partial, file
    finally:
        with suppress(OSError):  # closing tries a failed write again
            file.close()
        partial.unlink(missing_ok=True)


def close_durably(file: BinaryIO) -> None:
    with file:
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[BinaryIO]:
    """A file that appears at `path` whole and on disk, or not at all.

    Where two processes may write the same path, each names itself as `writer`.
    """
    with naming(path), partial_file(path, writer) as (partial, file):
        yield file
        close_durably(file)
        copy_access(path, partial)
        partial.replace(path)
    sync_folder(path.parent)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextmanager
def locked(folder: Path, patience: float = 0, name: str = "") -> Iterator[None]:
    """Let one writer at a time into `folder`, waiting up to `patience` seconds for another.

    The operating system drops the lock when its owner dies. The folder is made if it is missing,
    and removed again if the writer leaves nothing in it. With `name`, only that file is locked.
    """
    from filelock import FileLock, Timeout

    check_folder(folder)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock_file = folder / (f".{name}{LOCK}" if name else LOCK)
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=patience)
    except Timeout as error:
        raise OutputError(
            f"Another rewardcli run is writing to {folder / name}.",
            f"Wait for it, stop it, or choose another {'name' if name else '--output-dir'}.",
        ) from error
    try:
        yield
    finally:
        # Unlink before releasing: filelock turns down a lock on a file that has been unlinked.
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
        with suppress(OSError):
            for path in created:
                path.rmdir()
