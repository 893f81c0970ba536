"""A language model's view of each token, against one plain forward pass for every token."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import save_checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from reward import world

from rewardcli import TokenizationError, build_tokenizer
from rewardcli.generation.generator import open_generator
from rewardcli.models.loading import open_model
from rewardcli.reward.judge import COUNT, SPAN, Judge, Translation
from rewardcli.reward.statistics import LOG_P, shared_prefixes, statistics_of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(save_checkpoint(tmp_path_factory.mktemp("m") / "m.pt", rows=64, context=8))


def naive(network, context, token):
    log_p = network(torch.tensor([context]))[0, -1, :29].double().log_softmax(0)
    mean = (log_p.exp() * log_p).sum()
    variance = (log_p.exp() * (log_p - mean) ** 2).sum()
    return [log_p[token], -mean, variance, (log_p > log_p[token]).sum()]


@pytest.mark.parametrize("kernel", ["torch", "compiled"])
def test_statistics_ignore_padding_ids_and_reach_past_the_context(model, kernel):
    statistics = statistics_of(open_generator(model, 0, kernel=kernel), 29, "Reading")
    block, network = world.encode(world.prose(23)).tolist(), model.network()
    texts = [[*block[:5], 1, 2], block, [3], [*block[:2], 9, 9, 9], block[:7], block[:7], [4, 4]]
    for text, found in zip(texts, statistics(list(map(np.array, texts))), strict=True):
        assert not found[0].any()
        for t in range(1, len(text)):
            start = 0 if t < 8 else t // 4 * 4 - 4
            assert found[t] == pytest.approx(
                np.array(naive(network, text[start:t], text[t])), abs=1e-4
            )


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), max_size=12))
def test_every_piece_begins_like_its_trunk(lists):
    pieces = [np.array(piece) for piece in lists]
    order, trunk, shared = shared_prefixes(pieces)
    assert sorted(order) == list(range(len(pieces)))
    for place, (piece, parent, count) in enumerate(zip(order, trunk, shared, strict=True)):
        assert parent <= place and shared[parent] == 0 and (count > 0) == (parent != place)
        assert lists[piece][:count] == lists[order[parent]][:count] and count <= len(lists[piece])


def test_a_blocks_prefix_is_read_once_in_any_order(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    natural = np.c_[np.arange(20), rng.integers(29, size=(20, 31))]
    cuts = rng.integers(4, 32, (20, 4))
    rows = [
        np.r_[b[:k], (b[k:] + rng.integers(1, 29, 32 - k)) % 29]
        for b, ks in zip(natural, cuts, strict=True)
        for k in ks
    ]
    counts = world.tokens_read(monkeypatch)
    generator = open_generator(open_model(world.write_checkpoint(tmp_path / "m.pt")), 0)
    statistics_of(generator, 29, "Reading")(rng.permutation([*rows, *natural]))
    assert sum(counts) <= 1.01 * (20 * 31 + (32 - cuts).sum())


def test_two_short_edits_at_one_place_do_not_cost_their_prefix_again():
    block = np.arange(40)
    edits = [np.r_[block[:30], 99, block[31:33], last] for last in (1, 2)]
    _, trunk, shared = shared_prefixes([block, np.r_[block[:35], 0], *edits])
    assert not trunk.any() and sorted(shared) == [0, 30, 30, 35]


def test_the_start_of_a_remembered_text_is_not_read_again(model, monkeypatch):
    statistics = statistics_of(open_generator(model, 0), 29, "Reading")
    text = world.encode(world.prose(23))
    texts = [text[:3], text[5:9], text[:14], text]
    expected, counts = statistics(texts), world.tokens_read(monkeypatch)
    with statistics.remembering():
        statistics([text])[0][:] = 0
        counts.clear()
        for found, wanted in zip(statistics(texts), expected, strict=True):
            assert found == pytest.approx(wanted, abs=1e-5)
    assert sum(counts) == 3
    statistics([text[:3]])
    assert sum(counts) == 5


def test_a_judge_with_another_tokenizer_is_aligned_by_characters(model):
    theirs = build_tokenizer("char", vocabulary=["the ", "king", "ol", *"dfhkot. e"])
    statistics = statistics_of(open_generator(model, 0), theirs.vocab_size, "Judging")
    text = "the old king."  # the |ol|d| |king|.
    [own] = statistics([theirs.encode(text)])
    [found] = Judge(statistics, Translation(world.TOKENIZER, theirs))([world.encode(text)])
    ends = [5, 6, 7, 11, 12]
    assert np.flatnonzero(found[:, COUNT]).tolist() == ends
    assert found[ends, SPAN].tolist() == [2, 1, 1, 4, 1]
    assert found[ends, LOG_P] == pytest.approx(own[1:, LOG_P]) and not found[:5].any()

    # The other way round, several of the judge's tokens end in one of ours.
    statistics = replace(statistics, vocab_size=29, window=8)
    [own] = statistics([world.encode(text)])
    [found] = Judge(statistics, Translation(theirs, world.TOKENIZER))([theirs.encode(text)])
    assert found[:, COUNT].tolist() == [3, 2, 1, 1, 4, 1]
    assert found[4, LOG_P] == pytest.approx(own[8:12, LOG_P].sum())


def test_bytes_of_one_character_are_aligned_with_real_tokenizers():
    ours, text = build_tokenizer("char", vocabulary=list("a 日本")), "a 日本 a"
    ids, place = Translation(ours, build_tokenizer("bpe"))(ours.encode(text))
    assert build_tokenizer("bpe").decode(ids) == text
    assert place[[0, -1]].tolist() == [0, 5] and set(place) == {0, 2, 3, 5}


def test_text_that_the_judge_cannot_read_is_named():
    translate = Translation(world.TOKENIZER, build_tokenizer("char", vocabulary=list("ab")))
    with pytest.raises(TokenizationError, match=r"judge cannot read 'abc'.*'c'"):
        translate(world.encode("abc"))
