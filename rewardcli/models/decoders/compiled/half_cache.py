"""Decides whether a model's keys and values may be kept in float16."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from rewardcli.models.transformer import Transformer

MOST_DIVERGENCE = 1e-5  # nats a token
_LARGEST_FLOAT16 = 65504.0


def fits_float16(gpt: Transformer) -> bool:
    """Whether no input at all can make a key or a value overflow.

    A norm's output, before its gain and bias, is a vector no longer than sqrt(width). So the
    Cauchy-Schwarz inequality bounds each key and value from the weights alone.
    """
    spec, weights, zero = gpt.spec, gpt.weights, torch.zeros(1)
    queries, keys, _ = spec.qkv_widths
    turning = math.sqrt(2) * (spec.rotary_scaling.gain if spec.rotary_scaling else 1)
    for layer in (f"h.{i}" for i in range(spec.layers)):
        matrix = weights[f"{layer}.attn.c_attn.weight"][queries:]
        offset = weights.get(f"{layer}.attn.c_attn.bias", zero.expand(queries + 2 * keys))[queries:]
        offset = offset + matrix @ weights.get(f"{layer}.ln_1.bias", zero.expand(spec.width))
        lengths = (matrix * weights[f"{layer}.ln_1.weight"]).norm(dim=1)
        key, value = (math.sqrt(spec.width) * lengths + offset.abs()).chunk(2)
        if spec.qk_norm:
            key = math.sqrt(spec.head_width) * weights[f"{layer}.attn.k_norm.weight"].abs()
        if not (turning * key.max() < _LARGEST_FLOAT16 and value.max() < _LARGEST_FLOAT16):
            return False
    return True


def divergence(pairs: Iterable[tuple[Tensor, Tensor]], temperature: float) -> float:
    """The mean KL divergence of rounded from exact logits, plus twice its standard error.

    `pairs` are chunks of the exact and the rounded logits, each [tokens, vocabulary].
    """
    parts = []
    for pair in pairs:
        # In float32, the rounding of log-probabilities would be as large as the answer.
        log_p, log_q = (logits.double().div_(temperature).log_softmax(-1) for logits in pair)
        parts.append(torch.linalg.vecdot(log_p.exp(), log_p - log_q))
    nats = torch.cat(parts)
    return float(nats.mean() + 2 * nats.std(correction=0) / math.sqrt(len(nats)))
