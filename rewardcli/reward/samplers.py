"""Sampling settings by name, and fresh samples that `train` draws from the base model with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rewardcli.dataset.manifest import Manifest
from rewardcli.dataset.negatives import Negatives
from rewardcli.dataset.samples import NaturalRows, Samples, labels_of
from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import Generator
from rewardcli.generation.plan import crossovers
from rewardcli.generation.request import Keys, Request
from rewardcli.progress import Progress, counting
from rewardcli.reward.scorer import Array, lengths_of


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, manifest: Manifest | None) -> Self | None:
        """The one that made a dataset, if that is on record."""
        if not (manifest and (settings := manifest.settings)):
            return None
        if settings.temperature == 0:
            return cls(0.0)
        top_p = None if settings.top_p == 1 else settings.top_p
        return cls(settings.temperature, settings.top_k, top_p)

    @property
    def name(self) -> str:
        if self.temperature == 0:
            return "greedy"
        limits = {"top-k": self.top_k, "top-p": self.top_p}
        words = [f"{name} {value:g}" for name, value in limits.items() if value is not None]
        if self.temperature != 1 or not words:
            words.insert(0, f"temperature {self.temperature:g}")
        return ", ".join(words)

    @property
    def task(self) -> str:
        return f"Sampling ({self.name})"

    @property
    def is_bland(self) -> bool:
        """Whether its samples are likelier than those of the model's own distribution."""
        return self.temperature <= 1 and self != Sampler()


ROBUSTNESS = (*map(Sampler, (0.0, 0.4, 0.7, 1.0, 1.3)), Sampler(top_k=40))
"""The reward is tested against these."""

NEGATIVES = (*map(Sampler, (0.2, 0.6, 0.8, 1.2, 1.5)), Sampler(top_p=0.9))
"""It is trained against these, which are other settings so that the test is a fair one."""


def negatives_beside(samplers: Sequence[Sampler | None]) -> list[Sampler]:
    """Those to train against. Temperature 1 is added where none of the datasets' shows it."""
    return [*NEGATIVES, *[Sampler()] * all(s not in (None, Sampler()) for s in samplers)]


@dataclass(frozen=True)
class Drawer:
    """Draws samples as `prepare` does: K is uniform, and the model writes the rest of the row."""

    generator: Generator
    vocab_size: int
    """Of the tokenizer. The model's padding ids are never drawn."""
    end_ids: tuple[int, ...] = ()
    is_right: Callable[[Samples], Array] | None = None
    """Says which samples pass a check. Those are not negatives, and are left out."""

    def draw(
        self, corpus: NaturalRows, chosen: Array, sampler: Sampler, keys: Keys, progress: Progress
    ) -> Negatives:
        """A sample of each chosen row."""
        natural = corpus.select(chosen)
        size = natural.ids.shape[1]
        k = crossovers(keys, natural.length, natural.prompt_length.clip(min=1)).clip(min=1)
        total = int(((natural.length if self.end_ids else size) - k).sum())
        advance = counting(progress, sampler.task, total, "tokens")
        rows = natural.ids.astype(np.int64)
        requests = [
            Request(row[:cut].copy(), size - cut, key, self.end_ids)
            for row, cut, key in zip(rows, k.tolist(), keys.tolist(), strict=True)
        ]
        sampling = Sampling(vocab_size=self.vocab_size, **vars(sampler))
        written = self.generator.generate(requests, sampling, advance)
        for row, cut, new in zip(rows, k, written, strict=True):
            row[cut : cut + len(new)] = new
        spans = np.stack([natural.prompt_length, k, k + lengths_of(written)], 1)
        kept = np.arange(len(rows))
        if self.is_right:
            labels = labels_of(spans).astype(np.float32)
            kept = kept[~self.is_right(Samples(rows, labels, natural, kept, spans))]
        return Negatives(rows[kept], spans[kept], chosen[kept])
