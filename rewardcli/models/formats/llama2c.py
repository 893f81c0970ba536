"""The checkpoints that llama2.c's train.py saves: the reader and the writer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rewardcli.errors import ModelError
from rewardcli.models.architecture import HEAD, TransformerSpec
from rewardcli.models.decoders.base import Decoder
from rewardcli.models.decoders.dense import gpt_decoder
from rewardcli.models.formats.llama_config import check_heads
from rewardcli.models.formats.llama_weights import LLAMA2_C
from rewardcli.models.formats.settings import count, number, review
from rewardcli.models.formats.torch_file import load_torch_file, save_torch_file
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.runtime import Runtime
from rewardcli.models.transformer import Transformer
from rewardcli.models.weights import own_names, without_buffers

_KNOWN = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "max_seq_len", "norm_eps"),
    "rope_theta",  # in forks; llama2.c itself always uses 10,000
    *("hidden_dim", "multiple_of", "ffn_dim_multiplier"),  # the weights' shapes settle these
}
_LLAMA_2_SIZE, _BOS = 32_000, 1


@dataclass(kw_only=True)
class Llama2cCheckpoint(LanguageModel):
    """It is trained on windows of a stream, as nanoGPT is, so it is given no BOS by default."""

    spec: TransformerSpec
    records: dict[str, dict[Any, Any]]
    """Its `model_args`, and the `config` from which llama2.c's sample.py finds the tokenizer."""
    path: Path

    def tokenizer(self) -> None:
        """llama2.c keeps its vocabulary in a SentencePiece file, which the checkpoint omits."""

    def parameters(self) -> int:
        return sum(math.prod(shape) for name, shape in self.spec.shapes().items() if name != HEAD)

    def save(self, gpt: Transformer, folder: Path) -> None:
        self.check_same_design(gpt, self.spec)
        save_torch_file({"model": LLAMA2_C.stored(gpt), **self.records}, folder / "ckpt.pt")

    def _paths(self) -> list[Path]:
        return [self.path]

    @cached_property
    def _gpt(self) -> Transformer:
        with self.reading_weights():
            state = _weights_in(load_torch_file(self.path), self.spec, self.path)
            return LLAMA2_C.read(state, self.spec, self.name)

    def _transformer(self, device: torch.device | str) -> Transformer:
        return self._gpt.to(device)

    def _decoder(self, runtime: Runtime) -> Decoder:
        return gpt_decoder(self._gpt, runtime)


def is_llama2c(content: Any) -> bool:
    match content:
        case {"model": dict(state), "model_args": {"dim": _}}:
            has_embedding = any(str(key).endswith("tok_embeddings.weight") for key in state)
            return has_embedding and all(isinstance(value, Tensor) for value in state.values())
    return False


def llama2c_from(content: Any, path: Path, opened_as: tuple[int, int]) -> Llama2cCheckpoint:
    """`content` is what the file held when it had the stamp `opened_as`."""
    settings, config = content["model_args"], content.get("config")
    warnings = review(settings, _KNOWN.__contains__, path)
    spec = _spec_of(settings, own_names(content["model"], path), path)
    LLAMA2_C.check(_weights_in(content, spec, path), spec, path)
    config = _plain(config) if isinstance(config, dict) else {}
    is_sentencepiece = "vocab_source" in config or spec.vocab_size == _LLAMA_2_SIZE
    return Llama2cCheckpoint(
        name=str(path),
        vocab_size=spec.vocab_size,
        context=spec.context,
        default_block_size=spec.context,
        summary=f"llama2.c, {spec.layers} layers, width {spec.width}, "
        f"vocabulary {spec.vocab_size:,}",
        warnings=tuple(warnings),
        listed_bos=_BOS if is_sentencepiece else None,
        stamps={path.absolute(): opened_as},
        spec=spec,
        records={"model_args": _plain(settings), "config": config},
        path=path.absolute(),
    )


def _spec_of(
    settings: Mapping[Any, Any], state: Mapping[str, Tensor], path: Path
) -> TransformerSpec:
    width, heads = count(settings, "dim", path), count(settings, "n_heads", path)
    if width % heads:
        raise ModelError(f"{path}: its width, {width}, is not a multiple of its {heads} heads.")
    gate = state.get("layers.0.feed_forward.w1.weight")
    spec = TransformerSpec(
        layers=count(settings, "n_layers", path),
        heads=heads,
        kv_heads=count(settings, "n_kv_heads", path, heads),
        width=width,
        hidden=len(gate) if gate is not None and gate.ndim else width,  # else it is refused later
        vocab_size=count(settings, "vocab_size", path),
        context=count(settings, "max_seq_len", path),
        bias=False,
        norm="rms",
        swiglu=True,
        rotary_base=number(settings, "rope_theta", path, 10000.0),
        eps=number(settings, "norm_eps", path, 1e-5),
    )
    check_heads(spec, path)
    return spec


def _weights_in(content: Any, spec: TransformerSpec, path: Path) -> dict[str, Tensor]:
    return without_buffers(own_names(content["model"], path), spec, path)


def _plain(settings: Mapping[Any, Any]) -> dict[Any, Any]:
    """Leaves out objects, which were read as stand-ins and cannot be saved again."""
    return {k: v for k, v in settings.items() if isinstance(v, int | float | str | None)}
