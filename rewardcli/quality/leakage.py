"""Validation text that also occurs in train, at any offset."""

import numpy as np

from rewardcli.dataset.reader import SplitData
from rewardcli.progress import Progress
from rewardcli.quality.check import Check, judged, percent, skipped, too_few
from rewardcli.quality.excerpt import Excerpt, draw_rows
from rewardcli.quality.grams import GramSet, NaturalText

_NAME = "leakage"
_PASSAGE_BITS = 200  # about 42 characters or 22 GPT-2 tokens: longer than a stock phrase
_SHORTEST_BITS = 110
_TOKENS = 1 << 19  # of validation text, and of train text at a time
_FEWEST_PASSAGES = 50
_LIMIT = 0.02


def leakage(
    train: SplitData, val: SplitData, sample: Excerpt, rng: np.random.Generator, progress: Progress
) -> Check:
    """A subsample of the validation text is looked for in all of the train text."""
    size = val.block_size
    rows = draw_rows(0, val.natural_rows, _TOKENS // size, -(-1024 // size), rng)
    text = NaturalText.read(val, rows)
    width = min(sample.tokens_for(_PASSAGE_BITS), int(text.depth.max()) * 3 // 4)
    if width < (shortest := sample.tokens_for(_SHORTEST_BITS)):
        return skipped(
            _NAME, f"The natural text is in pieces too short to match by {shortest} tokens."
        )
    passages = text.grams(width)
    if len(passages) < _FEWEST_PASSAGES:
        return too_few(_NAME, len(passages), "validation passages", _FEWEST_PASSAGES)

    wanted = GramSet(passages)
    in_train = np.zeros(len(wanted.keys), bool)
    total, step = train.natural_rows, max(1, _TOKENS // train.block_size)
    overlap = -(-width // train.block_size)  # for passages that span two steps
    for start in range(0, total, step):
        progress("Looking for leakage", start, total)
        rows = np.arange(max(0, start - overlap), min(start + step, total))
        found = wanted.find(NaturalText.read(train, rows).grams(width))
        in_train[found[found >= 0]] = True

    share = float(in_train[wanted.find(passages)].mean())
    return judged(
        _NAME,
        share > _LIMIT,
        f"{percent(share) if share else 'None'} of the validation text also occurs in train, in "
        f"passages of {width} tokens.",
        "Validation scores will look better than they are. Remove repeated text from the corpus, "
        "or split it by document.",
        share=share,
        passage_tokens=width,
    )
