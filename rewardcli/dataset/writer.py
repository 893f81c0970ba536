"""Writes a split a few rows at a time, and describes what was written.

Blocks are written as format 2, through `append` or `write`. Documents, answers and chat are
written as format 3:

    rows = RowsRecord(kind="chat", end_ids=[2], pad_id=2, left_out={"long prompts": 3})
    writer = SplitWriter(work, "train", N, vocab_size, per_block, rows)
    writer.write(start, *writer.arrays(ids, spans, natural))  # for each batch of samples
    writer.write_messages(exchanges)  # for chat only, once, at any time before `record`
    publish_dataset(folder, Manifest(..., splits={"train": writer.record()}, rows=rows))

Every natural row has `per_block` samples. A sample keeps to P <= K < L <= N, shares P and its
first K ids with its natural row, and has K below that row's length. An end id after the prompt is
the last id of its row, so what a chat template writes after the end of the turn is not stored. A
sample that is shorter than N ends with an end id.

Messages cannot be recovered exactly from a template's ids, so a chat dataset stores them too.

Format 3 has no `SPLIT_metadata.txt`. The loader of `prepare_reward_data.py` finds a dataset by
that file, and would take prompts and padding for text.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardcli.dataset import staging
from rewardcli.dataset.manifest import MANIFEST, Manifest, RowsRecord, SplitRecord
from rewardcli.dataset.metadata import Metadata, metadata_name
from rewardcli.dataset.samples import Exchange, Integers, NaturalRows, labels_of
from rewardcli.files import naming, sha256
from rewardcli.publish import new_stage, swap, write_files
from rewardcli.tokenization.base import Ids, id_dtype


class SplitWriter:
    """Writes one split's files. With `per_block`, the natural rows are stored too.

    `rows` makes it a split of format 3, which needs `per_block`.
    """

    def __init__(
        self,
        folder: Path,
        split: str,
        block_size: int,
        vocab_size: int,
        per_block: int | None = None,
        rows: RowsRecord | None = None,
    ) -> None:
        self._block_size, self._per_block, self._rows = block_size, per_block, rows
        self._dtype = id_dtype(vocab_size)
        files = 6 if rows else 4 if per_block else 2
        self._paths = [folder / name for name in staging.data_names(split)[:files]]
        dtypes = [self._dtype.str, "<f4", self._dtype.str, "<u8", "<u4", "<u4"]
        self._dtypes = [np.dtype(dtype) for dtype in dtypes[:files]]
        self._messages = folder / staging.messages_name(split)
        for path in self._paths:
            path.touch()

    def _sizes(self, samples: int) -> list[int]:
        row, blocks = self._block_size * self._dtype.itemsize, samples // (self._per_block or 1)
        sizes = [samples * row, samples * 8, blocks * row, blocks * 8, samples * 12, blocks * 8]
        return sizes[: len(self._paths)]

    @property
    def samples(self) -> int:
        """The number of samples that are complete in every file."""
        group = self._per_block or 1
        pairs = zip(self._paths, self._sizes(group), strict=True)
        return group * min(path.stat().st_size // size for path, size in pairs if size)

    def truncate(self, samples: int) -> None:
        for path, size in zip(self._paths, self._sizes(samples), strict=True):
            os.truncate(path, size)

    def arrays(self, ids: Ids, spans: Integers, natural: NaturalRows) -> list[NDArray[Any]]:
        """What each file of format 3 holds for these samples, with labels and padding filled in.

        `ids` is [S, N], `spans` is [S, 3], and `natural` has S / per_block rows, with offsets.
        """
        if self._rows is None or natural.offset is None:
            raise ValueError("Format 3 needs a RowsRecord, and natural rows with offsets.")
        position, pad_id = np.arange(self._block_size), self._rows.pad_id
        return [
            np.where(position < spans[:, 2:], ids, pad_id),
            labels_of(spans).astype(np.float32),
            np.where(position < natural.length[:, None], natural.ids, pad_id),
            natural.offset,
            spans,
            np.stack([natural.prompt_length, natural.length], axis=1),
        ]

    def append(self, *arrays: NDArray[Any]) -> None:
        self.write(self.samples, *arrays)

    def write(self, start: int, *arrays: NDArray[Any]) -> None:
        """Write samples from row `start` on. They are on disk when this returns.

        There is an array for each file, in the order of `staging.data_names`.
        """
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

    def write_messages(self, exchanges: Iterable[Exchange]) -> None:
        """Store the messages of every natural row, in order, in place of any stored before."""
        with naming(self._messages), self._messages.open("wb") as file:
            for exchange in exchanges:
                file.write(json.dumps(exchange, separators=(",", ":")).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def record(self) -> SplitRecord:
        messages = [self._messages] if self._rows and self._rows.kind == "chat" else []
        return SplitRecord(
            samples=self.samples,
            block_size=self._block_size,
            dtype="uint16" if self._dtype.itemsize == 2 else "uint32",
            blocks=self.samples // self._per_block if self._per_block else None,
            sha256={path.name: sha256(path) for path in self._paths + messages},
            messages_bytes=self._messages.stat().st_size if messages else None,
        )


def descriptions(manifest: Manifest) -> dict[str, bytes]:
    """The manifest and, for blocks, each split's metadata, by file name."""
    files = {MANIFEST: manifest.to_bytes()}
    for split, record in () if manifest.rows else manifest.splits.items():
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
