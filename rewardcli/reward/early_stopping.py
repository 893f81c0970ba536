"""The training loop of both recipes: steps, checks on held-out blocks, and stopping early."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from rewardcli.errors import ModelError
from rewardcli.progress import Progress

_CHECKS = 20
_PATIENCE = 5  # checks without a new best


@dataclass(frozen=True)
class Curve:
    steps: tuple[int, ...]
    held_out_mse: tuple[float, ...]
    """After each of `steps`; the first is the untrained model's."""
    best_step: int
    planned_steps: int


def train_until_stalled(
    module: nn.Module,
    updates: Iterator[None],
    planned_steps: int,
    held_out_mse: Callable[[], float],
    progress: Progress,
) -> Curve:
    """Advance `updates` until `module` stops improving, and leave it as it was at its best."""
    checks = {math.ceil(planned_steps * i / _CHECKS) for i in range(_CHECKS + 1)}
    steps: list[int] = []
    errors: list[float] = []
    best, weights = 0, module.state_dict()
    for step in range(planned_steps + 1):
        if step:
            next(updates)
        progress("Training", step, planned_steps, "steps")
        if step not in checks:
            continue
        steps.append(step)
        errors.append(held_out_mse())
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
