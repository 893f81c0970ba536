import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from helpers import random_gpt, write_bins, write_meta

ALPHABET = "\n abcdefghijklmnopqrstuvwxyz."


@dataclass
class World:
    """A tiny GPT-2 with 29 characters and 35 padding ids, and a corpus for it."""

    gpt: object
    model: Path
    tokenizer: Path
    """The model's folder without its weights."""
    data: Path
    end: int
    """A common character, which the servers take for end-of-text."""
    alphabet: str = ALPHABET

    def flags(self, url, output):
        return ["--model", self.tokenizer, "--server", url, *self._rest(output)]

    def local_flags(self, output):
        return ["--model", self.model, *self._rest(output)]

    def _rest(self, output):
        sizes = ["--block-size", 12, "--max-blocks", 4, "--samples-per-chunk", 4]
        return ["--data", self.data, "--output-dir", output, *sizes]


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("REWARDCLI_SERVER_KEY", raising=False)


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    import torch

    from rewardcli.models.formats.huggingface import write_pretrained

    root = tmp_path_factory.mktemp("served")
    gpt = random_gpt(rows=64, context=32, layers=1, width=32, gelu="tanh")
    (model := root / "model").mkdir()
    write_pretrained(model, gpt)
    write_meta(model / "meta.pkl", ALPHABET)
    ignore = shutil.ignore_patterns("*.safetensors")
    tokenizer = shutil.copytree(model, root / "tokenizer", ignore=ignore)
    ids = np.random.default_rng(0).integers(0, len(ALPHABET), 2000)
    data = write_bins(root / "data", ids[:1000], ids[1000:])
    write_meta(data / "meta.pkl", ALPHABET)
    likeliest = gpt(torch.tensor([[3, 7]]))[0, -1, : len(ALPHABET)].argmax()
    return World(gpt, model, tokenizer, data, int(likeliest))
