import json
import shutil

import numpy as np
import pytest
from helpers import old_loader, snapshot

from rewardcli import (
    ConfigurationError,
    DatasetError,
    OutputError,
    TokenizationInfo,
    TokenizationMismatchError,
    build_tokenizer,
    save_reward_dataset,
)
from rewardcli.dataset.reader import open_dataset

X, Y = [[1, 2, 3, 0], [3, 2, 1, 0]], [[0.25, 0.75], [0.5, 0.5]]


def test_splits_are_saved_one_at_a_time(tmp_path):
    info = build_tokenizer("char", vocabulary=list("abcd")).info("C:\\data\\meta.pkl")
    save_reward_dataset(X, Y, tmp_path, "val", info)
    assert list(open_dataset(tmp_path).splits) == ["val"]
    save_reward_dataset(
        np.array(X * 3000), np.array(Y * 3000), tmp_path, "train", TokenizationInfo("char", 4)
    )

    dataset = open_dataset(tmp_path)
    assert (dataset.version, dataset.tokenization) == (2, info)
    assert dataset.split("train").natural is None
    x, y, metadata = old_loader(tmp_path, "train")
    assert (x.tolist(), y.tolist()) == (X * 3000, Y * 3000)
    assert metadata["meta_path"] == "C:\\data\\meta.pkl"
    assert old_loader(tmp_path, "val")[0].tolist() == X


def test_what_is_unknown_or_empty_still_suits_the_old_loader(tmp_path):
    save_reward_dataset([], [], tmp_path, "val")
    x, _, metadata = old_loader(tmp_path, "val")
    assert x.shape == (0, 0)
    assert "vocab_size" not in metadata
    assert json.loads((tmp_path / "manifest.json").read_text())["tokenization"] is None


@pytest.mark.parametrize("info", [None, {"method": "ids", "vocab_size": 70_000}])
def test_wide_ids_are_never_wrapped(tmp_path, info):
    save_reward_dataset([[65_536, 1]], [[0.5, 0.5]], tmp_path, "train", info)
    assert open_dataset(tmp_path).split("train").x.map().tolist() == [[65_536, 1]]


@pytest.mark.parametrize(
    ("x", "y", "split", "size", "error"),
    [
        (X, Y, "../up", 4, ConfigurationError),
        ([[1], [1, 2]], Y, "val", 4, DatasetError),
        (X, Y[:1], "val", 4, DatasetError),
        ([[0.5, 1]], Y[:1], "val", 4, DatasetError),
        ([[-1, 1]], Y[:1], "val", 4, DatasetError),
        ([[4, 1]], Y[:1], "val", 4, DatasetError),
        (X, [[np.nan, 1], [0, 1]], "val", 4, DatasetError),
        (X, Y, "val", 5, TokenizationMismatchError),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, x, y, split, size, error):
    save_reward_dataset(X, Y, tmp_path, "train", TokenizationInfo("char", 4))
    before = snapshot(tmp_path)
    with pytest.raises(error):
        save_reward_dataset(x, y, tmp_path, split, TokenizationInfo("char", size))
    assert snapshot(tmp_path) == before


def test_ids_must_fit_the_other_splits_vocabulary(tmp_path):
    save_reward_dataset(X, Y, tmp_path, "train", TokenizationInfo("char", 4))
    with pytest.raises(DatasetError, match="outside 0 to 3"):
        save_reward_dataset([[70_000, 1]], Y[:1], tmp_path, "val")


def test_a_dataset_from_prepare_is_not_written_over(fixtures, tmp_path):
    folder = shutil.copytree(fixtures / "dataset_v2", tmp_path / "prepared")
    before = snapshot(folder)
    with pytest.raises(OutputError, match="natural blocks"):
        save_reward_dataset(X, Y, folder, "train")
    assert snapshot(folder) == before
