"""The one way that a result replaces an earlier one.

    with staged(folder) as stage:
        owned = ...  # the files that the old result's own record lists
        check_names(folder, ["weights.bin", "card.json"], owned)  # before the work
        ...  # write the new files into `stage`
        swap(stage, owned, last=["card.json"])

`swap` writes down the moves that it is about to make, sets the old files aside, and moves the new
ones in. After an error it undoes the moves. After a kill, the next writer or reader finishes them.
Names are relative to the folder, with forward slashes.

A result that is one file gets the same guarantees from `one_file.output_file`.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os.path import lexists
from pathlib import Path, PurePath

from rewardcli.errors import OutputError
from rewardcli.files import (
    copy_access,
    kind_of,
    locked,
    naming,
    read_json_object,
    sync_file,
    sync_folder,
    write_atomically,
    write_errors,
)

STAGE = ".rewardcli-new"
_ASIDE = ".rewardcli-old"
_JOURNAL = ".rewardcli-swap.json"
_READER_PATIENCE_SECONDS = 10


@contextmanager
def writing(folder: Path, *hints: str) -> Iterator[None]:
    """Lock `folder`, finish any swap that was killed there, and name the path in write errors."""
    with write_errors(folder, *hints), locked(folder):
        _recover(folder)
        yield


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Like `writing`, with an empty folder to build the new result in. It is removed afterwards."""
    with writing(folder), new_stage(folder) as stage:
        yield stage


@contextmanager
def new_stage(folder: Path) -> Iterator[Path]:
    """The second half of `staged`, for a caller that is already `writing`."""
    _remove_tree(folder / STAGE)
    make_work_folder(folder / STAGE)
    try:
        yield folder / STAGE
    finally:
        if not is_swapping(folder):  # an unfinished swap still needs the new files
            shutil.rmtree(folder / STAGE, ignore_errors=True)


def make_work_folder(path: Path) -> None:
    """Make a folder for unfinished files, as private as the most private file beside it."""
    mode = 0o777
    for other in path.parent.iterdir():
        if not other.name.startswith(".") and kind_of(other) in ("file", "folder"):
            mode &= _open_to(other, 0o044)
    path.mkdir(mode, exist_ok=True)


def _open_to(path: Path, right: int) -> int:
    """0o777, without the group's or the others' bits if they lack that right to `path`."""
    granted = path.stat().st_mode & right
    return 0o700 | (0o070 if granted & 0o070 else 0) | (0o007 if granted & 0o007 else 0)


def write_files(stage: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        with naming(stage / name):
            (stage / name).write_bytes(content)


def check_names(folder: Path, names: Iterable[str], owned: Collection[str] = ()) -> None:
    """Refuse if writing `names` and removing `owned` would touch anything of the user's."""
    ours = {folder / name for name in owned}
    for name in [*names, *owned]:
        if not _is_inside(name):
            raise OutputError(f"The record in {folder} lists {name!r}, which is outside it.")
        path = folder / name
        parents = [folder / parent for parent in reversed(PurePath(name).parents[:-1])]
        in_the_way = [parent for parent in parents if kind_of(parent) != "folder"]
        for found in [*in_the_way, *_files_at(path)]:
            if (kind := kind_of(found)) and not (kind == "file" and found in ours):
                raise OutputError(
                    f"{found} is a {kind} that is not part of an earlier result, and it is in the "
                    "way of the new one.",
                    "Move it, or choose another --output-dir. --overwrite does not replace it.",
                )


def swap(
    stage: Path,
    owned: Collection[str],
    *,
    last: Sequence[str] = (),
    names: Iterable[str] | None = None,
    gapless: bool = False,
) -> None:
    """Replace the `owned` files of the locked folder that holds `stage` with the files in `stage`.

    The files in `last` are those by which a reader finds a result. They arrive last, in that order,
    and leave first, so that other programs see the old result, the new one or none. `names` picks
    some of the staged files. `gapless` is for small files that are valid in any mix of old and new:
    each is replaced in one step, and so is never missing.
    """
    folder = stage.parent

    def in_order(group: Iterable[str]) -> list[str]:
        return sorted(set(group), key=lambda n: (last.index(n) if n in last else -1, n))

    arriving = in_order(files_in(stage) if names is None else names)
    check_names(folder, arriving, owned)
    leaving = in_order(name for name in owned if (folder / name).is_file())[::-1]
    moves = _Moves(stage, leaving, arriving, gapless)
    for name in arriving:
        sync_file(stage / name)
    _keep_private(stage, arriving, leaving)
    _sync_parents(stage, arriving)
    _remove_tree(moves.aside)
    try:
        moves.begin()
        moves.forward()
    except BaseException:
        with suppress(OSError):  # if this fails too, the journal stays and the swap is finished
            moves.back()
        raise
    with suppress(OSError):  # the result is in place, and the next writer tidies up
        moves.tidy()


def _keep_private(stage: Path, arriving: list[str], leaving: list[str]) -> None:
    """A file gets the access of the one it replaces, and a new one at most the widest of those."""
    folder, widest = stage.parent, 0o700
    for name in leaving:
        most = 0o777  # subfolders are made anew, so their files take over their privacy
        for parent in PurePath(name).parents[:-1]:
            most &= _open_to(folder / parent, 0o011)
        widest |= most & (folder / name).stat().st_mode
        if name in arriving:
            copy_access(folder / name, stage / name, most)
    for name in set(arriving) - set(leaving) if leaving else ():
        with suppress(OSError):  # FAT and some network mounts have no modes
            (stage / name).chmod((stage / name).stat().st_mode & widest)


def files_in(folder: Path) -> list[str]:
    """The names of the files under `folder`, at any depth. A record can list these."""
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir())


