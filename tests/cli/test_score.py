import json
import pickle

import numpy as np
import pytest
from reward import world

from rewardcli import build_tokenizer
from rewardcli.services import score as scoring

NATURAL = world.prose(30, "score")
MIXED = world.imitate(NATURAL[:15], 30, 1)


@pytest.fixture
def score(cli, tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = world.trained(tmp_path_factory).output_dir
    return lambda *words, **settings: cli("score", "--reward", folder, *words, **settings)


def test_files_lines_ids_and_standard_input_agree(score, tmp_path):
    (tmp_path / "a.txt").write_text(NATURAL)
    (tmp_path / "b.jsonl").write_text(f'{{"text": "{MIXED}"}}\n\n{{"text": "{NATURAL}"}}\n')
    report = score("a.txt", "b.jsonl", "-", "--json", input=MIXED).json
    natural, mixed = report["scores"][:2]
    assert natural > 0.8 and 0.4 < mixed < 0.7
    assert report["scores"] == pytest.approx([natural, mixed, natural, mixed])
    names = [text["name"] for text in report["texts"]]
    assert names == ["a.txt", "b.jsonl:1", "b.jsonl:3", "standard input"]
    ids = json.dumps(world.encode(MIXED).tolist())
    assert score("--ids", "--json", input=ids).json["scores"] == pytest.approx([mixed])
    assert score("a.txt").stdout.split()[-3:] == [f"{natural:.3f}", "30", "a.txt"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_bom_and_crlf_change_nothing_and_nothing_is_stripped(score, tmp_path, encoding):
    saved = f"{NATURAL}\r\n".encode(encoding.replace("8", "8-sig"))
    (tmp_path / "a.txt").write_bytes(saved)
    found = score("a.txt", "-", "--encoding", encoding, "--json", input=saved).json
    assert found["scores"] == pytest.approx(
        2 * score("--json", input=NATURAL + "\n").json["scores"]
    )
    assert [text["tokens"] for text in found["texts"]] == [31, 31]


def test_explain_marks_where_natural_text_ends(score):
    [text] = score("--explain", "--json", input=MIXED).json["texts"]
    assert text["pieces"] == list(MIXED)
    assert np.mean(text["chances"]) == pytest.approx(text["score"])
    cut = sum(chance >= 0.5 for chance in text["chances"])
    assert 13 <= cut <= 19
    assert f"{MIXED[:cut]}«{MIXED[cut:]}»" in score("--explain", input=MIXED).stdout


def test_other_lengths_are_mentioned(score):
    assert "equal windows" in score(input=world.prose(100)).stderr
    assert "little evidence" in score(input="a").stderr
    assert not score(input=NATURAL).stderr


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.txt", b"", [], "a.txt is empty"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ""}\n{"text": "b"}', [], "a.jsonl:2 is empty"),
        ("a.txt", "a\nbé é".encode(), [], "line 2: The vocabulary lacks 'é' (U+00E9). It occurs 2"),
        ("a.txt", b"\xe9", [], "--encoding"),
        ("-", b"\xe9", [], "--encoding"),
        ("-", b"", [], "standard input is empty"),
        ("-", b"1 2 29", ["--ids"], "Id 29 is outside"),
        ("-", b"1 two", ["--ids"], "'two'"),
        ("-", b"a" * 101, [], "past 100 characters"),
    ],
)
def test_bad_input_is_explained(score, tmp_path, monkeypatch, name, content, flags, message):
    monkeypatch.setattr(scoring, "MAX_CHARACTERS", 100)
    (tmp_path / name).write_bytes(content)
    assert message in score(name, *flags, input=content, status=1).stderr


def test_a_checkpoint_of_the_old_fork_needs_its_tokenizer_named(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = str(world.write_checkpoint(tmp_path / "base.pt"))
    world.train(
        world.write_dataset(tmp_path / "data"), tmp_path / "r", recipe="classic", model=base
    )
    expected = cli("score", "--reward", "r", "--json", input=NATURAL).json["scores"]
    bare = ["score", "--reward", "r/ckpt.pt", "--json"]
    assert "does not record its tokenizer" in cli(*bare, input=NATURAL, status=1).stderr
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(world.TOKENIZER.nanogpt_meta()))
    assert cli(*bare, "--meta-path", "meta.pkl", input=NATURAL).json["scores"] == expected
    assert (
        "has a vocabulary of 29"
        in cli(*bare, "--tokenization", "bpe", input=NATURAL, status=1).stderr
    )


def test_the_forks_checkpoint_scores_text(cli, reference):
    expected = np.load(reference / "checkpoints/reward_head.npz")
    meta = reference / "nanogpt/data/shakespeare_char/meta.pkl"
    text = build_tokenizer("char", meta_path=meta).decode(expected["ids"][0])
    flags = ["--reward", reference / "checkpoints/reward_head.pt", "--meta-path", meta, "--json"]
    [found] = cli("score", *flags, input=text).json["scores"]
    assert found == pytest.approx(expected["probs"][0, 0], abs=1e-5)


def test_a_bpe_folder_needs_no_download_and_shows_text_as_text(cli, tmp_path, monkeypatch):
    data = world.write_dataset(tmp_path / "data", info=build_tokenizer("bpe").info())
    world.train(data, tmp_path / "reward")
    monkeypatch.setattr("rewardcli.tokenization.gpt2.HUB_NAME", str(tmp_path / "nowhere"))
    text = "[/x] :x: \x1b[31m " + "日本語 🎭 " * 30
    flags = ["score", "--reward", tmp_path / "reward", "--explain"]
    assert "".join(cli(*flags, "--json", input=text).json["texts"][0]["pieces"]) == text
    shown = cli(*flags, input=text).stdout.replace("«", "").replace("»", "")
    assert "[/x] :x: \\x1b[31m" in shown
