"""Debug output about any tokenizer. What is particular to one comes from the tokenizer."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from rewardcli.errors import RewardDataPrepError
from rewardcli.hub import HubError
from rewardcli.tokenization.base import BaseTokenizer, IdsLike
from rewardcli.tokenization.ids import IdsTokenizer
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.offsets import common_length
from rewardcli.tokenization.registry import restore

_BARS = "▁▂▃▄▅▆▇█"


def describe(tokenizer: BaseTokenizer) -> dict[str, str]:
    common = {
        "reads": tokenizer.input_kind,
        "vocabulary": f"{tokenizer.vocab_size:,} ids",
        "fingerprint": tokenizer.fingerprint or "not known",
    }
    if tokenizer.block_alignment > 1:
        common["blocks start at"] = f"multiples of {tokenizer.block_alignment} ids"
    return common | tokenizer.details()


def for_display(
    info: TokenizationInfo, options: Mapping[str, str] | None = None
) -> tuple[BaseTokenizer, str | None]:
    """The recorded tokenizer or, if that gives no text, one that shows numbers and the reason."""
    try:
        tokenizer = restore(info, options)
        tokenizer.decode([0])  # some load their files on first use
    except HubError:  # an export or a reward must not lose its text to an outage
        raise
    except RewardDataPrepError as error:
        reason = " ".join(["Ids are shown as numbers.", error.message, *error.hints])
        return IdsTokenizer(info.vocab_size), reason
    if doubt := tokenizer.decoding_doubt:
        return IdsTokenizer(info.vocab_size), f"Ids are shown as numbers. {doubt}"
    return tokenizer, None


def decode_parts(tokenizer: BaseTokenizer, ids: IdsLike, cuts: Sequence[int]) -> list[str]:
    """The decoded `ids`, cut where the tokens at `cuts` begin.

    Decoding the parts alone would break a character that spans two tokens, and drop the space
    that some tokenizers strip from the start of a text.
    """
    whole = tokenizer.decode(ids)
    edges = [0]
    for cut in cuts:
        edges.append(max(edges[-1], common_length(tokenizer.decode(ids[:cut]), whole)))
    return [whole[start:stop] for start, stop in zip(edges, [*edges[1:], None], strict=True)]


def sparkline(values: ArrayLike, width: int) -> str:
    """`values` as exactly `width` bars, from their minimum to their maximum; blanks if none."""
    samples = np.asarray(values, dtype=np.float64).ravel()
    if not len(samples) or width < 1:
        return " " * width
    low, high, middle = samples.min(), samples.max(), np.median(samples)
    if low == high:
        return _BARS[3] * width
    edges = np.arange(width + 1) * len(samples) // width
    bars = []
    for start, stop in pairwise(edges):
        cell = samples[start : max(stop, start + 1)]
        peak = cell[np.abs(cell - middle).argmax()]  # a mean would flatten a fast wave
        bars.append(_BARS[min(int((peak - low) / (high - low) * len(_BARS)), len(_BARS) - 1)])
    return "".join(bars)
