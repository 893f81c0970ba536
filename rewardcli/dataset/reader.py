"""Opens a dataset of any format version, and reads it as `Samples`. It does not need torch.

An open dataset is the one that its folder held at that moment. If another takes its place, the
next read raises an error, so that no command mixes the two.
"""

import json
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rewardcli.dataset import staging
from rewardcli.dataset.manifest import (
    MANIFEST,
    SPLITS,
    Manifest,
    RowsRecord,
    SplitRecord,
    read_manifest,
)
from rewardcli.dataset.metadata import metadata_name, read_metadata
from rewardcli.dataset.samples import Exchange, Integers, NaturalRows, Samples
from rewardcli.dataset.table import FileState, Table, changed_while_read, file_state
from rewardcli.dataset.work import progress_of
from rewardcli.errors import DatasetError, RewardDataPrepError, TokenizationMismatchError, command
from rewardcli.files import StrPath, sha256
from rewardcli.tokenization.base import Ids
from rewardcli.tokenization.info import TokenizationInfo

_OPEN_ATTEMPTS = 3


@dataclass(frozen=True)
class SplitData:
    """One split. Its tables are for code that handles bytes; all other code reads `Samples`."""

    name: str
    x: Table
    y: Table
    natural: Table | None = None
    """[blocks, N]: sample i comes from block i // per_block."""
    offsets: Table | None = None
    """[blocks, 1]: where each block starts in its split of the corpus, in tokens."""
    stored: SplitRecord | None = None
    spans: Table | None = None
    """[samples, 3]: P, K and L. This and the fields below belong to format 3."""
    natural_spans: Table | None = None
    """[blocks, 2]: the prompt length and the length of each natural row."""
    messages: Table | None = None
    """[bytes, 1]: for chat, a line of JSON for each natural row."""
    rows: RowsRecord | None = None

    @property
    def samples(self) -> int:
        return self.x.rows

    @property
    def block_size(self) -> int:
        return self.x.columns

    @property
    def blocks(self) -> int | None:
        """How many natural blocks are stored. None for a dataset that keeps none."""
        return self.natural.rows if self.natural else None

    @property
    def per_block(self) -> int | None:
        return self.samples // self.blocks if self.blocks else None

    @property
    def tables(self) -> list[Table]:
        of_blocks = (self.x, self.y, self.natural, self.offsets)
        return list(filter(None, (*of_blocks, self.spans, self.natural_spans, self.messages)))

    def read(self, start: int, stop: int) -> Samples:
        """The samples from `start` to `stop`, or to the end if that comes first."""
        rows = np.arange(start, min(stop, self.samples))
        return self._samples(rows, self.x.read(start, stop))

    def take(self, rows: Integers) -> Samples:
        """The samples with these ascending indices."""
        return self._samples(rows, self.x.take(rows))

    def windows(self) -> Iterator[tuple[int, Samples]]:
        """All samples, a few megabytes at a time, each batch with the index of its first."""
        return ((start, self.read(start, stop)) for start, stop in self.x.windows())

    def labels(self) -> Iterator[NDArray[np.float32]]:
        """All stored labels, as [rows, 2] a few megabytes at a time. No ids are read."""
        return (self.y.read(*window) for window in self.y.windows())

    def _samples(self, rows: Integers, ids: Ids) -> Samples:
        labels = self.y.take(rows)
        if not self.per_block:
            return Samples(ids, labels)
        blocks, block = np.unique(rows // self.per_block, return_inverse=True)
        spans = self.spans.take(rows).astype(np.int64) if self.spans else None
        return Samples(ids, labels, self.take_natural(blocks), block, spans)

    @property
    def natural_rows(self) -> int:
        """How many rows `take_natural` has to choose from."""
        return self.blocks or self.samples

    def take_natural(self, rows: Integers) -> NaturalRows:
        """Some natural blocks or, if none are stored, the natural parts of some samples."""
        if not (self.blocks and self.natural and self.offsets):
            samples = self.take(rows)
            return NaturalRows(samples.ids, samples.k)
        offset = self.offsets.take(rows)[:, 0].astype(np.int64)
        if self.natural_spans is None:
            return NaturalRows(self.natural.take(rows), np.full(len(rows), self.block_size), offset)
        prompt_length, length = self.natural_spans.take(rows).astype(np.int64).T
        return NaturalRows(self.natural.take(rows), length, offset, prompt_length)

    def message_lines(self) -> Iterator[bytes]:
        """The lines of a chat dataset's file of messages."""
        pending: list[bytes] = []
        for chunk in self.messages.chunks() if self.messages else ():
            *ended, rest = bytes(chunk).split(b"\n")
            for line in ended:
                yield b"".join([*pending, line])
                pending = []
            pending.append(rest)
        if any(pending):
            yield b"".join(pending)

    def exchanges(self) -> Iterator[Exchange]:
        """The messages of each natural row of a chat dataset that has passed its integrity scan."""
        return map(json.loads, self.message_lines())

    def confirm(self) -> None:
        """Raises unless the folder still holds the files that were opened."""
        for table in (self.x, self.y):
            table.open().close()

    def record(self, known: Mapping[str, str] | None = None) -> SplitRecord:
        """The split's entry in the manifest, or the one it would have. `known` has checksums."""
        paths, known = [table.path for table in self.tables], known or {}
        return self.stored or SplitRecord(
            samples=self.samples,
            block_size=self.block_size,
            dtype="uint16" if self.x.dtype.itemsize == 2 else "uint32",
            sha256={path.name: known.get(path.name) or sha256(path) for path in paths},
        )


class MappedSplit:
    """A split's ids, labels and spans, memory-mapped for fast access to one sample at a time.

    It keeps the files open, so it goes on reading them after others are moved into their place.
    """

    def __init__(self, split: SplitData) -> None:
        self._files: list[tuple[Table, FileIO]] = []
        weakref.finalize(self, _close, self._files)
        for table in filter(None, (split.x, split.y, split.spans)):
            self._files.append((table, table.open()))
        ids, labels, *spans = (table.map_file(file) for table, file in self._files)
        self._all = Samples(ids, labels, given_spans=next(iter(spans), None))

    def pair(self, index: int) -> tuple[Integers, NDArray[np.float32]]:
        """A copy of one sample's ids and label."""
        self._confirm()  # reading the map of a file that has been cut would crash the process
        ids, label = self._all.ids[index].astype(np.int64), self._all.labels[index].copy()
        self._confirm()
        return ids, label

    def spans(self, index: int) -> Integers:
        """A copy of one sample's P, K and L."""
        self._confirm()
        every, row = self._all, [index]
        stored = None if every.given_spans is None else every.given_spans[row]
        one = Samples(every.ids[row], every.labels[row], given_spans=stored)
        self._confirm()
        return np.array(one.spans[0], np.int64)

    def _confirm(self) -> None:
        for table, file in self._files:
            table.confirm(file)


def _close(files: list[tuple[Table, FileIO]]) -> None:
    for _, file in files:
        file.close()


@dataclass(frozen=True)
class Dataset:
    folder: Path
    version: int
    splits: dict[str, SplitData]
    tokenization: TokenizationInfo | None
    manifest: Manifest | None
    """None for versions 0 and 1."""

    @property
    def rows(self) -> RowsRecord | None:
        """What the rows of a format-3 dataset are. None if the rows are blocks."""
        return self.manifest.rows if self.manifest else None

    def split(self, name: str) -> SplitData:
        if name not in self.splits:
            raise DatasetError(
                f"{self.folder} has no {name} split; it has {', '.join(self.splits)}."
            )
        return self.splits[name]


def open_dataset(data_dir: StrPath) -> Dataset:
    """Reads the manifest and metadata only. A data file of the wrong size fails when it is read."""
    folder = Path(data_dir)
    for _ in range(_OPEN_ATTEMPTS):
        staging.settle(folder)
        before = _states(folder)
        try:
            dataset = _open(folder)
        except (RewardDataPrepError, FileNotFoundError):
            if _states(folder) == before:
                raise
        else:
            if _states(folder) == before:
                return dataset
    raise changed_while_read(folder)


def _states(folder: Path) -> list[FileState | None]:
    return [file_state(folder / name) for name in staging.DATASET_FILES]


def _open(folder: Path) -> Dataset:
    if not folder.is_dir():
        raise DatasetError(
            f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}."
        )
    described: dict[str, Path] = {s: folder / metadata_name(s) for s in SPLITS}
    described = {split: path for split, path in described.items() if path.is_file()}
    is_described = described or (folder / MANIFEST).is_file()
    if staging.is_publishing(folder) or (not is_described and (folder / staging.WORK).exists()):
        raise _unfinished(folder)
    if manifest := read_manifest(folder):
        return _from_manifest(folder, manifest, described)
    if not described:
        raise DatasetError(
            f"{folder} holds no reward dataset: it has no manifest.json or train_metadata.txt.",
            f"For a corpus, try: {command('detect', folder)}",
        )

    metadata = {split: read_metadata(path) for split, path in described.items()}
    known = [m.tokenization for m in metadata.values() if m.tokenization]
    if len(known) == 2 and (difference := known[0].difference(known[1])):
        raise TokenizationMismatchError(
            f"The splits of {folder} differ in tokenizer: {difference}."
        )
    splits = {s: _split(folder, s, m.samples, m.block_size, m.dtype) for s, m in metadata.items()}
    return Dataset(folder, int(bool(known)), splits, next(iter(known), None), None)


