"""Held out means held out: the rule, the split by prompt, and each command that uses them."""

import gzip
import json
import random
from collections import Counter

import numpy as np
import pytest
from compare.writers import with_tokenizer
from helpers import save_checkpoint, write_bins, write_meta
from hypothesis import given
from hypothesis import strategies as st

import rewardcli
from rewardcli import heldout
from rewardcli.dataset.reader import open_dataset
from rewardcli.heldout import PromptSplit, Rows, Text, find_leaks
from rewardcli.ngrams import GramSet
from rewardcli.reward.examples import load_splits, with_held_out

LETTERS = "abcdefghijklmnopqrstuvwxyz \n"
END = len(LETTERS) - 1


@pytest.fixture
def new():
    rng = np.random.default_rng(0)
    return lambda count: rng.integers(END, size=count).tolist()


def text(rows, prompts=None):
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    lengths = np.array([len(row) for row in rows])
    return Text.of([Rows(ids, lengths, np.array(prompts or [0] * len(rows)))], stands_alone=True)


def leaked(val, train):
    return find_leaks(val, train).is_leaked.tolist()


@pytest.mark.parametrize("length", [2, 10, 41, 43, 100, 3000])
def test_a_copied_row_of_any_length_has_leaked(new, length):
    copy, near = new(length), new(length)
    assert leaked(text([near, copy, new(200)]), text([new(90), copy])) == [False, True, False]


def test_a_tenth_of_a_row_is_a_leak_at_any_offset_and_one_phrase_is_not(new):
    train = new(5000)
    val = [new(700) + train[1234:1500] + new(34), new(500) + train[77:127] + new(450)]
    assert leaked(text(val), text([train])) == [True, False]


def test_a_shared_prompt_is_a_leak_and_a_shared_short_answer_is_not(new):
    asked, yes = new(12), new(3)
    train = text([asked + yes, new(12) + yes, new(12) + yes], [12] * 3)
    found = find_leaks(text([asked + new(30), new(12) + yes], [12] * 2), train)
    assert (found.is_leaked.tolist(), found.shared_prompts) == ([True, False], 1)


def test_a_prompt_is_the_same_when_its_last_token_merges_with_the_answer(new):
    a, b, c = new(12), new(12), new(12)
    train = text([a + new(9), b + new(9), [*c, 1, 5], new(20), new(20)], [12, 11, 13, 5, 5])
    assert leaked(text([a + new(9), b + new(9), [*c, 2, 5]], [11, 12, 13]), train) == [1, 1, 0]


def test_boilerplate_is_no_leak_unless_the_row_has_nothing_else(new):
    prompt, header = new(10), new(100)
    rows = [prompt + header + new(100) for _ in range(42)]
    val = [*rows[40:], rows[0], prompt + header]
    assert leaked(text(val, [10] * 4), text(rows[:40], [10] * 40)) == [False, False, True, True]


def test_text_that_train_repeats_many_times_has_still_leaked(new):
    row = new(300)
    assert leaked(text([row, new(300)]), text([row] * 100)) == [True, False]


def test_small_lots_and_several_passes_find_the_same(new, monkeypatch):
    train = np.array(new(4000))
    val = text([train[i * 150 :][:45] if i % 3 else new(45) for i in range(24)])
    monkeypatch.setattr(heldout, "LOT_TOKENS", 17)
    monkeypatch.setattr(heldout, "_KEYS_HELD", 3)
    stream = Text.of_stream(lambda: np.array_split(train, 7), len(train))
    assert leaked(val, stream) == [bool(i % 3) for i in range(24)]


def in_validation(records, train_split=0.9):
    split = PromptSplit()
    for opening, prompt in records:
        split.add(str(opening), str(prompt))
    return list(split.in_validation(train_split))


@given(st.integers(2, 60), st.floats(0.01, 0.99))
def test_without_repeats_validation_is_the_last_records(count, share):
    cut = max(1, min(int(count * share), count - 1))
    assert in_validation([(i, i) for i in range(count)], share) == [i >= cut for i in range(count)]


@given(st.lists(st.integers(0, 12), min_size=2, max_size=60), st.floats(0.01, 0.99))
def test_a_prompt_lies_in_one_split_and_neither_is_empty(prompts, share):
    found = in_validation([(p, p) for p in prompts], share)
    assert len(found) == len(prompts) and set(found) == {False, True}
    for prompt, count in Counter(prompts).items():
        sides = {side for p, side in zip(prompts, found, strict=True) if p == prompt}
        assert len(sides) == 1 or count > len(prompts) // 2


