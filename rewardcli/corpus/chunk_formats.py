"""Token files of the streaming loaders: litdata's chunks, lit-gpt's packed files, and MDS."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rewardcli.corpus.records.source import inner_suffix
from rewardcli.corpus.shard import REMAKE, Offsets, Shard, counted_shard
from rewardcli.errors import BinaryFileError
from rewardcli.files import read_json_object, stamp

INDEXED_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # Megatron's codes
_TORCH_TYPES = {11: "u1", 12: "i1", 13: "<i2", 14: "<i2", 15: "<i4", 16: "<i4", 17: "<i8"}
_TORCH_TYPES |= {18: "<i8", 20: "<u2"}
_NUMPY_TYPES = dict(enumerate(["i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4"]))
_LITDATA_TYPES = {f"no_header_tensor:{code}": dtype for code, dtype in _TORCH_TYPES.items()}
_LITDATA_TYPES |= {f"no_header_numpy:{code}": dtype for code, dtype in _NUMPY_TYPES.items()}
_PADDING_RUN = 16
_EXPORT = "Read it with that library, and save its ids as one .npy array or its text as JSONL."


def read_packed(path: Path, head: bytes) -> Shard | None:
    """lit-llama, lit-gpt and TinyLlama: a 24-byte header, then a fixed number of ids."""
    if not head.startswith(b"LITPKDS"):
        return None
    version, code, count = struct.unpack_from("<QBQ", head.ljust(24, b"\0"), 7)
    if version != 1 or code not in INDEXED_TYPES:
        raise BinaryFileError(
            f"{path} is a lit-gpt packed file of version {version} and type code {code}, which "
            "do not describe tokens."
        )
    shard = counted_shard(path, "lit-gpt packed", INDEXED_TYPES[code], 24, count, "its header")
    # The last file of a set is filled up with the separator id. One of them is kept.
    end = shard.end_before_run(int(shard.read(count - 1, count)[0])) + 1
    return shard.part(0, end) if count - end >= _PADDING_RUN else shard


def read_chunk(path: Path, head: bytes) -> Shard | None:
    """litdata and MDS: an item count, the byte at which each item starts, then the items."""
    if inner_suffix(path) == ".mds":
        raise _mds(path)
    index = path.with_name("index.json")
    config, chunks = _litdata_index(index, stamp(index)) if index.is_file() else ({}, {})
    starts = _offset_table(path, head)
    if path.name not in chunks:
        if starts is None:
            return None
        if starts.read(0, 1)[0] > 4 + 4 * starts.count:  # MDS has its settings in between
            raise _mds(path)
        raise BinaryFileError(
            f"{path} begins with the offset table of a litdata chunk, but no index.json beside "
            "it lists the file and gives the type of its ids.",
            "Copy the dataset's index.json into the same folder.",
        )

    data_format, count = config.get("data_format"), chunks[path.name].get("dim")
    dtype = next((t for name, t in _LITDATA_TYPES.items() if data_format == [name]), None)
    if config.get("compression") or config.get("encryption"):
        raise BinaryFileError(f"{path} is a compressed or encrypted litdata chunk.", _EXPORT)
    if dtype is None or type(count) is not int:
        raise BinaryFileError(
            f"{path} is a litdata chunk of {data_format!r:.80} items, and only those that "
            "TokensLoader writes can be read as tokens.",
            _EXPORT,
        )
    if starts is None:
        raise BinaryFileError(f"{path} is a litdata chunk that is damaged or cut short.", REMAKE)
    shard = counted_shard(path, "litdata", dtype, 4 + 4 * starts.count, count, index.name)

    def document_index() -> Iterator[Offsets]:
        return (chunk.astype(np.int64) for chunk in starts.chunks())

    return replace(shard, document_index=document_index)


def _mds(path: Path) -> BinaryFileError:
    return BinaryFileError(
        f"{path} is a shard of MosaicML's streaming library (MDS), not a flat run of tokens.",
        _EXPORT,
    )


def _offset_table(path: Path, head: bytes) -> Shard | None:
    """A table that starts past its own end and ends at the file's size is no accident."""
    items, first = struct.unpack("<2I", head[:8].ljust(8, b"\0"))
    size = path.stat().st_size
    if not (items and 4 * (items + 2) <= first <= size):
        return None
    table = Shard(path, "index", np.dtype("<u4"), 4, items + 1)
    return table if table.read(items, items + 1)[0] == size else None


@lru_cache(maxsize=1)  # every chunk of a folder asks, and there may be thousands
def _litdata_index(index: Path, _: object) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The settings, and the chunks by file name. Another program's index.json lists none."""
    try:
        content = read_json_object(index, BinaryFileError)
        return dict(content["config"]), {chunk["filename"]: chunk for chunk in content["chunks"]}
    except (KeyError, TypeError, ValueError):
        return {}, {}
