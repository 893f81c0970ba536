"""How services report without printing."""

from collections.abc import Callable
from typing import Protocol


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int, unit: str = "", /) -> None:
        """`done` of `total` units of `task` are finished. A new task name ends the last one.

        A total of 0 announces a step of unknown length.
        """


def silent(task: str, done: int, total: int, unit: str = "", /) -> None:
    """The default `Progress`."""


def counting(progress: Progress, task: str, total: int, unit: str) -> Callable[[int], None]:
    """A callback that is told how many more are done, and reports their sum, up to `total`."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress(task, min(done, total), total, unit)

    return advance
