"""Checkpoints of nanoGPT, build-nanogpt and the old script's fork. Nothing in them is run."""

import io
import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rewardcli.errors import ModelError, RewardDataPrepError, first_line
from rewardcli.files import refuse_lfs_pointer, stamp, write_atomically
from rewardcli.models.decoders.base import Decoder
from rewardcli.models.decoders.dense import gpt_decoder
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.runtime import Runtime
from rewardcli.models.transformer import HEAD, Transformer, TransformerSpec, rotary_speeds
from rewardcli.models.weights import check_shapes, copy_of, own_names
from rewardcli.tokenization.fit import may_be_trained_on
from rewardcli.tokenization.meta import Claim, find_meta, read_meta


class _Config:
    """Stands in for a pickled `GPTConfig`, and only holds its attributes."""


@dataclass(kw_only=True)
class Checkpoint(LanguageModel):
    spec: TransformerSpec
    weights: dict[str, Tensor]
    """A reward-mode checkpoint has `reward_head.{0,2}.{weight,bias}` and no `lm_head.weight`."""
    opened_as: tuple[int, int]

    def tokenizer(self) -> Claim | None:
        """From the data folder that it was trained on, if that is still beside its own."""
        if not self.dataset:
            return None
        folder = Path(self.name).absolute().parent.parent / "data" / self.dataset
        if folder.is_relative_to(Path.cwd()):
            folder = folder.relative_to(Path.cwd())
        try:
            meta = find_meta(folder) if folder.is_dir() else None
            claim = read_meta(meta) if meta else None
        except RewardDataPrepError:
            return None  # nobody asked for this folder; it is only a clue
        if not (claim and claim.vocab_size and may_be_trained_on(self.vocab_size, claim.info())):
            return None
        return replace(claim, evidence=f"{self.name} was trained on {folder}; {claim.evidence}")

    def files(self) -> list[Path]:
        self._check_unchanged()
        return [Path(self.name)]

    def _check_unchanged(self) -> None:
        if stamp(Path(self.name)) != self.opened_as:
            raise ModelError(
                f"{self.name} was rewritten while it was being read.",
                "If training is still running, use a copy of the checkpoint.",
            )

    def parameters(self) -> int:
        return sum(tensor.numel() for name, tensor in self.weights.items() if name != HEAD)

    def network(self, device: torch.device | str = "cpu") -> Transformer:
        # The weights map the file, which nanoGPT's train.py rewrites in place: take a copy.
        self._check_unchanged()
        weights = copy_of(self.weights, self.name)
        self._check_unchanged()
        return Transformer(self.spec, weights).to(device)

    def decoder(self, runtime: Runtime) -> Decoder:
        return gpt_decoder(self.network(), runtime)


def read_checkpoint(path: Path) -> Checkpoint:
    opened_as, content = stamp(path), _load(path)
    state = content.get("model") if isinstance(content, dict) else None
    if not isinstance(state, dict) or not all(isinstance(t, Tensor) for t in state.values()):
        if isinstance(content, dict) and any(isinstance(v, Tensor) for v in content.values()):
            raise _no_settings(path)
        raise ModelError(f"{path} is not a nanoGPT checkpoint: it has no weights under 'model'.")
    config = content.get("config")
    settings = content.get("model_args", config)
    settings = vars(settings) if isinstance(settings, _Config) else settings
    if not isinstance(settings, dict):
        raise _no_settings(path)

    weights = own_names(state)
    # Of the pickled configs, only build-nanogpt's has no `bias`; that model uses tanh.
    spec = _spec(
        settings, weights, path, tanh="model_args" not in content and "bias" not in settings
    )
    shapes = spec.shapes()
    is_reward = settings.get("mode") == "reward" or "reward_head.0.weight" in weights
    if is_reward:
        inner = settings.get("reward_head_hidden_dim", 256)
        del shapes[HEAD]
        shapes |= {"reward_head.0.weight": (inner, spec.width), "reward_head.0.bias": (inner,)}
        shapes |= {"reward_head.2.weight": (2, inner), "reward_head.2.bias": (2,)}
    check_shapes(weights, shapes, path)

    dataset = config.get("dataset") if isinstance(config, dict) else None
    return Checkpoint(
        name=str(path),
        vocab_size=spec.vocab_size,
        context=spec.context,
        default_block_size=spec.context,
        summary=f"{spec.layers} layers, width {spec.width}, {spec.vocab_size:,} rows",
        dataset=dataset if isinstance(dataset, str) else None,
        writes_text=not is_reward,
        spec=spec,
        weights=weights,
        opened_as=opened_as,
    )


