"""A split of a dataset in memory: checked, cut down to a budget, and grouped by block."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rewardcli.dataset.reader import Dataset, SplitData
from rewardcli.dataset.samples import Samples
from rewardcli.errors import DatasetError, command
from rewardcli.reward.scorer import Array

LEAST_BLOCKS = 5
_HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Examples:
    samples: Samples

    @property
    def rows(self) -> Array:
        """[S, N] ids"""
        return self.samples.ids

    @cached_property
    def labels(self) -> Array:
        """[S] natural shares"""
        return self.samples.labels[:, 0].astype(np.float64)

    @property
    def boundaries(self) -> Array:
        """[S] each sample's K"""
        return self.samples.k

    @property
    def block(self) -> Array:
        """[S] sorted: the block that each sample began as"""
        return self.samples.block

    @property
    def natural(self) -> Array | None:
        """[blocks, N]"""
        return None if self.samples.natural is None else self.samples.natural.ids

    @property
    def block_size(self) -> int:
        return self.samples.block_size

    @property
    def blocks(self) -> int:
        return int(self.block[-1]) + 1

    @property
    def first_held_out(self) -> int:
        """Blocks from this one on decide when to stop, and are not trained on."""
        return self.blocks - max(1, round(self.blocks * _HELD_OUT_SHARE))

    @property
    def largest_id(self) -> int:
        return max(int(ids.max()) for ids in (self.rows, self.natural) if ids is not None)

    def most_natural(self) -> tuple[Array, Array]:
        """For each block, the row that holds the most of it, and how many tokens that is."""
        known = self.samples.known_natural
        return known.ids, known.length


def load_examples(dataset: Dataset, name: str, max_tokens: int) -> Examples:
    split = dataset.split(name)
    if not split.samples or split.block_size < 2:
        raise DatasetError(
            f"The {name} split of {dataset.folder} has {split.samples:,} samples of "
            f"{split.block_size:,} tokens. Training needs samples of 2 or more in both splits.",
            "Prepare it again from a larger corpus, or with a smaller --block-size.",
        )
    chosen = _choose(split, max(max_tokens // split.block_size, 2 * LEAST_BLOCKS))
    examples = Examples(split.take(chosen))
    labels = examples.labels
    inspect = f"See what else is wrong: {command('inspect', dataset.folder)}"
    if len(bad := np.flatnonzero(~((labels >= 0) & (labels <= 1)))):
        raise DatasetError(
            f"{split.y.path}: sample {chosen[bad[0]]:,} has the label {labels[bad[0]]}, which is "
            "not a share from 0 to 1.",
            inspect,
        )
    if (info := dataset.tokenization) and examples.largest_id >= info.vocab_size:
        raise DatasetError(
            f"The {name} split of {dataset.folder} holds id {examples.largest_id:,}, outside its "
            f"vocabulary ({info}).",
            inspect,
        )
    return examples


def _choose(split: SplitData, most: int) -> Array:
    """The indices of at most `most` samples, spread evenly over the split."""
    if not (split.blocks and split.per_block):
        return _spread(split.samples, most)
    # More natural text teaches more than more samples of the same text, so samples give way first.
    each = min(split.per_block, max(2, most // split.blocks))
    blocks = _spread(split.blocks, most // each)
    return np.ravel(blocks[:, None] * split.per_block + np.arange(each))


def _spread(total: int, most: int) -> Array:
    count = min(total, most)
    return np.arange(count) * total // count
