"""`manifest.json`, the record of a version-2 dataset. A fact that is not known is null."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from rewardcli.dataset.record import Record, VersionedRecord
from rewardcli.errors import DatasetError
from rewardcli.tokenization.info import TokenizationInfo

FORMAT_VERSION = 2
MANIFEST = "manifest.json"


Split = Literal["train", "val"]
SPLITS: tuple[Split, Split] = ("train", "val")
Count = Annotated[int, Field(ge=0)]


class FileRecord(Record):
    path: str
    bytes: Count
    sha256: str


class ModelRecord(Record):
    name: str
    sha256: str
    rows: int
    revision: str | None = None


class CorpusRecord(Record):
    mode: Literal["text", "binary"]
    sources: list[FileRecord]
    tokens: dict[Split, Count]
    ids_sha256: dict[Split, str]
    """Of each split's ids; for a split over 128M ids, of the blocks that were used."""
    train_split: float | None
    """None when the source named its splits."""
    reading: dict[str, Any]
    """The flags that turned the sources into ids."""


class Settings(Record):
    """Everything else that shapes the samples."""

    block_size: int
    samples_per_chunk: int
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int
    max_blocks: int | None


class RunRecord(Record):
    """How the samples were computed, which changes them only through float rounding."""

    device: str
    precision: str
    kernel: str
    blocks_per_unit: Annotated[int, Field(ge=1)]
    rows_per_batch: Annotated[int, Field(ge=1)]


class SplitRecord(Record):
    samples: Count
    block_size: Count
    dtype: Literal["uint16", "uint32"]
    blocks: Count | None = None
    """Natural blocks, each with samples / blocks rows. None where they were not stored."""
    sha256: dict[str, str]
    """By file name."""


class Manifest(VersionedRecord):
    format_version: int = FORMAT_VERSION
    tokenization: TokenizationInfo | None
    splits: dict[Split, SplitRecord]
    model: ModelRecord | None = None
    corpus: CorpusRecord | None = None
    settings: Settings | None = None
    run: RunRecord | None = None
    migrated_from: int | None = None


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    return Manifest.read(path, DatasetError) if path.is_file() else None
