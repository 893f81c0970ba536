"""Any other causal language model, through transformers: batched, cached, and only for logits."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rewardcli.errors import ModelError, first_line
from rewardcli.models.causal_lm import quiet_transformers, transformers_module
from rewardcli.models.decoders.base import (
    Decoder,
    Indices,
    Passage,
    Rows,
    kernel_failure,
    read_padded,
)
from rewardcli.models.decoders.dense import DenseCache, DenseDecoder
from rewardcli.models.runtime import Runtime, is_out_of_memory
from rewardcli.models.weights import check_shapes

# The name differs between models and between releases of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_COLUMNS = 7
# The mean error that rounding may cause, as a share of the logits' spread. Faults give about 1.
_FULL_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.2


def hf_decoder(name: str, model: Any, runtime: Runtime, context: int | None) -> Decoder:
    """The fastest of the decoders below that gives the logits of the model's plain forward pass."""
    forward = _Forward(model, runtime)
    uncached = _Uncached(forward, runtime.device)
    with quiet_transformers(), torch.inference_mode():
        try:
            uncached.vocab_size = forward.plain(torch.zeros(1, dtype=torch.long)).shape[-1]
            uncached.context = context
            check = _SelfCheck(forward.plain, uncached, is_half=runtime.precision != "float32")
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise ModelError(f"transformers cannot run {name}: {first_line(error)}") from error
        fault: str | None = "is missing or fails"
        for decoder in [*_cached_decoders(forward, runtime.device), uncached]:
            decoder.vocab_size, decoder.context = uncached.vocab_size, context
            if decoder is uncached:
                decoder.notes = (
                    f"In transformers, the cached step of {name} {fault}. It is run without a "
                    "cache, which is correct but much slower.",
                )
            if (fault := check.fault(decoder)) is None:
                if runtime.products:  # only now, since their rounding could hide a fault
                    decoder.products = forward.pack(runtime.products)
                decoder.kernel, decoder.notes = forward.kernel, forward.notes + decoder.notes
                return decoder
    raise ModelError(
        f"{name} cannot be sampled. Run in a batch on the start of a text, it must give the logits "
        f"of its forward pass over the whole text, but it {fault}.",
        "It may not be a causal language model. In half precision, try --precision float32.",
    )


def _cached_decoders(forward: "_Forward", device: torch.device) -> list[Decoder]:
    """Those that may suit the kind of cache that the model makes, fastest first."""
    try:
        cache = forward(torch.zeros(1, 1, dtype=torch.long, device=device), None)[1]
    except Exception as error:  # it has no cache, or one that fails
        if is_out_of_memory(error):
            raise
        return []
    decoders: list[Decoder] = []
    utils = transformers_module().cache_utils
    plain = (utils.DynamicLayer, utils.DynamicSlidingWindowLayer)
    if type(cache) is utils.DynamicCache and all(type(layer) in plain for layer in cache.layers):
        used = [layer for layer in cache.layers if layer.keys is not None]
        token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in used)
        takes_padding = {"position_ids", "attention_mask"} <= set(forward.takes)
        for can_shift in (True, False) if takes_padding else (False,):
            decoders.append(_Attending(forward, device, token_bytes, len(cache.layers)))
            decoders[-1].can_shift = can_shift
    return [*decoders, _Lockstep(forward, device)]


