"""A dataset of any version as a torch `Dataset`, with the old loader's interface."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

from rewardcli.dataset.reader import open_dataset
from rewardcli.dataset.summary import stats
from rewardcli.errors import DatasetError, TokenizationMismatchError, command
from rewardcli.files import StrPath
from rewardcli.tokenization.info import TokenizationInfo

Sample = tuple[torch.Tensor, torch.Tensor]
Expected = TokenizationInfo | Mapping[str, Any] | None


class RewardDataset(Dataset[Sample]):
    """One split, memory-mapped. A sample is `(int64[N], float32[2])`: ids and label."""

    def __init__(
        self, data_dir: StrPath, split: str = "train", expected_tokenization_info: Expected = None
    ) -> None:
        dataset = open_dataset(Path(data_dir).absolute())  # a worker may start in another folder
        self._data, self._info = dataset.split(split), dataset.tokenization
        self.data_dir, self.split = data_dir, split
        self.num_samples, self.block_size = self._data.samples, self._data.block_size
        self._maps  # noqa: B018 - a file of the wrong size fails here, not in a worker
        if expected_tokenization_info is not None:
            self._expect(expected_tokenization_info)

    def _expect(self, expected: TokenizationInfo | Mapping[str, Any]) -> None:
        if isinstance(expected, Mapping):
            expected = TokenizationInfo.from_dict(expected)
        if self._info is None:
            warnings.warn(
                f"{self.data_dir} has no tokenizer on record, so it cannot be held against the "
                f"expected one ({expected}). To record it: {command('migrate', self.data_dir)}",
                stacklevel=3,
            )
        elif difference := self._info.difference(expected):
            raise TokenizationMismatchError(
                f"The tokenizer of {self.data_dir} is not the expected one: {difference}.",
                "Use a dataset that was made with the model's tokenizer.",
            )

    @cached_property
    def _maps(self) -> tuple[NDArray[Any], NDArray[Any]]:
        # Plain views: indexing NumPy's memmap subclass is several times slower.
        return np.asarray(self._data.x.map()), np.asarray(self._data.y.map())

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the files again, and is not sent a copy of them."""
        return {key: value for key, value in vars(self).items() if key != "_maps"}

    def __len__(self) -> int:
        return self.num_samples

    def __getitem__(self, index: int) -> Sample:
        x, y = self._maps
        ids, label = x[index].astype(np.int64), y[index].astype(np.float32)
        return torch.from_numpy(ids), torch.from_numpy(label)

    def get_stats(self) -> dict[str, Any]:
        """Counts, figures of both label columns, and the tokenizer where it is known."""
        return stats(self._data, self._info)

    def get_tokenization_info(self) -> TokenizationInfo | None:
        return self._info


def create_reward_dataloaders(
    data_dir: StrPath,
    batch_size: int = 32,
    num_workers: int = 0,
    expected_tokenization_info: Expected = None,
) -> tuple[DataLoader[Sample], DataLoader[Sample]]:
    """The train loader, shuffled, and the validation loader, in order."""
    train = RewardDataset(data_dir, "train", expected_tokenization_info)
    val = RewardDataset(data_dir, "val")  # opening it has compared the splits' tokenizers
    if not len(train):
        raise DatasetError(f"The train split of {data_dir} has no samples.")
    pin = torch.cuda.is_available()
    return (
        DataLoader(train, batch_size, shuffle=True, num_workers=num_workers, pin_memory=pin),
        DataLoader(val, batch_size, num_workers=num_workers, pin_memory=pin),
    )
