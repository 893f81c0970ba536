"""The small interface between the sampling loop and any model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rewardcli.models.runtime import pick_device as pick_device  # until its callers have moved

Indices = NDArray[np.int64]

LOGIT_COPIES = 4  # the logits and the tensors of the same size that drawing a token makes


@dataclass(frozen=True)
class Rows:
    """The sequences of a batch, each of which continues a prefix of one of the batch's texts.

    The batch advances one column at a time, and position p of a row lies in column p + shift.
    Rows are sorted by the column where they start, so the rows being stepped are always a slice.
    """

    text: Indices
    start: Indices
    """The position of each row's last prompt token, which is the first one to be stepped."""
    shift: Indices | None = None
    """None if every row's positions are the batch's columns."""

    def prefixes(self, most_tokens: int) -> Iterator[tuple[Indices, Indices]]:
        """(texts, tokens needed of each), in groups of similar length and of bounded size."""
        needed = np.zeros(self.text.max() + 1, np.int64)
        np.maximum.at(needed, self.text, self.start)
        waiting = np.argsort(-needed, kind="stable")[: np.count_nonzero(needed)]
        while len(waiting):
            count = max(1, most_tokens // int(needed[waiting[0]]))
            group, waiting = waiting[:count], waiting[count:]
            yield group, needed[group]


class Decoder(ABC):
    """Runs each text once for all the rows that continue it, then steps the rows together."""

    device: torch.device
    vocab_size: int
    """Of the output layer, with any padding."""
    context: int | None
    can_shift = True
    """Whether the rows of one step may stand at different positions."""

    @abstractmethod
    def cache_bytes(self, columns: int, tokens: float) -> float:
        """The memory for one row of a batch that wide, if it has `tokens` that no other shares."""

    @abstractmethod
    def prefill(self, texts: Tensor, rows: Rows) -> None:
        """Begin a batch. `texts` is [texts, columns], and each is padded at its end."""

    @abstractmethod
    def step(self, tokens: Tensor, column: int, first: int = 0) -> Tensor:
        """The tokens in `column` of the rows from `first` on -> float32 logits for the next."""

    @abstractmethod
    def move(self, sources: Indices, targets: Indices) -> None:
        """Put the rows `sources` in the places of the finished rows `targets`."""

    @abstractmethod
    def release(self) -> None:
        """End a batch, and give back the device memory that its cache took."""

    @abstractmethod
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Take a copy of new weights for the same architecture."""
