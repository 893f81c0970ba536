"""Where people end a document or an answer, and how far a completion's ending is like theirs.

It is a logistic model of the hazard: the chance that the next token is the end, from the position
and the last few tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rewardcli.dataset.samples import NaturalRows
from rewardcli.reward.examples import spread
from rewardcli.reward.scorer import Array

# Stored weights depend on these two and on `_columns`: changing one makes a new format version.
_BUCKETS = 1 << 14
_RECENT = 6

_KNOTS = 16
_MOST_TOKENS = 400_000
_RIDGE = 0.1
_RARE_LENGTH = 0.05  # a completion loses nothing for its length while this share would go on
_UNFINISHED = 0.5


@dataclass(frozen=True)
class Endings:
    knots: Array
    """Positions, between which the weight of a position is interpolated."""
    weights: Array
    """Of each knot, then of each hash bucket of the recent tokens, and last the mean log-odds."""

    def factor(self, ids: Array, start: int, origin: int, has_ended: bool) -> float:
        """From 0 to 1, for the completion `ids[start:]`. Positions count from `origin`.

        It is low where few people would have gone on so long, or would have stopped there.
        """
        places = np.arange(start, len(ids))
        inputs = _inputs(self.knots, places - origin, _columns(ids)[start:])
        relative = _log_odds(torch.from_numpy(self.weights), *inputs)
        going_on = F.logsigmoid(-(relative + self.weights[-1]))[: len(places) - has_ended]
        length = min(1.0, float(going_on.sum().exp()) / _RARE_LENGTH)
        # The chance that this is a person's ending, and not a cut at a random place.
        return length * (float(relative[-1].sigmoid()) if has_ended else _UNFINISHED)


def fit_endings(natural: NaturalRows, end_ids: Sequence[int]) -> Endings:
    sizes = natural.length - natural.prompt_length
    rows = spread(len(natural), max(1, int(_MOST_TOKENS / sizes.mean())))
    places, columns, is_end = [], [], []
    for ids, start, stop in zip(
        natural.ids[rows], natural.prompt_length[rows], natural.length[rows], strict=True
    ):
        places.append(np.arange(stop - start))
        columns.append(_columns(ids[:stop])[start:])
        is_end.append(np.isin(ids[start:stop], end_ids))
    # Knots are dense where many rows end, and also cover the start, where few do.
    ends = np.quantile(sizes - 1, np.linspace(0, 1, _KNOTS))
    knots = np.unique(np.rint([0, *ends, *np.geomspace(1, max(sizes.max(), 2), _KNOTS // 2)]))
    inputs = _inputs(knots, np.concatenate(places), np.concatenate(columns))
    target = torch.from_numpy(np.concatenate(is_end)).float()

    mean = torch.logit((target.sum() + 0.5) / (len(target) + 1))
    weights = torch.zeros(len(knots) + _BUCKETS, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = _log_odds(weights, *inputs) + mean
        total = F.binary_cross_entropy_with_logits(logits, target, reduction="sum")
        by_position, by_token = weights[: len(knots)], weights[len(knots) :]
        total = total + _RIDGE * (by_position.diff().square().sum() + 5 * by_token.square().sum())
        torch.autograd.backward(total)
        return total

    optimizer.step(loss)  # type: ignore[no-untyped-call]
    return Endings(knots, np.append(weights.detach().numpy(), mean.numpy()))


def _columns(ids: Array) -> Array:
    """[len, _RECENT + 2] hash buckets: the token before each, the one before that, and a bag."""
    padded = np.concatenate([np.zeros(_RECENT, np.uint64), ids.astype(np.uint64) + 1])
    recent = np.lib.stride_tricks.sliding_window_view(padded[:-1], _RECENT)
    keys = np.column_stack([3 * recent[:, -1] + 1, 3 * recent[:, -2] + 2, 3 * recent])
    return np.asarray((keys * np.uint64(0x9E3779B97F4A7C15) >> 40) % _BUCKETS, np.int64)


def _inputs(knots: Array, places: Array, columns: Array) -> tuple[Tensor, Tensor]:
    """[tokens, inputs] each: the indices of the weights that apply, and how far each does."""
    between = np.interp(places, knots, np.arange(len(knots)))
    below = between.astype(np.int64).clip(max=len(knots) - 2)
    indices = np.column_stack([below, below + 1, len(knots) + columns])
    shares = np.column_stack([1 - (between - below), between - below, np.ones(columns.shape)])
    return torch.from_numpy(indices), torch.from_numpy(shares).float()


def _log_odds(weights: Tensor, indices: Tensor, shares: Tensor) -> Tensor:
    """Of ending at each token, less the mean log-odds."""
    return (weights[indices] * shares).sum(-1)
