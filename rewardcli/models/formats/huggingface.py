"""Hugging Face folders and hub names. The GPT-2 and Llama families run in our own transformer."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from rewardcli import hub
from rewardcli.errors import ModelError, first_line
from rewardcli.files import read_json_object, stamp, write_atomically
from rewardcli.models.formats.foreign import ADAPTER_CONFIG, adapter_error, refuse_trainer_folder
from rewardcli.models.formats.huggingface_config import (
    LONGEST_DEFAULT_BLOCK,
    bos_of,
    check_causal,
    config_warnings,
    context_of,
    end_ids_of,
    is_plain_gpt2,
    is_plain_llama,
    json_reader,
    text_config,
)
from rewardcli.models.formats.llama_config import is_llama_family, llama_obstacle
from rewardcli.models.formats.settings import count
from rewardcli.models.language_model import LanguageModel, Network
from rewardcli.models.side_files import copy_side_files
from rewardcli.tokenization.detection import claim_of_folder
from rewardcli.tokenization.meta import Claim

if TYPE_CHECKING:
    import torch

    from rewardcli.models.decoders.base import Decoder
    from rewardcli.models.runtime import Runtime
    from rewardcli.models.trainable import Trainable
    from rewardcli.models.transformer import Transformer

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(kw_only=True)
class Pretrained(LanguageModel):
    config: dict[str, Any]
    config_path: Path
    _loaded: dict[str, Any] = field(default_factory=dict, init=False)
    """The model, ours or transformers', in each precision that has been asked for."""

    def tokenizer(self) -> Claim | None:
        return claim_of_folder(self.name)

    def parameters(self) -> int:
        return self._parameters

    @cached_property
    def _parameters(self) -> int:
        files = map(self._open, self.files()[1:])
        return sum(math.prod(f.get_slice(key).get_shape()) for f in files for key in f.keys())  # noqa: SIM118

    def save(self, changed: Any, folder: Path) -> None:
        """The weights are written in float32, which keeps changes too small for bfloat16."""
        if self._is_ours:
            write_pretrained(folder, changed, self.config)
        else:
            from rewardcli.models.causal_lm import save_causal_lm

            save_causal_lm(changed, folder)
        copy_side_files(self.name, self.revision, folder)

    def _paths(self) -> list[Path]:
        return [self.config_path, *self._weight_files]

    @cached_property
    def _weight_files(self) -> list[Path]:
        """As in transformers: the file that the config names, or the whole one, or the shards."""

        def fetch(name: str, optional: bool = False) -> Path | None:
            if Path(name).anchor or ".." in Path(name).parts:
                raise ModelError(f"{self.name} names weights outside its folder: {name!r:.80}.")
            return hub.fetch(self.name, name, self.revision, optional=optional)

        names, index = [str(self.config.get("transformers_weights") or _WHOLE)], None
        if names[0].endswith(".index.json"):
            index = fetch(names[0])
        elif not self.config.get("transformers_weights"):
            index = fetch(_INDEX, optional=True)
            # Saving a model whole over a sharded one leaves the old index behind.
            index = None if index and fetch(_WHOLE, optional=True) else index
        if index:
            shards = read_json_object(index, ModelError).get("weight_map")
            names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
        paths = [path for name in names if (path := fetch(name))]
        if not paths or len(paths) < len(names):
            refuse_trainer_folder(Path(self.name), "lacks its weights")
            if index:
                lost = next((name for name in names if not fetch(name)), None)
                raise ModelError(
                    f"{self.name} lacks {lost}, which its {index.name} lists."
                    if lost
                    else f"The {index.name} of {self.name} lists no weights.",
                    "Copy or download the model again.",
                )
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

    @property
    def _is_ours(self) -> bool:
        return is_plain_gpt2(self.config) or is_plain_llama(self.config)

    @property
    def _foreign_part(self) -> str:
        """What keeps it out of our own transformer."""
        if is_llama_family(self.config):
            return str(llama_obstacle(self.config))
        if self.config.get("model_type") == "gpt2":
            return "another activation or attention scale than GPT-2"
        return f"model_type={self.config.get('model_type')!r:.40}"

    def _transformer(self, device: "torch.device | str") -> "Transformer":
        if not self._is_ours:
            raise ModelError(
                f"{self.name} has {self._foreign_part}, so it runs only through transformers, "
                "and not as rewardcli's own transformer.",
                "Use a model of the GPT-2, Llama, SmolLM2, Qwen or Mistral design.",
            )
        return self._gpt("float32").to(device)

    def _network(self, device: "torch.device | str") -> Network:
        if self._is_ours:
            return self._transformer(device)
        model = self._causal_lm("float32", device)
        return lambda ids: model(input_ids=ids, use_cache=False).logits

    def _trainable(self, device: "torch.device | str") -> "Trainable":
        from rewardcli.models.trainable import Trainable

        if self._is_ours:
            return super()._trainable(device)
        return Trainable.of_causal_lm(self._causal_lm("float32", device))

    def _decoder(self, runtime: "Runtime") -> "Decoder":
        if self._is_ours:
            from rewardcli.models.decoders.dense import gpt_decoder

            return gpt_decoder(self._gpt(runtime.precision), runtime)
        from rewardcli.models.decoders.transformers import hf_decoder

        model = self._causal_lm(runtime.precision, runtime.device)
        return hf_decoder(self.name, model, runtime, self.context)

    def _causal_lm(self, precision: str, device: "torch.device | str") -> Any:
        from rewardcli.models import causal_lm

        if precision not in self._loaded:
            causal_lm.transformers_module(f"{self.name}, which has {self._foreign_part},")
            self.parameters()  # names a damaged file, and is counted while the files are there
            with self.reading_weights():
                model = causal_lm.load_causal_lm(self.name, self.config_path.parent, precision)
                if self.revision is None:
                    causal_lm.detach_from_files(model)
            self._loaded[precision] = model
        return causal_lm.shallow_copy(self._loaded[precision], device)

    def _gpt(self, precision: str) -> "Transformer":
        """A large model that will run in half precision is never held in float32."""
        from rewardcli.models.formats.huggingface_weights import from_stored

        if "float32" in self._loaded or is_plain_gpt2(self.config):
            precision = "float32"
        if precision not in self._loaded:
            self.parameters()
            with self.reading_weights():
                files = map(self._open, self._weight_files)
                stored = {key: f.get_tensor(key) for f in files for key in f.keys()}  # noqa: SIM118
                self._loaded[precision] = from_stored(stored, self.config, self.name, precision)
        gpt: Transformer = self._loaded[precision]
        return gpt


