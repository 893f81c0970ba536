"""A model's own copy for training, behind one interface whatever runs it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rewardcli.models.architecture import EMBEDDING, HEAD
from rewardcli.models.transformer import Transformer

Weights = list[Tensor]
"""A value for each of a `Trainable`'s parameters, in their order."""


class Trainable(nn.Module):
    """Its weights are float32, and it has no dropout. The caller puts any BOS before the ids."""

    def __init__(
        self,
        named: Mapping[str, Tensor],
        run: Callable[[Tensor, Tensor], Tensor],
        model: Any,
        embeddings: Sequence[Tensor],
    ) -> None:
        super().__init__()
        # By name, so that the order and its checksum do not depend on how a file stores them.
        distinct = {id(w): w for _, w in sorted(named.items()) if isinstance(w, nn.Parameter)}
        self.own = nn.ParameterList(distinct.values())
        self.device, self.width = self.own[0].device, embeddings[0].shape[1]
        self._embeddings = set(map(id, embeddings))
        self._named, self._run, self._model = dict(named), run, [model]  # a list is no submodule

    @classmethod
    def of_transformer(cls, gpt: Transformer) -> "Trainable":
        copies = {id(w): nn.Parameter(w.detach().clone()) for w in gpt.parameters()}
        own = Transformer(gpt.spec, {name: copies[id(w)] for name, w in gpt.weights.items()})
        head, embeddings = _in_float32(own.head), [own.weights[EMBEDDING], own.weights[HEAD]]
        return cls(own.weights, lambda ids, at: head(own.features(ids)[at]), own, embeddings)

    @classmethod
    def of_causal_lm(cls, model: Any) -> "Trainable":
        """`model` is one of transformers', which is changed in place."""
        for weight in model.parameters():
            weight.data = weight.data.clone()
            weight.requires_grad_()
        embeddings = [model.get_input_embeddings().weight]
        if head := model.get_output_embeddings():
            embeddings.append(head.weight)
            head.forward = _in_float32(head.forward)

        def run(ids: Tensor, at: Tensor) -> Tensor:
            logits: Tensor = model(input_ids=ids, use_cache=False).logits
            return logits[at].float()

        return cls(model.state_dict(keep_vars=True), run, model, embeddings)

    @property
    def model(self) -> Any:
        """The `Transformer`, or transformers' model, that holds the parameters."""
        return self._model[0]

    def forward(self, *batches: tuple[Tensor, Tensor]) -> list[Tensor]:
        """For each pair of ids and mask [rows, positions], the logits [marked, vocabulary].

        It takes all of a step's batches at once, since DistributedDataParallel wants one call.
        """
        return [self._run(ids, at) for ids, at in batches]

    def is_embedding(self, weight: Tensor) -> bool:
        """Whether it has a row for each id, on the way in or out."""
        return id(weight) in self._embeddings

    def snapshot(self) -> Weights:
        return [weight.detach().clone() for weight in self.own]

    @torch.no_grad()
    def assign(self, weights: Sequence[Tensor]) -> None:
        for own, weight in zip(self.own, weights, strict=True):
            own.copy_(weight)

    def named(self, weights: Sequence[Tensor] | None = None) -> dict[str, Tensor]:
        """Those weights, or its own, as `Generator.load` takes them."""
        given = dict(zip(map(id, self.own), weights, strict=True)) if weights else {}
        return {name: given.get(id(w), w).detach() for name, w in self._named.items()}


def _in_float32(head: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Keeps it out of autocast, since GPT-2's logits lie near -100, where bfloat16 steps by 0.5."""

    def run(features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return head(features.float())

    return run
