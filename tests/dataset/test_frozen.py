"""fixtures/dataset_v2 came from `prepare` in release 0.1.0. Change neither it nor these figures."""

import shutil

import numpy as np
import pytest
from helpers import old_loader, snapshot
from quality.synthetic import checks, tripped

from rewardcli import RewardDataset, migrate
from rewardcli.dataset.reader import open_dataset
from rewardcli.files import sha256
from rewardcli.services.export import export


@pytest.fixture
def frozen(fixtures, tmp_path, monkeypatch):
    """A copy far from the corpus and model that made it."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(fixtures / "dataset_v2", tmp_path / "frozen")


def test_it_is_the_dataset_that_was_frozen(frozen):
    # The manifest holds the checksums of the data files.
    assert (
        sha256(frozen / "manifest.json")
        == "da5560d594352870990f4fafc6781fe511523ccf226eb8c08237331d4fc975c9"
    )
    assert checks(frozen)["checksums"].status == "pass"


def test_it_opens_with_its_provenance(frozen):
    dataset = open_dataset(frozen)
    assert (dataset.version, str(dataset.tokenization)) == (2, "char, 65 ids")
    assert (dataset.manifest.settings.seed, dataset.manifest.corpus.mode) == (42, "text")
    assert not tripped(checks(frozen))


@pytest.mark.parametrize("split", ["train", "val"])
def test_both_loaders_read_the_same_samples(frozen, split):
    x, y, metadata = old_loader(frozen, split)
    assert (x.shape, metadata["vocab_size"]) == ((48, 64), 65)
    for index, (ids, label) in enumerate(RewardDataset(frozen, split)):
        assert np.array_equal(ids, x[index]) and np.array_equal(label, y[index])


def test_it_decodes_with_no_other_file(frozen, tmp_path):
    export(frozen, tmp_path / "out", layout="pairs")
    assert (tmp_path / "out/train.jsonl").read_text().startswith('{"prompt":"First')


def test_migration_never_rewrites_its_data(frozen):
    before = {path: data for path, data in snapshot(frozen).items() if path.suffix == ".bin"}
    migrate(frozen)
    assert before.items() <= snapshot(frozen).items()
    assert checks(frozen)["checksums"].status == "pass"
