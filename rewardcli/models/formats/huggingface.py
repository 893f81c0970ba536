"""Hugging Face folders and hub names. GPT-2's family runs in our own transformer."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from safetensors import SafetensorError, safe_open

from rewardcli import hub
from rewardcli.errors import ModelError, first_line
from rewardcli.files import read_json_object, write_atomically
from rewardcli.models.architecture import EMBEDDING, HEAD, TransformerSpec
from rewardcli.models.language_model import LanguageModel, Network
from rewardcli.tokenization.detection import claim_of_folder
from rewardcli.tokenization.meta import Claim

if TYPE_CHECKING:
    import torch

    from rewardcli.models.decoders.base import Decoder
    from rewardcli.models.runtime import Runtime
    from rewardcli.models.transformer import Transformer

_LONGEST_DEFAULT_BLOCK = 1024
_END = 50256
_GELUS: dict[str, Literal["none", "tanh"]] = {
    "gelu_new": "tanh",
    "gelu_pytorch_tanh": "tanh",
    "gelu": "none",
}


@dataclass(kw_only=True)
class Pretrained(LanguageModel):
    config: dict[str, Any]
    config_path: Path

    def tokenizer(self) -> Claim | None:
        return claim_of_folder(self.name)

    def files(self) -> list[Path]:
        return [self.config_path, *self._weight_files]

    @cached_property
    def _weight_files(self) -> list[Path]:
        def fetch(name: str, optional: bool = False) -> Path | None:
            return hub.fetch(self.name, name, self.revision, optional=optional)

        names = ["model.safetensors"]
        if index := fetch("model.safetensors.index.json", optional=True):
            names = sorted(set(read_json_object(index, ModelError).get("weight_map", {}).values()))
        paths = [path for name in names if (path := fetch(name))]
        if not paths or len(paths) < len(names):
            raise ModelError(
                f"{self.name} lacks its weights in safetensors ({', '.join(names[:3])}).",
                "Pickled weights are not read. Convert them with save_pretrained().",
            )
        return paths

    def _open(self, path: Path) -> Any:
        try:
            return safe_open(path, "pt")
        except SafetensorError as error:
            raise ModelError(f"{path} is damaged or cut short: {first_line(error)}") from error

    def parameters(self) -> int:
        files = map(self._open, self._weight_files)
        return sum(math.prod(f.get_slice(key).get_shape()) for f in files for key in f.keys())  # noqa: SIM118

    @property
    def _is_plain_gpt2(self) -> bool:
        config = self.config
        return (
            config.get("model_type") == "gpt2"
            and config.get("activation_function", "gelu_new") in _GELUS
            and config.get("scale_attn_weights", True)
            and not config.get("scale_attn_by_inverse_layer_idx")
        )

    def network(self, device: "torch.device | str" = "cpu") -> Network:
        if self._is_plain_gpt2:
            return self._gpt().to(device)
        from rewardcli.models.decoders.transformers import load_causal_lm

        model = load_causal_lm(self.name, self.files()[0].parent, "float32").to(device)
        return lambda ids: model(input_ids=ids, use_cache=False).logits

    def decoder(self, runtime: "Runtime") -> "Decoder":
        if self._is_plain_gpt2:
            from rewardcli.models.decoders.dense import gpt_decoder

            return gpt_decoder(self._gpt(), runtime)
        from rewardcli.models.decoders.transformers import hf_decoder, load_causal_lm

        model = load_causal_lm(self.name, self.files()[0].parent, runtime.precision)
        return hf_decoder(model, runtime, self.context)

    def _gpt(self) -> "Transformer":
        from rewardcli.models.transformer import Transformer
        from rewardcli.models.weights import check_shapes, copy_of, own_names

        config = self.config
        width = _count(config, self.name, "n_embd")
        spec = TransformerSpec(
            layers=_count(config, self.name, "n_layer"),
            heads=_count(config, self.name, "n_head"),
            width=width,
            hidden=config.get("n_inner") or 4 * width,
            vocab_size=self.vocab_size,
            context=_count(config, self.name, "n_positions"),
            gelu=_GELUS[config.get("activation_function", "gelu_new")],
            eps=config.get("layer_norm_epsilon", 1e-5),
        )
        files = map(self._open, self._weight_files)
        stored = own_names({key: f.get_tensor(key) for f in files for key in f.keys()})  # noqa: SIM118
        weights = {name: w.T if _is_transposed(name, w) else w for name, w in stored.items()}
        if EMBEDDING in weights and config.get("tie_word_embeddings", True):
            weights.setdefault(HEAD, weights[EMBEDDING])  # as in transformers, a stored head wins
        check_shapes(weights, spec.shapes(), self.name)
        return Transformer(spec, copy_of(weights, self.name))


def _is_transposed(name: str, weight: "torch.Tensor") -> bool:
    """GPT-2 stores the matrices inside its layers as [in, out]."""
    return name.startswith("h.") and weight.ndim == 2


def write_pretrained(
    folder: Path, gpt: "Transformer", config: Mapping[str, Any] | None = None
) -> None:
    """Write a folder that transformers loads as GPT-2. `config` gives its other settings."""
    from safetensors.torch import save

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
    settings = (ends | dict(config or {})) | {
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
        "tie_word_embeddings": gpt.is_tied,
        "dtype": "float32",
    }
    settings.pop("torch_dtype", None)  # the older name of `dtype`
    write_atomically(folder / "model.safetensors", save(state, {"format": "pt"}))
    write_atomically(folder / "config.json", json.dumps(settings, indent=2).encode())


def open_pretrained(name: str, revision: str | None = None) -> Pretrained:
    path = hub.fetch(name, "config.json", revision)
    if path is None:
        what = "holds no config.json or ckpt.pt" if Path(name).is_dir() else "is not on the hub"
        raise ModelError(
            f"{name} {what}.", "--model takes a checkpoint, a model folder or a hub name."
        )
    config = read_json_object(path, ModelError)
    kinds = [str(kind) for kind in config.get("architectures") or []]
    endings = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "GPT2Model")
    if config.get("is_encoder_decoder") or (kinds and not kinds[0].endswith(endings)):
        raise ModelError(
            f"{name} is a {(kinds or ['sequence-to-sequence model'])[0]}, not a causal language "
            "model, so it cannot continue text."
        )
    text = config.get("text_config") or config
    limits = ("n_positions", "max_position_embeddings", "max_seq_len", "n_ctx")
    context = next((_count(text, name, key) for key in limits if text.get(key)), None)
    rows = _count(text, name, "vocab_size")
    return Pretrained(
        name=name,
        vocab_size=rows,
        context=context,
        default_block_size=min(context or _LONGEST_DEFAULT_BLOCK, _LONGEST_DEFAULT_BLOCK),
        summary=f"{config.get('model_type', 'unknown type')}, {rows:,} rows",
        revision=hub.revision_of(name, path),
        config=config,
        config_path=path,
    )


def _count(config: dict[str, Any], name: str, key: str) -> int:
    value = config.get(key)
    if type(value) is not int or value < 1:
        raise ModelError(f"{name}: {key} in its config.json is {value!r:.40}, not a count.")
    return value
