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
from rewardcli.models.rotary import Rotation, rotate
from rewardcli.models.weights import check_shapes

__all__ = ["HEAD", "Transformer", "TransformerSpec"]

# (layer, key, value) -> the keys and values so far; each is [batch, KV heads, positions, width]
Remember = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


def attention(
    query: Tensor, key: Tensor, value: Tensor, window: int | None, visible: Tensor | None
) -> Tensor:
    """Causal attention for whole sequences, or for one new position after its cached keys.

    Each tensor is [batch, heads, positions, head width], and keys may have fewer heads.
    `visible` is [batch, keys], and hides the padding in a cache.
    """
    batch, heads, length, width = query.shape
    if length == 1:
        if window:
            key, value = key[:, :, -window:], value[:, :, -window:]
        mask = None if visible is None else visible[:, None, None, -key.shape[2] :]
        # A group's heads stand in the place of positions, so that they read their keys once.
        grouped = query.reshape(batch, key.shape[1], -1, width)
        return F.scaled_dot_product_attention(grouped, key, value, mask).reshape(query.shape)
    band = None
    if window and length > window:
        band = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    return F.scaled_dot_product_attention(
        query, key, value, band, is_causal=band is None, enable_gqa=key.shape[1] < heads
    )


class Transformer:
    """Weights that are tied are one tensor under two names, and every method keeps them so."""

    def __init__(self, spec: TransformerSpec, weights: Mapping[str, Tensor]) -> None:
        self.spec = spec
        self.weights = dict(weights)
        self.device = weights[EMBEDDING].device
        self._rotation = Rotation(spec, self.device) if spec.rotary_base else None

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

    def features(
        self,
        ids: Tensor,
        start: int | Tensor = 0,
        remember: Remember | None = None,
        visible: Tensor | None = None,
    ) -> Tensor:
        """The input of the output layer. `start` is the first position, or [batch, 1] of them.

        A decoder passes `remember` to keep the keys, and `visible` if its cache has padding.
        """
        positions = start + torch.arange(ids.shape[1], device=ids.device)
        turns = self._rotation.at(positions.unsqueeze(-2)) if self._rotation else None
        ops = _TorchOperations(self.spec, self.weights, ids, positions, turns, remember, visible)
        return run_layers(self.spec, ops)


@dataclass(frozen=True)
class _TorchOperations:
    """Activations are [batch, positions, width]."""

    spec: TransformerSpec
    weights: dict[str, Tensor]
    ids: Tensor
    positions: Tensor
    turns: tuple[Tensor, Tensor] | None
    remember: Remember | None
    visible: Tensor | None

    def embed(self) -> Tensor:
        # An embedding that is tied to the head is in float32, whatever the other weights are in.
        x = F.embedding(self.ids, self.weights[EMBEDDING]).to(self.weights["ln_f.weight"].dtype)
        return x if self.turns else x + F.embedding(self.positions, self.weights[POSITIONS])

    def norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        if self.spec.norm == "rms":
            return F.rms_norm(x, weight.shape, weight, self.spec.eps)
        return F.layer_norm(x, weight.shape, weight, bias, self.spec.eps)

    def linear(self, name: str, x: Tensor, activation: Activation | None = None) -> Tensor:
        y = F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))
        if activation is None:
            return y
        if activation == "swiglu":
            gate, up = y.chunk(2, -1)
            return F.silu(gate) * up
        return F.gelu(y, approximate="tanh" if activation == "gelu_tanh" else "none")

    def add_linear(self, name: str, x: Tensor, residual: Tensor) -> Tensor:
        return residual + self.linear(name, x)

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        spec = self.spec
        heads = qkv.view(*self.ids.shape, -1, spec.head_width).transpose(1, 2)
        q, k, v = torch.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], 1)
        if spec.qk_norm:
            # Under autocast, the weights are wider than the heads.
            of_q, of_k = (self.weights[f"h.{layer}.attn.{x}_norm.weight"].to(q.dtype) for x in "qk")
            q = F.rms_norm(q, q.shape[3:], of_q, spec.eps)
            k = F.rms_norm(k, k.shape[3:], of_k, spec.eps)
        if self.turns:
            q, k = rotate(q, *self.turns), rotate(k, *self.turns)
        if self.remember:
            k, v = self.remember(layer, k, v)
        return attention(q, k, v, spec.window, self.visible).transpose(1, 2).flatten(2)