def _from_manifest(folder: Path, manifest: Manifest, described: dict[str, Path]) -> Dataset:
    splits: dict[str, SplitData] = {}
    for split, record in manifest.splits.items():
        blocks = record.blocks
        if blocks is not None and (record.samples % blocks if blocks else record.samples):
            raise DatasetError(
                f"{folder}: {record.samples:,} {split} samples do not divide among "
                f"{blocks:,} blocks."
            )
        splits[split] = _split(
            folder, split, record.samples, record.block_size, record.dtype, record, manifest.rows
        )
        if split not in described:
            continue
        # A program that knows nothing of the manifest may have rewritten the split since.
        text = read_metadata(described[split])
        if text.samples != record.samples or (
            text.samples and text.block_size != record.block_size
        ):
            raise DatasetError(
                f"{described[split]} says {text.samples:,} samples of {text.block_size:,}, but "
                f"manifest.json says {record.samples:,} of {record.block_size:,}.",
                "If another program rewrote the dataset, delete manifest.json and migrate it.",
            )
        known = manifest.tokenization
        if known and text.tokenization and (difference := known.difference(text.tokenization)):
            raise TokenizationMismatchError(
                f"manifest.json and {described[split]} differ in tokenizer: {difference}."
            )
    if not splits:
        raise DatasetError(f"The manifest of {folder} lists no splits.")
    return Dataset(folder, manifest.format_version, splits, manifest.tokenization, manifest)


