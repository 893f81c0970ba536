"""The output folder's work subfolder, and the replayable move into place."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from rewardcli.dataset.manifest import MANIFEST, SPLITS
from rewardcli.dataset.metadata import metadata_name
from rewardcli.errors import DatasetError
from rewardcli.files import WORK as WORK
from rewardcli.files import read_small, sync_folder, write_atomically

RUN = "run.json"  # in the work folder of a `prepare` run
_ORDERS = "publish.json"


def data_names(split: str) -> list[str]:
    return [f"{split}_{part}.bin" for part in ("x", "y", "natural", "offsets")]


# In order of arrival: the old loader finds a dataset only once its metadata is there.
DESCRIPTIONS = [MANIFEST, *map(metadata_name, reversed(SPLITS))]
DATASET_FILES = [*(name for split in SPLITS for name in data_names(split)), *DESCRIPTIONS]


def discard_work(folder: Path) -> None:
    if (folder / WORK).exists():
        # The records go first, so that a half-removed folder describes no work.
        for record in sorted((folder / WORK).glob("*.json"), key=lambda p: p.name == _ORDERS):
            record.unlink()
        shutil.rmtree(folder / WORK)


def is_publishing(folder: Path) -> bool:
    return (folder / WORK / _ORDERS).is_file()


def publish(folder: Path, remove: Sequence[str] = ()) -> None:
    """Move the dataset files in the work folder into place, and remove those named."""
    write_atomically(folder / WORK / _ORDERS, json.dumps({"remove": list(remove)}).encode())
    finish_publishing(folder)


def finish_publishing(folder: Path) -> None:
    """Carry out a `publish` that has begun, from whatever step it had reached."""
    if not is_publishing(folder):
        return
    work = folder / WORK
    try:
        remove = list(json.loads(read_small(work / _ORDERS))["remove"])
    except (ValueError, KeyError, TypeError) as error:
        raise DatasetError(f"{work / _ORDERS} is damaged.", f"Delete {work}.") from error
    arriving = [name for name in DATASET_FILES if (work / name).exists()]
    for name in reversed(DATASET_FILES):
        if name in remove or (name in DESCRIPTIONS and name in arriving):
            (folder / name).unlink(missing_ok=True)
    sync_folder(folder)
    for name in arriving:
        (work / name).replace(folder / name)
        sync_folder(folder)
    discard_work(folder)
