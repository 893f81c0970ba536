"""The commands that hints suggest can be pasted into the shell of each platform."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewardcli import RewardDataConfig, errors
from rewardcli.dataset.work import Work
from rewardcli.services.prepare.config import command_of


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(errors, "sys", SimpleNamespace(platform="win32"))


@given(st.lists(st.text()))
def test_a_posix_shell_reads_back_the_same_words(words):
    assert shlex.split(errors.command(*words)) == ["rewardcli", *words]


@pytest.mark.parametrize(
    ("word", "written"),
    [
        (r"C:\data\train.bin", r"C:\data\train.bin"),
        (r"C:\My Data\it's", '"C:\\My Data\\it\'s"'),
        ("R&D", '"R&D"'),
        ("a,b;c", '"a,b;c"'),
        ("", '""'),
        ("my data\\", '"my data\\\\"'),
        ("$(it's)", "'$(it''s)'"),
        ("%PATH%", "'%PATH%'"),
        ("“a” ‘b’", "'“a” ‘‘b’’'"),
    ],
)
def test_windows_gets_its_own_quoting(windows, word, written):
    assert errors.command("inspect", word) == f"rewardcli inspect {written}"


def test_the_resume_command_is_stored_alike_everywhere_and_shown_for_windows(windows, tmp_path):
    start = tmp_path / "my project"
    start.mkdir()
    stored = command_of(RewardDataConfig(r"C:\my models\ckpt.pt", output_dir="out"))
    assert stored == r"rewardcli prepare --model 'C:\my models\ckpt.pt' --output-dir out"
    record = SimpleNamespace(command=stored, started_in=str(start), output_dir="out")
    work = SimpleNamespace(record=record, path=Path(start, "out", "work"))
    assert Work.resume_command(work) == (
        rf'pushd "{start}" && rewardcli prepare --model "C:\my models\ckpt.pt" --output-dir out'
    )
