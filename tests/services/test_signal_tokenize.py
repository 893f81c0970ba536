import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rewardcli.corpus.recordings import encode as tokenize_signal
from rewardcli.tokenization.meta import read_meta
from rewardcli.tokenization.registry import restore

FIT = ["--tokenization", "processor_based", "--tokenizer-option", "patch_size=10"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(rows, channels=2, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, channels)).round(4)


def write(name, samples, header="x,y"):
    np.savetxt(name, samples, "%.4f", ",", header=header, comments="")
    return samples


def load_saved(folder):
    return restore(read_meta(folder / "meta.json").info())


def ids_in(folder):
    return [np.fromfile(f"{folder}/{split}.bin", "<u2") for split in ("train", "val")]


def test_no_patch_spans_two_files_and_the_cut_falls_between_patches(cli, monkeypatch):
    monkeypatch.setattr(tokenize_signal, "_STEP", 7)
    first, second = write("a.csv", noise(257)), write("b.csv", noise(309, seed=1))
    write("c.csv", noise(9))
    result = cli("tokenize", "c.csv", "a.csv", "b.csv", *FIT, "--output-dir", "out", "--json")
    assert result.json["tokens"] == {"train": 49 * 2, "val": 6 * 2}
    assert "Shorter than one patch, and left out: c.csv" in result.stderr

    tokenizer = load_saved(Path("out"))
    expected = [*tokenizer.encode(first), *tokenizer.encode(second)]
    assert np.concatenate(ids_in("out")).tolist() == expected
    assert pickle.loads(Path("out/meta.pkl").read_bytes()) == {"vocab_size": tokenizer.vocab_size}


