import errno
import os
import stat
from contextlib import ExitStack

import pytest
from filelock import FileLock

from rewardcli.errors import OutputError
from rewardcli.files import locked, write_atomically
from rewardcli.publish import STAGE, staged


def test_a_writer_that_fails_leaves_nothing(tmp_path):
    folder = tmp_path / "new/folder"
    with pytest.raises(KeyboardInterrupt), staged(folder) as stage:
        (stage / "half").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


def test_the_stage_starts_empty_after_a_kill(tmp_path):
    (tmp_path / STAGE / "old").mkdir(parents=True)
    with staged(tmp_path) as stage:
        assert list(stage.iterdir()) == []


def test_a_writer_that_leaves_keeps_the_next_ones_lock_whole(tmp_path, monkeypatch):
    release = FileLock.release

    def release_to_a_second_writer(lock):
        """Who comes in at the first moment that it can."""
        monkeypatch.undo()
        try:
            second.enter_context(locked(tmp_path))
            release(lock)
        except OutputError:
            release(lock)
            second.enter_context(locked(tmp_path))

    with ExitStack() as second:
        with locked(tmp_path):
            monkeypatch.setattr(FileLock, "release", release_to_a_second_writer)
        with pytest.raises(OutputError, match="Another"), locked(tmp_path):
            pass
    assert list(tmp_path.iterdir()) == []


def test_a_mount_that_cannot_sync_folders_is_written_to(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    code = errno.EINVAL
    write_atomically(tmp_path / "file", b"whole")
    assert (tmp_path / "file").read_bytes() == b"whole"
    code = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        write_atomically(tmp_path / "file", b"lost")
