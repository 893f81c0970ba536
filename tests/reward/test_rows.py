"""Rewards for chat and documents, in the toy language, with SmolLM2's tokenizer and template."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from reward import world
from test_docs import blocks

from rewardcli import hub, reward_function
from rewardcli.dataset.reader import open_dataset
from rewardcli.dataset.samples import NaturalRows
from rewardcli.reward.boundary.endings import fit_endings
from rewardcli.reward.store import open_reward

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 2


def sentences(count, seed):
    return ".".join(world.prose(60 * count, seed).split(".")[:count]) + "."


def exchange(seed):
    question = f"Tell me {'a long ' * (seed % 4)}tale, {seed}."
    answer = sentences(random.Random(seed).choice([2, 3]), seed)
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory, cli):
    home = tmp_path_factory.mktemp("chat-reward")
    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 96, "vocab_size": 49152}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=END)
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(home / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub.fetch(SMOL, name), home / "model" / name)
    data = write_lines(home / "chat.jsonl", [{"messages": exchange(i)} for i in range(100)])
    flags = ["--model", home / "model", "--samples-per-chunk", 2, "--block-size", 66]
    cli("prepare", "--data", data, *flags, "--train-split", 0.8, "--output-dir", home / "data")
    return home


@pytest.fixture(scope="module")
def report(home, cli):
    flags = ["--model", "none", "--epochs", 30, "--output-dir", home / "reward", "--json"]
    return cli("train", home / "data", *flags).json


@pytest.fixture(scope="module")
def val(home):
    split = open_dataset(home / "data").split("val")
    return split.read(0, split.samples)


def test_the_figures_leave_out_prompts_and_padding(home, report, val, cli):
    rows = [ids[:length] for ids, length in zip(val.ids, val.length, strict=True)]
    scores = open_reward(home / "reward").scorer.scores(rows, starts=val.prompt_length)
    miss = scores - val.labels[:, 0]
    assert report["val_mse"] == pytest.approx(np.mean(miss**2), rel=1e-3)
    assert report["val_mse"] < report["constant_mse"] / 5 and report["win_rate"] > 0.9
    tokens = np.abs(miss) * (val.length - val.prompt_length)
    assert report["boundary_error"] == pytest.approx(tokens.mean(), rel=1e-3)
    again = cli("score", "--reward", home / "reward", home / "data", "--json").json
    assert again["val_mse"] == pytest.approx(report["val_mse"])


def test_the_true_ending_earns_more_than_stopping_or_rambling(home, report, val):
    natural, function = val.natural, reward_function(home / "reward")
    spans = list(zip(natural.ids.tolist(), natural.prompt_length, natural.length, strict=True))
    answers = [ids[start:stop] for ids, start, stop in spans]

    def paid(change):
        prompts = [ids[:start] for ids, start, _ in spans]
        return np.array(function(prompt_ids=prompts, completion_ids=list(map(change, answers))))

    own, more = paid(lambda a: a), [token for answer in answers[:4] for token in answer[:-1]]
    assert own.mean() > 0.6 and (paid(lambda a: [*a, END, 5, 6]) == own).all()
    assert (paid(lambda a: []) == 0).all()
    for rival in (
        lambda a: [END],
        lambda a: [*a[:3], END],
        lambda a: a[:-1] + more,
        lambda a: [*a[:-1], *more, END],
    ):
        assert np.mean(own > 2 * paid(rival)) >= 0.9


def test_chat_records_fields_and_exported_ids_get_one_score(home, report, val, cli, tmp_path):
    def scored(*words):
        return cli("score", "--reward", home / "reward", *words, "--json").json["texts"]

    natural, scorer = val.natural, open_reward(home / "reward").scorer
    [expected] = scorer.scores(
        [natural.ids[0, : natural.length[0]]], starts=natural.prompt_length[:1]
    )
    question, answer = (message["content"] for message in exchange(80))
    [chat] = scored(write_lines(tmp_path / "a.jsonl", [{"messages": exchange(80)}]))
    fields = write_lines(tmp_path / "b.jsonl", [{"q": question, "a": answer}])
    [by_fields] = scored(fields, "--prompt-field", "q", "--answer-field", "a")
    assert [chat["score"], by_fields["score"]] == pytest.approx([expected] * 2, abs=1e-5)
    assert chat["tokens"] == natural.length[0] - natural.prompt_length[0]

    cli("export", home / "data", "--output-dir", tmp_path / "rows")
    by_ids = scored(tmp_path / "rows/val.jsonl", "--ids")[0]
    [expected] = scorer.scores([val.ids[0, : val.length[0]]], starts=val.prompt_length[:1])
    assert by_ids["score"] == pytest.approx(expected, abs=1e-5)


def test_every_answer_of_a_conversation_counts(home, report, cli, tmp_path):
    noise = {"role": "assistant", "content": "Qz 917 kx;; Ω vv @ jj 8 ## plk"}
    records = [{"messages": exchange(1) + turn} for turn in ([], [exchange(2)[0], noise])]
    flags = ["--reward", home / "reward", "--json"]
    one, two = cli("score", write_lines(tmp_path / "a.jsonl", records), *flags).json["texts"]
    assert two["tokens"] > one["tokens"] + 10 and two["score"] < 0.7 * one["score"]
    assert two["boundary_tokens"] == pytest.approx(one["tokens"], abs=1)


def test_a_reward_for_blocks_takes_a_prompt_as_context_and_refuses_chat(trained, cli, tmp_path):
    flags = ["score", "--reward", trained.output_dir]
    fields = write_lines(tmp_path / "a.jsonl", [{"q": "a old ", "a": "king loves gold."}])
    [found] = cli(*flags, fields, "--prompt-field", "q", "--answer-field", "a", "--json").json[
        "texts"
    ]
    scorer = open_reward(trained.output_dir).scorer
    [expected] = scorer.scores([world.encode("a old king loves gold.")], starts=np.array([6]))
    assert (found["tokens"], found["score"]) == (16, pytest.approx(expected, abs=1e-5))
    chat = write_lines(tmp_path / "b.jsonl", [{"messages": exchange(1)}])
    assert "--chat-template" in cli(*flags, chat, status=1).stderr


def test_the_base_model_draws_rows_with_their_prompts(home, cli, tmp_path):
    flags = ["--model", home / "model", "--epochs", 1, "--max-tokens", 66 * 12, "--json"]
    report = cli("train", home / "data", *flags, "--output-dir", tmp_path).json
    assert len(report["robustness"]) == 6 and 0 < report["val_mse"] < 0.25


def test_rows_do_not_mix_with_blocks_or_the_classic_recipe(home, dataset, cli, tmp_path):
    flags = ["--output-dir", tmp_path / "reward"]
    assert "one kind of row" in cli("train", home / "data", dataset, *flags, status=1).stderr
    classic = ["--recipe", "classic", "--model", home / "model"]
    assert "only from blocks" in cli("train", home / "data", *classic, *flags, status=2).stderr


def test_endings_follow_the_last_tokens_where_length_says_nothing():
    rng, rows, stop = np.random.default_rng(0), np.zeros((400, 40), np.int64), 9
    lengths = rng.integers(4, 41, len(rows))
    for row, length in zip(rows, lengths, strict=True):
        row[:length] = [*rng.integers(10, 30, length - 2), stop, END]
    endings = fit_endings(NaturalRows(rows, lengths), [END])
    text = rng.integers(10, 30, 12)
    marked, unmarked = (np.r_[text, last, END] for last in (stop, 11))
    assert endings.factor(marked, 5, 0, True) > 0.9 > 0.1 > endings.factor(unmarked, 5, 0, True)
    assert endings.factor(text, 5, 0, False) == 0.5
    assert endings.factor(np.r_[text, [stop, 11] * 4], 5, 0, False) < 0.1


def test_the_boundary_counts_no_characters_for_an_end_token(home, report, cli, tmp_path):
    junk = {"role": "assistant", "content": "Zq vvx Kjh qqz Wpf xxk."}
    records = [{"messages": [*exchange(i), exchange(0)[0], junk]} for i in range(80, 90)]
    flags = ["--reward", home / "reward", "--json"]
    found = cli("score", write_lines(tmp_path / "a.jsonl", records), *flags).json
    misses = [
        text["boundary"] - len(record["messages"][1]["content"])
        for text, record in zip(found["texts"], records, strict=True)
    ]
    assert np.median(misses) == 0 and not found["warnings"]


def test_verl_and_openrlhf_are_paid_what_trl_is(home, report):
    """verl decodes without special tokens and calls by keyword. OpenRLHF keeps them, and gives
    each rollout to a thread of its own."""
    (example,) = blocks("docs/reward-models.md", "python")
    exec(example.replace("out-reward", str(home / "reward")), module := {})
    tokenizer = transformers.AutoTokenizer.from_pretrained(home / "model")
    question, answer = exchange(85)
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, tokenize=False)
    asked = tokenizer.encode(prompt, add_special_tokens=False)
    written = [[*tokenizer.encode(text), END] for text in (answer["content"], "Zq vvx Kjh.")]
    expected = module["reward"](prompt_ids=[asked] * 2, completion_ids=written)
    assert expected[0] > expected[1]

    def verl(ids):
        text, extra = tokenizer.decode(ids, skip_special_tokens=True), question["content"]
        return module["compute_score"](
            data_source="tales", solution_str=text, ground_truth="", extra_info={"question": extra}
        )

    def openrlhf(ids):
        found = module["reward_func"]([tokenizer.decode(asked + ids)], [prompt], [""])
        return (found.get("scores") or found.get("rewards")).item()

    assert list(map(verl, written)) == pytest.approx(expected, rel=1e-4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(openrlhf, written * 4)) == pytest.approx(expected * 4, rel=1e-4)


def test_a_text_with_no_prompt_is_a_warning_for_a_reward_of_answers(home, report, cli):
    assert "--prompt-field" in cli("score", "--reward", home / "reward", input="the king").stderr
