"""Updates the model on the corpus's own loss, and against the tokens that the reward flags.

A sampled token with log-odds e of being natural is written exp(-e) times as often as the corpus
would have it, so a share 1 - exp(e) of its uses is surplus. That share weighs its unlikelihood,
-log(1 - p). Dividing by the chance that the sampler gave the token makes this one estimate at any
temperature; at 1, it gives the policy gradient of the surplus.

Greedy decoding writes the likeliest token however small its p, where the unlikelihood has almost no
gradient. A model would retreat to such places ("The first of the"). So p is then the token's share
among its nearest rivals.

Distillation puts a whole distribution in the place of each token of the corpus.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rewardcli.dataset.samples import NaturalRows
from rewardcli.generation.draw import Sampling, probabilities
from rewardcli.models.trainable import Trainable, Weights
from rewardcli.models.weights import NotFiniteError
from rewardcli.quality.check import Array
from rewardcli.services.tune.ranks import Ranks

_WARM_UP_STEPS = 10
_LEAST_SURPLUS = 0.02  # a token with less is not worth a row of logits
_MOST_IMPORTANCE = 5.0
_GREEDY_RIVALS = 4
# Times the rate, in distillation. The embeddings of ids that the corpus lacks have far to go.
_EMBEDDING_RATE = 5.0


@dataclass(frozen=True)
class Flagged:
    """Samples, and the share of each token's uses that is surplus. Prompts have none."""

    ids: Array  # [rows, N]
    surplus: Array  # [rows, N]
    new_tokens: int

    @classmethod
    def of(cls, ids: Array, evidence: Array, is_new: Array) -> "Flagged":
        surplus = -np.expm1(evidence.clip(max=0))
        return cls(ids, surplus * (surplus >= _LEAST_SURPLUS), int(is_new.sum()))


