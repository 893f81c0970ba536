"""Writes a split a few rows at a time, and describes what was written."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rewardcli.dataset import staging
from rewardcli.dataset.manifest import MANIFEST, SPLITS, Manifest, SplitRecord
from rewardcli.dataset.metadata import Metadata, metadata_name
from rewardcli.dataset.reader import open_dataset
from rewardcli.errors import ConfigurationError, DatasetError, TokenizationMismatchError
from rewardcli.files import StrPath, locked, sha256, write_atomically
from rewardcli.tokenization.base import Ids, id_dtype
from rewardcli.tokenization.info import TokenizationInfo

_ROWS_AT_ONCE = 4096


class SplitWriter:
    """Appends to one split's files. With `per_block`, the natural blocks are stored too."""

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
        for path in self._paths:
            path.touch()

    def _sizes(self, samples: int) -> list[int]:
        row, blocks = self._block_size * self._dtype.itemsize, samples // (self._per_block or 1)
        return [samples * row, samples * 8, blocks * row, blocks * 8][: len(self._paths)]

    @property
    def samples(self) -> int:
        """How many rows stand whole in every file."""
        group = self._per_block or 1
        pairs = zip(self._paths, self._sizes(group), strict=True)
        return group * min(path.stat().st_size // size for path, size in pairs if size)

    def truncate(self, samples: int) -> None:
        for path, size in zip(self._paths, self._sizes(samples), strict=True):
            os.truncate(path, size)

    def append(self, x: Ids, y: NDArray[Any], *natural_and_offsets: Ids) -> None:
        """On disk when this returns."""
        arrays, dtypes = (x, y, *natural_and_offsets), (self._dtype, "<f4", self._dtype, "<u8")
        for path, array, dtype in zip(self._paths, arrays, dtypes[: len(arrays)], strict=True):
            with path.open("ab") as file:
                file.write(np.ascontiguousarray(array, dtype).tobytes())
                file.flush()
                os.fsync(file.fileno())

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
    """Describe the data in the work folder, and put it in place of what the manifest leaves out."""
    files = descriptions(manifest)
    for name, content in files.items():
        write_atomically(folder / staging.WORK / name, content)
    kept = {*files, *(name for record in manifest.splits.values() for name in record.sha256)}
    staging.publish(folder, remove=[name for name in staging.DATASET_FILES if name not in kept])


def save_reward_dataset(
    samples_x: ArrayLike,
    samples_y: ArrayLike,
    output_dir: StrPath,
    split_name: str,
    tokenization_info: TokenizationInfo | Mapping[str, Any] | None = None,
) -> None:
    """Write or replace one split: ids [samples, N] and labels [samples, 2]. The other is kept."""
    if split_name not in SPLITS:
        raise ConfigurationError(f"split_name is {split_name!r}; it must be 'train' or 'val'.")
    info = tokenization_info
    if isinstance(info, Mapping):
        info = TokenizationInfo.from_dict(info)
    x, y = _checked(samples_x, samples_y, info)
    folder = Path(output_dir)
    with locked(folder):
        staging.finish_publishing(folder)
        if (folder / staging.WORK / staging.RUN).exists():
            raise DatasetError(
                f"{folder} holds an unfinished `prepare` run.", "Finish it, or use another folder."
            )
        others, info = _other_split(folder, split_name, info)
        _checked(x, y, info)  # the other split may have supplied the vocabulary
        staging.discard_work(folder)
        (folder / staging.WORK).mkdir()
        vocab_size = info.vocab_size if info else int(x.max(initial=0)) + 1
        writer = SplitWriter(folder / staging.WORK, split_name, x.shape[1], vocab_size)
        for start in range(0, len(x), _ROWS_AT_ONCE):
            writer.append(x[start : start + _ROWS_AT_ONCE], y[start : start + _ROWS_AT_ONCE])
        records: dict[Any, SplitRecord] = others | {split_name: writer.record()}
        splits = dict(sorted(records.items()))
        publish_dataset(folder, Manifest(tokenization=info, splits=splits))


def _other_split(
    folder: Path, split: str, info: TokenizationInfo | None
) -> tuple[dict[str, SplitRecord], TokenizationInfo | None]:
    other = next(name for name in SPLITS if name != split)
    if not ((folder / metadata_name(other)).exists() or (folder / MANIFEST).exists()):
        return {}, info
    dataset = open_dataset(folder)
    if other not in dataset.splits:
        return {}, info
    known = dataset.tokenization
    if info and known and (difference := info.difference(known)):
        raise TokenizationMismatchError(
            f"The new {split} split and the {other} split in {folder} use different tokenizers: "
            f"{difference}.",
            "Write to another folder.",
        )
    if known and not (info and (info.fingerprint or not known.fingerprint)):
        info = known  # the fuller record of the two
    return {other: dataset.splits[other].record()}, info


def _checked(
    samples_x: ArrayLike, samples_y: ArrayLike, info: TokenizationInfo | None
) -> tuple[Ids, NDArray[Any]]:
    try:
        x, y = np.asarray(samples_x), np.asarray(samples_y, np.float32)
    except (ValueError, TypeError) as error:
        raise DatasetError(f"The samples are not rows of numbers of one length: {error}") from error
    if x.size == 0 and y.size == 0:
        return np.empty((0, x.shape[1] if x.ndim == 2 else 0), np.int64), np.empty((0, 2))
    if x.ndim != 2 or x.dtype.kind not in "iu" or y.shape != (len(x), 2):
        raise DatasetError(
            f"Expected integer ids [samples, N] and labels [samples, 2]; got {x.dtype} "
            f"{list(x.shape)} and {list(y.shape)}."
        )
    limit = info.vocab_size if info else 1 << 32
    if x.min() < 0 or x.max() >= limit:
        raise DatasetError(f"Ids run from {x.min()} to {x.max()}, outside 0 to {limit - 1}.")
    if not np.isfinite(y).all():
        raise DatasetError("A label is NaN or infinite.")
    return x, y
