"""A result that is one file, with the guarantees that a folder has.

    with output_file(path, reads=[model, corpus], overwrite=overwrite) as output:
        ...  # the work
        publish_file(output.draft, data)

Every refusal comes on entry. The file appears whole when the block ends without an error.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO, BinaryIO

from rewardcli.errors import OutputError
from rewardcli.files import (
    StrPath,
    check_folder,
    close_durably,
    copy_access,
    kind_of,
    locked,
    naming,
    partial_file,
    stamp,
    sync_folder,
    write_errors,
)

Read = StrPath | IO[bytes] | None
"""A file, folder or stream that a run reads. None and hub names are ignored."""

# A model's tokenizer is looked for under these names, also in folders that no flag names.
_TOKENIZER_FILE = re.compile(r"meta\.(pkl|json)|(tokenizer|vocab)\.json|merges\.txt")
# These belong to the model, dataset or reward in their folder, although a result may be JSON too.
_PART = re.compile(
    r"(\w*(config|tokenizer)|.*index|meta|vocab|added_tokens|special_tokens_map|chat_template"
    r"|manifest|reward|tune)\.json|metrics\.jsonl"
)
_ALSO_READ: ContextVar[tuple[Read, ...]] = ContextVar("also_read", default=())


@contextmanager
def also_reading(path: Path | None) -> Iterator[None]:
    """Protect a file that no service knows of, such as the one that the flags came from."""
    token = _ALSO_READ.set((*_ALSO_READ.get(), path))
    try:
        yield
    finally:
        _ALSO_READ.reset(token)


@dataclass(frozen=True)
class OutputFile:
    path: Path
    draft: Path
    """The hidden file that becomes `path`."""
    file: BinaryIO
    """The draft, open."""

    def writing(self) -> AbstractContextManager[None]:
        """Reports an `OSError` as a failed write of this file. Wrap only the writes in it."""
        return _writing(self.path)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    with write_errors(path.parent), naming(path):
        yield


@contextmanager
def output_file(
    path: Path,
    *,
    reads: Iterable[Read],
    suffixes: Collection[str] = (),
    overwrite: bool = False,
    opening: bytes | None = None,
    kind: str = "",
) -> Iterator[OutputFile]:
    """Claim `path`, which must be no part of anything in `reads`.

    In a folder that is read, a file with one of `suffixes` counts as a result and not as a part.
    Without `overwrite`, only a result of this `kind`, known by its `opening`, is replaced.
    """
    check_file(path)
    found = _state(path)
    is_earlier = bool(found and opening and _head(path, len(opening)) == opening)
    _refuse_input(path, [*reads, *_ALSO_READ.get()], suffixes, is_earlier)
    if found and not (overwrite or is_earlier):
        what = f"exists, and is not {kind}" if opening else "already exists"
        raise OutputError(f"{path} {what}.", "Add --overwrite, or choose another name.")
    with ExitStack() as stack:
        with _writing(path):
            stack.enter_context(locked(path.parent, name=path.name))
            partial, file = stack.enter_context(partial_file(path))
        yield OutputFile(path, partial, file)
        with _writing(path):
            close_durably(file)
            copy_access(path, partial)  # it may have been made private meanwhile
            target = path if _state(path) in (found, None) else _free_name(path)
            partial.replace(target)
        with suppress(OSError):  # too late to go back, and a power cut leaves either file whole
            sync_folder(path.parent)
    if target != path:
        raise OutputError(
            f"{path} {'changed' if found else 'appeared'} during the run, so it is kept. The "
            f"result is in {target}."
        )


def check_file(path: Path) -> None:
    """Refuse an output file that is a folder, a link, a pipe or a device."""
    check_folder(path.parent)
    if (kind := kind_of(path)) not in (None, "file"):
        raise OutputError(f"{path} is a {kind}.", "Give the name of a regular file, new or old.")


def publish_file(draft: Path, data: bytes) -> None:
    """Fill the draft of an `output_file` in one go."""
    with write_errors(draft.parent), naming(draft):
        draft.write_bytes(data)


def _head(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _state(path: Path) -> object:
    """A value that differs once something else is at `path`, or the file has been written to."""
    kind = kind_of(path)
    return (path.stat().st_ino, stamp(path)) if kind == "file" else kind


def _free_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(name for name in names if not kind_of(name))


def _refuse_input(
    path: Path, reads: list[Read], suffixes: Collection[str], is_earlier: bool
) -> None:
    hint = "Choose another name for the result. --overwrite does not replace what a run reads."
    for read in filter(None, reads):
        if _is_same(path, read):
            name = read if isinstance(read, str | os.PathLike) else "standard input"
            other = "" if str(name) == str(path) else f" as {name}"
            raise OutputError(f"{path} is read by this run{other}.", hint)
        if isinstance(read, str | os.PathLike) and not is_earlier:
            parts = _parts(Path(read), suffixes) if path.exists() else ()
            # A new file under such a name would become a part.
            is_new_part = _PART.fullmatch(path.name) and _is_same(path.parent, read)
            if is_new_part or any(_is_same(path, part) for part in parts):
                raise OutputError(f"{path} is part of {read}, which this run reads.", hint)
    if path.exists() and _TOKENIZER_FILE.fullmatch(path.name):
        raise OutputError(f"{path} is a tokenizer's file, which this run may read.", hint)


def _parts(source: Path, suffixes: Collection[str]) -> Iterator[Path]:
    """The other files that are read when `source` is named."""
    if source.suffix == ".safetensors" or source.name == "reward.json":
        source = source.parent
    if source.is_file():
        yield source.with_suffix(".idx")
        yield from (source.with_name(source.name + end) for end in (".index", ".metadata"))
    elif source.is_dir():
        for file in (*source.glob("*"), *source.glob("*/*")):
            if _PART.fullmatch(file.name) or file.suffix.lower() not in suffixes:
                yield file


def _is_same(path: Path, other: StrPath | IO[bytes]) -> bool:
    """Whether the two are one file, through any symbolic or hard links."""
    try:
        if isinstance(other, str | os.PathLike):
            return path.samefile(other)
        return os.path.samestat(path.stat(), os.fstat(other.fileno()))
    except (OSError, ValueError):  # it is not there, or is a stream in memory
        return False
