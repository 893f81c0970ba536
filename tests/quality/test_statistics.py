import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from quality.synthetic import ALPHABET, checks, healthy, old_info, tripped, write, write_old

from rewardcli import heldout
from rewardcli.dataset.manifest import Settings
from rewardcli.metrics import rate
from rewardcli.ngrams import GramSet, hashes
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.registry import build_tokenizer


@pytest.fixture
def splits():
    return healthy()


def test_a_healthy_dataset_passes_every_check_that_needs_no_model(tmp_path, splits):
    found = checks(write(tmp_path, splits))
    assert {name for name, check in found.items() if check.status != "pass"} == {"model"}
    assert found["signal"].figures["constant_mse"] == pytest.approx(1 / 12, rel=0.15)
    assert found["signal"].figures["baseline_mse"] < 0.05


def test_an_old_dataset_skips_only_what_it_lacks(tmp_path, splits):
    found = checks(write_old(tmp_path / "old", splits, old_info()))
    skipped = {name for name, check in found.items() if check.status == "skipped"}
    assert skipped == {"checksums", "prefixes", "label_noise", "drift", "model"}
    assert not tripped(found)


@pytest.mark.parametrize("size", [2, 8, 16, 64])
@pytest.mark.parametrize(("blocks", "per_block"), [((1, 1), 1), ((1, 1), 50), ((8, 8), 10)])
def test_small_healthy_datasets_trip_nothing(tmp_path, size, blocks, per_block):
    splits = healthy(blocks, size, per_block)
    assert not tripped(checks(write(tmp_path / "new", splits)))
    assert not tripped(checks(write_old(tmp_path / "old", splits)))


def test_too_few_samples_are_skipped_with_the_count(tmp_path):
    found = checks(write(tmp_path, healthy((2, 1))))
    for name in (
        "label_noise",
        "loops",
        "duplicates",
        "variety",
        "shortcuts",
        "crossovers",
        "drift",
    ):
        assert (found[name].status, found[name].detail[:7]) == ("skipped", "Too few"), name
    assert found["signal"].detail == "Too few validation samples to judge: 4, where 30 are needed."


def leak(splits, blocks, shift):
    train, val = splits["train"], splits["val"]
    size = val.x.shape[1]
    val.natural[:blocks] = train.natural.ravel()[shift : shift + blocks * size].reshape(-1, size)
    val.resample(val.x)


@pytest.mark.parametrize("size", [16, 64])
@pytest.mark.parametrize("shift", [0, 1001])
def test_leakage_is_found_at_any_offset_and_across_blocks(tmp_path, monkeypatch, size, shift):
    splits = healthy(size=size)
    leak(splits, 30, shift)
    # Train is then read in several steps, and the leak spans some of them.
    monkeypatch.setattr(heldout, "LOT_TOKENS", 20 * size)
    found = checks(write(tmp_path, splits))
    assert tripped(found) == {"leakage"}
    # A block shorter than a passage is judged with its neighbours, and the last has a clean one.
    assert found["leakage"].figures["rows"] == (30 if size == 64 else 29)


def test_leakage_is_found_in_an_old_dataset_from_its_natural_parts(tmp_path, splits):
    leak(splits, 100, 3)
    assert tripped(checks(write_old(tmp_path / "old", splits))) == {"leakage"}


def test_a_model_that_memorised_a_fifth_of_the_corpus(tmp_path, splits):
    train = splits["train"]
    is_copied = (np.arange(len(train.x)) % 5 == 0)[:, None]
    train.resample(np.where(is_copied, train.truth, train.x))
    found = checks(write(tmp_path, splits))
    assert tripped(found) == {"label_noise"}
    assert found["label_noise"].figures["share"] == pytest.approx(0.2, abs=0.02)
    assert found["label_noise"].figures["label_error"] == pytest.approx(0.1, abs=0.02)


