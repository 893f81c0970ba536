"""What a Hugging Face model's small files say: its architecture, its limits and its BOS token.

None of this imports torch or transformers, so that opening a model is quick.
"""

import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rewardcli import hub
from rewardcli.errors import ModelError
from rewardcli.files import read_json_object
from rewardcli.models.architecture import TransformerSpec
from rewardcli.models.formats.llama_config import is_llama_family, llama_obstacle, llama_settings
from rewardcli.models.formats.settings import GELUS, count, number, review

Config = Mapping[str, Any]
Read = Callable[[str], Config | None]
"""Returns one of the model's JSON files, or None if it has no such file."""

LONGEST_DEFAULT_BLOCK = 1024

_GPT2_SETTINGS = {
    *("n_layer", "n_head", "n_embd", "n_inner", "n_positions", "n_ctx", "vocab_size"),
    *("activation_function", "layer_norm_epsilon", "tie_word_embeddings"),
    *("reorder_and_upcast_attn", "add_cross_attention", "n_special", "predict_special_tokens"),
}
# Records, other heads' settings, and defaults for transformers' own sampling, which we do not use.
_ABOUT_ANY_MODEL = re.compile(
    r"""
    model_type | architectures | use_cache | is_(encoder_)?decoder | is_llama_config | problem_type
    | transformers[._].* | summary_.* | output_.* | return_dict.* | .*_token_ids? | tokenizer_class
    | id2label | label2id | num_labels | task_specific_params | finetuning_task | prefix
    | torchscript | use_bfloat16 | tf_legacy_loss | chunk_size_feed_forward | tie_encoder_decoder
    | cross_attention_hidden_size | pretraining_tp | cache_implementation
    | do_sample | temperature | top_[kp] | typical_p | (min|max)_length | num_beam.* | .*_penalty
    | early_stopping | .*no_repeat_ngram_size | bad_words_ids | num_return_sequences
    | .*suppress_tokens | remove_invalid_values
    """,
    re.VERBOSE,
)
# Left in the configs of well-known models (BLOOM, Falcon, Gemma 2, Mamba, Qwen2) by the code that
# trained them. They repeat other settings, or only chose between equivalent kernels.
_LEFTOVERS = {
    *("attention_softmax_in_fp32", "masked_softmax_fusion", "skip_bias_add", "skip_bias_add_qkv"),
    *("offset_alibi", "n_inner", "sliding_window_size", "hidden_act", "d_model", "d_inner"),
    *("rms_norm", "fused_add_norm", "ssm_cfg", "pad_vocab_size_multiple"),
}
_HARMLESS_IF_FALSE = ("use_mrope", "apply_residual_connection_post_layernorm")


def check_causal(config: Config, name: str) -> None:
    kinds = [str(kind) for kind in config.get("architectures") or []]
    endings = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "GPT2Model")
    if config.get("is_encoder_decoder") or (kinds and not kinds[0].endswith(endings)):
        raise ModelError(
            f"{name} is a {(kinds or ['sequence-to-sequence model'])[0]}, not a causal language "
            "model, so it cannot continue text."
        )


_NEOX_TOKENIZER_TYPES = frozenset(
    ["falcon_mamba", "gpt_neox", "mamba", "mamba2", "mpt", "olmo", "olmoe", "rwkv", "xlstm"]
)


def text_config(config: Config) -> Config:
    """A model that also takes images keeps its language model's settings apart."""
    text = config.get("text_config")
    return text if text and isinstance(text, dict) else config


def is_plain_gpt2(config: Config) -> bool:
    return bool(
        config.get("model_type") == "gpt2"
        and str(config.get("activation_function", "gelu_new")) in GELUS
        and config.get("scale_attn_weights", True)
        and not config.get("scale_attn_by_inverse_layer_idx")
    )


def is_plain_llama(config: Config) -> bool:
    return is_llama_family(config) and llama_obstacle(config) is None


def gpt2_spec(config: Config, name: str) -> TransformerSpec:
    width, heads = count(config, "n_embd", name), count(config, "n_head", name)
    if width % heads:
        raise ModelError(f"{name}: its width, {width}, is not a multiple of its {heads} heads.")
    return TransformerSpec(
        layers=count(config, "n_layer", name),
        heads=heads,
        width=width,
        hidden=count(config, "n_inner", name, 4 * width),
        vocab_size=count(config, "vocab_size", name),
        context=count(config, "n_positions", name),
        gelu=GELUS[config.get("activation_function", "gelu_new")],
        eps=number(config, "layer_norm_epsilon", name, 1e-5),
    )


def context_of(config: Config, name: str) -> tuple[int | None, str | None]:
    """The longest sequence that we run, and the reason if that is less than the model claims."""
    text = text_config(config)
    limits = ("n_positions", "max_position_embeddings", "max_seq_len", "n_ctx")
    context = next((count(text, key, name) for key in limits if text.get(key)), None)
    rope = text.get("rope_parameters") or text.get("rope_scaling")
    kinds = ("longrope", "su", "yarn") if text.get("model_type") == "phi3" else ("longrope",)
    if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in kinds:
        key = "original_max_position_embeddings"
        switch = count(text if text.get(key) else rope, key, name, context)
        if context is None or switch < context:
            return switch, (
                f"Past {switch:,} tokens, this model changes the rotary scaling of every position, "
                "so a KV cache would give wrong logits."
            )
    return context, None


