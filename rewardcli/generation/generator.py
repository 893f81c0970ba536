"""Continues prompts with a model. It knows only ids, and its randomness comes with each request."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from rewardcli.errors import InputError
from rewardcli.generation.batch import Batch, decode
from rewardcli.generation.draw import Sampling, logit_copies
from rewardcli.generation.reading import passages_of, read_in_batches
from rewardcli.generation.request import Integers, Request, TokenIds
from rewardcli.models.decoders.base import ATTENTION, Decoder
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.runtime import BatchSize, free_memory, pick_runtime
from rewardcli.models.trial import fastest_decoder

_DEFAULT_MEMORY = 4 * 10**9
_CUDA_SHARE = 0.7  # of the free memory; the rest is for activations and fragmentation
_MOST_CPU_ROWS, _MOST_GPU_ROWS = 640, 32768  # larger batches are no faster
_MOST_CPU_READ, _MOST_GPU_READ = 1 << 12, 1 << 15  # tokens, whose keys are held at once


class BaseGenerator(ABC):
    """What can be asked of a model, whether it runs in this process or on a server."""

    vocab_size: int
    bos: int | None
    """The id that the model sees before every prompt and sequence, if any. It may be set."""
    kernel: str
    notes: Sequence[str]

    @property
    @abstractmethod
    def context(self) -> int | None:
        """The most tokens that it can read. A prompt and its new tokens may be one longer."""

    @abstractmethod
    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        on_tokens: Callable[[int], None] = lambda count: None,
    ) -> list[Integers]:
        """Each request's new ids, with the stop id if one ended it."""

    def check_requests(self, lengths: Integers, limits: Integers) -> None:
        if limits.min() < 0:
            raise InputError("The limit on new tokens cannot be negative.")
        if lengths.min() == 0:
            raise InputError("The model cannot continue an empty prompt.")

    def check_input(self, sequences: Sequence[Integers], longest: int, most: int | None) -> None:
        """The compiled kernels check no bounds, and nor does every server, so this must."""
        if most and longest > most:
            raise InputError(
                f"The model would have to read {longest:,} tokens, but its context is {most:,}."
            )
        ids = np.concatenate(sequences)
        if len(outside := ids[(ids < 0) | (ids >= self.vocab_size)]):
            raise InputError(
                f"The id {outside[0]:,} is outside the model's vocabulary of {self.vocab_size:,}."
            )


