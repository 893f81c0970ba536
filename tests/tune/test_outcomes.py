"""What `tune` hands back: a better model, or else the base model."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from compare.writers import ALPHABET, ids_of, scaled, trained
from helpers import snapshot, write_bins, write_meta

import rewardcli
from rewardcli.generation.generator import Generator
from rewardcli.models.loading import open_base_model
from rewardcli.quality.estimates import GROUPS, Estimate
from rewardcli.services.demo import lay_out
from rewardcli.services.tune import referee, rounds

pytestmark = pytest.mark.slow

FAST = {"learning_rate": 3e-3, "batch_tokens": 256}


def weights(model):
    return open_base_model(model).weights


def is_same(a, b):
    return all(torch.equal(weights(a)[name], weight) for name, weight in weights(b).items())


def test_greedy_samples_gain_far_more_variety_than_from_plain_fine_tuning(tmp_path):
    config = lay_out(tmp_path / "demo")
    before = snapshot(tmp_path / "demo")
    settings = {"temperature": 0, "rounds": 1, "batch_tokens": 384}
    tuned, control = (
        rewardcli.tune(
            config.model_path, config.data_path, tmp_path / name, reward_weight=w, **settings
        )
        for name, w in (("tuned", 1), ("control", 0))
    )
    assert (tuned.verdict, snapshot(tmp_path / "demo")) == ("better", before)
    ours, theirs = tuned.rounds[0], control.rounds[0]
    assert ours.measures["distinct_words"] > 1.5 * theirs.measures["distinct_words"]
    assert ours.measures["val_loss"] < tuned.base_measures["val_loss"]
    assert ours.samples > theirs.samples == 0


def test_the_verdict_is_the_one_that_compare_gives(words, weak, tmp_path):
    result = rewardcli.tune(weak, words.data, tmp_path, rounds=2, reward_weight=0, **FAST)
    report = rewardcli.compare(weak, tmp_path, data=words.data)
    assert result.verdict == report.models[1].verdict == "better"
    assert result.comparison.models[1].measures == report.models[1].measures

    record = json.loads((tmp_path / "tune.json").read_text())
    assert record["identity"]["model"] == open_base_model(weak).sha256()
    first, second = record["result"]["rounds"]
    assert (first["parent"], second["parent"], result.kept_round) == (0, 1, 2)
    written = open_base_model(tmp_path).trainable().snapshot()
    assert first["weights_sha256"] != second["weights_sha256"] == rounds.sha256_of(written)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if "corpus_loss" in line] == list(range(1, 129))
    assert [line["step"] for line in lines if "held_out/val_loss" in line] == [64, 128]


@pytest.fixture
def gameable(monkeypatch):
    """A reward that knows natural text, and in a sample likes nothing but the letter e."""

    def refresh(self, lot, rng):
        evidence = np.where(lot.ids == ALPHABET.index("e"), 0.0, -5.0)
        evidence[0] = 1
        return evidence * lot.is_new

    monkeypatch.setattr("rewardcli.reward.boundary.online.OnlineReward.refresh", refresh)


def test_a_gameable_reward_ends_with_a_model_that_is_not_worse(words, good, tmp_path, gameable):
    result = rewardcli.tune(good, words.data, tmp_path, rounds=3, reward_weight=60, **FAST)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert lines[63]["reward"] > lines[0]["reward"] + 1  # it was gamed
    assert [(r.verdict, r.outcome, r.parent) for r in result.rounds] == [("worse", "undone", 0)] * 3
    assert [r.reward_weight for r in result.rounds] == pytest.approx([60, 36, 21.6])
    assert (result.verdict, result.kept_round) == ("worse", 0) and is_same(tmp_path, good)


def test_a_worse_model_that_gets_past_the_checks_is_not_handed_back(
    cli, words, good, tmp_path, gameable, monkeypatch
):
    monkeypatch.setattr(referee.Referee, "has_fallen", lambda *_: False)
    flags = "--rounds 1 --reward-weight 60 --learning-rate 3e-3 --batch-tokens 256"
    command = "tune", "--model", good, "--data", words.data, "--output-dir", tmp_path
    shown = cli(*command, *flags.split(), columns=300).stdout
    assert "Verdict: worse." in shown and is_same(tmp_path, good)
    assert "holds the base model's weights" in shown.splitlines()[-1]
    assert cli(*command, *flags.split(), "--strict", "--json", status=1).json["best_round"] == 1


@pytest.mark.parametrize("keep, kept", [("auto", 1), ("best", 1), ("last", 2)])
def test_keep_chooses_the_round(cli, words, weak, tmp_path, monkeypatch, keep, kept):
    def step(self, natural, flagged, rate, weight, real=rounds.Learner.step):
        steps.append(rate)
        return real(self, natural, flagged, 0.3 if len(steps) > 48 else rate, weight)

    steps = []
    monkeypatch.setattr(rounds.Learner, "step", step)
    flags = f"--keep {keep} --strict --rounds 2 --steps 48 --learning-rate 3e-3 --batch-tokens 256"
    command = "tune", "--model", weak, "--data", words.data, "--output-dir", tmp_path
    report = cli(*command, *flags.split(), "--max-tokens", 12, "--json").json
    assert (report["kept_round"], report["verdict"]) == (kept, ["better", "worse"][kept - 1])
    written = rounds.sha256_of(open_base_model(tmp_path).trainable().snapshot())
    assert written == report["rounds"][kept - 1]["weights_sha256"]


@pytest.mark.parametrize("keep, kept", [("auto", 0), ("best", 1)])
def test_a_round_that_changes_nothing_is_written_only_on_request(words, good, tmp_path, keep, kept):
    result = rewardcli.tune(good, words.data, tmp_path, keep=keep, rounds=1, steps=1)
    assert (result.verdict, result.kept_round) == ("same", kept)
    assert is_same(tmp_path, good) == (not kept)


def test_a_trade_off_is_written_with_the_temperature_that_suits_it(
    words, weak, tmp_path, monkeypatch
):
    base = words.save("too sharp", scaled(words.good, 2))
    undone = open_base_model(words.save("as it was", words.good)).trainable().snapshot()

    def step(self, *_):
        self.average = undone
        return {}

    monkeypatch.setattr(rounds.Learner, "step", step)
    result = rewardcli.tune(base, words.data, tmp_path, rounds=1, steps=1, temperature=1.7)
    assert (result.verdict, result.kept_round) == ("trade-off", 1)
    flag, value = result.generate_flags[:2]
    assert (flag, float(value)) == ("--temperature", pytest.approx(0.85, abs=0.07))


@pytest.mark.parametrize(
    "model, temperature, rate, weights, why",
    [
        ("weak", 0, 3e-3, [0, 0], "still falling"),
        ("good", 0, 1e-6, [0, 1], "stopped falling, and the samples loop"),
        ("good", 1, 1e-6, [0, 0], "no fault"),
    ],
)
def test_the_reward_is_added_only_to_mend_a_fault_once_the_loss_stops_falling(
    cli, words, request, tmp_path, quick_reward, model, temperature, rate, weights, why
):
    command = ["tune", "--model", request.getfixturevalue(model), "--data", words.data]
    command += ["--output-dir", tmp_path, "--rounds=2", "--steps=16", "--batch-tokens=256"]
    command += ["--temperature", temperature, "--learning-rate", rate]
    assert why in cli(*command, columns=300).stdout
    done = cli(*command, "--json").json["rounds"]
    assert [r["reward_weight"] for r in done] == weights == [bool(r["samples"]) for r in done]


def test_the_reward_may_not_cost_what_plain_tuning_gained(words, weak, tmp_path, monkeypatch):
    def step(self, natural, flagged, rate, weight, real=rounds.Learner.step):
        figures = real(self, natural, None, rate, 0)
        if weight:  # half of the way back to the base model
            self.average = [a.lerp(b, 0.5) for a, b in zip(self.average, base, strict=True)]
        return figures

    base = open_base_model(weak).trainable().snapshot()
    monkeypatch.setattr(rounds.Learner, "step", step)
    monkeypatch.setattr(rounds.Tuner, "_choose", lambda self: rounds.Update("", len(self.rounds)))
    monkeypatch.setattr(rounds.Tuner, "_flag", lambda _, steps, rng: ([None] * steps, {}))
    monkeypatch.setattr(referee.Referee, "has_fallen", lambda *_: False)
    result = rewardcli.tune(weak, words.data, tmp_path, rounds=2, steps=32, **FAST)
    assert result.rounds[1].measures["val_loss"] < result.base_measures["val_loss"]
    assert [r.outcome for r in result.rounds] == ["best", "undone"]


def test_most_of_a_round_is_kept_if_the_whole_only_costs_validation_loss(
    cli, words, weak, tmp_path, monkeypatch
):
    def measure(self, weights, stream=0, real=referee.Referee.measure):
        measured = real(self, weights, stream)
        if stream != 1:  # only the best round, on the validation split
            return measured
        whole.extend(weights)
        bits = tuple(estimate - Estimate.exact(-5) for estimate in measured.loss.bits)
        return replace(measured, loss=replace(measured.loss, bits=bits))

    whole = []
    monkeypatch.setattr(referee.Referee, "measure", measure)
    words_of = ["tune", "--model", weak, "--data", words.data, "--output-dir", tmp_path]
    words_of += ["--rounds=2", "--reward-weight=0", "--learning-rate=3e-3", "--batch-tokens=256"]
    assert "85% of round 2's change" in cli(*words_of, columns=300).stdout
    result = cli(*words_of, "--json").json
    assert (result["verdict"], result["kept_round"], result["kept_share"]) == ("better", 2, 0.85)
    assert [model["verdict"] for model in result["comparison"]["models"][1:]] == ["worse", "better"]
    base, written = (open_base_model(path).trainable().snapshot() for path in (weak, tmp_path))
    expected = [0.15 * a + 0.85 * b for a, b in zip(base, whole, strict=True)]
    torch.testing.assert_close(written, expected)


@pytest.mark.parametrize(("errors", "kept"), [(1, 2), (2, 1)])
def test_a_fault_that_more_prompts_would_confirm_outweighs_a_larger_lead(
    words, weak, tmp_path, monkeypatch, errors, kept
):
    def matched(self, weights, stream=0, *rest, real=referee.Referee.matched):
        checks.append(measured := real(self, weights, stream, *rest))
        if len(checks) == 2:  # two margins more than the base model, with that many errors
            noise = np.resize([1, -1], GROUPS) * 0.02 / errors / (GROUPS - 1) ** 0.5
            base = self.baseline.base.estimates["copied"].values
            measured.samples.estimates["copied"] = Estimate(base + 0.02 + np.append(0, noise))
        return measured

    checks = []
    monkeypatch.setattr(referee.Referee, "matched", matched)
    monkeypatch.setattr(rounds.Tuner, "_flag", lambda _, steps, rng: ([None] * steps, {}))
    result = rewardcli.tune(weak, words.data, tmp_path, rounds=2, reward_weight=1, **FAST)
    assert [finished.verdict for finished in result.rounds] == ["better", "better"]
    assert result.kept_round == kept


def test_a_bad_round_goes_back_to_the_best_one_and_not_to_the_base(
    words, weak, tmp_path, monkeypatch
):
    def step(self, natural, flagged, rate, weight, real=rounds.Learner.step):
        steps.append(rate)
        return real(self, natural, flagged, 0.3 if len(steps) in range(65, 129) else rate, weight)

    steps = []
    monkeypatch.setattr(rounds.Learner, "step", step)
    result = rewardcli.tune(weak, words.data, tmp_path, rounds=3, reward_weight=0, **FAST)
    assert [(r.outcome, r.parent) for r in result.rounds] == [
        ("best", 0),
        ("undone", 1),
        ("best", 1),
    ]
    losses = [r.measures["val_loss"] for r in result.rounds]
    assert losses[2] < losses[0] < losses[1]


def test_forgetting_text_that_was_known_by_heart_does_not_undo_a_round(
    words, tmp_path, monkeypatch
):
    train = words.train[:4500]
    data = write_bins(tmp_path / "data", ids_of(train), ids_of(words.val))
    write_meta(data / "meta.pkl", ALPHABET)
    held_out = train[1728:2240] + train[3968:]
    model = words.save("by-heart", trained(words.good, train + 3 * held_out, 400))

    def first_round(name):
        settings = {"rounds": 1, "reward_weight": 0, "learning_rate": 4.5e-4, "batch_tokens": 256}
        result = rewardcli.tune(model, data, tmp_path / name, **settings)
        assert result.rounds[0].measures["val_loss"] > 1.01 * result.base_measures["val_loss"]
        return result.rounds[0].outcome

    assert first_round("excused") != "undone"
    monkeypatch.setattr(referee, "_FORGETTING", 0)
    assert first_round("strict") == "undone"


@pytest.fixture
def timed(monkeypatch):
    """Sets a clock that only steps and the model's tokens move."""
    now = [0.0]

    def costing(owner, name, seconds):
        real = getattr(owner, name)

        def slow(*arguments):
            now[0] += seconds(*arguments)
            return real(*arguments)

        monkeypatch.setattr(owner, name, slow)

    def set_costs(step, token):
        def writing(_, requests, *rest):
            return token * sum(len(one.prompt) + 3 * one.limit for one in requests)

        costing(rounds.Learner, "step", lambda *_: step)
        costing(Generator, "read", lambda _, rows: token * sum(map(len, rows)))
        costing(Generator, "generate", writing)

    clock = type("Clock", (), {"monotonic": lambda: now[0]})
    monkeypatch.setattr("rewardcli.services.tune.budget.time", clock)
    return set_costs


