"""Teacher-forced reading: the logits of given sequences, streamed in bounded batches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from rewardcli.generation.request import TokenIds
from rewardcli.models.bos import after_bos
from rewardcli.models.decoders.base import ATTENTION, Decoder, Passage
from rewardcli.models.runtime import BatchSize


def passages_of(
    sequences: Sequence[TokenIds], parent: TokenIds | None, shared: TokenIds | None, bos: int | None
) -> list[Passage]:
    passages: list[Passage] = []
    for i, sequence in enumerate(sequences):
        ids = after_bos(np.asarray(sequence, np.int64), bos)
        hidden = len(ids) - len(sequence)
        if parent is None or shared is None or not shared[i]:
            passages.append(Passage(ids, first=hidden))
            continue
        source, count = int(parent[i]), int(shared[i]) + hidden
        if not (
            0 <= source < i
            and not passages[source].shared
            and hidden < count <= len(ids)
            and np.array_equal(ids[:count], passages[source].ids[:count])
        ):
            raise ValueError(
                f"Sequence {i} does not begin with {shared[i]} ids of sequence {source}."
            )
        passages.append(Passage(ids, first=count, parent=source, shared=count))
    return passages


def read_in_batches(
    decoder: Decoder, passages: list[Passage], most_tokens: float, batch_size: BatchSize
) -> Iterator[Tensor]:
    """Each batch has about `most_tokens` distinct tokens. No logit is yielded twice on a retry."""
    ends = np.cumsum([len(passage.ids) - passage.shared for passage in passages])
    done = skip = 0  # the passages that have been yielded, and the positions after those
    chunks: Iterator[Tensor] | None = None

    @torch.inference_mode()
    @sdpa_kernel(ATTENTION)
    def advance(rows: int) -> Tensor | None:
        nonlocal chunks
        running, chunks = chunks, None  # after a failure, start again with fewer rows
        if running is None:
            running = decoder.read(_self_contained(passages, done, done + rows, skip))
        chunk = next(running, None)
        chunks = running if chunk is not None else None
        return chunk

    while True:
        while done < len(passages) and skip >= passages[done].wanted:
            done, skip = done + 1, skip - passages[done].wanted
        if done == len(passages):
            return
        rows = int(np.searchsorted(ends, ends[done] + most_tokens, side="right")) - done
        chunk, _ = batch_size.run(advance, rows)
        if chunk is not None:
            skip += len(chunk)
            yield chunk


def _self_contained(passages: list[Passage], start: int, stop: int, skip: int) -> list[Passage]:
    """Passages `start` to `stop`, less `skip` logits, after what they need of earlier parents."""
    own = passages[start:stop]
    own[0] = replace(own[0], first=own[0].first + skip)
    needed: dict[int, int] = {}
    for passage in own:
        if passage.shared and passage.parent < start:
            needed[passage.parent] = max(needed.get(passage.parent, 0), passage.shared)
    place = {parent: i for i, parent in enumerate([*needed, *range(start, stop)])}
    parents = [Passage(passages[i].ids[:count], first=count) for i, count in needed.items()]
    return parents + [
        replace(passage, parent=place[passage.parent]) if passage.shared else passage
        for passage in own
    ]