def test_the_turns_of_a_conversation_stay_together_unless_all_open_alike():
    turns = [(c, (c, turn)) for turn in range(3) for c in range(20)]
    assert in_validation(turns) == [c >= 18 for c, _ in turns]
    assert in_validation([("Hi", i) for i in range(40)]) == [i >= 36 for i in range(40)]


def test_records_that_all_share_a_prompt_are_looked_up_by_well_spread_keys(monkeypatch):
    """A GramSet steps through all keys that share their top bits, which takes quadratic time."""
    sets = []
    monkeypatch.setattr(heldout, "GramSet", lambda keys: sets.append(keys) or GramSet(keys))
    assert in_validation([("Hi", "Hi")] * 2000) == [i >= 1800 for i in range(2000)]
    assert len(np.unique(sets[-1] >> 48)) > 190


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_meta("letters.pkl", LETTERS)
    save_checkpoint("m.pt", rows=len(LETTERS), context=64, layers=1, spread=0.05)
    return tmp_path


READ = {"meta_path": "letters.pkl", "kernel": "torch"}
ANSWERS = {"prompt_field": "q", "answer_field": "a", "chat_template": "none", "kernel": "torch"}


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    """A model whose tokenizer has an end-of-text id."""
    return with_tokenizer(tmp_path_factory.mktemp("ending"), "gpt2", letters(500))


def letters(count, rng=random.Random(0)):  # noqa: B008
    return "".join(rng.choices(LETTERS[:-1], k=count - 1)) + " "


