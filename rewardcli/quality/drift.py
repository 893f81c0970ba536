"""Retokenization drift: rows whose text does not encode back to their ids."""

import numpy as np

from rewardcli.errors import TokenizationError
from rewardcli.quality.check import (
    FEWEST_ROWS,
    Array,
    Check,
    judged,
    percent,
    rate,
    skipped,
    too_few,
)
from rewardcli.quality.excerpt import Excerpt
from rewardcli.tokenization.base import BaseTokenizer

_NAME = "drift"
_TOKENS = 100_000
# Sampling subwords always drifts a little, and a longer row has more places to.
_USUAL_SHARE, _USUAL_TOKENS, _USUAL_AT_MOST = 0.25, 64, 0.9


def drift(sample: Excerpt, tokenizer: BaseTokenizer, rng: np.random.Generator) -> Check:
    if not tokenizer.input_kind == tokenizer.display_kind == "text":
        return skipped(_NAME, "No tokenizer that turns these ids into text is at hand.")
    if len(sample) < FEWEST_ROWS:
        return too_few(_NAME, len(sample), "samples")
    sample = sample.thinned(max(_TOKENS, FEWEST_ROWS * sample.block_size), rng)
    changed = _changed_rows(sample.ids, sample.length, tokenizer)
    sampled = rate(changed, np.ones(len(changed)), sample.block)
    blocks = sample.known_natural
    natural = float(_changed_rows(blocks.ids, blocks.length, tokenizer).mean())
    lengths = max(1.0, sample.block_size / _USUAL_TOKENS)
    usual = min(1 - (1 - _USUAL_SHARE) ** lengths, _USUAL_AT_MOST)
    return judged(
        _NAME,
        sampled.at_least > natural + (1 - natural) * usual,
        f"Decoding and encoding again would change {percent(sampled.value)} of samples, against "
        f"{percent(natural)} of natural passages.",
        "The odd token boundaries give samples away, and a trainer that reads text would see "
        "other data. Train and score on ids.",
        natural=natural,
        sampled=sampled.value,
    )


def _changed_rows(ids: Array, lengths: Array, tokenizer: BaseTokenizer) -> Array:
    return np.array([_changes(row[:n], tokenizer) for row, n in zip(ids, lengths, strict=True)])


def _changes(ids: Array, tokenizer: BaseTokenizer) -> bool:
    try:
        return not np.array_equal(tokenizer.encode_special(tokenizer.decode(ids)), ids)
    except TokenizationError:
        return True
