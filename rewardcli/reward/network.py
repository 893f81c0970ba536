"""A small causal network that weighs each token, and the inference of K from those weights."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rewardcli.reward.ngrams import LEVELS_PER_NAT, REPEAT_ORDERS

# What can follow natural text. One output for them all would have to doubt rare words, which mark
# junk, and trust them, because samples lack them.
SOURCES = ("sample", "loop", "noise", "shuffle")
_SOURCE_PRIOR = torch.tensor([0.94, 0.02, 0.02, 0.02])

COMMON_IDS = 255
_WIDTH = 64
_LAYERS = 4
_SMOOTHING = 5.0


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
    """

    def __init__(self, orders: int, base_features: int) -> None:
        super().__init__()
        self.counts = nn.Linear(6 * orders + base_features, _WIDTH)
        self.repeats = nn.Linear(len(REPEAT_ORDERS), _WIDTH, bias=False)
        self.common = nn.Embedding(COMMON_IDS + 1, _WIDTH)
        self.layers = nn.ModuleList(nn.Linear(2 * _WIDTH, _WIDTH) for _ in range(_LAYERS))
        self.out = nn.Linear(_WIDTH, len(SOURCES))
        # Untrained, it is exactly the constant guess; what training never shows has no effect.
        for weight in (self.repeats.weight, self.common.weight, self.out.weight, self.out.bias):
            nn.init.zeros_(weight)

    def forward(self, features: Features) -> Tensor:
        """[R, L, sources] log-odds."""
        levels, repeats, common, base = features
        log_counts = levels.float() / LEVELS_PER_NAT
        counts = torch.cat([log_counts / 4, (levels == 0).float(), _surprise(log_counts) / 3], -1)
        at_least = repeats[..., None] > torch.arange(len(REPEAT_ORDERS))
        hidden = F.gelu(
            self.counts(torch.cat([counts.flatten(2), base.float()], -1))
            + self.repeats(at_least.float())
            + self.common(common.long())
        )
        for depth, layer in enumerate(self.layers):
            hidden = hidden + F.gelu(layer(torch.cat([hidden, _earlier(hidden, 2**depth)], -1)))
        evidence: Tensor = self.out(hidden)
        return evidence


def boundary_logits(evidence: Tensor) -> Tensor:
    """[..., L + 1, sources]: the log-odds that each source wrote all but the first 0..L tokens."""
    before = F.pad(evidence.cumsum(-2), (0, 0, 1, 0))
    return before - before[..., -1:, :]


def chance_natural(evidence: Tensor) -> Tensor:
    """[..., L]: the chance that each token lies before the boundary, all boundaries being alike."""
    logits = boundary_logits(evidence.double()) + _SOURCE_PRIOR.log()
    posterior = logits.logsumexp(-1).softmax(-1)
    return posterior.flip(-1).cumsum(-1).flip(-1)[..., 1:].clamp(max=1)


def _surprise(log_counts: Tensor) -> Tensor:
    """Each token's negative log-probability under interpolated n-gram models of each order."""
    counts = log_counts.expm1()
    contexts = _earlier(counts.flatten(2), 1).view_as(counts)
    chances = [(counts[:, :, 0] + 1) / 1e6]
    for n in range(1, counts.shape[2]):
        seen = counts[:, :, n] + _SMOOTHING * chances[-1]
        chances.append((seen / (contexts[:, :, n - 1] + _SMOOTHING)).clamp(1e-12, 1))
    return -torch.stack(chances, 2).log()


def _earlier(x: Tensor, steps: int) -> Tensor:
    """[R, L, C] moved `steps` to the right, with zeros before it."""
    return F.pad(x, (0, 0, steps, 0))[:, :-steps]
