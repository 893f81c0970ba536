"""What an output folder already holds, and what that means for this run."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rewardcli.dataset import staging
from rewardcli.dataset.manifest import Manifest, RunRecord, read_manifest
from rewardcli.dataset.reader import Dataset, open_dataset
from rewardcli.dataset.work import Identity, Work, WorkRecord
from rewardcli.dataset.writer import descriptions, update_descriptions
from rewardcli.errors import DatasetError, OutputError, RewardDataPrepError
from rewardcli.files import check_folder, sha256
from rewardcli.options import DrawOptions
from rewardcli.services.prepare.config import RewardDataConfig, nearest_existing
from rewardcli.services.prepare.recorded import Making
from rewardcli.units import size

_ELSEWHERE = "Or keep it, and choose another --output-dir."
_NEW_CORPUS = "the corpus has changed (its ids, or where --train-split cuts it)"
_MISREAD = (
    "If the files and flags are unchanged, release 0.2, which began the run, misread some records. "
    "Only that release can finish it."
)


@dataclass(frozen=True)
class Found:
    finished: Manifest | None = None
    """The manifest of a whole dataset that this run would only make again."""
    work: Work | None = None
    """Unfinished work that this run continues."""


def examine(config: RewardDataConfig, identity: Identity) -> Found:
    """Look at the output folder without changing it. Refuse a run that would lose something."""
    folder = Path(config.output_dir)
    check_folder(folder)
    if not staging.is_publishing(folder):  # only a dry run leaves a stopped move unfinished
        reason = None
        if staging.owned_files(folder):
            reason = _why_not_this_dataset(folder, identity, config)
            if reason is None:
                return Found(finished=read_manifest(folder))
        staging.check_names(folder, staging.DATASET_FILES)
        if reason and not config.overwrite:
            raise OutputError(
                f"{folder} already holds a dataset, {reason}",
                "Add --overwrite to replace it; it stays whole until the new one is done.",
                _ELSEWHERE,
            )

    try:
        work = Work.found_in(folder)
    except DatasetError:
        if not config.overwrite:
            raise
        work = None
    if work is None:
        return Found()
    record = work.record
    changes = differences(record.identity, identity, record.run, config)
    if changes and not config.overwrite:
        may_be_misread = _kind_of(identity) != "blocks" and not record.splits_by_prompt
        raise OutputError(
            f"{folder} holds an unfinished run, and this one differs: {'; '.join(changes)}.",
            f"Continue that run with: {work.resume_command()}",
            *[_MISREAD] * (may_be_misread and _NEW_CORPUS in changes),
            "Add --overwrite to discard it.",
            _ELSEWHERE,
        )
    return Found(work=None if changes else work)


def earlier_runs(folder: Path) -> list[WorkRecord | Making]:
    """The records of the folder's dataset and of its unfinished run. `examine` names any damage."""
    made = work = None
    with suppress(RewardDataPrepError, OSError):
        made = Making.of(read_manifest(folder))
    with suppress(RewardDataPrepError, OSError):
        work = Work.found_in(folder)
    return [record for record in (made, work.record if work else None) if record]


def needs_no_writing(config: RewardDataConfig, identity: Identity) -> bool:
    """Whether the folder holds this dataset, with nothing to tidy up or add to its record."""
    folder = Path(config.output_dir)
    if (folder / staging.WORK).exists() or staging.is_publishing(folder):
        return False
    finished = examine(config, identity).finished
    return finished is not None and not _knows_more(identity, finished)


def refresh(config: RewardDataConfig, finished: Manifest, identity: Identity) -> list[str]:
    """Tidy a locked, finished dataset, and record a newly known vocabulary. Returns notes."""
    folder = Path(config.output_dir)
    if config.overwrite or not (folder / staging.WORK / staging.RUN).exists():
        staging.discard_work(folder)
    if not _knows_more(identity, finished):
        return []
    fuller = finished.model_copy(update={"tokenization": identity.tokenization})
    update_descriptions(folder, descriptions(fuller))
    return [f"The manifest of {folder} now records the vocabulary ({identity.tokenization})."]


def _knows_more(identity: Identity, made: Manifest) -> bool:
    was_known = made.tokenization and made.tokenization.fingerprint
    return bool(identity.tokenization.fingerprint and not was_known)


def differences(
    old: Identity, new: Identity, run: RunRecord, config: RewardDataConfig
) -> list[str]:
    """Why the samples of an `old` run cannot serve the `new` one, whose flags are `config`."""
    changes = []
    # Of documents and answers, only the rows in use are hashed, and these settings choose them.
    limits = [(one.settings.max_blocks, one.settings.budget) for one in (old, new)]
    if old.model.sha256 != new.model.sha256:
        changes.append(f"the model has changed (it was {old.model.origin})")
    if difference := old.tokenization.difference(new.tokenization):
        changes.append(f"the tokenizer has changed ({difference})")
    elif (was_kind := _kind_of(old)) != (kind := _kind_of(new)):
        changes.append(f"the rows were {was_kind} and are now {kind}")
    elif old.rows and new.rows and old.rows.end_ids != new.rows.end_ids:
        changes.append(f"rows ended at ids {old.rows.end_ids}, and now at {new.rows.end_ids}")
    elif old.ids_sha256 != new.ids_sha256 and not (new.rows and limits[0] != limits[1]):
        changes.append(_NEW_CORPUS)
    before, after = (DrawOptions().drawing() | one.settings.flags() for one in (old, new))
    for name, value in after.items():
        if before[name] != value:
            was, now = ("not set" if v is None else v for v in (before[name], value))
            changes.append(f"{RewardDataConfig.flag_of(name)} was {was} and is now {now}")
    if not changes and old.settings.budget != new.settings.budget:
        changes.append("--minutes gave another number of blocks")
    old_precision = f"auto (with {run.rounding})" if run.rounding else run.precision
    if config.precision not in ("auto", old_precision) and not old.model.server:
        changes.append(f"--precision was {old_precision} and is now {config.precision}")
    if config.bos == (run.bos_id is None):  # without --bos or --no-bos, a run goes on as it began
        changes.append(f"--bos was {'off and is now on' if config.bos else 'on and is now off'}")
    return changes


def _kind_of(identity: Identity) -> str:
    return identity.rows.kind if identity.rows else "blocks"


def _why_not_this_dataset(folder: Path, identity: Identity, config: RewardDataConfig) -> str | None:
    try:
        dataset = open_dataset(folder)
    except RewardDataPrepError as error:
        return f"which does not open: {error.message}"
    if (made := Making.of(dataset.manifest)) is None:
        return "with no record of how it was made."
    if changes := differences(made.identity, identity, made.run, config):
        return f"and this run differs: {'; '.join(changes)}."
    damaged = _first_damaged(dataset)
    return f"but {damaged} is missing or has changed since." if damaged else None


def _first_damaged(dataset: Dataset) -> Path | None:
    for name in () if dataset.rows else staging.DESCRIPTIONS:  # format 3 has no metadata
        if not (dataset.folder / name).is_file():
            return dataset.folder / name
    for split in dataset.splits.values():
        for table in split.tables:
            recorded = split.record().sha256.get(table.path.name)
            if table.size_fault() or sha256(table.path) != recorded:
                return table.path
    return None


def check_space(folder: Path, needed: int) -> None:
    existing = nearest_existing(folder)
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise OutputError(
            f"The dataset needs {size(needed)} more, but {existing} has {size(free)} free.",
            "Make it smaller with --max-blocks or --samples-per-chunk, or choose another "
            "--output-dir.",
        )
