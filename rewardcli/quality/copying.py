"""Label noise: sampled parts that copy the true continuation, and so are natural after all."""

import numpy as np

from rewardcli.quality.check import FEWEST_ROWS, Check, judged, percent, rate, skipped, too_few
from rewardcli.quality.excerpt import Excerpt

_NAME = "label_noise"
_COPY_BITS = 70  # about 15 characters or 8 GPT-2 tokens: more than a good guess gets right
_SHORTEST_BITS = 35
_LIMIT = 0.05


def label_noise(sample: Excerpt) -> Check:
    if sample.natural is None:
        return skipped(_NAME, "The dataset does not hold the true continuations.")
    size = sample.block_size
    length = min(sample.tokens_for(_COPY_BITS), size // 2)
    if length < sample.tokens_for(_SHORTEST_BITS):
        return skipped(_NAME, f"Blocks of {size} tokens are too short to tell a copy from a guess.")
    has_room = sample.length - sample.k >= length
    if has_room.sum() < FEWEST_ROWS:
        return too_few(_NAME, int(has_room.sum()), "long sampled parts")

    departs = (sample.ids != sample.natural.ids[sample.block]) & sample.is_sampled
    copied = np.where(departs.any(axis=1), departs.argmax(axis=1), sample.length) - sample.k
    copies = rate(copied >= length, has_room, sample.block)
    label_error = float(np.mean(copied / (sample.length - sample.prompt_length).clip(min=1)))
    return judged(
        _NAME,
        copies.at_least > _LIMIT,
        f"{percent(copies.value)} of sampled parts start with {length} or more tokens of the true "
        "continuation.",
        "The base model has memorised this corpus: natural text counts as sampled, and labels are "
        f"{label_error:.3f} too low on average. Use an earlier checkpoint or other text.",
        share=copies.value,
        label_error=label_error,
    )
