"""The old fork's reward model: a frozen transformer, and a small head on its last position."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rewardcli.errors import ModelError
from rewardcli.files import replacing
from rewardcli.models.formats.nanogpt import Checkpoint
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.transformer import HEAD, Transformer
from rewardcli.progress import Progress, silent
from rewardcli.reward.boundary.ngrams import Array
from rewardcli.reward.card import CHECKPOINT
from rewardcli.reward.early_stopping import Curve, train_until_stalled
from rewardcli.reward.examples import Examples
from rewardcli.reward.scorer import batches, windows

# The fork's own settings.
_HIDDEN, _BATCH, _EPOCHS, _LEARNING_RATE = 256, 32, 10, 1e-4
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
            head = _head(checkpoint.spec.width, len(weights["0.bias"]))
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

    def save(self, folder: Path) -> None:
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
            "reward_head_hidden_dim": _HIDDEN,
        }
        weights = {name: weight.cpu().clone() for name, weight in state.items()}
        with replacing(folder / CHECKPOINT) as file:
            torch.save({"model": weights, "model_args": model_args}, file)


def fork_trunk(model: LanguageModel, device: torch.device) -> Transformer:
    """The model as the fork would run it, so that what is measured is what is saved."""
    network = model.network(device)
    if not isinstance(network, Transformer):
        raise ModelError(
            f"The classic recipe needs a model of GPT-2's design, and {model.name} is not one "
            f"({model.summary}).",
            "Leave out --recipe classic: the default takes any model.",
        )
    return Transformer(replace(network.spec, gelu="none", eps=1e-5), network.weights)


def train_classic(
    examples: Examples,
    *,
    trunk: Transformer,
    epochs: int | None,
    rng: np.random.Generator,
    progress: Progress,
) -> tuple[ClassicModel, Curve]:
    head = _head(trunk.spec.width, _HIDDEN)
    model = ClassicModel(block_size=examples.block_size, trunk=trunk, head=head)
    states = model.last_states(list(examples.rows), "Running the base model", progress)
    labels = torch.from_numpy(np.stack([examples.labels, 1 - examples.labels], 1)).float()
    cut = int(np.searchsorted(examples.block, examples.first_held_out))

    def updates() -> Iterator[None]:
        optimizer = torch.optim.Adam(head.parameters(), _LEARNING_RATE)
        while True:
            for rows in torch.split(torch.from_numpy(rng.permutation(cut)), _BATCH):
                optimizer.zero_grad()
                torch.autograd.backward(F.mse_loss(head(states[rows]), labels[rows]))
                optimizer.step()
                yield

    @torch.no_grad()
    def held_out_mse() -> float:
        return float(F.mse_loss(head(states[cut:]), labels[cut:]))

    steps = (epochs or _EPOCHS) * math.ceil(cut / _BATCH)
    return model, train_until_stalled(head, updates(), steps, held_out_mse, progress)


def _head(width: int, hidden: int) -> nn.Module:
    """Gives (natural, synthetic)."""
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 2), nn.Softmax(-1))
