"""What every recipe is given to train on, and the loop that stops when it no longer improves."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import torch
from torch import nn

from rewardcli.errors import ModelError
from rewardcli.metrics import Log
from rewardcli.models.language_model import LanguageModel
from rewardcli.progress import Progress
from rewardcli.reward.budget import Budget, Reading
from rewardcli.reward.examples import Examples
from rewardcli.reward.language_models import LanguageModels
from rewardcli.reward.samplers import Drawer, Sampler
from rewardcli.tokenization.base import BaseTokenizer

_CHECKS = 20
_PATIENCE = 5  # checks without a new best


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    examples: Examples
    samplers: Sequence[Sampler | None]
    """The sampler of each dataset, where that is on record."""
    vocab_size: int
    tokenizer: BaseTokenizer | None
    """None when the ids are all that is known."""
    base: LanguageModel | None
    models: LanguageModels
    """Loaded, for a recipe that reads models."""
    device: torch.device
    drawer: Drawer | None
    most_negatives: int
    """How many samples it may draw from the base model."""
    budget: Budget
    reading: Reading
    epochs: int | None
    rng: np.random.Generator
    progress: Progress
    log: Log


@dataclass(frozen=True)
class Curve:
    steps: tuple[int, ...]
    held_out_mse: tuple[float, ...]
    """After each of `steps`; the first is the untrained model's."""
    best_step: int
    planned_steps: int


def train_until_stalled(
    module: nn.Module,
    updates: Iterator[float],
    planned_steps: int,
    held_out_mse: Callable[[], float],
    job: TrainingJob,
) -> Curve:
    """Advance `updates` until `module` stops improving, and leave it as it was at its best.

    Each update yields its loss. They may end early, when time runs out.
    """
    checks = {math.ceil(planned_steps * i / _CHECKS) for i in range(_CHECKS + 1)}
    steps: list[int] = []
    errors: list[float] = []
    best, weights = 0, module.state_dict()
    losses = chain([None], islice(updates, planned_steps), [None])
    for step, loss in enumerate(losses):
        if step and loss is None:  # the updates have ended, so the last one is checked
            if (step := step - 1) in checks:
                break
            checks.add(step)
        figures = {} if loss is None else {"loss": loss}
        job.progress("Training", step, planned_steps, "steps")
        if step in checks:
            figures["held_out_mse"] = held_out_mse()
        job.log(step, figures)
        if step not in checks:
            continue
        steps.append(step)
        errors.append(figures["held_out_mse"])
        if not math.isfinite(errors[-1]):
            raise ModelError(
                f"The held-out error is {errors[-1]} at step {step:,}.",
                "Check --model for weights that are not finite.",
            )
        if step == 0 or errors[-1] < errors[best]:
            best, weights = len(errors) - 1, copy.deepcopy(module.state_dict())
        elif len(errors) - 1 - best >= _PATIENCE:
            break
    module.load_state_dict(weights)
    return Curve(tuple(steps), tuple(errors), steps[best], planned_steps)