class Learner:
    def __init__(
        self,
        network: Trainable,
        sampling: Sampling,
        bos: int | None,
        ranks: Ranks,
        precision: str = "float32",
    ) -> None:
        self.network, self._sampling, self._bos, self._ranks = network, sampling, bos, ranks
        self._parallel = ranks.parallel(network)
        self._autocasts = precision == "bfloat16"  # float16's small gradients would underflow
        self.average: Weights = []
        """Of the weights since `begin_round`, with more of the later ones. It is free of most of
        the noise that each step leaves in them, so no schedule has to know the run's length."""
        self._averaged = 0
        self._new_optimizer()

    def _new_optimizer(self) -> None:
        self._steps = 0
        # The groups keep the parameters' order, by which a saved state names them.
        runs = groupby(self.network.parameters(), self.network.is_embedding)
        groups = [{"params": list(run)} for _, run in runs]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    def go_back(self, weights: Sequence[Tensor]) -> None:
        self.network.assign(weights)
        self._new_optimizer()

    def begin_round(self) -> None:
        self.average, self._averaged = self.network.snapshot(), 0

    def step(
        self, natural: NaturalRows, flagged: Flagged | None, rate: float, weight: float
    ) -> dict[str, float]:
        """Every rank is given the whole batch, and runs its share of the rows."""
        is_text = natural.is_natural
        is_text[:, 0] &= (natural.ids[:, 0] != self._bos) & (self._bos is not None)
        batches = [self._batch(natural.ids, is_text / max(1, is_text.sum()))]
        if flagged:
            batches.append(self._batch(flagged.ids, flagged.surplus / max(1, flagged.new_tokens)))
        logits = self._logits(*batches)
        nats = F.cross_entropy(logits[0], batches[0].targets, reduction="none")
        losses = {"corpus_loss": nats @ batches[0].weights}
        total = losses["corpus_loss"]
        if flagged:
            losses["unlikelihood"] = self._unlikelihood(logits[1], batches[1])
            total = total + weight * losses["unlikelihood"]
        return self.descend(total, losses, rate)

    def distil(
        self, natural: NaturalRows, teacher: Callable[[list[Array]], Tensor], rate: float
    ) -> dict[str, float]:
        """`teacher` gives the probabilities [tokens, vocabulary] after each token of some rows."""
        is_text = natural.is_natural
        is_text[:, 0] = False
        batch = self._batch(natural.ids, is_text / max(1, is_text.sum()))
        mine = self._ranks.share(len(natural))
        ends = natural.length[mine].clip(min=2)
        target = teacher([row[: end - 1] for row, end in zip(natural.ids[mine], ends, strict=True)])
        is_wanted = [row[1:end] for row, end in zip(is_text[mine], ends, strict=True)]
        target = target[torch.from_numpy(np.concatenate(is_wanted)).to(target.device)]
        (logits,) = self._logits(batch)
        target = F.pad(target, (0, logits.shape[1] - target.shape[1]))
        loss = F.cross_entropy(logits, target, reduction="none") @ batch.weights
        return self.descend(loss, {"distillation_loss": loss}, rate, _EMBEDDING_RATE)

    def _logits(self, *batches: "_Batch") -> list[Tensor]:
        with torch.autocast(self.network.device.type, torch.bfloat16, self._autocasts):
            logits: list[Tensor] = self._parallel(*((b.inputs, b.is_marked) for b in batches))
        return logits

    def descend(
        self, loss: Tensor, parts: dict[str, Tensor], rate: float, for_embeddings: float = 1.0
    ) -> dict[str, float]:
        """One step down this rank's share of the loss. Returns the figures of all ranks."""
        self._steps += 1
        rate *= min(1.0, self._steps / _WARM_UP_STEPS)
        for group in self._optimizer.param_groups:
            is_embedding = self.network.is_embedding(group["params"][0])
            group["lr"] = rate * (for_embeddings if is_embedding else 1)
        torch.autograd.backward(loss * self._ranks.size)  # the ranks' gradients are averaged
        norm = float(torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0))
        if not math.isfinite(norm):
            self._optimizer.zero_grad()
            raise NotFiniteError("The gradient holds NaN or infinity.")
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._averaged += 1
        for mean, weight in zip(self.average, self.network.parameters(), strict=True):
            mean.lerp_(weight.detach(), 2 / (self._averaged + 1))
        sums = self._ranks.summed(torch.stack(list(parts.values())).detach()).tolist()
        return dict(zip(parts, sums, strict=True)) | {"gradient_norm": norm, "learning_rate": rate}

    def _unlikelihood(self, logits: Tensor, batch: "_Batch") -> Tensor:
        targets = batch.targets[:, None]
        rivals = logits.scatter(1, targets, -math.inf)
        if self._sampling.is_greedy:
            rivals = rivals.topk(min(_GREEDY_RIVALS, rivals.shape[1])).values
        odds = logits.gather(1, targets)[:, 0] - rivals.logsumexp(1)  # its softplus is -log(1 - p)
        weights = batch.weights
        if not self._sampling.is_greedy and len(logits):
            with torch.no_grad():  # the model has moved since, so the sampler may now rule it out
                chance = probabilities(logits, self._sampling).gather(1, targets)[:, 0]
                floor = odds.sigmoid().clamp(min=1e-12) / _MOST_IMPORTANCE
                weights = weights * (chance > 0) / torch.maximum(chance, floor)
        return F.softplus(odds) @ weights

    def _batch(self, ids: Array, weights: Array) -> "_Batch":
        mine = self._ranks.share(len(ids))
        ids, weights = ids[mine], weights[mine]
        if self._bos is not None:  # a row that begins with it gets the extra id at its end
            has_own = ids[:, :1] == self._bos
            ids, weights = (
                np.where(
                    has_own,
                    np.pad(a, ((0, 0), (0, 1)), constant_values=fill),
                    np.pad(a, ((0, 0), (1, 0)), constant_values=fill),
                )
                for a, fill in ((ids, self._bos), (weights, 0))
            )
        width = 1 + int(np.flatnonzero(weights.any(axis=0)).max(initial=1))
        tokens = torch.from_numpy(ids[:, :width]).to(self.network.device)
        amounts = torch.from_numpy(weights[:, 1:width]).to(self.network.device, torch.float32)
        is_marked = amounts != 0
        return _Batch(tokens[:, :-1], is_marked, tokens[:, 1:][is_marked], amounts[is_marked])

    def state_dict(self) -> dict[str, Any]:
        weights = [weight.detach() for weight in self.network.parameters()]
        return {"weights": weights, "steps": self._steps, "adam": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.assign(state["weights"])
        self._optimizer.load_state_dict(
            self._optimizer.state_dict() | {"state": state["adam"]["state"]}
        )
        self._steps = state["steps"]


@dataclass(frozen=True)
class _Batch:
    inputs: Tensor  # [rows, positions]
    is_marked: Tensor  # [rows, positions]: where the next token counts
    targets: Tensor  # [marked]
    weights: Tensor  # [marked]
