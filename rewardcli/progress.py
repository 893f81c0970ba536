"""How services report without printing."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int, unit: str = "", /) -> None:
        """`done` of `total` units of `task` are finished. A new task name ends the last one.

        A total of 0 announces a step of unknown length.
        """


def silent(task: str, done: int, total: int, unit: str = "", /) -> None:
    """The default `Progress`."""
