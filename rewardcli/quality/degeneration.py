"""Loops and duplicate samples, each against the natural text's own rate."""

import numpy as np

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
from rewardcli.quality.grams import hashes

_PHRASE_BITS = 45  # about 10 characters or 5 GPT-2 tokens
_ENDING_BITS = 90
_LOOP_MARGIN, _DUPLICATE_MARGIN = 0.10, 0.03  # allowed above twice the natural rate


def loops(sample: Excerpt) -> Check:
    """The share of tokens that end a phrase which their own row has held before."""
    width, size = sample.tokens_for(_PHRASE_BITS), sample.block_size
    if size < 2 * width:
        return skipped("loops", f"Blocks of {size} tokens are too short to hold a loop.")
    if (count := int(sample.is_sampled.any(axis=1).sum())) < FEWEST_ROWS:
        return too_few("loops", count, "sampled parts")

    # Later positions have more to repeat, so natural text is weighed at the sampled positions.
    ids, is_known = sample.known_natural.ids, sample.known_natural.is_natural
    by_position = (_repeats(ids, width) & is_known).sum(axis=0) / is_known.sum(axis=0).clip(1)
    natural = float(np.average(by_position, weights=sample.is_sampled.sum(axis=0)))
    hits = (_repeats(sample.ids, width) & sample.is_sampled).sum(axis=1)
    sampled = rate(hits, sample.length - sample.k, sample.block)
    return judged(
        "loops",
        sampled.at_least > _allowed(natural, _LOOP_MARGIN),
        f"{percent(sampled.value)} of sampled tokens repeat an earlier {width}-token phrase of "
        f"their row, against {percent(natural)} of natural tokens.",
        "A reward model would learn only to spot repetition. Raise --temperature, or loosen "
        "--top-k and --top-p.",
        natural=natural,
        sampled=sampled.value,
    )


def duplicates(sample: Excerpt) -> Check:
    """The share of samples whose sampled ending is that of an earlier one."""
    size = sample.block_size
    width = min(sample.tokens_for(_ENDING_BITS), size // 2)
    if width < sample.tokens_for(_ENDING_BITS / 2):
        return skipped(
            "duplicates", f"Blocks of {size} tokens are short enough to match by chance."
        )
    has_room = sample.length - sample.k >= width
    if has_room.sum() < FEWEST_ROWS:
        return too_few("duplicates", int(has_room.sum()), "long sampled parts")

    ending = sample.length[has_room, None] + np.arange(-width, 0)
    is_copy = _seen_before(np.take_along_axis(sample.ids[has_room], ending, axis=1))
    sampled = rate(is_copy, np.ones(len(is_copy)), sample.block[has_room])
    blocks = sample.known_natural
    natural_copies = _seen_before(blocks.ids[blocks.length >= width, :width])
    natural = float(natural_copies.sum() / max(len(natural_copies), 1))
    return judged(
        "duplicates",
        sampled.at_least > _allowed(natural, _DUPLICATE_MARGIN),
        f"{percent(sampled.value)} of samples end in the same {width} tokens as another, against "
        f"{percent(natural)} of natural passages.",
        "The dataset holds less than its size suggests. Raise --temperature, loosen --top-k and "
        "--top-p, or lower --samples-per-chunk.",
        natural=natural,
        sampled=sampled.value,
    )


def _allowed(natural: float, margin: float) -> float:
    """Twice the natural rate and a margin; but within reach, however repetitive the corpus."""
    return min(2 * natural, (1 + natural) / 2) + margin


def _repeats(ids: Array, width: int) -> Array:
    """[rows, N]: whether the n-gram that ends here also ends earlier in the row."""
    keys = hashes(ids, width)[:, width - 1 :]
    order = np.argsort(keys, axis=1, kind="stable")
    ordered = np.take_along_axis(keys, order, axis=1)
    result = np.zeros(ids.shape, bool)
    np.put_along_axis(result, order[:, 1:] + width - 1, ordered[:, 1:] == ordered[:, :-1], axis=1)
    return result


def _seen_before(passages: Array) -> Array:
    result = np.ones(len(passages), bool)
    result[np.unique(hashes(passages, passages.shape[1])[:, -1], return_index=True)[1]] = False
    return result
