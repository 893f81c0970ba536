import json

import numpy as np
import pytest
from quality.synthetic import checks, healthy, poke, tripped, write, write_old

from rewardcli.dataset import table


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_WINDOW_BYTES", 1000)  # 7 rows, so that windows cut blocks
    return write(tmp_path / "data")


def failed(folder):
    return {name: c.detail for name, c in checks(folder).items() if c.status == "fail"}


def test_a_sound_dataset_passes_every_integrity_check(folder):
    found = checks(folder)
    names = ("sizes", "checksums", "ids", "labels", "prefixes", "splits")
    assert [found[name].status for name in names] == ["pass"] * 6


@pytest.mark.parametrize("name", ["train_x", "val_y", "train_natural", "val_offsets"])
def test_a_cut_file_fails_and_nothing_else_is_read(folder, name):
    path = folder / f"{name}.bin"
    path.write_bytes(path.read_bytes()[:-2])
    found = checks(folder)
    assert tripped(found) == {"sizes"}
    assert f"{name}.bin has {path.stat().st_size:,} bytes" in found["sizes"].detail
    assert found["labels"].status == found["signal"].status == "skipped"


def test_a_missing_file_fails(folder):
    (folder / "val_x.bin").unlink()
    assert "val_x.bin is missing" in failed(folder)["sizes"]


def test_a_split_that_lost_its_metadata_is_not_silently_dropped(tmp_path):
    folder = write_old(tmp_path / "old")
    (folder / "val_metadata.txt").unlink()
    assert "no metadata describes a val split" in failed(folder)["sizes"]


def test_one_changed_sampled_token_fails_the_checksum_alone(folder):
    last = np.fromfile(folder / "train_x.bin", "<u2")[-1]
    poke(folder / "train_x.bin", "<u2", -1, last % 26 + 1)
    assert failed(folder) == {"checksums": "Changed since the manifest was written: train_x.bin."}


def test_a_file_with_no_checksum_on_record_fails(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["splits"]["val"]["sha256"]["val_y.bin"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert "val_y.bin" in failed(folder)["checksums"]


@pytest.mark.parametrize(("name", "row"), [("val_x", 15), ("train_natural", 11)])
def test_one_bad_id_is_found_with_its_place(folder, name, row):
    poke(folder / f"{name}.bin", "<u2", -1, 28)
    assert f"{name}.bin has id 28 at row {row}, position 63" in failed(folder)["ids"]


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ([np.nan, 0.5], "is not finite"),
        ([0.5, np.inf], "is not finite"),
        ([0.5, 0.25], "does not sum to 1"),
        ([1.5, -0.5], "is outside 0 to 1"),
        ([0.3, 0.7], "is not a multiple of 1/64"),
    ],
)
def test_a_bad_label_is_named_and_does_not_also_fail_its_prefix(folder, label, cause):
    poke(folder / "train_y.bin", "<f4", slice(80, 82), label)
    found = failed(folder)
    assert found.keys() == {"checksums", "labels"}
    assert f"at row 40, which {cause}" in found["labels"]


@pytest.mark.parametrize("size", [3, 100, 1000])
def test_labels_that_float32_rounds_are_sound(tmp_path, size):
    assert checks(write(tmp_path, healthy((9, 2), size)))["labels"].status == "pass"


def test_a_prefix_that_differs_in_its_last_token_fails(tmp_path):
    splits = healthy((12, 4))
    train = splits["train"]
    for row in (30, 41):
        train.x[row, train.k[row] - 1] = 27
    found = failed(write(tmp_path, splits))
    assert found.keys() == {"prefixes"}
    assert found["prefixes"].startswith("Row 30 of train_x.bin")
    assert f"position {train.k[30] - 1}. 2 rows" in found["prefixes"]


def test_no_train_samples_fails_and_no_validation_samples_warns(tmp_path):
    assert failed(write(tmp_path / "a", healthy((0, 4)))).keys() == {"splits"}
    found = checks(write(tmp_path / "b", healthy((12, 0))))
    assert tripped(found) == {"splits"}
    assert (found["splits"].status, found["leakage"].status) == ("warn", "skipped")


def test_splits_of_two_block_sizes_warn(tmp_path):
    splits = healthy() | {"val": healthy(size=32, seed=1)["val"]}
    assert checks(write(tmp_path, splits))["splits"].status == "warn"