@pytest.mark.parametrize(
    "minutes, step, token, samples",
    [(1, 0.5, 1e-4, True), (2, 1, 1e-3, True), (10, 5, 0.015, False)],
)
def test_a_run_ends_on_time_and_trains_for_most_of_it(
    words, weak, tmp_path, timed, minutes, step, token, samples
):
    timed(step, token)
    result = rewardcli.tune(weak, words.data, tmp_path, minutes=minutes, batch_tokens=128)
    assert result.seconds == pytest.approx(60 * minutes, rel=0.1)
    training = sum(r.training_seconds for r in result.rounds)
    assert training == pytest.approx(step * sum(r.steps for r in result.rounds))
    assert training > 30 * minutes and ("detector" in result.rounds[0].measures) == samples


def test_too_little_time_is_refused_with_the_minutes_that_are_enough(words, weak, tmp_path, timed):
    timed(2, 0.01)
    with pytest.raises(rewardcli.ConfigurationError, match="too short") as error:
        rewardcli.tune(weak, words.data, tmp_path / "out", minutes=1)
    assert not (tmp_path / "out").exists()
    minutes = int(re.search(r"\d+", error.value.hints[0])[0])
    result = rewardcli.tune(weak, words.data, tmp_path / "out", minutes=minutes, batch_tokens=128)
    assert result.seconds < 66 * minutes
    assert sum(r.training_seconds for r in result.rounds) > 30 * minutes