def write(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def prepare(data, model="m.pt", out="ds", **flags):
    flags = {"samples_per_chunk": 1, "output_dir": out} | flags
    return rewardcli.prepare(rewardcli.RewardDataConfig(model, data_path=data, **flags))


def four_answers(path, questions):
    records = [{"q": q, "a": letters(20)} for q in map(letters, [9] * questions) for _ in range(4)]
    random.Random(1).shuffle(records)
    return write(path, records)


def prompts_of(natural):
    pairs = zip(natural.ids, natural.prompt_length, strict=True)
    return [row[:length].tobytes() for row, length in pairs]


def test_all_answers_to_a_prompt_go_to_one_split_and_none_is_lost(home, ending):
    report = prepare(four_answers(home / "qa.jsonl", 100), ending, **ANSWERS)
    assert (report.blocks, report.left_out) == ({"train": 360, "val": 40}, {})
    splits = load_splits([open_dataset("ds")], 10**6)
    assert not {*prompts_of(splits.train.natural)} & {*prompts_of(splits.val.natural)}
    examples = with_held_out(splits.train)
    prompts, cut = prompts_of(examples.natural), examples.first_held_out
    assert (len(prompts), cut) == (360, 324) and not {*prompts[:cut]} & {*prompts[cut:]}


def test_a_validation_file_loses_the_prompts_that_train_has(home, ending):
    (home / "d").mkdir()
    train = [{"q": letters(9), "a": letters(20)} for _ in range(10)]
    write(home / "d/train.jsonl", train)
    write(home / "d/val.jsonl", [{"q": q, "a": letters(20)} for q in (train[3]["q"], "new ")])
    report = prepare("d", ending, **ANSWERS)
    assert report.left_out == {"validation rows whose prompt the training split also has": 1}


def copied_folder(home):
    (home / "d").mkdir()
    (home / "d/a.txt").write_text(whole := letters(20_000))
    (home / "d/a.txt.gz").write_bytes(gzip.compress(whole.encode()))
    return "d"


def test_with_nothing_held_out_there_is_no_figure_and_no_verdict(home):
    data = copied_folder(home)
    with pytest.raises(rewardcli.InputError, match="62 of 62 validation passages are text that"):
        rewardcli.compare("m.pt", "m.pt", data=data, **READ)
    with pytest.raises(rewardcli.InputError, match="A verdict needs 32"):
        rewardcli.tune("m.pt", data, "tuned", **READ)
    assert "62 of 62 validation blocks" in prepare(data, **READ).warnings[-1]
    with pytest.raises(rewardcli.DatasetError, match="62 of 62 validation blocks"):
        rewardcli.train_reward("ds", "reward")
    assert not (home / "tuned").exists() and not (home / "reward").exists()


@pytest.fixture
def half_copied(home, new):
    """The first half of validation is from train. The other half has only ids below 20."""
    train = new(64 * 200)
    return write_bins(home / "d", train, train[7:][: 64 * 60] + [i % 20 for i in new(64 * 60)])


def test_compare_measures_only_the_text_that_is_held_out(half_copied):
    report = rewardcli.compare("m.pt", data=half_copied, temperature=0, show=500, **READ)
    assert (report.leaked, report.prompts) == (60, 60)
    assert "60 of 120 validation passages" in report.notes[0]
    assert {*"".join(sample.natural for sample in report.samples)} <= {*LETTERS[:20]}


def test_compare_draws_again_to_reach_its_count(half_copied):
    assert (
        rewardcli.compare("m.pt", data=half_copied, count=40, temperature=0, **READ).prompts == 40
    )


@pytest.mark.slow
def test_train_score_and_inspect_count_the_same_leaked_blocks(half_copied, cli):
    prepare(half_copied, **READ)
    trained = cli("train", "ds", "--epochs", 1, "--output-dir", "reward", "--json").json
    assert (trained["leaked"], trained["samples"]["val"]) == (60, 60)
    scored = cli("score", "--reward", "reward", "ds", "--json").json
    assert (scored["leaked"], scored["val_mse"]) == (60, pytest.approx(trained["val_mse"]))
    checks = {check["name"]: check for check in cli("inspect", "ds", "--json").json["checks"]}
    assert (checks["leakage"]["status"], checks["leakage"]["figures"]["rows"]) == ("warn", 60)


def test_short_documents_that_another_dataset_validates_on_are_not_trained_on(home, ending):
    records = [{"text": letters(8 + i % 15)} for i in range(400)]
    for name, count in (("a", 300), ("b", 400)):
        data = write(home / f"{name}.jsonl", records[:count])
        prepare(data, ending, name, per_document=True, block_size=40, kernel="torch")
    splits = load_splits([open_dataset("a"), open_dataset("b")], 10**6)
    first, second = (open_dataset(name).split("val").blocks for name in "ab")
    assert (splits.train.blocks, splits.val.blocks) == (400 - first - second, first + second)
    assert splits.notes == (
        f"{first} train blocks are left out, because another dataset validates on them.",
    )


def test_tune_checks_its_rounds_on_prompts_that_it_does_not_train_on(home, ending):
    data = four_answers(home / "qa.jsonl", 200)
    short = {"rounds": 1, "steps": 1, "reward_weight": 0, "temperature": 0}
    result = rewardcli.tune(ending, data, "tuned", **short, **ANSWERS)
    assert "checked on 40 validation prompts" in result.notes[-1]
    assert result.comparison.prompts == 40


def test_train_refuses_samples_that_changed_since_they_were_written(half_copied):
    prepare(half_copied, **READ)
    np.roll(np.fromfile("ds/train_x.bin", "<u2"), 64).tofile("ds/train_x.bin")
    with pytest.raises(rewardcli.DatasetError, match=r"ds is damaged.*train_x\.bin"):
        rewardcli.train_reward("ds", "reward")


def test_prompts_that_differ_in_one_id_near_their_end_have_not_leaked(new):
    rows = [[5, i, 7, 8, *new(5)] for i in range(8)]
    assert leaked(text(rows[4:], [4] * 4), text(rows[:4], [4] * 4)) == [False] * 4


def test_a_corpus_of_one_record_many_times_validates_on_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text('{"q": "Why?", "a": "Because it is so."}\n' * 400)
    model = save_checkpoint("gpt2.pt", rows=50304, context=32, width=4, layers=1)
    flags = "--data", "a.jsonl", "--prompt-field", "q", "--answer-field", "a"
    made = cli(
        "prepare", "--model", model, *flags, "--max-blocks", 9, "--output-dir", "d", "--json"
    )
    assert made.json["samples"]["val"] == 0 and "nothing is held out" in made.stderr
    cli("inspect", "d")
    for words in (["train", "d"], ["compare", model, *flags], ["tune", "--model", model, *flags]):
        assert "val" in cli(*words, status=1).stderr.split("error:")[1]
