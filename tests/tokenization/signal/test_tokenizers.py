import sys

import numpy as np
import pandas as pd
import pytest
import torch
from tokenization.signal.world import SMALL, batches, fitted, load_saved, streams, waves

from rewardcli import (
    ConfigurationError,
    InputError,
    MissingExtraError,
    TokenizationError,
    build_tokenizer,
)
from rewardcli.tokenization import debug
from rewardcli.tokenization.signal import patch


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("is_fitted", [False, True])
def test_embed_answers_in_kind(name, is_fitted):
    rows = waves(30, 20, 3)[0]
    tokenizer = build_tokenizer(name, patch_size=20, feature_dim=40, **SMALL[name])
    if is_fitted:
        tokenizer.fit(rows)
    patches = rows.reshape(2, 15, 20, 3)
    vectors, raw = tokenizer.embed(patches, return_raw_features=True)
    assert vectors.shape == (2, 15, 3, 40)
    assert raw.shape == (2, 15, 3, {"conv": 24, "processor_based": 20, "phase_space": 10}[name])
    tensor = tokenizer.embed(torch.tensor(patches, requires_grad=True))
    assert torch.equal(tensor, torch.from_numpy(vectors))
    assert np.array_equal(tokenizer.embed({"one": patches})["one"], vectors)


def test_streams_have_their_own_rates_and_channels(two_streams):
    vectors, raw = two_streams.embed(batches(streams()), return_raw_features=True)
    assert {k: v.shape for k, v in vectors.items()} == {
        "pulse": (2, 30, 1, 6),
        "imu": (2, 30, 3, 6),
    }
    assert list(raw) == ["pulse", "imu"]


def test_raw_features_are_in_the_units_of_the_samples():
    rows = waves(30, 20, 2)[0] * [1, 1000]
    patches = rows.reshape(1, 30, 20, 2)
    _, raw = fitted("processor_based", rows).embed(patches, return_raw_features=True)
    assert raw[..., 0] == pytest.approx(patches.mean(2), abs=1e-3)


def test_changing_one_channel_changes_no_other(two_streams):
    before, changed = streams(), streams()
    changed["imu"][:, 1] = np.random.default_rng(5).normal(9, 4, len(changed["imu"]))
    old, new = (two_streams.embed(batches(recording)) for recording in (before, changed))
    assert np.array_equal(old["pulse"], new["pulse"])
    assert np.array_equal(old["imu"][:, :, [0, 2]], new["imu"][:, :, [0, 2]])
    assert (old["imu"][:, :, 1] != new["imu"][:, :, 1]).any(-1).all()
    differs = two_streams.encode(before) != two_streams.encode(changed)
    assert differs.reshape(-1, 4).any(0).tolist() == [False, True, False, False]


def test_ids_are_the_nearest_codes_patch_by_patch(two_streams):
    recording = streams(seed=7)
    vectors = two_streams.embed(batches(recording))
    ordered = np.concatenate([vectors["imu"], vectors["pulse"]], axis=2).reshape(-1, 1, 6)
    distances = np.linalg.norm(ordered - two_streams.fitted.codebook.centres, axis=2)
    assert two_streams.encode(recording).tolist() == distances.argmin(1).tolist()
    assert two_streams.block_alignment == 4


@pytest.mark.parametrize("name", SMALL)
def test_new_patches_decode_to_their_shape_in_their_channels_units(name):
    units = [1, 500]
    tokenizer = fitted(name, waves(120, 20, 2)[0] * units, codebook_size=24)
    new = waves(40, 20, 2, seed=3)[0]
    traces = tokenizer.traces(tokenizer.encode(new * units))
    assert np.abs(np.column_stack([traces["ch0"], traces["ch1"]]) / units - new).max() < 0.1


def test_traces_and_text_of_a_partial_patch(two_streams):
    ids = two_streams.encode(streams())[:6]
    traces = two_streams.traces(ids)
    lengths = {label: len(trace) for label, trace in traces.items()}
    assert lengths == {"imu/ch0": 40, "imu/ch1": 40, "imu/ch2": 20, "pulse/ch0": 8}
    label, numbers = two_streams.decode(ids).splitlines()[5].split(": ")
    assert label == "imu/ch1"
    assert list(map(float, numbers.split())) == pytest.approx(traces[label][20:], rel=1e-4)
    assert two_streams.decode([]) == ""
    with pytest.raises(TokenizationError, match="outside the vocabulary"):
        two_streams.decode([32])
    assert build_tokenizer("char", vocabulary=["a"]).traces([0]) is None


