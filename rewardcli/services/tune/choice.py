"""What a round records, and how the rounds so far decide the next one's update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rewardcli.quality.verdict import Outcome
from rewardcli.services.tune.job import Job

_LEAST_FALL = 0.003  # of the held-out loss in a round, for it to count as still falling
# A small model cannot learn most of what its judge knows, so the share that would give the mixture
# itself the lowest loss, about a half, makes the model worse.
_JUDGE_SHARE = 0.15


@dataclass(frozen=True, kw_only=True)
class Round:
    """A round's lineage, and how it did on the held-out text."""

    number: int
    parent: int
    """The round whose weights it began with. 0 is the base model."""
    steps: int
    samples: int
    learning_rate: float
    reward_weight: float
    judge_weight: float = 0.0
    """The judge's share of the target, in a round of distillation."""
    why: str = ""
    """Why it took its update. Release 0.2 did not record this or the training time."""
    seconds: float
    training_seconds: float | None = None
    weights_sha256: str
    measures: dict[str, float]
    verdict: Outcome
    """Against the base model."""
    reason: str
    outcome: Literal["best", "continued", "undone"]


class Update(NamedTuple):
    """With neither weight, it is plain fine-tuning."""

    why: str
    reward_weight: float = 0.0
    judge_weight: float = 0.0

    def is_like(self, other: Round) -> bool:
        ours = bool(self.reward_weight), bool(self.judge_weight)
        return ours == (bool(other.reward_weight), bool(other.judge_weight))


def choose(
    job: Job, rounds: Sequence[Round], base_loss: float, fault: Callable[[], str | None] | None
) -> Update:
    """Plain fine-tuning, then distillation, each while the loss falls, and then the reward.

    `fault` says what the reward could mend in the best samples. It is None if no check samples.
    """
    if (given := job.options.reward_weight) is not None:
        return Update("the reward's weight was given", given)
    if not rounds:
        return Update("that is always tried first")
    if rounds[-1].reward_weight:
        return Update(rounds[-1].why or "the run began with it", 1.0)
    *earlier, latest = (r.measures.get("val_loss", math.inf) for r in rounds)
    if latest < (1 - _LEAST_FALL) * min([base_loss, *earlier]):
        share = _JUDGE_SHARE * bool(rounds[-1].judge_weight)
        return Update("the held-out loss was still falling", judge_weight=share)
    if job.can_distil and not any(r.judge_weight for r in rounds):
        why = "the held-out loss had stopped falling, and the judge has the model's tokenizer"
        return Update(why, judge_weight=_JUDGE_SHARE)
    if fault and (found := fault()):
        return Update(f"the held-out loss had stopped falling, and {found}", 1.0)
    why = "the samples had no fault that the reward mends"
    if not fault:
        why = "the checks had no time to look for faults in samples"
    has_helped = any(r.judge_weight and r.outcome == "best" for r in rounds)
    return Update(why, judge_weight=_JUDGE_SHARE * has_helped)
