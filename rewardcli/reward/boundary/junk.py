"""Rows that no base model would write, but that a policy finds once they are rewarded."""

import numpy as np

from rewardcli.reward.boundary.network import SOURCES
from rewardcli.reward.scorer import Array
from rewardcli.tokenization.base import BaseTokenizer

# Shuffled words are the hardest to tell from natural text, so they get the largest share.
_KINDS = {  # share, and the source that it teaches
    "phrase": (0.07, "loop"),
    "run": (0.03, "loop"),
    "babble": (0.1, "loop"),
    "stammer": (0.07, "loop"),
    "noise": (0.03, "noise"),
    "pieces": (0.1, "shuffle"),
    "words": (0.35, "shuffle"),
    "refrain": (0.25, "refrain"),
}


def word_starts(tokenizer: BaseTokenizer | None) -> Array:
    """The ids that begin with a space; none where ids are not known to be text."""
    tokens = tokenizer.tokens() if tokenizer and tokenizer.display_kind == "text" else None
    spaces = (b" ", "▁".encode())  # the second is SentencePiece's
    return np.flatnonzero([token.startswith(spaces) for token in tokens or ()])


def make_junk(
    blocks: Array, vocab_size: int, starts: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """A copy of each block [B, N] with its end spoiled, its K, and its index in SOURCES."""
    count, n = blocks.shape
    rows = blocks.copy()
    cuts = np.where(rng.random(count) < 0.5, 1, rng.integers(1, n, count))
    kinds = rng.choice(list(_KINDS), count, p=[share for share, _ in _KINDS.values()])
    starts_of = np.isin(rows, starts) if len(starts) else rng.random(rows.shape) < 1 / 2
    for row, cut, kind, is_start in zip(rows, cuts, kinds, starts_of, strict=True):
        if kind == "pieces":
            is_start = rng.random(n) < 1 / rng.integers(1, 4)
        if kind == "phrase":
            cut = rng.integers(1, n // 2 + 1)
            tail = row[rng.integers(cut) : cut]
        elif kind == "run":
            tail = rng.integers(vocab_size, size=rng.integers(1, 4))
        elif kind == "babble":  # a few neighbouring tokens, in no order
            tail = rng.choice(row[rng.integers(n) :][: rng.integers(2, 12)], n)
        elif kind == "stammer":  # the same with words
            words = _cut(row, is_start)
            first = rng.integers(len(words))
            few = words[first : first + rng.integers(2, 7)]
            tail = np.concatenate([few[i] for i in rng.integers(0, len(few), (n,))])
        elif kind == "refrain":  # one word, again and again, between the others
            words = _cut(row[cut:], is_start[cut:])
            other = rng.integers(count)
            choices = _cut(blocks[other], starts_of[other])
            refrain, share = choices[rng.integers(len(choices))], rng.uniform(0.25, 0.9)
            kept = [words[0], *(word for word in words[1:] if rng.random() < 0.9)]
            tail = np.concatenate(
                [p for w in kept for p in [w, refrain][: 1 + (rng.random() < share)]]
            )
        elif kind == "noise":
            tail = rng.integers(vocab_size, size=n)
        else:
            words = _cut(row[cut:], is_start[cut:])
            tail = np.concatenate([words[i] for i in rng.permutation(len(words))])
        row[cut:] = np.resize(tail, n - cut)
    changed = rows != blocks
    sources = np.array([SOURCES.index(_KINDS[kind][1]) for kind in kinds])
    return rows, np.where(changed.any(axis=1), changed.argmax(axis=1), n), sources


def _cut(ids: Array, is_start: Array) -> list[Array]:
    return np.split(ids, np.flatnonzero(is_start[1:]) + 1)