def in_both_formats(tmp_path, splits):
    return checks(write(tmp_path / "new", splits)), checks(write_old(tmp_path / "old", splits))


def test_loops(tmp_path, splits):
    train = splits["train"]
    train.resample(np.tile(train.x[:, -8:], 8))
    for found in in_both_formats(tmp_path, splits):
        assert found["loops"].status == "warn"
        assert found["loops"].figures["natural"] < 0.01 < 0.4 < found["loops"].figures["sampled"]


@pytest.mark.parametrize(
    ("has_loops", "sampling", "advice"),
    [
        (True, {"top_k": 5}, {"loops": "Raise --top-k from 5."}),
        (True, {"temperature": 0}, {"loops": "Raise --temperature from 0."}),
        (True, {"top_p": 1}, {"loops": "base model's own habit"}),
        (False, {}, {"shortcuts": "Sampling with --top-k"}),
        (False, {"temperature": 1.5}, {"shortcuts": "Lowering --temperature from 1.5"}),
        (False, {"top_k": 5}, {}),
    ],
)
def test_advice_on_sampling_has_one_direction_and_fits_the_record(
    tmp_path, has_loops, sampling, advice
):
    splits = healthy((100, 4))
    train = splits["train"]
    ids = np.tile(train.x[:, -8:], 8) if has_loops else train.x.copy()
    ids[::3, -1] = ALPHABET.index("#")
    train.resample(ids)
    usual = {"temperature": 1, "top_k": None, "top_p": None, "seed": 0, "max_blocks": None}
    settings = Settings(block_size=64, samples_per_chunk=4, **usual | sampling)
    found = checks(write(tmp_path, splits, settings=settings))
    assert tripped(found) >= {"shortcuts", *advice}
    assert all(text in found[name].detail for name, text in advice.items())
    assert ("--" in found["shortcuts"].detail) == ("shortcuts" in advice)


def test_loops_that_the_corpus_has_too_are_no_fault(tmp_path, splits):
    train = splits["train"]
    train.natural = np.tile(train.natural[:, :8], 8)
    train.resample(np.tile(train.x[:, -8:], 8))
    for found in in_both_formats(tmp_path, splits):
        assert found["loops"].status == "pass"
        assert found["loops"].figures["sampled"] > 0.4


def test_duplicate_samples(tmp_path, splits):
    train = splits["train"]
    train.x[1::4], train.k[1::4] = train.x[::4], train.k[::4]
    for found in in_both_formats(tmp_path, splits):
        assert tripped(found) == {"duplicates"}
        assert found["duplicates"].figures["sampled"] == pytest.approx(0.25, abs=0.03)


