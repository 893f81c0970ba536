"""The flags for reading recordings."""

from dataclasses import dataclass

SUFFIXES = (".csv", ".tsv", ".npy", ".npz")


@dataclass(frozen=True, kw_only=True)
class RecordingOptions:
    encoding: str = "utf-8"
    channels: tuple[str, ...] = ()
    """The columns of a table to read. By default, all but the time."""
    decimal_mark: str | None = None
    """A key of `numbers.MARKS`. By default, what the numbers show."""
    ignore_time: bool = False
    """Whether rows count as evenly spaced, whatever the time column says."""
