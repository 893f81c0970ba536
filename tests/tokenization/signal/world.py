"""Small recordings, and tokenizers fitted on them."""

import numpy as np

from rewardcli import (
    build_tokenizer,
)
from rewardcli.tokenization.meta import read_meta
from rewardcli.tokenization.registry import restore

SMALL = {
    "conv": {"hidden_dim": 16, "conv_out_dim": 24, "T_fixed": 40, "train_steps": 60},
    "processor_based": {},
    "phase_space": {},
}


SIZES = {"imu": 20, "pulse": 8}


def load_saved(folder):
    return restore(read_meta(folder / "meta.json").info())


def waves(patches, samples, channels, seed=0):
    """Each patch of each channel is one of four known shapes; gives (rows, channels) and which."""
    random = np.random.default_rng(seed)
    t = np.arange(samples) / samples
    shapes = np.stack([0 * t - 2, np.sin(2 * np.pi * t), 3 * np.sin(6 * np.pi * t), 2 + t])
    kinds = random.integers(4, size=(patches, channels))
    rows = shapes[kinds].transpose(0, 2, 1).reshape(-1, channels)
    return rows + random.normal(0, 0.01, rows.shape), kinds


def streams(patches=60, seed=0):
    return {"pulse": waves(patches, 8, 1, seed)[0], "imu": waves(patches, 20, 3, seed + 1)[0]}


def batches(recording):
    return {k: v.reshape(2, -1, SIZES[k], v.shape[1]) for k, v in recording.items()}


def fitted(name, inputs, **options):
    tokenizer = build_tokenizer(name, **{"patch_size": 20, **SMALL[name], **options})
    tokenizer.fit(inputs)
    return tokenizer
