"""Writes a split a few rows at a time, and describes what was written."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardcli.dataset import staging
from rewardcli.dataset.manifest import MANIFEST, Manifest, SplitRecord
from rewardcli.dataset.metadata import Metadata, metadata_name
from rewardcli.files import naming, sha256
from rewardcli.publish import new_stage, swap, write_files
from rewardcli.tokenization.base import Ids, id_dtype


class SplitWriter:
    """Writes one split's files. With `per_block`, the natural blocks are stored too."""

    def __init__(
        self,
        folder: Path,
        split: str,
        block_size: int,
        vocab_size: int,
        per_block: int | None = None,
    ) -> None:
        self._block_size, self._per_block = block_size, per_block
        self._dtype = id_dtype(vocab_size)
        self._paths = [folder / name for name in staging.data_names(split)[: 4 if per_block else 2]]
        dtypes = [self._dtype, np.dtype("<f4"), self._dtype, np.dtype("<u8")]
        self._dtypes = dtypes[: len(self._paths)]
        for path in self._paths:
            path.touch()

    def _sizes(self, samples: int) -> list[int]:
        row, blocks = self._block_size * self._dtype.itemsize, samples // (self._per_block or 1)
        return [samples * row, samples * 8, blocks * row, blocks * 8][: len(self._paths)]

    @property
    def samples(self) -> int:
        """The number of samples that are complete in every file."""
        group = self._per_block or 1
        pairs = zip(self._paths, self._sizes(group), strict=True)
        return group * min(path.stat().st_size // size for path, size in pairs if size)

    def truncate(self, samples: int) -> None:
        for path, size in zip(self._paths, self._sizes(samples), strict=True):
            os.truncate(path, size)

    def append(self, x: Ids, y: NDArray[Any], *natural_and_offsets: Ids) -> None:
        self.write(self.samples, x, y, *natural_and_offsets)

    def write(self, start: int, x: Ids, y: NDArray[Any], *natural_and_offsets: Ids) -> None:
        """Write samples from row `start` on. They are on disk when this returns."""
        arrays = (x, y, *natural_and_offsets)
        for path, at, dtype, array in zip(
            self._paths, self._sizes(start), self._dtypes, arrays, strict=True
        ):
            with naming(path), path.open("r+b") as file:
                file.seek(at)
                file.write(np.ascontiguousarray(array, dtype).tobytes())
                file.flush()
                os.fsync(file.fileno())

    def read(self, start: int, stop: int) -> list[NDArray[Any]]:
        """What `write` stored for these samples, as a flat array for each file."""
        spans = zip(self._paths, self._dtypes, self._sizes(start), self._sizes(stop), strict=True)
        return [
            np.fromfile(path, dtype, (end - at) // dtype.itemsize, offset=at)
            for path, dtype, at, end in spans
        ]

    def record(self) -> SplitRecord:
        return SplitRecord(
            samples=self.samples,
            block_size=self._block_size,
            dtype="uint16" if self._dtype.itemsize == 2 else "uint32",
            blocks=self.samples // self._per_block if self._per_block else None,
            sha256={path.name: sha256(path) for path in self._paths},
        )


def descriptions(manifest: Manifest) -> dict[str, bytes]:
    """The manifest and each split's metadata, by file name."""
    files = {MANIFEST: manifest.to_bytes()}
    for split, record in manifest.splits.items():
        metadata = Metadata(record.samples, record.block_size, record.dtype, manifest.tokenization)
        files[metadata_name(split)] = metadata.to_bytes()
    return files


def publish_dataset(folder: Path, manifest: Manifest) -> None:
    """Describe the data in the work folder, and put it in place of the dataset in `folder`.

    A data file that the manifest lists and the work folder lacks is kept from the old dataset.
    """
    work, files = folder / staging.WORK, descriptions(manifest)
    write_files(work, files)
    data = {name for record in manifest.splits.values() for name in record.sha256}
    kept = {name for name in data if not (work / name).exists()}
    owned = set(staging.owned_files(folder)) - kept
    swap(work, owned, last=staging.DESCRIPTIONS, names=(data - kept) | set(files))


def update_descriptions(folder: Path, files: dict[str, bytes]) -> None:
    """Add or replace descriptions and their backups in a locked folder, leaving the data alone.

    The new ones never contradict the old, so the dataset opens at every instant.
    """
    with new_stage(folder) as stage:
        write_files(stage, files)
        owned = [name for name in staging.owned_files(folder) if name in files]
        swap(stage, owned, last=staging.DESCRIPTIONS, gapless=True)
