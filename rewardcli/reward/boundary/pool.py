"""The rows that the boundary recipe trains on: samples, natural blocks, fresh negatives, junk."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rewardcli.dataset.samples import between
from rewardcli.generation.request import keys_of
from rewardcli.reward.boundary.junk import make_junk, word_starts
from rewardcli.reward.boundary.network import SOURCES
from rewardcli.reward.examples import spread
from rewardcli.reward.samplers import NEGATIVES, Drawer, Sampler
from rewardcli.reward.scorer import Array
from rewardcli.reward.training import TrainingJob

SAMPLE, NATURAL, NEGATIVE, JUNK = range(4)

_JUNK_PER_SAMPLE = 0.375
_LEAST_JUDGED_BLOCKS = 20  # so that some are among those held out


@dataclass(frozen=True)
class Pool:
    """All rows, in block order."""

    rows: Array  # [R, N]
    spans: Array  # [R, 3]: P, K and L, as in `Samples`
    kind: Array  # [R]
    source: Array  # [R] of what follows the natural tokens, as an index in SOURCES
    block: Array  # [R]

    def sides(self) -> Array:
        """[R, N, 2]: the tokens that count as natural text, each once, and as sampled text."""
        (start, k, stop), size = self.spans.T, self.rows.shape[1]
        natural = between(start, k, size) & (self.kind == NATURAL)[:, None]
        return np.stack([natural, between(k, stop, size) & (self.kind == SAMPLE)[:, None]], -1)

    def within(self, tokens: float) -> Array:
        """[R]: whole blocks, spread evenly, that hold about that many distinct tokens."""
        blocks = int(self.block[-1]) + 1
        distinct = (self.spans[:, 2] - self.spans[:, 1] * (self.kind != NATURAL)).sum()
        chosen = spread(blocks, max(_LEAST_JUDGED_BLOCKS, int(blocks * tokens / distinct)))
        return np.isin(self.block, chosen)


def make_pool(job: TrainingJob) -> Pool:
    examples, rng = job.examples, job.rng
    samples, natural, blocks = examples.samples, examples.natural, np.arange(examples.blocks)
    sources = np.array([_source_of(sampler or Sampler()) for sampler in job.samplers])
    natural_spans = np.stack([natural.prompt_length, natural.length, natural.length], 1)
    parts: list[tuple[Array, Array, int, Array | int, Array]] = [
        (natural.ids, natural_spans, NATURAL, 0, blocks),
        (samples.ids, samples.spans, SAMPLE, sources[examples.origin], samples.block),
    ]

    seed = int(rng.integers(2**63))
    if base := job.models.base:
        drawer = Drawer(base.generator, base.vocab_size, examples.end_ids)
        # Temperature 1 is added where no dataset shows it.
        samplers = [*NEGATIVES, *([] if 0 in sources else [Sampler()])]
        chosen = spread(len(blocks), job.most_negatives)
        for i, sampler in enumerate(samplers[: len(chosen)]):
            mine = chosen[i :: len(samplers)]
            drawn = drawer.draw(natural.select(mine), sampler, keys_of(seed, mine), job.progress)
            parts.append((*drawn, NEGATIVE, _source_of(sampler), mine))

    count = math.ceil(_JUNK_PER_SAMPLE * max(len(samples), 2 * len(blocks)))
    # An end id stays as it is, so that junk does not give itself away by never ending.
    has_ended = np.isin(natural.ids[blocks, natural.length - 1], examples.end_ids)
    text = replace(natural, length=natural.length - has_ended)
    if len(usable := np.flatnonzero(text.length - text.prompt_length >= 2)):
        spoiled = usable[rng.integers(len(usable), size=count)]
        starts, length = word_starts(job.tokenizer), natural.length[spoiled]
        junk, k, junk_sources = make_junk(text.select(spoiled), job.vocab_size, starts, rng)
        k = np.where(k == text.length[spoiled], length, k)  # by chance, nothing was changed
        spans = np.stack([natural.prompt_length[spoiled], k, length], 1)
        parts.append((junk, spans, JUNK, junk_sources, spoiled))

    columns = [
        np.concatenate([np.broadcast_to(part[i], len(part[0])) for part in parts])
        for i in range(2, 5)
    ]
    order = np.argsort(columns[-1], kind="stable")
    rows = np.concatenate([part[0].astype(samples.ids.dtype) for part in parts])
    spans = np.concatenate([part[1] for part in parts])
    return Pool(rows[order], spans[order], *(column[order] for column in columns))


def _source_of(sampler: Sampler) -> int:
    return SOURCES.index(sampler.leaning)
