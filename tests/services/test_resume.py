import json
import pickle
import random
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import killing
import numpy as np
import pytest
from helpers import bins, old_loader, save_checkpoint, snapshot, write_meta

from rewardcli import BinaryFileError, DatasetError, OutputError, RewardDataConfig, prepare
from rewardcli.dataset import staging
from rewardcli.dataset.reader import open_dataset
from rewardcli.dataset.work import Work
from rewardcli.services.demo import ALPHABET
from rewardcli.services.prepare import ranks
from rewardcli.services.prepare.config import command_of

TOTAL = 24  # samples, in 6 units


@pytest.fixture
def config(workspace):
    return RewardDataConfig(
        save_checkpoint(workspace / "tiny.pt"),
        data_path=workspace / "data/shakespeare_char",
        output_dir=workspace / "result",
        max_blocks=6,
        samples_per_chunk=2,
        memory="22kB",
    )


@pytest.fixture
def whole(config, tmp_path):
    prepare(replace(config, output_dir=tmp_path / "whole"))
    return bins(tmp_path / "whole")


def interrupt(config, units=2):
    """Ctrl-C as soon as that many units are done."""
    save, saved = Work.save, []

    def save_and_count(self, unit, x):
        save(self, unit, x)
        saved.append(unit)
        if len(saved) == units:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Work, "save", save_and_count)
        prepare(config)


def readable(folder):
    """The data that a reader is shown, if any. The old loader must find no mixture either."""
    if (folder / "train_metadata.txt").exists():
        old_loader(folder, "train"), old_loader(folder, "val")
    try:
        open_dataset(folder)
    except DatasetError:
        return bins(folder) if (folder / "train_metadata.txt").exists() else None
    return bins(folder)


@pytest.mark.slow
@pytest.mark.parametrize("replaces", [False, True])
def test_a_kill_at_any_step_loses_nothing(config, whole, tmp_path, replaces):
    folder, config = config.output_dir, replace(config, overwrite=replaces)
    old = tmp_path / "old"
    prepare(replace(config, output_dir=old, seed=7, max_blocks=3))
    (old / "notes.txt").write_text("mine")

    def reset():
        shutil.rmtree(folder, ignore_errors=True)
        if replaces:
            shutil.copytree(old, folder)

    reset()
    final = killing.final_steps(config)[:: 1 if replaces else 3]
    kept = []
    for step in [*sorted(random.Random(replaces).sample(range(1, final[0]), 10)), *final]:
        reset()
        killing.run(config, step)
        assert readable(folder) in (None, whole, bins(old))
        if replaces and step < final[0]:
            assert readable(folder) == bins(old)
        kept.append(prepare(config).resumed_samples)
        assert readable(folder) == whole
        assert not (folder / staging.WORK).exists()
        assert (folder / "notes.txt").exists() == replaces
    assert kept == sorted(kept)
    assert any(0 < samples < TOTAL for samples in kept)
    assert kept[10:] == [TOTAL] * len(final)


def test_torn_files_are_mended(config, whole):
    interrupt(config, units=3)
    work = config.output_dir / staging.WORK
    with (work / "train_x.bin").open("ab") as file:  # as if the power failed while folding unit 3
        file.write(bytes(4 * 16 * 2 + 5))
    (work / "val-0.unit").write_bytes(b"cut")
    assert prepare(config).resumed_samples == 12
    assert bins(config.output_dir) == whole


def test_the_way_to_continue_holds_from_elsewhere_and_after_a_move(
    cli, config, whole, tmp_path, monkeypatch
):
    interrupt(replace(config, data_path="data/shakespeare_char", output_dir="first"))
    Path("first").rename(tmp_path / "moved here")
    monkeypatch.chdir(tmp_path)
    hint = cli("inspect", "moved here", "--json", status=1).json["error"]["hints"][0]
    move, resume = map(shlex.split, hint.partition("continue with: ")[2].split(" && "))
    monkeypatch.chdir(move[1])
    assert cli(*resume[1:], "--json").json["resumed_samples"] == 8
    assert bins(tmp_path / "moved here") == whole


def test_an_unfinished_folder_says_how_to_continue(cli, config, whole):
    interrupt(config)
    with pytest.raises(FileNotFoundError):
        old_loader(config.output_dir, "train")
    shown = cli("inspect", config.output_dir, status=1)
    assert f"8 of {TOTAL} samples" in shown.stdout + shown.stderr
    assert command_of(config) in shown.stdout + shown.stderr

    resumed = cli(*command_of(config).split()[1:], "--overwrite", "--memory", "1GB", "--json")
    assert f"Resuming: 8 of {TOTAL}" in resumed.stderr
    assert resumed.json["resumed_samples"] == 8
    assert 16 <= resumed.json["generated_tokens"] <= 16 * 15
    assert bins(config.output_dir) == whole


