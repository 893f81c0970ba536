import shutil

import pytest
from helpers import save_checkpoint

from rewardcli import ConfigurationError, RewardDataConfig, TokenizationMismatchError
from rewardcli.services.prepare.discovery import discover

CHAR_MODEL = "out-shakespeare-char/ckpt.pt"


def found(**flags):
    pair = discover(RewardDataConfig(**flags))
    return pair.model.name, str(pair.corpus.train[0])


@pytest.fixture
def two_models(workspace):
    save_checkpoint("out/ckpt.pt", rows=50304, width=8)
    (workspace / "out-broken").mkdir()
    (workspace / "out-broken/ckpt.pt").touch()


def test_token_files_win_unless_the_mode_says_text(workspace):
    assert found() == (CHAR_MODEL, "data/shakespeare_char/train.bin")
    assert found(input_mode="text") == (CHAR_MODEL, "data/shakespeare_char/input.txt")


@pytest.mark.usefixtures("two_models")
def test_the_flags_choose_among_pairs():
    assert found(input_mode="text", tokenization="char") == (
        CHAR_MODEL,
        "data/shakespeare_char/input.txt",
    )
    assert found(input_mode="text", tokenization="bpe") == (
        "out/ckpt.pt",
        "data/shakespeare/input.txt",
    )
    assert found(data_path="data/shakespeare_char")[0] == CHAR_MODEL
    assert found(model_path="out/ckpt.pt")[1] == "data/shakespeare/train.bin"


@pytest.mark.usefixtures("two_models")
def test_the_old_default_folder_settles_a_tie():
    shutil.copytree("data/shakespeare", "data/another")
    assert found(tokenization="bpe")[1] == "data/shakespeare/train.bin"


def test_several_pairs_are_listed(workspace):
    shutil.copytree("out-shakespeare-char", "out-copy")
    with pytest.raises(
        ConfigurationError, match=r"(?s)--model out-copy/ckpt.pt.*--model out-shake"
    ):
        found()


def test_no_pair_lists_the_reasons(workspace):
    with pytest.raises(TokenizationMismatchError, match=r"(?s)data/shakespeare: .*50,257.*_char: "):
        found(tokenization="bpe")


def test_an_empty_folder_names_the_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigurationError, match=r"(?s)--model.*--data.*rewardcli demo"):
        found()
