"""Whether a model, with the recorded settings, could have drawn the sampled tokens.

For a token drawn from a distribution q, the expected log q is minus the entropy of q. So over the
sampled tokens, the mean of log q + entropy is near 0, unless another model or sampler drew them.
"""

from dataclasses import replace

import numpy as np
import torch

from rewardcli.dataset.manifest import Manifest
from rewardcli.errors import ModelError
from rewardcli.generation.draw import Sampling, probabilities
from rewardcli.generation.generator import Generator
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.runtime import Runtime
from rewardcli.progress import Progress
from rewardcli.quality.check import Array, Check, judged, percent, too_few
from rewardcli.quality.excerpt import Excerpt
from rewardcli.tokenization.info import TokenizationInfo

_NAME = "model"
_WORK = 4e11  # the budget, in tokens times parameters
_FEWEST_TOKENS, _MOST_TOKENS = 2048, 1 << 16
_FEWEST_ROWS, _FEWEST_SAMPLED = 4, 200
_AMPLE_SAMPLED, _STRETCH = 1000, 4  # long prompts may stretch the budget to reach this many
_SIGMAS, _SIGMAS_IF_SUSPECT = 3.5, 2.0
# What rounding may explain, by the precision of sampling: a gap in nats, and a share of tokens that
# float32 would not have drawn. Near a tie, rounding changes the token that greedy sampling takes.
_ROUNDING = {"float32": (0.02, 0.02), "float16": (0.02, 0.03), "bfloat16": (0.04, 0.08)}
_ROUNDING["unknown"] = _ROUNDING["bfloat16"]  # a server's, which is seldom any finer
_REACH = 16  # the profile covers this many tokens on each side of K


def likelihood(
    excerpt: Excerpt,
    model: LanguageModel,
    info: TokenizationInfo | None,
    manifest: Manifest | None,
    device: torch.device,
    rng: np.random.Generator,
    progress: Progress,
) -> Check:
    budget = int(np.clip(_WORK / max(model.parameters(), 1), _FEWEST_TOKENS, _MOST_TOKENS))
    if manifest and manifest.rows:
        excerpt = _rows_within(budget, excerpt, rng)
    else:
        excerpt = excerpt.thinned(max(budget, _FEWEST_ROWS * excerpt.block_size), rng)
    is_sampled = excerpt.is_sampled[:, 1:]  # the first token has nothing before it
    if is_sampled.sum() < _FEWEST_SAMPLED:
        return too_few(_NAME, int(is_sampled.sum()), "sampled tokens", _FEWEST_SAMPLED)
    sampling = Sampling(
        vocab_size=min(model.vocab_size, info.vocab_size if info else model.vocab_size)
    )
    if settings := manifest.settings if manifest else None:
        sampling = replace(
            sampling, temperature=settings.temperature, top_k=settings.top_k, top_p=settings.top_p
        )
    run = manifest.run if manifest else None
    generator = Generator(model.decoder(Runtime(device=device)))
    generator.bos = run.bos_id if run else None  # as the samples were made, whatever it prefers
    log_p, entropy, log_q, q_entropy = _measure(excerpt, generator, sampling, progress)
    nats, share = _ROUNDING.get(run.precision if run else "float32", _ROUNDING["float32"])

    is_possible = np.isfinite(log_q[is_sampled])
    impossible = float(1 - is_possible.mean())
    gaps = (log_q + q_entropy)[is_sampled][is_possible]
    gap, error = (gaps.mean(), gaps.std() / len(gaps) ** 0.5) if len(gaps) else (0.0, 0.0)
    finding = f"Over sampled tokens, log p + entropy is {gap:+.3f} ± {error:.3f}; it should be 0."
    if impossible:
        finding += f" {percent(impossible)} of them cannot be drawn with the recorded settings."
    if not settings:
        finding += " No settings are on record, so this takes temperature 1 and no truncation."
    sigmas = _SIGMAS
    if manifest and manifest.model and manifest.model.server:
        finding += f" They came from {manifest.model.origin}, whose weights may be quantized."
    elif manifest and manifest.model and manifest.model.sha256 != model.sha256():
        sigmas = _SIGMAS_IF_SUSPECT  # only stricter, since a re-saved model is still the same
        finding += f" The model's files are not those of {manifest.model.name}, the recorded model."

    position = np.arange(1, excerpt.block_size)
    is_scored = (position >= excerpt.prompt_length[:, None]) & (position < excerpt.length[:, None])
    sides = {"natural": is_scored & ~is_sampled, "sampled": is_sampled}
    distance = np.where(is_scored, position - excerpt.k[:, None], _REACH)  # off the profile
    near = [d for d in range(-_REACH, _REACH) if (distance == d).any()]
    return judged(
        _NAME,
        bool(abs(gap) > max(sigmas * error, nats) or impossible > share),
        finding,
        "The samples came from another model, or from other sampling settings.",
        gap=float(gap),
        error=float(error),
        impossible=impossible,
        tokens=len(is_possible),
        sides={
            side: {"log_p": float(log_p[where].mean()), "entropy": float(entropy[where].mean())}
            for side, where in sides.items()
            if where.any()
        },
        profile={
            "distance": near,
            "log_p": [float(log_p[distance == d].mean()) for d in near],
            "entropy": [float(entropy[distance == d].mean()) for d in near],
        },
    )