def config_warnings(config: Config, name: str) -> list[str]:
    """Refuse or name the settings that the code which will run this model does not read."""
    if config.get("pruned_heads"):
        raise ModelError(f"{name} has pruned_heads, which is not implemented.")
    settings = {**config, **text_config(config)}
    for key in ("pruned_heads", *_HARMLESS_IF_FALSE):
        if not settings.get(key):
            settings.pop(key, None)
    known = _GPT2_SETTINGS
    if not is_plain_gpt2(config):
        kinds = {str(part.get("model_type")) for part in (config, text_config(config))}
        known = llama_settings(config) if is_plain_llama(config) else _words_in_transformers(kinds)
        if not known:
            return []  # loading it will say that transformers is missing, or does not know it
        known |= _LEFTOVERS
        # Models converted from Mistral keep its window, and transformers is their reference code.
        if "sliding_window" not in known and settings.get("sliding_window"):
            settings[f"sliding_window={settings.pop('sliding_window')}"] = None
    return review(settings, lambda key: key in known or bool(_ABOUT_ANY_MODEL.fullmatch(key)), name)


def _words_in_transformers(model_types: set[str]) -> set[str]:
    """A setting can have an effect only if its name occurs in the code for that architecture."""
    try:
        spec = find_spec("transformers")
    except ValueError:
        return set()
    if spec is None or spec.origin is None:
        return set()
    package = Path(spec.origin).parent
    names = {kind.replace("-", "_").removesuffix("_text") for kind in model_types}
    own = [
        path
        for name in filter(str.isidentifier, names)
        for pattern in ("configuration_*.py", "modeling_*.py")
        for path in (package / "models" / name).glob(pattern)
    ]
    common = [*package.glob("configuration_utils.py"), *package.glob("modeling_rope_utils.py")]
    paths = own + common if own else []
    words = {word for path in paths for word in re.findall(r"\w+", path.read_text("utf-8"))}
    return words and words | {"auto_map", "quantization_config"}


def json_reader(name: str, revision: str | None) -> Read:
    def read(filename: str) -> Config | None:
        found = hub.fetch(name, filename, revision, optional=True)
        return read_json_object(found, ModelError) if found else None

    return read


def bos_of(config: Config, read: Read) -> tuple[int | None, bool]:
    """The model's BOS id, and whether transformers' AutoTokenizer puts that before every text."""
    listed = text_config(config).get("bos_token_id", config.get("bos_token_id"))
    bos, kind = listed if type(listed) is int else None, str(config.get("model_type"))
    settings = read("tokenizer_config.json") or {}
    if (tokenizer := read("tokenizer.json")) is None:
        # With no tokenizer to ask, Gemma is the family whose every member is useless without BOS.
        if not settings.get("add_bos_token", "gemma" in kind):
            return bos, False
        own = _id_of(settings.get("bos_token"), settings, read)
        return bos if own is None else own, True
    # Beside a tokenizer.json, transformers ignores add_bos_token.
    if (first := _first_special_id(tokenizer.get("post_processor"))) is None:
        return bos, False
    # GPT-NeoX's tokenizer class throws the file's post-processor away.
    named = str(settings.get("tokenizer_class") or "GPTNeoX")
    return first, not (kind in _NEOX_TOKENIZER_TYPES and named.startswith("GPTNeoX"))


def end_ids_of(config: Config, read: Read) -> tuple[int, ...]:
    """As in transformers, a generation config overrules the model's. Nothing else in it is read."""
    if (settings := read("generation_config.json")) is None:
        settings = config if config.get("eos_token_id") is not None else text_config(config)
    listed = settings.get("eos_token_id")
    ids = listed if isinstance(listed, list) else [listed]
    return tuple(dict.fromkeys(i for i in ids if type(i) is int and i >= 0))


def _id_of(token: Any, settings: Config, read: Read) -> int | None:
    """The id of a special token, in a tokenizer that has no tokenizer.json."""
    if not isinstance(text := token.get("content") if isinstance(token, dict) else token, str):
        return None
    added = settings.get("added_tokens_decoder")
    for key, entry in added.items() if isinstance(added, dict) else ():
        if isinstance(entry, dict) and entry.get("content") == text and key.isdecimal():
            return int(key)
    found = (read("vocab.json") or {}).get(text)
    return found if type(found) is int else None


def _first_special_id(processor: Any) -> int | None:
    """The id that a tokenizer.json's post-processor puts first, if it adds any there."""
    match processor:
        case {"type": "Sequence", "processors": [*steps]}:
            return next((i for i in map(_first_special_id, steps) if i is not None), None)
        case {"cls": [_, int(first)]}:  # BERT's and RoBERTa's
            return first
        case {"single": [{"SpecialToken": {"id": str(token)}}, *_], "special_tokens": dict(tokens)}:
            match tokens.get(token):
                case {"ids": [int(first), *_]}:
                    return first
    return None
