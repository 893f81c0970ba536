"""What every kind of reward model does, and how a text of any length is cut up for them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rewardcli.progress import Progress, silent

Array = NDArray[Any]


class Scorer(Protocol):
    block_size: int

    def chances(
        self, texts: Sequence[Array], starts: Sequence[int], progress: Progress = silent
    ) -> list[Array]:
        """The chance that each token is natural, from its text's start on.

        Tokens before the start are context, and are not judged.
        """

    def save(self, path: Path) -> None: ...


def score_rows(scorer: Scorer, rows: Array, progress: Progress = silent) -> Array:
    """The natural share [R] of each row."""
    return np.array([c.mean() for c in scorer.chances(list(rows), [0] * len(rows), progress)])


def windows(start: int, stop: int, most: int) -> list[tuple[int, int]]:
    """The fewest spans of at most `most` that cover start..stop, all of nearly one length."""
    count = -(-(stop - start) // most)
    return list(pairwise(start + (stop - start) * i // max(count, 1) for i in range(count + 1)))


def batches(pieces: Sequence[Array], most_tokens: int) -> Iterator[tuple[list[int], Array]]:
    """(indices, their pieces as rows), of like lengths and padded on the right with id 0."""
    groups = defaultdict(list)
    for i, piece in enumerate(pieces):
        groups[(len(piece) - 1).bit_length()].append(i)
    for bits, group in groups.items():
        count = max(1, most_tokens >> bits)
        for first in range(0, len(group), count):
            indices = group[first : first + count]
            rows = np.zeros((len(indices), max(len(pieces[i]) for i in indices)), np.int64)
            for row, i in zip(rows, indices, strict=True):
                row[: len(pieces[i])] = pieces[i]
            yield indices, rows