@pytest.mark.parametrize("name", ["processor_based", "phase_space"])
def test_the_validation_split_does_not_shape_the_tokenizer(cli, name):
    samples, fingerprints = noise(1000), []
    for folder, changed in (("plain", slice(0)), ("val", slice(900, None)), ("train", 899)):
        copy = samples.copy()
        copy[changed] += 50
        write("a.csv", copy)
        cli("tokenize", "a.csv", *FIT[2:], "--tokenization", name, "--output-dir", folder)
        fingerprints.append(load_saved(Path(folder)).fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_a_file_called_val_is_the_validation_split(cli):
    write("a_val.csv", noise(500))
    write("b.csv", noise(200, seed=1))
    result = cli("tokenize", ".", *FIT, "--output-dir", "out", "--json")
    assert result.json["tokens"] == {"train": 40, "val": 100}
    assert load_saved(Path("out")).fitted.codebook.counts.sum() == 40


def test_a_fitted_tokenizer_reads_new_files_of_any_form(cli):
    write("a.csv", noise(900))
    cli("tokenize", "a.csv", *FIT, "--output-dir", "fitted")
    new = noise(200, seed=5)
    np.save("new.npy", new)
    write("new.csv", new[:, ::-1], " Y, X")
    Path("new.tsv").write_text(
        "Run 2\n" + Path("new.csv").read_text().replace(",", "\t").replace(".", ",")
    )
    tokenizer = load_saved(Path("fitted"))
    for name in ("new.npy", "new.csv", "new.tsv"):
        cli("tokenize", name, "--tokenizer-path", "fitted", "--output-dir", "out", "--overwrite")
        assert np.array_equal(np.concatenate(ids_in("out")), tokenizer.encode(new))
    assert load_saved(Path("out")).fingerprint == tokenizer.fingerprint

    write("other.csv", new, "x,z")
    flags = ["--tokenizer-path", "fitted", "--output-dir", "no"]
    result = cli("tokenize", "other.csv", *flags, status=1)
    assert "other.csv has the columns x, z, but the tokenizer reads x, y" in result.stderr
    result = cli("tokenize", "new.csv", *flags, "--tokenizer-option", "patch_size=20", status=2)
    assert "fitted with patch_size=10, not 20" in result.stderr


def test_new_recordings_that_look_wrong_get_a_warning(cli):
    def timed(name, step, samples):
        write(name, np.column_stack([np.arange(len(samples)) * step, samples]), "time,x,y")

    def warnings(*names):
        flags = ["--tokenizer-path", "fitted", "--output-dir", "out", "--overwrite", "--json"]
        return " ".join(cli("tokenize", *names, *flags).json["warnings"])

    timed("a.csv", 0.02, noise(900))
    assert not cli("tokenize", "a.csv", *FIT, "--output-dir", "fitted", "--json").json["warnings"]
    new = noise(400, seed=5)
    timed("in_ms.csv", 20, new)
    assert not warnings("in_ms.csv")
    for name in ("milli.csv", "more.csv"):
        timed(name, 0.02, new * [1, 1000])
    assert "in milli.csv: y. Check the units" in warnings("milli.csv")
    assert "The same is true of 1 more" in warnings("milli.csv", "in_ms.csv", "more.csv")


def test_a_recording_at_another_sample_rate_is_refused(cli):
    write_timed("a.csv", noise(400))
    write("fast.csv", np.column_stack([np.arange(400) / 100, noise(400)]), "time,x,y")
    cli("tokenize", "a.csv", *FIT, "--output-dir", "fitted")
    for words in (["a.csv", "fast.csv", *FIT], ["fast.csv", "--tokenizer-path", "fitted"]):
        result = cli("tokenize", *words, "--output-dir", "out", status=1)
        assert "fast.csv has another sample rate" in result.stderr and not Path("out").exists()
    assert "--ignore-time" in result.stderr
    cli("tokenize", *words, "--output-dir", "out", "--ignore-time")


@pytest.mark.parametrize(
    "names",
    [
        ("walk.csv", "val.csv", "test.csv"),
        ("X_train.csv", "X_dev.csv", "X_test.csv"),
        ("train/a.csv", "val/a.csv", "test/a.csv"),
    ],
)
def test_held_out_recordings_are_neither_fitted_nor_trained_on(cli, names):
    for name, rows in zip(names, (400, 200, 100), strict=True):
        Path(name).parent.mkdir(exist_ok=True)
        write(name, noise(rows, seed=rows))
    folders = dict.fromkeys(Path(name).parent for name in names)
    result = cli("tokenize", *folders, *FIT, "--output-dir", "out", "--json").json
    assert result["tokens"] == {"train": 80, "val": 40}
    assert load_saved(Path("out")).fitted.codebook.counts.sum() == 80
    assert result["warnings"] == [
        f"These are left out, because they are named for testing: {name}."
    ]


def test_what_a_folder_of_recordings_holds_besides_is_named(cli):
    Path("day2").mkdir()
    for name in ("test_1.csv", "walk.csv", "run.txt", "day2/a.csv"):
        write(name, noise(200))
    for _ in range(2):  # the second run finds the first one's output
        result = cli("tokenize", ".", *FIT, "--output-dir", "out", "--overwrite", "--json").json
        assert "from 2 files" in result["recordings"]
        assert [line.split(": ")[1] for line in result["warnings"]] == ["day2/, run.txt."]


@pytest.mark.parametrize("date", ["2024-05-01", "01.05.2024"])
def test_sensors_are_aligned_by_the_time_and_not_by_a_date_beside_it(cli, date):
    for name, start in (("acc.csv", 0), ("gyro.csv", 20)):
        rows = (f"{date},10:{i // 60:02}:{i % 60:02},{i % 7}.5\n" for i in range(start, 400))
        Path(name).write_text("date,time,x\n" + "".join(rows))
    result = cli("tokenize", ".", *FIT, "--output-dir", "out", "--json").json
    assert "38 patches from 2 files" in result["recordings"]


def test_a_small_codebook_does_not_make_its_own_data_look_wrong(cli):
    write("a.csv", np.sin(np.arange(2000)[:, None] / [400, 300]) + noise(2000) / 50)
    flags = ["--tokenizer-option", "codebook_size=2", "--output-dir", "out", "--json"]
    assert not cli("tokenize", "a.csv", *FIT, *flags).json["warnings"]


def test_a_clock_that_is_read_as_a_channel_gets_a_warning(cli):
    np.save("a.npy", np.column_stack([np.arange(900) / 50, noise(900)]))
    result = cli("tokenize", "a.npy", *FIT, "--output-dir", "out")
    assert "only ever rising in a.npy, as a clock does: ch0." in result.stderr


def test_streams_of_different_rates_take_the_option_that_the_error_gives(cli):
    np.savez("a.npz", slow=noise(400, 1), fast=noise(1000, 3))
    result = cli("tokenize", "a.npz", *FIT, "--output-dir", "out", status=1)
    assert "'slow' ends at row 400" in result.stderr
    option = 'patch_size={"fast": 10, "slow": 4}'
    assert option in result.stderr
    result = cli("tokenize", "a.npz", *FIT[:3], option, "--output-dir", "out", "--json")
    assert result.json["tokens"] == {"train": 90 * 4, "val": 10 * 4}
    assert "slow: 4 samples of ch0" in cli("detect", "out", "--verbose").stdout


def test_flags_for_tables(cli):
    rows = [f"{i + i // 50};{x:.3f};walk\n" for i, x in enumerate(1 + noise(200)[:, 0] ** 2)]
    Path("a.csv").write_text("time;x;label\n" + "".join(rows).replace(".", ","))
    flags = []
    for needed in (["--decimal-mark", "comma"], ["--channels", "x"], ["--ignore-time"]):
        result = cli("tokenize", "a.csv", *FIT, *flags, "--output-dir", "out", status=1)
        assert " ".join(needed) in result.stderr
        flags += needed
    result = cli("tokenize", "a.csv", *FIT, *flags, "--output-dir", "out")
    assert "20 patches from 1 file, each 10 samples of x" in result.stdout


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (noise(9), "a.npy is shorter than one patch"),
        (noise(19), "at least 2 patches"),
        (noise(3, 500), "transpose it"),
        (np.vstack([noise(500), [[0, np.nan]]]), "a.npy, row 500, column 1"),
    ],
)
def test_a_refusal_writes_nothing(cli, samples, message):
    np.save("a.npy", samples)
    assert message in cli("tokenize", "a.npy", *FIT, "--output-dir", "out", status=1).stderr
    assert not Path("out").exists()


