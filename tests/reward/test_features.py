"""The fast feature code against naive versions."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reward import world

from rewardcli import build_tokenizer
from rewardcli.models.loading import open_model
from rewardcli.progress import silent
from rewardcli.reward.boundary import ngrams
from rewardcli.reward.boundary.junk import make_junk, word_starts
from rewardcli.reward.boundary.likelihood import Likelihood
from rewardcli.reward.boundary.network import SOURCES, chance_natural
from rewardcli.reward.scorer import windows


def level(count):
    return round(16 * math.log1p(count))


def test_counts_match_a_naive_count_with_and_without_the_rows_own_fold():
    rng = np.random.default_rng(0)
    rows = rng.choice([0, 7, 70_000], (24, 10))
    sides, folds = rng.random((24, 10, 2)) < 0.6, np.arange(24) // 8
    tables, left_out = ngrams.count(rows, sides, folds, silent)
    whole = ngrams.look_up(tables, rows)
    assert len(tables) >= 3

    def gram(r, t, n):
        return tuple(rows[r, t - n : t + 1]) if t >= n else None

    places = list(np.ndindex(24, 10, len(tables), 2))
    counts = Counter((gram(r, t, n), s, folds[r]) for r, t, n, s in places if sides[r, t, s])
    for r, t, n, s in places:
        by_fold = [counts[gram(r, t, n), s, fold] * (t >= n) for fold in range(3)]
        assert whole[r, t, n, s] == level(sum(by_fold))
        assert left_out[r, t, n, s] == level(sum(by_fold) - by_fold[folds[r]])


def test_orders_that_never_recur_are_not_kept():
    rows = np.random.default_rng(0).integers(300, size=(100, 16))
    tables, _ = ngrams.count(rows, np.ones((100, 16, 2), bool), np.arange(100) // 10, silent)
    assert len(tables) == 1


@settings(max_examples=40)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=45), st.integers(1, 3), st.integers(2, 40))
def test_repeats_match_a_naive_search(phrase, times, reach):
    row = phrase * times

    def recurs(end, n):
        earlier = [e for e in range(n, end) if row[e - n : e] == row[end - n : end]]
        return bool(earlier) and (n == 32 or end - earlier[-1] < reach)

    orders = list(enumerate(ngrams.REPEAT_ORDERS, 1))
    expected = [
        max((i for i, n in orders if recurs(end, n)), default=0) for end in range(1, len(row) + 1)
    ]
    assert ngrams.repeats(np.array([row]), reach)[0].tolist() == expected


@given(st.integers(0, 50), st.integers(0, 300), st.integers(1, 70))
def test_windows_cover_everything_evenly(start, length, most):
    spans = windows(start, start + length, most)
    sizes = [b - a for a, b in spans]
    assert [i for span in spans for i in range(*span)] == list(range(start, start + length))
    assert len(spans) == math.ceil(length / most)
    assert all(max(sizes) - 1 <= size <= most for size in sizes)


def test_chances_follow_the_evidence():
    none = torch.zeros(4, len(SOURCES))
    assert chance_natural(none).tolist() == pytest.approx([0.8, 0.6, 0.4, 0.2])
    for source in range(len(SOURCES)):  # any one source is enough to condemn the end
        evidence = torch.full_like(none, 30)
        evidence[2:, source] = -30
        assert chance_natural(evidence).tolist() == pytest.approx([1, 1, 0, 0], abs=1e-6)


def test_junk_is_natural_exactly_up_to_its_label():
    _, _, blocks = world.make_split(200, 0)
    rng = np.random.default_rng(0)
    rows, ks, sources = make_junk(blocks, 29, word_starts(world.TOKENIZER), rng)
    assert set(sources) == {1, 2, 3}
    for row, block, k, source in zip(rows, blocks, ks, sources, strict=True):
        assert k >= 1 and (row[:k] == block[:k]).all()
        assert k == world.N or row[k] != block[k]
        assert SOURCES[source] != "shuffle" or sorted(row) == sorted(block)


def test_words_start_at_spaces_only_in_text():
    words = build_tokenizer("char", vocabulary=["a", " a", "▁b", "\n", " "])
    assert word_starts(words).tolist() == [1, 2, 4]
    assert not len(word_starts(build_tokenizer("ids", vocab_size=9)))


def test_base_features_ignore_padding_rows_and_reach_past_the_context(tmp_path):
    model = open_model(world.write_checkpoint(tmp_path / "m.pt", rows=64, context=8))
    row = world.encode(world.prose(23))
    features = 2 * Likelihood(model, 29, 8, torch.device("cpu"))(row[None])[0].astype(float)
    assert not features[0].any()
    for t in range(1, len(row)):
        start = 0 if t < 8 else t // 4 * 4 - 4
        log_p = model.network()(torch.tensor(row[None, start:t]))[0, -1, :29].log_softmax(0)
        own = log_p[row[t]]
        expected = [own, (log_p > own).sum().log1p(), -(log_p.exp() * log_p).sum()]
        assert features[t] == pytest.approx(np.array(expected), abs=5e-3)
