"""The checks that can fail a dataset: the integrity of its files, and the sizes of its splits."""

from rewardcli.dataset.integrity import IntegrityScan
from rewardcli.dataset.manifest import RowsRecord
from rewardcli.dataset.reader import Dataset
from rewardcli.quality.check import Check, Status

UNREADABLE = "The check was not run, since a file has the wrong size."


def integrity_checks(dataset: Dataset, scan: IntegrityScan, vocab_size: int | None) -> list[Check]:
    splits = dataset.splits.values()
    samples, files = sum(s.samples for s in splits), sum(len(s.tables) for s in splits)
    findings: dict[str, tuple[Status, str]] = {
        "sizes": ("pass", f"All {files} data files have the size that the metadata gives."),
        "checksums": ("pass", f"All {files} data files match their SHA-256 on record."),
        "ids": ("pass", f"Every id is inside the vocabulary of {vocab_size or 0:,}."),
        "labels": ("pass", f"All {samples:,} labels are [K/N, (N-K)/N] for a whole K."),
        "prefixes": ("pass", "Every sample starts with the first K tokens of its natural block."),
    }
    if dataset.rows:
        findings |= _of_rows(dataset.rows, files, samples)
    if dataset.manifest is None:
        findings["checksums"] = "skipped", "This format has no checksums; `migrate` adds them."
    if vocab_size is None:
        findings["ids"] = "skipped", "The size of the vocabulary is not known."
    if not any(split.per_block for split in splits):
        findings["prefixes"] = "skipped", "The dataset does not hold its natural blocks."
    if "sizes" in scan.faults:
        findings = dict.fromkeys(findings, ("skipped", UNREADABLE))
    findings |= {name: ("fail", fault) for name, fault in scan.faults.items()}
    return [Check(name, status, detail) for name, (status, detail) in findings.items()]


def _of_rows(rows: RowsRecord, files: int, samples: int) -> dict[str, tuple[Status, str]]:
    passed = {
        "sizes": f"All {files} data files have the size that the manifest gives.",
        "labels": f"All {samples:,} labels are [(K-P)/(L-P), (L-K)/(L-P)].",
        "prefixes": "Every sample starts with the first K tokens of its natural row.",
        "spans": "Every sample has P <= K < L <= N, and the P of its natural row.",
        "stops": "No row goes on after an end id, and no sample stops before N without one.",
        "padding": f"Every position past a row's length holds id {rows.pad_id}.",
    }
    if rows.kind == "chat":
        passed["messages"] = "Every natural row has its messages."
    return {name: ("pass", detail) for name, detail in passed.items()}


def split_check(dataset: Dataset) -> Check:
    train, val = dataset.splits.get("train"), dataset.splits.get("val")
    if not (train and train.samples):
        return Check("splits", "fail", "There are no train samples.")
    if not (val and val.samples):
        detail = (
            "There are no validation samples, so nothing can show whether a reward model "
            "generalises. "
        )
        if dataset.rows:
            detail += "The corpus needs enough documents for at least one to go to validation."
        else:
            detail += "The validation text must be at least one block long."
        return Check("splits", "warn", detail)
    if train.block_size != val.block_size:
        detail = (
            f"Train samples have {train.block_size:,} tokens and validation samples "
            f"{val.block_size:,}, so validation measures another task."
        )
        return Check("splits", "warn", detail)
    size = f"{'up to ' if dataset.rows else ''}{train.block_size:,}"
    return Check("splits", "pass", f"Both splits have samples of {size} tokens.")
