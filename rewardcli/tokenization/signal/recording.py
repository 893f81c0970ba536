"""What a signal tokenizer reads: one or more streams of samples over the same span of time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardcli.errors import InputError

UNNAMED = ""  # the stream of a table or of a bare array
LARGEST_VALUE = 1e30  # beyond this, a value is a logger's mark for "missing"
FILL_GAPS = "Fill the gap, or cut the recording into two files there."


@dataclass(frozen=True)
class Stream:
    samples: NDArray[Any]
    """(rows, channels), all finite."""
    channels: tuple[str, ...] | None = None
    """None where the file names no columns."""


@dataclass(frozen=True)
class Recording:
    name: str
    """For messages: the file, as it was given."""
    streams: Mapping[str, Stream]
    time_step: float | None = None
    """From one row to the next, in the unit of the file's clock, if it has one."""
    time_span: tuple[float, float] | None = None
    """The times of the first and the last row, if a table has a clock."""


def place(recording: str, stream: str) -> str:
    return recording if stream == UNNAMED else f"{recording}, stream {stream!r}"


def as_array(values: Any) -> NDArray[Any]:
    """Of a torch tensor too, on any device, without importing torch."""
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values)


def as_recording(source: Any, name: str = "The recording") -> Recording:
    """From an array (rows, channels) or (rows,), a data frame, or a dict of them by stream."""
    if isinstance(source, Recording):
        return source
    arrays = source if isinstance(source, Mapping) else {UNNAMED: source}
    if not arrays:
        raise InputError(f"{name} holds no stream of samples.")
    return Recording(
        name, {key: _stream(values, place(name, key)) for key, values in arrays.items()}
    )


def _stream(values: Any, where: str) -> Stream:
    array = as_array(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{where} holds values of type {array.dtype}, not real numbers.")
    if array.ndim not in (1, 2) or not array.size:
        raise InputError(
            f"{where} has shape {array.shape}; a stream is (samples, channels) or (samples,)."
        )
    samples = array.reshape(len(array), -1)
    if fault := first_gap(samples):
        row, column = fault
        raise InputError(
            f"{where}, row {row}, column {column} (counted from 0), is {samples[row, column]}: "
            "a gap.",
            FILL_GAPS,
        )
    names = tuple(getattr(values, "columns", ()))
    return Stream(samples, names if names and all(isinstance(n, str) for n in names) else None)


def first_gap(samples: NDArray[Any]) -> tuple[int, int] | None:
    """(row, column) of the first value that is no measurement."""
    limit = np.float32(LARGEST_VALUE)  # a Python float would overflow beside float16
    usable = (samples <= limit) & (samples >= -limit)
    return None if usable.all() else divmod(int(usable.argmin()), samples.shape[1])
