"""A dataset of any version as a torch `Dataset`, and its data loaders."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from rewardcli.dataset.reader import MappedSplit, open_dataset
from rewardcli.dataset.summary import stats
from rewardcli.errors import DatasetError, TokenizationMismatchError, command
from rewardcli.files import StrPath
from rewardcli.tokenization.info import TokenizationInfo

Pair = tuple[torch.Tensor, torch.Tensor]
Triple = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class NamesTokenizer(Protocol):
    """Any record of a tokenizer, such as a program's own `TokenizationInfo` class."""

    @property
    def method(self) -> str: ...

    @property
    def vocab_size(self) -> int: ...


Expected = NamesTokenizer | Mapping[str, Any] | None


class RewardDataset(Dataset[Pair]):
    """One split, memory-mapped. A sample is `(int64[N], float32[2])`: ids and label.

    Rows of documents, answers or chat hold a prompt and padding too, which `spans` locates.
    """

    def __init__(
        self, data_dir: StrPath, split: str = "train", expected_tokenization_info: Expected = None
    ) -> None:
        dataset = open_dataset(Path(data_dir).absolute())  # a worker may start in another folder
        self._data, self._info = dataset.split(split), dataset.tokenization
        self.data_dir, self.split = data_dir, split
        self.num_samples, self.block_size = self._data.samples, self._data.block_size
        self._mapped  # noqa: B018 - a file of the wrong size fails here, not in a worker
        if expected_tokenization_info is not None:
            self._expect(expected_tokenization_info)

    def _expect(self, expected: NamesTokenizer | Mapping[str, Any]) -> None:
        if isinstance(expected, Mapping):
            expected = TokenizationInfo.from_dict(expected)
        elif not isinstance(expected, TokenizationInfo):
            expected = TokenizationInfo(expected.method, expected.vocab_size)
        if self._info is None:
            warnings.warn(
                f"{self.data_dir} has no tokenizer on record, so it cannot be compared with the "
                f"expected one ({expected}). To record it: {command('migrate', self.data_dir)}",
                stacklevel=3,
            )
        elif difference := self._info.difference(expected):
            raise TokenizationMismatchError(
                f"The tokenizer of {self.data_dir} is not the expected one: {difference}.",
                "Use a dataset that was made with the model's tokenizer.",
            )

    @cached_property
    def _mapped(self) -> MappedSplit:
        return MappedSplit(self._data)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the files again, and is not sent a copy of them."""
        return {key: value for key, value in vars(self).items() if key != "_mapped"}

    def __len__(self) -> int:
        return self.num_samples

    def __getitem__(self, index: int) -> Pair:
        ids, label = self._mapped.pair(index)
        return torch.from_numpy(ids), torch.from_numpy(label)

    def spans(self, index: int) -> torch.Tensor:
        """`int64[3]`: where the sample's prompt, natural part and sampled part end (P, K, L)."""
        return torch.from_numpy(self._mapped.spans(index))

    def with_spans(self) -> "Dataset[Triple]":
        """The same samples as `(ids, label, spans)`, for a data loader."""
        return _WithSpans(self)

    def get_stats(self) -> dict[str, Any]:
        """The counts, statistics of both label columns, and the tokenizer if it is known."""
        return stats(self._data, self._info)

    def get_tokenization_info(self) -> TokenizationInfo | None:
        return self._info


class _WithSpans(Dataset[Triple]):
    def __init__(self, pairs: RewardDataset) -> None:
        self._pairs = pairs

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> Triple:
        return *self._pairs[index], self._pairs.spans(index)


def create_reward_dataloaders(
    data_dir: StrPath,
    batch_size: int = 32,
    num_workers: int = 0,
    expected_tokenization_info: Expected = None,
) -> tuple[DataLoader[Pair], DataLoader[Pair]]:
    """The train loader, shuffled, and the validation loader, in order."""
    train = RewardDataset(data_dir, "train", expected_tokenization_info)
    val = RewardDataset(data_dir, "val")  # opening it has compared the splits' tokenizers
    train._data.confirm()  # so that both splits come from one dataset
    if not len(train):
        raise DatasetError(f"The train split of {data_dir} has no samples.")
    pin = torch.cuda.is_available()
    return (
        DataLoader(train, batch_size, shuffle=True, num_workers=num_workers, pin_memory=pin),
        DataLoader(val, batch_size, num_workers=num_workers, pin_memory=pin),
    )
