"""The two checks that look up n-grams in the train text: leakage, and a quick baseline's signal."""

import numpy as np

from rewardcli.dataset.reader import SplitData
from rewardcli.progress import Progress
from rewardcli.quality.check import (
    FEWEST_ROWS,
    Array,
    Check,
    judged,
    percent,
    rate,
    skipped,
    too_few,
)
from rewardcli.quality.excerpt import Excerpt, draw_excerpt, draw_rows
from rewardcli.quality.grams import GramSet, NaturalText, hashes

_PASSAGE_BITS = 200  # about 42 characters or 22 GPT-2 tokens: longer than a stock phrase
_SHORTEST_PASSAGE_BITS = 110
_LEAKAGE_TOKENS = 1 << 19  # how much validation text is looked for, and train text read at a time
_FEWEST_PASSAGES = 50
_LEAKAGE_LIMIT = 0.02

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


def leakage(
    train: SplitData, val: SplitData, excerpt: Excerpt, rng: np.random.Generator, progress: Progress
) -> Check:
    """Looks for a subsample of the validation text in all of the train text, at any offset."""
    size = val.block_size
    rows = draw_rows(0, val.natural_rows, _LEAKAGE_TOKENS // size, -(-1024 // size), rng)
    text = NaturalText.read(val, rows)
    width = min(excerpt.tokens_for(_PASSAGE_BITS), int(text.depth.max()) * 3 // 4)
    if width < (shortest := excerpt.tokens_for(_SHORTEST_PASSAGE_BITS)):
        return skipped(
            "leakage", f"The natural passages are too short: a match needs {shortest} tokens."
        )
    passages = text.grams(width)
    if len(passages) < _FEWEST_PASSAGES:
        return too_few("leakage", len(passages), "validation passages", _FEWEST_PASSAGES)

    wanted = GramSet(passages)
    in_train = np.zeros(len(wanted.keys), bool)
    total, step = train.natural_rows, max(1, _LEAKAGE_TOKENS // train.block_size)
    overlap = -(-width // train.block_size)  # for passages that span two steps
    for start in range(0, total, step):
        progress("Looking for leakage", start, total)
        rows = np.arange(max(0, start - overlap), min(start + step, total))
        found = wanted.find(NaturalText.read(train, rows).grams(width))
        in_train[found[found >= 0]] = True

    share = float(in_train[wanted.find(passages)].mean())
    return judged(
        "leakage",
        share > _LEAKAGE_LIMIT,
        f"{percent(share) if share else 'None'} of the validation text also occurs in train, in "
        f"passages of {width} tokens.",
        "Validation scores will look better than they are. Remove repeated text from the corpus, "
        "or split it by document.",
        share=share,
        passage_tokens=width,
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
