"""Trains the default reward model on samples, their natural blocks, and junk made from those."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel

from rewardcli.reward.boundary import ngrams
from rewardcli.reward.boundary.junk import make_junk, word_starts
from rewardcli.reward.boundary.likelihood import FEATURES, Likelihood
from rewardcli.reward.boundary.model import BoundaryModel
from rewardcli.reward.boundary.network import (
    COMMON_IDS,
    LEARNED,
    EvidenceNet,
    Features,
    boundary_logits,
    chance_natural,
)
from rewardcli.reward.examples import Examples
from rewardcli.reward.scorer import Array
from rewardcli.reward.training import Curve, TrainingJob, train_until_stalled

_FOLDS = 20
_JUNK_PER_SAMPLE = 0.375
_LEAST_USES = 200  # of an id, before it gets an embedding
_LIMIT_TOKENS = 100_000
_BATCH_TOKENS = 4096
_CROP_SIZES = (8, 128)
_EPOCHS, _STEP_RANGE = 3, (800, 5000)
_LEARNING_RATE, _WARM_UP_STEPS = 5e-3, 30
_SCALES = (0.0, *np.geomspace(1 / 8, 1, 7))

_SAMPLE, _NATURAL, _JUNK = range(3)


@dataclass(frozen=True)
class _Pool:
    """All rows, in block order."""

    rows: Array  # [R, N]
    k: Array  # [R] natural tokens
    kind: Array  # [R]
    source: Array  # [R] of what follows the natural tokens, as an index in SOURCES
    block: Array  # [R]

    def sides(self) -> Array:
        """[R, N, 2]: the tokens that count as natural text, each once, and as sampled text."""
        is_natural = np.arange(self.rows.shape[1]) < self.k[:, None]
        kind = self.kind[:, None]
        return np.stack([is_natural & (kind == _NATURAL), ~is_natural & (kind == _SAMPLE)], -1)


def train(job: TrainingJob) -> tuple[BoundaryModel, Curve]:
    examples, epochs, rng, progress = job.examples, job.epochs, job.rng, job.progress
    n = examples.block_size
    likelihood = Likelihood(job.base, job.vocab_size, n, job.device) if job.base else None
    pool = _pool(examples, job.vocab_size, word_starts(job.tokenizer), rng)
    folds = pool.block * min(_FOLDS, examples.blocks) // examples.blocks
    tables, levels = ngrams.count(pool.rows, pool.sides(), folds, progress)
    model = BoundaryModel(
        block_size=n,
        tables=tables,
        common=_common_ids(pool.rows[pool.kind != _JUNK]),
        net=EvidenceNet(len(tables), FEATURES if likelihood else 0),
        likelihood=likelihood,
    )
    features = model.features(pool.rows, levels, progress)

    cut = int(np.searchsorted(pool.block, examples.first_held_out))
    train, held_out = features.take(slice(cut)), features.take(slice(cut, None))
    k, source = torch.from_numpy(pool.k), torch.from_numpy(pool.source)
    natural = np.flatnonzero(pool.kind[:cut] == _NATURAL)
    natural = natural[:: 1 + len(natural) * n // _LIMIT_TOKENS]
    model.net.set_limits(train.take(torch.from_numpy(natural)), k[natural])
    steps = math.ceil((epochs or _EPOCHS) * cut * n / _BATCH_TOKENS)
    if epochs is None:
        steps = int(np.clip(steps, *_STEP_RANGE))

    # A score sums a whole row's log-odds, so a small drift in their mean moves it far. Averaging
    # the weights over the last steps keeps that drift out of the checks and the result.
    newest = min(1.0, max(0.02, 10 / steps))
    average = AveragedModel(model.net, avg_fn=lambda mean, new, _: mean.lerp(new, newest))
    curve = train_until_stalled(
        average,
        _updates(model.net, average, train, k[:cut], source[:cut], steps, rng),
        steps,
        lambda: float(_squared_errors(_evidence(average, held_out), k[cut:]).mean()),
        progress,
    )
    model.net.load_state_dict(average.module.state_dict())

    # Natural blocks and junk teach something even when the labels say nothing. The samples alone
    # decide how far to trust the result, down to not at all.
    is_sample = torch.from_numpy(pool.kind[cut:] == _SAMPLE)
    evidence = _evidence(model.net, held_out.take(is_sample))
    scale = max(_SCALES, key=lambda scale: _sure_gain(scale * evidence, k[cut:][is_sample]))
    model.net.rescale(scale)
    return model, curve


def _pool(examples: Examples, vocab_size: int, starts: Array, rng: np.random.Generator) -> _Pool:
    natural, natural_k = examples.most_natural()
    count = math.ceil(_JUNK_PER_SAMPLE * max(len(examples.rows), 2 * examples.blocks))
    spoiled = rng.integers(examples.blocks, size=count)
    junk, junk_k, sources = make_junk(natural[spoiled], vocab_size, starts, rng)
    parts = [
        np.concatenate([examples.rows, natural, junk]),
        np.concatenate([examples.boundaries, natural_k, np.minimum(junk_k, natural_k[spoiled])]),
        np.repeat([_SAMPLE, _NATURAL, _JUNK], [len(examples.rows), len(natural), count]),
        np.concatenate([np.zeros(len(examples.rows) + len(natural), np.int64), sources]),
        np.concatenate([examples.block, np.arange(examples.blocks), spoiled]),
    ]
    order = np.argsort(parts[-1], kind="stable")
    return _Pool(*(part[order] for part in parts))


def _common_ids(rows: Array) -> Array:
    ids, uses = np.unique(rows, return_counts=True)
    top = np.argsort(-uses, kind="stable")[:COMMON_IDS]
    return np.sort(ids[top[uses[top] >= _LEAST_USES]]).astype(np.int64)


def _updates(
    net: EvidenceNet,
    average: AveragedModel,
    features: Features,
    k: Tensor,
    source: Tensor,
    steps: int,
    rng: np.random.Generator,
) -> Iterator[None]:
    """Each step learns K, and what follows it, from crops of one random size and start."""
    n = features.repeats.shape[1]
    shortest, longest = (min(size, n) for size in _CROP_SIZES)
    # With the pool's own spread of K in the loss, the log-odds need not absorb it.
    frequency = torch.full((n + 1, LEARNED), 0.1)
    frequency.index_put_((k, source), torch.tensor(1.0), accumulate=True)
    frequency[2:n] = frequency[2:n].mean(0)
    optimizer = torch.optim.AdamW(net.parameters())
    for step in range(steps):
        size = longest if rng.random() < 0.5 else int(rng.integers(shortest, longest + 1))
        start = int(rng.integers(n - size + 1))
        rows = torch.from_numpy(rng.integers(len(k), size=min(len(k), _BATCH_TOKENS // size)))
        in_crop = (torch.arange(n + 1) - start).clamp(0, size)
        prior = torch.zeros(size + 1, LEARNED).index_add(0, in_crop, frequency)
        evidence = net(features.take(rows, slice(start, start + size)))
        logits = boundary_logits(evidence[..., :LEARNED])  # it need not outbid the alarms
        truth = in_crop[k[rows]] * LEARNED + source[rows]
        optimizer.zero_grad()
        torch.autograd.backward(F.cross_entropy((logits + prior.log()).flatten(1), truth))
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        share = min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * share
        optimizer.step()
        average.update_parameters(net)
        yield


@torch.no_grad()
def _evidence(net: torch.nn.Module, features: Features) -> Tensor:
    count, n = features.repeats.shape
    step = max(1, _BATCH_TOKENS // n)
    return torch.cat([net(features.take(slice(i, i + step))) for i in range(0, count, step)])


def _squared_errors(evidence: Tensor, k: Tensor) -> Tensor:
    return (chance_natural(evidence).mean(1) - k / evidence.shape[1]).square()


def _sure_gain(evidence: Tensor, k: Tensor) -> float:
    """How much better than no evidence this is, less two standard errors."""
    gains = _squared_errors(0 * evidence, k) - _squared_errors(evidence, k)
    return float(gains.mean() - 2 * gains.std(correction=0) / math.sqrt(len(gains)))