def _rows_within(budget: int, excerpt: Excerpt, rng: np.random.Generator) -> Excerpt:
    """Random rows of about `budget` tokens in all, not counting their padding."""
    order = rng.permutation(len(excerpt))
    read, sampled = excerpt.length[order].cumsum(), (excerpt.length - excerpt.k)[order].cumsum()
    is_wanted = (read <= budget) | ((sampled <= _AMPLE_SAMPLED) & (read <= _STRETCH * budget))
    return excerpt.select(np.sort(order[: max(_FEWEST_ROWS, int(is_wanted.sum()))]))


@torch.inference_mode()
def _measure(
    excerpt: Excerpt, generator: Generator, sampling: Sampling, progress: Progress
) -> Array:
    """[4, rows, N-1]: log-probability and entropy, under the model and then under `sampling`.

    The model does not read the padding, whose figures are NaN.
    """
    x, ends = excerpt.ids, (excerpt.length - 1).cumsum()
    is_read = np.arange(1, excerpt.block_size) < excerpt.length[:, None]
    is_plain = sampling == Sampling(vocab_size=sampling.vocab_size)
    following = (
        torch.from_numpy(x[:, 1:][is_read].astype(np.int64)).to(generator.device).reshape(-1, 1)
    )
    parts, done = [], 0
    progress("Running the model", 0, len(x), "samples")
    inputs = [row[: length - 1] for row, length in zip(x, excerpt.length, strict=True)]
    for chunk in generator.read(inputs):
        logits, tokens = chunk[:, : sampling.vocab_size], following[done : done + len(chunk)]
        if logits.isnan().any():
            raise ModelError("The model's logits hold NaN.", "Check its weights.")
        own = _scores(logits.log_softmax(-1), tokens)
        drawn = own if is_plain else _scores(probabilities(logits, sampling).log(), tokens)
        parts.append(torch.stack([*own, *drawn]).cpu().numpy())
        done += len(chunk)
        progress("Running the model", int(np.searchsorted(ends, done, "right")), len(x), "samples")
    figures = np.full((4, *is_read.shape), np.nan)
    figures[:, is_read] = np.concatenate(parts, axis=1)
    return figures


def _scores(log_p: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[positions, vocabulary] -> each token's log-probability, and the entropy."""
    return log_p.gather(1, tokens)[:, 0], -(log_p.exp() * log_p).nansum(-1)  # 0 log 0 is 0
