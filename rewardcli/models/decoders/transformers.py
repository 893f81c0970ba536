"""Any other causal language model, through transformers: batched, cached, and only for logits."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rewardcli.errors import ModelError, first_line, require
from rewardcli.models.decoders.base import LOGIT_COPIES, Decoder, Rows, Runtime
from rewardcli.models.decoders.dense import DenseCache, DenseDecoder
from rewardcli.models.transformer import check_finite

# The name differs between models and between releases of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def _transformers() -> Any:
    return require("transformers", "hf", "A model outside GPT-2's family")


def load_causal_lm(name: str, folder: Path, precision: str) -> Any:
    transformers = _transformers()
    transformers.utils.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=getattr(torch, precision),
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    except (ValueError, OSError, KeyError, RuntimeError) as error:
        raise ModelError(
            f"transformers cannot load {name} as a causal language model: {first_line(error)}",
            "Code that comes with a model is never run; a newer transformers may know it.",
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    check_finite(dict(model.named_parameters()), name)
    return model.eval().requires_grad_(False)


def hf_decoder(model: Any, runtime: Runtime) -> Decoder:
    model = model.to(runtime.device)
    if runtime.kernel == "compiled":
        from rewardcli.models.decoders.compiled.modules import pack_linears

        pack_linears(model)
    forward = _Forward(model)
    with torch.inference_mode():
        logits, cache = forward(torch.zeros(1, 1, dtype=torch.long, device=runtime.device), None)
    utils, rows = _transformers().cache_utils, logits.shape[-1]
    plain = (utils.DynamicLayer, utils.DynamicSlidingWindowLayer)
    if type(cache) is utils.DynamicCache and all(type(layer) in plain for layer in cache.layers):
        used = [layer for layer in cache.layers if layer.keys is not None]
        token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in used)
        return _Attending(forward, runtime.device, token_bytes, rows, len(cache.layers))
    config = model.config.get_text_config()
    token_bytes = 8 * config.num_hidden_layers * config.hidden_size  # as if every layer attended
    return _Lockstep(forward, runtime.device, token_bytes, rows)


class _Forward:
    """(ids, cache) -> (logits of the last position, cache), under the model's own names."""

    def __init__(self, model: Any) -> None:
        takes = inspect.signature(model.forward).parameters
        names = [name for name in _CACHE_NAMES if name in takes]
        if not names:
            raise ModelError(f"{type(model).__name__} keeps no cache, so it cannot be sampled.")
        self._model, self._cache_name = model, names[0]
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}

    def __call__(self, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
        options = self._options | {self._cache_name: cache}
        output = self._model(input_ids=ids, use_cache=True, **options)
        return output.logits[:, -1].float(), output[self._cache_name]


class _Attending(DenseDecoder):
    """For models whose whole state is keys and values, which can then live in our cache."""

    def __init__(
        self, forward: _Forward, device: torch.device, token_bytes: int, rows: int, layers: int
    ) -> None:
        super().__init__(device, token_bytes, rows)
        self._forward = forward
        self._view = _as_transformers_cache(self._cache, layers)

    def _run_prefix(self, ids: Tensor) -> None:
        self._run_step(ids)

    def _run_step(self, ids: Tensor) -> Tensor:
        return self._forward(ids, self._view)[0]


def _as_transformers_cache(cache: DenseCache, layers: int) -> Any:
    utils = _transformers().cache_utils

    class Layer(utils.DynamicLayer):  # type: ignore[misc, name-defined]
        """Keeps every position; a sliding window is then applied by the model's mask."""

        def __init__(self, index: int) -> None:
            super().__init__()
            self.index = index

        def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            return cache.update(self.index, key, value)

        def get_seq_length(self) -> int:
            return cache.position

    return utils.Cache(layers=[Layer(index) for index in range(layers)])


class _Lockstep(Decoder):
    """For recurrent and hybrid models, whose state cannot be cut at K.

    Every row is stepped from position 0 in the model's own cache, on natural tokens until it is
    live: twice the work, but still batched.
    """

    def __init__(
        self, forward: _Forward, device: torch.device, token_bytes: int, rows: int
    ) -> None:
        self.device, self._forward = device, forward
        self._token_bytes, self._rows = token_bytes, rows

    def row_bytes(self, block_size: int, rows_per_block: int) -> int:
        # A recurrent state is about as large as the keys and values of 128 tokens.
        return max(block_size, 128) * self._token_bytes + LOGIT_COPIES * 4 * self._rows

    def prefill(self, blocks: Tensor, rows: Rows) -> None:
        self._ids = blocks[torch.from_numpy(rows.block).to(self.device)]
        self._state: Any = None
        for position in range(int(rows.start[0])):
            self._advance(position)

    def step(self, tokens: Tensor, position: int) -> Tensor:
        self._ids[: len(tokens), position] = tokens
        return self._advance(position)[: len(tokens)]

    def _advance(self, position: int) -> Tensor:
        logits, self._state = self._forward(self._ids[:, position, None], self._state)
        return logits
