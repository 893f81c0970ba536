"""Reads token files from first byte to last, and names what is wrong with their ids."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from rewardcli.corpus.shard import Shard, TokenSequence, usable_cores
from rewardcli.errors import BinaryFileError
from rewardcli.progress import Progress, silent
from rewardcli.tokenization import gpt2
from rewardcli.tokenization.base import Ids
from rewardcli.tokenization.detection import HIGH_IDS, IdSpread

_LARGEST_VOCABULARY = 1 << 22
_COUNTED_IN_FULL = 1 << 22  # marking each id is ten times slower than reading it
_COUNTED_LATER = 1 << 14
_READERS = 4  # threads; with more, a disk spends its time seeking
_ZERO_TAIL = 512
_ZEROS = "a stretch that is mostly zeros"
_START = 256  # ids that are compared with the rest of a file


@dataclass(frozen=True)
class Scan:
    shard: Shard
    smallest: int
    largest: int
    largest_but_strays: int
    high_share: float
    distinct: int
    """The number of different ids. After the first four million, only one id in 256 is counted."""

    @property
    def distinct_is_exact(self) -> bool:
        return self.shard.count <= _COUNTED_IN_FULL


def scan(shards: Sequence[Shard], progress: Progress = silent) -> list[Scan]:
    total = sum(shard.count * shard.dtype.itemsize for shard in shards)
    done, scans = 0, []
    with ThreadPoolExecutor(min(usable_cores(), _READERS)) as pool:
        for shard in shards:
            seen = np.zeros(_LARGEST_VOCABULARY, bool)
            smallest, largest, usual, high, sampled = 1 << 63, -(1 << 63), 0, 0, 0
            starts = range(0, shard.count, _COUNTED_IN_FULL)
            for size, low, top, sample in pool.map(partial(_stretch, shard), starts):
                smallest, largest = min(smallest, low), max(largest, top)
                usual = max(usual, top if top < gpt2.VOCAB_SIZE else _but_strays(sample))
                seen.put(sample.astype(np.int64), True, mode="clip")
                high += int(np.count_nonzero(sample >= HIGH_IDS))
                sampled += len(sample)
                done += size
                progress("Scanning", done, total, "bytes")
            distinct = int(np.count_nonzero(seen))
            scans.append(Scan(shard, smallest, largest, usual, high / sampled, distinct))
    return scans


def _stretch(shard: Shard, start: int) -> tuple[int, int, int, Ids]:
    """Reads one stretch, and returns its size in bytes, its extreme ids and a sample of it."""
    part = shard.part(start, min(start + _COUNTED_IN_FULL, shard.count))
    bounds = [(chunk.min(), chunk.max()) for chunk in part.chunks()]
    lows, tops = zip(*bounds, strict=True)
    sample = part.read(0, min(part.count, _COUNTED_LATER) if start else part.count)
    return part.count * part.dtype.itemsize, int(min(lows)), int(max(tops)), sample


def _but_strays(ids: Ids) -> int:
    """The largest id, ignoring those beyond GPT-2's range if there are only a few."""
    is_beyond = ids >= gpt2.VOCAB_SIZE
    is_stray = np.count_nonzero(is_beyond) <= 3 + len(ids) // 100_000
    return int(ids[~is_beyond].max(initial=0) if is_stray else ids.max())


def spread(scans: Sequence[Scan]) -> IdSpread:
    count = sum(s.shard.count for s in scans)
    high = sum(s.high_share * s.shard.count for s in scans)
    usual = max(s.largest_but_strays for s in scans)
    return IdSpread(count, max(s.largest for s in scans), high / count, usual)


def spread_of_first_ids(shards: Sequence[Shard]) -> IdSpread:
    """Reads only the start of each file, which is enough to detect a tokenizer."""
    return spread(scan([shard.part(0, min(shard.count, _COUNTED_IN_FULL)) for shard in shards]))


def width_fault(shard: Shard) -> BinaryFileError | None:
    """Notices the pattern that ids leave when they are read as the wrong integer type."""
    if shard.width_is_recorded:
        return None
    ids = np.trim_zeros(shard.read(0, min(shard.count, 1 << 16)), "b")  # see `tail_fault`
    if len(ids) < 32 or not (guess := _likelier_type(ids)):
        return None
    dtype, pattern = guess
    return BinaryFileError(
        f"{shard.path} does not look like {shard.dtype.name}: {pattern}. It is likely {dtype}.",
        f"Add --dtype {dtype}.",
    )