def _split(
    folder: Path,
    name: str,
    samples: int,
    size: int,
    dtype: str,
    record: SplitRecord | None = None,
    rows: RowsRecord | None = None,
) -> SplitData:
    x, y, natural, offsets, spans, natural_spans = staging.data_names(name)
    blocks, checksums = (record.blocks, record.sha256) if record else (None, {})
    messages = record.messages_bytes if record and rows else None

    def table(file: str, dtype: str, count: int, columns: int) -> Table:
        little_endian = np.dtype(dtype).newbyteorder("<")
        return Table(folder / file, little_endian, count, columns, checksums.get(file))

    return SplitData(
        name,
        table(x, dtype, samples, size),
        table(y, "float32", samples, 2),
        None if blocks is None else table(natural, dtype, blocks, size),
        None if blocks is None else table(offsets, "uint64", blocks, 1),
        record,
        table(spans, "uint32", samples, 3) if rows else None,
        table(natural_spans, "uint32", blocks or 0, 2) if rows else None,
        None if messages is None else table(staging.messages_name(name), "uint8", messages, 1),
        rows,
    )


def _unfinished(folder: Path) -> DatasetError:
    found = progress_of(folder)
    if found is None:
        return DatasetError(
            f"{folder} is unfinished: its writer was stopped.", "Run the same command again."
        )
    done, total, resume = found
    return DatasetError(
        f"{folder} is unfinished: {done:,} of {total:,} samples ({done / max(total, 1):.0%}) are "
        "done.",
        f"If it is not still running, continue with: {resume}",
    )
