"""How much work `train` does: the tokens that its language models read, and when it must end."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from rewardcli.models.language_model import LanguageModel
from rewardcli.reward.examples import Examples, spread
from rewardcli.reward.scorer import Array

LEAST_READ_BLOCKS = 20  # of each split
READ_SAMPLES = 2  # of each block, where the base model cannot read them all
BROKEN_BLOCKS, _BROKEN_TOKENS = 1000, 80  # the most that are displaced and edited, and their cost
JUDGE_TOKENS = 150_000
# A judge with the base model's tokenizer gives exact evidence, which leaves little to learn. More
# blocks than these add nothing, as long as enough of them are held out to weigh that evidence.
_ENOUGH_JUDGED, _ENOUGH_HELD_OUT = 220, 60

# A base model that nobody asked for reads train for about this many operations, which is several
# minutes on two CPU cores. A judge reads on past what is enough for the second number. A GPU is
# taken to be this much faster.
_FLOPS, _JUDGE_FLOPS, _GPU_FACTOR = 5e13, 1e13, 50
_LEAST_DEFAULT_TOKENS = 15_000
_TOKENS_A_MINUTE = 400_000  # of samples, which are counted and scored in a small part of it

_BATCH_TOKENS = 4096
_EPOCHS, _STEP_RANGE = 3, (800, 5000)
_MOST_JUDGED_EPOCHS, _FEW_STEPS = 8, 150


@dataclass(frozen=True)
class Budget:
    base_tokens: int | None
    """About how many tokens of train the base model reads. None sets no limit."""
    judge_tokens: int
    deadline: float = math.inf

    def paced(self, count: int, share: float) -> Iterator[float]:
        """Up to `count` turns, within that share of the time left. Each gives the part done."""
        began = now = time.monotonic()
        allowed = share * (self.deadline - began)
        for turn in range(count):
            last, now = now, time.monotonic()
            if now - began + (now - last) >= allowed:
                return
            yield max(turn / count, (now - began) / allowed)


@dataclass(frozen=True)
class Reading:
    """What the language models read of train."""

    blocks: int
    per_block: float
    """The most samples of each."""
    judged: int
    """How many of those blocks the judge reads too."""

    @classmethod
    def of(cls, train: Examples, budget: Budget, per_id: float | None) -> "Reading":
        """`per_id` is the judge's tokens for each of ours. Samples give way before blocks do."""
        blocks, per_block = train.blocks, math.inf
        if budget.base_tokens and budget.base_tokens < reading_cost(train, blocks, per_block):
            per_block = READ_SAMPLES
            blocks = _blocks_within(train, budget.base_tokens, per_block)
        judged = _blocks_within(train, budget.judge_tokens / per_id, per_block) if per_id else 0
        return cls(blocks, per_block, min(blocks, judged))


def reading_cost(train: Examples, blocks: int, per_block: float) -> float:
    """About how many tokens a model reads of that many blocks, with their negatives."""
    each, broken = _block_costs(train, per_block)
    return blocks * each + min(blocks, BROKEN_BLOCKS) * broken


def _blocks_within(train: Examples, tokens: float, per_block: float) -> int:
    each, broken = _block_costs(train, per_block)
    count = max(tokens / (each + broken), (tokens - BROKEN_BLOCKS * broken) / each)
    return min(train.blocks, max(LEAST_READ_BLOCKS, round(count)))


def sampled_cost(examples: Examples, per_block: float) -> float:
    """The distinct tokens of a block and its samples, on average."""
    samples = examples.samples
    count = min(per_block, len(samples) / examples.blocks)
    return float(examples.natural.length.mean() + count * np.mean(samples.length - samples.k))


def _block_costs(train: Examples, per_block: float) -> tuple[float, float]:
    """Of a block with its samples and junk, and of its displaced and edited copies."""
    length, each = float(train.natural.length.mean()), sampled_cost(train, per_block)
    own = length - float(train.natural.prompt_length.mean())
    junk_and_fresh = max(own, (each - length) / 2)
    return each + junk_and_fresh, min(_BROKEN_TOKENS, 2 * own)


def fewer_blocks(train: Examples, blocks: Array, count: int) -> Array:
    """That many of those blocks, spread evenly. Where they are few, a quarter are held-out ones."""
    is_held_out = blocks >= train.first_held_out
    trained, held_out = blocks[~is_held_out], blocks[is_held_out]
    wanted = max(min(count // 4, _ENOUGH_HELD_OUT), math.ceil(count * is_held_out.mean()))
    held_out = held_out[spread(len(held_out), max(wanted, count - len(trained)))]
    return np.concatenate([trained[spread(len(trained), count - len(held_out))], held_out])


def validation_reading(val: Examples, budget: Budget, per_id: float | None) -> tuple[int, float]:
    """How many blocks of validation the models read, and the most samples of each."""
    # Half of what the base model reads of train is negatives that validation lacks.
    tokens = budget.base_tokens / 2 if budget.base_tokens else math.inf
    per_block = READ_SAMPLES if tokens < val.blocks * sampled_cost(val, math.inf) else math.inf
    each = sampled_cost(val, per_block)
    count = max(LEAST_READ_BLOCKS, int(min(val.blocks, tokens / each)))
    if per_id:
        count = min(count, max(2, int(budget.judge_tokens / per_id / each)))
    return min(count, val.blocks), per_block


def default_tokens(model: LanguageModel, device: torch.device) -> int | None:
    """What a model that the user did not name may read. None if that is too little to be of use."""
    tokens = _tokens_for(_FLOPS, model, device)
    return tokens if tokens >= _LEAST_DEFAULT_TOKENS else None


def exact_judge_tokens(judge: LanguageModel, train: Examples, device: torch.device) -> int:
    """The default for a judge that has the base model's tokenizer."""
    enough = math.ceil(reading_cost(train, _ENOUGH_JUDGED, READ_SAMPLES))
    return min(JUDGE_TOKENS, max(enough, _tokens_for(_JUDGE_FLOPS, judge, device)))


def _tokens_for(flops: float, model: LanguageModel, device: torch.device) -> int:
    return int(flops * (1 if device.type == "cpu" else _GPU_FACTOR) / (2 * model.parameters()))


def sample_tokens(max_tokens: int, minutes: float | None) -> int:
    return min(max_tokens, math.ceil(minutes * _TOKENS_A_MINUTE)) if minutes else max_tokens


def training_steps(epochs: int | None, tokens: float, judged: float | None) -> tuple[int, int]:
    """How many steps, and the tokens of each, for rows of that many tokens, some of them judged."""
    if epochs:
        return math.ceil(epochs * tokens / _BATCH_TOKENS), _BATCH_TOKENS
    steps = float(np.clip(_EPOCHS * tokens / _BATCH_TOKENS, *_STEP_RANGE))
    if judged:  # its rows are also in the other half of each batch
        steps = min(steps, 2 * _MOST_JUDGED_EPOCHS / (1 / judged + 1 / tokens) / _BATCH_TOKENS)
    parts = 2 if steps < _FEW_STEPS else 1
    return math.ceil(parts * steps), _BATCH_TOKENS // parts
