"""Finds a break: a place from which fluent text no longer follows from what came before.

Displaced and edited text look natural again a few tokens later, so no evidence piles up against
them as it does against a sample. This network gives instead the odds of a break at each token. It
reads no n-gram counts, in which text that another training row has lent would look familiar.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rewardcli.dataset.samples import between
from rewardcli.reward.boundary.evidence import DESCRIBED, described
from rewardcli.reward.boundary.inference import assess
from rewardcli.reward.boundary.network import COMMON_IDS, SOURCES, CountNet, Features, earlier
from rewardcli.reward.boundary.pool import DISPLACED, EDITED, NATURAL, SAMPLE, Pool
from rewardcli.reward.examples import spread
from rewardcli.reward.language_models import LanguageModels
from rewardcli.reward.scorer import Array
from rewardcli.reward.training import TrainingJob

_WIDTH, _LAYERS = 32, 4
_REPEATS = 3
_BEFORE, _REACH = 2**_LAYERS, 24  # the tokens of a training crop: context, then those that count
_PAIRS, _STEPS, _EPOCHS = 48, 400, 10
_LEARNING_RATE, _DECAY = 1e-2, 0.1
_TIME_SHARE = 0.6  # of what is left of --minutes
_DOUBT = 4.0  # stored weights depend on this and _REACH: a change makes a new format version

_SHIFTS, _HELD_OUT_ROWS = np.linspace(0, -16, 33), 600
_ADDED_ERROR = 5e-4  # what false alarms may add to the error on held-out samples
# An answer is of little use if it goes wrong, even in its last token. So a break spoils a share of
# all of it, and may cost a share of the gain over a constant guess.
_SPOILS, _SPOILT_GAIN, _CONSTANT_ERROR = 0.5, 0.25, 1 / 12
_NO_BREAK = -30.0
_BATCH_TOKENS = 1 << 14


class BreakNet(nn.Module):
    spoils: Tensor  # the share of a window's score that a break anywhere in it takes away

    def __init__(self, models: LanguageModels) -> None:
        super().__init__()
        self.first = nn.Linear(
            DESCRIBED * (bool(models.base) + bool(models.judge)) + _REPEATS, _WIDTH
        )
        self.common = nn.Embedding(COMMON_IDS + 1, _WIDTH)
        self.layers = nn.ModuleList(nn.Linear(2 * _WIDTH, _WIDTH) for _ in range(_LAYERS))
        self.out = nn.Linear(_WIDTH, 1)
        self.register_buffer("spoils", torch.zeros(()))
        nn.init.zeros_(self.common.weight)
        nn.init.constant_(self.out.bias, -4)

    def forward(self, features: Features) -> Tensor:
        """[R, L]: the log-odds of a break at each token, against none in the text."""
        at_least = features.repeats[..., None] > torch.arange(_REPEATS)
        inputs = [described(features.base.float()), described(features.judge.float()), at_least]
        hidden = F.gelu(self.first(torch.cat(inputs, -1)) + self.common(features.common.long()))
        for depth, layer in enumerate(self.layers):
            hidden = hidden + F.gelu(layer(torch.cat([hidden, earlier(hidden, 2**depth)], -1)))
        odds: Tensor = self.out(hidden)[..., 0]
        return odds


def joined(evidence: Tensor, odds: Tensor) -> Tensor:
    """The evidence of the sources and alarms, and then a column of breaks.

    Samples are bland, so beside them a surprising token vouches for a text, and a wrong number
    would raise its score. So a token that looks like a break is doubted in every column.
    """
    return torch.cat([evidence - F.softplus(odds[..., None] + _DOUBT), odds[..., None]], -1)


def excused(odds: Tensor, rows: Array, separators: Array) -> Tensor:
    """The odds with no break where a new document starts, which need not follow from the last."""
    count = np.isin(rows, separators).cumsum(1)
    before = np.pad(count, ((0, 0), (_REACH, 0)))[:, : rows.shape[1]]
    return odds.masked_fill(torch.from_numpy(count > before), _NO_BREAK)


def fit_breaks(
    sources: CountNet, features: Features, pool: Pool, job: TrainingJob
) -> BreakNet | None:
    """None where the pool has no break to learn from."""
    is_trained = pool.block < job.examples.first_held_out
    kinds = [np.flatnonzero(is_trained & (pool.kind == kind)) for kind in (DISPLACED, EDITED)]
    if not (kinds := [rows for rows in kinds if len(rows)]):
        return None
    natural = np.flatnonzero(pool.kind == NATURAL)
    net = BreakNet(job.models)
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=_DECAY)
    steps = min(_STEPS, math.ceil((job.epochs or _EPOCHS) * sum(map(len, kinds)) / _PAIRS))
    for step, done in enumerate(job.budget.paced(steps, _TIME_SHARE)):
        job.progress("Learning breaks", step, steps, "steps")
        broken = np.concatenate([job.rng.choice(rows, _PAIRS // len(kinds)) for rows in kinds])
        own = natural[np.searchsorted(pool.block[natural], pool.block[broken])]
        # Each break is set against its natural row, at the same place and at a random one.
        _, k, stop = pool.spans[broken].T
        anywhere = job.rng.integers(pool.spans[own, 0] - _REACH + 1, pool.spans[own, 2])
        rows, first = np.r_[broken, own, own], np.r_[k, k, anywhere]
        odds = _odds(net, features, pool, rows, first, np.r_[stop, stop, anywhere + _REACH])
        loss = F.softplus(-odds[: len(broken)]).mean() + F.softplus(odds[len(broken) :]).mean()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - done)
        optimizer.step()
    held_out = np.flatnonzero(~is_trained & pool.is_judged & (pool.kind == SAMPLE))
    if not len(held_out):  # all of them passed the check
        return None
    _calibrate(net, sources, features, pool, held_out[spread(len(held_out), _HELD_OUT_ROWS)])
    return net


def _odds(
    net: BreakNet, features: Features, pool: Pool, rows: Array, first: Array, stop: Array
) -> Tensor:
    """[rows]: the log-odds of a break from `first` up to `stop`, within each row's text."""
    first, stop = np.maximum(first, pool.spans[rows, 0]), np.minimum(stop, pool.spans[rows, 2])
    place = (first - _BEFORE).clip(min=0)[:, None] + np.arange(_BEFORE + _REACH)
    index = (rows[:, None], place.clip(max=pool.rows.shape[1] - 1))
    odds: Tensor = net(features.take(*map(torch.from_numpy, index)))
    is_outside = (place < first[:, None]) | (place >= stop[:, None])
    return odds.masked_fill(torch.from_numpy(is_outside), -1e4).logsumexp(1)


