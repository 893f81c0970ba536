"""Reads every byte of a dataset once, in flat memory, and names what is damaged."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardcli.dataset import row_faults
from rewardcli.dataset.manifest import SPLITS, RowsRecord
from rewardcli.dataset.reader import Dataset, SplitData
from rewardcli.dataset.samples import Samples
from rewardcli.dataset.staging import data_names
from rewardcli.dataset.table import Table
from rewardcli.errors import DatasetError, command
from rewardcli.progress import Progress, silent
from rewardcli.tokenization.detection import HIGH_IDS, IdSpread

_LABEL_TOLERANCE = 1e-6  # a float32 near 1 is exact to 6e-8
_LABEL_BINS = 20


@dataclass
class RowTotals:
    """Sums over the samples of a format-3 split."""

    prompt: int = 0
    natural: int = 0
    sampled: int = 0
    """These three count tokens."""
    ended: int = 0
    """How many samples end with an end id. The others were cut off at N."""
    label: float = 0.0
    label_counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(_LABEL_BINS, np.int64))
    """How many samples have a natural share in each of 20 equal ranges from 0 to 1."""

    def add(self, samples: Samples, rows: RowsRecord) -> None:
        p, k, length = samples.spans.sum(axis=0).tolist()
        self.prompt += p
        self.natural += k - p
        self.sampled += length - k
        self.ended += int(row_faults.has_end(rows, samples.ids, samples.length).sum())
        shares = samples.exact_labels[:, 0]
        self.label += float(shares.sum())
        self.label_counts += np.histogram(shares, _LABEL_BINS, (0, 1))[0]


@dataclass(frozen=True)
class IntegrityScan:
    faults: dict[str, str]
    """A sentence for each kind of fault found: sizes, checksums, ids, labels or prefixes, and in
    format 3 also spans, stops, padding or messages."""
    sha256: dict[str, str] = field(default_factory=dict)
    """Checksums by file name. If a file has the wrong size, nothing is read and this is empty."""
    crossovers: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """By split, how many rows have each K in 0..N."""
    ids: IdSpread | None = None
    totals: dict[str, RowTotals] = field(default_factory=dict)
    """By split, for format 3."""


def scan(dataset: Dataset, progress: Progress = silent) -> IntegrityScan:
    if faults := _size_faults(dataset):
        return IntegrityScan({"sizes": "; ".join(faults) + "."})
    reading = _Pass(dataset, progress)
    crossovers = {name: reading.read_split(split) for name, split in dataset.splits.items()}
    sha256 = {name: digest.hexdigest() for name, digest in reading.digests.items()}
    found = reading.faults()
    if changed := _changed_files(dataset, sha256):
        found["checksums"] = f"Changed since the manifest was written: {', '.join(changed)}."
    if fault := next(filter(None, map(row_faults.messages_fault, dataset.splits.values())), None):
        found["messages"] = fault
    return IntegrityScan(found, sha256, crossovers, reading.spread(), reading.totals)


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
        self.totals = {name: RowTotals() for name in dataset.splits if dataset.rows}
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
            histogram += np.bincount(samples.k.clip(max=split.block_size), minlength=len(histogram))
            self._check_ids(split.x, start, samples.ids)
            is_sound = self._check_rows(split, start, samples)
            is_sound &= self._check_labels(split, start, samples, is_sound)
            self._check_prefixes(split, start, samples, is_sound)
        for table in (table for table in split.tables if table not in (split.x, split.y)):
            for start, stop in table.windows():
                rows = table.read(start, stop)
                self._hash(table, rows)
                if table is split.natural:
                    self._check_ids(table, start, rows)
                    self._check_natural_rows(split, table, start, rows)
        return histogram

    def _check_rows(self, split: SplitData, start: int, samples: Samples) -> NDArray[np.bool]:
        """Returns which rows have sound spans. No other check can judge the rest."""
        if split.rows is None or samples.natural is None:
            return np.ones(len(samples), bool)
        self.totals[split.name].add(samples, split.rows)
        spans, file = (
            row_faults.span_fault(split, start, samples, samples.natural),
            split.x.path.name,
        )
        self._note(*spans)
        marks = samples.prompt_length, samples.length
        for kind, is_bad, describe in (
            *row_faults.tail_faults(split.rows, file, start, samples.ids, *marks),
            row_faults.unended_fault(split.rows, file, start, samples),
        ):
            self._note(kind, is_bad & ~spans.is_bad, describe)
        return ~spans.is_bad

    def _check_natural_rows(
        self, split: SplitData, table: Table, start: int, ids: NDArray[Any]
    ) -> None:
        if split.rows and split.natural_spans:
            marks = split.natural_spans.read(start, start + len(ids)).astype(np.int64).T
            for fault in row_faults.tail_faults(split.rows, table.path.name, start, ids, *marks):
                self._note(*fault)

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

    def _check_labels(
        self, split: SplitData, start: int, samples: Samples, has_spans: NDArray[np.bool]
    ) -> NDArray[np.bool]:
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
            elif split.rows:
                cause = f"should be [{exact[row, 0]:.6g}, {exact[row, 1]:.6g}] by its spans"
            else:
                cause = f"is not a multiple of 1/{samples.length[row] - samples.prompt_length[row]}"
            return (
                f"{split.y.path.name} has the label [{natural:.6g}, {sampled:.6g}] at row "
                f"{start + row}, which {cause}."
            )

        self._note("labels", ~sound & has_spans, describe)
        return sound

    def _check_prefixes(
        self, split: SplitData, start: int, samples: Samples, is_sound: NDArray[np.bool]
    ) -> None:
        if samples.natural is None:
            return
        differs = samples.ids != samples.natural.ids[samples.block]
        first, noun = differs.argmax(axis=1), "row" if split.rows else "block"
        self._note(
            "prefixes",
            differs.any(axis=1) & (first < samples.k) & is_sound,
            lambda row: (
                f"Row {start + row} of {split.x.path.name} is labelled natural for "
                f"{samples.k[row]} tokens, but leaves its natural {noun} at position {first[row]}."
            ),
        )