def test_a_model_that_knows_few_words(tmp_path, splits):
    train = splits["train"]
    few = sorted(set("".join(ALPHABET[i] for i in train.natural[:50].ravel()).split()))[:100]
    text = " ".join(np.random.default_rng(0).choice(few, train.x.size // 3))[: train.x.size]
    train.resample(np.reshape([ALPHABET.index(char) for char in text], train.x.shape))
    check = checks(write(tmp_path, splits))["variety"]
    assert check.status == "warn" and check.figures["sampled"] < check.figures["natural"] / 4


def test_an_id_that_only_the_model_writes(tmp_path, splits):
    splits["train"].x[::10, -1] = ALPHABET.index("#")
    new, old = in_both_formats(tmp_path, splits)
    assert tripped(new) == tripped(old) == {"shortcuts"}
    assert new["shortcuts"].figures == {"ids": [27], "share": 0.1}
    assert "27 ('#')" in new["shortcuts"].detail


@pytest.mark.parametrize("name", ["train", "val"])
def test_a_skewed_crossover(tmp_path, splits, name):
    split = splits[name]
    split.k = np.maximum(split.k, 20)
    split.resample(split.x)
    found = checks(write(tmp_path, splits))
    assert tripped(found) == {"crossovers"}
    assert found["crossovers"].detail.startswith(f"0% of {name} samples have K up to 19")


def test_drift_when_samples_spell_out_what_the_tokenizer_would_merge(tmp_path, splits):
    info = build_tokenizer("char", vocabulary=[*ALPHABET, "a#"]).info()
    train = splits["train"]
    train.x[train.k < 62, -2:] = [ALPHABET.index("a"), ALPHABET.index("#")]
    found = checks(write(tmp_path, splits, info))["drift"]
    assert found.status == "warn"
    assert found.figures == {"natural": 0, "sampled": pytest.approx(61 / 63, abs=0.02)}


def test_no_signal_when_the_labels_belong_to_other_rows(tmp_path):
    splits = healthy((6000, 600), per_block=1)
    for split in splits.values():
        split.k = np.random.default_rng(0).permutation(split.k)
    found = checks(write_old(tmp_path / "old", splits))["signal"]
    assert found.status == "warn"
    assert "finds nothing" in found.detail


def test_a_signal_with_more_error_than_a_constant_is_explained(tmp_path, splits):
    assert "miscalibrated" not in checks(write(tmp_path / "like", splits))["signal"].detail
    val = splits["val"]
    val.natural[:, ::16] = ALPHABET.index("z")  # all the natural validation text is less familiar
    val.resample(val.x)
    found = checks(write(tmp_path / "unlike", splits))["signal"]
    assert found.figures["baseline_mse"] > found.figures["constant_mse"]
    assert found.status == "pass" and "guesses rise with the labels" in found.detail


def test_a_trivial_task_when_the_samples_are_noise(tmp_path, splits):
    for split in splits.values():
        split.resample(np.random.default_rng(0).integers(100, 200, split.x.shape))
    found = checks(write_old(tmp_path / "old", splits))["signal"]
    assert found.status == "warn"
    assert "trivial" in found.detail


@pytest.mark.parametrize("vocab_size", [50257, 1 << 32])
def test_the_figures_do_not_depend_on_the_size_of_the_ids(tmp_path, splits, vocab_size):
    small = checks(write(tmp_path / "small", splits))
    for split in splits.values():
        split.x, split.natural = vocab_size - 1 - split.x, vocab_size - 1 - split.natural
    info = TokenizationInfo("ids", vocab_size, options={"vocab_size": vocab_size})
    large = checks(write(tmp_path / "large", splits, info))
    assert not tripped(large)
    for name in ("leakage", "label_noise", "loops", "duplicates", "signal"):
        assert large[name].figures == pytest.approx(small[name].figures)


@pytest.mark.slow
def test_the_subsample_follows_the_seed_and_not_the_samples_shown(tmp_path):
    write(tmp_path, healthy((4500, 1200)))
    first, again, other = checks(tmp_path), checks(tmp_path, show=9), checks(tmp_path, seed=1)
    assert first == again
    assert first["signal"].figures != other["signal"].figures
    assert not tripped(first) and not tripped(other)


@given(st.lists(st.sampled_from([0, 1, 2**32 - 1]), max_size=40), st.integers(1, 6))
def test_hashes_are_equal_exactly_when_the_n_grams_are(ids, width):
    keys = hashes(np.array(ids, np.uint32), width)[width - 1 :]
    grams = [tuple(ids[i : i + width]) for i in range(len(keys))]
    assert len(set(grams)) == len(set(keys)) == len(set(zip(grams, keys, strict=True)))
    half = len(keys) // 2
    assert (GramSet(keys[:half]).find(keys) >= 0).tolist() == [g in grams[:half] for g in grams]


def test_a_rate_is_less_sure_when_its_hits_share_a_block():
    hits, trials = np.arange(80) < 10, np.ones(80)
    together, apart = rate(hits, trials, np.arange(80) // 10), rate(hits, trials, np.arange(80))
    assert together.value == apart.value == 0.125
    assert together.at_least < 0 < 0.05 < apart.at_least
