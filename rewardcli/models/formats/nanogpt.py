"""Checkpoints of nanoGPT, build-nanogpt and their forks: the reader and the writer."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor

from rewardcli.errors import ModelError, RewardDataPrepError
from rewardcli.files import stamp
from rewardcli.models.architecture import EMBEDDING, HEAD, TransformerSpec
from rewardcli.models.decoders.base import Decoder
from rewardcli.models.decoders.dense import gpt_decoder
from rewardcli.models.formats.foreign import bare_state_error, refuse_foreign_weights
from rewardcli.models.formats.nanogpt_settings import (
    Multipliers,
    names_activation,
    settings_warnings,
    spec_of,
)
from rewardcli.models.formats.torch_file import Inert, load_torch_file, rewritable, save_torch_file
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.rotary import rotary_speeds
from rewardcli.models.runtime import Runtime, loading
from rewardcli.models.transformer import Transformer
from rewardcli.models.weights import check_shapes, copy_of, own_names, without_buffers
from rewardcli.tokenization.fit import may_be_trained_on
from rewardcli.tokenization.meta import Claim, find_meta, read_meta

_WEIGHTS_KEYS = (
    *("model", "model_state_dict", "state_dict"),
    *("model_state", "module", "net", "weights"),
)
_SETTINGS_KEYS = (
    *("model_args", "model_config", "gpt_config"),
    *("config", "hyper_parameters", "hparams", "args"),
)


@dataclass(kw_only=True)
class Checkpoint(LanguageModel):
    """It keeps no mapping of its file, which on Windows would stop training from saving again."""

    spec: TransformerSpec
    shapes: dict[str, tuple[int, ...]]
    multipliers: Multipliers
    path: Path

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """A reward checkpoint has `reward_head.{0,2}.{weight,bias}` and no `lm_head.weight`."""
        with loading(self.name), self.reading_weights():
            state = _state_in(load_torch_file(self.path), self.path)
            weights = copy_of({name: state[name] for name in self.shapes}, self.name)
        self.multipliers.fold_into(weights, self.spec)
        return weights

    def network(self, device: torch.device | str = "cpu") -> Transformer:
        """A checkpoint names no BOS token, so this is always the transformer itself."""
        return self.transformer(device)

    def tokenizer(self) -> Claim | None:
        """From the data folder that it was trained on, if that is still beside its own."""
        if not self.dataset:
            return None
        folder = Path(self.name).absolute().parent.parent / "data" / self.dataset
        if folder.is_relative_to(Path.cwd()):
            folder = folder.relative_to(Path.cwd())
        elif not Path(self.name).is_absolute():  # records keep this path
            folder = Path(os.path.relpath(folder))
        try:
            meta = find_meta(folder) if folder.is_dir() else None
            claim = read_meta(meta) if meta else None
        except RewardDataPrepError:
            return None  # nobody asked for this folder; it is only a clue
        if not (claim and claim.vocab_size and may_be_trained_on(self.vocab_size, claim.info())):
            return None
        return replace(claim, evidence=f"{self.name} was trained on {folder}; {claim.evidence}")

    def parameters(self) -> int:
        return sum(math.prod(shape) for name, shape in self.shapes.items() if name != HEAD)

    def save(self, gpt: Transformer, folder: Path) -> None:
        """Only the weights change, so whatever opened or resumed the checkpoint still does."""
        self.check_same_design(gpt, self.spec)
        weights = copy_of(gpt.to("cpu").weights, self.name)
        weights[HEAD] = weights[EMBEDDING] if gpt.is_tied else weights[HEAD].clone()
        self.multipliers.inverse().fold_into(weights, self.spec)
        key, content = self._other_content
        stored = own_names({name: name for name in content[key]}, self.name)
        state = content[key] | {stored[name]: weights[name] for name in self.shapes}
        content = content | {key: state}
        if "model_args" in content:  # nanoGPT's train.py resumes from nothing less
            needed = {"iter_num": 0, "best_val_loss": math.inf, "optimizer": _new_adamw(gpt)}
            content = needed | content
        save_torch_file(content, folder / "ckpt.pt")

    @cached_property
    def _other_content(self) -> tuple[str, dict[Any, Any]]:
        """The key of the weights, and the file's content with None in the place of each weight."""
        with loading(self.name), self.reading_weights():
            content = load_torch_file(self.path)
            key = next(key for key in _WEIGHTS_KEYS if _is_state(content.get(key)))
            stored = own_names({name: name for name in content[key]}, self.name)
            content[key] = content[key] | {stored[name]: None for name in self.shapes}
            return key, rewritable(content)

    def _paths(self) -> list[Path]:
        return [self.path]

    def _transformer(self, device: torch.device | str) -> Transformer:
        return Transformer(self.spec, self.weights).to(device)

    def _decoder(self, runtime: Runtime) -> Decoder:
        return gpt_decoder(self._transformer("cpu"), runtime)


def read_checkpoint(path: Path) -> Checkpoint:
    opened_as = stamp(path)
    with loading(path):
        content = load_torch_file(path)
    return checkpoint_from(content, path, opened_as)


