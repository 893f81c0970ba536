"""The old fork's reward model: a frozen transformer, and a small head on its last position."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from rewardcli.files import write_atomically
from rewardcli.models.formats.nanogpt import Checkpoint, read_checkpoint
from rewardcli.models.transformer import HEAD, Transformer
from rewardcli.progress import Progress, silent
from rewardcli.reward.card import Card
from rewardcli.reward.scorer import Array, batches, windows

HIDDEN = 256
_PREFIX = "reward_head."

_BATCH_TOKENS = 4096


@dataclass(kw_only=True)
class ClassicModel:
    block_size: int
    trunk: Transformer
    head: nn.Module

    @classmethod
    def of(cls, checkpoint: Checkpoint, block_size: int, device: torch.device) -> Self:
        weights = {
            name.removeprefix(_PREFIX): weight
            for name, weight in checkpoint.weights.items()
            if name.startswith(_PREFIX)
        }
        with torch.random.fork_rng(devices=[]):  # the caller may be in a seeded training run
            head = new_head(checkpoint.spec.width, len(weights["0.bias"]))
        head.load_state_dict(weights)
        return cls(block_size=block_size, trunk=checkpoint.network(device), head=head)

    @torch.no_grad()
    def last_states(self, pieces: Sequence[Array], task: str, progress: Progress) -> Tensor:
        """[pieces, width]: the trunk's output at the end of each."""
        device = self.trunk.weights["wte.weight"].device
        states = torch.empty(len(pieces), self.trunk.spec.width)
        done, total = 0, sum(map(len, pieces))
        for indices, rows in batches(pieces, _BATCH_TOKENS):
            lengths = torch.tensor([len(pieces[i]) for i in indices])
            features = self.trunk.features(torch.from_numpy(rows).to(device))
            states[indices] = features[torch.arange(len(rows)), lengths - 1].cpu()
            done += int(lengths.sum())
            progress(task, done, total, "tokens")
        return states

    @torch.no_grad()
    def chances(
        self, texts: Sequence[Array], starts: Sequence[int], progress: Progress = silent
    ) -> list[Array]:
        """Every token of a window gets the head's answer for the block that ends with it."""
        result, pieces, targets = [], [], []
        for text, first in zip(texts, starts, strict=True):
            result.append(np.zeros(len(text) - first))
            for start, stop in windows(first, len(text), self.block_size):
                pieces.append(text[max(0, stop - self.block_size) : stop])
                targets.append(result[-1][start - first : stop - first])
        natural = self.head(self.last_states(pieces, "Scoring", progress))[:, 0]
        for target, chance in zip(targets, natural.tolist(), strict=True):
            target[:] = chance
        return result

    def save(self, path: Path) -> None:
        spec = self.trunk.spec
        state = {f"transformer.{n}": self.trunk.weights[n] for n in spec.shapes() if n != HEAD}
        state |= {_PREFIX + name: weight for name, weight in self.head.state_dict().items()}
        if spec.rotary_base:  # a buffer, which the fork's strict loading asks for
            speeds = spec.rotary_base ** -(torch.arange(0, spec.head_width, 2) / spec.head_width)
            for layer in range(spec.layers):
                state[f"transformer.h.{layer}.attn.rotary_emb.inv_freq"] = speeds
        model_args = {
            "n_layer": spec.layers,
            "n_head": spec.heads,
            "n_embd": spec.width,
            "n_hidden": None if spec.hidden == 4 * spec.width else spec.hidden,
            "block_size": spec.context,
            "vocab_size": spec.vocab_size,
            "bias": spec.bias,
            "dropout": 0.0,
            "use_rotary_embeddings": spec.rotary_base is not None,
            "rotary_base": spec.rotary_base or 10000.0,
            "mode": "reward",
            "reward_head_hidden_dim": HIDDEN,
        }
        weights = {name: weight.cpu().clone() for name, weight in state.items()}
        content = io.BytesIO()  # torch would turn a write error into one that names no cause
        torch.save({"model": weights, "model_args": model_args}, content)
        write_atomically(path, content.getvalue())


def load(weights: Path, card: Card, device: torch.device) -> ClassicModel:
    return ClassicModel.of(read_checkpoint(weights), card.block_size, device)


def new_head(width: int, hidden: int) -> nn.Module:
    """Gives (natural, synthetic)."""
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 2), nn.Softmax(-1))
