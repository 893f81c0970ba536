"""One batch of requests, from its prompts to its new tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rewardcli.generation.draw import Sampling, draw
from rewardcli.generation.request import Integers, Keys, Request, uniforms
from rewardcli.models.bos import after_bos
from rewardcli.models.decoders.base import Decoder, Rows
from rewardcli.models.weights import NotFiniteError

_GPU_STEPS_BETWEEN_CHECKS = 8  # looking for stop ids makes the host wait for the device


@dataclass(frozen=True)
class Batch:
    """Requests as arrays. Each prompt is the first `length` ids of one of `texts`."""

    texts: list[Integers]
    text: Integers
    length: Integers
    limit: Integers
    key: Keys
    stops: Integers
    """[requests, most stop ids], padded with -1."""
    hidden: Integers
    """1 where a BOS token was put before the prompt. `length` counts it, but the draws do not."""

    @classmethod
    def of(cls, requests: Sequence[Request], bos: int | None) -> "Batch":
        prompts = [after_bos(np.asarray(r.prompt, np.int64), bos).tobytes() for r in requests]
        length = np.fromiter(map(len, prompts), np.int64) // 8
        # Neighbours are merged first, which is cheap and leaves few texts to sort.
        merged, first_pass = _merge(prompts, range(len(prompts)))
        texts, second_pass = _merge(merged, sorted(range(len(merged)), key=merged.__getitem__))
        text = second_pass[first_pass]
        by_appearance = np.argsort(np.unique(text, return_index=True)[1])

        stops = np.full((len(requests), max(len(request.stops) for request in requests)), -1)
        if stops.size:
            for row, request in zip(stops, requests, strict=True):
                row[: len(request.stops)] = request.stops
        return cls(
            texts=[np.frombuffer(texts[i], np.int64) for i in by_appearance.tolist()],
            text=np.argsort(by_appearance)[text],
            length=length,
            limit=np.array([request.limit for request in requests], np.int64),
            key=np.array([request.key for request in requests], np.uint64),
            stops=stops,
            hidden=length - np.array([len(request.prompt) for request in requests], np.int64),
        )

    def take(self, rows: Integers) -> "Batch":
        used, text = np.unique(self.text[rows], return_inverse=True)
        texts = [self.texts[i] for i in used.tolist()]
        return Batch(
            texts=texts,
            text=text,
            length=self.length[rows],
            limit=self.limit[rows],
            key=self.key[rows],
            stops=self.stops[rows],
            hidden=self.hidden[rows],
        )


def _merge(prompts: list[bytes], order: Sequence[int]) -> tuple[list[bytes], Integers]:
    """Merge each run of prompts that are prefixes of one text. Also returns each prompt's text."""
    texts, text_of = [b""], [0] * len(prompts)
    for i in order:
        prompt = prompts[i]
        if prompt.startswith(texts[-1]):
            texts[-1] = prompt
        elif not texts[-1].startswith(prompt):
            texts.append(prompt)
        text_of[i] = len(texts) - 1
    return texts, np.array(text_of, np.int64)


def decode(
    decoder: Decoder,
    batch: Batch,
    sampling: Sampling,
    on_tokens: Callable[[int], None],
    on_end: Callable[[int, Integers], None] | None = None,
    on_read: Callable[[int], None] = lambda count: None,
) -> list[Integers]:
    """Rows are shifted to end in the same column, so there are as many steps as the largest limit.

    A row joins in the column of its last prompt token. When it finishes early, it swaps places
    with a row at the front, so the rows being stepped are always the slice `first:joined`.
    `on_end` is then given its number and its new ids.
    """
    device, ends = decoder.device, batch.length + batch.limit
    columns = int(ends.max())
    shift = columns - ends if decoder.can_shift else np.zeros_like(ends)
    start, last = batch.length - 1 + shift, ends - 1 + shift
    order = np.argsort(start, kind="stable")  # the request in each place of the batch
    begin, count = int(start[order[0]]), len(order)
    joined_at = np.searchsorted(start[order], np.arange(columns), side="right").tolist()

    texts = np.zeros((len(batch.texts), columns), np.int64)
    for padded, text in zip(texts, batch.texts, strict=True):
        padded[: len(text)] = text[:columns]
    # These are [columns from `begin` on, rows], so that the rows of one step are contiguous.
    known = np.zeros((columns - begin, count), np.int64)
    known[start[order] - begin, np.arange(count)] = texts[batch.text, batch.length - 1][order]
    ids = torch.from_numpy(known).to(device)
    positions = np.arange(begin, columns)[:, None] - (shift + batch.hidden)[order]
    exact = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
    numbers = torch.from_numpy(uniforms(batch.key[order], positions.clip(0))).to(exact).to(device)
    stops = torch.from_numpy(batch.stops[order].T.copy()).to(device)
    has_stopped = torch.zeros(count, dtype=torch.bool, device=device)
    is_sound = torch.ones((), dtype=torch.bool, device=device)
    can_end_early = batch.stops.size > 0 or last.min() < columns - 1
    interval = 1 if device.type == "cpu" else _GPU_STEPS_BETWEEN_CHECKS

    shifts = shift[order] if shift.any() else None
    rows = Rows(batch.text[order], batch.length[order] - 1, shifts, on_read)
    decoder.prefill(torch.from_numpy(texts).to(device), rows)
    first = 0
    for step, column in enumerate(range(begin, columns - 1)):
        joined = joined_at[column]
        if first == joined:
            continue
        live = slice(first, joined)
        logits = decoder.step(ids[step, live], column, first)
        ids[step + 1, live], sound = draw(logits, numbers[step + 1, live], sampling)
        is_sound &= sound
        on_tokens(joined - first)
        if not can_end_early:
            continue
        has_stopped[live] |= (ids[step + 1, live] == stops[:, live]).any(0)
        if (step + 1) % interval:
            continue
        is_done = has_stopped[live].cpu().numpy() | (last[order[live]] <= column + 1)
        done = int(is_done.sum())
        sources = first + np.flatnonzero(~is_done[:done])
        targets = first + done + np.flatnonzero(is_done[done:])
        if len(sources):
            decoder.move(sources, targets)
            here, there = np.concatenate([sources, targets]), np.concatenate([targets, sources])
            order[here] = order[there]
            for table in (ids, numbers, stops, has_stopped):
                table[..., here] = table[..., there]
        if on_end and done and is_sound:
            ended = order[first : first + done]
            theirs = ids[:, first : first + done].cpu().numpy().T
            written = _new_ids(theirs, start[ended] + 1 - begin, batch.take(ended))
            for row, new in zip(ended.tolist(), written, strict=True):
                on_end(row, new.copy())
        first += done

    if not is_sound:
        raise NotFiniteError(
            "The model's logits hold NaN or infinity, so nothing was kept from this batch.",
            "Check its weights. In half precision, try --precision float32.",
        )
    return _new_ids(ids.cpu().numpy().T[np.argsort(order)], start + 1 - begin, batch)


def _new_ids(ids: Integers, first: Integers, batch: Batch) -> list[Integers]:
    """Of each row of `ids`, the part from `first` to the request's limit or its first stop id."""
    ends = first + batch.limit
    for stop in batch.stops.T:
        is_stop = (ids == stop[:, None]) & (np.arange(ids.shape[1]) >= first[:, None])
        ends = np.where(is_stop.any(1), np.minimum(ends, is_stop.argmax(1) + 1), ends)
    return [row[a:b] for row, a, b in zip(ids, first.tolist(), ends.tolist(), strict=True)]
