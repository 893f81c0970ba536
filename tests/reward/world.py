"""A toy language, a poor imitator of it, and datasets and models made from the two."""

import random
from functools import cache
from itertools import pairwise

import numpy as np
import torch

from rewardcli import build_tokenizer
from rewardcli.dataset.manifest import Manifest
from rewardcli.dataset.staging import WORK
from rewardcli.dataset.writer import SplitWriter, publish_dataset
from rewardcli.generation.generator import Generator
from rewardcli.models.transformer import TransformerSpec
from rewardcli.services.train import train_reward

N = 32
ALPHABET = list("\n .abcdefghijklmnopqrstuvwxyz")
TOKENIZER = build_tokenizer("char", vocabulary=ALPHABET)
_SLOTS = [
    ["the", "a", "my", "your", "that"],
    ["old", "young", "proud", "gentle", "wicked", "brave", "poor", "merry"],
    ["king", "queen", "knight", "fool", "friar", "nurse", "ghost", "duke"],
    ["loves", "fears", "follows", "mocks", "serves", "blames", "seeks"],
    ["gold.", "wine.", "honour.", "peace.", "music.", "justice.", "sleep."],
]


def prose(length, seed=0):
    rng = random.Random(seed)
    words = [rng.choice(slot) for _ in range(length // 15 + 1) for slot in _SLOTS]
    return " ".join(words)[:length]


@cache
def _followers():
    text = prose(5000, "imitator")
    return {c: [b for a, b in pairwise(text) if a == c] for c in set(text)}


def imitate(prefix, length, seed=0):
    """`prefix`, continued by a model that sees one character back."""
    rng = random.Random(seed)
    while len(prefix) < length:
        prefix += rng.choice(_followers()[prefix[-1]])
    return prefix


def encode(text):
    return TOKENIZER.encode(text).astype(np.int64)


def make_split(blocks, seed, per_block=2, n=N):
    """Rows, labels and natural blocks."""
    text, rng = prose(blocks * n, seed), random.Random(seed)
    natural = [text[i : i + n] for i in range(0, len(text), n)]
    cuts = [(block, rng.randrange(1, n)) for block in natural for _ in range(per_block)]
    rows = [encode(imitate(block[:k], n, rng.random())) for block, k in cuts]
    labels = [[k / n, 1 - k / n] for _, k in cuts]
    return np.array(rows), np.array(labels), np.array([encode(block) for block in natural])


def write_dataset(folder, blocks=60, per_block=2, n=N, info=None, relabel=None):
    """`relabel` maps the toy language's ids to others."""
    info = info or TOKENIZER.info()
    (folder / WORK).mkdir(parents=True)
    records = {}
    for seed, (split, count) in enumerate([("train", blocks), ("val", max(blocks // 4, 1))]):
        rows, labels, natural = make_split(count, seed, per_block, n)
        if relabel is not None:
            rows, natural = relabel[rows], relabel[natural]
        writer = SplitWriter(folder / WORK, split, n, info.vocab_size, per_block)
        writer.append(rows, labels, natural, np.arange(count) * n)
        records[split] = writer.record()
    publish_dataset(folder, Manifest(tokenization=info, splits=records))
    return folder


def write_checkpoint(path, rows=None, context=N, rotary=False):
    """A nanoGPT checkpoint with random weights."""
    rows = rows or len(ALPHABET)
    sizes = {
        "layers": 1,
        "heads": 2,
        "width": 16,
        "hidden": 64,
        "vocab_size": rows,
        "context": context,
    }
    spec = TransformerSpec(**sizes, rotary_base=10000.0 if rotary else None)
    generator = torch.Generator().manual_seed(0)
    state = {
        name if name.startswith("lm_head") else f"transformer.{name}": 0.4
        * torch.randn(shape, generator=generator)
        for name, shape in spec.shapes().items()
    }
    args = {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": rows, "block_size": context}
    torch.save({"model": state, "model_args": args | {"use_rotary_embeddings": rotary}}, path)
    return path


def train(dataset, folder, **settings):
    return train_reward(dataset, folder, **{"epochs": 1} | settings)


def trained(tmp_path_factory):
    """The result of one good training run, shared by every test that only reads it."""
    return _train_once(tmp_path_factory.getbasetemp() / "trained-reward")


@cache
def _train_once(folder):
    return train(write_dataset(folder / "data", blocks=600), folder / "reward", epochs=10)


def tokens_read(monkeypatch):
    """A list that gets the size of each chunk of logits that any model reads from now on."""
    read, counts = Generator.read, []

    def counting(self, *arguments):
        for logits in read(self, *arguments):
            counts.append(len(logits))
            yield logits

    monkeypatch.setattr(Generator, "read", counting)
    return counts
