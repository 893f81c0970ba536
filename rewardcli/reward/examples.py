"""A split of a dataset in memory: checked, cut down to a budget, and grouped by block."""

from dataclasses import dataclass

import numpy as np

from rewardcli.dataset.blocks import infer_blocks, most_natural_rows
from rewardcli.dataset.reader import Dataset, SplitData
from rewardcli.errors import DatasetError, command
from rewardcli.reward.boundary.ngrams import Array

LEAST_BLOCKS = 5
_HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Examples:
    rows: Array  # [S, N] ids
    labels: Array  # [S] natural shares
    boundaries: Array  # [S] each sample's K
    block: Array  # [S] sorted: the block that each sample began as
    natural: Array | None  # [blocks, N]

    @property
    def block_size(self) -> int:
        return int(self.rows.shape[1])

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
        if self.natural is not None:
            return self.natural, np.full(self.blocks, self.block_size)
        longest = most_natural_rows(self.boundaries, self.block)
        return self.rows[longest], self.boundaries[longest]


def load_examples(dataset: Dataset, name: str, max_tokens: int) -> Examples:
    split = dataset.split(name)
    if not split.samples or split.block_size < 2:
        raise DatasetError(
            f"The {name} split of {dataset.folder} has {split.samples:,} samples of "
            f"{split.block_size:,} tokens. Training needs samples of 2 or more in both splits.",
            "Prepare it again from a larger corpus, or with a smaller --block-size.",
        )
    chosen, blocks = _choose(split, max(max_tokens // split.block_size, 2 * LEAST_BLOCKS))
    rows, labels = split.x.map()[chosen], split.y.map()[chosen, 0].astype(np.float64)
    inspect = f"See what else is wrong: {command('inspect', dataset.folder)}"
    if len(bad := np.flatnonzero(~((labels >= 0) & (labels <= 1)))):
        raise DatasetError(
            f"{split.y.path}: sample {chosen[bad[0]]:,} has the label {labels[bad[0]]}, which is "
            "not a share from 0 to 1.",
            inspect,
        )
    k = split.crossovers(labels[:, None])
    if split.natural and blocks is not None:
        block = np.repeat(np.arange(len(blocks)), len(chosen) // len(blocks))
        examples = Examples(rows, labels, k, block, split.natural.map()[blocks])
    else:
        examples = Examples(rows, labels, k, infer_blocks(rows, k), None)
    if (info := dataset.tokenization) and examples.largest_id >= info.vocab_size:
        raise DatasetError(
            f"The {name} split of {dataset.folder} holds id {examples.largest_id:,}, outside its "
            f"vocabulary ({info}).",
            inspect,
        )
    return examples


def _choose(split: SplitData, most: int) -> tuple[Array, Array | None]:
    """At most `most` samples and their blocks, spread evenly over the split."""
    if not (split.natural and split.per_block):
        return _spread(split.samples, most), None
    # More natural text teaches more than more samples of the same text, so samples give way first.
    each = min(split.per_block, max(2, most // split.natural.rows))
    blocks = _spread(split.natural.rows, most // each)
    return (blocks[:, None] * split.per_block + np.arange(each)).ravel(), blocks


def _spread(total: int, most: int) -> Array:
    count = min(total, most)
    return np.arange(count) * total // count
