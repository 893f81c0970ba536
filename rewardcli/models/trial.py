"""Chooses 16-bit arithmetic on the CPU, where a trial shows that it keeps the distribution."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rewardcli.models.bos import after_bos
from rewardcli.models.decoders.base import Decoder, Passage
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.runtime import Runtime

MOST_DIVERGENCE = 5e-5  # nats a token
TRIAL_TOKENS = 256  # whose distributions are compared
LONGEST_TRIAL_ROW = 2048
_JOB_TO_TRIAL = 12  # a job must have this many times the trial's tokens to earn its cost back
# The products and the KV cache, fastest first.
_CHOICES = (("int16", "float16"), ("int16", None), (None, "float16"))


def fastest_decoder(
    model: LanguageModel,
    runtime: Runtime,
    texts: Iterable[ArrayLike],
    tokens: float,
    temperature: float = 1.0,
) -> Decoder:
    """For a job of about `tokens` tokens. The trial reads the first few of `texts`."""
    # Greedy sampling has no small errors: the least change near a tie gives another token.
    passages = _passages(model, texts) if runtime.may_round and temperature else []
    if not passages or tokens < _JOB_TO_TRIAL * sum(len(passage.ids) for passage in passages):
        return model.decoder(runtime)
    exact = _logits(model.decoder(replace(runtime, kernel="torch")), passages)
    tried = set()
    for products, kv_cache in _CHOICES:
        if (products, kv_cache) in tried:
            continue
        decoder = model.decoder(replace(runtime, products=products, kv_cache=kv_cache))
        tried.add(given := (decoder.products, decoder.kv_cache))
        if not any(given) or divergence(exact, decoder, passages, temperature) < MOST_DIVERGENCE:
            return decoder
        del decoder  # before the next one packs its weights
    return model.decoder(runtime)


def _passages(model: LanguageModel, texts: Iterable[ArrayLike]) -> list[Passage]:
    """Nothing if the texts are too few to judge by. A long one is judged at its end."""
    passages, left = [], TRIAL_TOKENS
    for text in texts:
        ids = after_bos(np.asarray(text, np.int64), model.bos)
        ids = ids[ids < model.vocab_size][: min(model.context or math.inf, LONGEST_TRIAL_ROW)]
        if len(ids):
            passages.append(Passage(ids, first=max(0, len(ids) - left)))
        if (left := left - len(ids)) <= 0:
            return passages
    return []


@torch.inference_mode()
def _logits(decoder: Decoder, passages: Sequence[Passage]) -> Tensor:
    return torch.cat(list(decoder.read(passages)))


def divergence(
    exact: Tensor, decoder: Decoder, passages: Sequence[Passage], temperature: float
) -> float:
    """The mean KL divergence of the decoder from the exact logits, plus two standard errors."""
    # At a low temperature only near ties count, and a short trial may meet none. There the
    # divergence grows as 1 / temperature, so it is measured higher up and scaled.
    measured_at, parts = max(temperature, 0.5), []
    rounded = _logits(decoder, passages)
    for truth, logits in zip(torch.split(exact, 8), torch.split(rounded, 8), strict=True):
        p = (truth / measured_at).softmax(-1)
        error = (logits - truth).where(truth != -math.inf, 0) / measured_at
        error -= torch.linalg.vecdot(p, error)[:, None]
        # In this form, float32 is exact enough. A difference of log-probabilities would not be.
        parts.append(torch.linalg.vecdot(p, error.expm1()).log1p())
    nats = torch.cat(parts) * (measured_at / temperature)
    return float(nats.mean() + 2 * nats.std(correction=0) / math.sqrt(len(nats)))
