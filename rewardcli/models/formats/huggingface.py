"""Hugging Face folders and hub names. GPT-2's family runs in our own transformer."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from rewardcli import hub
from rewardcli.errors import ModelError, first_line
from rewardcli.files import read_json_object, stamp, write_atomically
from rewardcli.models.architecture import EMBEDDING, HEAD
from rewardcli.models.formats.foreign import ADAPTER_CONFIG, adapter_error
from rewardcli.models.formats.huggingface_config import (
    bos_of,
    check_causal,
    config_warnings,
    context_of,
    gpt2_spec,
    is_plain_gpt2,
    text_config,
)
from rewardcli.models.formats.settings import count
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


@dataclass(kw_only=True)
class Pretrained(LanguageModel):
    config: dict[str, Any]
    config_path: Path
    _loaded: dict[str, Any] = field(default_factory=dict, init=False)
    """The transformers model in each precision that has been asked for."""

    def tokenizer(self) -> Claim | None:
        return claim_of_folder(self.name)

    def parameters(self) -> int:
        return self._parameters

    @cached_property
    def _parameters(self) -> int:
        files = map(self._open, self.files()[1:])
        return sum(math.prod(f.get_slice(key).get_shape()) for f in files for key in f.keys())  # noqa: SIM118

    def _paths(self) -> list[Path]:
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

    def _network(self, device: "torch.device | str") -> Network:
        if is_plain_gpt2(self.config):
            return self._gpt.to(device)
        model = self._causal_lm("float32", device)
        return lambda ids: model(input_ids=ids, use_cache=False).logits

    def _decoder(self, runtime: "Runtime") -> "Decoder":
        if is_plain_gpt2(self.config):
            from rewardcli.models.decoders.dense import gpt_decoder

            return gpt_decoder(self._gpt, runtime)
        from rewardcli.models.decoders.transformers import hf_decoder

        model = self._causal_lm(runtime.precision, runtime.device)
        return hf_decoder(self.name, model, runtime, self.context)

    def _causal_lm(self, precision: str, device: "torch.device | str") -> Any:
        from rewardcli.models.causal_lm import detach_from_files, load_causal_lm, shallow_copy

        if precision not in self._loaded:
            self.parameters()  # names a damaged file, and is counted while the files are there
            with self.reading_weights():
                model = load_causal_lm(self.name, self.config_path.parent, precision)
                if self.revision is None:
                    detach_from_files(model)
            self._loaded[precision] = model
        return shallow_copy(self._loaded[precision], device)

    @cached_property
    def _gpt(self) -> "Transformer":
        from rewardcli.models.transformer import Transformer
        from rewardcli.models.weights import check_shapes, copy_of, own_names, without_buffers

        spec = gpt2_spec(self.config, self.name)
        self.parameters()
        with self.reading_weights():
            files = map(self._open, self._weight_files)
            state = {key: f.get_tensor(key) for f in files for key in f.keys()}  # noqa: SIM118
            stored = without_buffers(own_names(state, self.name), spec, self.name)
            weights = {name: w.T if _is_transposed(name, w) else w for name, w in stored.items()}
            if EMBEDDING in weights and self.config.get("tie_word_embeddings", True):
                weights.setdefault(
                    HEAD, weights[EMBEDDING]
                )  # as in transformers, a stored one wins
            check_shapes(weights, spec.shapes(), self.name)
            return Transformer(spec, copy_of(weights, self.name))


def open_pretrained(name: str, revision: str | None = None) -> Pretrained:
    path = hub.fetch(name, "config.json", revision)
    # With an adapter beside a whole model, transformers would apply it only if PEFT is installed.
    if (path is None or Path(name).is_dir()) and (adapter := hub.fetch(name, ADAPTER_CONFIG)):
        base = read_json_object(adapter, ModelError).get("base_model_name_or_path")
        raise adapter_error(name, base)
    if path is None:
        what = "holds no config.json or ckpt.pt" if Path(name).is_dir() else "is not on the hub"
        raise ModelError(
            f"{name} {what}.", "--model takes a checkpoint, a model folder or a hub name."
        )
    opened_as, config = stamp(path), read_json_object(path, ModelError)
    check_causal(config, name)
    size, revision = count(text_config(config), "vocab_size", name), hub.revision_of(name, path)
    context, context_note = context_of(config, name)

    def read(filename: str) -> dict[str, Any] | None:
        found = hub.fetch(name, filename, revision, optional=True)
        return read_json_object(found, ModelError) if found else None

    bos, needs_bos = bos_of(config, read)
    bos = bos if bos is not None and 0 <= bos < size else None
    warnings = config_warnings(config, name)
    if needs_bos and bos is None:
        warnings.append(f"{name} expects a BOS token, but names no valid id, so none is given.")
    return Pretrained(
        name=name,
        vocab_size=size,
        context=context,
        context_note=context_note,
        default_block_size=min(context or _LONGEST_DEFAULT_BLOCK, _LONGEST_DEFAULT_BLOCK),
        summary=f"{config.get('model_type', 'unknown type')}, vocabulary {size:,}",
        revision=revision,
        warnings=tuple(warnings),
        bos=bos if needs_bos else None,
        listed_bos=bos,
        stamps={path: opened_as},
        config=config,
        config_path=path,
    )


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
