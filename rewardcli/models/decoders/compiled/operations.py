"""The transformer's operations on the compiled kernels, over packed weights and reused buffers."""

import math

import numba
import numpy as np
import torch

from rewardcli.models.architecture import Activation, run_layers
from rewardcli.models.decoders.base import Indices
from rewardcli.models.decoders.compiled import linear
from rewardcli.models.decoders.compiled.attention import LANES, attention_kernel, layer_norm
from rewardcli.models.decoders.compiled.linear import Floats, Linear, aligned, padded
from rewardcli.models.rotary import Rotation, rotate
from rewardcli.models.transformer import Transformer

_FINISHES = {None: linear.SET, "gelu": linear.GELU, "gelu_tanh": linear.GELU_TANH}


def share_threads() -> int:
    """Give numba as many threads as torch has. Starting numba's pool can reset torch's count."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)
    return int(numba.get_num_threads())


class CompiledOperations:
    """Activations are [tokens, padded width]. Each is valid until the same operation runs again."""

    def __init__(self, gpt: Transformer) -> None:
        self._spec = spec = gpt.spec
        self._threads = share_threads()
        self._attention = attention_kernel(spec.head_width)
        self._rotation = Rotation(spec) if spec.rotary_base else None
        self._buffers: dict[str, Floats] = {}
        self.pack(gpt)

    def pack(self, gpt: Transformer) -> None:
        self._tables: dict[str, Floats] = {}
        self._norms: dict[str, tuple[Floats, Floats]] = {}
        self._linears: dict[str, Linear] = {}
        weights = {name: w.detach().contiguous().numpy() for name, w in gpt.weights.items()}
        for name, part in self._spec.parts().items():
            weight = weights[f"{name}.weight"]
            bias = weights[f"{name}.bias"] if part.has_bias else None
            if part.kind == "table":
                self._tables[name] = weight
            elif part.kind == "norm":
                self._norms[name] = weight, np.zeros_like(weight) if bias is None else bias
            else:
                self._linears[name] = Linear(weight, bias)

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
        cache: Floats,
        keys_only: bool = False,
    ) -> Floats:
        """The input of the output layer. `spans` say which slots of `cache` each token sees."""
        self._ids, self._positions, self._spans, self._cache = ids, positions, spans, cache
        self._keys_only = keys_only
        if self._rotation:
            self._turns = self._rotation.at(torch.from_numpy(positions)[:, None])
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
        layer_norm(x, *self._norms[name], self._spec.eps, out)
        return out

    def linear(self, name: str, x: Floats, activation: Activation | None = None) -> Floats:
        layer = self._linears[name]
        out = self._activations(name.rpartition(".")[2], layer.outputs)
        layer(x, out, _FINISHES[activation])
        return out

    def add_linear(self, name: str, x: Floats, residual: Floats) -> Floats:
        self._linears[name](x, residual, linear.ADD)
        return residual

    def attend(self, layer: int, qkv: Floats) -> Floats:
        spec = self._spec
        if self._rotation:
            qk = torch.from_numpy(qkv)[:, : 2 * spec.width].view(len(qkv), 2 * spec.heads, -1)
            qk.copy_(rotate(qk, *self._turns))
        out = self._activations("branch", spec.width)  # the norm's output has been used by now
        spans = self._spans
        if self._keys_only and layer == spec.layers - 1:
            # Nothing reads this output, so each token stores its key and attends only to itself.
            spans = spans.copy()
            spans[:, 3] += spans[:, 4] - 1
            spans[:, 2], spans[:, 4] = 0, 1
        self._attention(qkv, self._cache[layer], spans, self._scores, out)
        return out

    def _activations(self, name: str, width: int) -> Floats:
        if name not in self._views:
            self._views[name] = self.buffer(name, len(self._ids), padded(width))
        return self._views[name]