class Generator(BaseGenerator):
    """Owns batching, memory, and the sharing of work between prompts with a common text."""

    def __init__(self, decoder: Decoder, *, memory: int | None = None) -> None:
        """`memory` is the bytes that a batch may take, beside the model's weights."""
        self._decoder, self.device = decoder, decoder.device
        self.vocab_size, self.kernel, self.notes = decoder.vocab_size, decoder.kernel, decoder.notes
        self.bos = decoder.bos
        self._given_memory = memory
        most_rows = _MOST_CPU_ROWS if self.device.type == "cpu" else _MOST_GPU_ROWS
        self._batch_size = BatchSize(most_rows, self.device)

    @property
    def context(self) -> int | None:
        return self._decoder.context and self._decoder.context - (self.bos is not None)

    @property
    def _memory(self) -> int:
        if self._given_memory is not None:
            return self._given_memory
        if self.device.type == "cuda":  # asked each time, as training may have taken some since
            return int(free_memory(self.device) * _CUDA_SHARE)
        return _DEFAULT_MEMORY

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """From now on, use a copy of these weights, which must fit the same architecture."""
        self._decoder.load(weights)

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        on_tokens: Callable[[int], None] = lambda count: None,
        *,
        most_rows: int | None = None,
        done: Mapping[int, Integers] | None = None,
        on_done: Callable[[int, Integers], None] | None = None,
        on_read: Callable[[int], None] = lambda count: None,
    ) -> list[Integers]:
        """Each request's new ids, with the stop id if one ended it.

        The token at position p is drawn with `uniforms(key, p)`, however requests are batched.
        `on_done` is given a request's number and ids, at least once, as soon as they can be kept.
        Passed back as `done`, they are not sampled again, and no other result changes.
        `on_read` counts the tokens of the prompts as they are read.
        """
        if not requests:
            return []
        everything = Batch.of(requests, self.bos)
        ends = everything.length + everything.limit
        self.check_requests(everything.length, everything.limit)
        longest = int(ends.max()) - 1  # the last token is never an input
        self.check_input(everything.texts, longest, self._decoder.context)

        # The longest go first, and the requests of one text stay together.
        text_end = np.zeros(len(everything.texts), np.int64)
        np.maximum.at(text_end, everything.text, ends)
        waiting = np.lexsort((everything.text, -text_end[everything.text]))
        waiting = waiting[everything.limit[waiting] > 0]
        done, nothing = done or {}, np.zeros(0, np.int64)
        results = [done.get(i, nothing) for i in range(len(requests))]
        # Where rounding depends on the batch, only a whole batch can be kept or skipped.
        if is_invariant := self._decoder.is_batch_invariant:
            waiting = waiting[~np.isin(waiting, list(done))]

        def on_end(row: int, ids: Integers) -> None:
            if on_done:
                on_done(int(waiting[row]), ids)

        while len(waiting):
            most = min(self._batch_size.most, most_rows or len(waiting))
            front = everything.take(waiting[:most])
            batches = -(-len(waiting) // self._rows_that_fit(front, sampling))
            rows = -(-len(waiting) // batches)  # even sizes, as a small last batch would be slow
            if not all(i in done for i in waiting[:rows].tolist()):
                early = on_end if on_done and is_invariant else None
                work = partial(self._decode, front, sampling, on_tokens, early, on_read)
                written, rows = self._batch_size.run(work, rows)
                for row, ids in enumerate(written):
                    results[waiting[row]] = ids
                    on_end(row, ids)
            waiting = waiting[rows:]
        return results

    def read(
        self,
        sequences: Sequence[TokenIds],
        parent: TokenIds | None = None,
        shared: TokenIds | None = None,
    ) -> Iterator[Tensor]:
        """Run the model over given sequences, and yield float32 logits [tokens, vocabulary].

        Joined, the chunks are the logits at `sequences[i][shared[i]:]` for each i in turn; those
        at a token predict the token after it. Where `shared[i]` is not 0, the sequence begins with
        that many ids of the earlier sequence `parent[i]`, which shares none itself. Keep a
        parent's children close behind it, and do not sample until the last chunk has been taken.
        """
        passages = passages_of(sequences, parent, shared, self.bos)
        if not passages:
            return
        inputs = [passage.ids for passage in passages]
        self.check_input(inputs, max(map(len, inputs)), self._decoder.context)
        most_tokens: float = _MOST_CPU_READ if self.device.type == "cpu" else _MOST_GPU_READ
        most_tokens = min(most_tokens, self._memory / self._decoder.cache_bytes(1, 1))
        yield from read_in_batches(self._decoder, passages, most_tokens, self._batch_size)

    def rows_in_memory(self, length: int, distinct_tokens: float, sampling: Sampling) -> int:
        """How many rows of that length fit in a batch, if each adds that many distinct tokens."""
        logits = 4 * self.vocab_size * logit_copies(sampling, self.device)
        row = int(self._decoder.cache_bytes(length, distinct_tokens) + logits)
        return max(1, self._memory // row)

    def _rows_that_fit(self, batch: Batch, sampling: Sampling) -> int:
        """How many of the batch's first rows fit in memory together."""
        columns = int((batch.length + batch.limit).max())
        tokens = batch.limit.copy()
        tokens[np.unique(batch.text, return_index=True)[1]] += [len(text) for text in batch.texts]
        totals = np.cumsum(tokens)
        rows = len(totals)
        while (fitting := self.rows_in_memory(columns, totals[rows - 1] / rows, sampling)) < rows:
            rows = fitting
        return rows

    @torch.inference_mode()
    @sdpa_kernel(ATTENTION)
    def _decode(
        self,
        batch: Batch,
        sampling: Sampling,
        on_tokens: Callable[[int], None],
        on_end: Callable[[int, Integers], None] | None,
        on_read: Callable[[int], None],
        rows: int,
    ) -> list[Integers]:
        if rows < len(batch.text):
            batch = batch.take(np.arange(rows))
        try:
            return decode(self._decoder, batch, sampling, on_tokens, on_end, on_read)
        finally:
            self._decoder.release()


def open_generator(
    model: LanguageModel,
    tokens: float,
    *,
    device: str = "auto",
    precision: str = "auto",
    kernel: str = "auto",
    trial: Iterable[TokenIds] = (),
    temperature: float = 1.0,
) -> Generator:
    """A generator that suits a job in which the model reads or writes about `tokens` tokens.

    `trial` is text like the job's. With it, "auto" may take 16-bit arithmetic on the CPU.
    """
    runtime = pick_runtime(2 * model.parameters() * tokens, device, precision, kernel)
    return Generator(fastest_decoder(model, runtime, trial, tokens, temperature))
