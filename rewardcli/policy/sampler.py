"""Draws lots of samples from the model as it is now, and has the reward flag their tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import Generator
from rewardcli.generation.request import Request
from rewardcli.policy.learner import Flagged
from rewardcli.policy.ranks import Ranks
from rewardcli.policy.text import TrainingText
from rewardcli.quality.check import Array
from rewardcli.quality.passages import LONGEST_PROMPT
from rewardcli.reward.boundary.online import Lot


@dataclass(frozen=True, kw_only=True)
class LotSampler:
    text: TrainingText
    generator: Generator
    sampling: Sampling
    new_tokens: int
    ranks: Ranks

    def draw(self, count: int, rng: np.random.Generator) -> Lot:
        """Prompts are of any length up to `compare`'s, so that no position is special."""
        natural = self.text.prompted(count, rng)
        width, step = natural.ids.shape[1], self.text.alignment
        longest = (natural.length // 2 if self.text.rows else natural.length - 1).clip(min=1)
        places = np.minimum(longest, min(LONGEST_PROMPT, max(1, width // 2))) // step
        cut = (step * rng.integers(1, 1 + places.clip(min=1))).clip(max=longest)
        cut = np.where(natural.prompt_length > 0, natural.prompt_length, cut)
        # A passage that was rounded up to whole sensor frames may be longer than the context.
        end = min(width, (self.generator.context or width) + 1)
        limits = np.minimum(end - cut, self.new_tokens if self.text.rows else width)
        keys = rng.integers(2**63, size=count).tolist()
        requests = [
            Request(row[:at].copy(), limit, key, self.text.stops)
            for row, at, limit, key in zip(natural.ids, cut, limits.tolist(), keys, strict=True)
        ]
        written = self.ranks.shared(
            lambda mine: self.generator.generate(mine, self.sampling), requests
        )
        samples = np.zeros_like(natural.ids)
        for row, request, new in zip(samples, requests, written, strict=True):
            row[: len(request.prompt) + len(new)] = np.concatenate([request.prompt, new])
        lengths = [np.minimum(natural.length, cut + limits), cut + [len(new) for new in written]]
        return Lot(np.stack([natural.ids, samples]), cut, np.stack(lengths))


def batches_of(lot: Lot, evidence: Array, rows: int) -> Iterator[Flagged]:
    is_new = lot.is_new[1]
    for start in range(0, len(lot.cut), rows):
        part = slice(start, start + rows)
        yield Flagged.of(lot.ids[1, part], evidence[1, part], is_new[part])
