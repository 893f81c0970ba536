"""`prepare --minutes`. The trial's rate is fixed here, so no test depends on a clock."""

import json
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from helpers import bins, save_checkpoint

from rewardcli.dataset.work import Work
from rewardcli.services.prepare import engine
from rewardcli.services.prepare.engine import Engine

HOURS = "--minutes 600"  # so long that the start of the command is no part of it


@pytest.fixture
def prepare(cli, workspace, monkeypatch):
    """With `tokens`, the trial finds that the machine writes so many in the time."""
    save_checkpoint("tiny.pt")

    def run(flags, tokens=None, status=0, folder="out"):
        def measure(self, run):
            assert tokens, "This run should have taken its size from the record."
            return tokens / 36_000

        monkeypatch.setattr(Engine, "measure", measure)
        source = "" if "--from" in flags else "--model tiny.pt --max-blocks 200"
        words = f"{source} --output-dir {folder} --json {flags}"
        return cli("prepare", *words.split(), status=status)

    return run


def size(result):
    blocks, samples = (sum(result.json[key].values()) for key in ("blocks", "samples"))
    return blocks, samples // blocks


def test_more_blocks_come_before_more_samples_of_each(prepare):
    found = [prepare(f"{HOURS} --dry-run", tokens) for tokens in (1000, 12_000, 10**6)]
    (few, one), (every, some), whole = map(size, found)
    assert few < every and one == 1 < some < 10 and whole == (every, 10)
    assert 500 < found[0].json["expected_tokens"] <= 1000
    assert 6000 < found[1].json["expected_tokens"] <= 12_000
    assert found[0].json["blocks"]["train"] > found[0].json["blocks"]["val"] > 0


def test_a_given_number_of_samples_stays_and_any_time_gives_a_dataset(prepare):
    blocks, samples = size(prepare(f"{HOURS} --samples-per-chunk 4", 1000))
    assert samples == 4 and 25 < blocks <= 31
    assert prepare(HOURS, 1, folder="least").json["samples"] == {"train": 1, "val": 1}


def test_a_resumed_or_repeated_run_is_the_same_job_on_any_machine(prepare, monkeypatch):
    flags, save = f"{HOURS} --memory 100kB", Work.save

    def save_and_stop(self, unit, x):
        save(self, unit, x)
        raise KeyboardInterrupt

    whole = size(prepare(flags, 1000, folder="whole"))
    with monkeypatch.context() as patch:
        patch.setattr(Work, "save", save_and_stop)
        prepare(flags, 1000, status=130)
    resumed = prepare(flags)
    assert resumed.json["resumed_samples"] and size(resumed) == whole
    assert prepare(flags).json["up_to_date"] and prepare(f"{flags} --overwrite").json["up_to_date"]
    assert prepare("--from out", folder="again").json["repeats"]["same_bytes"]
    assert bins("out") == bins("whole") == bins("again")
    budget = json.loads(Path("out/manifest.json").read_text())["settings"]["budget"]
    assert budget == {"minutes": 600, "blocks": resumed.json["blocks"]}


def test_another_budget_is_refused_untimed_or_chooses_anew(prepare):
    few, _ = size(prepare(HOURS, 1000))
    assert "--minutes was 600.0 and is now 900.0" in prepare("--minutes 900", status=1).stderr
    assert size(prepare("--from out --minutes 900", 12_000, folder="more"))[1] > 1
    assert size(prepare(f"{HOURS} --seed 1 --overwrite", 2000))[0] > few
    assert json.loads(Path("more/manifest.json").read_text())["settings"]["samples_per_chunk"] > 1


def test_a_trial_on_shortened_rows_allows_for_attention_over_full_ones(cli, workspace, monkeypatch):
    save_checkpoint("long.pt", context=512)
    monkeypatch.setattr(Engine, "_trial", lambda *args, **more: 1000)  # tokens in each "second"
    monkeypatch.setattr(engine, "time", SimpleNamespace(perf_counter=count().__next__))

    def rate():
        plan = cli("prepare", "--model", "long.pt", "--dry-run", "--json").json
        return plan["expected_tokens"] / plan["estimated_seconds"]

    assert rate() == pytest.approx(1000)
    monkeypatch.setitem(engine._CPU, "usual", 1)
    assert rate() < 500


def test_a_plan_of_over_ten_minutes_says_so(prepare, monkeypatch):
    def hints(flags, **options):
        return [note for note in prepare(flags, **options).json["notes"] if "--minutes" in note]

    assert not hints("--samples-per-chunk 1", folder="quick")
    monkeypatch.setattr("rewardcli.services.prepare.budget.likely_rate", lambda job, runtime: 1)
    (hint,) = hints("--samples-per-chunk 1")
    assert hint.startswith("This will take roughly") and " min. " in hint
    assert not hints(HOURS, tokens=2000, folder="timed")
    assert hints("--from timed", folder="untimed")  # this machine may be slower


def test_a_repeat_names_the_changes_that_it_really_makes(prepare):
    few, _ = size(prepare(HOURS, 1000))
    assert not prepare(f"--from out {HOURS}", folder="same").json["repeats"]["changes"]
    assert size(prepare("--from out --samples-per-chunk 10", folder="ten")) == (few, 10)
    more = prepare("--from out --minutes 900", 12_000, folder="more")
    assert (
        f"--samples-per-chunk was 1 and is now {size(more)[1]}" in more.json["repeats"]["changes"]
    )


def test_overwrite_keeps_the_size_only_of_the_same_job(prepare):
    few, _ = size(prepare(HOURS, 1000))
    Path("copy.pt").write_bytes(Path("tiny.pt").read_bytes())
    assert prepare(f"{HOURS} --overwrite --model copy.pt").json["up_to_date"]
    assert size(prepare(f"{HOURS} --overwrite --precision bfloat16", 500))[0] < few


def test_a_dataset_is_up_to_date_beside_the_unfinished_run_of_another_budget(prepare, monkeypatch):
    prepare(HOURS, 1000)
    monkeypatch.setattr(Work, "save", Mock(side_effect=KeyboardInterrupt))
    prepare("--minutes 900 --overwrite", 2000, status=130)
    assert prepare(HOURS).json["up_to_date"]


def test_a_dry_run_plans_for_its_own_minutes_whatever_the_folder_holds(prepare):
    prepare("--samples-per-chunk 1")
    plan = prepare(f"{HOURS} --dry-run", 1000).json
    assert plan["expected_tokens"] <= 1000 and "would be refused" in plan["warnings"][-1]


def test_other_rows_of_the_same_corpus_are_not_called_another_corpus(prepare):
    lines = "--per-document --tokenization ids --tokenizer-option end_of_text=0"
    prepare(f"{HOURS} {lines}", 1000)
    refusal = prepare(lines, status=1).json["error"]["message"]
    assert "--minutes was" in refusal and "corpus" not in refusal
