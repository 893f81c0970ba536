"""Turns the config.json of a Llama, SmolLM, Qwen or Mistral model into our transformer's spec."""

import math
from collections.abc import Mapping
from typing import Any

from rewardcli.errors import ModelError
from rewardcli.models.architecture import RotaryScaling, TransformerSpec
from rewardcli.models.formats.settings import count, number

# Each model type's own settings, with the values that transformers gives them if they are absent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": None, "max_window_layers": None},
}
_DEFAULTS["qwen3"] = _DEFAULTS["qwen2"] | {"head_dim": 128}

_SIZES = (
    *("num_hidden_layers", "num_attention_heads", "hidden_size", "intermediate_size"),
    *("vocab_size", "max_position_embeddings"),
)
# If one of these is on, the model is left to transformers.
_NOT_OURS = (
    *("attention_bias", "mlp_bias", "use_sliding_window"),
    *("quantization_config", "per_layer_config", "text_config"),
)
_ORIGINAL = "original_max_position_embeddings"
_SETTINGS = {
    *_SIZES,
    *_NOT_OURS,
    *("num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps", "tie_word_embeddings"),
    *("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", _ORIGINAL),
    *("layer_types", "auto_map", "max_sequence_length"),
}
_ANY_ROTARY_SETTINGS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL}
_ROTARY_SETTINGS: dict[str, set[str]] = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_slow", "beta_fast", "attention_factor"},
}


def is_llama_family(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in _DEFAULTS


def llama_settings(config: Mapping[str, Any]) -> set[str]:
    """The names of the settings that are read for this model type."""
    return _SETTINGS | set(_DEFAULTS[config["model_type"]])


def llama_obstacle(config: Mapping[str, Any]) -> str | None:
    """The setting that keeps a model of this family out of our transformer, if there is one."""
    if absent := [key for key in _SIZES if not config.get(key)]:
        return f"no {absent[0]}"
    if switched_on := [key for key in _NOT_OURS if config.get(key)]:
        return switched_on[0]
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"hidden_act={config['hidden_act']!r:.40}"
    if layers := config.get("layer_types"):
        is_full = isinstance(layers, list) and all(kind == "full_attention" for kind in layers)
        if not is_full or config["model_type"] == "mistral":
            return "layer_types"
    rotary = _rotary_settings(config)
    kind = str(rotary["rope_type"])
    if kind not in _ROTARY_SETTINGS or (kind != "default" and "factor" not in rotary):
        return f"rope_type={kind!r:.40}"
    if others := sorted(set(rotary) - _ANY_ROTARY_SETTINGS - _ROTARY_SETTINGS[kind]):
        return f"the rotary setting {others[0]:.40}"
    return "partial_rotary_factor" if rotary.get("partial_rotary_factor", 1) != 1 else None


def llama_spec(config: Mapping[str, Any], name: str) -> TransformerSpec:
    """For a config that has no obstacle."""
    kind, rotary = config["model_type"], _rotary_settings(config)
    config = _DEFAULTS[kind] | dict(config)
    layers, heads, width, hidden, vocab_size, context = (count(config, k, name) for k in _SIZES)
    window = count(config, "sliding_window", name, context) if kind == "mistral" else context
    spec = TransformerSpec(
        layers=layers,
        heads=heads,
        kv_heads=count(config, "num_key_value_heads", name, heads),
        head_width=count(config, "head_dim", name, width // heads),
        width=width,
        hidden=hidden,
        vocab_size=vocab_size,
        context=context,
        bias=False,
        qkv_bias=kind == "qwen2",
        norm="rms",
        qk_norm=kind == "qwen3",
        swiglu=True,
        rotary_base=number(rotary, "rope_theta", name, 10000.0),
        rotary_scaling=_scaling(rotary, name, context),
        window=window if window < context else None,
        eps=number(config, "rms_norm_eps", name, 1e-6),
    )
    check_heads(spec, name)
    return spec


def check_heads(spec: TransformerSpec, source: object) -> None:
    if spec.heads % spec.kv_heads:
        raise ModelError(
            f"{source}: its {spec.heads} query heads cannot be shared out among its "
            f"{spec.kv_heads} key and value heads."
        )
    if spec.head_width % 2:
        raise ModelError(
            f"{source}: its heads are {spec.head_width} wide, but rotary positions need an even "
            "width."
        )


def _rotary_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Joins the two spellings of transformers 4 and 5, in the order of precedence that 5 has."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    given = given if isinstance(given, dict) else {"rope_type": given}
    settings = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    settings |= {"rope_type": given.get("type", "default")} | given
    settings[_ORIGINAL] = config.get(_ORIGINAL) or given.get(_ORIGINAL)
    return {"rope_type": "default"} | {k: v for k, v in settings.items() if v is not None}


def _scaling(rotary: Mapping[str, Any], name: str, context: int) -> RotaryScaling | None:
    kind = rotary["rope_type"]
    if kind == "default":
        return None
    factor = number(rotary, "factor", name, 1.0)
    if kind == "linear":
        return RotaryScaling(kind=kind, factor=factor)
    if kind == "llama3":
        slow = number(rotary, "low_freq_factor", name, 1.0)
        fast, gain = number(rotary, "high_freq_factor", name, 4.0), 1.0
    else:
        slow, fast = number(rotary, "beta_slow", name, 1.0), number(rotary, "beta_fast", name, 32.0)
        gain = number(rotary, "attention_factor", name, 1 + 0.1 * math.log(max(factor, 1)))
    return RotaryScaling(
        kind=kind,
        factor=factor,
        original_context=count(rotary, _ORIGINAL, name, context),
        slow_turns=slow,
        fast_turns=fast,
        gain=gain,
    )
