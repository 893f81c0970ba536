import contextlib
import json
import os
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewardcli import RewardDataPrepError, TokenizationError, TokenizationManager, build_tokenizer
from rewardcli.tokenization.meta import find_meta, read_meta

ITOS, STOI = {0: "a", 1: "b"}, {"a": 0, "b": 1}


def written(folder, meta, name="meta.pkl"):
    path = folder / name
    path.write_bytes(pickle.dumps(meta) if name.endswith("pkl") else json.dumps(meta).encode())
    return path


@pytest.mark.parametrize("name", ["meta.pkl", "meta.json"])
@pytest.mark.parametrize(
    ("meta", "method", "size"),
    [
        ({"vocab_size": 2, "itos": ITOS, "stoi": STOI}, "char", 2),
        ({"itos": ["a", "b"]}, "char", 2),
        ({"vocab_size": 64, "stoi": STOI}, "char", 2),
        ({"itos": ["the", "[PAD]", " "]}, "char", 3),
        ({"vocab_size": 50257}, "bpe", 50257),
        ({"vocab_size": 50304, "itos": {}, "stoi": {}}, "bpe", 50257),
        ({"vocab_size": 1500}, "ids", 1500),
        ({"tokenizer": "tiktoken", "tiktoken_encoding": "gpt2"}, "bpe", 50257),
        ({"tokenizer": "huggingface", "hf_tokenizer_name": "gpt2"}, "bpe", 50257),
        ({"tokenizer": "huggingface", "hf_tokenizer_name": "distilbert/distilgpt2"}, "hf", 50257),
    ],
)
def test_every_layout_in_use(tmp_path, name, meta, method, size):
    info = read_meta(written(tmp_path, meta, name)).info()
    assert (info.method, info.vocab_size) == (method, size)


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        ([1], "holds a list"),
        ({}, "describes no tokenizer"),
        ({"vocab_size": "65"}, "not a count"),
        ({"vocab_size": 3, "itos": ITOS}, "says vocab_size 3 but holds 2"),
        ({"itos": {0: "a", 2: "b"}}, "no entry for id 1"),
        ({"itos": ITOS, "stoi": {"a": 1, "b": 0}}, "disagree"),
        ({"itos": [1, 2]}, "not all strings"),
        ({"itos": 7}, "must map"),
    ],
)
def test_faults_are_named(tmp_path, meta, message):
    with pytest.raises(TokenizationError, match=message):
        read_meta(written(tmp_path, meta))


def test_a_pickle_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(TokenizationError, match="would run code"):
        read_meta(written(tmp_path, {"itos": Trap()}))
    assert not (tmp_path / "ran").exists()


def test_a_huge_file_is_refused_unread(tmp_path):
    (tmp_path / "meta.pkl").touch()
    os.truncate(tmp_path / "meta.pkl", 256_000_001)
    with pytest.raises(RewardDataPrepError, match="256 MB"):
        read_meta(tmp_path / "meta.pkl")


def test_two_metas_must_agree(tmp_path):
    written(tmp_path, {"vocab_size": 2}, "meta.json")
    assert written(tmp_path, {"itos": ITOS}) == find_meta(tmp_path)
    written(tmp_path, {"tokenizer": "tiktoken"}, "meta.json")
    with pytest.raises(TokenizationError, match="name different tokenizers"):
        find_meta(tmp_path)


def test_another_programs_meta_json_is_passed_over(tmp_path):
    for content in ({"tokenizer": "gpt2", "train_tokens": 9}, [1]):
        written(tmp_path, content, "meta.json")
        assert find_meta(tmp_path) is None


@given(
    st.sampled_from(["meta.pkl", "meta.json"]),
    st.integers(0, 200),
    st.binary(max_size=6),
    st.booleans(),
)
def test_altered_files_give_a_result_or_our_error(tmp_path, name, at, junk, is_cut):
    path = written(tmp_path, {"vocab_size": 2, "itos": ITOS, "stoi": STOI}, name)
    data = path.read_bytes()
    at %= len(data)
    path.write_bytes(data[:at] + junk + (b"" if is_cut else data[at + len(junk) :]))
    with contextlib.suppress(RewardDataPrepError):
        assert read_meta(path).info().vocab_size > 0


def test_the_manager_keeps_the_old_interface(workspace):
    manager = TokenizationManager()
    assert manager.tokenization_type is None
    with pytest.raises(TokenizationError, match="No tokenizer"):
        manager.encode("a")
    assert manager.detect_tokenization_method("data/shakespeare_char/input.txt") == "char"
    assert (manager.vocab_size, manager.encode("\n A")) == (65, [0, 1, 13])
    assert manager.detect_tokenization_method("data/shakespeare") == "bpe"
    manager.load_char_tokenization("data/shakespeare_char/meta.pkl")
    assert manager.decode([13, 39]) == "Aa"
    manager.load_bpe_tokenization()
    assert (manager.vocab_size, manager.encode("Hello")) == (50257, [15496])
    assert TokenizationManager(meta_path="data/shakespeare_char/meta.pkl").vocab_size == 65
    assert build_tokenizer("char", meta_path="data/shakespeare_char/meta.pkl").vocab_size == 65
    with pytest.raises(RewardDataPrepError, match="does not exist"):
        TokenizationManager("data/nowhere")
