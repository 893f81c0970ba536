"""`rewardcli.train_reward`: the `train` command as a function of plain arguments."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rewardcli.errors import ConfigurationError
from rewardcli.files import StrPath
from rewardcli.progress import Progress, silent
from rewardcli.services import train
from rewardcli.tokenization.detection import TokenizerChoice


def train_reward(
    datasets: StrPath | Iterable[StrPath],
    output_dir: StrPath = "out-reward",
    *,
    model: StrPath | None = None,
    judge: StrPath | None = None,
    tokenization: str = "auto",
    meta_path: StrPath | None = None,
    tokenizer_path: StrPath | None = None,
    tokenizer_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    tensorboard: StrPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> train.TrainResult:
    """Train a reward model on one dataset or several, and save it in `output_dir`.

    `settings` are the other flags of `rewardcli train`: `recipe`, `epochs`, `max_tokens`,
    `judge_tokens`, `seed`, `device` and `threads`.
    """
    folders = [datasets] if isinstance(datasets, str | os.PathLike) else list(datasets)
    if not folders:
        raise ConfigurationError("The list of datasets is empty.", "Give a folder from `prepare`.")
    choice = TokenizerChoice(
        name=tokenization,
        meta_path=Path(meta_path) if meta_path else None,
        path=_text(tokenizer_path),
        options=tokenizer_options or {},
    )
    return train.train_reward(
        [Path(folder) for folder in folders],
        Path(output_dir),
        train.TrainSettings(model=_text(model), judge=_text(judge), **settings),
        choice=choice,
        overwrite=overwrite,
        tensorboard=Path(tensorboard) if tensorboard else None,
        progress=progress,
    )


def _text(path: StrPath | None) -> str | None:
    return None if path is None else os.fspath(path)
