import contextlib
import csv
import errno
import io
import json
import os
import pickle
import shutil
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from reward import world

from rewardcli import build_tokenizer
from rewardcli.cli.app import app
from rewardcli.corpus.records.reader import read_records
from rewardcli.corpus.records.record import TextOptions
from rewardcli.dataset.manifest import RowsRecord
from rewardcli.services.arguments import ScoreOptions
from rewardcli.services.score import encoding, run
from rewardcli.services.score import texts as service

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
    shown = f"{natural:.3f}", f"{report['texts'][0]['percentile']:.3f}"
    assert score("a.txt").stdout.split()[-5:] == [*shown, "30", "-", "a.txt"]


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
        ("a.jsonl", b'{"text": ""}', [], "a.jsonl:1 is empty"),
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
    monkeypatch.setattr(encoding, "MAX_CHARACTERS", 100)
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


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


RECORDS = [
    {"id": 1, "text": NATURAL, "tags": ["é"]},
    {"id": 2, "text": world.imitate("t", 30), "tags": []},
    {"id": 3, "text": world.prose(31, "other"), "tags": ["b"]},
]


def test_the_boundary_is_in_characters_and_one_for_a_long_text(score):
    text = world.imitate(world.prose(700, "turn"), 900)
    [found] = score("--json", input=text).json["texts"]
    assert found["windows"] > 20 and abs(found["boundary"] - 700) < 8
    assert score("--json", input=NATURAL).json["texts"][0]["boundary"] is None


def test_characters_are_counted_whole_when_a_token_ends_inside_one():
    tokenizer, text = build_tokenizer("bpe"), "a 日本 b"
    ids = tokenizer.encode(text)
    counts = [encoding.characters_in(text, ids, n, tokenizer) for n in range(len(ids) + 1)]
    pieces = encoding.pieces(tokenizer, ids)
    assert len(ids) > 4 and counts == [len("".join(pieces[:n])) for n in range(len(ids) + 1)]
    assert set(counts) == {0, 1, 2, 3, 4, 6}


def test_bad_records_are_named_and_keep_their_places(score, tmp_path):
    lines = [json.dumps(RECORDS[0]), "{oops", '{"body": "a"}', '{"text": "é"}', '{"text": ""}']
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, json.dumps(RECORDS[2])]))
    (tmp_path / "b.txt").write_text(MIXED)
    report = score("a.jsonl", "b.txt", "--json").json
    first, *bad, last, mixed = report["scores"]
    assert bad == [None] * 4 and min(first, last) > 0.8
    assert [text["name"] for text in report["texts"] if text["error"]] == [
        f"a.jsonl:{line}" for line in (2, 3, 4, 5)
    ]
    assert [(f["texts"], f["skipped"]) for f in report["files"]] == [(2, 4), (1, 0)]
    assert [f["mean"] for f in report["files"]] == pytest.approx([(first + last) / 2, mixed])
    assert "line 2" in report["warnings"][0] and "4 of 7 texts" in report["warnings"][-1]


def test_a_wrong_field_is_refused_early_with_the_fields_that_are_there(score, tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"body": "a"}] * 1500 + RECORDS)
    assert "it has ['body']" in score("a.jsonl", status=1).stderr


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet"])
def test_the_output_keeps_every_field_and_can_be_read_again(score, tmp_path, suffix):
    write_lines(tmp_path / "a.jsonl", RECORDS)
    output = tmp_path / f"scored{suffix}"
    report = score("a.jsonl", "--output", output, "--min-score", 0.5, "--json").json
    expected = [r | {"score": s} for r, s in zip(RECORDS, report["scores"], strict=True)][::2]
    with read_records(output, TextOptions()) as records:
        written = [record.fields for record in records]
    if suffix in (".csv", ".tsv"):
        written = [{k: v if k == "text" else json.loads(v) for k, v in r.items()} for r in written]
    assert written == expected and report["files"][0]["kept"] == 2
    assert "already exists" in score("a.jsonl", "--output", output, status=1).stderr


