"""fixtures/dataset_v2 and dataset_v3 came from `prepare`. Change neither them nor these figures."""

import json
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


@pytest.fixture
def chat(fixtures, tmp_path):
    return shutil.copytree(fixtures / "dataset_v3", tmp_path / "chat")


def test_the_chat_dataset_is_the_one_that_was_frozen(chat):
    assert (
        sha256(chat / "manifest.json")
        == "c577c1481efce3771ff011fadaf7b6ab45dd50e7abd3140d17f33f4512eb2688"
    )
    found = checks(chat)
    assert not tripped(found)
    assert {found[name].status for name in ("checksums", "spans", "stops", "messages")} == {"pass"}


def test_the_chat_dataset_opens_whole_and_needs_no_migration(chat):
    dataset, train = open_dataset(chat), RewardDataset(chat)
    assert (dataset.version, dataset.rows.kind, dataset.rows.end_ids) == (3, "chat", [2])
    assert dataset.rows.left_out == {"answers whose prompt fills the row": 1}
    assert (len(train), train.spans(1).tolist(), train.spans(2).tolist()) == (
        16,
        [26, 36, 37],
        [52, 52, 63],
    )
    assert train[1][1].tolist() == pytest.approx([10 / 11, 1 / 11])
    before = snapshot(chat)
    assert migrate(chat).changes == () and snapshot(chat) == before


def test_the_chat_dataset_exports_its_conversations(chat, tmp_path):
    export(chat, tmp_path / "out", layout="pairs")
    pairs = map(json.loads, (tmp_path / "out/train.jsonl").read_text().splitlines())
    pair = next(pair for pair in pairs if pair["k"] == 52)
    assert [m["role"] for m in pair["prompt"]] == ["system", "user", "assistant", "user"]
    assert pair["chosen"] == [{"role": "assistant", "content": "Half of 48 is 24."}]
    assert pair["rejected"] == [{"role": "assistant", "content": "Half of 48 is 20."}]
