"""The settings of a `tune` run, and the sizes that follow from them and from the model."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from rewardcli.errors import ConfigurationError, check_count
from rewardcli.services.compare_inputs import LEAST_NEW_TOKENS
from rewardcli.services.prepare.config import flag_of

_STEPS = 64  # in a round, where neither --steps nor --minutes says
_RATE_TIMES_WIDTH = 0.025
_LONGEST_BLOCK = 256
_STEP_FLOPS, _CPU_TOKENS, _GPU_TOKENS = 1e11, (256, 1024), 4096


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    rounds: int = 6
    minutes: float | None = None
    """Bounds the whole run. Without `steps`, the rounds fill it."""
    steps: int | None = None
    """In each round."""
    reward_weight: float = 1.0
    """0 is plain fine-tuning."""
    learning_rate: float | None = None
    """None: by the model's width."""
    batch_tokens: int | None = None
    """Of the corpus in a step, and as many again of samples. None: by the model and the device."""
    max_tokens: int | None = None
    """The new tokens of a sample. None: as in `compare`."""

    def __post_init__(self) -> None:
        for name in ("rounds", "steps", "batch_tokens"):
            check_count(name, getattr(self, name))
        check_count("max_tokens", self.max_tokens, LEAST_NEW_TOKENS)
        for name in ("minutes", "reward_weight", "learning_rate"):
            value, may_be_zero = getattr(self, name), name == "reward_weight"
            if value is None and not may_be_zero:
                continue
            is_number = isinstance(value, Real) and math.isfinite(value)
            if not (is_number and (value > 0 or (may_be_zero and value == 0))):
                raise ConfigurationError(
                    f"{flag_of(name)} cannot be {value!r}.",
                    f"Give a number {'from 0 up' if may_be_zero else 'above 0'}.",
                )

    @property
    def steps_in_a_round(self) -> int | None:
        """None if the clock decides."""
        return self.steps or (None if self.minutes else _STEPS)

    def rate_for(self, width: int) -> float:
        """Adam's best rate falls as a model widens."""
        return self.learning_rate or _RATE_TIMES_WIDTH / width

    def tokens_for(self, parameters: int, is_cpu: bool) -> int:
        """On a CPU, a large model gains more from further steps than from larger ones."""
        affordable = int(np.clip(_STEP_FLOPS / (6 * parameters), *_CPU_TOKENS))
        return self.batch_tokens or (affordable if is_cpu else _GPU_TOKENS)


def default_block_size(context: int | None, step_tokens: int) -> int:
    """As much of the context as leaves two rows in a step."""
    return max(2, min(context or _LONGEST_BLOCK, _LONGEST_BLOCK, step_tokens // 2))
