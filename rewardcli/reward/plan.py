"""Plans a run of `train`: how much its models read and draw, and how long each task will take."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from rewardcli.errors import ConfigurationError
from rewardcli.progress import Progress
from rewardcli.reward.budget import (
    JUDGE_TOKENS,
    LEAST_READ_BLOCKS,
    Budget,
    Reading,
    default_tokens,
    exact_judge_tokens,
    reading_cost,
    sampled_cost,
    training_steps,
    validation_reading,
)
from rewardcli.reward.evaluation import PROBE_PAIRS
from rewardcli.reward.examples import Examples, spread
from rewardcli.reward.inputs import Inputs
from rewardcli.reward.language_models import BASE_TASK, JUDGE_TASK, LanguageModels
from rewardcli.reward.samplers import ROBUSTNESS, Sampler, negatives_beside
from rewardcli.reward.scorer import Array

# Fresh samples cost about this many operations, within these counts: a minute or two on a CPU.
_DRAWING_FLOPS = 5e12
_NEGATIVES_RANGE, _PAIRS_RANGE = (100, 100_000), (100, 1000)
_FRESH_SHARE = 0.25  # of the tokens that the base model may read of train
_BASE_SHARE = 0.5  # of the judge's work, which the base model may spend on blocks beyond its

# Seconds a token on one CPU core. They only weigh the tasks, since those steps watch the clock.
_COUNTING, _STEPPING, _SCORING, _BREAKS = 3e-6, 1e-5, 5e-6, 1e-4
_MOST_BREAK_SECONDS = 5.0
_DRAWN_TO_READ = 2.2  # a drawn token's cost, with its share of the prompt
_CALIBRATED_BLOCKS = 500
_TIMED_TOKENS, _TIMED_SECONDS = (64, 256, 1024, 4096), 0.25
_PLANNED_SHARE, _STEPS_SHARE = 0.85, 0.3  # of --minutes: for all the tasks, and for the steps

Seconds = Mapping[str, float]  # by the name that a task reports its progress under


@dataclass(frozen=True, kw_only=True)
class Plan:
    budget: Budget
    reading: Reading
    negatives: int
    """The most samples to draw for training."""
    untried: Sequence[Sampler]
    pairs: int
    """How many to draw with each of those samplers, which no dataset shows, to test it."""
    fitting: Seconds
    testing: Seconds

    @property
    def seconds(self) -> float:
        return sum(self.fitting.values()) + sum(self.testing.values())

    def as_one_task(self, progress: Progress) -> tuple[Progress, Progress]:
        """Callbacks for fitting and testing, which report their tasks as shares of the run."""
        total, done = max(1, round(1000 * self.seconds)), dict[tuple[int, str], float]()

        def stage(number: int, seconds: Seconds) -> Progress:
            def report(task: str, count: int, of: int, unit: str = "", /) -> None:
                share = seconds.get(task, 0) * count / max(1, of)
                done[number, task] = max(share, done.get((number, task), 0))
                progress("Training", min(total, round(1000 * sum(done.values()))), total)

            return report

        return stage(0, self.fitting), stage(1, self.testing)


class Planner:
    """It times the models on a few rows. Only a plan within a deadline depends on that."""

    def __init__(self, inputs: Inputs, models: LanguageModels, epochs: int | None) -> None:
        self._inputs, self._models, self._epochs = inputs, models, epochs
        natural = inputs.train.natural
        self._per_id = models.judge.tokens_per_id(natural) if models.judge else None
        self._base, self._judge = (
            _seconds_a_token(model, inputs.train) for model in (models.base, models.judge)
        )

    def by_default(self, judge_tokens: int | None, device: torch.device, is_named: bool) -> Plan:
        """With no judge, a base model that `is_named` reads everything."""
        base, judge, train = self._inputs.base, self._inputs.judge, self._inputs.train
        if not (base and judge and self._models.judge and self._per_id):
            tokens = default_tokens(base, device) if base and not is_named else None
            return self._plan(Budget(tokens, judge_tokens or JUDGE_TOKENS))
        if not (judge_tokens or self._models.judge.translation):
            judge_tokens = exact_judge_tokens(judge, train, device)
        judge_tokens = judge_tokens or JUDGE_TOKENS
        return self._plan(self._budget(judge_tokens / self._per_id, judge_tokens))

    def within(self, minutes: float, started: float, judge_tokens: int | None) -> Plan:
        """The most reading that fits, by bisection."""
        deadline, now = started + 60 * minutes, time.monotonic()

        def plan(ids: float) -> Plan:
            budget = self._budget(ids, judge_tokens or JUDGE_TOKENS)
            return self._plan(replace(budget, deadline=deadline), _STEPS_SHARE * (deadline - now))

        low, high, allowed = 1.0, 1e9, _PLANNED_SHARE * (deadline - now)
        if (least := plan(low)).seconds >= allowed:
            work = least.seconds - least.fitting["Training"] - least.fitting["Learning breaks"]
            needed = (now - started + work / (_PLANNED_SHARE - _STEPS_SHARE)) / 60
            raise ConfigurationError(
                f"--minutes {minutes:g} is too short to load and run this reward on this machine.",
                f"Use --minutes {math.ceil(1.2 * needed)} or more.",
                *["Without --judge and with --model none, it is quick, but sees form only."]
                * bool(self._base or self._judge),
            )
        while high > 1.02 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if plan(middle).seconds < allowed else (low, middle)
        return plan(low)

    def _budget(self, ids: float, judge_tokens: int) -> Budget:
        """Each model may read that many of our ids, and a small base model more."""
        base, judge = self._inputs.base, self._inputs.judge
        if judge and self._per_id:
            judge_tokens = min(judge_tokens, math.ceil(ids * self._per_id))
            if base:
                ids = max(ids, _BASE_SHARE * judge_tokens * judge.parameters() / base.parameters())
        return Budget(math.ceil(ids) if self._models.base else None, judge_tokens)

    def _plan(self, budget: Budget, step_seconds: float = math.inf) -> Plan:
        inputs, models, train, val = (
            self._inputs,
            self._models,
            self._inputs.train,
            self._inputs.val,
        )
        reading = Reading.of(train, budget, self._per_id)
        answer = float(np.mean(train.natural.length - train.natural.prompt_length))
        negatives = min(reading.blocks, self._affordable(_NEGATIVES_RANGE, 1))
        # Each block has its natural row, its samples, and about two rows of fresh samples and junk.
        per_block = min(reading.per_block, len(train.samples) / train.blocks)
        tokens = (per_block + 2.75) * train.block_size
        steps, batch = training_steps(
            self._epochs, tokens * reading.blocks, tokens * reading.judged
        )
        base, judged = (
            reading_cost(train, blocks, reading.per_block)
            for blocks in (reading.blocks, reading.judged)
        )
        stepping = _STEPPING * steps * batch
        breaks = min(_MOST_BREAK_SECONDS, _BREAKS * base) if models.base or models.judge else 0
        paced = min(1, step_seconds / (stepping + breaks))
        fitting = {
            **self._drawing(negatives_beside(inputs.samplers), negatives * answer / 2),
            "Counting n-grams": _COUNTING * (train.samples.ids.size + train.natural.ids.size),
            **self._reading(base, judged),
            "Training": paced * stepping,
            "Learning breaks": paced * breaks,
        }

        blocks, per_block = validation_reading(val, budget, self._per_id)
        untried = [s for s in ROBUSTNESS if models.base and s not in inputs.samplers]
        pairs = _PAIRS_RANGE[0] if models.judge else self._affordable(_PAIRS_RANGE, len(ROBUSTNESS))
        if budget.base_tokens:  # half of each answer is drawn, and then read
            fitting_pairs = _FRESH_SHARE * budget.base_tokens / (len(ROBUSTNESS) * answer)
            pairs = min(pairs, max(LEAST_READ_BLOCKS, int(fitting_pairs)))
        pairs = min(pairs, blocks)
        length, fresh = float(val.natural.length.mean()), len(untried) * pairs * answer / 2
        read = blocks * sampled_cost(val, per_block) + min(blocks, PROBE_PAIRS) * answer + fresh
        # Only a text that starts inside a block is new, unless a cut changes the judge's tokens.
        calibrated = min(blocks, _CALIBRATED_BLOCKS) * length
        is_cut = bool(models.judge and models.judge.translation)
        again = 0.25 * (self._base + self._judge) + 0.75 * is_cut * self._judge
        testing = {
            **self._drawing(untried, fresh),
            **self._reading(read, read),
            "Scoring": _SCORING * 2 * read,
            "Calibrating": calibrated * (again + 3 * _SCORING),
        }
        return Plan(
            budget=budget,
            reading=reading,
            negatives=negatives,
            untried=untried,
            pairs=pairs,
            fitting=fitting,
            testing=testing,
        )

    def _drawing(self, samplers: Sequence[Sampler], tokens: float) -> Seconds:
        return {s.task: _DRAWN_TO_READ * self._base * tokens / len(samplers) for s in samplers}

    def _reading(self, base: float, judged: float) -> Seconds:
        return {BASE_TASK: self._base * base, JUDGE_TASK: self._judge * judged}

    def _affordable(self, count_range: tuple[int, int], samplers: int) -> int:
        """How many fresh samples to draw with each of that many samplers."""
        base = self._inputs.base
        flops = base.parameters() * self._inputs.train.block_size if base else 1
        return int(np.clip(_DRAWING_FLOPS / flops / samplers, *count_range))


def _seconds_a_token(model: Callable[[Sequence[Array]], object] | None, train: Examples) -> float:
    """It reads more and more text, until that takes long enough to be timed."""
    if model is None:
        return 0.0
    natural = train.natural
    model([natural.ids[0, :2]])  # the first call also pays for loading
    for tokens in _TIMED_TOKENS:
        chosen = spread(len(natural), math.ceil(tokens / natural.length.mean()))
        rows = [natural.ids[i, : min(tokens, natural.length[i])] for i in chosen]
        began = time.monotonic()
        model(rows)
        if (seconds := time.monotonic() - began) >= _TIMED_SECONDS:
            break
    return seconds / sum(map(len, rows))