class _Forward:
    """Calls the model, under its own names for its arguments."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        self._model, self._device, self.kernel = model, runtime.device, runtime.kernel
        self.takes = inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in self.takes else {}
        self._cache_name = next((name for name in _CACHE_NAMES if name in self.takes), "")
        config = model.config.get_text_config()
        # For keys and values in float32, as if every layer had attention.
        layers = getattr(config, "num_hidden_layers", 32)
        self.token_bytes: int = 8 * layers * getattr(config, "hidden_size", 4096)
        self.notes: tuple[str, ...] = ()
        self.pack()

    def __call__(self, ids: Tensor, cache: Any, **inputs: Tensor) -> tuple[Tensor, Any]:
        """The logits of the last position, and the cache after it."""
        options = self._options | {self._cache_name: cache}
        output = self._model(input_ids=ids, use_cache=True, **options, **inputs)
        return output.logits[:, -1].float(), output[self._cache_name]

    def plain(self, sequence: Tensor) -> Tensor:
        ids = sequence[None].to(self._device)
        logits: Tensor = self._model(input_ids=ids, use_cache=False).logits
        return logits[0].float()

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
        own = self._model.state_dict(keep_vars=True)
        check_shapes(weights, {name: tuple(w.shape) for name, w in own.items()}, "the update")
        for name, weight in own.items():  # replaced, as other copies of the model share the old
            weight.data = weights[name].detach().to(weight.device, weight.dtype, copy=True)
        self.pack()  # in float32, since only the old weights were shown to suit int16

    def pack(self, products: str | None = None) -> str | None:
        """Give the linear layers any compiled kernel. Returns the products that they then use."""
        if self.kernel == "compiled":
            try:
                from rewardcli.models.decoders.compiled.modules import pack_linears

                return pack_linears(self._model, products)
            except Exception as error:  # numba and LLVM fail in many ways, and torch always works
                self.kernel, self.notes = "torch", (kernel_failure(error),)
        return None


class _Attending(DenseDecoder):
    """For models whose whole state is keys and values, which can then live in our cache."""

    def __init__(
        self, forward: _Forward, device: torch.device, token_bytes: int, layers: int
    ) -> None:
        super().__init__(device, token_bytes)
        self._forward = forward
        self._view = _as_transformers_cache(self._cache, layers)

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
    utils = transformers_module().cache_utils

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


class _Uncached(Decoder):
    """For models whose cache cannot be trusted: each step runs the rows' whole prefixes again."""

    can_shift = False

    def __init__(self, forward: _Forward, device: torch.device) -> None:
        self.device, self._forward = device, forward

    def cache_bytes(self, columns: int, tokens: float) -> float:
        # A recurrent state is about as large as the keys and values of 128 tokens.
        return max(columns, 128) * self._forward.token_bytes

    def prefill(self, texts: Tensor, rows: Rows) -> None:
        self._ids = texts[torch.from_numpy(rows.text).to(self.device)]
        self._places = np.arange(len(rows.text))  # in `_ids`, where no row moves

    def step(self, tokens: Tensor, column: int, first: int = 0) -> Tensor:
        live = torch.from_numpy(self._places[first : first + len(tokens)]).to(self.device)
        self._ids[live, column] = tokens
        return self._logits(live, column)

    def _logits(self, live: Tensor, column: int) -> Tensor:
        ends = torch.arange(len(live), device=self.device) * (column + 1) + column
        return self._forward.logits_at(self._ids[live, : column + 1], ends)

    def move(self, sources: Indices, targets: Indices) -> None:
        self._places[targets] = self._places[sources]

    def release(self) -> None:
        """There is no cache to give back."""

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._forward.load(weights)

    def read(self, passages: Sequence[Passage]) -> Iterator[Tensor]:
        return read_padded(passages, self._forward.logits_at, self)


class _Lockstep(_Uncached):
    """For recurrent and hybrid models, whose state cannot be cut back to a shorter prefix.

    Every row is stepped from position 0 in the model's own cache, first on its prompt. That is
    more work, but it is still batched.
    """

    def prefill(self, texts: Tensor, rows: Rows) -> None:
        super().prefill(texts, rows)
        self._state: Any = None
        self._column = 0

    def _logits(self, live: Tensor, column: int) -> Tensor:
        for position in range(self._column, column + 1):
            logits, self._state = self._forward(self._ids[:, position, None], self._state)
        self._column = column + 1
        return logits[live]

    def release(self) -> None:
        self._state = None


class _SelfCheck:
    """Compares a decoder with the plain forward pass, on a few tokens, before it is trusted.

    Three rows of two texts join at different columns, and then one of them leaves.
    """

    def __init__(self, plain: Callable[[Tensor], Tensor], like: Decoder, is_half: bool) -> None:
        """`plain` takes one sequence and returns its logits, with no cache and no batch."""
        self._columns = min(_COLUMNS, like.context or _COLUMNS)
        ids = np.random.default_rng(0).integers(min(like.vocab_size, 1000), size=(2, self._columns))
        self._texts = torch.from_numpy(ids).to(like.device)
        self._expected = [plain(text) for text in self._texts]
        self._tolerance = _HALF_TOLERANCE if is_half else _FULL_TOLERANCE

    def fault(self, decoder: Decoder) -> str | None:
        """How the decoder fails, or None if it agrees with the plain pass."""
        try:
            error = self._error(decoder)
        except Exception as failure:  # an architecture's cache can fail in any way
            if is_out_of_memory(failure):
                raise
            return f"raises {type(failure).__name__}"
        finally:
            decoder.release()
        # NaN passes here, and is reported as NaN by whatever meets it.
        return "gives other logits" if error > self._tolerance else None

    def _error(self, decoder: Decoder) -> float:
        last = self._columns - 1
        text, column = np.array([0, 1, 0]), np.array([2, 2, 3]).clip(max=last - 1)
        shift = np.array([0, 1, 2]).clip(max=column) * decoder.can_shift
        padded = torch.cat([self._texts, self._texts[:, :1]], 1)
        decoder.prefill(padded, Rows(text, column - shift, shift if shift.any() else None))
        errors, places = [], np.arange(3)
        for at in range(int(column[0]), last + 1):
            if at == last:  # the second row leaves, and the first takes its place
                decoder.move(places[:1], places[1:2])
                places = np.array([0, 2])
            rows = places[column[places] <= at]
            cells = list(zip(text[rows].tolist(), (at - shift[rows]).tolist(), strict=True))
            tokens = torch.stack([self._texts[cell] for cell in cells])
            found = decoder.step(tokens, at, first=3 - len(places))
            expected = torch.stack([self._expected[i][position] for i, position in cells])
            is_finite = expected.isfinite()  # some models rule ids out with minus infinity
            difference = (found - expected).where(is_finite, 0).std(-1)
            errors.append(difference / expected.where(is_finite, 0).std(-1).clamp(min=1e-3))
        return float(torch.cat(errors).mean())
