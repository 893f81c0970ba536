"""A healthy dataset that needs no model, to plant faults in.

The natural text is made-up words; the sampled text draws on a longer list of them.
"""

import string
from dataclasses import dataclass

import numpy as np

from rewardcli.dataset import staging
from rewardcli.dataset.manifest import Manifest
from rewardcli.dataset.metadata import Metadata, metadata_name
from rewardcli.dataset.writer import SplitWriter, publish_dataset
from rewardcli.services.inspect import inspect_dataset
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.registry import build_tokenizer

ALPHABET = " " + string.ascii_lowercase + "#"  # the text never holds "#"
INFO = build_tokenizer("char", vocabulary=list(ALPHABET)).info()


@dataclass
class Split:
    natural: np.ndarray
    x: np.ndarray
    k: np.ndarray

    @property
    def truth(self):
        return self.natural.repeat(len(self.x) // max(len(self.natural), 1), axis=0)

    @property
    def is_sampled(self):
        return np.arange(self.x.shape[1]) >= self.k[:, None]

    def resample(self, ids):
        """Put `ids` in the sampled places, and the blocks in the natural ones."""
        self.x = np.where(self.is_sampled, ids, self.truth)


def healthy(blocks=(700, 150), size=64, per_block=4, seed=0):
    rng = np.random.default_rng(seed)
    words = [[*rng.integers(1, 27, rng.integers(2, 8)), 0] for _ in range(1300)]

    def rows(count, known):
        text = [i for w in rng.integers(known, size=count * size // 3 + 1) for i in words[w]]
        return np.array(text[: count * size], np.int64).reshape(count, size)

    splits = {}
    for name, count in zip(("train", "val"), blocks, strict=True):
        samples = count * per_block
        splits[name] = Split(rows(count, 800), rows(samples, 1300), rng.integers(1, size, samples))
        splits[name].resample(splits[name].x)
    return splits


def write(folder, splits=None, info=INFO, **provenance):
    (folder / staging.WORK).mkdir(parents=True)
    records = {}
    for name, split in (splits or healthy((12, 4))).items():
        size, blocks = split.x.shape[1], len(split.natural)
        per_block = len(split.x) // blocks if blocks else 1
        writer = SplitWriter(folder / staging.WORK, name, size, info.vocab_size, per_block)
        y = np.stack([split.k, size - split.k], axis=1) / size
        writer.append(split.x, y, split.natural, np.arange(blocks) * size)
        records[name] = writer.record()
    publish_dataset(folder, Manifest(tokenization=info, splits=records, **provenance))
    return folder


def write_old(folder, splits=None, info=None):
    """As the old script would: version 0, or version 1 with `info`."""
    folder.mkdir(parents=True)
    for name, split in (splits or healthy((12, 4))).items():
        size = split.x.shape[1]
        split.x.astype("<u2").tofile(folder / f"{name}_x.bin")
        y = np.stack([split.k, size - split.k], axis=1) / size
        y.astype("<f4").tofile(folder / f"{name}_y.bin")
        metadata = Metadata(len(split.x), size, "uint16", info)
        (folder / metadata_name(name)).write_bytes(metadata.to_bytes())
    return folder


def old_info(meta_path=None):
    return TokenizationInfo("char", len(ALPHABET), meta_path)


def poke(path, dtype, index, value):
    data = np.fromfile(path, dtype)
    data[index] = value
    data.tofile(path)


def checks(folder, **options):
    return {check.name: check for check in inspect_dataset(folder, **options).checks}


def tripped(found):
    return {name for name, check in found.items() if check.status in ("warn", "fail")}
