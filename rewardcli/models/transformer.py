"""The transformer in plain torch, as functions of a dict of weights. It can be trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rewardcli.models.architecture import (
    EMBEDDING,
    HEAD,
    POSITIONS,
    Activation,
    TransformerSpec,
    run_layers,
)
from rewardcli.models.weights import check_shapes, rotary_speeds

__all__ = ["HEAD", "Transformer", "TransformerSpec", "rotate", "rotation"]

# (layer, query, key, value) -> mixed values; each is [batch, heads, positions, head width]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def causal(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def rotation(spec: TransformerSpec) -> tuple[Tensor, ...]:
    """Cosines and sines, each [context, head width / 2]. Empty for learnt positions."""
    if spec.rotary_base is None:
        return ()
    angles = torch.outer(torch.arange(spec.context).float(), rotary_speeds(spec))
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Dimension i is paired with dimension i + width / 2."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class Transformer:
    """Weights that are tied are one tensor under two names, and every method keeps them so."""

    def __init__(self, spec: TransformerSpec, weights: Mapping[str, Tensor]) -> None:
        self.spec = spec
        self.weights = dict(weights)
        self.device = weights[EMBEDDING].device
        self._rotation = [table.to(self.device) for table in rotation(spec)]

    @property
    def is_tied(self) -> bool:
        return self.weights.get(HEAD) is self.weights[EMBEDDING]

    def parameters(self) -> list[Tensor]:
        """Each weight once, for an optimizer."""
        return list({id(weight): weight for weight in self.weights.values()}.values())

    def state_dict(self) -> dict[str, Tensor]:
        """As a torch module's, so that `Generator.load` takes that of either."""
        return dict(self.weights)

    def trainable(self) -> "Transformer":
        """A copy whose weights collect gradients."""
        return self._mapped(lambda weight: weight.detach().clone().requires_grad_())

    @classmethod
    def copied(cls, spec: TransformerSpec, weights: Mapping[str, Tensor]) -> "Transformer":
        """With its own copy of the weights, which later training of the originals leaves alone."""
        check_shapes(weights, spec.shapes(), "the update")
        return cls(spec, weights)._mapped(lambda weight: weight.detach().clone())

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> "Transformer":
        def convert(weight: Tensor) -> Tensor:
            # GPT-2's logits lie near -100, where bfloat16 steps by 0.5, so the head stays float32.
            moved = weight.to(device, torch.float32 if weight is self.weights.get(HEAD) else dtype)
            return (
                weight if moved is weight else moved.detach().requires_grad_(weight.requires_grad)
            )

        return self._mapped(convert)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Transformer":
        changed = {id(weight): change(weight) for weight in self.parameters()}
        return Transformer(self.spec, {name: changed[id(w)] for name, w in self.weights.items()})

    def __call__(self, ids: Tensor) -> Tensor:
        """[batch, positions] -> logits [batch, positions, vocabulary]"""
        return self.head(self.features(ids))

    def head(self, features: Tensor) -> Tensor:
        return F.linear(features.float(), self.weights[HEAD])

    def features(self, ids: Tensor, start: int | Tensor = 0, attend: Attend = causal) -> Tensor:
        """The input of the output layer. `start` is the first position, or [batch, 1] of them."""
        length = ids.shape[1]
        positions: slice | Tensor = (
            slice(start, start + length)
            if isinstance(start, int)
            else start + torch.arange(length, device=ids.device)
        )
        turns = [table[positions].unsqueeze(-3) for table in self._rotation]
        ops = _TorchOperations(self.spec, self.weights, ids, positions, turns, attend)
        return run_layers(self.spec, ops)


@dataclass(frozen=True)
class _TorchOperations:
    """Activations are [batch, positions, width]."""

    spec: TransformerSpec
    weights: dict[str, Tensor]
    ids: Tensor
    positions: slice | Tensor
    turns: list[Tensor]
    attention: Attend

    def embed(self) -> Tensor:
        # An embedding that is tied to the head is in float32, whatever the other weights are in.
        x = F.embedding(self.ids, self.weights[EMBEDDING]).to(self.weights["ln_f.weight"].dtype)
        return x if self.turns else x + self.weights[POSITIONS][self.positions]

    def norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        return F.layer_norm(x, weight.shape, weight, bias, self.spec.eps)

    def linear(self, name: str, x: Tensor, activation: Activation | None = None) -> Tensor:
        y = F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))
        if activation is None:
            return y
        return F.gelu(y, approximate="tanh" if activation == "gelu_tanh" else "none")

    def add_linear(self, name: str, x: Tensor, residual: Tensor) -> Tensor:
        return residual + self.linear(name, x)

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        batch, length = self.ids.shape
        q, k, v = qkv.view(batch, length, 3, self.spec.heads, -1).permute(2, 0, 3, 1, 4)
        if self.turns:
            q, k = rotate(q, *self.turns), rotate(k, *self.turns)
        return self.attention(layer, q, k, v).transpose(1, 2).reshape(batch, length, -1)