@torch.no_grad()
def _calibrate(
    net: BreakNet, sources: CountNet, features: Features, pool: Pool, rows: Array
) -> None:
    """Makes breaks as likely beforehand as the error on those held-out rows allows."""
    size = pool.rows.shape[1]
    batches = torch.split(torch.from_numpy(rows), max(1, _BATCH_TOKENS // size))
    parts = list(map(features.take, batches))
    evidence, odds = (torch.cat(list(map(one, parts))) for one in (sources, net))
    start, k, stop = pool.spans[rows].T

    natural, is_source = (
        odds[torch.from_numpy(between(start, k, size))],
        torch.arange(len(sources.prior)) < len(SOURCES),
    )

    def usual(shift: float) -> Tensor:
        """The mean doubt of a natural token. The sources get it back, or they would drift."""
        return F.softplus(natural + shift + _DOUBT).sum() / max(1, len(natural))

    def scores(shift: float) -> Array:
        both = joined(evidence + usual(shift) * is_source, odds + shift)
        columns = zip(both.numpy(), start, stop, strict=True)
        texts = [values[first:last] for values, first, last in columns]
        found = assess(texts, sources.prior, size, sources.memories, float(net.spoils))
        return np.array([chances.mean() for chances, *_ in found])

    before, allowed = scores(-math.inf), _ADDED_ERROR

    def fits(shift: float) -> bool:
        """The mean squared change stands for the added error, which is too noisy on few rows."""
        return bool(np.mean((scores(shift) - before) ** 2) <= allowed)

    if start.any():
        labels = (k - start) / (stop - start)
        error = float(np.mean((before - labels) ** 2))
        spare = min(_SPOILT_GAIN * (_CONSTANT_ERROR - error), (labels.var() - error) / 2)
        allowed = max(allowed, spare)
        # A weak generator's junk is a certain break at any shift, so there a break must cost less.
        for spoils in (_SPOILS, _SPOILS / 2, 0.0):
            net.spoils.fill_(spoils)
            if fits(_SHIFTS[-1]):
                break
    shift = next(filter(fits, _SHIFTS), _SHIFTS[-1])
    net.out.bias.add_(shift)
    sources.out.bias.add_(usual(shift))
