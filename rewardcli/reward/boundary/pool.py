"""The rows that the boundary recipe trains on: natural ones, and every kind of negative."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rewardcli.dataset.negatives import NegativeMaker
from rewardcli.dataset.samples import NaturalRows, between
from rewardcli.generation.request import keys_of
from rewardcli.reward.boundary.network import SOURCES
from rewardcli.reward.budget import BROKEN_BLOCKS, fewer_blocks
from rewardcli.reward.examples import spread
from rewardcli.reward.samplers import Sampler, negatives_beside
from rewardcli.reward.scorer import Array
from rewardcli.reward.training import TrainingJob
from rewardcli.tokenization.base import BaseTokenizer

SAMPLE, NATURAL, NEGATIVE, JUNK, DISPLACED, EDITED = range(6)

_JUNK_PER_SAMPLE = 0.375
_DRAWING_SHARE = 0.4  # of what is left of --minutes

# How many a block gives, and how many tokens of each are read after K. A break shows at once.
_BREAKS = {DISPLACED: (2, 24), EDITED: (4, 8)}

# Junk is what no base model would write, but a policy finds once it is rewarded.
# Shuffled words are the hardest to tell from natural text, so they get the largest share.
_KINDS = {  # share, and the source that it teaches
    "phrase": (0.07, "refrain"),
    "run": (0.03, "refrain"),
    "babble": (0.1, "refrain"),
    "stammer": (0.07, "refrain"),
    "noise": (0.03, "shuffle"),
    "pieces": (0.1, "shuffle"),
    "words": (0.35, "shuffle"),
    "refrain": (0.25, "refrain"),
}


@dataclass(frozen=True)
class Pool:
    """All rows, in block order."""

    rows: Array  # [R, N]
    spans: Array  # [R, 3]: P, K and L, as in `Samples`
    kind: Array  # [R]
    source: Array  # [R] of what follows the natural tokens, as an index in SOURCES
    block: Array  # [R]
    is_read: Array  # [R]: the other rows give only their n-grams
    is_judged: Array  # [R]: all that are read, if there is no judge

    def sides(self) -> Array:
        """[R, N, 2]: the tokens that count as natural text, each once, and as sampled text."""
        (start, k, stop), size = self.spans.T, self.rows.shape[1]
        natural = between(start, k, size) & (self.kind == NATURAL)[:, None]
        return np.stack([natural, between(k, stop, size) & (self.kind == SAMPLE)[:, None]], -1)

    def take(self, rows: Array) -> "Pool":
        return Pool(*(column[rows] for column in vars(self).values()))


def make_pool(job: TrainingJob) -> Pool:
    examples, rng = job.examples, job.rng
    samples, natural = examples.samples, examples.natural
    blocks, is_read = _within_budget(job)
    sources = np.array([_source_of(sampler or Sampler()) for sampler in job.samplers])
    natural_spans = np.stack([natural.prompt_length, natural.length, natural.length], 1)
    parts = [
        _part(natural.ids, natural_spans, NATURAL, 0, np.arange(examples.blocks)),
        _part(samples.ids, samples.spans, SAMPLE, sources[examples.origin], samples.block),
    ]
    parts[0].is_read[:], parts[1].is_read[:] = np.isin(parts[0].block, blocks), is_read

    seed = int(rng.integers(2**63))
    if job.drawer:
        samplers = negatives_beside(job.samplers)
        chosen = blocks[spread(len(blocks), job.most_negatives)]
        for i, _ in enumerate(job.budget.paced(min(len(samplers), len(chosen)), _DRAWING_SHARE)):
            sampler, mine = samplers[i], chosen[i :: len(samplers)]
            drawn = job.drawer.draw(natural, mine, sampler, keys_of(seed, mine), job.progress)
            parts.append(_part(drawn.ids, drawn.spans, NEGATIVE, _source_of(sampler), drawn.row))

    count = math.ceil(_JUNK_PER_SAMPLE * max(is_read.sum(), 2 * len(blocks)))
    # An end id stays as it is, so that junk does not give itself away by never ending.
    has_ended = np.isin(natural.ids[np.arange(len(natural)), natural.length - 1], examples.end_ids)
    text = replace(natural, length=natural.length - has_ended)
    if len(usable := blocks[(text.length - text.prompt_length >= 2)[blocks]]):
        spoiled = usable[rng.integers(len(usable), size=count)]
        starts, length = word_starts(job.tokenizer), natural.length[spoiled]
        junk, k, junk_sources = make_junk(text.select(spoiled), job.vocab_size, starts, rng)
        k = np.where(k == text.length[spoiled], length, k)  # by chance, nothing was changed
        spans = np.stack([natural.prompt_length[spoiled], k, length], 1)
        parts.append(_part(junk, spans, JUNK, junk_sources, spoiled))

    if job.models.judge:
        blocks = fewer_blocks(examples, blocks, job.reading.judged)
    if job.models.base or job.models.judge:  # a held-out block's breaks would serve nothing
        whole = blocks[examples.is_whole[blocks] & (blocks < examples.first_held_out)]
        parts += _broken(job, whole[spread(len(whole), BROKEN_BLOCKS)], seed)

    parts = [replace(part, rows=part.rows.astype(samples.ids.dtype)) for part in parts]
    pool = Pool(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
    pool.is_judged[:] = pool.is_read & np.isin(pool.block, blocks)
    return pool.take(np.argsort(pool.block, kind="stable"))


def _part(rows: Array, spans: Array, kind: int, source: Array | int, block: Array) -> Pool:
    kinds, sources = (np.broadcast_to(value, len(rows)) for value in (kind, source))
    return Pool(rows, spans, kinds, sources, block, *np.ones((2, len(rows)), bool))


def _within_budget(job: TrainingJob) -> tuple[Array, Array]:
    """The blocks that the base model reads, and a mask of their samples that it reads."""
    examples, reading, block = job.examples, job.reading, job.examples.samples.block
    if reading.per_block == math.inf:
        return np.arange(examples.blocks), np.ones(len(block), bool)
    order = np.lexsort((job.rng.random(len(block)), block))
    place = np.arange(len(order)) - np.searchsorted(block[order], block[order])
    blocks = fewer_blocks(examples, np.arange(examples.blocks), reading.blocks)
    return blocks, (place[np.argsort(order)] < reading.per_block) & np.isin(block, blocks)


def _broken(job: TrainingJob, blocks: Array, seed: int) -> list[Pool]:
    """Displaced and edited copies of those blocks, which end a little after K."""
    natural, parts = job.examples.natural.select(blocks), []
    maker = NegativeMaker(natural, job.tokenizer, job.examples.end_ids, seed)
    for kind, (draws, reach) in _BREAKS.items() if len(blocks) else ():
        for draw in range(draws):
            made = (maker.displaced if kind == DISPLACED else maker.edited)(draw=draw)
            made.spans[:, 2] = np.minimum(made.spans[:, 2], made.spans[:, 1] + reach)
            parts.append(_part(made.ids, made.spans, kind, 0, blocks[made.row]))
    return parts


def _source_of(sampler: Sampler) -> int:
    return SOURCES.index("blander" if sampler.is_bland else "plain")


def word_starts(tokenizer: BaseTokenizer | None) -> Array:
    """The ids that begin with a space; none where ids are not known to be text."""
    tokens = tokenizer.tokens() if tokenizer and tokenizer.display_kind == "text" else None
    spaces = (b" ", "▁".encode())  # the second is SentencePiece's
    return np.flatnonzero([token.startswith(spaces) for token in tokens or ()])


def make_junk(
    natural: NaturalRows, vocab_size: int, starts: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """A copy [B, N] of each row with the end of its text spoiled, its K, and its index in SOURCES.

    Each row must have two or more tokens after its prompt.
    """
    count, first, stop = len(natural), natural.prompt_length, natural.length
    rows = natural.ids.copy()
    cuts = np.where(rng.random(count) < 0.5, 1, rng.integers(1, stop - first))
    kinds = rng.choice(list(_KINDS), count, p=[share for share, _ in _KINDS.values()])
    starts_of = np.isin(rows, starts) if len(starts) else rng.random(rows.shape) < 1 / 2

    def text_of(i: int) -> tuple[Array, Array]:
        return natural.ids[i, first[i] : stop[i]], starts_of[i, first[i] : stop[i]]

    for i, (cut, kind) in enumerate(zip(cuts, kinds, strict=True)):
        row, is_start = text_of(i)
        n = len(row)
        if kind == "pieces":
            is_start = rng.random(n) < 1 / rng.integers(1, 4)
        if kind == "phrase":
            cut = rng.integers(1, n // 2 + 1)
            tail = row[rng.integers(cut) : cut]
        elif kind == "run":
            tail = rng.integers(vocab_size, size=rng.integers(1, 4))
        elif kind == "babble":  # a few neighbouring tokens, in no order
            tail = rng.choice(row[rng.integers(n) :][: rng.integers(2, 12)], n)
        elif kind == "stammer":  # the same with words
            words = _cut(row, is_start)
            at = rng.integers(len(words))
            few = words[at : at + rng.integers(2, 7)]
            tail = np.concatenate([few[i] for i in rng.integers(0, len(few), (n,))])
        elif kind == "refrain":  # one word, again and again, between the others
            words = _cut(row[cut:], is_start[cut:])
            choices = _cut(*text_of(int(rng.integers(count))))
            refrain, share = choices[rng.integers(len(choices))], rng.uniform(0.25, 0.9)
            kept = [words[0], *(word for word in words[1:] if rng.random() < 0.9)]
            tail = np.concatenate(
                [p for w in kept for p in [w, refrain][: 1 + (rng.random() < share)]]
            )
        elif kind == "noise":
            tail = rng.integers(vocab_size, size=n)
        else:
            words = _cut(row[cut:], is_start[cut:])
            tail = np.concatenate([words[i] for i in rng.permutation(len(words))])
        rows[i, first[i] + cut : stop[i]] = np.resize(tail, n - cut)
    changed = rows != natural.ids
    sources = np.array([SOURCES.index(_KINDS[kind][1]) for kind in kinds])
    return rows, np.where(changed.any(axis=1), changed.argmax(axis=1), stop), sources


def _cut(ids: Array, is_start: Array) -> list[Array]:
    return np.split(ids, np.flatnonzero(is_start[1:]) + 1)