def test_sparklines():
    assert debug.sparkline(range(8), 8) == "▁▂▃▄▅▆▇█"
    assert debug.sparkline([0, 1], 4) == "▁▁██"
    assert debug.sparkline(np.eye(1, 1000, 700), 4) == "▁▁█▁"  # a spike survives
    assert debug.sparkline([2, 2], 3) == "▄▄▄"
    assert debug.sparkline([], 2) == "  "


@pytest.mark.parametrize("name", SMALL)
def test_fitting_is_repeatable_and_the_fingerprint_follows_the_data(name):
    torch.manual_seed(1)
    state = torch.get_rng_state()
    first, again, other = (fitted(name, waves(20, 20, 2, seed)[0]) for seed in (0, 0, 1))
    assert first.fingerprint == again.fingerprint != other.fingerprint
    assert torch.equal(state, torch.get_rng_state())


def test_details_are_each_kinds_own(two_streams):
    details = debug.describe(two_streams)
    assert details["a patch"] == "imu: 20 samples of ch0, ch1, ch2; pulse: 8 samples of ch0"
    assert details["codebook use"].startswith("32 of 32 ids on 240 training vectors")
    own = {"conv": "training", "processor_based": "  kurtosis", "phase_space": "delay"}
    assert details.keys() & set(own.values()) == {own[two_streams.name]}


def test_each_channel_gets_its_own_delay():
    t = np.arange(4000)[:, None]
    tokenizer = fitted("phase_space", np.sin(2 * np.pi * t / [12, 36]), patch_size=100)
    assert tokenizer.details()["delay"].startswith("ch0 3, ch1 9 ")


@pytest.mark.slow
def test_the_encoder_is_really_trained():
    rows = waves(60, 20, 2)[0]
    brief, longer = (fitted("conv", rows, train_steps=n).fitted.learnt for n in (1, 400))
    assert brief["errors"][1] > 0.8
    assert longer["errors"][1] < 0.2
    assert np.abs(brief["encoder.layers.0.weight"] - longer["encoder.layers.0.weight"]).max() > 0.05


def test_few_or_repeated_patches_give_a_smaller_codebook():
    assert fitted("processor_based", waves(600, 20, 2)[0]).vocab_size == 256
    assert fitted("processor_based", waves(20, 20, 2)[0]).vocab_size == 10
    assert fitted("processor_based", np.tile(waves(3, 20, 1)[0], (50, 1))).vocab_size == 3
    with pytest.raises(TokenizationError, match="patches are alike"):
        fitted("processor_based", np.ones(400))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SMALL)
def test_a_dead_channel_keeps_one_id(name):
    rows = waves(40, 20, 2)[0]
    rows[:, 0] = 0.1
    assert len(set(fitted(name, rows).encode(rows)[::2].tolist())) == 1


def test_rounding_in_the_encoder_does_not_move_a_dead_channel():
    rows = np.random.default_rng(0).normal(size=(65 * 20, 2))  # one patch more than a batch
    rows[:, 0] = 0.1
    tokenizer = build_tokenizer("conv", patch_size=20, train_steps=2)
    tokenizer.fit(rows)
    assert set(tokenizer.encode(rows)[::2].tolist()) == {tokenizer.encode(rows[:60])[0]}


def test_a_data_frames_columns_are_matched_by_name():
    frame = pd.DataFrame(waves(40, 20, 2)[0], columns=["x", "y"])
    tokenizer = fitted("processor_based", frame)
    assert np.array_equal(tokenizer.encode(frame[["y", "x"]]), tokenizer.encode(frame.to_numpy()))
    with pytest.raises(InputError, match="has the columns x, y, x"):
        tokenizer.encode(frame[["x", "y", "x"]])


def test_a_lone_stream_may_lack_its_name_but_not_have_another():
    rows = waves(40, 20, 2)[0]
    tokenizer = fitted("processor_based", {"acc": rows})
    assert np.array_equal(tokenizer.encode(rows), tokenizer.encode({"acc": rows}))
    with pytest.raises(InputError, match="'gyro', but the tokenizer reads the stream 'acc'"):
        tokenizer.encode({"gyro": rows})


