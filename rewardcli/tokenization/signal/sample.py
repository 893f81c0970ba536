"""Bounds what a tokenizer is fitted on, however long the recordings are."""

from collections.abc import Iterable, Sequence

import numpy as np

from rewardcli.tokenization.signal.codebook import VECTORS_PER_CODE
from rewardcli.tokenization.signal.features import Floats
from rewardcli.tokenization.signal.layout import Layout

FIT_VECTORS = 50_000
FIT_SAMPLES = 1 << 24  # the tighter bound where patches are long


def sample_size(layout: Layout, codebook_size: int) -> int:
    """How many patches to fit on."""
    channels, samples = len(layout.channels), sum(c.patch_size for c in layout.channels)
    ample = max(FIT_VECTORS, 16 * codebook_size) // channels
    least = max(-(-VECTORS_PER_CODE * codebook_size // channels), 16)
    return min(ample, max(least, FIT_SAMPLES // samples))


def sample_patches(recordings: Iterable[Sequence[Floats]], wanted: int) -> list[Floats]:
    """At most `wanted` patches of each channel, drawn from all the recordings in one pass."""
    random = np.random.default_rng(0)
    held: list[Sequence[Floats]] = []  # each a lot number for every patch, then the channels
    count = 0

    def lowest_lots(parts: Sequence[Sequence[Floats]]) -> list[Floats]:
        lots = np.concatenate([part[0] for part in parts])
        kept = np.sort(np.argsort(lots)[:wanted])
        return [np.concatenate(column)[kept] for column in zip(*parts, strict=True)]

    for channels in recordings:
        held.append(lowest_lots([[random.random(len(channels[0])), *channels]]))
        count += len(held[-1][0])
        if count > 2 * wanted:
            held, count = [lowest_lots(held)], wanted
    return [patches.astype(np.float64) for patches in lowest_lots(held)[1:]]
