"""Reads an .npy file as one stream, and an .npz file as one stream for each array."""

import tokenize
import zipfile
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardcli.corpus.recordings import clock
from rewardcli.errors import InputError, first_line
from rewardcli.tokenization.signal.recording import UNNAMED, Recording, as_recording, place
from rewardcli.units import size

NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
SIZE_LIMIT = 2 * 10**9

_DAMAGE = (
    *(ValueError, EOFError, OSError, MemoryError, RuntimeError, SyntaxError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def check_size(path: Path, count: int) -> None:
    if count > SIZE_LIMIT:
        raise InputError(
            f"{path} holds {size(count)}; the limit for one recording is {size(SIZE_LIMIT)}.",
            "Cut it into several files: there may be any number of them.",
        )


def read_arrays(path: Path, ignore_time: bool) -> tuple[Recording, list[str]]:
    """The recording, and notes on what was left out."""
    streams, notes, steps = {}, [], []
    for name, array in _load(path).items():
        if name == UNNAMED:
            streams[name] = array
        elif array.size == 1 or array.dtype.kind in "SU":
            notes.append(f"The array {name!r} holds no samples, and is left out.")
        elif (times := _as_times(name, array)) is not None:
            notes.append(f"The array {name!r} is the time, and is left out.")
            if not ignore_time:
                steps.append(clock.checked_step(times, partial(_row, place(str(path), name))))
        else:
            streams[name] = array
    step = steps[0] if len(steps) == 1 else None
    return replace(as_recording(streams, str(path)), time_step=step), notes


def _row(where: str, row: int) -> str:
    return f"{where}, row {row:,} (counted from 0)"


def _as_times(name: str, array: NDArray[Any]) -> clock.Times | None:
    is_time = array.dtype.kind in "mM" or clock.is_called_time(name)
    is_column = array.dtype.kind in "iufmM" and np.squeeze(array).ndim == 1
    if not (is_column and (is_time or clock.is_called_counter(name))):
        return None
    times = array.astype(np.float64).ravel()
    return times if is_time or clock.rises(times) else None


def _load(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                if file.read(1):
                    raise InputError(
                        f"{path} goes on after its first array, of shape {loaded.shape}.",
                        "If numpy.save wrote to it more than once, join the parts and save again.",
                    )
                return {UNNAMED: loaded}
            check_size(path, sum(member.file_size for member in loaded.zip.infolist()))
            arrays = dict(loaded)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{path} cannot be read as NumPy arrays: {first_line(error)}",
            "Save arrays of numbers with numpy.save or numpy.savez. Pickled objects are not read.",
        ) from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(
            f"{path} is a zip archive (a workbook, perhaps), but not an .npz file.",
            "Save the table as CSV.",
        )
    return arrays
