"""A rate with its standard error, and the log of a training run, as JSON and for TensorBoard."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from rewardcli.errors import require
from rewardcli.files import check_folder, naming, write_errors

METRICS = "metrics.jsonl"

Log = Callable[[int, Mapping[str, float]], None]
"""Takes the number of a step, and its figures by name."""


@dataclass(frozen=True)
class Rate:
    value: float
    error: float

    @property
    def at_least(self) -> float:
        """The value minus two standard errors."""
        return self.value - 2 * self.error


def rate(hits: NDArray[Any], trials: NDArray[Any], block: NDArray[Any]) -> Rate:
    """Hits per trial, from each row's counts.

    The samples of one block are alike, so the standard error is clustered by block.
    """
    _, index = np.unique(block, return_inverse=True)
    by_hits, by_trials = np.bincount(index, hits), np.bincount(index, trials)
    total, blocks = by_trials.sum(), np.count_nonzero(by_trials)
    value = by_hits.sum() / total
    squares = np.square(by_hits - value * by_trials).sum()
    error = np.sqrt(squares * blocks / (blocks - 1)) / total if blocks > 1 else np.inf
    return Rate(float(value), float(error))


def win_shares(margins: NDArray[Any]) -> NDArray[Any]:
    """1 where the margin is above 0, and 0 where it is below. A tie is half a win."""
    return np.asarray((1 + np.sign(margins)) / 2)


class _Writer:
    def __init__(self, file: BinaryIO, board: Any) -> None:
        self._file, self._board = file, board

    def __call__(self, step: int, figures: Mapping[str, float]) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        line = {"step": step, **dict.fromkeys(figures), **finite}  # JSON has no NaN
        with naming(Path(self._file.name)):
            self._file.write(json.dumps(line).encode() + b"\n")
            self._file.flush()
        for name, value in finite.items() if self._board else ():
            self._board.add_scalar(name, value, step)


def check_tensorboard(folder: Path | None) -> None:
    """Refuse before the work if the events could not be written."""
    if folder:
        require("tensorboard", "tensorboard", "--tensorboard")
        check_folder(folder)


@contextmanager
def logging_to(path: Path, tensorboard: Path | None, last_step: int = 0) -> Iterator[Log]:
    """Opens the log. A run that resumes after `last_step` drops any later steps from it."""
    with ExitStack() as stack:
        board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            with write_errors(tensorboard):
                writer: Any = SummaryWriter
                board = writer(tensorboard, purge_step=last_step + 1 if last_step else 0)
            stack.callback(board.close)
        file = stack.enter_context(path.open("a+b"))
        file.seek(0)
        file.truncate(sum(map(len, _lines_up_to(file, last_step))) if last_step else 0)
        yield _Writer(file, board)


def _lines_up_to(file: BinaryIO, last_step: int) -> Iterator[bytes]:
    for line in file:
        try:
            if not line.endswith(b"\n") or json.loads(line)["step"] > last_step:
                return
        except (ValueError, KeyError, TypeError):  # a power cut may leave anything at the end
            return
        yield line