def open_pretrained(name: str, revision: str | None = None) -> Pretrained:
    path = hub.fetch(name, "config.json", revision)
    # With an adapter beside a whole model, transformers would apply it only if PEFT is installed.
    if (path is None or Path(name).is_dir()) and (adapter := hub.fetch(name, ADAPTER_CONFIG)):
        base = read_json_object(adapter, ModelError).get("base_model_name_or_path")
        raise adapter_error(name, base)
    if path is None:
        what = "holds no config.json or ckpt.pt" if Path(name).is_dir() else "is not on the hub"
        raise ModelError(f"{name} {what}.", "Give a checkpoint, a model folder or a hub name.")
    opened_as, config = stamp(path), read_json_object(path, ModelError)
    check_causal(config, name)
    size, revision = count(text_config(config), "vocab_size", name), hub.revision_of(name, path)
    context, context_note = context_of(config, name)
    read = json_reader(name, revision)
    bos, needs_bos = bos_of(config, read)
    bos = bos if bos is not None and 0 <= bos < size else None
    if needs_bos and bos is None:
        raise ModelError(
            f"{name} expects a BOS token, but names none among its {size:,} ids.",
            "Set bos_token_id in its config.json, and check that its tokenizer is its own.",
        )
    return Pretrained(
        name=name,
        vocab_size=size,
        context=context,
        context_note=context_note,
        default_block_size=min(context or LONGEST_DEFAULT_BLOCK, LONGEST_DEFAULT_BLOCK),
        summary=f"{config.get('model_type', 'unknown type')}, vocabulary {size:,}",
        revision=revision,
        warnings=tuple(config_warnings(config, name)),
        bos=bos if needs_bos else None,
        listed_bos=bos,
        end_ids=tuple(i for i in end_ids_of(config, read) if i < size),
        stamps={path: opened_as},
        config=config,
        config_path=path,
    )


def write_pretrained(
    folder: Path, gpt: "Transformer", config: Mapping[str, Any] | None = None
) -> None:
    """Write a folder that transformers loads.

    `config` gives the other settings. A model of the Llama family needs the one that it came with.
    """
    from safetensors.torch import save

    from rewardcli.models.formats.huggingface_weights import to_stored

    state, settings = to_stored(gpt, dict(config or {}))
    write_atomically(folder / _WHOLE, save(state, {"format": "pt"}))
    write_atomically(folder / "config.json", json.dumps(settings, indent=2).encode())
