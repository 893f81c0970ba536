"""`manifest.json`, the record of a version-2 dataset. A fact that is not known is null."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rewardcli.errors import DatasetError, first_line
from rewardcli.files import read_small
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.version import __version__

FORMAT_VERSION = 2
MANIFEST = "manifest.json"


Split = Literal["train", "val"]
SPLITS: tuple[Split, Split] = ("train", "val")
Count = Annotated[int, Field(ge=0)]


class Record(BaseModel):
    # Later releases may add keys without a new version; they are kept when we write it back.
    model_config = ConfigDict(frozen=True, extra="allow")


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


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    written_by: str = f"rewardcli {__version__}"
    tokenization: TokenizationInfo | None
    splits: dict[Split, SplitRecord]
    model: ModelRecord | None = None
    corpus: CorpusRecord | None = None
    settings: Settings | None = None
    run: RunRecord | None = None
    migrated_from: int | None = None

    def to_bytes(self) -> bytes:
        return (json.dumps(self.model_dump(), indent=2) + "\n").encode()


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    data = read_small(path)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{path} is not JSON: {first_line(error)}") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int:
        raise DatasetError(f"{path} is not a rewardcli manifest: it has no format_version.")
    if version > FORMAT_VERSION:
        raise DatasetError(
            f"{folder} has format version {version}; rewardcli {__version__} reads up to "
            f"version {FORMAT_VERSION}.",
            "Upgrade rewardcli.",
        )
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        raise DatasetError(f"{path} is damaged: {where}: {fault['msg']}.") from error
