"""Sorts a model's settings into those that we follow, that do not matter, and that we must name.

A fork can change what a model computes without changing its weights' names or shapes. Its settings
are then the only sign.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from rewardcli.errors import ModelError

GELUS: dict[str, Literal["none", "tanh"]] = {
    "gelu_new": "tanh",
    "gelu_pytorch_tanh": "tanh",
    "gelu": "none",
}

_NAMED = 8
_OFF = (None, False)

# Settings of forks and other trainers that change the model's output, with the values that do not.
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ["use_alibi", "alibi", "use_rope", "rope", "rotary", "rope_interleaved", "use_rmsnorm"],
        _OFF,
    ),
    **dict.fromkeys(
        ["use_post_ln", "post_norm", "use_parallel_mlp", "parallel_residual", "parallel_block"],
        _OFF,
    ),
    **dict.fromkeys(["qk_norm", "use_qk_norm", "use_nGPT", "use_moe", "use_swiglu"], _OFF),
    **dict.fromkeys(["window_size", "sliding_window", "attention_window", "clip_qkv"], _OFF),
    **dict.fromkeys(
        ["softcap", "logit_softcap", "attn_logit_softcapping", "final_logit_softcapping"], _OFF
    ),
    **dict.fromkeys(
        ["scale_attn_by_inverse_layer_idx", "use_embedding_scale", "multi_query"], _OFF
    ),
    **dict.fromkeys(["use_mup", "mup", "mup_enabled", "mup_scale_qk_dot_by_d"], _OFF),
    **dict.fromkeys(["mup_embeddings_scale", "mup_width_scale", "mup_output_alpha"], (None, 1)),
    **dict.fromkeys(["logit_scale", "logits_scaling", "embedding_multiplier"], (None, 1)),
    **dict.fromkeys(["causal", "is_causal", "scale_attn_weights"], (None, True)),
    **dict.fromkeys(["norm_type", "norm_variant_attn", "norm_variant_output"], (None, "layernorm")),
    **dict.fromkeys(["softmax_variant_attn", "softmax_variant_output"], (None, "softmax")),
    "attention_variant": (None, "causal"),
    "position_embedding_type": (None, "absolute", "learned", "learned_absolute"),
    "use_scaled_rope": _OFF,
    "rope_variant": (None, "rope"),
}

# These shape training, or speed, or are records. None of them changes a trained model's logits.
_HARMLESS = re.compile(
    r"""
    _.* | (.*_)?(dropout|pdrop|drop_rate|drop_path|lr|seed|version|batch_size|iters|interval)(_.*)?
    | (.*_)?(init|initializer|checkpointing|flash|warmup|optimizer|wandb|unsloth)(_.*)?
    | learning_rate | weight_decay | betas? | beta[12] | adam_.* | grad_clip | label_smoothing
    | gradient_accumulation_steps | (max_|num_)?(epochs|steps) | eval_only | always_save_checkpoint
    | out_dir | dataset | backend | device | compile | (torch_)?dtype | name | model_name
    """,
    re.VERBOSE,
)


def review(
    settings: Mapping[Any, Any], is_known: Callable[[str], bool], source: object
) -> list[str]:
    """Refuse settings that change the output and are not followed. Warn of other unknown ones."""
    others = {str(key): value for key, value in settings.items() if not is_known(str(key))}
    changing = [
        f"{key}={value!r:.40}"
        for key, value in others.items()
        if key in _PLAIN_VALUES and _comparable(value) not in _PLAIN_VALUES[key]
    ]
    if changing:
        raise unimplemented(source, _listed(changing))
    unknown = [key for key in others if key not in _PLAIN_VALUES and not _HARMLESS.fullmatch(key)]
    if not unknown:
        return []
    return [
        f"{source} has settings that rewardcli does not know and does not apply: "
        f"{_listed(unknown)}. If they change what the model computes, the results will be wrong."
    ]


def unimplemented(source: object, setting: str) -> ModelError:
    return ModelError(
        f"{source} has {setting}, which changes what the model computes and is not implemented.",
        "Export the model to an architecture that transformers knows, or sample it with its own "
        "code and store the samples with rewardcli.save_reward_dataset().",
    )


def count(settings: Mapping[Any, Any], key: str, source: object, default: int | None = None) -> int:
    value = settings.get(key) or default
    if type(value) is not int or value < 1:
        raise ModelError(f"{source}: its setting {key} is {value!r:.40}, not a positive count.")
    return value


def number(settings: Mapping[Any, Any], key: str, source: object, default: float) -> float:
    value = settings.get(key, default)
    if not (isinstance(value, int | float) and 0 < value < 1e30):
        raise ModelError(f"{source}: its setting {key} is {value!r:.40}, not a positive number.")
    return value


def _comparable(value: Any) -> Any:
    if isinstance(value, str):
        return value.lower().replace("layer_norm", "layernorm")
    return value if isinstance(value, int | float | None) else repr(value)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(name[:80] for name in names[:_NAMED]) + more