def is_swapping(folder: Path) -> bool:
    return os.path.isfile(folder / _JOURNAL)  # noqa: PTH113 - False where Path's would raise


def settle(folder: Path) -> None:
    """Call before reading a result: waits for a swap in progress, or finishes a killed one."""
    if is_swapping(folder):
        hint = "A run was stopped while it replaced the result there. Finishing needs write access."
        with write_errors(folder, hint), locked(folder, _READER_PATIENCE_SECONDS):
            _recover(folder)


@dataclass(frozen=True)
class _Moves:
    """The files' locations show how far the swap got, so it can go on or back from any step."""

    stage: Path
    leaving: list[str]
    arriving: list[str]
    gapless: bool

    @property
    def folder(self) -> Path:
        return self.stage.parent

    @property
    def aside(self) -> Path:
        return self.folder / _ASIDE

    def begin(self) -> None:
        make_work_folder(self.aside)
        for name in self.leaving:
            if self.gapless and name in self.arriving:
                (self.aside / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.folder / name, self.aside / name)
                sync_file(self.aside / name)
        journal = vars(self) | {"stage": self.stage.name}
        write_atomically(self.folder / _JOURNAL, json.dumps(journal).encode())

    def forward(self) -> None:
        waiting = [name for name in self.arriving if lexists(self.stage / name)]
        if waiting == self.arriving:
            for name in self.leaving:
                if lexists(self.folder / name) and not lexists(self.aside / name):
                    _move(name, self.folder, self.aside)
            _prune(self.folder, self.leaving)
            _sync_parents(self.folder, self.leaving)
        # After a kill, the user may have saved a file under a name that had become free.
        check_names(self.folder, waiting, set(waiting) & set(self.leaving) if self.gapless else ())
        for name in waiting:
            _move(name, self.stage, self.folder)
            _sync_parents(self.folder, [name])  # keeps the order of arrival through a power cut

    def back(self) -> None:
        for name in reversed(self.arriving):
            if not lexists(self.stage / name):
                _move(name, self.folder, self.stage)
        _prune(self.folder, self.arriving)
        # Before the journal is written, nothing has moved, and a copy may be incomplete.
        for name in reversed(self.leaving) if is_swapping(self.folder) else ():
            if lexists(self.aside / name):
                _move(name, self.aside, self.folder)
        with suppress(OSError):  # a failing sync may be why we are going back
            _sync_parents(self.folder, self.leaving)
        (self.folder / _JOURNAL).unlink(missing_ok=True)
        _remove_tree(self.aside)

    def tidy(self) -> None:
        _remove_tree(self.stage)
        _remove_tree(self.aside)
        (self.folder / _JOURNAL).unlink()


def _recover(folder: Path) -> None:
    if not is_swapping(folder):
        return
    match read_json_object(folder / _JOURNAL, OutputError):
        case {"stage": str(stage), "leaving": [*old], "arriving": [*new], "gapless": bool(gapless)}:
            # The folder may come from anyone, so the journal must not reach outside it.
            if stage.startswith(".rewardcli-") and all(map(_is_inside, [stage, *old, *new])):
                moved = [f"{top}/{name}" for top in (".", stage, _ASIDE) for name in old + new]
                is_whole = all(lexists(folder / stage / n) or lexists(folder / n) for n in new)
                if new and is_whole and not any(_is_linked(folder, name) for name in moved):
                    moves = _Moves(folder / stage, old, new, gapless)
                    moves.forward()
                    moves.tidy()
                    return
    raise OutputError(
        f"A run was stopped while it replaced the result in {folder}, and the files there no "
        f"longer match its list of moves, {_JOURNAL}.",
        f"Move back what you need from {folder / _ASIDE}, then delete {folder / _JOURNAL}.",
    )


def _is_inside(name: object) -> bool:
    path = PurePath(name if isinstance(name, str) else "")
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _is_linked(folder: Path, name: str) -> bool:
    return any((folder / parent).is_symlink() for parent in PurePath(name).parents[:-1])


def _files_at(path: Path) -> list[Path]:
    """`path` itself or, if it is a folder with files in it, those files."""
    inside = files_in(path) if kind_of(path) == "folder" else []
    return [path / name for name in inside] or [path]


def _move(name: str, source: Path, target: Path) -> None:
    if not (parent := (target / name).parent).is_dir():
        parent.mkdir(parents=True)
    (source / name).replace(target / name)


def _sync_parents(folder: Path, names: Iterable[str]) -> None:
    for parent in sorted({parent for name in names for parent in PurePath(name).parents}):
        if (folder / parent).is_dir():
            sync_folder(folder / parent)


def _prune(folder: Path, names: Iterable[str]) -> None:
    """Remove the subfolders that held only these files."""
    for parent in sorted({p for name in names for p in PurePath(name).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (folder / parent).rmdir()


def _remove_tree(path: Path) -> None:
    if lexists(path):
        shutil.rmtree(path)
