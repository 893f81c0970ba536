"""Describes a dataset: where it came from, and statistics of its labels. It does not need torch."""

import math
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from rewardcli.dataset.manifest import BLOCKS_VERSION, SPLITS
from rewardcli.dataset.metadata import metadata_name, read_metadata
from rewardcli.dataset.reader import Dataset, SplitData, open_dataset
from rewardcli.errors import TokenizationMismatchError
from rewardcli.files import StrPath
from rewardcli.tokenization.info import TokenizationInfo

_SOURCES_NAMED = 3


def provenance(dataset: Dataset, info: TokenizationInfo | None) -> dict[str, str]:
    """Where the samples came from; facts that are not on record are left out."""
    manifest = dataset.manifest
    version = f"version {dataset.version}"
    if manifest is None:
        version += f"; the current one is {BLOCKS_VERSION}"
    elif manifest.migrated_from is not None:
        version += f", migrated from {manifest.migrated_from} by {manifest.written_by}"
    else:
        version += f", written by {manifest.written_by}"
    facts = {"format": version, "tokenizer": str(info or "not known")}
    if info and info.fingerprint:
        facts["tokenizer"] += f", fingerprint {info.fingerprint[:12]}"
    if rows := dataset.rows:
        ends = " or ".join(map(str, rows.end_ids))
        facts["rows"] = rows.kind + (f", ended by id {ends}" if ends else "")
        if left_out := [f"{what} ({count:,})" for what, count in rows.left_out.items() if count]:
            facts["left out"] = "; ".join(left_out)
    if manifest and (model := manifest.model):
        facts["model"] = f"{model.name}, SHA-256 {model.sha256[:12]}"
        if model.server:
            facts["model"] = f"{model.origin}, with the tokenizer of {model.name}"
    if manifest and (corpus := manifest.corpus):
        first, *others = [source.path for source in corpus.sources] or ["no files"]
        names = [first, *(PurePath(path).name for path in others[: _SOURCES_NAMED - 1])]
        more = len(corpus.sources) - len(names)
        facts["corpus"] = ", ".join(names) + (f" and {more:,} more" if more > 0 else "")
        facts["corpus"] += f" ({sum(corpus.tokens.values()):,} tokens)"
    if manifest and (settings := manifest.settings):
        chosen = {
            "temperature": f"{settings.temperature:g}",
            "top-k": settings.top_k,
            "top-p": settings.top_p,
            "seed": settings.seed,
            "max blocks": settings.max_blocks,
            "minutes": settings.budget and f"{settings.budget.minutes:g}",
        }
        named = (f"{name} {value}" for name, value in chosen.items() if value is not None)
        each = f"{settings.samples_per_chunk} a {'row' if dataset.rows else 'block'}"
        facts["sampling"] = ", ".join([each, *named])
    if manifest and (run := manifest.run):
        facts["machine"] = f"{run.device}, {run.precision}, {run.kernel}"
        if run.rounding:
            facts["machine"] += f", with {run.rounding}"
        if manifest.model and manifest.model.server:
            facts["machine"] = "a server, so the samples cannot be reproduced byte for byte"
        if run.bos_id is not None and "sampling" in facts:
            facts["sampling"] += f", after BOS (id {run.bos_id})"
    return facts


def stats(split: SplitData, info: TokenizationInfo | None) -> dict[str, Any]:
    """What `RewardDataset.get_stats` returns. The label statistics of an empty split are NaN."""
    # Columns: natural, sampled, their sum.
    low, high, total, squares = np.full(3, np.inf), np.full(3, -np.inf), np.zeros(3), np.zeros(3)
    for labels in split.labels():
        y = labels.astype(np.float64)
        y = np.column_stack([y, y.sum(axis=1)])
        low, high = np.minimum(low, y.min(axis=0)), np.maximum(high, y.max(axis=0))
        total, squares = total + y.sum(axis=0), squares + (y * y).sum(axis=0)
    if not split.samples:
        low = high = total = squares = np.full(3, math.nan)
    mean = total / max(split.samples, 1)
    spread = np.sqrt(np.maximum(squares / max(split.samples, 1) - mean**2, 0))

    result: dict[str, Any] = {"num_samples": split.samples, "block_size": split.block_size}
    figures = {"min": low, "max": high, "mean": mean}
    result |= {f"y_{name}": values[:2].tolist() for name, values in figures.items()}
    result["y_std"] = spread[:2].tolist()
    result |= {f"prob_sum_{name}": float(values[2]) for name, values in figures.items()}
    if info:
        result |= {"tokenization_method": info.method, "vocab_size": info.vocab_size}
        result["meta_path"] = info.meta_path
    return result


def print_dataset_info(data_dir: StrPath) -> None:
    """Print a plain summary of a dataset. `rewardcli inspect` also checks it."""
    try:
        facts = _facts(open_dataset(data_dir))
    except TokenizationMismatchError as error:
        facts = _facts_of_each_split(Path(data_dir)) | {"warning": error.message}
    for label, value in facts.items():
        # Escaped, so that no console acts on a path or fails to encode it.
        print(f"{label:10}", value if value.isascii() and value.isprintable() else ascii(value))


def _facts_of_each_split(folder: Path) -> dict[str, str]:
    """For splits whose tokenizers differ, which cannot be opened as one dataset."""
    facts = {"dataset": str(folder)}
    for split in SPLITS:
        if (path := folder / metadata_name(split)).is_file():
            found = read_metadata(path)
            facts[split] = (
                f"{found.samples:,} samples of {found.block_size:,} tokens; "
                f"tokenizer {found.tokenization or 'not known'}"
            )
    return facts


def _facts(dataset: Dataset) -> dict[str, str]:
    facts = {"dataset": str(dataset.folder)} | provenance(dataset, dataset.tokenization)
    for name, split in dataset.splits.items():
        facts[name] = f"{split.samples:,} samples"
        if split.samples:
            figures = stats(split, None)
            low, high, mean = (figures[key][0] for key in ("y_min", "y_max", "y_mean"))
            facts[name] += (
                f" of {'up to ' if split.rows else ''}{split.block_size:,} tokens; natural share "
                f"{low:.3f} to {high:.3f}, mean {mean:.3f}"
            )
    if len({split.block_size for split in dataset.splits.values() if split.samples}) > 1:
        facts["warning"] = "The splits differ in block size."
    return facts
