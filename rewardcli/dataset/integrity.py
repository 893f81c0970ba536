"""Reads every byte of a dataset once, in flat memory, and names what is damaged."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardcli.dataset.manifest import SPLITS
from rewardcli.dataset.reader import Dataset, SplitData
from rewardcli.dataset.samples import Samples
from rewardcli.dataset.staging import data_names
from rewardcli.dataset.table import Table
from rewardcli.errors import DatasetError, command
from rewardcli.progress import Progress, silent
from rewardcli.tokenization.detection import HIGH_IDS, IdSpread

_LABEL_TOLERANCE = 1e-6  # a float32 near 1 is exact to 6e-8


@dataclass(frozen=True)
class IntegrityScan:
    faults: dict[str, str]
    """A sentence for each kind of fault found: sizes, checksums, ids, labels or prefixes."""
    sha256: dict[str, str] = field(default_factory=dict)
    """Checksums by file name. If a file has the wrong size, nothing is read and this is empty."""
    crossovers: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """By split, how many rows have each K in 0..N."""
    ids: IdSpread | None = None


def scan(dataset: Dataset, progress: Progress = silent) -> IntegrityScan:
    if faults := _size_faults(dataset):
        return IntegrityScan({"sizes": "; ".join(faults) + "."})
    reading = _Pass(dataset, progress)
    crossovers = {name: reading.read_split(split) for name, split in dataset.splits.items()}
    sha256 = {name: digest.hexdigest() for name, digest in reading.digests.items()}
    found = reading.faults()
    if changed := _changed_files(dataset, sha256):
        found["checksums"] = f"Changed since the manifest was written: {', '.join(changed)}."
    return IntegrityScan(found, sha256, crossovers, reading.spread())


def verified(dataset: Dataset, progress: Progress = silent) -> IntegrityScan:
    """Scans a dataset that something is to be made from, and raises if it is damaged."""
    result = scan(dataset, progress)
    if result.faults:
        raise DatasetError(
            f"{dataset.folder} is damaged, so nothing was written. "
            + " ".join(result.faults.values()),
            "Copy or make the dataset again.",
            f"For the whole report: {command('inspect', dataset.folder)}",
        )
    return result


def _size_faults(dataset: Dataset) -> list[str]:
    faults: list[str] = []
    for split in dataset.splits.values():
        faults += filter(None, (table.size_fault() for table in split.tables))
        if split.samples and not split.block_size:
            faults.append(f"the {split.name} samples have a block size of 0")
    for name in SPLITS:
        stray = dataset.folder / data_names(name)[0]
        if name not in dataset.splits and stray.exists():
            faults.append(f"{stray} is there, but no metadata describes a {name} split")
    return faults


def _changed_files(dataset: Dataset, sha256: dict[str, str]) -> list[str]:
    return [
        table.path.name
        for split in dataset.splits.values()
        for table in split.tables
        if split.stored and split.stored.sha256.get(table.path.name) != sha256[table.path.name]
    ]


class _Pass:
    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        tables = [table for split in dataset.splits.values() for table in split.tables]
        self.digests = {table.path.name: hashlib.sha256() for table in tables}
        self._vocab_size = dataset.tokenization.vocab_size if dataset.tokenization else 1 << 32
        self._progress = progress
        self._done, self._total = 0, sum(table.size for table in tables)
        self._first: dict[str, str] = {}
        self._bad_rows: Counter[str] = Counter()
        self._ids = self._high_ids = self._largest = 0

    def faults(self) -> dict[str, str]:
        more = {kind: f" {n:,} rows have such a fault." for kind, n in self._bad_rows.items()}
        return {
            kind: first + (more[kind] if self._bad_rows[kind] > 1 else "")
            for kind, first in self._first.items()
        }

    def spread(self) -> IdSpread | None:
        return IdSpread(self._ids, self._largest, self._high_ids / self._ids) if self._ids else None

    def read_split(self, split: SplitData) -> NDArray[np.int64]:
        histogram = np.zeros(split.block_size + 1 if split.samples else 1, np.int64)
        for start, samples in split.windows():
            # The ids and labels are their files' bytes, so one read serves the checksums too.
            self._hash(split.x, samples.ids)
            self._hash(split.y, samples.labels)
            histogram += np.bincount(samples.k, minlength=len(histogram))
            self._check_ids(split.x, start, samples.ids)
            is_sound = self._check_labels(split, start, samples)
            self._check_prefixes(split, start, samples, is_sound)
        for table in (table for table in split.tables if table not in (split.x, split.y)):
            for start, stop in table.windows():
                rows = table.read(start, stop)
                self._hash(table, rows)
                if table is split.natural:
                    self._check_ids(table, start, rows)
        return histogram

    def _hash(self, table: Table, rows: NDArray[Any]) -> None:
        self.digests[table.path.name].update(rows.data)
        self._done += rows.nbytes
        self._progress("Checking the data", self._done, self._total, "bytes")

    def _note(self, kind: str, bad: NDArray[Any], describe: Callable[[int], str]) -> None:
        if bad.any():
            self._first.setdefault(kind, describe(int(bad.argmax())))
            self._bad_rows[kind] += int(np.count_nonzero(bad))

    def _check_ids(self, table: Table, start: int, ids: NDArray[Any]) -> None:
        largest = int(ids.max(initial=0))
        self._ids += ids.size
        self._high_ids += int(np.count_nonzero(ids >= HIGH_IDS))
        self._largest = max(self._largest, largest)
        if largest < self._vocab_size:
            return
        outside = ids >= self._vocab_size

        def describe(row: int) -> str:
            position = int(outside[row].argmax())
            return (
                f"{table.path.name} has id {ids[row, position]} at row {start + row}, position "
                f"{position}, outside the vocabulary of {self._vocab_size:,} ids."
            )

        self._note("ids", ids.max(axis=1) >= self._vocab_size, describe)

    def _check_labels(self, split: SplitData, start: int, samples: Samples) -> NDArray[np.bool]:
        """Returns which rows have a sound label."""
        y, exact = samples.labels, samples.exact_labels
        sound = np.asarray((np.abs(y - exact) <= _LABEL_TOLERANCE).all(axis=1))

        def describe(row: int) -> str:
            natural, sampled = y[row].tolist()
            if not np.isfinite(y[row]).all():
                cause = "is not finite"
            elif abs(natural + sampled - 1) > _LABEL_TOLERANCE:
                cause = "does not sum to 1"
            elif min(natural, sampled) < 0:
                cause = "is outside 0 to 1"
            else:
                cause = f"is not a multiple of 1/{samples.length[row] - samples.prompt_length[row]}"
            return (
                f"{split.y.path.name} has the label [{natural:.6g}, {sampled:.6g}] at row "
                f"{start + row}, which {cause}."
            )

        self._note("labels", ~sound, describe)
        return sound

    def _check_prefixes(
        self, split: SplitData, start: int, samples: Samples, is_sound: NDArray[np.bool]
    ) -> None:
        if samples.natural is None:
            return
        differs = samples.ids != samples.natural.ids[samples.block]
        first = differs.argmax(axis=1)
        self._note(
            "prefixes",
            differs.any(axis=1) & (first < samples.k) & is_sound,
            lambda row: (
                f"Row {start + row} of {split.x.path.name} is labelled natural for "
                f"{samples.k[row]} tokens, but leaves its natural block at position {first[row]}."
            ),
        )
