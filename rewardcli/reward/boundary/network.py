"""A small causal network that weighs each token, and the inference of K from those weights."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rewardcli.reward.boundary.ngrams import LEVELS_PER_NAT, REPEAT_ORDERS

# What can follow natural text. One output for them all would have to doubt rare words, which mark
# junk, and trust them, because samples lack them.
SOURCES = ("sample", "loop", "noise", "shuffle", "unfamiliar", "repetitive")
_SOURCE_PRIOR = torch.tensor([0.936, 0.02, 0.02, 0.02, 0.002, 0.002])
LEARNED = 4  # the rest are alarms, which are measured

COMMON_IDS = 255
_WIDTH = 64
_LAYERS = 4
_SMOOTHING = 5.0
_ALARM_SHIFT = 0.6  # in standard deviations of natural text


class Features(NamedTuple):
    """What is known about each token of [R, L] rows, kept small until a batch needs it."""

    levels: Tensor  # [R, L, orders, 2] uint8, from `ngrams`
    repeats: Tensor  # [R, L] uint8
    common: Tensor  # [R, L] uint8: 1 + the id's place among the commonest, or 0
    base: Tensor  # [R, L, B] float16, from the base model; B is 0 without one

    def take(self, *index: Tensor | slice) -> "Features":
        return Features(*(part[index] for part in self))


class EvidenceNet(nn.Module):
    """Gives each token the log-odds that it is natural, and not from each of SOURCES.

    It is causal and knows no positions, so it reads a text of any length as it reads a block.
    Two alarms stand for any text that is more surprising, or more repetitive, than natural text.
    Without them a policy soon finds junk of a kind that training did not show.
    """

    limits: Tensor  # [2, alarms]: the log-odds where a measure is 0, and their fall per unit

    def __init__(self, orders: int, base_features: int) -> None:
        super().__init__()
        self.counts = nn.Linear(6 * orders + base_features, _WIDTH)
        self.repeats = nn.Linear(len(REPEAT_ORDERS), _WIDTH, bias=False)
        self.common = nn.Embedding(COMMON_IDS + 1, _WIDTH)
        self.layers = nn.ModuleList(nn.Linear(2 * _WIDTH, _WIDTH) for _ in range(_LAYERS))
        self.out = nn.Linear(_WIDTH, LEARNED)
        self.register_buffer("limits", torch.zeros(2, len(SOURCES) - LEARNED))
        # From zero, so that what training never shows has no effect.
        for weight in (self.repeats.weight, self.common.weight, self.out.weight, self.out.bias):
            nn.init.zeros_(weight)

    def forward(self, features: Features) -> Tensor:
        """[R, L, sources] log-odds."""
        levels, repeats, common, base = features
        surprise = _surprise(levels)
        counts = torch.cat([levels / (4 * LEVELS_PER_NAT), (levels == 0).float(), surprise / 3], -1)
        at_least = repeats[..., None] > torch.arange(len(REPEAT_ORDERS))
        hidden = F.gelu(
            self.counts(torch.cat([counts.flatten(2), base.float()], -1))
            + self.repeats(at_least.float())
            + self.common(common.long())
        )
        for depth, layer in enumerate(self.layers):
            hidden = hidden + F.gelu(layer(torch.cat([hidden, _earlier(hidden, 2**depth)], -1)))
        alarms = self.limits[0] - self.limits[1] * _watched(surprise, repeats)
        return torch.cat([self.out(hidden), alarms], -1)

    def set_limits(self, natural: Features, k: Tensor) -> None:
        """Measure what is usual in natural text: the first `k` [R] tokens of each row."""
        span = max(1, min(16, int(k.max()) // 4))  # both measures come in runs
        spans = _watched(_surprise(natural.levels), natural.repeats).unfold(1, span, span).mean(-1)
        is_natural = span * torch.arange(1, spans.shape[1] + 1) <= k[:, None].clamp(min=1)
        spread = (spans[is_natural].std(0, correction=0) * span**0.5).clamp(min=0.5)
        # Surprise is highest at the start of a text, and repetition at its end: allow for both.
        by_place = (spans * is_natural[..., None]).sum(0) / is_natural.sum(0).clamp(min=1)[:, None]
        # The log-likelihood ratio of two normal distributions whose means differ by the shift.
        slope = _ALARM_SHIFT / spread
        self.limits[:] = torch.stack([slope * by_place.amax(0) + _ALARM_SHIFT**2 / 2, slope])

    def rescale(self, factor: float) -> None:
        """Multiply every log-odds that it gives."""
        for weight in (self.out.weight, self.out.bias, self.limits):
            weight.data *= factor


def boundary_logits(evidence: Tensor) -> Tensor:
    """[..., L + 1, sources]: the log-odds that each source wrote all but the first 0..L tokens."""
    before = F.pad(evidence.cumsum(-2), (0, 0, 1, 0))
    return before - before[..., -1:, :]


def chance_natural(evidence: Tensor) -> Tensor:
    """[..., L]: the chance that each token lies before the boundary, all boundaries being alike."""
    logits = boundary_logits(evidence.double()) + _SOURCE_PRIOR.log()
    posterior = logits.logsumexp(-1).softmax(-1)
    return posterior.flip(-1).cumsum(-1).flip(-1)[..., 1:].clamp(max=1)


def _watched(surprise: Tensor, repeats: Tensor) -> Tensor:
    """[R, L, alarms]: surprise at the highest order of the natural n-grams, and repetition."""
    return torch.stack([surprise[:, :, -1, 0], repeats.float()], -1)


def _surprise(levels: Tensor) -> Tensor:
    """Each token's negative log-probability under interpolated n-gram models of each order."""
    counts = (levels / LEVELS_PER_NAT).expm1()
    contexts = _earlier(counts.flatten(2), 1).view_as(counts)
    chances = [(counts[:, :, 0] + 1) / 1e6]
    for n in range(1, counts.shape[2]):
        seen = counts[:, :, n] + _SMOOTHING * chances[-1]
        chances.append((seen / (contexts[:, :, n - 1] + _SMOOTHING)).clamp(1e-12, 1))
    return -torch.stack(chances, 2).log()


def _earlier(x: Tensor, steps: int) -> Tensor:
    """[R, L, C] moved `steps` to the right, with zeros before it."""
    return F.pad(x, (0, 0, steps, 0))[:, :-steps]