def write_checkpoint(
    path: Path,
    gpt: Transformer,
    *,
    dataset: str | None = None,
    head: Mapping[str, Tensor] | None = None,
    model_args: Mapping[str, Any] | None = None,
) -> None:
    """Write a `ckpt.pt` that nanoGPT's sample.py opens. `dataset` tells it where meta.pkl is.

    The weights in `head` take the place of the output layer, and `model_args` are added to ours.
    A rotary model, or an MLP of another width, needs the fork that has those settings.
    """
    spec, weights = gpt.spec, gpt.to("cpu").weights
    if obstacle := nanogpt_obstacle(gpt, with_head=head is None):
        raise ModelError(f"A nanoGPT checkpoint cannot hold this model: {obstacle}.")
    state = {f"transformer.{n}": weights[n].detach().clone() for n in spec.shapes() if n != HEAD}
    if head is None:
        state[HEAD] = state["transformer.wte.weight"]
    else:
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
    if spec.hidden != 4 * spec.width:
        arguments["n_hidden"] = spec.hidden
    if spec.rotary_base:
        arguments |= {"use_rotary_embeddings": True, "rotary_base": spec.rotary_base}
        for layer in range(spec.layers):  # a buffer, which the fork's strict loading asks for
            state[f"transformer.h.{layer}.attn.rotary_emb.inv_freq"] = rotary_speeds(spec)
    content: dict[str, Any] = {"model": state, "model_args": arguments | dict(model_args or {})}
    if dataset:
        content["config"] = {"dataset": dataset}
    data = io.BytesIO()  # on a full disk, torch's own writer hides the cause
    torch.save(content, data)
    write_atomically(path, data.getvalue())


def nanogpt_obstacle(gpt: Transformer, with_head: bool = True) -> str | None:
    """Why nanoGPT would compute something else from these weights, if it would."""
    if gpt.spec.gelu != "none":
        return "it uses GELU's tanh approximation"
    if gpt.spec.eps != 1e-5:
        return f"its LayerNorm epsilon is {gpt.spec.eps}"
    if with_head and not gpt.is_tied:
        return "its output layer is not tied to its embedding"
    return None


def _no_settings(path: Path) -> ModelError:
    return ModelError(
        f"{path} is a bare state dict: it has no model_args, and the number of heads cannot be "
        "told from the weights.",
        "Save it as nanoGPT does: torch.save({'model': state, 'model_args': {...}}, path)",
    )


def _spec(
    settings: dict[Any, Any], weights: dict[str, Tensor], path: Path, tanh: bool
) -> TransformerSpec:
    def count(key: str, default: int | None = None) -> int:
        value = settings.get(key) or default
        if type(value) is not int or value < 1:
            raise ModelError(f"{path}: its setting {key} is {value!r:.40}, not a positive count.")
        return value

    width, heads, layers = count("n_embd"), count("n_head"), count("n_layer")
    if width % heads:
        raise ModelError(f"{path}: its width, {width}, is not a multiple of its {heads} heads.")
    if layers > len(weights):
        raise ModelError(f"{path} says {layers:,} layers but holds {len(weights)} weights.")
    base = settings.get("rotary_base", 10000.0) if settings.get("use_rotary_embeddings") else None
    if base is not None and not (isinstance(base, int | float) and 0 < base < math.inf):
        raise ModelError(f"{path}: its setting rotary_base is {base!r:.40}, not a positive number.")
    embedding = weights.get("wte.weight")
    return TransformerSpec(
        layers=layers,
        heads=heads,
        width=width,
        hidden=count("n_hidden", 4 * width),
        vocab_size=count("vocab_size", None if embedding is None else len(embedding)),
        context=count("block_size"),
        bias=bool(settings.get("bias", "ln_f.bias" in weights)),
        gelu="tanh" if tanh else "none",
        rotary_base=base,
    )


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise ModelError(f"{path} is empty (0 bytes).", "Copy or save the checkpoint again.")
    refuse_lfs_pointer(path, head, "checkpoint", ModelError)
    is_zip = head.startswith(b"PK")
    if is_zip and not zipfile.is_zipfile(path):
        raise ModelError(
            f"{path} is cut short: its {path.stat().st_size:,} bytes lack the end of the archive.",
            "Training may still be writing it; otherwise copy it again.",
        )
    if not (is_zip or head.startswith(b"\x80")):
        raise ModelError(f"{path} is not a torch checkpoint: it begins {head[:24]!r}.")
    try:
        names = {"model.GPTConfig", "__main__.GPTConfig"}
        if is_zip:  # the class may live in a module of any name
            found = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            names |= {name for name in found if name.endswith(".GPTConfig")}
        with (
            torch.serialization.safe_globals([(_Config, name) for name in names]),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # a damaged archive raises nearly anything
        called = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and called:
            raise ModelError(
                f"{path} would run code when loaded ({called[1]}), so it is refused; nothing in "
                "it was run.",
                "If you trust it, load it yourself and save only 'model' and 'model_args'.",
            ) from error
        cause = "it is not plain data" if isinstance(error, pickle.UnpicklingError) else error
        raise ModelError(
            f"{path} is damaged, or is not a torch checkpoint: {first_line(Exception(cause))}"
        ) from error