def change_corpus(config):
    ids = np.fromfile(config.data_path / "train.bin", "<u2")
    ids[-1] ^= 1
    ids.tofile(config.data_path / "train.bin")


@pytest.mark.slow
@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 42 and is now 1"),
        ({"top_k": 3}, "top_k was not set and is now 3"),
        ({"max_blocks": 5}, "max_blocks"),
        ({"precision": "bfloat16"}, "precision was"),
        (change_corpus, "the corpus"),
        (lambda config: save_checkpoint(config.model_path, seed=1), "the model"),
        (lambda config: write_meta(config.data_path / "meta.pkl", ALPHABET[::-1]), "the tokenizer"),
    ],
)
def test_a_change_is_refused_by_name(config, is_finished, change, named):
    prepare(config) if is_finished else interrupt(config)
    if callable(change):
        change(config)
    else:
        config = replace(config, **change)
    before = snapshot(config.output_dir)
    with pytest.raises(OutputError, match=f"(?s){named}.*overwrite=True"):
        prepare(config)
    assert snapshot(config.output_dir) == before
    assert prepare(replace(config, overwrite=True)).resumed_samples == 0


def test_up_to_date_means_whole(config):
    prepare(config)
    before = snapshot(config.output_dir)
    for again in (config, replace(config, overwrite=True), replace(config, input_mode="text")):
        report = prepare(again)
        assert (report.up_to_date, report.resumed_samples, report.generated_tokens) == (
            True,
            TOTAL,
            0,
        )
    assert snapshot(config.output_dir) == before
    path = config.output_dir / "val_x.bin"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(OutputError, match=r"val_x\.bin is missing or has changed"):
        prepare(config)


def test_other_peoples_files_are_safe(config, fixtures):
    shutil.copytree(fixtures / "legacy/v1_char", config.output_dir)
    with pytest.raises(OutputError, match="no record of how it was made"):
        prepare(config)
    (config.output_dir / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(OutputError, match="belongs to another program"):
        prepare(replace(config, overwrite=True))


def test_free_space_is_checked_first(config, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OutputError, match=r"needs 1\.4 kB more.*has 100 B free"):
        prepare(config)
    assert not config.output_dir.exists()


@pytest.mark.slow
def test_a_failing_write_leaves_a_resumable_folder(config, tmp_path):
    config = replace(config, max_blocks=80)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))  # train_x.bin needs 5,120
    try:
        with pytest.raises(OutputError, match=r"(?s)Could not write.*too large.*work is kept"):
            prepare(config)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert prepare(config).resumed_samples == 96
    prepare(replace(config, output_dir=tmp_path / "whole"))
    assert bins(config.output_dir) == bins(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signals_and_the_lock(config, stop):
    config = replace(config, max_blocks=None, samples_per_chunk=400, memory="2MB")
    words = [sys.executable, "-m", "rewardcli", *command_of(config).split()[1:]]
    staged = Path(config.output_dir, staging.WORK, "train_offsets.bin")
    with subprocess.Popen(
        words,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & ignores it
    ) as process:
        try:
            while not (staged.exists() and staged.stat().st_size):
                assert process.poll() is None
                time.sleep(0.02)
            with pytest.raises(OutputError, match="Another rewardcli run"):
                prepare(config)
        finally:
            process.send_signal(stop)
        errors = process.communicate()[1]
    if stop != signal.SIGKILL:
        assert process.returncode == 130
        assert f"Continue with: {command_of(config)}" in errors
        assert "Traceback" not in errors
    before = Work.found_in(config.output_dir).samples_done()  # it may count part of a unit
    interrupt(config, units=1)  # the lock died with its owner
    assert Work.found_in(config.output_dir).samples_done() == (before // 400 + 1) * 400 > 400


def rewriting(path, content):
    """A progress callback that rewrites a file in place, once sampling has begun."""

    def progress(task, *counts):
        if task == "Sampling" and path.read_bytes() != content:
            path.write_bytes(content)

    return progress


def test_training_may_rewrite_the_checkpoint_meanwhile(config, whole):
    other = save_checkpoint("other.pt", seed=1).read_bytes()
    prepare(config, progress=rewriting(config.model_path, other))
    assert bins(config.output_dir) == whole


def test_a_corpus_that_is_rewritten_meanwhile_stops_the_run(config):
    path = config.data_path / "train.bin"
    with pytest.raises(BinaryFileError, match="was rewritten"):
        prepare(config, progress=rewriting(path, path.read_bytes()[2:] + b"\0\0"))
    assert readable(config.output_dir) is None


@pytest.mark.parametrize(
    ("record", "cause"),
    [("{", "not JSON"), ('{"format_version": 2}', "format version 2"), ("{}", "no format_version")],
)
def test_unreadable_work_is_discarded_only_when_asked(config, whole, record, cause):
    interrupt(config)
    (config.output_dir / ".rewardcli-work/run.json").write_text(record)
    with pytest.raises(DatasetError, match=f"(?s){cause}.*overwrite=True"):
        prepare(config)
    assert prepare(replace(config, overwrite=True)).resumed_samples == 0
    assert bins(config.output_dir) == whole


def test_in_a_huge_split_only_the_blocks_in_use_are_compared(config, monkeypatch):
    monkeypatch.setattr("rewardcli.services.prepare.job._HASHED_WHOLE", 100)
    prepare(config)
    ids = np.memmap(config.data_path / "train.bin", "<u2", "r+")
    ids[20] ^= 1  # between the first two blocks
    ids.flush()
    assert prepare(config).up_to_date
    ids[0] ^= 1
    ids.flush()
    with pytest.raises(OutputError, match="the corpus has changed"):
        prepare(config)


def zero(path, start, stop):
    data = bytearray(path.read_bytes())
    assert any(data[start:stop])
    data[start:stop] = bytes(len(data[start:stop]))
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("has_checksums", [True, False], ids=["now", "from 0.1.0"])
@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("train_x.bin", 32),
        ("train_x.bin", 2),
        ("train_y.bin", 8),
        ("train_natural.bin", 8),
        ("train_offsets.bin", 16),
        ("train-4.unit", 32),
    ],
)
def test_rows_zeroed_after_a_kill_are_sampled_again(config, whole, has_checksums, name, stop):
    interrupt(config, units=3)  # two units are folded, and the third is in a file of its own
    work = config.output_dir / staging.WORK
    checksums = list(work.glob("*.crc32"))
    assert len(checksums) == 3
    for path in [] if has_checksums else checksums:
        path.unlink()
    zero(work / name, 0, stop)
    report = prepare(config)
    assert bins(config.output_dir) == whole
    assert report.resumed_samples == 8  # the other two units are kept
    assert f"4 samples in {work} look damaged" in report.warnings[-1]


