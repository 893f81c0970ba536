import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from rewardcli.errors import OutputError
from rewardcli.files import locked, scratch, write_atomically


def test_a_writer_that_fails_leaves_nothing(tmp_path):
    folder = tmp_path / "new/folder"
    with pytest.raises(KeyboardInterrupt), locked(folder), scratch(folder / ".stage") as stage:
        (stage / "half").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


def test_scratch_starts_empty_after_a_kill(tmp_path):
    (tmp_path / ".stage/old").mkdir(parents=True)
    with scratch(tmp_path / ".stage") as stage:
        assert list(stage.iterdir()) == []


def test_writers_never_overlap_although_the_lock_file_comes_and_goes(tmp_path):
    def write(_):
        try:
            with locked(tmp_path):
                (tmp_path / "inside").mkdir()  # fails if another is inside
                (tmp_path / "inside").rmdir()
        except OutputError:
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert any(list(pool.map(write, range(1000))))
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
