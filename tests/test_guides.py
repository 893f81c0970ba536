"""The three guides as they are printed, but with tiny models, and a few steps for minutes."""

import json
import re
import shlex
from pathlib import Path

import pytest
from compare.writers import text_of, with_tokenizer
from reward import shop, world
from test_docs import text_of as page_of

pytestmark = pytest.mark.slow

GPT2S = {"distilbert/distilgpt2": "tiny", "openai-community/gpt2": "tiny"}


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Runs a part of a page. Returns what each command printed, and the programs' variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def run(text, changes):
        for old, new in {"\\\n": "", **changes}.items():
            assert old in text or old == "\\\n"
            text = text.replace(old, new)
        printed, names = [], {}
        for language, block in re.findall("```(sh|python)\n(.*?)```", text, re.DOTALL):
            if language == "python":
                exec(block, names)
            else:
                printed += [cli(*shlex.split(line)[1:]).stdout for line in block.splitlines()]
        return printed, names

    return run


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def read_lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def parts_of_the_first_guide():
    return page_of("docs/reward_model_training_infrastructure.md").split("## The other way")


def test_from_nanogpts_files_to_a_better_model(cli, follow, monkeypatch):
    cli("demo", "--json")
    monkeypatch.chdir("demo")
    changes = {
        "rewardcli prepare\n": "rewardcli prepare --samples-per-chunk 2\n",
        "rewardcli train\n": "rewardcli train --model none --epochs 8\n",
        "--minutes 2": "--rounds 1 --steps 16 --batch-tokens 256",
    }
    printed, _ = follow(parts_of_the_first_guide()[0], changes)
    detected, _, inspected, trained, steered, compared, _, written, verdict = printed
    assert "char" in detected and "You can train on this" in inspected
    assert "prefers natural text" in trained and "steered by out-reward" in compared
    assert "ROMEO:" in steered and "ROMEO:" in written and "B: " in verdict
    assert json.loads(Path("out-tuned/tune.json").read_text())["result"]["rounds"]


def test_grpo_against_a_frozen_reward(follow):
    corpus = text_of(9000, 3)
    with_tokenizer(Path("tiny"), "gpt2", corpus, n_positions=96)
    Path("corpus.txt").write_text(corpus)
    changes = GPT2S | {"--max-blocks 500": "--max-blocks 16", "max_steps=200": "max_steps=2"}
    printed, _ = follow(parts_of_the_first_guide()[1], changes)
    assert "B: same." in printed[-1]


def test_from_questions_and_answers_to_best_of_n(follow):
    problems = [shop.problem(seed) for seed in range(200)]
    write_lines("problems.jsonl", problems)
    Path("asks.txt").write_text("shop 123: 4 pens?\nshop 456: 7 figs?\n")
    text = " ".join(one["question"] + one["answer"] for one in problems)
    with_tokenizer(Path("tiny"), "llama", f"{text} user assistant", max_position_embeddings=96)
    changes = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": "tiny",
        "answer --minutes 10": "answer --samples-per-chunk 2",
        "max_steps=200": "max_steps=2",
        "count=4": "count=4, max_tokens=12",
        "math --minutes 10": "math --epochs 8",
        "--best-of 4": "--best-of 4 --max-tokens 12",
    }
    printed, names = follow(page_of("docs/answers.md"), changes)
    # The random model writes junk, whose cost as a break must not drown what the reward learned.
    assert "learned nothing" not in printed[-2]
    assert {"displaced", "edited"} <= {p["negative"] for p in read_lines("data/pairs/train.jsonl")}
    assert names["trainer"].state.global_step == 2 and len(names["best"]) == 2
    assert [0 <= record["score"] <= 1 for record in read_lines("answers.jsonl")] == [True] * 2


def test_filtering_a_pile_of_text(follow):
    natural = [{"text": world.prose(90, seed), "is_human": 1} for seed in range(460)]
    backwards = [{"text": one["text"][::-1], "is_human": 0} for one in natural[:60]]
    write_lines("trusted.jsonl", natural[:400])
    for name in ("crawl.jsonl", "labelled.jsonl"):
        write_lines(name, natural[400:] + backwards)
    pair = {"prompt": "the king", "chosen": natural[-1]["text"], "rejected": backwards[0]["text"]}
    write_lines("preferences.jsonl", [pair])
    with_tokenizer(Path("tiny"), "gpt2", world.prose(9000, 0))
    changes = GPT2S | {"--minutes 3": "--samples-per-chunk 1", "--minutes 5": "--epochs 4"}
    printed, names = follow(page_of("docs/scoring.md"), changes)
    kept = [record["is_human"] for record in read_lines("kept.jsonl")]
    assert sum(kept) >= 50 and kept.count(0) <= 5
    assert "AUROC" in printed[-2] and "Chosen answer wins" in printed[-1]
    assert set(names["kept"]) <= set(names["texts"])
