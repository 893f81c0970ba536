"""One split of one or more datasets in memory: checked, cut to a budget, and grouped by block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from rewardcli.dataset.manifest import RowsRecord
from rewardcli.dataset.reader import Dataset, SplitData
from rewardcli.dataset.samples import NaturalRows, Samples
from rewardcli.errors import DatasetError, command
from rewardcli.reward.scorer import Array

LEAST_BLOCKS = 5
_HELD_OUT_SHARE = 0.1
_PASSAGE_RANGE = (8, 32)  # tokens in a row that two texts must share to count as the same text


@dataclass(frozen=True)
class Examples:
    samples: Samples
    origin: Array
    """[S]: which dataset each sample is from."""
    is_whole: Array
    """[blocks]: whether all of a block's natural row is known."""
    rows: RowsRecord | None = None
    """None when the rows are blocks."""

    @property
    def end_ids(self) -> tuple[int, ...]:
        return tuple(self.rows.end_ids) if self.rows else ()

    @cached_property
    def labels(self) -> Array:
        """[S] natural shares"""
        return self.samples.labels[:, 0].astype(np.float64)

    @property
    def natural(self) -> NaturalRows:
        """For each block, as much of its natural text as is known."""
        return self.samples.known_natural

    @property
    def block_size(self) -> int:
        return self.samples.block_size

    @property
    def blocks(self) -> int:
        return len(self.natural)

    @property
    def first_held_out(self) -> int:
        """Blocks from this one on decide when to stop, and are not trained on."""
        return self.blocks - max(1, round(self.blocks * _HELD_OUT_SHARE))

    @property
    def largest_id(self) -> int:
        return max(int(self.samples.ids.max()), int(self.natural.ids.max()))

    def of_blocks(self, blocks: Array) -> "Examples":
        is_kept = np.isin(self.samples.block, blocks)
        whole = replace(self.samples, natural=self.natural, given_block=self.samples.block)
        return Examples(
            whole.select(is_kept), self.origin[is_kept], self.is_whole[blocks], self.rows
        )


