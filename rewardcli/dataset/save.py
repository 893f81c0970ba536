"""`save_reward_dataset`: one split, from arrays that the caller has made."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rewardcli.dataset import staging
from rewardcli.dataset.manifest import MANIFEST, SPLITS, Manifest, SplitRecord, read_manifest
from rewardcli.dataset.metadata import metadata_name
from rewardcli.dataset.reader import open_dataset
from rewardcli.dataset.writer import SplitWriter, publish_dataset
from rewardcli.errors import (
    ConfigurationError,
    DatasetError,
    OutputError,
    TokenizationMismatchError,
)
from rewardcli.files import StrPath
from rewardcli.tokenization.base import Ids
from rewardcli.tokenization.info import TokenizationInfo

_ROWS_AT_ONCE = 4096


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
    x, y = _as_arrays(samples_x, samples_y)
    folder = Path(output_dir)
    with staging.writing(folder):
        if (folder / staging.WORK / staging.RUN).exists():
            raise DatasetError(
                f"{folder} holds an unfinished `prepare` run.", "Finish it, or use another folder."
            )
        names = [*staging.data_names(split_name)[:2], metadata_name(split_name), MANIFEST]
        other = next(name for name in SPLITS if name != split_name)
        staging.check_names(folder, names, kept=staging.data_names(other))
        if (made := read_manifest(folder)) and (made.model or made.rows):
            raise OutputError(
                f"{folder} holds a dataset from `prepare`, whose natural blocks and record of how "
                "it was made would be lost.",
                "Write to another folder.",
            )
        others, info = _other_split(folder, split_name, other, info)
        limit = info.vocab_size if info else 1 << 32
        if x.size and not 0 <= x.min() <= x.max() < limit:
            raise DatasetError(f"Ids run from {x.min()} to {x.max()}, outside 0 to {limit - 1}.")
        vocab_size = info.vocab_size if info else int(x.max(initial=0)) + 1
        with staging.new_work(folder) as work:
            writer = SplitWriter(work, split_name, x.shape[1], vocab_size)
            for start in range(0, len(x), _ROWS_AT_ONCE):
                writer.append(x[start : start + _ROWS_AT_ONCE], y[start : start + _ROWS_AT_ONCE])
            records: dict[Any, SplitRecord] = others | {split_name: writer.record()}
            splits = dict(sorted(records.items()))
            publish_dataset(folder, Manifest(tokenization=info, splits=splits))


def _other_split(
    folder: Path, split: str, other: str, info: TokenizationInfo | None
) -> tuple[dict[str, SplitRecord], TokenizationInfo | None]:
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


def _as_arrays(samples_x: ArrayLike, samples_y: ArrayLike) -> tuple[Ids, NDArray[Any]]:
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
    if not np.isfinite(y).all():
        raise DatasetError("A label is NaN or infinite.")
    return x, y
