"""What a release offered keeps working. The fixtures are frozen, and so are these figures."""

import inspect
import json
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
import typer
from quality.synthetic import checks

import rewardcli
from rewardcli.cli.app import app
from rewardcli.models.decoders.compiled.simd import HAS_INT16

INTERFACE = json.loads((Path(__file__).parents[1] / "fixtures/interface.json").read_text())


@pytest.mark.parametrize("name", INTERFACE["flags"])
def test_no_flag_is_lost(name):
    command = typer.main.get_command(app).commands[name]
    assert set(INTERFACE["flags"][name]) <= {flag for p in command.params for flag in p.opts}


@pytest.mark.parametrize("name", INTERFACE["python"])
def test_every_old_call_still_binds(name):
    was, signature = INTERFACE["python"][name], inspect.signature(attrgetter(name)(rewardcli))
    assert list(signature.parameters)[: len(was["positional"])] == was["positional"]
    assert set(was["keyword"]) <= signature.parameters.keys()  # `**settings` would bind anything
    signature.bind(*was["positional"], **dict.fromkeys(was["keyword"]))
    signature.bind(*was["positional"][: was["required"]], **dict.fromkeys(was.get("needs", [])))


def test_a_stored_reward_model_gives_the_same_scores(cli, fixtures):
    texts = {
        "the old king loves gold. my poor fool seeks wine.": 0.9832,
        "the old king loveeksery wilds gole. fo": 0.4571,
    }
    for text, expected in texts.items():
        scored = cli("score", "--reward", fixtures / "reward_v1", "--json", input=text)
        assert scored.json["scores"] == pytest.approx([expected], abs=2e-3)
    assert cli("detect", fixtures / "reward_v1", "--json").json["vocab_size"] == 29


def test_an_unfinished_run_is_continued(cli, fixtures, workspace):
    folder = shutil.copytree(fixtures / "unfinished_v1", workspace / "data/reward_dataset")
    done = (folder / ".rewardcli-work/train_x.bin").read_bytes()
    hint = cli("inspect", folder, "--json", status=1).json["error"]["hints"][0]
    assert hint.endswith(": rewardcli prepare --samples-per-chunk 2 --max-blocks 4")
    report = cli("prepare", "--max-blocks", 4, "--samples-per-chunk", 2, "--json").json
    assert report["resumed_samples"] == 8
    assert done and (folder / "train_x.bin").read_bytes().startswith(done)
    assert checks(folder)["prefixes"].status == "pass"


def test_a_dataset_and_an_unfinished_run_keep_their_budget_and_arithmetic(cli, fixtures, workspace):
    def flags(name):
        folder = shutil.copytree(fixtures / name, workspace / name)
        return "--minutes", 1, "--output-dir", folder, "--json"

    stored = cli("prepare", *flags("dataset_v2_minutes")).json
    assert (stored["up_to_date"], stored["products"]) == (True, "int16")
    assert stored["samples"] == {"train": 82, "val": 20}
    assert checks(workspace / "dataset_v2_minutes")["checksums"].status == "pass"
    resumed = cli("prepare", *flags("unfinished_v1_minutes")).json
    assert (resumed["samples"], resumed["resumed_samples"]) == ({"train": 85, "val": 21}, 85)
    assert (resumed["products"] == "int16") == HAS_INT16


@pytest.mark.slow
def test_a_tuned_model_is_recognised_and_an_unfinished_one_continued(fixtures, tmp_path):
    root = shutil.copytree(fixtures / "tune_v1", tmp_path / "tune")
    settings = {
        "rounds": 2,
        "steps": 20,
        "batch_tokens": 128,
        "learning_rate": 0.01,
        "temperature": 0,
    }

    def tune(name):
        return rewardcli.tune(root / "base", root / "data/words", root / name, **settings)

    stored = tune("finished")
    assert (stored.up_to_date, stored.verdict, stored.kept_round) == (True, "better", 1)
    resumed = tune("unfinished")
    assert (resumed.resumed_rounds, len(resumed.rounds), resumed.kept_round) == (1, 2, 1)
    assert resumed.rounds[0].weights_sha256 == stored.rounds[0].weights_sha256
    assert (resumed.rounds[1].parent, resumed.rounds[1].reward_weight) == (1, 1)
    assert tune("unfinished").up_to_date


@pytest.mark.slow
def test_a_distilled_model_is_recognised_and_an_unfinished_one_continued(fixtures, tmp_path):
    root, old = shutil.copytree(fixtures / "tune_v2", tmp_path / "tune"), fixtures / "tune_v1"
    settings = {"rounds": 3, "steps": 8, "batch_tokens": 128, "learning_rate": 2e-5}
    settings |= {"max_tokens": 8, "keep": "best", "judge": old / "finished"}

    def tune(name):
        return rewardcli.tune(old / "base", old / "data/words", root / name, **settings)

    stored, resumed = tune("finished"), tune("unfinished")
    assert (stored.up_to_date, stored.kept_round) == (True, 3)
    assert (resumed.resumed_rounds, resumed.kept_round) == (2, 3)
    assert [r.judge_weight for r in resumed.rounds] == [0, 0.15, 0.15]
    assert resumed.rounds[1].weights_sha256 == stored.rounds[1].weights_sha256
    ours, theirs = (run.rounds[2].measures["val_loss"] for run in (resumed, stored))
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_an_unfinished_run_of_answers_keeps_the_splits_that_it_began_with(
    cli, fixtures, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(fixtures / "unfinished_v1_answers", tmp_path / "project"))
    flags = ["--model", "model", "--data", "qa.jsonl", "--prompt-field", "q", "--answer-field", "a"]
    flags += ["--samples-per-chunk", 1, "--json", "--output-dir"]
    report = cli("prepare", *flags, "dataset").json
    assert (report["blocks"], report["resumed_samples"]) == ({"train": 27, "val": 2}, 27)
    assert checks(Path("dataset"))["leakage"].figures["shared_prompts"] == 2
    cli("prepare", *flags, "new")
    assert checks(Path("new"))["leakage"].figures["rows"] == 0


def test_an_unfinished_run_keeps_to_the_fields_that_it_read(cli, fixtures, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(fixtures / "unfinished_v1_answers", tmp_path / "project"))
    flags = ["--model", "model", "--data", "qa.jsonl", "--prompt-field", "q", "--answer-field", "a"]
    flags += ["--samples-per-chunk", 1, "--json", "--output-dir", "dataset"]
    text = Path("qa.jsonl").read_text().replace('{"q"', '{"system": "ae", "label": false, "q"')
    Path("qa.jsonl").write_text(text.replace('"a": "', '"a": "ys '))
    assert "release 0.2" in cli("prepare", *flags, status=1).json["error"]["hints"][1]
    Path("qa.jsonl").write_text(text)
    assert cli("prepare", *flags).json["resumed_samples"] == 27
