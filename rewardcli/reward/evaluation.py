"""How good a reward model is, measured on samples that it has not seen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from rewardcli.dataset.negatives import NegativeMaker, Negatives
from rewardcli.dataset.samples import NaturalRows, Samples
from rewardcli.generation.request import keys_of
from rewardcli.metrics import rate, win_shares
from rewardcli.progress import Progress
from rewardcli.reward.budget import Budget, validation_reading
from rewardcli.reward.examples import Examples, spread
from rewardcli.reward.judge import Judge
from rewardcli.reward.percentile import Calibration
from rewardcli.reward.samplers import ROBUSTNESS, Drawer, Sampler
from rewardcli.reward.scorer import Array, JudgedIds, Scorer
from rewardcli.tokenization.base import BaseTokenizer

_LEAST_GAIN = 0.03  # of the constant guess's error
_STANDARD_ERRORS = 2.5
PROBE_PAIRS, _CALIBRATION_ROWS = 200, 2000
_DRAWING_SHARE = 0.4  # of what is left of --minutes, since the samples must also be read
_LEAST_SEEN = 0.7  # a probe's win rate, below which it is nearer to chance than to use


@dataclass(frozen=True, kw_only=True)
class Metrics:
    val_mse: float
    constant_mse: float
    """The error of always guessing the mean label of train."""
    boundary_error: float
    """The mean distance between the predicted and the true K, in tokens."""
    constant_boundary_error: float
    win_rate: float | None
    """How often a natural block outscores its own sample; a tie is half a win. None without
    natural blocks."""
    probes: dict[str, float | None]
    """The same against a `displaced` and an `edited` copy of it. None where none can be made."""
    unseen: tuple[str, ...]
    """The probes whose win rate is near chance."""
    learned: bool
    """Whether the gain over the constant guess is too large to be chance, and worth having."""


@dataclass(frozen=True)
class Evaluation:
    """A reward's scores on validation examples."""

    val: Examples
    scores: Array  # [samples]
    natural_scores: Array  # [blocks]; NaN where the dataset lacks the natural block
    probes: Mapping[str, Array] = field(default_factory=dict)  # [pairs]: natural less its copy
    fresh: Mapping[Sampler, Array] = field(default_factory=dict)  # the same for fresh samples

    def win_rate(self, is_counted: Array | bool = True) -> float | None:
        margins = self.natural_scores[self.val.samples.block] - self.scores
        return _win_rate(margins[is_counted & ~np.isnan(margins)])

    def metrics(self, guess: float) -> Metrics:
        val = self.val
        miss, constant_miss = self.scores - val.labels, guess - val.labels
        gain = rate(constant_miss**2 - miss**2, np.ones(len(miss)), val.samples.block)
        needed = max(_STANDARD_ERRORS * gain.error, _LEAST_GAIN * np.mean(constant_miss**2))
        lengths = val.samples.length - val.samples.prompt_length
        return Metrics(
            val_mse=float(np.mean(miss**2)),
            constant_mse=float(np.mean(constant_miss**2)),
            boundary_error=float(np.mean(np.abs(miss) * lengths)),
            constant_boundary_error=float(np.mean(np.abs(constant_miss) * lengths)),
            win_rate=self.win_rate(),
            probes={kind: _win_rate(margins) for kind, margins in self.probes.items()},
            unseen=tuple(kind for kind, margins in self.probes.items() if _near_chance(margins)),
            learned=bool(gain.value > needed),
        )

    def by_sampler(self, samplers: Sequence[Sampler | None]) -> dict[Sampler, float]:
        """The win rate against the samplers of the datasets, and of the fresh samples."""
        rates = {s: _win_rate(margins) for s, margins in self.fresh.items()}
        for sampler in filter(None, samplers):
            is_its = np.array([other == sampler for other in samplers])[self.val.origin]
            rates[sampler] = self.win_rate(is_its)
        return {s: wins for s in (*ROBUSTNESS, *rates) if (wins := rates.get(s)) is not None}


