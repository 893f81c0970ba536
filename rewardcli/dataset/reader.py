"""Opens a dataset of any version. Needs no torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardcli.dataset import staging
from rewardcli.dataset.manifest import SPLITS, Manifest, SplitRecord, read_manifest
from rewardcli.dataset.metadata import metadata_name, read_metadata
from rewardcli.dataset.work import progress_of
from rewardcli.errors import DatasetError, TokenizationMismatchError, command
from rewardcli.files import StrPath, sha256
from rewardcli.tokenization.info import TokenizationInfo

_WINDOW_BYTES = 1 << 22


@dataclass(frozen=True)
class Table:
    """A file of equal rows."""

    path: Path
    dtype: np.dtype[Any]
    rows: int
    columns: int

    def size_fault(self) -> str | None:
        expected = self.rows * self.columns * self.dtype.itemsize
        if not self.path.is_file():
            return f"{self.path} is missing"
        if (size := self.path.stat().st_size) != expected:
            return (
                f"{self.path} has {size:,} bytes, but {self.rows:,} rows of {self.columns:,} "
                f"{self.dtype.name} need {expected:,}"
            )
        return None

    def map(self) -> NDArray[Any]:
        """The whole file, read-only and memory-mapped."""
        if fault := self.size_fault():
            raise DatasetError(f"{fault}.", "Copy or make the dataset again.")
        if not self.rows * self.columns:
            return np.empty((self.rows, self.columns), self.dtype)
        return np.memmap(self.path, self.dtype, "r", shape=(self.rows, self.columns))

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """A copy of some rows. Unlike a pass over the map, passes of this keep memory flat."""
        return np.array(self.map()[start:stop])

    @property
    def window(self) -> int:
        """How many rows to hold at a time."""
        return max(1, _WINDOW_BYTES // max(1, self.columns * self.dtype.itemsize))

    def spans(self) -> Iterator[tuple[int, int]]:
        """(start, stop) of each window of rows, for a pass with `read`."""
        starts = range(0, self.rows, self.window)
        return ((start, min(start + self.window, self.rows)) for start in starts)

    def take(self, rows: NDArray[np.int64]) -> NDArray[Any]:
        """A copy of ascending `rows`. Each window has its own map, so memory stays flat."""
        groups = np.split(rows, np.flatnonzero(np.diff(rows // self.window)) + 1)
        return np.concatenate([np.array(self.map()[group]) for group in groups])


@dataclass(frozen=True)
class SplitData:
    name: str
    x: Table
    y: Table
    natural: Table | None = None
    """[blocks, N]: sample i comes from block i // per_block."""
    offsets: Table | None = None
    """[blocks, 1]: where each block starts in its split of the corpus, in tokens."""
    stored: SplitRecord | None = None

    @property
    def samples(self) -> int:
        return self.x.rows

    @property
    def block_size(self) -> int:
        return self.x.columns

    @property
    def per_block(self) -> int | None:
        return self.samples // self.natural.rows if self.natural and self.natural.rows else None

    @property
    def tables(self) -> list[Table]:
        return [table for table in (self.x, self.y, self.natural, self.offsets) if table]

    def crossovers(self, labels: NDArray[Any]) -> NDArray[np.int64]:
        """The K of each label [..., 2]; in 0..N even where the label is damaged."""
        share = np.nan_to_num(labels[..., 0]).clip(0, 1).astype(np.float64)
        crossover: NDArray[np.int64] = np.rint(share * self.block_size).astype(np.int64)
        return crossover

    def record(self, known: Mapping[str, str] | None = None) -> SplitRecord:
        """Its entry in the manifest, or the one it would have. `known` checksums save a read."""
        paths, known = [table.path for table in self.tables], known or {}
        return self.stored or SplitRecord(
            samples=self.samples,
            block_size=self.block_size,
            dtype="uint16" if self.x.dtype.itemsize == 2 else "uint32",
            sha256={path.name: known.get(path.name) or sha256(path) for path in paths},
        )


@dataclass(frozen=True)
class Dataset:
    folder: Path
    version: int
    splits: dict[str, SplitData]
    tokenization: TokenizationInfo | None
    manifest: Manifest | None
    """None for versions 0 and 1."""

    def split(self, name: str) -> SplitData:
        if name not in self.splits:
            raise DatasetError(
                f"{self.folder} has no {name} split; it has {', '.join(self.splits)}."
            )
        return self.splits[name]


def open_dataset(data_dir: StrPath) -> Dataset:
    """Reads the descriptions only: a data file of the wrong size fails when it is mapped."""
    folder = Path(data_dir)
    if not folder.is_dir():
        raise DatasetError(
            f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}."
        )
    described: dict[str, Path] = {s: folder / metadata_name(s) for s in SPLITS}
    described = {split: path for split, path in described.items() if path.is_file()}
    if staging.is_publishing(folder) or (not described and (folder / staging.WORK).exists()):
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
            folder, split, record.samples, record.block_size, record.dtype, record
        )
        if split not in described:
            continue
        # The old script may have written here since, and it knows nothing of the manifest.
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
    folder: Path, name: str, samples: int, size: int, dtype: str, record: SplitRecord | None = None
) -> SplitData:
    x, y, natural, offsets = (folder / file for file in staging.data_names(name))
    ids = np.dtype(dtype).newbyteorder("<")
    blocks = record.blocks if record else None
    return SplitData(
        name,
        Table(x, ids, samples, size),
        Table(y, np.dtype("<f4"), samples, 2),
        None if blocks is None else Table(natural, ids, blocks, size),
        None if blocks is None else Table(offsets, np.dtype("<u8"), blocks, 1),
        record,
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
