"""Ways to guess the label without judging the text: give-away ids, and a skewed K."""

import math
from collections.abc import Mapping

import numpy as np

from rewardcli.quality.check import FEWEST_ROWS, Array, Check, percent, too_few
from rewardcli.quality.excerpt import Excerpt
from rewardcli.tokenization.base import BaseTokenizer

# An id is absent, and not just unlucky, if at its sampled rate the natural text would hold it
# this often. Words come in bursts, so this is far above what independent draws would need.
_EXPECTED = 30
_FEWEST_NATURAL = 200
_COMMON = 0.02  # of the rows
_NAMED = 4

_FALSE_ALARMS = 1e-4
_SKEW = 0.03


def shortcuts(sample: Excerpt, tokenizer: BaseTokenizer) -> Check:
    natural = sample.natural_ids
    if len(natural) < _FEWEST_NATURAL:
        return too_few("shortcuts", len(natural), "natural tokens", _FEWEST_NATURAL)
    if (count := int(sample.is_sampled.any(axis=1).sum())) < FEWEST_ROWS:
        return too_few("shortcuts", count, "sampled parts")

    row, sampled = np.nonzero(sample.is_sampled)[0], sample.ids[sample.is_sampled]
    is_foreign = ~np.isin(sampled, natural)
    row, foreign = row[is_foreign], sampled[is_foreign].astype(np.int64)
    ids, index, counts = np.unique(foreign, return_inverse=True, return_counts=True)
    rows_with = np.bincount(np.unique(index * len(sample) + row) // len(sample), minlength=len(ids))
    is_telling = (counts * len(natural) >= _EXPECTED * len(sampled)) & (
        rows_with >= max(_COMMON * len(sample), FEWEST_ROWS / 2)
    )
    telling = ids[is_telling][np.argsort(-rows_with[is_telling], kind="stable")].tolist()
    if not telling:
        finding = "No id is common in the sampled parts and absent from the natural text."
        return Check("shortcuts", "pass", finding, {"ids": [], "share": 0.0})

    share = len(np.unique(row[is_telling[index]])) / len(sample)
    names = ", ".join(_name(token, tokenizer) for token in telling[:_NAMED])
    more = f" and {len(telling) - _NAMED:,} more" if len(telling) > _NAMED else ""
    detail = (
        f"{percent(share)} of samples give themselves away by an id that the natural text lacks: "
        f"{names}{more}. A reward model can spot these and ignore the rest. Use a base model that "
        "was tuned on this corpus, or try --top-k."
    )
    return Check("shortcuts", "warn", detail, {"ids": telling, "share": share})


def _name(token: int, tokenizer: BaseTokenizer) -> str:
    if tokenizer.display_kind == "text" and token < tokenizer.vocab_size:
        return f"{token} ({tokenizer.decode([token])!r})"
    return str(token)


def crossovers(histograms: Mapping[str, Array]) -> Check:
    """Kolmogorov's distance of every split's K from uniform on 1..N-1."""
    large = {name: h for name, h in histograms.items() if h.sum() >= FEWEST_ROWS and len(h) > 2}
    if not large:
        return too_few("crossovers", max(int(h.sum()) for h in histograms.values()), "samples")
    distances = []
    for name, histogram in large.items():
        size, count = len(histogram) - 1, int(histogram.sum())
        even = (np.arange(size + 1) / (size - 1)).clip(max=1)
        seen = np.cumsum(histogram) / count
        k = int(np.abs(seen - even).argmax())
        distances.append(abs(float(seen[k] - even[k])))
        by_chance = math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * count))
        if distances[-1] > max(_SKEW, by_chance):
            detail = (
                f"{percent(seen[k])} of {name} samples have K up to {k}, where an even "
                f"spread has {percent(even[k])}. A reward model can score well by guessing the "
                "common labels. Check how the samples were drawn or filtered."
            )
            return Check("crossovers", "warn", detail, {"distance": distances[-1]})
    finding = f"K is spread evenly from 1 to {size - 1}, so no label is a good guess."
    return Check("crossovers", "pass", finding, {"distance": max(distances)})