def test_recordings_given_to_a_text_tokenizer_point_the_way(cli):
    write("a.csv", noise(50))
    np.save("b.npy", noise(50))
    for source, status in (("b.npy", 1), (".", 1), ("a.csv", 0)):
        flags = ["--tokenization", "char", "--output-dir", "out"]
        assert "For sensor streams" in cli("tokenize", source, *flags, status=status).stderr


def test_tokenizing_text_imports_nothing_for_signals():
    Path("a.txt").write_text("some text\n" * 9)
    code = """
import sys
from rewardcli.cli.app import app
app(["tokenize", "a.txt", "--tokenization", "char", "--output-dir", "o"], standalone_mode=False)
print([m for m in sys.modules if m.startswith(("sklearn", "torch", "rewardcli.tokenization.sig"))])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("\n[]\n")


def write_timed(name, samples, start=0):
    write(name, np.column_stack([start + np.arange(len(samples)) / 50, samples]), "time,x,y")
    return samples


def test_the_files_of_two_sensors_are_simultaneous_streams(cli):
    acc = write_timed("Accelerometer.csv", noise(403))
    gyro = write_timed("Gyroscope.csv", noise(402, seed=1), start=3 / 50)
    result = cli("tokenize", ".", *FIT, "--output-dir", "tables", "--json").json
    assert "40 patches from 2 files" in result["recordings"]
    assert "5 of their rows" in result["notes"][-1]
    np.savez("both.npz", accelerometer=acc[3:], gyroscope=gyro[:400])
    cli("tokenize", "both.npz", "--tokenizer-path", "tables", "--output-dir", "arrays")
    assert np.array_equal(np.concatenate(ids_in("tables")), np.concatenate(ids_in("arrays")))

    write_timed("Gyroscope.csv", gyro, start=1000)
    words = "tokenize", "Accelerometer.csv", "Gyroscope.csv", *FIT, "--output-dir", "apart"
    assert "cover different times" in cli(*words, status=1).stderr


@pytest.mark.parametrize("start", [0, 1_700_000_000])
def test_other_files_follow_one_another_and_a_shared_time_of_day_is_named(cli, start):
    for seed, name in enumerate(("acc_1.csv", "acc_2.csv")):
        write_timed(name, noise(300, seed=seed), start)
    result = cli("tokenize", ".", *FIT, "--output-dir", "out", "--json").json
    assert "60 patches from 2 files" in result["recordings"]
    assert any("cover the same time" in line for line in result["warnings"]) == bool(start)


@pytest.mark.parametrize("has_stamps", [False, True])
def test_rows_that_end_in_a_semicolon_keep_all_three_axes(cli, has_stamps):
    axes = write("clean.csv", noise(400, 3), "")
    stamps = [f"{252207666810782 + 50_000_000 * i}," * has_stamps for i in range(400)]
    rows = (f"1600,A,{stamp}{x},{y},{z};\n" for stamp, (x, y, z) in zip(stamps, axes, strict=True))
    Path("wisdm.csv").write_text("".join(rows))
    channels = cli("tokenize", "wisdm.csv", *FIT, "--output-dir", "a", status=1).stderr.split()[-1]
    cli("tokenize", "wisdm.csv", *FIT, "--channels", channels, "--output-dir", "a")
    cli("tokenize", "clean.csv", *FIT, "--output-dir", "b")
    assert np.array_equal(ids_in("a")[0], ids_in("b")[0])
