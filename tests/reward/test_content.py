"""By default, a reward learns whether an answer fits its question, and says what it cannot see."""

import json
import shutil
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from compare import writers
from reward import shop, world

import rewardcli
from rewardcli import hub, train_reward
from rewardcli.dataset.checks import RIGHT, exact, verdicts
from rewardcli.dataset.reader import open_dataset
from rewardcli.reward import advice, budget, plan
from rewardcli.reward.boundary import training
from rewardcli.reward.boundary.pool import NEGATIVE, SAMPLE, make_pool
from rewardcli.reward.store import open_reward

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory, cli):
    home = tmp_path_factory.mktemp("shop")
    flags = ["--data", shop.write_corpus(home / "shop.jsonl", 300), "--train-split", 0.7]
    flags += ["--prompt-field", "question", "--answer-field", "answer", "--samples-per-chunk", 2]
    cli(
        "prepare",
        *flags,
        "--model",
        shop.write_model(home / "model"),
        "--output-dir",
        home / "data",
    )
    return home


@pytest.fixture(scope="module")
def report(home, cli):
    return cli(
        "train", home / "data", "--epochs", 10, "--output-dir", home / "reward", "--json"
    ).json


@pytest.fixture
def train(home, cli, tmp_path):
    def run(*flags, data=home / "data", **expected):
        flags = [*flags, *["--epochs", 1] * ("--epochs" not in flags), "--overwrite"]
        flags += ["--output-dir", tmp_path / "reward"]
        return cli("train", data, *flags, **expected)

    return run


def test_with_no_flags_it_sees_displaced_and_edited_answers(home, report, cli):
    assert report["model"] == str(home / "model") and not report["warnings"]
    assert min(report["probes"].values()) > 0.85 and not report["unseen"]
    assert "near chance" not in report["conclusion"]
    again = cli("score", "--reward", home / "reward", home / "data", "--json").json
    assert again["probes"] == pytest.approx(report["probes"])


def test_an_answer_scores_more_after_its_own_question(home, report):
    problems = [shop.problem(seed) for seed in range(1000, 1040)]
    questions, answers = ([shop.encode(p[key]) for p in problems] for key in problems[0])
    scorer, starts = open_reward(home / "reward").scorer, np.array(list(map(len, questions)))
    own, other = (
        scorer.scores([np.r_[q, a, 0] for q, a in zip(asked, answers, strict=True)], starts=starts)
        for asked in (questions, questions[1:] + questions[:1])
    )
    assert np.mean(own > other) > 0.9 and own.mean() > other.mean() + 0.1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "./lost"}, "was not found"),
        ({"sha256": "0" * 64}, "has changed"),
        ({"name": "no-one/nothing", "revision": "0" * 40}, "Hugging Face cache"),
    ],
)
def test_a_model_that_is_not_at_hand_leaves_form_only(
    home, train, tmp_path, monkeypatch, change, cause
):
    def fetch(source, *words, original=hub.fetch, **more):
        assert source != "no-one/nothing"
        return original(source, *words, **more)

    monkeypatch.setattr(hub, "fetch", fetch)
    data = shutil.copytree(home / "data", tmp_path / "data")
    manifest = json.loads((data / "manifest.json").read_text())
    manifest["model"] |= change
    (data / "manifest.json").write_text(json.dumps(manifest))
    found = train("--json", data=data).json
    assert found["model"] is None
    assert any(cause in warning and "form only" in warning for warning in found["warnings"])


def test_a_large_model_reads_less_and_a_huge_one_must_be_named(home, train, cli, monkeypatch):
    monkeypatch.setattr(budget, "_FLOPS", 1e8)
    monkeypatch.setattr(budget, "_LEAST_DEFAULT_TOKENS", 1000)
    found = train("--json").json
    assert found["samples"]["val"] < 100 and "The base model read about" in found["notes"][-1]
    again = cli("score", "--reward", found["output_dir"], home / "data", "--json").json
    assert again["val_mse"] == pytest.approx(found["val_mse"], rel=1e-3)
    monkeypatch.setattr(budget, "_FLOPS", 1e6)
    assert "too large" in train().stderr
    assert train("--model", home / "model", "--json").json["samples"]["val"] > 170


