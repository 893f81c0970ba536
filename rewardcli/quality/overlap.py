"""The two checks that look up n-grams in the train text: leakage, and a quick baseline's signal."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rewardcli.dataset.reader import SplitData
from rewardcli.heldout import TOLERATED_SHARE, Rows, Text, find_leaks, lots_of
from rewardcli.metrics import rate
from rewardcli.ngrams import GramSet, hashes
from rewardcli.progress import Progress
from rewardcli.quality.check import FEWEST_ROWS, Array, Check, judged, skipped, too_few
from rewardcli.quality.excerpt import Excerpt, draw_excerpt, draw_rows

_LEAKAGE_TOKENS = 1 << 22  # how much validation text is looked for

_ORDERS = (1, 2, 3, 4, 6, 8)
_REFERENCE_SHARE = 0.8  # this much of train supplies the known n-grams
_REFERENCE_TOKENS = 1 << 20
_ROW_TOKENS, _MOST_TOKENS = 1 << 18, 1 << 20
_RIDGE = 10.0
_FEWEST_FIT_ROWS = 100
# With less data than this, the baseline may find nothing even in a good dataset.
_AMPLE_ROWS, _AMPLE_TOKENS = 500, 100_000
_SIGMAS = 3
_TRIVIAL_SHARE = 0.05  # the task is trivial below this share of a constant guess's error


@dataclass(frozen=True)
class NaturalText:
    """Natural rows, joined into one text where they follow one another in the corpus."""

    ids: Array  # [rows, N]
    depth: Array  # [rows, N]: the length of the unbroken natural text that ends with each id

    @classmethod
    def read(cls, split: SplitData, rows: Array) -> "NaturalText":
        """`rows` are ascending indices for `split.take_natural`."""
        natural = split.take_natural(rows)
        depth = np.arange(1, split.block_size + 1)
        if split.rows:  # each row stands alone, and its text starts after its prompt
            depth = depth - natural.prompt_length[:, None]
        elif natural.offset is not None:
            is_first = np.ones(len(rows), bool)
            is_first[1:] = np.diff(natural.offset) != split.block_size
            is_first[1:] |= natural.length[:-1] != split.block_size
            number = np.arange(len(rows))
            rows_before = number - np.maximum.accumulate(number * is_first)
            depth = rows_before[:, None] * split.block_size + depth
            if natural.length.min(initial=split.block_size) == split.block_size:
                return cls(natural.ids, depth)
        return cls(natural.ids, depth * natural.is_natural)

    def grams(self, width: int) -> Array:
        result: Array = hashes(self.ids, width)[self.depth >= width]
        return result


def leakage(
    train: SplitData, val: SplitData, rng: np.random.Generator, progress: Progress
) -> Check:
    """Looks for validation rows, or for many of them, in all of the train text."""
    size = val.block_size
    drawn = draw_rows(0, val.natural_rows, _LEAKAGE_TOKENS // size, -(-1024 // size), rng)

    def rows_of(split: SplitData, numbers: Array) -> Rows:
        natural = split.take_natural(numbers)
        return Rows(natural.ids, natural.length, natural.prompt_length, natural.offset)

    def lots() -> Iterator[Rows]:
        return (rows_of(train, lot) for lot in lots_of(train.natural_rows, train.block_size))

    stands_alone = val.rows is not None
    whole = Text(lots, train.natural_rows * train.block_size, stands_alone)
    leaks = find_leaks(Text.of([rows_of(val, drawn)], stands_alone), whole, progress)
    share = leaks.count / len(drawn)
    finding = f"{leaks.sentence('rows' if val.blocks is None or val.rows else 'blocks')}."
    if leaks.shared_prompts:
        finding += f" It has the prompts of {leaks.shared_prompts:,}."
    return judged(
        "leakage",
        share > TOLERATED_SHARE,
        finding if share else "None of the validation text also occurs in train.",
        "`train` leaves them out of its figures, but another trainer will not. Remove repeated "
        "text from the corpus, and prepare it again.",
        share=share,
        rows=leaks.count,
        shared_prompts=leaks.shared_prompts,
        passage_tokens=leaks.passage_tokens,
    )


def signal(train: SplitData, val: SplitData, rng: np.random.Generator) -> Check:
    """Fits the label, linearly, to the share of a row's n-grams that the train text lacks.

    The fit uses the end of train, which supplies no n-grams, so that its rows are as unfamiliar
    as the validation rows.
    """
    if val.samples < FEWEST_ROWS:
        return too_few("signal", val.samples, "validation samples")
    if train.samples < 5 * _FEWEST_FIT_ROWS:
        return too_few("signal", train.samples, "train samples", 5 * _FEWEST_FIT_ROWS)
    size = train.block_size
    known = int(train.natural_rows * _REFERENCE_SHARE)
    text = NaturalText.read(train, draw_rows(0, known, _REFERENCE_TOKENS // size, 8, rng))
    tokens = min(max(_ROW_TOKENS, _AMPLE_ROWS * size), _MOST_TOKENS)
    fit, test = (
        draw_excerpt(train, tokens, rng, known * (train.per_block or 1)).without_prompts(),
        draw_excerpt(val, tokens, rng).without_prompts(),
    )

    novelty = np.column_stack([_novelty(text, order, fit, test) for order in _ORDERS])
    novelty -= novelty[: len(fit)].mean(axis=0)
    novelty /= novelty[: len(fit)].std(axis=0).clip(1e-6)
    inputs, labels = novelty[: len(fit)], fit.exact_labels[:, 0]
    gram = inputs.T @ inputs + _RIDGE * np.eye(len(_ORDERS))
    weights = np.linalg.solve(gram, inputs.T @ (labels - labels.mean()))
    guesses = (labels.mean() + novelty[len(fit) :] @ weights).clip(0, 1)

    truth = test.exact_labels[:, 0]
    mse, constant = (float(np.mean((guess - truth) ** 2)) for guess in (guesses, labels.mean()))
    finding = (
        f"A quick n-gram baseline has a validation MSE of {mse:.4f}, against {constant:.4f} for a "
        "constant guess."
    )
    figures = {"baseline_mse": mse, "constant_mse": constant}
    # Unlike the MSE, the covariance is not hurt when all the validation text is less familiar.
    products = (guesses - guesses.mean()) * (truth - truth.mean())
    covariance = rate(products, np.ones(len(test)), test.block)
    if covariance.value > _SIGMAS * covariance.error:
        if mse >= constant:
            finding += (
                " There is a signal all the same, since the baseline's guesses rise with the "
                f"labels (correlation {np.corrcoef(guesses, truth)[0, 1]:.2f}). They are only "
                "miscalibrated, as happens when the validation text differs from train's."
            )
        advice = "The task is nearly trivial: look at the samples for noise, or a wrong model."
        return judged("signal", mse < _TRIVIAL_SHARE * constant, finding, advice, **figures)
    distinct_text = len(GramSet(text.grams(_ORDERS[-1])).keys)  # prefixes can repeat
    if min(len(fit), len(test)) < _AMPLE_ROWS or distinct_text < _AMPLE_TOKENS:
        return skipped("signal", f"{finding} There is too little data to judge that.")
    advice = (
        "The baseline finds nothing: the labels may not belong to their rows, or the samples "
        "may be too good for n-grams to tell. Try a short `rewardcli train` before a long one."
    )
    return judged("signal", True, finding, advice, **figures)


def _novelty(text: NaturalText, order: int, *excerpts: Excerpt) -> Array:
    """For each row, the share of its n-grams that `text` lacks. The rows have no prompts."""
    known = GramSet(text.grams(order))
    shares = []
    for excerpt in excerpts:
        is_missing = known.find(hashes(excerpt.ids, order)[:, order - 1 :]) < 0
        counts = np.arange(order - 1, excerpt.block_size) < excerpt.length[:, None]
        shares.append((is_missing & counts).sum(axis=1) / counts.sum(axis=1).clip(min=1))
    return np.concatenate(shares)