def _likelier_type(ids: Ids) -> tuple[str, str] | None:
    width = ids.dtype.itemsize
    data = ids.view(np.uint8)
    columns = data[: len(data) // 8 * 8].reshape(-1, 8)
    if len(np.unique(columns[:, 0])) > 1:
        if width < 8 and not columns[:, 3:].any():
            return "int64", "the last 5 of every 8 bytes are 0"
        upper = columns.view("<u2")[:, 1::2].max()
        if width < 4 and (upper == 0 or (upper < 16 and columns.view("<u2").max() > 4096)):
            return "uint32", "every second id is 0" + (" or tiny" if upper else "")
    if width > 2 and np.mean(np.abs(ids) >= _LARGEST_VOCABULARY) > 0.1:
        return "uint16", f"ids reach {int(ids.max()):,}"
    pairs = ids[ids != 0].view(np.uint8)  # padding would make any file's two bytes alike
    if width == 2 and len(pairs) >= 512 and len(np.unique(pairs)) >= 4:
        low, high = (np.bincount(pairs[i::2], minlength=256) * 2 / len(pairs) for i in (0, 1))
        if _distance(low, high) < 0.25 and _distance(low, np.full(256, 1 / 256)) > 0.5:
            return "uint8", "both bytes of each id come from one small alphabet"
    return None


def _distance(p: NDArray[np.float64], q: NDArray[np.float64]) -> float:
    return float(np.abs(p - q).sum() / 2)


def start_warning(shard: Shard) -> str | None:
    """A warning for a file of no known format whose first bytes look like a header."""
    if shard.width_is_recorded or shard.count < 8 * _START:
        return None
    middle = shard.count // 16 * 8
    rest = shard.read(middle, min(shard.count, middle + (1 << 16)))
    start = shard.read(0, _START)
    signs = [sign for sign in _header_signs(start) if sign not in _header_signs(rest[:_START])]
    if np.mean(rest == 0) > 0.25:  # padded rows
        signs = [sign for sign in signs if sign != _ZEROS]
    if np.count_nonzero(start // 4 > max(int(rest.max()), 64)) >= 3:
        signs.append("ids far larger than the later ones")
    size = shard.count * shard.dtype.itemsize
    for kind in ("<u4", "<u8"):
        for i, value in enumerate(start.view(kind)[:4].tolist(), 1):
            after = size - i * np.dtype(kind).itemsize
            # In a short file of 32-bit ids, an ordinary id can equal the length by chance.
            is_chance = shard.dtype.itemsize >= 4 and value <= rest.max()
            if value in (size, after, after // shard.dtype.itemsize) and not is_chance:
                signs.insert(0, "its own length")
    if not signs:
        return None
    return (
        f"{shard.path} begins with {signs[0]}, unlike the rest of the file. If that is a header "
        "or an index, it is being read as tokens: save the ids alone, for example as a .npy file."
    )


def _header_signs(ids: Ids) -> list[str]:
    data = ids.view(np.uint8)
    is_rising = (
        bool(np.all(words[1:] > words[:-1]))
        for words in (data[: 4 * 20].view("<u4")[4:], data[: 8 * 20].view("<u8")[4:])
    )
    signs = {
        "readable text": bool(re.match(rb"(?s).{0,8}[ -~]{16}", data.tobytes())),
        "a table of rising numbers": any(is_rising),
        _ZEROS: bool(np.count_nonzero(ids[:32] == 0) >= 24),
    }
    return [sign for sign, is_seen in signs.items() if is_seen]


def tail_fault(shard: Shard) -> BinaryFileError | None:
    """nanoGPT sizes its files in advance, so a killed run leaves zeros at the end."""
    end = shard.end_before_run(0)
    if shard.count - end < _ZERO_TAIL:
        return None
    return BinaryFileError(
        f"{shard.path} ends in {shard.count - end:,} zeros, from token {end:,} of "
        f"{shard.count:,}: the program that wrote it probably stopped early.",
        f"Make it again, or cut it to {shard.offset + end * shard.dtype.itemsize} bytes.",
    )


def range_fault(result: Scan, vocab_size: int | None, *hints: str) -> BinaryFileError | None:
    """Names the first id outside the vocabulary. Only a file that has one is read again."""
    limit = vocab_size or 1 << 32
    if result.smallest >= 0 and result.largest < limit:
        return None
    shard, position, count, first = result.shard, 0, 0, None
    for chunk in shard.chunks():
        bad = (chunk < 0) | (chunk >= limit)
        if first is None and bad.any():
            first = position + int(bad.argmax()), int(chunk[bad.argmax()])
        count += int(np.count_nonzero(bad))
        position += len(chunk)
    assert first is not None
    offset, value = first
    more = f", and so are {count - 1:,} more" if count > 1 else ""
    return BinaryFileError(
        f"{shard.path}: id {value} at token offset {offset} "
        f"(byte {shard.offset + offset * shard.dtype.itemsize}) is outside the vocabulary of "
        f"{limit} ids{more}.",
        *hints,
    )


def same_ids(a: TokenSequence, b: TokenSequence) -> bool:
    step = 1 << 18
    return len(a) == len(b) and all(
        np.array_equal(a.read(i, i + step), b.read(i, i + step)) for i in range(0, len(a), step)
    )