@pytest.mark.parametrize(("codes", "vectors"), [(10, 100), (50, 200)])
def test_fewer_long_patches_are_fitted_on_but_enough_for_the_codes(monkeypatch, codes, vectors):
    monkeypatch.setattr(patch, "FIT_SAMPLES", 2000)
    tokenizer = fitted("processor_based", waves(300, 20, 2)[0], codebook_size=codes)
    assert (tokenizer.vocab_size, tokenizer.fitted.codebook.counts.sum()) == (codes, vectors)


def test_a_large_training_split_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(patch, "FIT_VECTORS", 200)
    tokenizer = fitted("processor_based", (np.full(2000, i) for i in range(10)), codebook_size=10)
    assert tokenizer.fitted.codebook.counts.sum() == 200
    assert sorted(tokenizer.traces(range(10))["ch0"][::20]) == list(range(10))


class Peak:
    def __init__(self, power=1):
        self.power = power

    def __call__(self, patches):
        return {"peak": patches.max(1) ** self.power}


def test_a_users_own_processor_is_passed_again_and_never_loaded(tmp_path):
    rows = waves(40, 20, 2)[0]
    tokenizer = fitted("processor_based", rows, processors=["frequency", Peak()])
    tokenizer.save(tmp_path)
    assert "  peak" in tokenizer.details()

    without = load_saved(tmp_path)
    assert without.decode([0, 1]) == tokenizer.decode([0, 1])
    with pytest.raises(TokenizationError, match="your own processor, Peak"):
        without.encode(rows)
    again = build_tokenizer("processor_based", path=tmp_path, processors=["frequency", Peak()])
    assert np.array_equal(again.encode(rows), tokenizer.encode(rows))
    with pytest.raises(TokenizationError, match="other features"):
        build_tokenizer("processor_based", path=tmp_path, processors=["frequency", Peak(2)])


@pytest.mark.parametrize(
    ("processor", "message"),
    [(lambda p: p[0], "for each of its"), (lambda p: np.nan * p[:, :2], "NaN")],
)
def test_a_faulty_processor_is_named(processor, message):
    with pytest.raises(TokenizationError, match=message):
        fitted("processor_based", waves(9, 20, 1)[0], processors=processor)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("conv", {"patch_size": "3"}, "patch_size is 3; .* from 4"),
        ("conv", {"patch_size": '{"a": 0}'}, "patch_size is 0"),
        ("conv", {"codebook_size": "100000"}, "to 8,192"),
        ("processor_based", {"processors": "os.system"}, "statistical, frequency"),
        ("processor_based", {"processors": ""}, "statistical, frequency"),
        ("phase_space", {"patch_size": 20, "time_delay": 9}, "20 samples, .* needs 21"),
        ("phase_space", {"patch_size": {"a": 50, "b": 8}, "time_delay": 3}, "stream 'b'"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(ConfigurationError, match=message):
        build_tokenizer(name, **options)


def test_the_shortest_patch_for_a_delay_works():
    rows = np.random.default_rng(0).normal(size=400)
    assert len(fitted("phase_space", rows, patch_size=21, time_delay=9).encode(rows)) == 19
    assert len(fitted("phase_space", rows, patch_size=5).encode(rows)) == 80


def test_input_that_does_not_match_the_layout(two_streams):
    good = streams()
    for change, message in [
        ({"imu": good["imu"][:, :2]}, "stream 'imu' has 2 channels, but the tokenizer reads 3"),
        ({"pulse": good["pulse"][:400]}, "'pulse' ends at row 400: 50.0 patches"),
        ({"gps": good["imu"]}, "holds the streams 'gps', 'imu', 'pulse'"),
    ]:
        with pytest.raises(InputError, match=message):
            two_streams.encode(good | change)
    with pytest.raises(InputError, match=r"fitted on \(20, 3\)"):
        two_streams.embed(batches(good) | {"imu": np.zeros((1, 1, 21, 3))})
    with pytest.raises(InputError, match="embed takes"):
        two_streams.embed(good)


def test_fitting_without_the_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(MissingExtraError, match=r"\.\[signal\]"):
        fitted("conv", waves(9, 20, 1)[0])
