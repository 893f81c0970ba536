"""Training with a base model and a judge, on a corpus that only the judge knows well.

The corpus is drawn from the judge itself, and the base model is the judge with noise added.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint_of, random_gpt, write_bins, write_meta
from reward import world
from tokenizers import Tokenizer, decoders, models

from rewardcli import RewardDataConfig, build_tokenizer, load_reward, prepare, train_reward
from rewardcli.dataset.reader import open_dataset
from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import open_generator
from rewardcli.generation.request import Request
from rewardcli.models.loading import open_model
from rewardcli.reward import advice
from rewardcli.reward.budget import Budget
from rewardcli.reward.evaluation import within_budget
from rewardcli.reward.examples import load_examples, load_splits
from rewardcli.reward.judge import Judge, Translation
from rewardcli.reward.store import open_reward

pytestmark = pytest.mark.slow

N, IDS = 32, 128
ALPHABET = [chr(0x100 + i) for i in range(IDS)]


def drawn(model, count, first_key=0, **sampling):
    requests = [Request([key % IDS], N - 1, key) for key in range(first_key, first_key + count)]
    generator = open_generator(open_model(model), 0)
    rows = generator.generate(requests, Sampling(vocab_size=IDS, **sampling))
    return np.c_[[request.prompt for request in requests], rows]


def make(home, name, **settings):
    settings = {"data_path": home / "corpus", "samples_per_chunk": 1} | settings
    return prepare(
        RewardDataConfig(home / "base.pt", output_dir=home / name, **settings)
    ).output_dir


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("judged")
    sizes = {"rows": IDS, "context": N, "spread": 0.45, "layers": 1}
    gpt, noise = random_gpt(**sizes), random_gpt(**sizes, seed=1)
    torch.save(checkpoint_of(gpt), home / "judge.pt")
    for name in ("h.0.mlp.c_proj.weight", "h.0.attn.c_proj.weight"):
        gpt.weights[name].data.lerp_(noise.weights[name], 0.3)
    torch.save(checkpoint_of(gpt), home / "base.pt")
    rows = drawn(home / "judge.pt", 500)
    write_bins(home / "corpus", rows[:300].ravel(), rows[300:].ravel())
    write_meta(home / "corpus/meta.pkl", ALPHABET)
    make(home, "data")
    return home


@pytest.fixture(scope="module")
def judged(home, cli):
    flags = ["--judge", home / "judge.pt", "--output-dir", home / "reward", "--json"]
    return cli("train", home / "data", *flags).json


def test_a_judge_sees_what_counts_cannot(home, judged, cli):
    plain = cli(
        "train", home / "data", "--model", "none", "--epochs", 3, "--output-dir", home / "plain"
    )
    record = json.loads((home / "plain/reward.json").read_text())["training"]
    assert judged["val_mse"] < 0.045 < 0.06 < record["val_mse"]
    assert judged["win_rate"] > 0.88 and judged["better_command"] is None
    assert f"train {home / 'data'} --output-dir" in plain.stdout
    assert "Never tested on: greedy, temperature 0.4" in plain.stdout


def test_the_base_model_is_taken_from_the_manifest(home, judged):
    assert judged["model"] == str(home / "base.pt") and "which wrote" in judged["notes"][0]


def test_it_holds_against_every_sampler(judged):
    names = ["greedy", *(f"temperature {t}" for t in (0.4, 0.7, 1, 1.3)), "top-k 40"]
    assert list(judged["robustness"]) == names and judged["untested"] == []
    assert min(judged["robustness"].values()) > 0.75
    assert ["taken to use the dataset's ids" in warning for warning in judged["warnings"]] == [True]


def test_a_better_generator_that_is_blander_does_not_pass(home, judged):
    scorer = open_reward(home / "reward").scorer
    natural, bland = (drawn(home / "judge.pt", 100, 1000, temperature=t) for t in (1, 0.5))
    assert np.mean(scorer.scores(natural)[:, None] > scorer.scores(bland)) > 0.85


def test_the_folder_holds_all_that_scoring_needs(home, judged, cli, tmp_path):
    moved = shutil.copytree(home / "reward", tmp_path / "moved")
    assert (moved / "judge/ckpt.pt").read_bytes() == (home / "judge.pt").read_bytes()
    again = cli("score", "--reward", moved, home / "data", "--json").json
    for key in ("val_mse", "constant_mse", "boundary_error", "win_rate"):
        assert again[key] == pytest.approx(judged[key], rel=1e-3)
    shutil.copyfile(home / "base.pt", moved / "judge/ckpt.pt")
    assert "checksum differs" in cli("score", "--reward", moved, input="Ā", status=1).stderr


@pytest.mark.filterwarnings("ignore:.*learned nothing")
def test_half_precision_is_used_only_when_asked_for_or_trained_in(home, judged, tmp_path):
    def scores(folder, **settings):
        return np.array(load_reward(folder, **settings).score(texts))

    texts = open_dataset(home / "data").split("val").x.map()[:40].tolist()
    exact = scores(home / "reward", precision="float32")
    assert scores(home / "reward") == pytest.approx(exact, abs=1e-3)
    assert 1e-4 < np.abs(scores(home / "reward", precision="bfloat16") - exact).mean() < 0.03

    few = make(home, "few", max_blocks=100)
    train_reward(few, tmp_path, judge=home / "judge.pt", epochs=2, precision="bfloat16")
    assert (scores(tmp_path) == scores(tmp_path, precision="bfloat16")).all()
    assert (scores(tmp_path) != scores(tmp_path, precision="float32")).any()


def test_a_precision_with_no_model_to_run_is_a_warning(trained, cli):
    flags = ["--reward", trained.output_dir, "--precision", "bfloat16"]
    assert "--precision has no effect" in cli("score", *flags, input="the king").stderr


def test_the_judge_reads_only_its_budget(home, cli, tmp_path, monkeypatch):
    counts = world.tokens_read(monkeypatch)
    monkeypatch.setattr("rewardcli.reward.plan._TIMED_TOKENS", [N])
    flags = ["--judge", home / "judge.pt", "--judge-tokens", 6000, "--epochs", 1, "--json"]
    report = cli("train", home / "data", *flags, "--output-dir", tmp_path).json
    assert report["samples"]["train"] == 300 and 55 < report["samples"]["val"] < 70
    assert 6000 < sum(counts) / 2 < 2 * 6000 and "Raise --judge-tokens" in report["notes"][-1]
    again = cli("score", "--reward", tmp_path, home / "data", "--json").json
    assert again["val_mse"] == pytest.approx(report["val_mse"], rel=1e-3)


def test_a_hub_judge_with_another_tokenizer_is_named_and_not_copied(cli, tmp_path):
    name, data = "distilbert/distilgpt2", world.write_dataset(tmp_path / "data", blocks=6, n=8)
    flags = ["--judge", name, "--epochs", 1, "--output-dir", tmp_path / "reward"]
    assert "add --model" in cli("train", data, *flags).stderr
    card, model = json.loads((tmp_path / "reward/reward.json").read_text()), open_model(name)
    assert (card["judge"]["name"], card["judge"]["revision"]) == (name, model.revision)
    assert card["judge"]["sha256"] == model.sha256()
    assert {Path(file).parts[0] for file in card["files"]} == {
        *("reward.safetensors", "tokenizer", "judge_tokenizer", "metrics.jsonl"),
        "calibration.safetensors",
    }
    [judged] = open_reward(tmp_path / "reward").models.judge([world.encode("the old king")])
    assert np.flatnonzero(judged[:, 0]).tolist() == [6, 11]


def test_a_judge_whose_tokenizer_is_not_known_is_refused(dataset, cli, tmp_path):
    judge = world.write_checkpoint(tmp_path / "judge.pt", rows=500)
    flags = ["--judge", judge, "--output-dir", tmp_path / "reward"]
    assert "nothing names its own" in cli("train", dataset, *flags, status=1).stderr
    assert not (tmp_path / "reward").exists()


def test_datasets_of_one_corpus_share_their_blocks(home, cli, tmp_path):
    cold = make(home, "cold", temperature=0.5, max_blocks=100)
    examples = load_examples([open_dataset(d) for d in (home / "data", cold)], "train", 10**6)
    samples, natural = examples.samples, examples.natural
    assert (len(samples), examples.blocks, examples.origin.sum()) == (400, 300, 100)
    assert (natural.ids == open_dataset(home / "data").split("train").natural.map()).all()
    assert (samples.ids == natural.ids[samples.block])[~samples.is_sampled].all()
    flags = ["--model", "none", "--epochs", 1, "--output-dir", tmp_path, "--json"]
    report = cli("train", home / "data", cold, *flags).json
    assert list(report["robustness"]) == ["temperature 1", "temperature 0.5"]
    assert report["samples"] == {"train": 400, "val": 300}


def test_a_budget_leaves_out_samples_before_blocks_and_keeps_every_dataset(home):
    hot = make(home, "hot", temperature=1.5, samples_per_chunk=3)
    val = load_examples([open_dataset(d) for d in (hot, home / "data")], "val", 10**6)
    kept = within_budget(val, None, Budget(2 * 100 * 2 * N, judge_tokens=1))
    assert 95 < kept.blocks < 105 and set(np.bincount(kept.samples.block)) == {2}
    assert np.mean(kept.origin) == pytest.approx(0.25, abs=0.02)


def test_text_that_another_dataset_validates_on_is_not_trained_on(home):
    cuts = {"early": 0.503, "late": 0.9}  # the blocks of the two do not line up after the cut
    corpus = home / "corpus/train.bin"
    folders = [make(home, name, data_path=corpus, train_split=cut) for name, cut in cuts.items()]
    datasets = list(map(open_dataset, folders))
    train, kept = load_examples(datasets, "train", 10**6), load_splits(datasets, 10**6).train
    assert (train.blocks, kept.blocks) == (270, 151)
    assert kept.natural.offset.max() < 0.503 * 300 * N


def test_datasets_that_validate_on_all_of_each_others_text_are_refused(home, cli, tmp_path):
    write_bins(
        tmp_path / "swapped",
        *(np.fromfile(home / f"corpus/{s}.bin", "<u2") for s in ("val", "train")),
    )
    write_meta(tmp_path / "swapped/meta.pkl", ALPHABET)
    swapped = make(home, "swapped", data_path=tmp_path / "swapped")
    result = cli("train", home / "data", swapped, "--output-dir", tmp_path / "reward", status=1)
    assert "500 of the 500 train blocks are validation text" in result.stderr


@pytest.mark.parametrize(
    ("other", "message"), [({"n": 16}, "one --block-size"), ({}, "different tokenizers")]
)
def test_datasets_that_do_not_belong_together_are_refused(home, cli, tmp_path, other, message):
    data = world.write_dataset(tmp_path / "data", **other)
    flags = ["--output-dir", tmp_path / "reward"]
    assert message in cli("train", home / "data", data, *flags, status=1).stderr


@pytest.mark.parametrize(("lacking", "count"), [("", 0), ("e", 1), ("".join(world.ALPHABET), 1)])
def test_a_judge_that_loses_text_is_a_warning(dataset, tmp_path, lacking, count):
    tokens = ["#", *(character for character in world.ALPHABET if character not in lacking)]
    theirs = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    theirs.decoder = decoders.Fuse()
    theirs.save(str(tmp_path / "tokenizer.json"))
    lossy = build_tokenizer("hf", path=str(tmp_path / "tokenizer.json"), allow_unknown=True)
    judge = Judge(None, Translation(world.TOKENIZER, lossy))
    natural = load_examples([open_dataset(dataset)], "train", 10**6).natural
    assert len(advice.misreadings(judge, natural)) == count
    assert judge.tokens_per_id(natural) > 0  # budgets are divided by it


def test_a_sampler_that_the_reward_loses_to_is_a_warning(trained):
    [warning] = advice.weaknesses(trained.metrics, {"greedy": 0.59, "top-k 40": 0.6})
    assert "greedy" in warning and "59%" in warning


@pytest.mark.parametrize(
    ("generator", "judge"),
    [
        ("distilbert/distilgpt2", "gpt2"),
        ("openai-community/gpt2", "gpt2-large"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-1.7B"),
        ("out-shakespeare-char/ckpt.pt", "gpt2"),
    ],
)
def test_the_suggested_judge_is_stronger_than_the_generator(generator, judge):
    assert advice.fitting_judge(generator).split("/")[1] == judge
