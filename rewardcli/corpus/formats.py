"""One small reader for each kind of token file. Bytes and side files decide, never the name."""

import re
import struct
import tokenize
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rewardcli.corpus.records.source import compression_of, inner_suffix, refuse_pipe
from rewardcli.corpus.shard import REMAKE, Offsets, Shard, counted_shard
from rewardcli.errors import BinaryFileError, first_line
from rewardcli.files import read_json_object, read_small, refuse_lfs_pointer, stamp
from rewardcli.tokenization import gpt2
from rewardcli.tokenization.info import IDS_ONLY
from rewardcli.tokenization.meta import Claim, claim_of, claim_of_name

_HEAD_BYTES = 4096
_LLMC_OTHERS = {
    20240326: "model weights",
    20240327: "debug state",
    20240328: "a tokenizer",
    20240522: "evaluation records",
    20240803: "model weights",
}
_LLMC_HEADER = 1024
_LLAMA_3_SIZE = 128_256
_IDS_SAMPLED = 1 << 18
_OTHER_FILES = {
    rb"PK\x03\x04": "a zip archive (a checkpoint or .npz, perhaps)",
    rb"PAR1\x15": "a Parquet file",
    rb"ARROW1|\xff\xff\xff\xff....\x10\0\0\0": "an Arrow file",
    rb"MMIDIDX": "a Megatron index; give the .bin beside it",
    rb"\x89HDF\r\n": "an HDF5 file",
    rb"GGUF[\x01-\x09]\0\0\0": "a GGUF model",
    rb'....\0\0\0\0\{"': "a safetensors file",
    rb"\x80[\x04\x05]\x95....\0\0\0\0|\x80\x02\x8a\x0a": "a pickle",
    rb".{257}ustar": "a tar archive",
}
_INDEXED_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # Megatron's codes
_TORCH_TYPES = {11: "u1", 12: "i1", 13: "<i2", 14: "<i2", 15: "<i4", 16: "<i4", 17: "<i8"}
_TORCH_TYPES |= {18: "<i8", 20: "<u2"}
_NUMPY_TYPES = dict(enumerate(["i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4"]))
_LITDATA_TYPES = {f"no_header_tensor:{code}": dtype for code, dtype in _TORCH_TYPES.items()}
_LITDATA_TYPES |= {f"no_header_numpy:{code}": dtype for code, dtype in _NUMPY_TYPES.items()}
_PADDING_RUN = 16
_EXPORT = "Read it with that library, and save its ids as one .npy array or its text as JSONL."


def open_shard(path: Path, dtype: str | None = None) -> Shard:
    """Read the header and side files of `path`. `dtype` applies where those record none."""
    refuse_pipe(path)
    if not path.is_file():
        raise BinaryFileError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    head = read_head(path)
    if not head:
        raise BinaryFileError(f"{path} is empty (0 bytes).", REMAKE)
    shard = next(filter(None, (reader(path, head) for reader in _READERS)), None)
    return replace(shard or _headerless(path, head, dtype), opened_as=stamp(path))


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def looks_like_text(head: bytes) -> bool:
    text = head.decode("utf-8-sig", "replace")[:-1]  # the last character may be cut
    return len(text) >= 8 and not re.search("[\x00-\x08\x0e-\x1a\x1c-\x1f\ufffd]", text)


def _llmc(path: Path, head: bytes) -> Shard | None:
    """The header is 256 int32: a magic number, a version and the count of tokens.

    Forks change the first two.
    """
    magic, version, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if magic in _LLMC_OTHERS:
        raise BinaryFileError(f"{path} holds llm.c {_LLMC_OTHERS[magic]}, not tokens.")
    claim = None
    if (magic, version) == (20240520, 1):
        width, claim = 2, claim_of(gpt2.INFO, "the llm.c header marks GPT-2's ids")
    elif (magic, version) == (20240801, 7):
        evidence = "the llm.c header marks Llama 3's ids; --tokenizer-path can supply its tokens"
        width, claim = 4, Claim(IDS_ONLY, evidence, {"vocab_size": _LLAMA_3_SIZE}, _LLAMA_3_SIZE)
    else:
        width, rest = divmod(path.stat().st_size - _LLMC_HEADER, max(count, 1))
        if rest or width not in (2, 4) or count < 1 or any(head[64:_LLMC_HEADER]):
            if magic not in (20240520, 20240801):
                return None
            raise BinaryFileError(
                f"{path} has an llm.c header of unknown version {version}, and its token count "
                "does not match the size of the file."
            )
    shard = counted_shard(path, "llm.c", f"<u{width}", _LLMC_HEADER, count, "its header")
    return replace(shard, claim=claim) if claim and _spans_vocabulary(shard, claim) else shard


