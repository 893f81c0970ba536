"""How services report without printing."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int, unit: str = "", /) -> None:
        """`done` of `total` units of `task` are finished. A new task name ends the last one.

        A total of 0 announces a step of unknown length.
        """


def silent(task: str, done: int, total: int, unit: str = "", /) -> None:
    """The default `Progress`."""


def size(count: float) -> str:
    """A byte count as people write it."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} s"
