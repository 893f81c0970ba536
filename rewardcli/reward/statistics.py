"""What a language model makes of each token of a text, with one pass over each distinct token."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from rewardcli.generation.generator import Generator
from rewardcli.models.weights import NotFiniteError
from rewardcli.progress import Progress, silent
from rewardcli.reward.scorer import Array

# The columns. ENTROPY and VARIANCE are the mean of -log p and the variance of log p, over the
# tokens that the model could have drawn there. RANK counts the likelier tokens.
LOG_P, ENTROPY, VARIANCE, RANK = range(4)
COLUMNS = 4

_LONGEST_WINDOW = 1024
_LONGEST_OVERLAP = 128
# Their keys and values are held at once, at 74 kB a token for GPT-2. On a CPU, more are no faster.
_CPU_TOKENS, _GPU_TOKENS = 1 << 11, 1 << 18
_CPU_LOGITS = 1 << 19  # at once, so that they stay in the processor's cache


@dataclass(kw_only=True)
class TokenStatistics:
    """A text longer than `window` is read in windows that each repeat `overlap` tokens."""

    generator: Generator
    vocab_size: int
    """Of the tokenizer. The model's padding ids take no share of the probability."""
    task: str
    """What the progress bar calls this."""
    window: int
    overlap: int
    _known: list[tuple[bytes, Array]] | None = field(default=None, init=False)  # sorted

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Meanwhile, no text of the first call is read again, and nor is the start of one."""
        self._known = []
        try:
            yield
        finally:
            self._known = None

    def __call__(self, texts: Sequence[Array], progress: Progress = silent) -> list[Array]:
        """[tokens, COLUMNS] for each text. A text's first token has nothing before it: zeros."""
        if (known := self._known) is None:
            return self._read(texts, progress)
        keys = [np.asarray(text, np.int32).tobytes() for text in texts]
        places = (bisect_left(known, key, key=itemgetter(0)) for key in keys)
        found = {
            i: known[at][1][: len(texts[i])]
            for i, at in enumerate(places)
            if at < len(known) and known[at][0].startswith(keys[i])
        }
        new = [i for i in range(len(texts)) if i not in found]
        found |= zip(new, self._read([texts[i] for i in new], progress), strict=True)
        if not known:
            known += sorted(((keys[i], found[i]) for i in new), key=itemgetter(0))
        return [found[i].copy() for i in range(len(texts))]

    def _read(self, texts: Sequence[Array], progress: Progress) -> list[Array]:
        results = [np.zeros((len(text), COLUMNS), np.float32) for text in texts]
        pieces, targets = [], []
        for text, result in zip(texts, results, strict=True):
            known = 1
            while known < len(text):
                start = max(0, known - self.overlap)
                stop = min(start + self.window, len(text))
                pieces.append(np.asarray(text[start:stop], np.int64))
                targets.append(result[known:stop])
                known = stop
        order, trunk, shared = shared_prefixes(pieces)
        # The last common token is read again, since another token follows it.
        shared = np.maximum(shared - 1, 0)
        own = np.array([len(pieces[i]) - 1 for i in order], np.int64) - shared
        done, total = 0, int(own.sum())
        most = _CPU_TOKENS if self.generator.device.type == "cpu" else _GPU_TOKENS
        for first, last in _lots(trunk, own, most):
            lot = [pieces[i] for i in order[first:last]]
            parent, common = trunk[first:last] - first, shared[first:last]
            following = np.concatenate([p[n + 1 :] for p, n in zip(lot, common, strict=True)])
            measured = np.empty((len(following), COLUMNS), np.float32)
            at = 0
            for logits in self.generator.read([piece[:-1] for piece in lot], parent, common):
                stop = at + len(logits)
                measured[at:stop] = self._measure(logits, following[at:stop])
                at = stop
                progress(self.task, done + at, total, "tokens")
            done += at
            parts = np.split(measured, np.cumsum(own[first:last])[:-1])
            for i, part, p, n in zip(order[first:last], parts, parent, common, strict=True):
                whole = np.concatenate([parts[p][:n], part]) if n else part
                targets[i][:] = whole[len(whole) - len(targets[i]) :]
        return results

    def _measure(self, logits: Tensor, tokens: Array) -> Array:
        logits = logits[:, : self.vocab_size]
        following = torch.from_numpy(tokens).to(logits.device)[:, None]
        step = max(1, _CPU_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
        parts = []
        for first in range(0, len(logits), step):
            part = logits[first : first + step]
            # The floor keeps 0 * log 0 at 0 for the ids that a model rules out.
            x = (part - part.amax(-1, keepdim=True)).clamp_(min=-80)
            own, weights = x.gather(1, following[first : first + step]), x.exp()
            total = weights.sum(-1)
            mean = weights.mul_(x).sum(-1) / total
            variance = (weights.mul_(x).sum(-1) / total - mean * mean).clamp(min=0)
            log_p, rank = (own[:, 0] - total.log()).clamp(min=-80), x.gt_(own).sum(-1)
            parts.append(torch.stack([log_p, total.log() - mean, variance, rank], 1))
        measured = torch.cat(parts).cpu().numpy()
        if not np.isfinite(measured).all():
            raise NotFiniteError(f"{self.task} gave logits that hold NaN.", "Check its weights.")
        return measured


def statistics_of(generator: Generator, vocab_size: int, task: str) -> TokenStatistics:
    """With windows as long as the model's context allows, up to a limit that bounds the memory."""
    window = max(2, min(generator.context or _LONGEST_WINDOW, _LONGEST_WINDOW))
    overlap = min(window // 2, _LONGEST_OVERLAP)
    return TokenStatistics(
        generator=generator, vocab_size=vocab_size, task=task, window=window, overlap=overlap
    )


def shared_prefixes(pieces: Sequence[Array]) -> tuple[Array, Array, Array]:
    """An order in which each trunk is followed by the pieces that begin like it.

    For each place in that order: the piece, the place of its trunk, and the tokens that they share.
    A trunk is its own trunk, and shares 0. In sorted order, the prefix that neighbours share rises
    to a peak at a natural block, or at the sample that follows it furthest, so those are trunks.
    """
    count = len(pieces)
    order = np.array(sorted(range(count), key=lambda i: pieces[i].tobytes()), np.int64)
    before = [0] * (count + 2)
    before[1:count] = (_common(pieces[a], pieces[b]) for a, b in pairwise(order))
    peaks = [i for i in range(count) if before[i] < before[i + 1] >= before[i + 2]]
    lengths = {i: len(pieces[order[i]]) for i in peaks}
    trunk, shared = _nearest_trunks(lengths, before)
    # Two samples that begin alike make a peak too. It is not worth reading their block again.
    kept = peaks[:1]
    for peak, end in zip(peaks[1:], [*peaks[2:], count], strict=False):
        common = min(before[kept[-1] + 1 : peak + 1])
        near = slice(kept[-2] if len(kept) > 1 else 0, end)
        saved = (shared[near] - common).clip(min=0)
        old, new = (saved[trunk[near] == i].sum() for i in (kept[-1], peak))
        if min(old, new) >= common:
            kept.append(peak)
        elif new > old:
            kept[-1] = peak
    trunk, shared = _nearest_trunks({i: lengths[i] for i in kept}, before)
    grouped = np.lexsort((shared > 0, trunk))
    return order[grouped], np.argsort(grouped)[trunk[grouped]], shared[grouped]


def _nearest_trunks(lengths: dict[int, int], before: list[int]) -> tuple[Array, Array]:
    """For each sorted piece, the trunk that shares most with it, and how much that is."""
    count = len(before) - 2
    trunk, shared = np.arange(count), np.zeros(count, np.int64)
    for places, side in ((range(count), 0), (reversed(range(count)), 1)):
        nearest, common = 0, 0
        for i in places:
            common = min(common, before[i + side])
            if i in lengths:
                nearest, common = i, lengths[i]
            elif common > shared[i]:
                trunk[i], shared[i] = nearest, common
    return trunk, shared


def _common(a: Array, b: Array) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length


def _lots(trunk: Array, tokens: Array, most: int) -> Iterator[tuple[int, int]]:
    """Ranges of places, of bounded size, that never part a trunk from its pieces."""
    starts = np.flatnonzero(trunk == np.arange(len(trunk)))
    lot = (np.cumsum(tokens) - tokens)[starts] // most
    edges = [*starts[np.unique(lot, return_index=True)[1]].tolist(), len(trunk)]
    return pairwise(edges)
