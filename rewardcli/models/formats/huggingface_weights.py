"""Converts between the tensors in a Hugging Face folder and our transformer, in both directions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rewardcli.errors import ModelError
from rewardcli.models.architecture import EMBEDDING, HEAD
from rewardcli.models.formats.huggingface_config import gpt2_spec, is_plain_gpt2, is_plain_llama
from rewardcli.models.formats.llama_config import llama_spec
from rewardcli.models.formats.llama_weights import HUGGING_FACE
from rewardcli.models.transformer import Transformer
from rewardcli.models.weights import check_shapes, copy_of, is_unused, own_names, without_buffers

_END = 50256


def from_stored(
    state: Mapping[str, Tensor], config: Mapping[str, Any], source: str, precision: str
) -> Transformer:
    """GPT-2's family is small, so it is read in float32 whatever the precision."""
    if is_plain_gpt2(config):
        return _read_gpt2(own_names(state, source), config, source)
    return _read_llama(own_names(state, source), config, source, precision)


def to_stored(gpt: Transformer, config: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors under transformers' names, and the settings for config.json."""
    state, settings = (_stored_gpt2 if gpt.spec.is_gpt2_family else _stored_llama)(gpt, config)
    settings = settings | {"tie_word_embeddings": gpt.is_tied, "dtype": "float32"}
    settings.pop("torch_dtype", None)  # the older name of `dtype`
    return state, settings


def _read_gpt2(state: Mapping[str, Tensor], config: Mapping[str, Any], source: str) -> Transformer:
    spec = gpt2_spec(config, source)
    stored = without_buffers(state, spec, source)
    weights = {name: w.T if _is_transposed(name, w) else w for name, w in stored.items()}
    if EMBEDDING in weights and config.get("tie_word_embeddings", True):
        weights.setdefault(HEAD, weights[EMBEDDING])  # as in transformers, a stored one wins
    check_shapes(weights, spec.shapes(), source)
    return Transformer(spec, copy_of(weights, source))


def _read_llama(
    state: Mapping[str, Tensor], config: Mapping[str, Any], source: str, precision: str
) -> Transformer:
    # Old folders hold rotary speeds from before any scaling. transformers ignores those too.
    weights = {key: weight for key, weight in state.items() if not is_unused(key)}
    tables = [HUGGING_FACE.key(EMBEDDING), HEAD]
    stored = [weights[key] for key in tables if key in weights]
    if stored and config.get("tie_word_embeddings"):  # a folder may hold either, or both
        weights = dict.fromkeys(tables, stored[0]) | weights
    return HUGGING_FACE.read(weights, llama_spec(config, source), source, getattr(torch, precision))


def _is_transposed(name: str, weight: Tensor) -> bool:
    """GPT-2 stores the matrices inside its layers as [in, out]."""
    return name.startswith("h.") and weight.ndim == 2


def _stored_llama(
    gpt: Transformer, config: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not (is_plain_llama(config) and llama_spec(config, "the config") == gpt.spec):
        raise ModelError("A model of the Llama family is written with a config that describes it.")
    weights = HUGGING_FACE.stored(gpt)
    head = weights.pop(HEAD)
    state = {f"model.{key}": weight for key, weight in weights.items()}
    return state if gpt.is_tied else state | {HEAD: head}, config


def _stored_gpt2(
    gpt: Transformer, config: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    spec, weights = gpt.spec, gpt.to("cpu").weights
    if spec.rotary_base:
        raise ModelError("A GPT-2 folder cannot hold this model: it has rotary positions.")
    state = {}
    for name, shape in replace(spec, bias=True).shapes().items():
        weight = weights[name].detach() if name in weights else weights[EMBEDDING].new_zeros(shape)
        if name != HEAD:
            stored = weight.T if _is_transposed(name, weight) else weight
            state[f"transformer.{name}"] = stored.contiguous()
        elif not gpt.is_tied:
            state[HEAD] = weight.contiguous()
    # Without these, transformers takes GPT-2's end-of-text id, which a small vocabulary lacks.
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], _END if spec.vocab_size > _END else None)
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": spec.layers,
        "n_head": spec.heads,
        "n_embd": spec.width,
        "n_inner": spec.hidden,
        "n_positions": spec.context,
        "vocab_size": spec.vocab_size,
        "activation_function": "gelu_new" if spec.gelu == "tanh" else "gelu",
        "layer_norm_epsilon": spec.eps,
    }
    return state, ends | config | settings
