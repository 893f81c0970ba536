"""Records, folders and pipes, as `detect`, `tokenize` and `prepare` meet them."""

import csv
import gzip
import json
import os
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rewardcli.corpus.layout import corpora_at, corpus_at

CHAR = "data/shakespeare_char"
META = ("--meta-path", f"{CHAR}/meta.pkl")


@pytest.fixture
def stories(workspace):
    Path("c").mkdir()
    return Path(CHAR, "input.txt").read_text().split("\n\n")


def write(name, texts, field="text"):
    path, rows = Path(name), [{"id": i, field: text} for i, text in enumerate(texts)]
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("id", field), *enumerate(texts)])
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        path.write_bytes(gzip.compress(lines) if path.suffix == ".gz" else lines)
    return path


def tokens(cli, *words):
    result = cli("tokenize", *words, *META, "--output-dir", "t", "--overwrite", "--json").json
    return Path("t/train.bin").read_bytes(), Path("t/val.bin").read_bytes(), result["warnings"]


def test_a_folder_of_mixed_containers_is_read_whole(cli, stories):
    names = ["1.jsonl", "2.json.gz", "3.csv", "4.json", "5.parquet"]
    edges = [len(stories) * i // 5 for i in range(6)]
    for name, start, stop in zip(names, edges, edges[1:], strict=False):
        write(f"c/{name}", stories[start:stop])
    assert tokens(cli, "c") == tokens(cli, write("all.jsonl", stories))


def test_every_file_that_is_left_out_is_named(cli, stories):
    expected = tokens(cli, write("c/train-00000-of-00001.parquet", stories))[:2]
    write("c/test-00000-of-00001.jsonl", ["held out"])
    write("c/ratings.csv", ["good"], field="rating")
    Path("c/years.json").write_text("[1999, 2004]")
    Path("c/more").mkdir()
    for name in ("shard.pt", "README.md", ".hidden"):
        Path("c", name).write_text("x")
    *ids, warnings = tokens(cli, "c")
    assert tuple(ids) == expected
    for said in (warnings, cli("detect", "c", "--json").json["warnings"]):
        named = [name for line in said for name in line.rpartition(": ")[2][:-1].split(", ")]
        assert named == [
            "c/test-00000-of-00001.jsonl",
            "c/ratings.csv",
            "c/years.json",
            "c/more/",
            "c/shard.pt",
        ]


def test_a_corpus_named_like_a_side_file_is_read(stories):
    path = write("c/dataset_1.json", stories)
    assert corpus_at("c").train == (path,)


def test_files_beside_input_txt_are_named(stories):
    assert corpus_at(CHAR).warnings == corpus_at(CHAR, prefer_text=True).warnings == ()
    write(f"{CHAR}/extra.jsonl", ["a"])
    for prefer_text in (False, True):
        assert "extra.jsonl" in corpus_at(CHAR, prefer_text).warnings[0]


def test_a_folder_from_save_to_disk(cli, stories):
    datasets = pytest.importorskip("datasets")
    parts = {"train": stories[4:], "validation": stories[:3], "test": stories[3:4]}
    splits = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in parts.items()}
    datasets.DatasetDict(splits).save_to_disk("c", num_shards={"train": 2})
    datasets.load_from_disk("c/train").map(lambda row: {"text": "changed"})  # leaves a cache file
    *ids, warnings = tokens(cli, "c")
    plain = write("train.jsonl", parts["train"]), write("val.jsonl", parts["validation"])
    assert tuple(ids) == tokens(cli, *plain)[:2]
    assert "c/test/data-00000" in warnings[0] and "c/train/cache-" in warnings[1]
    assert tokens(cli, "c/train")[:2] == tokens(cli, plain[0])[:2]
    Path("c/train/data-00001-of-00002.arrow").unlink()
    assert "is not there" in cli("tokenize", "c", "--output-dir", "u", status=1).stderr


@pytest.mark.parametrize(
    ("name", "container"), [("a.csv", "CSV or TSV"), ("a.json", "JSON"), ("a.parquet", "Parquet")]
)
def test_detect_lists_the_fields_and_its_command_runs(cli, stories, name, container):
    path = write(name, stories, field="story")
    assert "['id', 'story']" in cli("prepare", "--data", path, *META, status=1).stderr
    found = cli("detect", path, *META, "--json").json
    assert (found["container"], found["fields"]) == (container, ["id", "story"])
    words = shlex.split(found["next_command"])[1:]
    cli(*words, "--max-blocks", 1, "--samples-per-chunk", 1)
    natural = Path("data/reward_dataset/train_natural.bin").read_bytes()
    assert natural and tokens(cli, write("b.jsonl", stories))[0].startswith(natural)


def test_a_table_of_numbers_is_not_a_corpus(cli, stories):
    Path("data/walk").mkdir()
    Path("data/walk/a.csv").write_text("x,y\n1.5,2\n3,4\n")
    assert corpora_at("data/walk") == []  # so `prepare` does not discover it
    assert "sensor streams" in cli("tokenize", "data/walk", "--output-dir", "t", status=1).stderr


def test_a_file_without_text_is_named(cli, stories):
    write("c/1.jsonl", stories)
    Path("c/2.csv").write_text("id,text\n")
    assert tokens(cli, "c")[2] == ["c/2.csv holds no text."]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize(
    "words",
    [
        "detect PIPE",
        f"detect {CHAR} --meta-path PIPE",
        "tokenize PIPE --output-dir t",
        "tokenize PIPE --tokenization char --output-dir t",
        f"tokenize {CHAR} --meta-path PIPE --output-dir t",
        "prepare --data PIPE",
        "prepare --train-bin PIPE --val-bin PIPE",
        f"prepare --data {CHAR} --meta-path PIPE",
        "validate-bins PIPE",
        f"validate-bins {CHAR} --meta-path PIPE",
    ],
)
@pytest.mark.parametrize("name", ["63", "a.csv", "a.bin"])
def test_a_pipe_is_refused_without_being_opened(cli, workspace, words, name):
    os.mkfifo(name)  # nothing writes to it, so opening it would block
    result = cli(*words.replace("PIPE", name).split(), status=1)
    assert f"{name} is a pipe" in result.stdout + result.stderr
