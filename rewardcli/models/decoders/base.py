"""The small interface between the sampling loop and any model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend

from rewardcli.errors import first_line

Indices = NDArray[np.int64]


# Not cuDNN, which torch prefers on recent GPUs: it builds a plan for each shape, and every step
# here has a new one.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
    on_read: Callable[[int], None] = lambda count: None
    """A prefill tells it how many more tokens it has run."""

    def prefixes(self, most_tokens: int) -> Iterator[tuple[Indices, Indices]]:
        """(texts, tokens needed of each), in groups of similar length and of bounded size."""
        needed = np.zeros(self.text.max() + 1, np.int64)
        np.maximum.at(needed, self.text, self.start)
        waiting = np.argsort(-needed, kind="stable")[: np.count_nonzero(needed)]
        while len(waiting):
            count = max(1, most_tokens // int(needed[waiting[0]]))
            group, waiting = waiting[:count], waiting[count:]
            yield group, needed[group]


@dataclass(frozen=True)
class Passage:
    """A sequence to read, with the logits wanted at its positions from `first` on."""

    ids: Indices
    first: int = 0
    parent: int = 0
    shared: int = 0
    """This many ids, at most `first`, are those of passage `parent`, which shares none itself."""

    @property
    def wanted(self) -> int:
        return len(self.ids) - self.first


def read_padded(
    passages: Sequence[Passage], logits_at: Callable[[Tensor, Tensor], Tensor], decoder: "Decoder"
) -> Iterator[Tensor]:
    """Read whole passages in padded groups, for decoders that cannot reuse a parent's keys.

    `logits_at(ids, places)` returns the logits at those places of the flattened ids.
    """
    most_tokens = 2048 if decoder.device.type == "cpu" else 32768

    def run(group: list[Passage], width: int) -> tuple[Tensor, ...]:
        ids = np.zeros((len(group), width), np.int64)
        is_wanted = np.zeros_like(ids, bool)
        for row, passage in enumerate(group):
            ids[row, : len(passage.ids)] = passage.ids
            is_wanted[row, passage.first : len(passage.ids)] = True
        inputs = (torch.from_numpy(a).to(decoder.device) for a in (ids, np.flatnonzero(is_wanted)))
        return torch.split(logits_at(*inputs), decoder.chunk_tokens)

    group: list[Passage] = []
    width = wanted = 0
    for passage in (passage for passage in passages if passage.wanted):
        padded = (len(group) + 1) * max(width, len(passage.ids))
        if group and (padded > most_tokens or wanted + passage.wanted > 4 * decoder.chunk_tokens):
            yield from run(group, width)
            group, width, wanted = [], 0, 0
        group.append(passage)
        width, wanted = max(width, len(passage.ids)), wanted + passage.wanted
    if group:
        yield from run(group, width)


def kernel_failure(error: Exception) -> str:
    return (
        f"The compiled kernels failed here ({type(error).__name__}: {first_line(error)}), so the "
        "slower torch kernel is used."
    )


class Decoder(ABC):
    """Runs each text once for all the rows that continue it, then steps the rows together."""

    device: torch.device
    vocab_size: int
    """Of the output layer, with any padding."""
    context: int | None
    can_shift = True
    """Whether the rows of one step may stand at different positions."""
    bos: int | None = None
    """The id that its caller must put before each sequence."""
    kernel = "torch"
    products: str | None = None
    kv_cache: str | None = None
    """The types of its matrix products and its KV cache, where they are not the model's."""
    is_batch_invariant = False
    """Whether a row's logits are the same, bit for bit, in any batch."""
    notes: tuple[str, ...] = ()
    """Why it takes a slower path than the one that was asked for."""

    @property
    def chunk_tokens(self) -> int:
        """The most positions in one chunk of logits from `read`: 32 MB, or 256 MB on a GPU."""
        return max(1, (1 << (23 if self.device.type == "cpu" else 26)) // self.vocab_size)

    @abstractmethod
    def read(self, passages: Sequence[Passage]) -> Iterator[Tensor]:
        """The passages' wanted logits, in order, as float32 chunks [tokens, vocabulary]."""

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
