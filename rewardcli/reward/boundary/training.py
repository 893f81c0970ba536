"""Trains the default reward model: it learns K, and what follows it, from every row of the pool."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel

from rewardcli.dataset.samples import between
from rewardcli.reward.boundary import ngrams
from rewardcli.reward.boundary.breaks import fit_breaks
from rewardcli.reward.boundary.endings import fit_endings
from rewardcli.reward.boundary.evidence import EvidenceNet
from rewardcli.reward.boundary.inference import boundary_logits, chance_natural, posterior
from rewardcli.reward.boundary.model import BoundaryModel
from rewardcli.reward.boundary.network import (
    COMMON_IDS,
    SAMPLED,
    SOURCES,
    Features,
    read,
    surprise_of,
)
from rewardcli.reward.boundary.pool import JUNK, NATURAL, SAMPLE, Pool, make_pool
from rewardcli.reward.budget import training_steps
from rewardcli.reward.scorer import Array
from rewardcli.reward.training import Curve, TrainingJob, train_until_stalled

_FOLDS = 20
# The shortest n-grams that are kept only if two blocks have them: a little over a word, whether
# tokens are words or characters.
_SHARED_WORDS, _SHARED_CHARACTERS, _MOST_CHARACTERS = 2, 7, 300
_LEAST_USES = 200  # of an id, before it gets an embedding
_ALARM_TOKENS = 100_000
_BATCH_TOKENS = 4096
_CROP_SIZES = (8, 128)
_LEARNING_RATE, _WARM_UP_STEPS = 5e-3, 30
_TIME_SHARE = 0.7  # of what is left of --minutes
_RIDGE = 1.0  # with a judge, on the square of what the networks add to the models' log-ratio
_SCALES = np.geomspace(1 / 8, 1, 10)
_NEARLY = 0.9

# How likely each source is beforehand, beside 1 for the datasets' own samplers together, and how
# likely each alarm's source is to take over at a token. Larger values doubt more natural text.
_NEGATIVE_PRIOR, _JUNK_PRIOR, _ALARM_RATES = 0.02, 0.003, (5e-5, 3e-3, 1e-3)


@dataclass(frozen=True)
class _Rows:
    """Some rows of the pool, ready for the network."""

    features: Features
    spans: Tensor  # [R, 3]: P, K and L
    source: Tensor  # [R]

    def take(self, rows: Array) -> "_Rows":
        index = torch.from_numpy(rows)
        return _Rows(self.features.take(index), self.spans[index], self.source[index])


def train(job: TrainingJob) -> tuple[BoundaryModel, Curve]:
    examples, models, pool = job.examples, job.models, make_pool(job)
    folds = pool.block * min(_FOLDS, examples.blocks) // examples.blocks
    shared = _SHARED_CHARACTERS if job.vocab_size <= _MOST_CHARACTERS else _SHARED_WORDS
    tables, levels = ngrams.count(pool.rows, pool.sides(), pool.block, folds, shared, job.progress)
    common = _common_ids(pool)
    pool, levels = pool.take(pool.is_read), levels[pool.is_read]
    features = Features.of(pool.rows, levels, examples.block_size, common, *_statistics(pool, job))
    rows = _Rows(features, torch.from_numpy(pool.spans), torch.from_numpy(pool.source))
    is_kept = pool.kind <= JUNK
    net, curve = _fit_sources(rows.take(np.flatnonzero(is_kept)), pool.take(is_kept), job)
    end = job.tokenizer.end_of_text if job.tokenizer else None
    model = BoundaryModel(
        block_size=examples.block_size,
        tables=tables,
        common=common,
        separators=np.array([] if examples.rows or end is None else [end], np.int64),
        net=net,
        breaks=fit_breaks(net, features, pool, job),
        models=models,
        rows=examples.rows,
        endings=fit_endings(examples.natural, examples.end_ids) if examples.rows else None,
    )
    return model, curve


def _fit_sources(rows: _Rows, pool: Pool, job: TrainingJob) -> tuple[EvidenceNet, Curve]:
    examples, models, is_judged = job.examples, job.models, pool.is_judged
    orders = rows.features.levels.shape[2]
    net = EvidenceNet(
        orders, len(SOURCES), has_base=bool(models.base), has_judge=bool(models.judge)
    )
    net.prior[:] = _prior(pool, has_model=bool(models.base or models.judge))
    is_trained = pool.block < examples.first_held_out
    is_held_out = ~is_trained & is_judged
    natural = np.flatnonzero(is_trained & is_judged & (pool.kind == NATURAL))
    natural = natural[:: 1 + len(natural) * examples.block_size // _ALARM_TOKENS]
    is_natural = between(pool.spans[natural, 0], pool.spans[natural, 1], examples.block_size)
    net.set_alarms(rows.take(natural).features, torch.from_numpy(is_natural))

    # Half of each batch is from the rows that the judge read, which may be few.
    halves = np.flatnonzero(is_trained), np.flatnonzero(is_trained & is_judged)
    tokens, judged = (len(half) * examples.block_size for half in halves)
    steps, batch = training_steps(job.epochs, tokens, judged if models.judge else None)
    # A score sums a whole row's log-odds, so a small drift in their mean moves it far. Averaging
    # the weights over the last steps keeps that drift out of the checks and the result.
    newest = min(1.0, max(0.02, 10 / steps))
    average = AveragedModel(net, avg_fn=lambda mean, new, _: mean.lerp(new, newest))
    held_out = rows.take(np.flatnonzero(is_held_out))
    curve = train_until_stalled(
        average,
        _updates(net, average, rows, halves, steps, batch, job),
        steps,
        lambda: float(_errors(_evidence(average, held_out), held_out, net.prior)[0].mean()),
        job,
    )
    net.load_state_dict(average.module.state_dict())
    net.rescale(_trust(net, rows.take(np.flatnonzero(is_held_out & (pool.kind == SAMPLE)))))
    return net, curve


def _prior(pool: Pool, has_model: bool) -> Tensor:
    """A source that the pool has no rows of, or an alarm with no model to watch, gets none."""

    def counts(is_counted: Array) -> Array:
        return np.bincount(pool.source[is_counted], minlength=len(SOURCES))

    others = np.where(np.arange(len(SOURCES)) < SAMPLED, _NEGATIVE_PRIOR, _JUNK_PRIOR)
    own = counts(pool.kind == SAMPLE)
    sources = np.maximum(own / own.sum(), others * (counts(pool.kind != NATURAL) > 0))
    return torch.tensor([*sources / sources.sum(), *np.multiply(_ALARM_RATES, [1, 1, has_model])])


def _common_ids(pool: Pool) -> Array:
    is_text = between(pool.spans[:, 0], pool.spans[:, 2], pool.rows.shape[1])
    ids, uses = np.unique(pool.rows[is_text & (pool.kind < JUNK)[:, None]], return_counts=True)
    top = np.argsort(-uses, kind="stable")[:COMMON_IDS]
    return np.sort(ids[top[uses[top] >= _LEAST_USES]]).astype(np.int64)


def _statistics(pool: Pool, job: TrainingJob) -> Iterator[list[Array]]:
    """The base model's and the judge's."""
    for model, is_read in ((job.models.base, True), (job.models.judge, pool.is_judged)):
        texts = [row[:n] for row, n in zip(pool.rows, pool.spans[:, 2] * is_read, strict=True)]
        yield read(model and partial(model, progress=job.progress), texts)


def _updates(
    net: EvidenceNet,
    average: AveragedModel,
    rows: _Rows,
    halves: tuple[Array, Array],
    steps: int,
    batch_tokens: int,
    job: TrainingJob,
) -> Iterator[float]:
    """Each step learns from crops of one random size, so that no length is special."""
    n, rng = rows.features.repeats.shape[1], job.rng
    shortest, longest = (min(size, n) for size in _CROP_SIZES)
    frequency = _frequency(rows.spans[halves[0]], rows.source[halves[0]])
    optimizer = torch.optim.AdamW(net.parameters())
    for step, done in enumerate(job.budget.paced(steps, _TIME_SHARE)):
        size = longest if rng.random() < 0.5 else int(rng.integers(shortest, longest + 1))
        count = -(-min(len(halves[0]), batch_tokens // size) // 2)
        chosen = torch.from_numpy(np.concatenate([rng.choice(half, count) for half in halves]))
        spans = rows.spans[chosen]
        # A crop begins a little before the prompt's end at the earliest, and never passes the row.
        last = (spans[:, 2] - size).clamp(min=0)
        first = torch.minimum((spans[:, 0] - size // 4).clamp(min=0), last)
        start = torch.from_numpy(rng.integers(first.numpy(), last.numpy() + 1))[:, None]
        place = start + torch.arange(size)
        features = rows.features.take(chosen[:, None], place)
        own, ratio = net.learned(features, surprise_of(features.levels))
        is_text = ((place >= spans[:, :1]) & (place < spans[:, 2:]))[..., None]

        # The alarms are left out of the loss, so that each source learns its own evidence in full.
        # With the pool's own spread of K in it, the log-odds need not absorb that spread.
        in_crop = (torch.arange(n + 1) - start).clamp(0, size)
        prior = torch.zeros(len(chosen), size + 1, len(SOURCES)).scatter_add(
            1, in_crop[..., None].expand(-1, -1, len(SOURCES)), _row_prior(spans, frequency, n)
        )
        logits = boundary_logits((own + ratio) * is_text) + prior.log()
        truth = in_crop.gather(1, spans[:, 1:2])[:, 0] * len(SOURCES) + rows.source[chosen]
        loss = F.cross_entropy(logits.flatten(1), truth)
        if net.judge and ratio.any():
            loss = loss + _RIDGE * (own * is_text)[..., 0].square().mean()

        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        share = min((step + 1) / _WARM_UP_STEPS, 1 - done)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * share
        optimizer.step()
        average.update_parameters(net)
        yield loss.item()


def _place(k: Tensor, spans: Tensor) -> Tensor:
    """0 for a boundary at the first place that a row can turn, 2 at its end, and 1 in between."""
    return (k > spans[:, :1].clamp(min=1)).long().masked_fill(k >= spans[:, 2:], 2)


def _frequency(spans: Tensor, source: Tensor) -> Tensor:
    """[3, sources]: how many rows of each source have their boundary at each kind of place."""
    frequency = torch.full((3, len(SOURCES)), 0.1)
    index = (_place(spans[:, 1:2], spans)[:, 0], source)
    return frequency.index_put_(index, torch.tensor(1.0), accumulate=True)


def _row_prior(spans: Tensor, frequency: Tensor, n: int) -> Tensor:
    """[R, n + 1, sources]: each kind of place shares its frequency among its boundaries."""
    k = torch.arange(n + 1).expand(len(spans), -1)
    place, is_possible = _place(k, spans), (k >= spans[:, :1]) & (k <= spans[:, 2:])
    sharing = torch.zeros(len(spans), 3).scatter_add(1, place, is_possible.float()).gather(1, place)
    return frequency[place] * (is_possible / sharing.clamp(min=1))[..., None]


@torch.no_grad()
def _evidence(net: torch.nn.Module, rows: _Rows) -> Tensor:
    """[R, N, sources], moved left so that each row begins after its prompt."""
    count, n = rows.features.repeats.shape
    step = max(1, _BATCH_TOKENS // n)
    parts = [net(rows.features.take(slice(i, i + step))) for i in range(0, count, step)]
    place = rows.spans[:, :1] + torch.arange(n)
    moved = torch.cat(parts)[torch.arange(count)[:, None], place.clamp(max=n - 1)]
    return moved * (place < rows.spans[:, 2:])[..., None]


def _errors(evidence: Tensor, rows: _Rows, prior: Tensor) -> tuple[Tensor, Tensor]:
    """[R] each: the squared error of the natural share, and the surprise at the true K."""
    k, length = (rows.spans[:, i] - rows.spans[:, 0] for i in (1, 2))
    mask, count = torch.arange(evidence.shape[1]) < length[:, None], len(SOURCES)
    boundaries = posterior(evidence[..., :count], prior[:count], mask)
    share = (chance_natural(boundaries).sum(1) - k) / length.clamp(min=1)
    return share.square(), -boundaries.gather(1, k[:, None])[:, 0].clamp(min=1e-9).log()


def _trust(net: EvidenceNet, samples: _Rows) -> float:
    """The factor for all log-odds that best places the boundaries of held-out samples.

    Natural blocks and junk teach something even when the labels say nothing. So this is 0 unless
    the samples alone show a gain of two standard errors over having no evidence. Only
    factors with nearly the best such gain compete, since a few samples can flatter a bold one.
    """
    if not len(samples.source):  # all of them passed the check
        return 0.0
    evidence = _evidence(net, samples)
    errors = [_errors(scale * evidence, samples, net.prior) for scale in (0, *_SCALES)]
    gains = torch.stack([errors[0][0] - squared for squared, _ in errors[1:]])
    sure = gains.mean(1) - 2 * gains.std(1, correction=0) / math.sqrt(gains.shape[1])
    if sure.max() <= 0:
        return 0.0
    surprise = torch.stack([values.mean() for _, values in errors[1:]])
    return float(_SCALES[surprise.masked_fill(sure < _NEARLY * sure.max(), torch.inf).argmin()])
