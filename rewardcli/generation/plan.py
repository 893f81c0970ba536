"""The crossover plan: which rows `prepare` uses, and at which position K the model takes over.

A sample is the first K tokens of a natural row, continued by the model. A block is continued to N
tokens, and a document or an answer until the model ends it. All of it is a function of
(seed, split, row, sample).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
from numpy.typing import NDArray

from rewardcli.corpus.rows.index import Places, SplitRows
from rewardcli.generation.request import Integers, Keys, Request, keys_of, uniforms
from rewardcli.tokenization.base import Ids

_SPLIT_CODES = {"train": 0, "val": 1}
_ROWS_AVERAGED = 512


def crossovers(keys: Keys, length: Integers | int, first: Integers | int = 1) -> Integers:
    """Each K in first..length-1. It uses the random number of position 0, which no token needs."""
    numbers = uniforms(keys, np.zeros(1, np.int64)).ravel()
    return first + (numbers * (length - first)).astype(np.int64)


def requests_for(blocks: Ids, keys: Keys) -> list[Request]:
    """[blocks, N] and a key for each sample, a block's samples together -> a request for each."""
    size, per_block, rows = blocks.shape[1], len(keys) // len(blocks), list(blocks.astype(np.int64))
    pairs = zip(crossovers(keys, size).tolist(), keys.tolist(), strict=True)
    return [Request(rows[i // per_block][:k], size - k, key) for i, (k, key) in enumerate(pairs)]


def samples_of(blocks: Ids, continuations: Sequence[Integers]) -> Integers:
    """[samples, N]: each sample's block, with its end replaced by what the model wrote."""
    size = blocks.shape[1]
    samples = np.repeat(blocks.astype(np.int64), len(continuations) // len(blocks), axis=0)
    lengths = np.fromiter(map(len, continuations), np.int64)
    samples[np.arange(size) >= size - lengths[:, None]] = np.concatenate(continuations)
    return samples


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """Any range of rows is computed on demand, so a large plan takes no memory."""

    split: str
    tokens: int
    block_size: int
    per_block: int
    seed: int
    max_blocks: int | None = None

    @property
    @abstractmethod
    def available(self) -> int:
        """How many natural rows the split has."""

    @property
    def blocks(self) -> int:
        """How many of them are used."""
        return min(self.available, self.max_blocks or self.available)

    @property
    def samples(self) -> int:
        return self.blocks * self.per_block

    def _numbers(self, start: int, stop: int) -> Integers:
        """The numbers, among all the split's rows, of planned rows `start` to `stop`."""
        spread = [i * self.available // self.blocks for i in range(start, stop)]
        return np.array(spread, np.int64)

    def keys(self, start: int, stop: int) -> Keys:
        """A key for each sample. It does not depend on `max_blocks` or `per_block`."""
        blocks, samples = self._numbers(start, stop)[:, None], np.arange(self.per_block)
        return keys_of(self.seed, _SPLIT_CODES[self.split], blocks, samples).ravel()

    @abstractmethod
    def crossovers(self, start: int, stop: int) -> Integers:
        """The K of each sample of those rows."""

    def generated(self, start: int, stop: int) -> int:
        """How many tokens the model writes for those rows, if no sample ends before N."""
        return int((self.block_size - self.crossovers(start, stop)).sum())

    @abstractmethod
    def expected_tokens(self, samples: int) -> int:
        """About how many tokens the model writes for that many samples."""

    def most_tokens(self, samples: int) -> int:
        """The same, if no sample ends before N."""
        return self.expected_tokens(samples)

    @property
    @abstractmethod
    def prefill_tokens(self) -> float:
        """A sample's share of the natural tokens that the model reads, on average."""

    @property
    @abstractmethod
    def distinct_tokens(self) -> float:
        """The tokens that a sample adds, on average, if its row's samples share their prompts."""


@dataclass(frozen=True, kw_only=True)
class SplitPlan(Plan):
    """Blocks of N tokens, one after the other."""

    alignment: int = 1

    @property
    def stride(self) -> int:
        return -(-self.block_size // self.alignment) * self.alignment

    @property
    def available(self) -> int:
        return max(0, (self.tokens - self.block_size) // self.stride + 1)

    def offsets(self, start: int, stop: int) -> Integers:
        return self._numbers(start, stop) * self.stride

    def crossovers(self, start: int, stop: int) -> Integers:
        return crossovers(self.keys(start, stop), self.block_size)

    def labels(self, start: int, stop: int) -> NDArray[np.float32]:
        """[samples, 2]: the natural and the sampled share of each sample of those blocks."""
        natural = self.crossovers(start, stop)
        shares = np.stack([natural, self.block_size - natural], 1) / self.block_size
        return np.array(shares, np.float32)

    def expected_tokens(self, samples: int) -> int:
        return samples * self.block_size // 2  # K is uniform

    @property
    def prefill_tokens(self) -> float:
        return self.block_size / (self.per_block + 1)  # the block is read up to its largest K

    @property
    def distinct_tokens(self) -> float:
        return self.block_size * (1 / 2 + 1 / (self.per_block + 1))


@dataclass(frozen=True, kw_only=True)
class RowPlan(Plan):
    """Documents or answers. K is uniform from the end of the prompt to the row's last id.

    A document has no prompt, but the model needs a token to continue, so there K is at least 1.
    """

    rows: SplitRows

    @property
    def available(self) -> int:
        return len(self.rows.index)

    def places(self, start: int, stop: int) -> Places:
        return self.rows.index.take(self._numbers(start, stop))

    def crossovers(self, start: int, stop: int) -> Integers:
        places = self.places(start, stop).repeat(self.per_block)
        return crossovers(self.keys(start, stop), places["length"], places["prompt"].clip(min=1))

    def requests(self, start: int, stop: int) -> list[Request]:
        natural, stops = list(self.rows.ids(self.places(start, stop))), self.rows.stops
        pairs = zip(
            self.crossovers(start, stop).tolist(), self.keys(start, stop).tolist(), strict=True
        )
        return [
            Request(natural[i // self.per_block][:k], self.block_size - k, key, stops)
            for i, (k, key) in enumerate(pairs)
        ]

    def trial_requests(self, count: int, per_block: int, share: float) -> list[Request]:
        """Requests to time, which write as much as the first rows hold, all scaled by `share`."""
        lengths = self.places(0, count)["length"].repeat(self.per_block).tolist()
        requests = []
        for i, (request, length) in enumerate(zip(self.requests(0, count), lengths, strict=True)):
            if i % self.per_block < per_block:
                k = len(request.prompt)
                prompt, limit = request.prompt[: ceil(k * share)], ceil((length - k) * share)
                requests.append(Request(prompt, limit, request.key))
        return requests

    def samples_of(self, requests: Sequence[Request], written: Sequence[Integers]) -> Integers:
        """[samples, N]: each prompt and what the model wrote after it, padded with an end id."""
        samples = np.full((len(requests), self.block_size), self.rows.stops[0], np.int64)
        for sample, request, new in zip(samples, requests, written, strict=True):
            sample[: len(request.prompt) + len(new)] = np.concatenate([request.prompt, new])
        return samples

    def spans(self, start: int, stop: int, samples: Ids) -> Integers:
        """[samples, 3]: P and K, which are planned, and L, which follows from the sampled ids."""
        k, prompt = self.crossovers(start, stop), self.places(start, stop)["prompt"]
        is_last = np.isin(samples, self.rows.stops) & (np.arange(self.block_size) >= k[:, None])
        is_last[:, -1] = True
        return np.stack([prompt.repeat(self.per_block), k, is_last.argmax(axis=1) + 1], axis=1)

    @cached_property
    def _means(self) -> tuple[float, float]:
        """The mean K and the mean natural length, over rows from all of the split."""
        count = min(self.blocks, _ROWS_AVERAGED)
        places = self.rows.index.take(np.arange(count) * self.available // count)
        length = float(places["length"].mean())
        return (float(places["prompt"].clip(min=1).mean()) + length - 1) / 2, length

    def expected_tokens(self, samples: int) -> int:
        """It takes the model's endings to be as long as the corpus's."""
        k, length = self._means
        return round(samples * (length - k))

    def most_tokens(self, samples: int) -> int:
        return round(samples * (self.block_size - self._means[0]))

    @property
    def prefill_tokens(self) -> float:
        k, length = self._means
        return (length - 2 * (length - k) / (self.per_block + 1)) / self.per_block

    @property
    def distinct_tokens(self) -> float:
        k, length = self._means
        return self.block_size - k + length / self.per_block