@pytest.mark.parametrize("reward_weight", [0, 1])
def test_a_round_that_overflows_is_undone(words, weak, tmp_path, cli, quick_reward, reward_weight):
    flags = [
        "--learning-rate",
        1e30,
        "--reward-weight",
        reward_weight,
        "--rounds",
        2,
        "--steps",
        20,
    ]
    flags += ["--model", weak, "--data", words.data, "--temperature", 0, "--output-dir", tmp_path]
    assert "not finite" in cli("tune", *flags).stdout
    report = cli("tune", *flags, "--json").json
    assert [(r["outcome"], r["parent"]) for r in report["rounds"]] == [("undone", 0)] * 2
    assert is_same(tmp_path, weak)


def test_weights_that_overflow_only_in_the_check_are_undone(words, weak, tmp_path):
    result = rewardcli.tune(
        weak, words.data, tmp_path, rounds=1, steps=1, reward_weight=0, learning_rate=1e30
    )
    assert (result.rounds[0].steps, result.rounds[0].outcome) == (1, "undone")
    assert "NaN or infinity" in result.rounds[0].reason


def test_a_reward_at_chance_does_not_move_the_model(words, weak, tmp_path, monkeypatch):
    def refresh(self, lot, rng):
        return np.stack([-lot.is_new[0].astype(float), -lot.is_new[1].astype(float)])

    monkeypatch.setattr("rewardcli.reward.boundary.online.OnlineReward.refresh", refresh)
    settings = {"rounds": 1, "steps": 4, "temperature": 0} | FAST
    paid, plain = (
        rewardcli.tune(weak, words.data, tmp_path / str(w), reward_weight=w, **settings).rounds[0]
        for w in (1, 0)
    )
    assert paid.weights_sha256 == plain.weights_sha256