def checkpoint_from(content: Any, path: Path, opened_as: tuple[int, int]) -> Checkpoint:
    """`content` is what the file held when it had the stamp `opened_as`."""
    state = _state_in(content, path)
    refuse_foreign_weights(path, state, content)
    key, settings = _settings_in(content)
    if key is None:
        # minGPT alone keeps both its causal masks and a separate output layer.
        head, embedding = state.get(HEAD), state.get(EMBEDDING)
        is_untied = head is not None and embedding is not None and not torch.equal(head, embedding)
        raise bare_state_error(path, may_be_mingpt=is_untied and "h.0.attn.bias" in state)

    warnings = settings_warnings(settings, path)
    # Of the producers that save a `config`, only build-nanogpt has no `bias` in it. It uses tanh.
    is_tanh = key == "config" and "bias" not in settings
    is_familiar = (
        key == "model_args" or "bias" in settings or (is_tanh and type(content[key]) is Inert)
    )
    if not (is_familiar or names_activation(settings)):
        guess = "GELU's tanh approximation" if is_tanh else "exact GELU"
        warnings.append(f"{path} does not name its activation, so {guess} is assumed.")
    spec = spec_of(settings, state, path, "tanh" if is_tanh else "none")
    shapes = spec.shapes()
    is_reward = settings.get("mode") == "reward" or "reward_head.0.weight" in state
    if is_reward:
        inner = settings.get("reward_head_hidden_dim", 256)
        del shapes[HEAD]
        shapes |= {"reward_head.0.weight": (inner, spec.width), "reward_head.0.bias": (inner,)}
        shapes |= {"reward_head.2.weight": (2, inner), "reward_head.2.bias": (2,)}
    check_shapes(without_buffers(state, spec, path), shapes, path)

    config = content.get("config")
    dataset = config.get("dataset") if isinstance(config, dict) else None
    return Checkpoint(
        name=str(path),
        vocab_size=spec.vocab_size,
        context=spec.context,
        default_block_size=spec.context,
        summary=f"{spec.layers} layers, width {spec.width}, vocabulary {spec.vocab_size:,}",
        dataset=dataset if isinstance(dataset, str) else None,
        writes_text=not is_reward,
        warnings=tuple(warnings),
        stamps={path.absolute(): opened_as},
        spec=spec,
        shapes=shapes,
        multipliers=Multipliers.of(settings, spec, path),
        path=path.absolute(),
    )


def _new_adamw(gpt: Transformer) -> dict[str, Any]:
    """The state before any step, with nanoGPT's default settings and its two groups of weights."""
    groups = [
        {"params": [w for w in gpt.parameters() if w.ndim >= 2], "weight_decay": 0.1},
        {"params": [w for w in gpt.parameters() if w.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, 6e-4, (0.9, 0.95)).state_dict()


def _is_state(entry: Any) -> TypeGuard[dict[str, Tensor]]:
    values = entry.values() if isinstance(entry, dict) else ()
    return bool(values) and all(isinstance(value, Tensor) for value in values)


def _state_in(content: Any, path: Path) -> dict[str, Tensor]:
    """The weights under their usual key, or the file's whole content if that is a state dict."""
    places = [*map(content.get, _WEIGHTS_KEYS), content] if isinstance(content, dict) else []
    for state in places:
        if _is_state(state):
            return own_names(state, path)
    found = f" Its keys are: {', '.join(map(str, content)):.200}." if places else ""
    raise ModelError(
        f"{path} is not a nanoGPT checkpoint: it has no weights under 'model', "
        f"'model_state_dict' or 'state_dict'.{found}"
    )


def _settings_in(content: dict[Any, Any]) -> tuple[str | None, dict[Any, Any]]:
    """The first entry that gives the model's size, or else the first that holds any settings."""
    found = {key: content.get(key) for key in _SETTINGS_KEYS}
    found = {
        key: vars(value) if isinstance(value, Inert) else value for key, value in found.items()
    }
    entries = [(key, value) for key, value in found.items() if isinstance(value, dict)]
    sized = [(key, value) for key, value in entries if key == "model_args" or "n_embd" in value]
    return (sized or entries)[0] if entries else (None, {})


def write_checkpoint(
    path: Path, gpt: Transformer, *, head: Mapping[str, Tensor], model_args: Mapping[str, Any]
) -> None:
    """Write a reward checkpoint for the fork of nanoGPT that has `head` as its output layer.

    `gpt` must have GPT-2's design, with exact GELU and nanoGPT's LayerNorm epsilon. `model_args`
    adds the fork's own settings, such as rotary positions, to nanoGPT's.
    """
    spec, weights = gpt.spec, gpt.to("cpu").weights
    state = {f"transformer.{n}": weights[n].detach().clone() for n in spec.shapes() if n != HEAD}
    state |= {name: weight.detach().cpu().clone() for name, weight in head.items()}
    arguments: dict[str, Any] = {
        "n_layer": spec.layers,
        "n_head": spec.heads,
        "n_embd": spec.width,
        "block_size": spec.context,
        "vocab_size": spec.vocab_size,
        "bias": spec.bias,
        "dropout": 0.0,
    }
    if spec.rotary_base:
        for layer in range(spec.layers):  # a buffer, which the fork's strict loading asks for
            state[f"transformer.h.{layer}.attn.rotary_emb.inv_freq"] = rotary_speeds(spec)
    save_torch_file({"model": state, "model_args": arguments | dict(model_args)}, path)