def load_examples(datasets: Sequence[Dataset], split: str, max_tokens: int) -> Examples:
    """Each dataset gets an equal share of `max_tokens`."""
    parts = [_load(dataset, split, max_tokens // len(datasets)) for dataset in datasets]
    records = [dataset.rows for dataset in datasets]
    kinds = [record.kind if record else "blocks" for record in records]
    for dataset, part, kind in zip(datasets, parts, kinds, strict=True):
        if kind != kinds[0]:
            raise DatasetError(
                f"The rows of {dataset.folder} are {kind}, but those of {datasets[0].folder} are "
                f"{kinds[0]}.",
                "One reward learns from one kind of row.",
            )
        if part.block_size != parts[0].block_size:
            raise DatasetError(
                f"The samples of {dataset.folder} have {part.block_size:,} tokens, but those of "
                f"{datasets[0].folder} have {parts[0].block_size:,}.",
                "Prepare all of the datasets with one --block-size.",
            )
    if len(parts) == 1:
        is_whole = np.full(len(parts[0].known_natural), parts[0].natural is not None)
        return Examples(parts[0], np.zeros(len(parts[0]), int), is_whole, records[0])
    end_ids = list(dict.fromkeys(i for record in filter(None, records) for i in record.end_ids))
    rows = records[0] and records[0].model_copy(update={"end_ids": end_ids})
    return replace(_merged(parts), rows=rows)


def without_validation_text(
    train: Examples, val: Examples, datasets: Sequence[Dataset]
) -> Examples:
    """Leaves out the blocks that one dataset trains on and another validates on.

    That happens when they cut a corpus at different places. Text that is in both splits of one
    dataset is the corpus's own repetition, which `inspect` reports.
    """
    cuts = {
        d.manifest.corpus.ids_sha256["val"] if d.manifest and d.manifest.corpus else i
        for i, d in enumerate(datasets)
    }
    if len(cuts) == 1:
        return train
    size = min(train.block_size, int(np.clip(train.block_size // 2, *_PASSAGE_RANGE)))
    trained, is_natural = _passages(train.natural, size)
    validated, is_known = _passages(val.natural, size)
    is_leaked = np.zeros(train.blocks, bool)
    for i in range(len(datasets)):
        is_own = np.isin(np.arange(val.blocks), val.samples.block[val.origin == i])[:, None]
        foreign = np.setdiff1d(validated[is_known & ~is_own], validated[is_known & is_own])
        blocks = np.unique(train.samples.block[train.origin == i])
        is_leaked[blocks] |= (np.isin(trained[blocks], foreign) & is_natural[blocks]).any(axis=1)
    if is_leaked.any() and np.count_nonzero(~is_leaked) < LEAST_BLOCKS:
        raise DatasetError(
            f"{is_leaked.sum():,} of the {train.blocks:,} train blocks are validation text of "
            "another dataset, which leaves too few to train on.",
            "Prepare all of the datasets with the same train and validation splits.",
        )
    return train.of_blocks(np.flatnonzero(~is_leaked)) if is_leaked.any() else train


def spread(total: int, most: int) -> Array:
    """At most `most` of the numbers below `total`, at even steps."""
    count = min(total, most)
    return np.arange(count) * total // max(count, 1)


def _load(dataset: Dataset, name: str, max_tokens: int) -> Samples:
    split = dataset.split(name)
    if not split.samples or split.block_size < 2:
        raise DatasetError(
            f"The {name} split of {dataset.folder} has {split.samples:,} samples of "
            f"{split.block_size:,} tokens. A reward needs samples of 2 or more in both splits.",
            "Prepare it again from a larger corpus, or with a smaller --block-size.",
        )
    chosen = _choose(split, max(max_tokens // split.block_size, 2 * LEAST_BLOCKS))
    samples = split.take(chosen)
    labels = samples.labels[:, 0].astype(np.float64)
    inspect = f"See what else is wrong: {command('inspect', dataset.folder)}"
    if len(bad := np.flatnonzero(~((labels >= 0) & (labels <= 1)))):
        raise DatasetError(
            f"{split.y.path}: sample {chosen[bad[0]]:,} has the label {labels[bad[0]]}, which is "
            "not a share from 0 to 1.",
            inspect,
        )
    largest = max(int(samples.ids.max()), int(samples.known_natural.ids.max()))
    if (info := dataset.tokenization) and largest >= info.vocab_size:
        raise DatasetError(
            f"The {name} split of {dataset.folder} holds id {largest:,}, outside its "
            f"vocabulary ({info}).",
            inspect,
        )
    return samples


def _choose(split: SplitData, most: int) -> Array:
    """The indices of at most `most` samples, spread evenly over the split."""
    if not (split.blocks and split.per_block):
        return spread(split.samples, most)
    # More natural text teaches more than more samples of the same text, so samples give way first.
    each = min(split.per_block, max(2, most // split.blocks))
    blocks = spread(split.blocks, most // each)
    return np.ravel(blocks[:, None] * split.per_block + np.arange(each))


def _merged(parts: Sequence[Samples]) -> Examples:
    """A block that several datasets share becomes one, and blocks stand in the corpus's order."""
    naturals = [part.known_natural for part in parts]
    ids = np.concatenate([natural.ids for natural in naturals])
    length = np.concatenate([natural.length for natural in naturals])
    prompt = np.concatenate([natural.prompt_length for natural in naturals])
    is_whole = np.repeat([part.natural is not None for part in parts], list(map(len, naturals)))
    offset = np.concatenate(
        [np.arange(len(n)) * n.ids.shape[1] if n.offset is None else n.offset for n in naturals]
    )
    _, first, distinct = np.unique(
        np.column_stack([ids, length, prompt]), axis=0, return_index=True, return_inverse=True
    )
    order = np.argsort(offset[first], kind="stable")
    number = np.argsort(order)[distinct]
    firsts = accumulate(map(len, naturals), initial=0)
    block = np.concatenate([number[at + p.block] for at, p in zip(firsts, parts, strict=False)])
    rows = np.argsort(block, kind="stable")
    samples = Samples(
        np.concatenate([part.ids for part in parts])[rows],
        np.concatenate([part.labels for part in parts])[rows],
        NaturalRows(ids, length, offset, prompt).select(first[order]),
        block[rows],
        np.concatenate([part.spans for part in parts])[rows],
    )
    origin = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    return Examples(samples, origin[rows], is_whole[first[order]])


def _passages(natural: NaturalRows, size: int) -> tuple[Array, Array]:
    """A hash of each run of `size` ids [blocks, runs], and whether all of that run is natural."""
    count = natural.ids.shape[1] - size + 1
    hashes = np.zeros((len(natural), count), np.uint64)
    for i in range(size):
        hashes = (hashes ^ (hashes >> 29)) * np.uint64(0x9E3779B97F4A7C15)
        hashes += natural.ids[:, i : i + count].astype(np.uint64) + 1
    return hashes, natural.is_natural[:, size - 1 :]
