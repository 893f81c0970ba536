"""Rows that no base model would write, but that a policy finds once they are rewarded."""

import numpy as np

from rewardcli.reward.network import SOURCES
from rewardcli.reward.ngrams import Array
from rewardcli.tokenization.base import BaseTokenizer

# Shuffled words are the hardest to tell from natural text, so they get the largest share.
_SHARES = {"loop": 0.15, "run": 0.05, "noise": 0.1, "pieces": 0.1, "words": 0.6}
_SOURCE = {"loop": "loop", "run": "loop", "noise": "noise", "pieces": "shuffle", "words": "shuffle"}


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
    kinds = rng.choice(list(_SHARES), count, p=list(_SHARES.values()))
    for row, cut, kind, is_start in zip(rows, cuts, kinds, np.isin(rows, starts), strict=True):
        if kind == "loop":
            cut = rng.integers(1, n // 2 + 1)
            row[cut:] = np.resize(row[rng.integers(cut) : cut], n - cut)
        elif kind == "run":
            row[cut:] = np.resize(rng.integers(vocab_size, size=rng.integers(1, 4)), n - cut)
        elif kind == "noise":
            row[cut:] = rng.integers(vocab_size, size=n - cut)
        elif kind == "words" and len(starts):
            row[cut:] = _shuffle(row[cut:], is_start[cut:], rng)
        else:
            row[cut:] = _shuffle(row[cut:], rng.random(n - cut) < 1 / rng.integers(1, 4), rng)
    changed = rows != blocks
    sources = np.array([SOURCES.index(_SOURCE[kind]) for kind in kinds])
    return rows, np.where(changed.any(axis=1), changed.argmax(axis=1), n), sources


def _shuffle(ids: Array, is_start: Array, rng: np.random.Generator) -> Array:
    """Cut `ids` before each start, and reorder the pieces."""
    piece = np.cumsum(is_start)
    return ids[np.argsort(rng.permutation(piece[-1] + 1)[piece], kind="stable")]
