"""Signal: how well a linear fit on "is this n-gram in the training text" predicts the label."""

import numpy as np

from rewardcli.dataset.reader import SplitData
from rewardcli.quality.check import FEWEST_ROWS, Array, Check, judged, rate, skipped, too_few
from rewardcli.quality.excerpt import Excerpt, draw, draw_rows
from rewardcli.quality.grams import GramSet, NaturalText, hashes

_NAME = "signal"
_ORDERS = (1, 2, 3, 4, 6, 8)
_REFERENCE_SHARE = 0.8
_REFERENCE_TOKENS = 1 << 20
_ROW_TOKENS, _MOST_TOKENS = 1 << 18, 1 << 20
_RIDGE = 10.0
_FEWEST_ROWS = 100
# With less than this, finding nothing says more about the size than about the data.
_AMPLE_ROWS, _AMPLE_TOKENS = 500, 100_000
_SIGMAS = 3
_TRIVIAL = 0.05  # of the constant guess's error


def signal(train: SplitData, val: SplitData, rng: np.random.Generator) -> Check:
    """The end of train is held out for the fit, so its rows are as unfamiliar as validation's."""
    if val.samples < FEWEST_ROWS:
        return too_few(_NAME, val.samples, "validation samples")
    if train.samples < 5 * _FEWEST_ROWS:
        return too_few(_NAME, train.samples, "train samples", 5 * _FEWEST_ROWS)
    size = train.block_size
    known = int(train.natural_rows * _REFERENCE_SHARE)
    text = NaturalText.read(train, draw_rows(0, known, _REFERENCE_TOKENS // size, 8, rng))
    tokens = min(max(_ROW_TOKENS, _AMPLE_ROWS * size), _MOST_TOKENS)
    fit, test = draw(train, tokens, rng, known * (train.per_block or 1)), draw(val, tokens, rng)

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
    # Judged by covariance, which survives validation text that is less familiar throughout.
    products = (guesses - guesses.mean()) * (truth - truth.mean())
    covariance = rate(products, np.ones(len(test)), test.block)
    if covariance.value > _SIGMAS * covariance.error:
        advice = "The task is nearly trivial: look at the samples for noise, or a wrong model."
        return judged(_NAME, mse < _TRIVIAL * constant, finding, advice, **figures)
    distinct_text = len(GramSet(text.grams(_ORDERS[-1])).keys)  # old samples repeat their block
    if min(len(fit), len(test)) < _AMPLE_ROWS or distinct_text < _AMPLE_TOKENS:
        return skipped(_NAME, f"{finding} There is too little data to judge that.")
    advice = (
        "It finds nothing: the labels may not belong to their rows, or the samples may be too "
        "good for n-grams to tell. Try a short `rewardcli train` before a long one."
    )
    return judged(_NAME, True, finding, advice, **figures)


def _novelty(text: NaturalText, order: int, *excerpts: Excerpt) -> Array:
    """For each row, the share of its n-grams that `text` lacks."""
    known = GramSet(text.grams(order))
    shares = []
    for excerpt in excerpts:
        is_missing = known.find(hashes(excerpt.ids, order)[:, order - 1 :]) < 0
        end = np.arange(order - 1, excerpt.block_size)
        counts = (end >= excerpt.prompt_length[:, None]) & (end < excerpt.length[:, None])
        shares.append((is_missing & counts).sum(axis=1) / counts.sum(axis=1).clip(min=1))
    return np.concatenate(shares)
