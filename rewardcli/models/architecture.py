"""The one description of a transformer: its settings, its parts, and the order they run in.

The plain and the compiled path each supply the `Operations`, and both follow `run_layers`. Another
family of models needs more fields in the spec, and a branch on each in `parts` and `run_layers`.
"""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

T = TypeVar("T")
Activation = Literal["gelu", "gelu_tanh"]

EMBEDDING, POSITIONS, HEAD = "wte.weight", "wpe.weight", "lm_head.weight"


@dataclass(frozen=True)
class Part:
    kind: Literal["table", "norm", "linear"]
    shape: tuple[int, ...]
    """Of its weight. A matrix is [out, in]."""
    has_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class TransformerSpec:
    layers: int
    heads: int
    width: int
    hidden: int
    """The width inside each MLP."""
    vocab_size: int
    """Of the embedding, with any padding."""
    context: int
    bias: bool = True
    gelu: Literal["none", "tanh"] = "none"
    """Torch's name for the approximation, where "none" means exact."""
    rotary_base: float | None = None
    """None for learnt positions."""
    eps: float = 1e-5

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def parts(self) -> dict[str, Part]:
        """Everything that has weights, under nanoGPT's names."""
        width, bias = self.width, self.bias
        parts = {
            "wte": Part("table", (self.vocab_size, width)),
            "lm_head": Part("linear", (self.vocab_size, width)),
        }
        if self.rotary_base is None:
            parts["wpe"] = Part("table", (self.context, width))
        norm = Part("norm", (width,), bias)
        layer = {
            "ln_1": norm,
            "attn.c_attn": Part("linear", (3 * width, width), bias),
            "attn.c_proj": Part("linear", (width, width), bias),
            "ln_2": norm,
            "mlp.c_fc": Part("linear", (self.hidden, width), bias),
            "mlp.c_proj": Part("linear", (width, self.hidden), bias),
        }
        parts |= {f"h.{i}.{name}": part for i in range(self.layers) for name, part in layer.items()}
        return parts | {"ln_f": norm}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every weight and bias."""
        shapes = {}
        for name, part in self.parts().items():
            shapes[f"{name}.weight"] = part.shape
            if part.has_bias:
                shapes[f"{name}.bias"] = part.shape[:1]
        return shapes


class Operations(Protocol[T]):
    """What a back end can do to the activations of the tokens that it was given."""

    def embed(self) -> T:
        """The tokens' embeddings, plus those of their positions if the model has learnt any."""

    def norm(self, name: str, x: T) -> T: ...

    def linear(self, name: str, x: T, activation: Activation | None = None) -> T: ...

    def add_linear(self, name: str, x: T, residual: T) -> T:
        """`residual + linear(name, x)`, which may overwrite `residual`."""

    def attend(self, layer: int, qkv: T) -> T:
        """Causal attention, after any rotation of the queries and keys."""


def run_layers(spec: TransformerSpec, ops: Operations[T], keys_only: bool = False) -> T:
    """The input of the output layer. With `keys_only`, stop once every layer has its keys."""
    activation: Activation = "gelu_tanh" if spec.gelu == "tanh" else "gelu"
    x = ops.embed()
    for i in range(spec.layers):
        mixed = ops.attend(i, ops.linear(f"h.{i}.attn.c_attn", ops.norm(f"h.{i}.ln_1", x)))
        if keys_only and i == spec.layers - 1:
            return mixed
        x = ops.add_linear(f"h.{i}.attn.c_proj", mixed, x)
        hidden = ops.linear(f"h.{i}.mlp.c_fc", ops.norm(f"h.{i}.ln_2", x), activation)
        x = ops.add_linear(f"h.{i}.mlp.c_proj", hidden, x)
    return ops.norm("ln_f", x)
