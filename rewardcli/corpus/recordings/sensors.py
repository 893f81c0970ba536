"""Files that several sensors wrote at the same time, which are streams of one recording."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rewardcli.errors import InputError
from rewardcli.tokenization.signal.recording import UNNAMED, Recording

_SENSOR = re.compile(
    r"(?<![a-z])(linear[ _-]?|total[ _-]?)?"
    r"(acc(el(erometer|eration)?)?|gyr(o(scope)?)?|mag(netometer)?|gravity|orientation|barometer)"
    r"([ _-]?uncalibrated)?(?![a-z])"
)
_UNIX_TIME = 1e9  # a clock that starts this late shows the time of day, not the time since a start


def group_by_sensor(files: Sequence[Path]) -> dict[Path, dict[str, Path]]:
    """Tables in one folder whose names differ only in the sensor, by the first of each group."""
    groups: dict[tuple[Path, str], dict[str, Path]] = {}
    for path in files:
        name = path.stem.lower()
        if path.suffix.lower() in (".csv", ".tsv") and (sensor := _SENSOR.search(name)):
            rest = f"{name[: sensor.start()]}*{name[sensor.end() :]}{path.suffix}"
            groups.setdefault((path.parent, rest), {}).setdefault(sensor[0], path)
    return {next(iter(group.values())): group for group in groups.values() if len(group) > 1}


def join_sensors(parts: Mapping[str, Recording]) -> tuple[Recording, str]:
    """One recording with a stream for each sensor, cut to the time that they share, and a note."""
    name = " and ".join(part.name for part in parts.values())
    note = f"{name} are read as simultaneous streams of one recording."
    streams = {sensor: part.streams[UNNAMED] for sensor, part in parts.items()}
    spans = {sensor: part.time_span for sensor, part in parts.items() if part.time_span}
    if len(spans) == len(parts):
        starts, ends = zip(*spans.values(), strict=True)
        if not _mostly_overlap(list(spans.values())):
            raise InputError(
                f"{name} are named like the sensors of one recording, but their clocks cover "
                "different times.",
                "Tokenize them separately, or add --ignore-time if they start together.",
            )
        left_out = 0
        for sensor, (start, end) in spans.items():
            samples = streams[sensor].samples
            rate = (len(samples) - 1) / (end - start)
            first, last = (round((time - start) * rate) for time in (max(starts), min(ends)))
            streams[sensor] = replace(streams[sensor], samples=samples[first : last + 1])
            left_out += len(samples) - len(streams[sensor].samples)
        if left_out:
            note += f" {left_out:,} of their rows lie outside the shared time, and are left out."
    return Recording(name, streams, next(iter(parts.values())).time_step), note


def _mostly_overlap(spans: Sequence[tuple[float, float]]) -> bool:
    starts, ends = zip(*spans, strict=True)
    return bool(min(ends) - max(starts) > (max(ends) - min(starts)) / 2)


def overlap_warnings(spans: Mapping[Path, tuple[float, float]]) -> list[str]:
    """About files that cover the same time of day, but whose names do not say which sensor."""
    dated = sorted((span, path) for path, span in spans.items() if span[0] >= _UNIX_TIME)
    return [
        f"{first} and {second} cover the same time, but are read one after the other. If they "
        "are sensors of one recording, name them alike, such as walk_acc.csv and walk_gyro.csv, "
        "or save them as the arrays of one .npz file."
        for (a, first), (b, second) in itertools.pairwise(dated)
        if _mostly_overlap([a, b])
    ][:1]
