"""Our transformer on the compiled kernels."""

import numba
import numpy as np
import torch
from torch import Tensor

from rewardcli.models.decoders.base import LOGIT_COPIES, Decoder, Indices, Rows
from rewardcli.models.decoders.compiled import linear
from rewardcli.models.decoders.compiled.attention import LANES, attention_kernel, layer_norm
from rewardcli.models.decoders.compiled.linear import Floats, Linear, aligned, padded
from rewardcli.models.transformer import Transformer, rotate

_PREFILL_TOKENS = 768


def share_threads() -> int:
    """Give numba as many threads as torch has. Starting numba's pool can reset torch's count."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)
    return int(numba.get_num_threads())


class CompiledDecoder(Decoder):
    """The cache holds each block's natural keys once, and each row's own from its start on."""

    device = torch.device("cpu")

    def __init__(self, gpt: Transformer) -> None:
        self._spec = spec = gpt.spec
        self._threads = share_threads()
        self._attend = attention_kernel(spec.head_width)
        self._gelu = linear.GELU_TANH if spec.gelu == "tanh" else linear.GELU
        self._rotation = spec.rotation() if spec.rotary_base else None
        self._norms: dict[str, tuple[Floats, Floats]] = {}
        self._linears: dict[str, Linear] = {}
        self._tables: dict[str, Floats] = {}
        weights = {name: tensor.contiguous().numpy() for name, tensor in gpt.weights.items()}
        for name in (key.removesuffix(".weight") for key in weights if key.endswith(".weight")):
            weight, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
            if name in ("wte", "wpe"):
                self._tables[name] = weight
            elif weight.ndim == 1:
                self._norms[name] = weight, np.zeros_like(weight) if bias is None else bias
            else:
                self._linears[name] = Linear(weight, bias)
        self._buffers: dict[str, Floats] = {}

    def _buffer(self, name: str, *shape: int) -> Floats:
        """Kept between calls: fresh memory costs a page fault for each page."""
        count = int(np.prod(shape))
        if len(self._buffers.get(name, ())) < count:
            self._buffers.pop(name, None)
            self._buffers[name] = aligned(count + count // 8)
        return self._buffers[name][:count].reshape(shape)

    def row_bytes(self, block_size: int, rows_per_block: int) -> int:
        spec = self._spec
        slots = block_size * (1 / 2 + 1 / (rows_per_block + 1))  # its own, and its share
        floats = slots * 2 * spec.layers * spec.width + LOGIT_COPIES * spec.vocab_size
        return int(4 * (floats + 6 * spec.width + spec.hidden))

    def prefill(self, blocks: Tensor, rows: Rows) -> None:
        spec, (count, length) = self._spec, blocks.shape
        groups = list(rows.prefixes(_PREFILL_TOKENS))
        sizes = np.concatenate([np.zeros(count, np.int64), length - 1 - rows.start])
        for group, lengths in groups:
            sizes[group] = lengths
        first_slot = np.cumsum(sizes) - sizes  # of each block, then of each row

        shape = spec.layers, 2, spec.heads, int(sizes.sum()), spec.head_width
        self._cache = self._buffer("cache", *shape)
        self._scratch = self._buffer("scores", self._threads, padded(length + LANES))
        most = max([len(rows.block), *(int(lengths.sum()) for _, lengths in groups)])
        widths = {"qkv": 3 * spec.width, "hidden": spec.hidden, "x": spec.width, "y": spec.width}
        self._work = [self._buffer(name, most, padded(n)) for name, n in widths.items()]
        self._logits = self._buffer("logits", len(rows.block), padded(spec.vocab_size))

        for group, lengths in groups:
            block = np.repeat(group, lengths)
            position = np.concatenate([np.arange(n) for n in lengths])
            none = np.zeros_like(block)
            spans = np.stack(
                [np.arange(len(block)), none, none, first_slot[block], position + 1], 1
            )
            self._run(blocks.numpy()[block, position], position, spans, keys_only=True)

        shared, own = first_slot[rows.block], first_slot[count:]
        spans = np.stack([np.arange(len(own)), shared, rows.start, own, 1 - rows.start], 1)
        self._spans = spans[np.argsort(rows.block, kind="stable")]

    def step(self, tokens: Tensor, position: int) -> Tensor:
        live = len(tokens)
        spans = self._spans[self._spans[:, 0] < live]
        spans[:, 4] += position
        features = self._run(tokens.numpy(), np.full(live, position), spans)
        self._linears["lm_head"](features, self._logits[:live])
        return torch.from_numpy(self._logits[:live, : self._spec.vocab_size])

    def _run(
        self, ids: Indices, positions: Indices, spans: Indices, keys_only: bool = False
    ) -> Floats:
        spec, linears, norms = self._spec, self._linears, self._norms
        qkv, hidden, x, y = (buffer[: len(ids)] for buffer in self._work)
        x[:, : spec.width] = self._tables["wte"][ids]
        if self._rotation is None:
            x[:, : spec.width] += self._tables["wpe"][positions]
        for i in range(spec.layers):
            layer_norm(x, *norms[f"h.{i}.ln_1"], spec.eps, y)
            linears[f"h.{i}.attn.c_attn"](y, qkv)
            if self._rotation is not None:
                qk = torch.from_numpy(qkv)[:, : 2 * spec.width].view(len(ids), 2 * spec.heads, -1)
                qk.copy_(rotate(qk, *(table[positions, None] for table in self._rotation)))
            self._attend(qkv, self._cache[i], spans, self._scratch, y)
            if keys_only and i == spec.layers - 1:
                return y
            linears[f"h.{i}.attn.c_proj"](y, x, linear.ADD)
            layer_norm(x, *norms[f"h.{i}.ln_2"], spec.eps, y)
            linears[f"h.{i}.mlp.c_fc"](y, hidden, self._gelu)
            linears[f"h.{i}.mlp.c_proj"](hidden, x, linear.ADD)
        layer_norm(x, *norms["ln_f"], spec.eps, y)
        return y
