"""Any other causal language model, through transformers: batched, cached, and only for logits."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewardcli.errors import ModelError, first_line, require
from rewardcli.models.decoders.base import Decoder, Indices, Passage, Rows, read_padded
from rewardcli.models.decoders.dense import DenseCache, DenseDecoder
from rewardcli.models.runtime import Runtime
from rewardcli.models.weights import check_finite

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


def hf_decoder(model: Any, runtime: Runtime, context: int | None) -> Decoder:
    forward = _Forward(model, runtime)
    with torch.inference_mode():
        logits, cache = forward(torch.zeros(1, 1, dtype=torch.long, device=runtime.device), None)
    utils = _transformers().cache_utils
    plain = (utils.DynamicLayer, utils.DynamicSlidingWindowLayer)
    decoder: Decoder
    if type(cache) is utils.DynamicCache and all(type(layer) in plain for layer in cache.layers):
        used = [layer for layer in cache.layers if layer.keys is not None]
        token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in used)
        decoder = _Attending(forward, runtime.device, token_bytes, len(cache.layers))
    else:
        config = model.config.get_text_config()
        token_bytes = 8 * config.num_hidden_layers * config.hidden_size  # as if all layers attended
        decoder = _Lockstep(forward, runtime.device, token_bytes)
    decoder.vocab_size, decoder.context = logits.shape[-1], context
    return decoder


class _Forward:
    """(ids, cache) -> (logits of the last position, cache), under the model's own names."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        self.takes = inspect.signature(model.forward).parameters
        names = [name for name in _CACHE_NAMES if name in self.takes]
        if not names:
            raise ModelError(f"{type(model).__name__} keeps no cache, so it cannot be sampled.")
        self._model, self._cache_name = model.to(runtime.device), names[0]
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in self.takes else {}
        self._kernel = runtime.kernel
        self._pack()

    def __call__(self, ids: Tensor, cache: Any, **inputs: Tensor) -> tuple[Tensor, Any]:
        options = self._options | {self._cache_name: cache}
        output = self._model(input_ids=ids, use_cache=True, **options, **inputs)
        return output.logits[:, -1].float(), output[self._cache_name]

    def logits_at(self, ids: Tensor, places: Tensor) -> Tensor:
        """The logits at those places of the flattened ids, without a cache."""
        is_selected = False

        # A hook, because the model may scale or cap the logits after its output layer.
        def select(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            nonlocal is_selected
            is_selected = True
            return inputs[0].flatten(0, 1)[places][None], *inputs[1:]

        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(select) if head is not None else nullcontext():
            logits: Tensor = self._model(input_ids=ids, use_cache=False).logits.flatten(0, 1)
        return (logits if is_selected else logits[places]).float()

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._model.load_state_dict(weights)
        self._pack()

    def _pack(self) -> None:
        if self._kernel == "compiled":
            from rewardcli.models.decoders.compiled.modules import pack_linears

            pack_linears(self._model)


class _Attending(DenseDecoder):
    """For models whose whole state is keys and values, which can then live in our cache."""

    def __init__(
        self, forward: _Forward, device: torch.device, token_bytes: int, layers: int
    ) -> None:
        super().__init__(device, token_bytes)
        self._forward = forward
        self._view = _as_transformers_cache(self._cache, layers)
        self.can_shift = {"position_ids", "attention_mask"} <= set(forward.takes)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._forward.load(weights)

    def read(self, passages: Sequence[Passage]) -> Iterator[Tensor]:
        return read_padded(passages, self._forward.logits_at, self)

    def _run_prefix(self, ids: Tensor) -> None:
        self._forward(ids, self._view)

    def _run_step(self, ids: Tensor, positions: Tensor | None, visible: Tensor | None) -> Tensor:
        if positions is None or visible is None:
            return self._forward(ids, self._view)[0]
        return self._forward(ids, self._view, position_ids=positions, attention_mask=visible)[0]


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
            return cache.column

    return utils.Cache(layers=[Layer(index) for index in range(layers)])


class _Lockstep(Decoder):
    """For recurrent and hybrid models, whose state cannot be cut back to a shorter prefix.

    Every row is stepped from position 0 in the model's own cache, first on its prompt. That is
    more work, but it is still batched.
    """

    can_shift = False

    def __init__(self, forward: _Forward, device: torch.device, token_bytes: int) -> None:
        self.device, self._forward, self._token_bytes = device, forward, token_bytes

    def cache_bytes(self, columns: int, tokens: float) -> float:
        # A recurrent state is about as large as the keys and values of 128 tokens.
        return max(columns, 128) * self._token_bytes

    def prefill(self, texts: Tensor, rows: Rows) -> None:
        self._ids = texts[torch.from_numpy(rows.text).to(self.device)]
        self._places = np.arange(len(rows.text))  # in the model's cache, where no row moves
        self._state: Any = None
        self._column = 0

    def step(self, tokens: Tensor, column: int, first: int = 0) -> Tensor:
        live = torch.from_numpy(self._places[first : first + len(tokens)]).to(self.device)
        self._ids[live, column] = tokens
        for position in range(self._column, column + 1):
            logits, self._state = self._forward(self._ids[:, position, None], self._state)
        self._column = column + 1
        return logits[live]

    def move(self, sources: Indices, targets: Indices) -> None:
        self._places[targets] = self._places[sources]

    def release(self) -> None:
        self._state = None

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._forward.load(weights)

    def read(self, passages: Sequence[Passage]) -> Iterator[Tensor]:
        return read_padded(passages, self._forward.logits_at, self)