def test_a_checksum_notices_one_changed_token_that_was_sampled(config, whole):
    interrupt(config, units=3)
    zero(config.output_dir / staging.WORK / "train_x.bin", 30, 32)  # a row's last is always sampled
    assert prepare(config).resumed_samples == 8
    assert bins(config.output_dir) == whole


def test_without_checksums_zeros_within_the_sampled_part_are_noticed(config, workspace):
    config = replace(config, model_path=save_checkpoint("long.pt", context=64), memory="90kB")
    prepare(replace(config, output_dir="whole"))
    interrupt(config)
    work = config.output_dir / staging.WORK
    for path in work.glob("*.crc32"):
        path.unlink()
    shares = np.fromfile(work / "train_y.bin", "<f4")[::2]
    assert shares.min() < 0.75
    end = (int(shares.argmin()) + 1) * 128
    zero(work / "train_x.bin", end - 32, end)
    assert "look damaged" in prepare(config).warnings[-1]
    assert bins(config.output_dir) == bins("whole")


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("fuller_run", [0, 1])
def test_the_record_has_the_vocabulary_if_either_run_knew_it(config, is_finished, fuller_run):
    meta = config.data_path / "meta.pkl"
    versions = [pickle.dumps({"vocab_size": 65})]
    versions.insert(fuller_run, meta.read_bytes())
    meta.write_bytes(versions[0])
    prepare(config) if is_finished else interrupt(config)
    before = bins(config.output_dir)
    meta.write_bytes(versions[1])
    report = prepare(config)
    assert open_dataset(config.output_dir).tokenization.options["vocabulary"] == list(ALPHABET)
    assert old_loader(config.output_dir, "val")[2]["tokenization_method"] == "char"
    if is_finished:
        assert report.up_to_date and bins(config.output_dir) == before
        assert any("now records the vocabulary" in note for note in report.notes) == fuller_run


@pytest.mark.parametrize("appears_after", [50, 70])
def test_a_rank_waits_a_minute_for_the_shared_folder(config, monkeypatch, appears_after):
    """NFS can go on reporting a folder as missing after another machine has made it."""
    interrupt(config, units=1)
    work, hidden = Work.found_in(config.output_dir), config.output_dir.rename("hidden")
    unit = work.units()[-1]
    orders = {"work": work.record.model_dump(), "units": [[unit.split, unit.start, unit.stop]]}
    clock = SimpleNamespace(now=0)

    def sleep(seconds):
        clock.now += seconds
        if clock.now > appears_after:
            hidden.rename(config.output_dir)

    team = ranks.Team()
    team.rank, team.wait = 1, {"orders": json.dumps(orders), "finished": "done"}.get
    monkeypatch.setattr(ranks, "join", lambda threads: nullcontext(team))
    fake_time = SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr("rewardcli.services.prepare.ranks.time", fake_time)
    if appears_after < 60:
        prepare(config)
        assert work.is_saved(unit)
    else:
        with pytest.raises(OutputError, match="rewardcli-work is not there"):
            prepare(config)
