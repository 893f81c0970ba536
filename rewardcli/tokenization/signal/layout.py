"""Which channel each position of a patch's ids stands for, and cutting recordings to match."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from rewardcli.errors import ConfigurationError, InputError, quoted
from rewardcli.tokenization.signal.recording import UNNAMED, Recording, Stream, place

PatchSize = int | dict[str, int]
MAX_CHANNELS = 1024


@dataclass(frozen=True)
class StreamLayout:
    name: str
    patch_size: int
    channels: tuple[str, ...]
    has_names: bool
    """Otherwise `channels` are numbers, and columns are matched by position."""


class Channel(NamedTuple):
    label: str
    patch_size: int


@dataclass(frozen=True)
class Layout:
    streams: tuple[StreamLayout, ...]
    time_step: float | None
    """Of the first recording that was fitted on."""

    @classmethod
    def of(cls, recording: Recording, patch_size: PatchSize) -> Self:
        """Streams in order of name, and channels in the order of their columns."""
        names = sorted(recording.streams)
        sizes = patch_size if isinstance(patch_size, dict) else dict.fromkeys(names, patch_size)
        if sorted(sizes) != names:
            raise ConfigurationError(
                f"patch_size is given for {_listed(sizes)}, but {recording.name} holds "
                f"{_listed(names)}.",
                "Give one number, or one for each stream of an .npz file.",
            )
        streams = []
        for name in names:
            stream = recording.streams[name]
            rows, width = stream.samples.shape
            if width > MAX_CHANNELS or 0 < rows < sizes[name] <= width:
                raise InputError(
                    f"{place(recording.name, name)} has {rows:,} rows and {width:,} columns. A row "
                    f"is a moment and a column a channel, of which {MAX_CHANNELS:,} is the limit.",
                    "If each row is a channel, transpose it.",
                )
            channels = stream.channels or tuple(f"ch{i}" for i in range(width))
            streams.append(StreamLayout(name, sizes[name], channels, bool(stream.channels)))
        return cls(tuple(streams), recording.time_step)

    def __str__(self) -> str:
        return "; ".join(
            f"{s.name}{': ' * bool(s.name)}{s.patch_size:,} samples of {', '.join(s.channels)}"
            for s in self.streams
        )

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        """One for each id of a patch."""
        return tuple(
            Channel(name if s.name == UNNAMED else f"{s.name}/{name}", s.patch_size)
            for s in self.streams
            for name in s.channels
        )

    def matched(self, names: Collection[str], source: str) -> dict[str, StreamLayout]:
        """Our streams, in order, by what each is called in `names`. A lone one needs no name."""
        ours = [stream.name for stream in self.streams]
        if len(names) == len(ours) == 1 and UNNAMED in (*names, *ours):
            return dict.fromkeys(names, self.streams[0])
        if sorted(names) != ours:
            raise InputError(
                f"{source} holds {_listed(names)}, but the tokenizer reads {_listed(ours)}."
            )
        return {stream.name: stream for stream in self.streams}

    def cut(self, recording: Recording) -> list[NDArray[Any]]:
        """(patches, samples) for each channel, as views. A last partial patch is left out."""
        matched = self.matched(recording.streams, recording.name)
        rows = {key: len(recording.streams[key].samples) for key in matched}
        spans = [rows[key] / ours.patch_size for key, ours in matched.items()]
        if max(spans) - min(spans) >= 1:
            raise self._different_spans(recording.name, rows)
        count, channels = int(min(spans)), []
        for key, ours in matched.items():
            stream = recording.streams[key]
            whole = stream.samples[: count * ours.patch_size]
            columns = _columns(ours, stream, place(recording.name, key))
            channels += [whole[:, i].reshape(count, ours.patch_size) for i in columns]
        return channels

    def part(self, recording: Recording, start: int, stop: int) -> Recording:
        """The rows of patches `start` to `stop`."""
        streams = {}
        for key, ours in self.matched(recording.streams, recording.name).items():
            stream = recording.streams[key]
            rows = slice(start * ours.patch_size, stop * ours.patch_size)
            streams[key] = replace(stream, samples=stream.samples[rows])
        return replace(recording, streams=streams)

    def _different_spans(self, source: str, rows: Mapping[str, int]) -> InputError:
        lines = [
            f"  {s.name!r} ends at row {rows[s.name]:,}: {rows[s.name] / s.patch_size:,.1f} "
            f"patches of {s.patch_size:,}"
            for s in self.streams
        ]
        fastest = max(self.streams, key=lambda s: rows[s.name])
        share = fastest.patch_size / rows[fastest.name]
        sizes = json.dumps({name: round(count * share) for name, count in rows.items()})
        return InputError(
            "\n".join([f"The streams of {source} cover different spans:", *lines]),
            "If their rates differ, give each a patch of the same duration, such as "
            f"--tokenizer-option {quoted(f'patch_size={sizes}')}",
            "Otherwise trim them to the time that they share.",
        )


def folded(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return " ".join(name.casefold().replace("_", " ").split())


def _columns(ours: StreamLayout, stream: Stream, where: str) -> list[int]:
    """Where each of our channels stands in `stream`."""
    width = stream.samples.shape[1]
    if ours.has_names and stream.channels:
        found = {folded(name): i for i, name in enumerate(stream.channels)}
        if len(found) == width and found.keys() == set(map(folded, ours.channels)):
            return [found[folded(name)] for name in ours.channels]
        raise InputError(
            f"{where} has the columns {', '.join(stream.channels)}, but the tokenizer reads "
            f"{', '.join(ours.channels)}.",
            "Rename the columns, or choose among them with --channels.",
        )
    if width != len(ours.channels):
        raise InputError(
            f"{where} has {width:,} channels, but the tokenizer reads {len(ours.channels):,}."
        )
    return list(range(width))


def _listed(names: Collection[str]) -> str:
    if list(names) == [UNNAMED]:
        return "one stream with no name"
    return f"the stream{'s' * (len(names) != 1)} {', '.join(map(repr, sorted(names)))}"
