"""The one description of a transformer: its settings, its parts, and the order they run in.

The plain and the compiled path each supply the `Operations`, and both follow `run_layers`. The
spec's defaults describe GPT-2, and its other fields cover the Llama family.
"""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

T = TypeVar("T")
Activation = Literal["gelu", "gelu_tanh", "swiglu"]

EMBEDDING, POSITIONS, HEAD = "wte.weight", "wpe.weight", "lm_head.weight"


@dataclass(frozen=True)
class Part:
    kind: Literal["table", "norm", "linear"]
    shape: tuple[int, ...]
    """Of its weight. A matrix is [out, in]."""
    has_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class RotaryScaling:
    """Slows the rotation, so that a model reaches past the context that it was first trained on."""

    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    original_context: int = 0
    slow_turns: float = 1.0
    """A pair that turns less often than this in the original context is slowed by `factor`."""
    fast_turns: float = 32.0
    """A pair that turns more often is left alone. Linear scaling slows every pair."""
    gain: float = 1.0
    """YaRN multiplies the rotated queries and keys by this."""


@dataclass(frozen=True, kw_only=True)
class TransformerSpec:
    layers: int
    heads: int
    """The number of query heads."""
    kv_heads: int = 0
    """Each serves `heads / kv_heads` neighbouring query heads. By default there are `heads`."""
    head_width: int = 0
    """By default, `width / heads`."""
    width: int
    hidden: int
    """The width inside each MLP."""
    vocab_size: int
    """Of the embedding, with any padding."""
    context: int
    bias: bool = True
    """Whether the layers' matrices and the LayerNorms have biases."""
    qkv_bias: bool = False
    """Whether the queries, keys and values have a bias even without `bias`, as in Qwen 2."""
    norm: Literal["layer", "rms"] = "layer"
    qk_norm: bool = False
    """Whether each head's query and key go through RMSNorm before they turn, as in Qwen 3."""
    swiglu: bool = False
    """Whether the MLP computes silu(gate) * up in place of GELU."""
    gelu: Literal["none", "tanh"] = "none"
    """Torch's name for the approximation, where "none" means exact."""
    rotary_base: float | None = None
    """None for learnt positions."""
    rotary_scaling: RotaryScaling | None = None
    window: int | None = None
    """With a sliding window, a token attends to this many tokens at most, itself included."""
    eps: float = 1e-5

    def __post_init__(self) -> None:
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "head_width", self.head_width or self.width // self.heads)

    @property
    def activation(self) -> Activation:
        return "swiglu" if self.swiglu else "gelu_tanh" if self.gelu == "tanh" else "gelu"

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """Of the queries, keys and values, which `attn.c_attn` gives in this order."""
        keys = self.kv_heads * self.head_width
        return self.heads * self.head_width, keys, keys

    @property
    def is_gpt2_family(self) -> bool:
        """Whether it has none of the Llama family's features, apart from rotary positions."""
        has_plain_heads = self.qkv_widths == (self.width,) * 3
        extras = self.qkv_bias, self.qk_norm, self.swiglu, self.rotary_scaling, self.window
        return has_plain_heads and self.norm == "layer" and not any(extras)

    def parts(self) -> dict[str, Part]:
        """Everything that has weights, under nanoGPT's names."""
        width, bias = self.width, self.bias
        parts = {
            "wte": Part("table", (self.vocab_size, width)),
            "lm_head": Part("linear", (self.vocab_size, width)),
        }
        if self.rotary_base is None:
            parts["wpe"] = Part("table", (self.context, width))
        norm = Part("norm", (width,), bias and self.norm == "layer")
        layer = {
            "ln_1": norm,
            "attn.c_attn": Part("linear", (sum(self.qkv_widths), width), bias or self.qkv_bias),
            "attn.c_proj": Part("linear", (width, self.qkv_widths[0]), bias),
            "ln_2": norm,
            # With SwiGLU, this holds the gate matrix and then the up matrix.
            "mlp.c_fc": Part("linear", (self.hidden * (2 if self.swiglu else 1), width), bias),
            "mlp.c_proj": Part("linear", (width, self.hidden), bias),
        }
        if self.qk_norm:
            layer["attn.q_norm"] = layer["attn.k_norm"] = Part("norm", (self.head_width,))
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

    def norm(self, name: str, x: T) -> T:
        """LayerNorm or RMSNorm, as the spec says."""

    def linear(self, name: str, x: T, activation: Activation | None = None) -> T:
        """With "swiglu", the result is silu(first half) * second half, and so half as wide."""

    def add_linear(self, name: str, x: T, residual: T) -> T:
        """`residual + linear(name, x)`, which may overwrite `residual`."""

    def attend(self, layer: int, qkv: T) -> T:
        """Causal attention in any window, after any norm and rotation of the queries and keys."""


def run_layers(spec: TransformerSpec, ops: Operations[T], keys_only: bool = False) -> T:
    """The input of the output layer. With `keys_only`, stop once every layer has its keys."""
    x = ops.embed()
    for i in range(spec.layers):
        mixed = ops.attend(i, ops.linear(f"h.{i}.attn.c_attn", ops.norm(f"h.{i}.ln_1", x)))
        if keys_only and i == spec.layers - 1:
            return mixed
        x = ops.add_linear(f"h.{i}.attn.c_proj", mixed, x)
        hidden = ops.linear(f"h.{i}.mlp.c_fc", ops.norm(f"h.{i}.ln_2", x), spec.activation)
        x = ops.add_linear(f"h.{i}.mlp.c_proj", hidden, x)
    return ops.norm("ln_f", x)
