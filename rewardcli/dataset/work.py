"""The work folder of a `prepare` run, in which every finished unit is durable.

A unit first lands as a file of its own, which any rank may write. One process then folds the
units, in order, into the staged split files, so the disk never holds the samples twice. Each
unit's checksum stays in the folder, so that a resumed run notices rows that were damaged.
"""

import re
import shlex
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rewardcli.dataset import staging
from rewardcli.dataset.manifest import ModelRecord, RowsRecord, RunRecord, Settings, Split
from rewardcli.dataset.record import StoredRecord, VersionedRecord
from rewardcli.errors import DatasetError, change_folder, shell_line
from rewardcli.files import naming, read_small, replacing, write_atomically
from rewardcli.publish import make_work_folder
from rewardcli.tokenization.base import Ids, id_dtype
from rewardcli.tokenization.info import TokenizationInfo

_SUSPICIOUS_ZEROS = 16  # ids in a row


class Identity(StoredRecord):
    """What two runs must share for the samples of one to serve the other."""

    model: ModelRecord
    tokenization: TokenizationInfo
    ids_sha256: dict[Split, str]
    settings: Settings
    rows: RowsRecord | None = None
    """None when the rows are blocks."""


class WorkRecord(VersionedRecord):
    format_version: int = 1
    identity: Identity
    run: RunRecord
    blocks: dict[Split, int]
    command: str
    """The command that continues the run."""
    started_in: str
    """The folder that the command's paths are relative to."""
    output_dir: str
    """The output folder, as the command names it."""
    splits_by_prompt: bool = False
    """False for a run of release 0.2, which goes on with the splits that it began with."""


@dataclass(frozen=True)
class Unit:
    """Blocks `start` to `stop` of a split's plan."""

    split: Split
    start: int
    stop: int


class Work:
    def __init__(self, folder: Path, record: WorkRecord) -> None:
        self.record = record
        self.path = folder / staging.WORK
        self._dtype = id_dtype(record.identity.tokenization.vocab_size)

    @classmethod
    def found_in(cls, folder: Path) -> "Work | None":
        path = folder / staging.WORK / staging.RUN
        if not path.is_file():
            return None
        try:
            return cls(folder, WorkRecord.read(path, DatasetError))
        except DatasetError as error:
            hint = "To discard the unfinished work, add --overwrite."
            raise DatasetError(error.message, *error.hints, hint) from error

    def resume_command(self) -> str:
        """A command that continues the run from the current folder, even if the work has moved."""
        record, now = self.record, self.path.parent.resolve()
        words, start = shlex.split(record.command), Path(record.started_in)
        if not start.is_dir():  # the whole project has moved
            start = Path.cwd()
        if (start / record.output_dir).resolve() != now:
            at = words.index("--output-dir") if "--output-dir" in words else len(words)
            words[at : at + 2] = ["--output-dir", str(now)]
        line = shell_line(words)
        return line if start == Path.cwd() else f"{change_folder(start)} && {line}"

    def create(self) -> None:
        make_work_folder(self.path)
        write_atomically(self.path / staging.RUN, self.record.to_bytes())

    def units(self) -> list[Unit]:
        step = self.record.run.blocks_per_unit
        return [
            Unit(split, start, min(start + step, count))
            for split, count in self.record.blocks.items()
            for start in range(0, count, step)
        ]

    def samples(self, unit: Unit) -> int:
        return (unit.stop - unit.start) * self.record.identity.settings.samples_per_chunk

    def unit_path(self, unit: Unit) -> Path:
        return self.path / f"{unit.split}-{unit.start}.unit"

    def save(self, unit: Unit, x: Ids) -> None:
        data, checksum = x.astype(self._dtype).tobytes(), self._checksum_path(unit)
        # The checksum is not synced, since `is_intact` can do without one that a power cut took.
        with naming(checksum):
            checksum.write_bytes(_checksum(data))
        with replacing(self.unit_path(unit), writer=uuid.uuid4().hex) as file:
            file.write(data)
        self._replies_path(unit).unlink(missing_ok=True)

    def save_reply(self, unit: Unit, sample: int, new: Ids) -> None:
        """Keep the sampled part of one sample until its whole unit is saved. It is not synced."""
        line, path = b" ".join(b"%d" % n for n in [sample, *new.tolist()]), self._replies_path(unit)
        # The line break comes first, since a kill may have cut the last line short.
        with naming(path), path.open("ab") as file:
            file.write(b"\n" + _checksum(line) + b" " + line)

    def replies(self, unit: Unit) -> dict[int, list[int]]:
        """The undamaged lines that `save_reply` has kept, by the sample's number in its unit."""
        try:
            data = self._replies_path(unit).read_bytes()
        except FileNotFoundError:  # another rank may remove it at any time
            return {}
        lines = (line.partition(b" ") for line in data.split(b"\n"))
        kept = (list(map(int, rest.split())) for crc, _, rest in lines if crc == _checksum(rest))
        return {numbers[0]: numbers[1:] for numbers in kept if numbers}

    def _replies_path(self, unit: Unit) -> Path:
        return self.unit_path(unit).with_suffix(".replies")

    def is_intact(self, unit: Unit, x: Ids) -> bool:
        """Whether `x`, read back from the disk, is what was saved for this unit."""
        data, path = x.astype(self._dtype).tobytes(), self._checksum_path(unit)
        if path.is_file() and re.fullmatch(b"[0-9a-f]{8}", recorded := read_small(path)):
            return recorded == _checksum(data)
        # Release 0.1.0 kept no checksums. A lost disk block reads as zeros, and a false alarm
        # costs only the time to sample the unit again.
        return bytes(_SUSPICIOUS_ZEROS * self._dtype.itemsize) not in data

    def _checksum_path(self, unit: Unit) -> Path:
        return self.unit_path(unit).with_suffix(".crc32")

    def load(self, unit: Unit) -> Ids:
        return np.fromfile(self.unit_path(unit), self._dtype).reshape(self.samples(unit), -1)

    def is_saved(self, unit: Unit) -> bool:
        path = self.unit_path(unit)
        return path.exists() and path.stat().st_size == self.samples(unit) * self._row_bytes

    @property
    def _row_bytes(self) -> int:
        return self.record.identity.settings.block_size * self._dtype.itemsize

    def samples_done(self) -> int:
        """How far the run has got, without checking its rows. A unit being folded counts once."""
        staged = {s: self.path / staging.data_names(s)[0] for s in self.record.blocks}
        rows = {
            s: p.stat().st_size // self._row_bytes if p.exists() else 0 for s, p in staged.items()
        }
        per_block = self.record.identity.settings.samples_per_chunk
        return sum(
            self.samples(unit)
            if unit.stop * per_block <= rows[unit.split] or self.is_saved(unit)
            else len(self.replies(unit))
            for unit in self.units()
        )


def _checksum(data: bytes) -> bytes:
    return b"%08x" % zlib.crc32(data)


def progress_of(folder: Path) -> tuple[int, int, str] | None:
    """The number of samples done, the number in all, and the command that continues the run."""
    work = Work.found_in(folder)
    if work is None:
        return None
    total = sum(map(work.samples, work.units()))
    done = total if staging.is_publishing(folder) else work.samples_done()
    return done, total, work.resume_command()