@pytest.mark.parametrize("check", [None, "exact", exact])
def test_a_sample_that_passes_the_check_is_no_negative(home, cli, tmp_path, monkeypatch, check):
    pools = []
    monkeypatch.setattr(training, "make_pool", lambda job: pools.append(make_pool(job)) or pools[0])
    result = train_reward(home / "data", tmp_path, check=check, epochs=1)
    [pool], tokenizer = pools, open_reward(tmp_path).tokenizer()
    for kind in (SAMPLE, NEGATIVE):
        rows = zip(pool.rows[pool.kind == kind], pool.spans[pool.kind == kind], strict=True)
        texts = [tokenizer.decode(row[:stop]) for row, (_, _, stop) in rows]
        right = sum(text.endswith(f"A: {text[10]}{shop.END}") for text in texts)
        assert right == 0 < len(texts) if check else right > 5
    split = open_dataset(home / "data").split("val")
    val = split.read(0, split.samples)
    passed = np.sum(verdicts(exact, val, tokenizer, [0]) == RIGHT)
    assert result.samples["val"] == len(val) - passed * bool(check)
    if check == "exact":
        again = cli("score", "--reward", tmp_path, home / "data", "--json").json
        assert again["val_mse"] == pytest.approx(result.metrics.val_mse, rel=1e-3)


def test_a_check_needs_answers(dataset, train, tmp_path):
    assert "have no prompts" in train("--check", "exact", data=dataset, status=2).stderr
    assert not (tmp_path / "reward").exists()


@pytest.fixture
def clock(monkeypatch):
    """Each look at the time takes a tenth of a second, and each token that is read 1.5 ms."""

    class Clock:
        looks, tokens = count(1), world.tokens_read(monkeypatch)

        def monotonic(self):
            return next(self.looks) / 10 + 0.0015 * sum(self.tokens)

    monkeypatch.setattr("rewardcli.services.train.time", clock := Clock())
    monkeypatch.setattr(budget, "time", clock)
    monkeypatch.setattr(plan, "time", clock)
    return clock


def test_minutes_cut_the_reading_and_the_steps(train, clock):
    found = train("--minutes", 1, "--epochs", 1000, "--json").json
    assert 40 < found["seconds"] < 60 and "Raise --minutes" in found["notes"][-1]
    assert 20 < found["curve"]["steps"][-1] < found["curve"]["planned_steps"]


def test_too_few_minutes_are_refused_with_a_number_that_is_enough(train, clock, tmp_path):
    error = train("--minutes", 0.05, "--json", status=2).json["error"]
    assert not (tmp_path / "reward").exists()
    train("--minutes", error["hints"][0].split()[2])


def test_a_long_plan_names_the_flag_that_shortens_it(train, clock, monkeypatch):
    monkeypatch.setattr("rewardcli.services.train._LONG_SECONDS", 20)
    assert "To finish sooner, give --minutes." in train().stderr


def test_one_task_stands_for_the_whole_run(home, tmp_path):
    calls = []
    train_reward(home / "data", tmp_path, epochs=1, progress=lambda *call: calls.append(call))
    tasks, done, total = zip(*calls[calls.index(("Loading", 0, 0)) + 1 :], strict=True)
    assert set(tasks) == {"Training"} and len(set(total)) == 1
    assert list(done) == sorted(done) and done[0] < 0.1 * total[0] and done[-1] > 0.8 * total[0]


def test_the_conclusion_names_each_probe_that_is_weak_or_missing(trained):
    probes = {"displaced": 0.9, "edited": 0.52}
    metrics = replace(trained.metrics, win_rate=0.98, probes=probes, unseen=("edited",))
    assert advice.conclusion(metrics) == (
        "The reward prefers natural text to the model's samples (98%) and text from elsewhere "
        "(90%), but is near chance against a changed number or name (52%)."
    )
    assert trained.conclusion.endswith("was not tested on a changed number or name.")


def test_a_model_that_knows_the_training_text_by_heart_is_left_out(tmp_path):
    text, gpt = (
        writers.text_of(80, 1),
        writers.random_gpt(27, 32, width=32, hidden=64, spread=0.05, rotary_base=100.0),
    )
    ids = (writers.ids_of(part) for part in (text, writers.text_of(200, 2)))
    writers.write_meta(writers.write_bins(tmp_path / "words", *ids) / "meta.pkl", writers.ALPHABET)
    for name, steps in ("reciter", 300), ("fresh", 0):
        model = tmp_path / f"{name}.pt"
        torch.save(writers.checkpoint_of(writers.trained(gpt, text, steps)), model)
        config = rewardcli.RewardDataConfig(
            model, data_path=tmp_path / "words", output_dir=tmp_path / name, samples_per_chunk=1
        )
        result = world.train(rewardcli.prepare(config).output_dir, tmp_path / f"{name}-reward")
        assert (result.model is None) == ("would mislead" in str(result.notes)) == bool(steps)