def _spans_vocabulary(shard: Shard, claim: Claim) -> bool:
    """Forks write llm.c's header over the ids of any tokenizer, so the ids have to agree."""
    ids, size = shard.read(0, min(shard.count, _IDS_SAMPLED)), claim.info().vocab_size
    inside = ids[ids < size]
    # llm.c puts a special id, from the very top of the vocabulary, before each document.
    lowest_top = size * (0.985 if len(ids) >= 20_000 else 0.8)
    return len(ids) - len(inside) <= 3 and bool(inside.max(initial=0) >= lowest_top)


def _numpy(path: Path, head: bytes) -> Shard | None:
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_2_0
            if is_first_version:
                read = np.lib.format.read_array_header_1_0
            shape, _, dtype = read(file)
        except (ValueError, SyntaxError, TypeError, MemoryError, tokenize.TokenError) as error:
            raise BinaryFileError(
                f"{path} has a damaged NumPy header: {first_line(error)}", REMAKE
            ) from error
        offset = file.tell()
    if dtype.kind not in "iu" or len(shape) != 1:
        raise BinaryFileError(
            f"{path} holds {dtype} values of shape {shape}; tokens are one row of integers."
        )
    return counted_shard(path, "npy", dtype, offset, shape[0], "its header")


def _megatron(path: Path, head: bytes) -> Shard | None:
    index = path.with_suffix(".idx")
    if index == path or not index.is_file():
        return None
    header = read_head(index)
    if header.startswith(b"TNTIDX"):
        raise BinaryFileError(
            f"{index} is fairseq's older kind of index, which cannot be read.",
            "Give the text that it was made from instead.",
        )
    if len(header) < 34 or not header.startswith(b"MMIDIDX\0\0"):
        raise BinaryFileError(f"{index} is not a whole Megatron index.", REMAKE)
    version, code, sequences, documents = struct.unpack_from("<QBQQ", header, 9)
    if version != 1 or code not in _INDEXED_TYPES:
        raise BinaryFileError(f"{index} has version {version} and type code {code}: not tokens.")
    size, expected = index.stat().st_size, 34 + 12 * sequences + 8 * documents
    if size not in (expected, expected + sequences):  # multimodal ones add a byte for each
        raise BinaryFileError(
            f"{index}: its header counts {sequences:,} sequences and {documents:,} document "
            f"edges ({expected:,} bytes), but the file has {size:,} bytes.",
            REMAKE,
        )
    lengths = Shard(index, "index", np.dtype("<i4"), 34, sequences)
    count = sum(int(chunk.sum(dtype=np.int64)) for chunk in lengths.chunks())
    shard = counted_shard(path, "megatron", _INDEXED_TYPES[code], 0, count, index.name)

    def document_index() -> Iterator[Offsets]:
        starts = np.memmap(index, "<i8", "r", 34 + 4 * sequences, (sequences,))
        edges = Shard(index, "index", np.dtype("<i8"), 34 + 12 * sequences, documents)
        for numbers in edges.chunks():  # each is the number of a document's first sequence
            yield np.asarray(starts[numbers[(numbers > 0) & (numbers < sequences)]])
        yield np.array([count * shard.dtype.itemsize])

    return replace(shard, document_index=document_index)


