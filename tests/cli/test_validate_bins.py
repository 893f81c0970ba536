import shutil

import numpy as np
import pytest
from helpers import write_bins

CHAR, MODEL = "data/shakespeare_char", "out-shakespeare-char/ckpt.pt"


def test_a_healthy_folder(cli, workspace):
    shown = cli("validate-bins", CHAR, "data/shakespeare").stdout
    ids = np.fromfile(f"{CHAR}/train.bin", "<u2")
    for fact in (
        f"{len(ids):,}",
        f"{len(set(ids))}/65",
        "/50,257",
        "First Boatman:\\n",
        "No problems",
    ):
        assert fact in shown


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "counts"),
    [
        ("llmc", "llm.c", "uint16", [6001, 5001, 4001]),
        ("llmc_llama3", "llm.c", "uint32", [2001]),
        ("build_nanogpt", "npy", "uint16", [6001, 5001, 4001]),
        ("megatron", "megatron", "uint16", [6299]),
        ("datatrove", "datatrove", "uint16", [6299]),
    ],
)
def test_real_files(cli, reference, name, kind, dtype, counts):
    report = cli("validate-bins", reference / "token-files" / name, "--json").json
    assert (report["ok"], report["problems"]) == (True, [])
    assert [(f["format"], f["dtype"], f["tokens"]) for f in report["files"]] == [
        (kind, dtype, n) for n in counts
    ]


def test_each_kind_of_damage_is_named(cli, fixtures):
    folder = fixtures / "token-files/broken"
    report = cli("validate-bins", folder, "none.bin", "--json", status=1).json
    expected = {
        "empty.bin": "0 bytes",
        "odd.bin": "an odd size",
        "cut_header.bin": "its header counts 600 tokens",
        "pointer.bin": "Git LFS pointer",
        "page.bin": "HTML page",
        "text.bin": "is text, not tokens",
        "zeros.bin": "ends in 1,000 zeros",
        "weights.bin": "model weights, not tokens",
        "none.bin": "does not exist",
    }
    assert len(report["problems"]) == len(expected)
    for name, cause in expected.items():
        assert any(name in problem and cause in problem for problem in report["problems"])
    assert "9 problems" in cli("validate-bins", folder, "none.bin", status=1).stdout


def test_a_bad_last_id_of_a_long_file_is_found(cli, workspace):
    ids = np.arange(5_000_000) % 65
    ids[-1] = 700
    write_bins(CHAR, [1, 65, 2], ids)
    report = cli("validate-bins", CHAR, "--json", status=1).json
    assert "train.bin: id 65 at token offset 1" in report["problems"][0]
    assert "val.bin: id 700 at token offset 4999999" in report["problems"][1]
    assert report["files"][1]["max_id"] == 700


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (f"{CHAR} --vocab-size 60", "outside the vocabulary of 60"),
        (f"{CHAR} --block-size 5000", "one block needs 5000"),
        (f"data/shakespeare --model {MODEL}", "has a vocabulary of 65"),
        (f"data/shakespeare/val.bin --meta-path {CHAR}/meta.pkl", "outside the vocabulary of 65"),
        (f"{CHAR} --meta-path {CHAR}/input.txt", "cannot be read"),
    ],
)
def test_expectations(cli, workspace, flags, problem):
    assert problem in cli("validate-bins", *flags.split(), "--json", status=1).json["problems"][0]


def test_ids_of_another_width_are_noticed(cli, fixtures):
    folder = fixtures / "token-files/uint32"
    assert "--dtype uint32" in cli("validate-bins", folder, status=1).stdout
    assert "First Boatman" in cli("validate-bins", folder, "--dtype", "UINT32").stdout


def test_a_copied_split_is_only_a_warning(cli, workspace):
    shutil.copyfile(f"{CHAR}/train.bin", f"{CHAR}/val.bin")
    assert "a copy of the training ids" in cli("validate-bins", CHAR).stderr


def test_a_reward_dataset_is_sent_to_inspect(cli, fixtures):
    assert "rewardcli inspect" in cli("validate-bins", fixtures / "legacy/v1_char", status=1).stdout


def test_ids_are_checked_when_their_tokenizer_is_not_at_hand(cli, fixtures, tmp_path):
    shutil.copytree(fixtures / "token-files/datatrove", tmp_path, dirs_exist_ok=True)
    metadata = tmp_path / "00000.ds.metadata"
    metadata.write_text(metadata.read_text().replace("gpt2", "/their/own/tokenizer.json"))
    assert "does not load here" in cli("validate-bins", tmp_path / "00000*").stderr