def test_a_score_that_the_records_have_is_kept(score, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Text", "score"], [NATURAL, "7"]])
    assert "Wrote 1 record" in score("a.csv", "--output", "b.jsonl").stdout
    record = json.loads((tmp_path / "b.jsonl").read_text())
    assert record == {"Text": NATURAL, "score": "7", "reward_score": pytest.approx(0.9, abs=0.1)}


def test_a_failure_leaves_the_earlier_output(score, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_LOT_TEXTS", 2)
    write_lines(tmp_path / "a.jsonl", RECORDS)
    (tmp_path / "a.json").write_text(json.dumps(RECORDS)[:-1])
    (tmp_path / "b.csv").write_text("earlier")
    result = score("a.jsonl", "a.json", "--output", "b.csv", "--overwrite", "--json", status=1)
    assert "never closed" in result.json["error"]["message"]
    assert sorted(p.name for p in tmp_path.iterdir()) == ["a.json", "a.jsonl", "b.csv"]
    assert (tmp_path / "b.csv").read_text() == "earlier"


def test_the_outputs_notes_are_shown(score):
    write_lines(Path("a.jsonl"), [{"text": NATURAL, "link": "=A1"}])
    assert "before 1 cell that" in score("a.jsonl", "--output", "b.csv").stderr


def test_a_long_text_is_encoded_in_parts_to_the_same_ids():
    tokenizer, text = build_tokenizer("bpe"), world.prose(600_000)
    parts = encoding._in_parts(text, tokenizer)
    ids = encoding._encode(text, "a", TextOptions(), tokenizer)
    assert len(parts) == 3 and np.array_equal(ids, tokenizer.encode(text))


def test_with_no_output_the_least_score_filters_the_listing(score, tmp_path):
    write_lines(tmp_path / "a.jsonl", RECORDS)
    listed = score("a.jsonl", "--min-score", 0.5, "--json").json["texts"]
    assert [text["name"] for text in listed] == ["a.jsonl:1", "a.jsonl:3"]
    assert score("a.jsonl", "--min-score", 1, "--json").json["scores"] == []
    assert "--min-score" in score("a.jsonl", "--min-score", "nan", status=2).stderr


def test_results_are_handed_on_before_the_input_ends(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(service, "_LOT_TEXTS", 100)
    data = (json.dumps(RECORDS[0] | {"padding": "x" * 2000}) + "\n").encode() * 500
    stream, places = io.BytesIO(data), []
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
    options = ScoreOptions(reward=world.trained(tmp_path_factory).output_dir)
    run.stream(options, lambda _: places.append(stream.tell()))
    assert len(places) >= 5 and places[0] < len(data) / 3


def test_the_bar_moves_forward_over_all_files(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_LOT_TEXTS", 100)
    paths, seen = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"], []
    for path in paths:
        write_lines(path, [RECORDS[0] | {"padding": "x" * 2000}] * 250)
    folder = world.trained(tmp_path_factory).output_dir
    run.score(paths, reward=folder, progress=lambda *step: seen.append(step[1:3]))
    done, totals = zip(*(step for step in seen if step[1]), strict=True)
    assert set(totals) == {2 * paths[0].stat().st_size} == {done[-1]}
    assert list(done) == sorted(done) and len(set(done)) >= 5


def test_records_come_from_a_pipe_standard_input_or_a_folder(score, tmp_path):
    (tmp_path / "corpus").mkdir()
    write_lines(tmp_path / "corpus/a.jsonl", RECORDS * 100)
    expected, data = score("corpus", "--json").json["scores"], Path("corpus/a.jsonl").read_bytes()
    assert len(expected) == 300 and score("--json", input=data).json["scores"] == expected
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[data], daemon=True).start()
    assert score("pipe", "--json").json["scores"] == expected


def test_a_dataset_gets_the_figures_that_train_gave_it(cli, score, tmp_path_factory):
    trained = world.trained(tmp_path_factory)
    data = trained.output_dir.with_name("data")
    report = score(data, "--json").json
    for key, value in vars(trained.metrics).items():
        assert report[key] == pytest.approx(value)
    assert f"{trained.metrics.win_rate:.1%}" in score(data).stdout
    assert "must be the only input" in score(data, "a.txt", status=2).stderr

    other = world.write_dataset(
        Path("other"), info=build_tokenizer("char", vocabulary=world.ALPHABET[::-1]).info()
    )
    assert "different tokenizers" in score(other, status=1).stderr


def test_the_ids_of_an_export_are_read(cli, score):
    data = world.write_dataset(Path("data"), blocks=8)
    cli("export", data, "--output-dir", "rows")
    by_ids, by_text = (score("rows/val.jsonl", "--json", *f).json for f in (["--ids"], []))
    assert len(by_ids["scores"]) == 4 and by_ids["scores"] == by_text["scores"]
    cli("export", data, "--layout", "pairs", "--output-dir", "pairs")
    assert "'chosen_ids', 'rejected_ids'" in score("pairs/val.jsonl", "--ids", status=1).stderr
    rejected = score("pairs/val.jsonl", "--ids", "--text-field", "rejected_ids", "--json").json
    assert rejected["scores"] == by_ids["scores"]


@pytest.mark.parametrize(("stray", "cause"), [(b"\xe9", "byte 0xe9"), (b"\0", "NUL")])
@pytest.mark.parametrize(
    ("name", "header", "line"),
    [("a.jsonl", b"", b'{"text": "%s"}\n'), ("a.csv", b"text\n", b"%s\n")],
)
def test_a_stray_byte_spoils_only_its_own_record(score, name, header, line, stray, cause):
    Path(name).write_bytes(header + b"".join(line % t for t in (b"a" + stray, b"the", stray, b"a")))
    report = score(name, "--json").json
    assert [found is None for found in report["scores"]] == [True, False, True, False]
    assert f"{name}, line {1 + bool(header)}, is not utf-8" in report["warnings"][0]
    assert cause in report["warnings"][0] and "--encoding" in report["warnings"][-1]


@pytest.mark.parametrize(
    ("name", "content", "hint"),
    [
        ("a.jsonl", '{"text": "a"}\n'.encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.csv", "text\na\n".encode("utf-16"), "--encoding utf-16"),
        ("a.csv", "text,année\na,1\n".encode("cp1252"), "--encoding cp1252"),
        ("a.json", b'[{"text": "a"}, {"text": "\xe9"}]', "--encoding cp1252"),
    ],
)
def test_records_that_cannot_be_read_past_a_fault_end_the_run(score, name, content, hint):
    Path(name).write_bytes(content)
    assert hint in score("-", name, input=NATURAL, status=1).stderr


def test_a_plain_file_that_is_not_text_is_one_bad_record(score):
    for name, content in {"a.txt": b"\xe9", "b.txt": b"the", "c.txt": b"a\0"}.items():
        Path(name).write_bytes(content)
    report = score(".", "--json").json
    assert [(text["name"], text["score"] is None) for text in report["texts"]] == [
        *(("a.txt", True), ("b.txt", False), ("c.txt", True))
    ]


def test_a_folder_is_scored_whole_whatever_its_files_are_called(score):
    names = ["extra.csv", "test.csv", "train.csv", "val.jsonl"]
    for name in names:
        Path(name).write_text("id,body\n1,the\n" if name.endswith("csv") else '{"body": "a"}')
    report = score(".", "--text-field", "body", "--json").json
    assert [file["name"] for file in report["files"]] == names and not report["warnings"]


def test_a_text_that_the_judge_cannot_read_is_one_bad_record(cli, fixtures, tmp_path):
    folder = shutil.copytree(fixtures / "reward_v2", tmp_path / "reward")
    meta = json.loads((folder / "judge_tokenizer/meta.json").read_text())
    poorer = ["#" if token == "z" else token for token in meta["options"]["vocabulary"]]
    build_tokenizer("char", vocabulary=poorer).save(folder / "judge_tokenizer")
    write_lines(tmp_path / "a.jsonl", [{"text": text} for text in ("the king", "a zoo", "a")])
    report = cli("score", "--reward", folder, tmp_path / "a.jsonl", "--json").json
    assert [found is None for found in report["scores"]] == [False, True, False]
    assert "a.jsonl:2: The judge cannot read 'a zoo'" in report["warnings"][0]

    shutil.rmtree(folder / "judge")
    lost = cli("score", "--reward", folder, input="a", status=1).stderr
    assert "whole folder again" in lost and "--model" not in lost


def test_a_failed_read_is_not_blamed_on_the_output(score, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    write_lines(Path("a.jsonl"), RECORDS)
    monkeypatch.setattr("rewardcli.corpus.records.jsons.read_lines", fail)
    error = score("a.jsonl", "--output", "b.jsonl", "--json", status=1).json["error"]
    assert (error["type"], error["message"]) == ("OSError", "a.jsonl: Input/output error")
    assert [path.name for path in Path().iterdir()] == ["a.jsonl"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_temporary_folder_is_named(score, monkeypatch):
    with Path("/dev/full").open("w") as full:
        monkeypatch.setattr(tempfile, "SpooledTemporaryFile", lambda *_, **__: full)
        assert "Set TMPDIR" in score("--output", "b.jsonl", "--json", input="a", status=1).stderr
    assert not Path("b.jsonl").exists()


def test_records_with_large_fields_are_not_all_held(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_LOT_BYTES", 200_000)
    write_lines(tmp_path / "a.jsonl", [{"text": "a", "image": "x" * 100_000}] * 20)
    folder, lots = world.trained(tmp_path_factory).output_dir, []
    options = ScoreOptions(tmp_path / "a.jsonl", reward=folder, output=tmp_path / "b.jsonl")
    run.stream(options, lots.append)
    assert sum(map(len, lots)) == 20 and max(map(len, lots)) <= 3


def test_files_are_scored_with_standard_input_closed(
    tmp_path_factory, tmp_path, monkeypatch, capsys
):
    (tmp_path / "a.txt").write_text(NATURAL)
    monkeypatch.setattr(sys, "stdin", None)
    words = ["score", "--reward", world.trained(tmp_path_factory).output_dir, tmp_path / "a.txt"]
    assert not app([*map(str, words), "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["scores"][0] > 0.8


@pytest.mark.skipif(os.name == "nt", reason="Windows does not allow such a name")
def test_a_file_name_cannot_forge_a_row(score):
    Path("a\n1.000 \x1b[2J").write_text(NATURAL)
    _, row = score("a\n1.000 \x1b[2J").stdout.splitlines()
    assert row.endswith(r"a\n1.000 \x1b[2J")


def test_flags_that_have_no_effect_are_named(score):
    def warnings(*words, **settings):
        return score(*words, "--json", **settings).json["warnings"]

    assert warnings("--ids", "--tokenization", "bpe", "--overwrite", input="1 2") == [
        "--tokenization has no effect with --ids.",
        "--overwrite has no effect without --output.",
    ]
    data = world.write_dataset(Path("data"), blocks=8)
    assert warnings(data, "--text-field", "a") == ["--text-field has no effect on a dataset."]


def test_a_least_score_of_zero_also_lists_only_scored_texts(score):
    write_lines(Path("a.jsonl"), [{"text": ""}, {"text": "a"}])
    listed = score("a.jsonl", "--min-score", 0, "--json").json["texts"]
    assert [text["name"] for text in listed] == ["a.jsonl:2"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_full_standard_output_is_named(tmp_path_factory, tmp_path, capsys, flags):
    (tmp_path / "a.txt").write_text(NATURAL)
    words = ["score", "--reward", world.trained(tmp_path_factory).output_dir, tmp_path / "a.txt"]
    full = io.TextIOWrapper(io.FileIO("/dev/full", "w"), write_through=True)
    with full, contextlib.redirect_stdout(full):
        assert app([*map(str, words), *flags], standalone_mode=False) == 1
    assert "error: standard output: No space left" in capsys.readouterr().err


def test_a_reward_for_answers_does_not_filter_texts_with_no_prompt(score, monkeypatch):
    def for_answers(*args, real=service.open_reward, **settings):
        reward, rows = real(*args, **settings), RowsRecord(kind="answers", end_ids=[0], pad_id=0)
        return replace(reward, card=reward.card.model_copy(update={"rows": rows}))

    monkeypatch.setattr(service, "open_reward", for_answers)
    assert "may mislead" in score(input=NATURAL).stderr
    assert "cannot filter" in score("--min-score", 0.5, input=NATURAL, status=1).stderr