def _datatrove(path: Path, head: bytes) -> Shard | None:
    metadata, index = Path(f"{path}.metadata"), Path(f"{path}.index")
    counts: dict[str, int] = {}
    claim, width = None, ""
    if metadata.is_file():
        lines = read_small(metadata).decode("utf-8-sig", "replace").strip().splitlines()
        lines = [line.strip() for line in lines if line.strip()]
        if len(lines) < 2 or not re.fullmatch("[0-9]{1,18}", lines[1]):
            raise BinaryFileError(f"{metadata} does not give a token count on its second line.")
        name, *widths = lines[0].split("|")  # with no tokenizer, datatrove writes the width twice
        width = "|".join(dict.fromkeys(widths))
        if name not in ("", "Unknown Tokenizer"):
            claim = claim_of_name(name, f"datatrove's metadata names the tokenizer {name}")
        counts[metadata.name] = int(lines[1])
    if index.is_file():
        ends = Shard(index, "index", np.dtype("<u8"), 0, index.stat().st_size // 8)
        if not ends.count or index.stat().st_size % 8:
            raise BinaryFileError(f"{index} is cut short: it is not a list of 8-byte offsets.")
        counts[index.name] = int(ends.read(ends.count - 1, ends.count)[0])
    if not counts:
        return None
    if width not in ("", "2", "4"):
        raise BinaryFileError(f"{metadata} gives {width!r} bytes a token; 2 or 4 are known.")
    width = width or ("4" if path.stat().st_size == 4 * min(counts.values()) else "2")
    shards = [
        counted_shard(path, "datatrove", f"<u{width}", 0, n, by, claim) for by, n in counts.items()
    ]
    if index.name not in counts:
        return shards[0]

    def document_index() -> Iterator[Offsets]:
        return (chunk.astype(np.int64) * int(width) for chunk in ends.chunks())

    return replace(shards[0], document_index=document_index)


def _packed(path: Path, head: bytes) -> Shard | None:
    """lit-llama, lit-gpt and TinyLlama: a 24-byte header, then a fixed number of ids."""
    if not head.startswith(b"LITPKDS"):
        return None
    version, code, count = struct.unpack_from("<QBQ", head.ljust(24, b"\0"), 7)
    if version != 1 or code not in _INDEXED_TYPES:
        raise BinaryFileError(
            f"{path} is a lit-gpt packed file of version {version} and type code {code}, which "
            "do not describe tokens."
        )
    shard = counted_shard(path, "lit-gpt packed", _INDEXED_TYPES[code], 24, count, "its header")
    # The last file of a set is filled up with the separator id. One of them is kept.
    end = shard.end_before_run(int(shard.read(count - 1, count)[0])) + 1
    return shard.part(0, end) if count - end >= _PADDING_RUN else shard


def _chunk(path: Path, head: bytes) -> Shard | None:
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


def _headerless(path: Path, head: bytes, given: str | None) -> Shard:
    """nanoGPT and its forks, dolma and OLMo: the width is recorded nowhere."""
    refuse_lfs_pointer(path, head, "data", BinaryFileError)
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head)", head, re.IGNORECASE):
        raise BinaryFileError(f"{path} is an HTML page, probably from a failed download.", REMAKE)
    dtype = np.dtype(given or "uint16").newbyteorder("<")
    # Ids can begin like a short signature by chance, so --dtype overrides those.
    if given is None and (compression := compression_of(head)):
        raise BinaryFileError(f"{path} is not a token file: it is compressed with {compression}.")
    for magic, kind in _OTHER_FILES.items():
        match = re.match(magic, head, re.DOTALL)
        if match and (given is None or match.end() > 4):
            raise BinaryFileError(f"{path} is not a token file: it is {kind}.")
    if dtype.itemsize > 1 and looks_like_text(head):
        raise BinaryFileError(
            f"{path} is text, not tokens: it begins {head[:30].decode(errors='replace')!r}.",
            "`prepare --mode text` reads it as it is, and `tokenize` turns it into tokens.",
            "If each byte is an id, add --dtype uint8.",
        )
    size = path.stat().st_size
    if size % dtype.itemsize:
        what = "an odd size" if size % 2 else f"no multiple of {dtype.itemsize}"
        raise BinaryFileError(
            f"{path} has {size:,} bytes, {what}, so it cannot hold whole {dtype.name} ids.",
            "It may be cut short. If its ids are single bytes, add --dtype uint8.",
        )
    return Shard(path, "raw", dtype, 0, size // dtype.itemsize, width_is_recorded=False)


_READERS: list[Callable[[Path, bytes], Shard | None]] = [
    _llmc,
    _numpy,
    _packed,
    _megatron,
    _datatrove,
    _chunk,
]