def evaluate(
    scorer: Scorer,
    val: Examples,
    tokenizer: BaseTokenizer | None,
    progress: Progress,
    fresh: Mapping[Sampler, Negatives] | None = None,
) -> Evaluation:
    """Without a tokenizer, nothing can be edited. The probes are the same for every reward."""
    blocks = np.flatnonzero(val.is_whole)
    probed = blocks[spread(len(blocks), PROBE_PAIRS)]
    maker = NegativeMaker(val.natural.select(probed), tokenizer, val.end_ids)
    copies = {"displaced": maker.displaced(), "edited": maker.edited()}
    fresh = fresh or {}
    lots: list[Samples | Negatives] = [val.samples, *copies.values(), *fresh.values()]
    whole, scores, *others = _scores(scorer, val.natural.select(blocks), lots, progress)
    natural = np.full(val.blocks, np.nan)
    natural[blocks] = whole
    theirs = iter(others)
    probes = {kind: natural[probed[made.row]] - next(theirs) for kind, made in copies.items()}
    drawn = {sampler: natural[made.row] - next(theirs) for sampler, made in fresh.items()}
    return Evaluation(val, scores, natural, probes, drawn)


def calibration_of(
    scorer: Scorer, val: Examples, tokenizer: BaseTokenizer | None, progress: Progress
) -> Calibration | None:
    """On the natural validation rows. The oldest datasets have none."""
    blocks, texts = np.flatnonzero(val.is_whole), []
    natural = val.natural.select(blocks[spread(len(blocks), _CALIBRATION_ROWS)])
    marks = [i for i in (*val.end_ids, tokenizer and tokenizer.end_of_text) if isinstance(i, int)]
    for ids, start, stop in zip(natural.ids, natural.prompt_length, natural.length, strict=True):
        # A user's text is one document, so a block gives a text for each document in it.
        ends = np.flatnonzero(np.isin(ids[:stop], [] if start else marks))
        pieces = (ids[a + 1 : b] for a, b in pairwise([-1, *ends, stop]))
        texts += [[JudgedIds(piece, int(start))] for piece in pieces if len(piece)]
    return Calibration.of(scorer, texts, progress) if texts else None


def within_budget(val: Examples, judge: Judge | None, budget: Budget) -> Examples:
    """Blocks, spread evenly, in which each model reads about its tokens at most."""
    per_id = judge.tokens_per_id(val.natural) if judge else None
    count, most = validation_reading(val, budget, per_id)
    if count < val.blocks or most < math.inf:
        val = val.of_blocks(spread(val.blocks, count))
        block = val.samples.block
        # Each block starts at another of its samples, so that every dataset keeps some.
        place = np.arange(len(block)) - np.searchsorted(block, block) + block
        val = val.of_samples(place % np.bincount(block)[block] < most)
    return val


def fresh_samples(
    val: Examples,
    drawer: Drawer,
    samplers: Sequence[Sampler],
    *,
    pairs: int,
    seed: int,
    budget: Budget,
    progress: Progress,
) -> dict[Sampler, Negatives]:
    """Samples of natural validation blocks, by each sampler that there is time for."""
    blocks = np.flatnonzero(val.is_whole)
    blocks = blocks[spread(len(blocks), pairs)]
    turns = budget.paced(len(samplers) if len(blocks) else 0, _DRAWING_SHARE)
    return {
        s: drawer.draw(val.natural, blocks, s, keys_of(seed, ROBUSTNESS.index(s), blocks), progress)
        for s, _ in zip(samplers, turns, strict=False)
    }


def _scores(
    scorer: Scorer, natural: NaturalRows, others: Sequence[Samples | Negatives], progress: Progress
) -> list[Array]:
    """Of the natural rows, then of each other lot, without prompts or padding.

    They go in one call, so that language models read a row's prefix once for all of its samples.
    """
    lots = [(natural.ids, natural.prompt_length, natural.length)]
    lots += [(lot.ids, lot.spans[:, 0], lot.spans[:, 2]) for lot in others]
    texts = [row[:stop] for ids, _, stops in lots for row, stop in zip(ids, stops, strict=True)]
    scores = scorer.scores(texts, progress, np.concatenate([starts for _, starts, _ in lots]))
    return np.split(scores, np.cumsum([len(ids) for ids, _, _ in lots[:-1]]))


def _near_chance(margins: Array) -> bool:
    wins = _win_rate(margins)
    # At chance, a win rate has a standard error of 1 / (2 sqrt(pairs)).
    return wins is not None and wins < max(_LEAST_SEEN, 0.5 + len(margins) ** -0.5)


def _win_rate(margins: Array) -> float | None:
    return float(win_shares(margins).mean()) if len(margins) else None
