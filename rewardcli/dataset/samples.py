"""`Samples`: the form in which all code reads a dataset, whatever its format version.

A sample is a row of N ids with three marks, P <= K <= L:

    0 .. P    the prompt, which is context only
    P .. K    natural text
    K .. L    sampled text
    L .. N    padding

Its label is [(K-P)/(L-P), (L-K)/(L-P)]. In formats 0 to 2, P is 0 and L is N.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NotRequired, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from rewardcli.tokenization.base import Ids

Integers = NDArray[np.int64]
Message = dict[str, Any]  # `role`, `content`, and any other key that the chat template was given


class Exchange(TypedDict):
    """The messages that a natural row of chat was rendered from."""

    prompt: list[Message]
    """With the generation prompt added, they render as the row's first P ids."""
    answer: Message
    """The assistant's whole turn, even if the row holds only its start."""
    tools: NotRequired[list[Any]]
    """The tools that the template was given, if any."""


def between(start: Integers, stop: Integers, width: int) -> NDArray[np.bool]:
    """[rows, width]: true from each row's `start` up to its `stop`."""
    position = np.arange(width)
    return (position >= start[:, None]) & (position < stop[:, None])


def labels_of(spans: Integers) -> NDArray[np.float64]:
    """[S, 2]: the natural and sampled shares that each P, K and L call for."""
    parts = np.diff(spans, axis=1)
    labels: NDArray[np.float64] = parts / parts.sum(axis=1, keepdims=True).clip(min=1)
    return labels


@dataclass(frozen=True)
class NaturalRows:
    """Rows of the corpus's own text."""

    ids: Ids  # [rows, N]
    length: Integers  # [rows]: where each row's natural text ends, counting its prompt
    offset: Integers | None = None  # [rows]: where each starts in its split of the corpus, if known
    given_prompt_length: Integers | None = None  # [rows]; None if no row has a prompt

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def prompt_length(self) -> Integers:
        """[rows]: how many ids at the start of each row are context only."""
        given = self.given_prompt_length
        return np.zeros(len(self), np.int64) if given is None else given

    @property
    def is_natural(self) -> NDArray[np.bool]:
        """[rows, N]: false for each row's prompt and padding."""
        return between(self.prompt_length, self.length, self.ids.shape[1])

    def unpadded(self) -> list[Ids]:
        return [ids[:length] for ids, length in zip(self.ids, self.length, strict=True)]

    def select(self, rows: Integers) -> "NaturalRows":
        offset = None if self.offset is None else self.offset[rows]
        return NaturalRows(self.ids[rows], self.length[rows], offset, self.prompt_length[rows])


@dataclass(frozen=True)
class Samples:
    """Some samples of one split, in order. `SplitData.read` and `SplitData.take` return them."""

    ids: Ids  # [S, N]
    labels: NDArray[np.float32]  # [S, 2], as they are stored
    natural: NaturalRows | None = None
    """The natural row of each block, indexed by `block`. None if the dataset stores none."""
    given_block: Integers | None = None
    """[S]. Where it is None, `block` is inferred from the ids."""
    given_spans: Integers | None = None
    """[S, 3]: P, K and L. Where it is None, they follow from the labels."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def block_size(self) -> int:
        """N, the width of every row."""
        return int(self.ids.shape[1])

    @cached_property
    def spans(self) -> Integers:
        """[S, 3]: P, K and L. K stays within the row even where a label is damaged."""
        if self.given_spans is not None:
            return self.given_spans
        share = np.nan_to_num(self.labels[:, 0]).clip(0, 1).astype(np.float64)
        k = np.rint(share * self.block_size).astype(np.int64)
        return np.stack([np.zeros_like(k), k, np.full_like(k, self.block_size)], axis=1)

    @property
    def prompt_length(self) -> Integers:
        return self.spans[:, 0]

    @property
    def k(self) -> Integers:
        """The crossover: the position of each sample's first sampled token."""
        return self.spans[:, 1]

    @property
    def length(self) -> Integers:
        return self.spans[:, 2]

    @property
    def exact_labels(self) -> NDArray[np.float64]:
        """[S, 2]: the labels that P, K and L call for, before any rounding to float32."""
        return labels_of(self.spans)

    @cached_property
    def is_sampled(self) -> NDArray[np.bool]:
        """[S, N]"""
        return between(self.k, self.length, self.block_size)

    @cached_property
    def block(self) -> Integers:
        """[S]: the block that each sample began as. Blocks are numbered from 0, with no gaps."""
        if self.given_block is not None:
            return self.given_block
        # Two neighbours share a block if they agree for as long as both are natural.
        shared = np.minimum(self.k[1:], self.k[:-1]).clip(min=1)
        both_natural = np.arange(self.block_size) < shared[:, None]
        is_new = ((self.ids[1:] != self.ids[:-1]) & both_natural).any(axis=1)
        return np.concatenate([[0], np.cumsum(is_new)])[: len(self)]

    @cached_property
    def known_natural(self) -> NaturalRows:
        """Each block's natural row or, if none is stored, the longest prefix that a sample has."""
        if self.natural is not None:
            return self.natural
        order = np.lexsort((-self.k, self.block))
        longest = order[np.unique(self.block[order], return_index=True)[1]]
        return NaturalRows(self.ids[longest], self.k[longest], None, self.prompt_length[longest])

    def select(self, rows: NDArray[Any]) -> Self:
        """The samples that ascending indices or a mask pick, with their blocks numbered anew."""
        kept, block = np.unique(self.block[rows], return_inverse=True)
        return replace(
            self,
            ids=self.ids[rows],
            labels=self.labels[rows],
            natural=None if self.natural is None else self.natural.select(kept),
            given_block=block,
            given_spans=self.spans[rows],
        )
