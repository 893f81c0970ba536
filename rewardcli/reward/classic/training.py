"""Trains the classic head on the frozen trunk's last states, which are computed once."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional as F

from rewardcli.errors import ModelError
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.transformer import Transformer
from rewardcli.reward.classic.model import HIDDEN, ClassicModel, new_head
from rewardcli.reward.training import Curve, TrainingJob, train_until_stalled

# The settings of the nanoGPT fork that this recipe comes from.
_BATCH, _EPOCHS, _LEARNING_RATE = 32, 10, 1e-4


def train(job: TrainingJob) -> tuple[ClassicModel, Curve]:
    assert job.base is not None
    examples, epochs, rng, progress = job.examples, job.epochs, job.rng, job.progress
    trunk = _trunk(job.base, job.device)
    head = new_head(trunk.spec.width, HIDDEN)
    model = ClassicModel(block_size=examples.block_size, trunk=trunk, head=head)
    states = model.last_states(list(examples.samples.ids), "Running the base model", progress)
    labels = torch.from_numpy(np.stack([examples.labels, 1 - examples.labels], 1)).float()
    cut = int(np.searchsorted(examples.samples.block, examples.first_held_out))

    def updates() -> Iterator[float]:
        optimizer = torch.optim.Adam(head.parameters(), _LEARNING_RATE)
        while True:
            for rows in torch.split(torch.from_numpy(rng.permutation(cut)), _BATCH):
                optimizer.zero_grad()
                torch.autograd.backward(loss := F.mse_loss(head(states[rows]), labels[rows]))
                optimizer.step()
                yield loss.item()

    @torch.no_grad()
    def held_out_mse() -> float:
        return float(F.mse_loss(head(states[cut:]), labels[cut:]))

    steps = (epochs or _EPOCHS) * math.ceil(cut / _BATCH)
    return model, train_until_stalled(head, updates(), steps, held_out_mse, job)


def _trunk(model: LanguageModel, device: torch.device) -> Transformer:
    """The model as the fork would run it, so that what is measured is what is saved."""
    network = model.network(device)
    if not (isinstance(network, Transformer) and network.spec.is_gpt2_family):
        raise ModelError(
            f"The classic recipe needs a model of GPT-2's design, and {model.name} is not one "
            f"({model.summary}).",
            "Leave out --recipe classic: the default takes any model.",
        )
    return Transformer(replace(network.spec, gelu="none", eps=1e-5), network.weights)
