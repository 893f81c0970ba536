"""`manifest.json`, the record of a dataset of format 2 or 3. A fact that is not known is null."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from rewardcli.dataset.record import StoredRecord, VersionedRecord
from rewardcli.errors import DatasetError
from rewardcli.tokenization.info import TokenizationInfo

BLOCKS_VERSION = 2  # the current format of datasets whose rows are blocks
ROWS_VERSION = 3  # the current format of documents, answers and chat
MANIFEST = "manifest.json"


Split = Literal["train", "val"]
SPLITS: tuple[Split, Split] = ("train", "val")
Count = Annotated[int, Field(ge=0)]


class FileRecord(StoredRecord):
    path: str
    bytes: Count
    sha256: str


class ServerRecord(StoredRecord):
    """What a server said about the model that it ran. Its URL is not recorded."""

    software: str
    model: str
    weights: str
    reproducible: bool = False
    """A server's samples depend on its batching, so another run would write other bytes."""


class ModelRecord(StoredRecord):
    name: str
    sha256: str
    """Of its files or, where a server ran it, of what `server` says."""
    rows: int
    revision: str | None = None
    server: ServerRecord | None = None
    """If there is one, `name` gave only the tokenizer. It is left out where there was none."""

    @model_serializer(mode="wrap")
    def _without_absent_server(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {k: v for k, v in dump(self).items() if k != "server" or v is not None}

    @property
    def origin(self) -> str:
        """Where the samples came from, for messages."""
        if server := self.server:
            return f"{server.model} ({server.weights}) on {server.software}"
        return f"{self.name}, {self.sha256[:12]}"


class CorpusRecord(StoredRecord):
    mode: Literal["text", "binary"]
    sources: list[FileRecord]
    tokens: dict[Split, Count]
    ids_sha256: dict[Split, str]
    """Of each split's ids; for a split over 128M ids, of the blocks that were used."""
    train_split: float | None
    """None when the source named its splits."""
    reading: dict[str, Any]
    """The flags that turned the sources into ids."""


class Budget(StoredRecord):
    """What `--minutes` was, and how many blocks of each split it chose."""

    minutes: float
    blocks: dict[Split, Annotated[int, Field(ge=1)]]


class Settings(StoredRecord):
    """Everything else that shapes the samples."""

    block_size: int
    samples_per_chunk: int
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int
    max_blocks: int | None
    budget: Budget | None = None

    @model_serializer(mode="wrap")
    def _without_absent(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {k: v for k, v in dump(self).items() if k != "budget" or v is not None}

    def flags(self) -> dict[str, Any]:
        """By the names of `prepare`'s options."""
        minutes = self.budget.minutes if self.budget else None
        return self.model_dump(exclude={"budget"}) | {"minutes": minutes}


class InputsRecord(StoredRecord):
    """The flags that the other records do not keep, as they were given to `prepare`."""

    data_path: str | None = None
    train_bin: str | None = None
    val_bin: str | None = None
    input_mode: str | None = None
    tokenization: str = "auto"
    meta_path: str | None = None
    tokenizer_path: str | None = None
    tokenizer_options: dict[str, str] = Field(default_factory=dict)
    chat_template: str | None = None
    block_size: int | None = None
    bos: bool | None = None
    memory: str | None = None


class RunRecord(StoredRecord):
    """How the model was run. A resumed run goes on in the same way."""

    device: str
    precision: str
    kernel: str
    blocks_per_unit: Annotated[int, Field(ge=1)]
    rows_per_batch: Annotated[int, Field(ge=1)]
    bos_id: Count | None = None
    """The id that the model saw before every sample. It is left out where there was none."""
    products: str | None = None
    """How the matrix products ran: "int16", or as `precision`, which is also what None means."""
    kv_cache: str | None = None
    """The precision of the KV cache. It is left out where that is `precision`."""

    @property
    def rounding(self) -> str:
        """The 16-bit arithmetic that `--precision auto` chose on the CPU, in words."""
        parts = ["int16 products"] * (self.products == "int16")
        return " and ".join(parts + [f"a {self.kv_cache} KV cache"] * bool(self.kv_cache))

    @model_serializer(mode="wrap")
    def _without_absent(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        optional = "bos_id", "products", "kv_cache"
        return {k: v for k, v in dump(self).items() if k not in optional or v is not None}


class RowsRecord(StoredRecord):
    """What the rows of a format-3 dataset are."""

    kind: Literal["documents", "answers", "chat"]
    end_ids: list[Count]
    """Sampling stopped at any of these ids. The one that ends a row is part of the row."""
    pad_id: Count
    """The id in every position past a row's length."""
    left_out: dict[str, Count] = Field(default_factory=dict)
    """What `prepare` made no row of, counted by phrases such as "prompts longer than the row"."""


class SplitRecord(StoredRecord):
    samples: Count
    block_size: Count
    dtype: Literal["uint16", "uint32"]
    blocks: Count | None = None
    """Natural blocks, each with samples / blocks rows. None where they were not stored."""
    sha256: dict[str, str]
    """By file name."""
    messages_bytes: Count | None = None
    """The size of the file of messages, which only a chat dataset has."""


class Manifest(VersionedRecord):
    format_version: int = BLOCKS_VERSION
    """It defaults to `ROWS_VERSION` if `rows` is given."""
    tokenization: TokenizationInfo | None
    splits: dict[Split, SplitRecord]
    model: ModelRecord | None = None
    corpus: CorpusRecord | None = None
    settings: Settings | None = None
    run: RunRecord | None = None
    migrated_from: int | None = None
    rows: RowsRecord | None = None
    """None when the rows are blocks."""
    inputs: InputsRecord | None = None
    """None if release 0.1.0 made the dataset, or if `prepare` did not."""
    working_folder: str | None = None
    """The way from the dataset to where its relative paths start, if that is not above it."""

    @classmethod
    def newest_version(cls) -> int:
        return ROWS_VERSION

    @model_validator(mode="before")
    @classmethod
    def _default_version(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"format_version": ROWS_VERSION} | fields if fields.get("rows") else fields

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if (self.format_version == ROWS_VERSION) != (self.rows is not None):
            raise ValueError(
                f"`rows` belongs in every format-{ROWS_VERSION} manifest, and no other"
            )
        for name, split in self.splits.items() if self.rows else ():
            if split.blocks is None:
                raise ValueError(f"the {name} split has no count of natural rows")
            if self.rows and self.rows.kind == "chat" and split.messages_bytes is None:
                raise ValueError(f"the {name} split of a chat dataset has no messages")
        return self


def way_back(folder: Path) -> str | None:
    """The `working_folder` of a dataset that is made now. It never spells out a home folder."""
    here, there, home = Path.cwd(), folder.resolve(), Path(os.path.expanduser("~"))  # noqa: PTH111
    shared = next((p for p in (here, *here.parents) if there.is_relative_to(p)), None)
    if shared in (None, here, Path(here.anchor), *home.parents):
        return None
    return Path(os.path.relpath(here, there)).as_posix()


def starting_points(folder: Path, manifest: Manifest | None) -> list[Path]:
    """The folders from which a dataset's relative paths may lead somewhere, the likeliest first."""
    real, way = folder.resolve(), manifest and manifest.working_folder
    # As typed, the folder may lie under a link, such as data -> /mnt/data.
    above = [*Path(os.path.abspath(folder)).parents, *real.parents]  # noqa: PTH100
    recorded = [Path(os.path.normpath(real / way))] if way else []
    return list(dict.fromkeys([*recorded, real, *above]))


def from_here(path: Path) -> Path:
    """A path that we found, in a form that may be recorded: relative to the working folder."""
    return Path(os.path.relpath(path)) if path.anchor == Path.cwd().anchor else path


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    return Manifest.read(path, DatasetError) if path.is_file() else None
