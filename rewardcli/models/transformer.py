"""The GPT-2 family in plain torch, as functions of a dict of weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from rewardcli.errors import ModelError

HEAD = "lm_head.weight"

# (layer, query, key, value) -> mixed values; each is [batch, heads, positions, head width]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class TransformerSpec:
    layers: int
    heads: int
    width: int
    hidden: int
    """The width inside each MLP."""
    vocab_size: int
    """Of the embedding: the vocabulary and any padding."""
    context: int
    bias: bool = True
    gelu: Literal["none", "tanh"] = "none"
    """Torch's name for the approximation: "none" is exact."""
    rotary_base: float | None = None
    """None for learnt positions."""
    eps: float = 1e-5

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight under nanoGPT's name; matrices are [out, in]."""
        w = self.width
        block = {
            "ln_1": (w,),
            "attn.c_attn": (3 * w, w),
            "attn.c_proj": (w, w),
            "ln_2": (w,),
            "mlp.c_fc": (self.hidden, w),
            "mlp.c_proj": (w, self.hidden),
        }
        parts = {f"h.{i}.{name}": s for i in range(self.layers) for name, s in block.items()}
        shapes: dict[str, tuple[int, ...]] = {
            "wte.weight": (self.vocab_size, w),
            HEAD: (self.vocab_size, w),
        }
        if self.rotary_base is None:
            shapes["wpe.weight"] = (self.context, w)
        for name, shape in (parts | {"ln_f": (w,)}).items():
            shapes[f"{name}.weight"] = shape
            if self.bias:
                shapes[f"{name}.bias"] = shape[:1]
        return shapes

    def rotation(self) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each [context, head width / 2]."""
        assert self.rotary_base is not None
        speeds = self.rotary_base ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        angles = torch.outer(torch.arange(self.context).float(), speeds)
        return angles.cos(), angles.sin()


def causal(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Dimension i turns with i + width / 2."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class Transformer:
    def __init__(self, spec: TransformerSpec, weights: Mapping[str, Tensor]) -> None:
        self.spec = spec
        self.weights = dict(weights)
        device = weights["wte.weight"].device
        self._rotation = [t.to(device) for t in spec.rotation()] if spec.rotary_base else None

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> "Transformer":
        # GPT-2's logits lie near -100, where bfloat16 steps by 0.5: the head stays in float32.
        kinds = {name: torch.float32 if name == HEAD else dtype for name in self.weights}
        return Transformer(self.spec, {n: w.to(device, kinds[n]) for n, w in self.weights.items()})

    def with_weights(self, weights: Mapping[str, Tensor]) -> "Transformer":
        """The same architecture with a copy of other weights."""
        check_shapes(weights, self.spec.shapes(), "the update")
        return Transformer(self.spec, {n: w.detach().clone() for n, w in weights.items()})

    def __call__(self, ids: Tensor) -> Tensor:
        """[batch, positions] -> logits [batch, positions, rows]"""
        return self.head(self.features(ids))

    def head(self, features: Tensor) -> Tensor:
        return F.linear(features.float(), self.weights[HEAD])

    def features(self, ids: Tensor, start: int | Tensor = 0, attend: Attend = causal) -> Tensor:
        """The output of `ln_f`. `start` is the first position, or [batch, 1] of them."""
        spec, (batch, length) = self.spec, ids.shape
        here: slice | Tensor = (
            slice(start, start + length)
            if isinstance(start, int)
            else start + torch.arange(length, device=ids.device)
        )
        x = F.embedding(ids, self.weights["wte.weight"])
        if self._rotation is None:
            x = x + self.weights["wpe.weight"][here]
        for i in range(spec.layers):
            qkv = self._linear(f"h.{i}.attn.c_attn", self._norm(f"h.{i}.ln_1", x))
            q, k, v = qkv.view(batch, length, 3, spec.heads, -1).permute(2, 0, 3, 1, 4)
            if self._rotation is not None:
                cos, sin = (table[here].unsqueeze(-3) for table in self._rotation)
                q, k = rotate(q, cos, sin), rotate(k, cos, sin)
            mixed = attend(i, q, k, v).transpose(1, 2).reshape(batch, length, -1)
            x = x + self._linear(f"h.{i}.attn.c_proj", mixed)
            hidden = self._linear(f"h.{i}.mlp.c_fc", self._norm(f"h.{i}.ln_2", x))
            x = x + self._linear(f"h.{i}.mlp.c_proj", F.gelu(hidden, approximate=spec.gelu))
        return self._norm("ln_f", x)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        return F.layer_norm(x, weight.shape, weight, bias, self.spec.eps)


def own_names(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the prefixes of compiling and DDP, and without buffers that are not weights."""
    renamed = {}
    for key, tensor in state.items():
        words = [w for w in str(key).split(".") if w not in ("_orig_mod", "module", "transformer")]
        is_mask = words[-2:] in (["attn", "bias"], ["attn", "masked_bias"])
        if not (is_mask or words[-1:] == ["inv_freq"]):
            renamed[".".join(words)] = tensor
    return renamed


def check_shapes(
    weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], source: object
) -> None:
    faults = [f"{name} is missing" for name in shapes if name not in weights]
    faults += [f"{name} is unknown" for name in weights if name not in shapes]
    faults += [
        f"{name} is {list(weights[name].shape)}, not {list(shape)}"
        for name, shape in shapes.items()
        if name in weights and tuple(weights[name].shape) != shape
    ]
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise ModelError(
            f"The weights in {source} do not match its settings: {'; '.join(faults[:5])}{more}.",
            "It may come from a fork with another architecture; export it to Hugging Face format.",
        )


def check_finite(weights: Mapping[str, Tensor], source: object) -> None:
    for name, tensor in weights.items():
        if tensor.numel() and not all(bound.isfinite() for bound in tensor.aminmax()):
            raise ModelError(
                f"{source}: the weight {name} holds NaN or infinity.",
                "Training probably diverged; use an earlier checkpoint.",
            )
