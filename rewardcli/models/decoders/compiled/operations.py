"""The transformer's operations on the compiled kernels, over packed weights and reused buffers."""

import math

import numba
import numpy as np
import torch

from rewardcli.models.architecture import Activation, run_layers
from rewardcli.models.decoders.base import Indices
from rewardcli.models.decoders.compiled import linear
from rewardcli.models.decoders.compiled.attention import Cache, attention_kernel, within_window
from rewardcli.models.decoders.compiled.linear import Floats, Linear, aligned, padded, paired
from rewardcli.models.decoders.compiled.norms import head_norm_kernel, normalize, rotation_kernel
from rewardcli.models.decoders.compiled.simd import LANES
from rewardcli.models.rotary import Rotation
from rewardcli.models.transformer import Transformer

_FINISHES = {
    None: linear.SET,
    "gelu": linear.GELU,
    "gelu_tanh": linear.GELU_TANH,
    "swiglu": linear.SWIGLU,
}


def share_threads() -> int:
    """Give numba as many threads as torch has. Starting numba's pool can reset torch's count."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)
    return int(numba.get_num_threads())


class CompiledOperations:
    """Activations are [tokens, padded width]. Each is valid until the same operation runs again."""

    def __init__(self, gpt: Transformer, is_int16: bool) -> None:
        self._spec = spec = gpt.spec
        self._threads = share_threads()
        self._rotation = Rotation(spec) if spec.rotary_base else None
        self._buffers: dict[str, Floats] = {}
        self.pack(gpt, is_int16)

    def pack(self, gpt: Transformer, is_int16: bool) -> None:
        self._tables: dict[str, Floats] = {}
        self._norms: dict[str, tuple[Floats, Floats]] = {}
        self._linears: dict[str, Linear] = {}
        weights = {name: w.detach().contiguous().numpy() for name, w in gpt.weights.items()}
        spec = self._spec
        for name, part in spec.parts().items():
            weight = weights[f"{name}.weight"]
            bias = weights[f"{name}.bias"] if part.has_bias else None
            if part.kind == "table":
                self._tables[name] = weight
            elif part.kind == "norm":
                self._norms[name] = weight, np.zeros_like(weight) if bias is None else bias
            else:
                if spec.swiglu and name.endswith("mlp.c_fc"):
                    weight, bias = paired(weight), bias if bias is None else paired(bias)
                self._linears[name] = Linear(weight, bias, is_int16)
        self._head_norms = [
            np.stack(
                [weights[f"h.{i}.attn.q_norm.weight"]] * spec.heads
                + [weights[f"h.{i}.attn.k_norm.weight"]] * spec.kv_heads
            )
            for i in range(spec.layers if spec.qk_norm else 0)
        ]

    def buffer(self, name: str, *shape: int) -> Floats:
        """Kept between calls, because fresh memory costs a page fault for each page."""
        count = math.prod(shape)
        if len(self._buffers.get(name, ())) < count:
            self._buffers.pop(name, None)
            self._buffers[name] = aligned(count + count // 8)
        return self._buffers[name][:count].reshape(shape)

    def run(
        self,
        ids: Indices,
        positions: Indices,
        spans: Indices,
        cache: Cache,
        keys_only: bool = False,
    ) -> Floats:
        """The input of the output layer. `spans` say which slots of `cache` each token sees."""
        self._ids, self._positions, self._cache = ids, positions, cache
        self._spans = within_window(spans, self._spec.window) if self._spec.window else spans
        self._keys_only = keys_only
        if self._rotation:
            self._turns = [t.numpy() for t in self._rotation.at(torch.from_numpy(positions))]
        self._views: dict[str, Floats] = {}
        self._scores = self.buffer("scores", self._threads, padded(self._spec.context + LANES))
        try:
            return run_layers(self._spec, self, keys_only)
        finally:
            del self._cache  # so that a larger cache can replace it, and not stand beside it

    def head(self, features: Floats, out: Floats) -> torch.Tensor:
        self._linears["lm_head"](features, out)
        return torch.from_numpy(out[:, : self._spec.vocab_size])

    def embed(self) -> Floats:
        width = self._spec.width
        x = self._activations("residual", width)
        x[:, :width] = self._tables["wte"][self._ids]
        if not self._rotation:
            x[:, :width] += self._tables["wpe"][self._positions]
        return x

    def norm(self, name: str, x: Floats) -> Floats:
        out = self._activations("branch", self._spec.width)
        normalize(x, *self._norms[name], self._spec.eps, self._spec.norm == "layer", out)
        return out

    def linear(self, name: str, x: Floats, activation: Activation | None = None) -> Floats:
        layer = self._linears[name]
        width = layer.outputs // 2 if activation == "swiglu" else layer.outputs
        out = self._activations(name.rpartition(".")[2], width)
        layer(x, out, _FINISHES[activation])
        return out

    def add_linear(self, name: str, x: Floats, residual: Floats) -> Floats:
        self._linears[name](x, residual, linear.ADD)
        return residual

    def attend(self, layer: int, qkv: Floats) -> Floats:
        spec, width = self._spec, self._spec.head_width
        if spec.qk_norm:
            head_norm_kernel(width)(qkv, self._head_norms[layer], spec.eps)
        if self._rotation:
            rotation_kernel(width)(qkv, spec.heads + spec.kv_heads, *self._turns)
        out = self._activations("mixed", spec.heads * width)
        spans = self._spans
        if self._keys_only and layer == spec.layers - 1:
            # Nothing reads this output, so each token stores its key and attends only to itself.
            spans = within_window(spans, 1)
        attention = attention_kernel(width, self._cache.dtype == np.uint16)
        attention(qkv, spec.heads // spec.kv_heads, self._cache[layer], spans, self._scores, out)
        return out

    def _activations(self, name: str, width: int) -> Floats:
        if name not in self._views:
            self._views[name] = self.buffer(name, len(self._ids), padded(width))
        return self._views[name]
