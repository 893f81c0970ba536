"""Rows that no base model would write, but that a policy finds once they are rewarded."""

import numpy as np

from rewardcli.dataset.samples import NaturalRows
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
    natural: NaturalRows, vocab_size: int, starts: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """A copy [B, N] of each row with the end of its text spoiled, its K, and its index in SOURCES.

    Each row must have two or more tokens after its prompt.
    """
    count, first, stop = len(natural), natural.prompt_length, natural.length
    rows = natural.ids.copy()
    cuts = np.where(rng.random(count) < 0.5, 1, rng.integers(1, stop - first))
    kinds = rng.choice(list(_KINDS), count, p=[share for share, _ in _KINDS.values()])
    starts_of = np.isin(rows, starts) if len(starts) else rng.random(rows.shape) < 1 / 2

    def text_of(i: int) -> tuple[Array, Array]:
        return natural.ids[i, first[i] : stop[i]], starts_of[i, first[i] : stop[i]]

    for i, (cut, kind) in enumerate(zip(cuts, kinds, strict=True)):
        row, is_start = text_of(i)
        n = len(row)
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
            at = rng.integers(len(words))
            few = words[at : at + rng.integers(2, 7)]
            tail = np.concatenate([few[i] for i in rng.integers(0, len(few), (n,))])
        elif kind == "refrain":  # one word, again and again, between the others
            words = _cut(row[cut:], is_start[cut:])
            choices = _cut(*text_of(int(rng.integers(count))))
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
        rows[i, first[i] + cut : stop[i]] = np.resize(tail, n - cut)
    changed = rows != natural.ids
    sources = np.array([SOURCES.index(_KINDS[kind][1]) for kind in kinds])
    return rows, np.where(changed.any(axis=1), changed.argmax(axis=1), stop), sources


def _cut(ids: Array, is_start: Array) -> list[Array]:
    return np.split(ids, np.flatnonzero(is_start[1:]) + 1)
