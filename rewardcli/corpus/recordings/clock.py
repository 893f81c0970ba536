"""Tells a time column from a channel, and finds the gaps that it shows."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from rewardcli.errors import InputError

Times = NDArray[np.float64]

_TIME_WORDS = {"time", "times", "timestamp", "timestamps", "date", "datetime", "elapsed"}
# Time only if the values agree: T is also a temperature, and S a salinity.
_COUNTER_WORDS = {
    *("", "t", "ts", "s", "sec", "secs", "seconds", "ms", "millis", "milliseconds", "epoch"),
    *("index", "idx", "n", "row", "sample", "frame", "unnamed"),
}
_STAMP = re.compile(r"\s*(\d{1,4}([-/]\w{1,3}[-/]|\.\d\d?\.)\d{2,4}|\d+:\d\d)")
_LONGEST_STEP = 1.75  # of the usual one: over any rounding or jitter, under one lost sample


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_called_time(name: str) -> bool:
    return not _TIME_WORDS.isdisjoint(_words(name))


def is_stamp(cell: str) -> bool:
    return _STAMP.match(cell) is not None


def counts_time(name: str | None, values: Times, is_first: bool) -> bool:
    """Whether a column that is not plainly called time is a clock all the same."""
    steps = np.diff(values)
    if len(steps) < 3:
        return False
    if name is not None and next(iter(_words(name)), "") in _COUNTER_WORDS:
        return bool(np.mean(steps > 0) > 0.9 or (steps.min() == 0 and steps.max() > 0))
    usual = np.median(steps)
    return bool(is_first and usual > 0 and np.mean(np.abs(steps / usual - 1) < 0.1) > 0.9)


def parse_stamps(cells: Sequence[str]) -> Times:
    """Seconds from ISO 8601 dates or times of day; NaN for any other form."""

    def seconds(cell: str) -> float:
        try:
            stamp = datetime.fromisoformat(f"1970-01-01 {cell}" if cell[2:3] == ":" else cell)
        except ValueError:
            return math.nan
        return stamp.replace(tzinfo=stamp.tzinfo or UTC).timestamp()

    return np.array([seconds(cell.strip()) for cell in cells])


def check_steps(times: Times, place: Callable[[int], str]) -> None:
    """Refuse times that are missing, run backwards or skip. `place` names the row of an index."""
    anyway = "To take the rows as evenly spaced all the same, add --ignore-time."
    if not (known := np.isfinite(times)).all():
        raise InputError(
            f"{place(int(known.argmin()))}: the time is missing or unreadable.", anyway
        )
    steps = np.diff(times)
    if (steps < 0).any():
        at = int((steps < 0).argmax())
        raise InputError(
            f"{place(at + 1)}: time runs backwards, by {-steps[at]:.6g}.",
            "Sort the rows by time, and give each recording a file of its own.",
            anyway,
        )
    usual = np.median(steps) if len(steps) else 0
    gaps = np.flatnonzero(steps > _LONGEST_STEP * usual)
    if usual > 0 and len(gaps):  # a clock coarser than the samples shows no gaps
        raise InputError(
            f"{place(int(gaps[0]) + 1)}: a gap. Time steps by {steps[gaps[0]]:.6g} where the usual "
            f"step is {usual:.6g} ({len(gaps):,} such in the file).",
            "Resample the recording, or cut it into files at the gaps.",
            anyway,
        )
