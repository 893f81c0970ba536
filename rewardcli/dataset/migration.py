"""The steps from each old format version to the next. They change only a dataset's descriptions.

The steps run in memory, in order. What is left to write is then found by comparing the files with
the new manifest, so a migration that was stopped can simply be run again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Any

from rewardcli.dataset import staging
from rewardcli.dataset.identify import Identified
from rewardcli.dataset.integrity import IntegrityScan
from rewardcli.dataset.manifest import BLOCKS_VERSION, MANIFEST, Manifest
from rewardcli.dataset.reader import Dataset
from rewardcli.dataset.writer import descriptions
from rewardcli.files import read_small


@dataclass(frozen=True)
class Step:
    from_version: int
    to_version: int
    change: str


def _name_tokenizer(
    manifest: Manifest, scan: IntegrityScan, found: Identified
) -> tuple[Manifest, str]:
    change = "the tokenizer is recorded as unknown"
    if found.info:
        change = f"the tokenizer is {found.info}, since {found.evidence}"
    return manifest.model_copy(update={"tokenization": found.info}), change


def _add_manifest(
    manifest: Manifest, scan: IntegrityScan, found: Identified
) -> tuple[Manifest, str]:
    change = f"a manifest records the SHA-256 of {len(scan.sha256)} data files"
    if found.info and found.info.fingerprint:
        change += " and the tokenizer's fingerprint"
        if found.info != manifest.tokenization:
            change += f", since {found.evidence}"
    return manifest.model_copy(update={"tokenization": found.info}), change


# Entry V leads from version V to V + 1. No step leads to 3, which holds other kinds of rows.
_STEPS: list[Callable[[Manifest, IntegrityScan, Identified], tuple[Manifest, str]]] = [
    _name_tokenizer,
    _add_manifest,
]


def upgrade(
    dataset: Dataset, scan: IntegrityScan, found: Identified
) -> tuple[Manifest, list[Step]]:
    records: dict[Any, Any] = {name: s.record(scan.sha256) for name, s in dataset.splits.items()}
    manifest = dataset.manifest or Manifest(
        tokenization=dataset.tokenization, splits=records, migrated_from=dataset.version
    )
    steps = []
    for version in range(dataset.version, BLOCKS_VERSION):
        manifest, change = _STEPS[version](manifest, scan, found)
        steps.append(Step(version, version + 1, change))
    if found.info != manifest.tokenization:  # an earlier migration did not know the tokenizer
        manifest, change = _name_tokenizer(manifest, scan, found)
        steps.append(Step(manifest.format_version, manifest.format_version, change))
    return manifest, steps


def read_descriptions(folder: Path) -> dict[str, bytes]:
    paths = (folder / name for name in staging.DESCRIPTIONS)
    return {path.name: read_small(path) for path in paths if path.is_file()}


def files_to_write(
    dataset: Dataset, manifest: Manifest, before: dict[str, bytes]
) -> dict[str, bytes]:
    """The content of each backup and each changed description, by file name."""
    wanted = descriptions(manifest)
    if manifest == dataset.manifest:
        del wanted[MANIFEST]  # an equal manifest stays, even if its JSON is laid out differently
    changed = {name: content for name, content in wanted.items() if content != before.get(name)}
    backups = {}
    for name, content in before.items():
        at_risk = name in changed or dataset.version < BLOCKS_VERSION
        if at_risk and (backup := _backup_name(dataset.folder, name, content)):
            backups[backup] = content
    return backups | changed


def _backup_name(folder: Path, name: str, content: bytes) -> str | None:
    """The first free name for a backup, or None if an earlier backup has this content."""
    paths = (folder / f"{name}.bak{number or ''}" for number in count())
    path = next(p for p in paths if not lexists(p) or (p.is_file() and read_small(p) == content))
    return None if path.exists() else path.name
