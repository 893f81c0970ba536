"""What the settings of nanoGPT and its forks mean for our transformer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from rewardcli.errors import ModelError
from rewardcli.models.architecture import EMBEDDING, HEAD, POSITIONS, TransformerSpec
from rewardcli.models.formats.settings import GELUS, count, number, review, unimplemented

_ACTIVATIONS = ("activation_function", "activation", "activation_variant", "hidden_act", "act_fn")
_EPSILONS = ("layer_norm_epsilon", "layer_norm_eps", "norm_eps")
_KNOWN = {
    *("n_layer", "n_head", "n_embd", "n_hidden", "block_size", "vocab_size", "bias"),
    *("use_rotary_embeddings", "rotary_base", "rotary_max_position_embeddings"),
    *("mode", "reward_head_hidden_dim", "model_type"),
    *("mup_enabled", "mup_disable_attention_scaling", "mup_width_multiplier", "mup_input_alpha"),
    *("mup_output_alpha", "depth_alpha_enabled", "depth_multiplier", "depth_alpha_exp"),
    # The weights' shapes and values settle these.
    *("n_kv_head", "n_kv_heads", "n_kv_group", "tie_weights", "weight_tying", "wte_weight_tying"),
    *_ACTIVATIONS,
    *_EPSILONS,
}


def settings_warnings(settings: Mapping[Any, Any], path: Path) -> list[str]:
    if settings.get("mode", "generator") not in ("generator", "reward"):
        return review(settings, (_KNOWN - {"mode"}).__contains__, path)
    return review(settings, _KNOWN.__contains__, path)


def spec_of(
    settings: Mapping[Any, Any],
    weights: Mapping[str, Tensor],
    path: Path,
    gelu: Literal["none", "tanh"],
) -> TransformerSpec:
    """`gelu` is what this file's producer uses, unless the settings name an activation."""
    width, heads, layers = (count(settings, key, path) for key in ("n_embd", "n_head", "n_layer"))
    if width % heads:
        raise ModelError(f"{path}: its width, {width}, is not a multiple of its {heads} heads.")
    if layers > len(weights):
        raise ModelError(f"{path} says {layers:,} layers but holds {len(weights)} weights.")
    for key in _ACTIVATIONS:
        if (name := settings.get(key)) is not None:
            if str(name).lower() not in GELUS:
                raise unimplemented(path, f"{key}={name!r:.40}")
            gelu = GELUS[str(name).lower()]
    is_rotary, embedding = settings.get("use_rotary_embeddings"), weights.get(EMBEDDING)
    stored_size = len(embedding) if embedding is not None and embedding.ndim else None
    return TransformerSpec(
        layers=layers,
        heads=heads,
        width=width,
        hidden=count(settings, "n_hidden", path, 4 * width),
        vocab_size=count(settings, "vocab_size", path, stored_size),
        context=count(settings, "block_size", path),
        bias=bool(settings.get("bias", "ln_f.bias" in weights)),
        gelu=gelu,
        rotary_base=number(settings, "rotary_base", path, 10000.0) if is_rotary else None,
        eps=number(settings, next((k for k in _EPSILONS if k in settings), ""), path, 1e-5),
    )


def names_activation(settings: Mapping[Any, Any]) -> bool:
    return any(settings.get(key) for key in _ACTIVATIONS)


@dataclass(frozen=True, kw_only=True)
class Multipliers:
    """The constant factors of muP and CompleteP, as EleutherAI's nanoGPT-mup names them."""

    embedding: float = 1.0
    attention: float = 1.0
    residual: float = 1.0
    logits: float = 1.0

    @classmethod
    def of(cls, settings: Mapping[Any, Any], spec: TransformerSpec, path: Path) -> "Multipliers":
        def factor(key: str) -> float:
            return number(settings, key, path, 1.0)

        residual = 1.0
        if settings.get("depth_alpha_enabled"):
            residual = factor("depth_multiplier") ** -min(factor("depth_alpha_exp"), 8)
        if not settings.get("mup_enabled"):
            return cls(residual=residual)
        return cls(
            embedding=factor("mup_input_alpha"),
            # muP divides attention scores by the head width, and not by its square root.
            attention=1 if settings.get("mup_disable_attention_scaling") else spec.head_width**-0.5,
            residual=residual,
            logits=factor("mup_output_alpha") / factor("mup_width_multiplier"),
        )

    def inverse(self) -> "Multipliers":
        return Multipliers(**{name: 1 / factor for name, factor in vars(self).items()})

    def fold_into(self, weights: dict[str, Tensor], spec: TransformerSpec) -> None:
        """Change the weights in place, so that the plain transformer computes the same logits."""
        if self == Multipliers():
            return
        # A tied head grows with the embedding, so the last norm must make up for that.
        is_tied = weights.get(HEAD) is weights[EMBEDDING]
        for name, weight in weights.items():
            if name in (EMBEDDING, POSITIONS):
                weight *= self.embedding
            elif ".c_attn." in name:
                weight[: spec.width] *= self.attention  # the queries
            elif ".c_proj." in name:
                weight *= self.residual
            elif name.startswith("ln_f."):
                weight *= self.logits / (self.embedding if is_tied else 1)
