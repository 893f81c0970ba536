"""What the rest of the package knows about a base model, whatever its source."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from rewardcli import files
from rewardcli.tokenization.meta import Claim

if TYPE_CHECKING:
    import torch

    from rewardcli.models.decoders.base import Decoder
    from rewardcli.models.runtime import Runtime


class Network(Protocol):
    def __call__(self, ids: "torch.Tensor", /) -> "torch.Tensor":
        """[batch, positions] -> logits [batch, positions, rows]"""


@dataclass(kw_only=True)
class LanguageModel(ABC):
    """Opening one reads its settings; weights are read when a network or decoder is asked for."""

    name: str
    vocab_size: int
    """Of the output layer: the vocabulary and any padding."""
    context: int | None
    """None for a model with no limit."""
    default_block_size: int
    summary: str
    dataset: str | None = None
    """The data folder that its training run named."""
    revision: str | None = None
    writes_text: bool = True

    @abstractmethod
    def tokenizer(self) -> Claim | None:
        """The tokenizer that it was trained with, where that is known."""

    @abstractmethod
    def files(self) -> list[Path]:
        """Those that decide its output."""

    @abstractmethod
    def parameters(self) -> int: ...

    @abstractmethod
    def network(self, device: "torch.device | str" = "cpu") -> Network:
        """In float32, with no cache."""

    @abstractmethod
    def decoder(self, runtime: "Runtime") -> "Decoder": ...

    def sha256(self) -> str:
        """Of its one file, or of the hashes of its several."""
        hashes = [files.sha256(path) for path in self.files()]
        return (
            hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
        )
