"""The Llama family's weights as they are stored, and their conversion to and from ours.

Stored models keep the query, key and value matrices apart, and the gate and up matrices too. Our
transformer joins each set into one matrix, so that it takes one product.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rewardcli.models.architecture import EMBEDDING, HEAD, TransformerSpec
from rewardcli.models.transformer import Transformer
from rewardcli.models.weights import check_shapes, copy_of, mismatch_error


@dataclass(frozen=True)
class Layout:
    parts: Mapping[str, tuple[str, ...]]
    """For each of our parts, the stored parts that it joins, named as within a layer."""
    pairs_neighbours: bool = False
    """Whether dimension 2i of a head turns with 2i + 1. In ours, i turns with i + width / 2."""

    def key(self, name: str) -> str:
        """The stored name of the embedding or the output layer."""
        return f"{self.parts[name.removesuffix('.weight')][0]}.weight"

    def check(self, state: Mapping[str, Tensor], spec: TransformerSpec, source: object) -> None:
        if spec.layers > len(state):
            fault = f"{len(state)} weights are too few for {spec.layers:,} layers"
            raise mismatch_error(source, [fault])
        shapes = {key: shape for _, pieces in self._pieces(spec) for key, shape in pieces.items()}
        check_shapes(state, shapes, source)

    def read(
        self,
        state: Mapping[str, Tensor],
        spec: TransformerSpec,
        source: object,
        dtype: torch.dtype = torch.float32,
    ) -> Transformer:
        """Converts one matrix at a time, so that it needs little more memory than the result."""
        self.check(state, spec, source)
        weights = {}
        for name, pieces in self._pieces(spec):
            stored = {key: state[key] for key in pieces}
            # The output layer always runs in float32, and the embedding may be tied to it.
            copies = copy_of(stored, source, torch.float32 if name in (EMBEDDING, HEAD) else dtype)
            first, *others = self._reordered(name, list(copies.values()), spec, (-1, 2))
            weights[name] = torch.cat([first, *others]) if others else first
            if name == HEAD and torch.equal(first, weights[EMBEDDING]):
                weights[HEAD] = weights[EMBEDDING]
        return Transformer(spec, weights)

    def stored(self, gpt: Transformer) -> dict[str, Tensor]:
        """The reverse of `read`. A tied output layer is the same tensor as the embedding."""
        state: dict[str, Tensor] = {}
        weights = gpt.to("cpu").weights
        for name, pieces in self._pieces(gpt.spec):
            parts = torch.split(weights[name].detach(), [shape[0] for shape in pieces.values()])
            reordered = self._reordered(name, list(parts), gpt.spec, (2, -1))
            state |= {key: part.clone() for key, part in zip(pieces, reordered, strict=True)}
        if gpt.is_tied:
            state[self.key(HEAD)] = state[self.key(EMBEDDING)]
        return state

    def _pieces(self, spec: TransformerSpec) -> Iterator[tuple[str, dict[str, tuple[int, ...]]]]:
        """Each of our weights' names, with the names and shapes of its stored pieces."""
        rows = {"attn.c_attn": spec.qkv_widths, "mlp.c_fc": (spec.hidden, spec.hidden)}
        for name, shape in spec.shapes().items():
            prefix, (part, _, ending) = "", name.rpartition(".")
            if part.startswith("h."):
                _, layer, part = part.split(".", 2)
                prefix = f"layers.{layer}."
            sizes = zip(self.parts[part], rows.get(part, shape[:1]), strict=True)
            yield name, {f"{prefix}{key}.{ending}": (size, *shape[1:]) for key, size in sizes}

    def _reordered(
        self, name: str, pieces: list[Tensor], spec: TransformerSpec, grid: tuple[int, int]
    ) -> list[Tensor]:
        """Changes which query and key dimensions are paired, by transposing each head's `grid`."""
        if not (self.pairs_neighbours and ".c_attn." in name):
            return pieces
        order = torch.arange(spec.head_width).view(grid).T.flatten()
        turned = [p.view(-1, spec.head_width, spec.width)[:, order] for p in pieces[:2]]
        return [*(piece.flatten(0, 1) for piece in turned), pieces[2]]


HUGGING_FACE = Layout(
    {
        "wte": ("embed_tokens",),
        "ln_1": ("input_layernorm",),
        "attn.c_attn": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attn.q_norm": ("self_attn.q_norm",),
        "attn.k_norm": ("self_attn.k_norm",),
        "attn.c_proj": ("self_attn.o_proj",),
        "ln_2": ("post_attention_layernorm",),
        "mlp.c_fc": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.c_proj": ("mlp.down_proj",),
        "ln_f": ("norm",),
        "lm_head": ("lm_head",),
    }
)
LLAMA2_C = Layout(
    {
        "wte": ("tok_embeddings",),
        "ln_1": ("attention_norm",),
        "attn.c_attn": ("attention.wq", "attention.wk", "attention.wv"),
        "attn.c_proj": ("attention.wo",),
        "ln_2": ("ffn_norm",),
        "mlp.c_fc": ("feed_forward.w1", "feed_forward.w3"),
        "mlp.c_proj": ("feed_forward.w2",),
        "ln_f": ("norm",),
        "lm_head": ("output",),
    },
    pairs_neighbours=True,
)
