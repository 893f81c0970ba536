"""What can be wrong with the spans, end ids, padding and messages of a format-3 dataset."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rewardcli.dataset.manifest import RowsRecord
from rewardcli.dataset.reader import SplitData
from rewardcli.dataset.samples import Integers, NaturalRows, Samples, between
from rewardcli.tokenization.base import Ids

Mask = NDArray[np.bool]


class Fault(NamedTuple):
    kind: str
    is_bad: Mask  # [rows]
    describe: Callable[[int], str]
    """A sentence about the row with this index in the mask."""


def span_fault(split: SplitData, start: int, samples: Samples, natural: NaturalRows) -> Fault:
    """The samples whose P, K and L are out of order, or do not fit their natural row."""
    p, k, length = samples.spans.T
    own_p, own_length = natural.prompt_length[samples.block], natural.length[samples.block]
    size = samples.block_size
    is_ordered = (p <= k) & (k < length) & (length <= size)
    fits = (p == own_p) & (k < own_length) & (own_length <= size)

    def describe(row: int) -> str:
        cause = (
            f"but its natural row has a prompt of {own_p[row]} and a length of {own_length[row]}"
            if is_ordered[row]
            else f"which breaks P <= K < L <= {size}"
        )
        return (
            f"Row {start + row} of {split.x.path.name} has P, K, L = {p[row]}, {k[row]}, "
            f"{length[row]}, {cause}."
        )

    return Fault("spans", ~(is_ordered & fits), describe)


def tail_faults(
    rows: RowsRecord, file: str, start: int, ids: Ids, prompt_length: Integers, length: Integers
) -> Iterator[Fault]:
    """The rows that go on after an end id, and those whose padding holds another id."""
    size = ids.shape[1]
    is_early = np.isin(ids, rows.end_ids) & between(prompt_length, length - 1, size)
    early = is_early.argmax(axis=1)
    yield Fault(
        "stops",
        np.asarray(is_early.any(axis=1)),
        lambda row: (
            f"Row {start + row} of {file} goes on after the end id {ids[row, early[row]]} at "
            f"position {early[row]}."
        ),
    )
    is_stray = (ids != rows.pad_id) & (np.arange(size) >= length[:, None])
    stray = is_stray.argmax(axis=1)
    yield Fault(
        "padding",
        np.asarray(is_stray.any(axis=1)),
        lambda row: (
            f"Row {start + row} of {file} has a length of {length[row]}, but holds id "
            f"{ids[row, stray[row]]} at position {stray[row]}, where the padding id "
            f"{rows.pad_id} belongs."
        ),
    )


def has_end(rows: RowsRecord, ids: Ids, length: Integers) -> Mask:
    """[rows]: whether each row's last id is an end id."""
    last = ids[np.arange(len(ids)), (length - 1).clip(0, ids.shape[1] - 1)]
    return np.isin(last, rows.end_ids)


def unended_fault(rows: RowsRecord, file: str, start: int, samples: Samples) -> Fault:
    """The samples that stop before N for no reason."""
    is_short = (samples.length < samples.block_size) & bool(rows.end_ids)
    return Fault(
        "stops",
        is_short & ~has_end(rows, samples.ids, samples.length),
        lambda row: (
            f"Row {start + row} of {file} stops after {samples.length[row]} of "
            f"{samples.block_size} tokens, but its last id is not an end id."
        ),
    )


def messages_fault(split: SplitData) -> str | None:
    """What keeps a chat dataset's messages from being exported, if anything."""
    if split.messages is None:
        return None
    name, count = split.messages.path.name, 0
    for count, line in enumerate(split.message_lines(), 1):
        if not _is_exchange(line):
            return f"Line {count:,} of {name} does not hold a prompt's messages and an answer."
    if count != split.blocks:
        return f"{name} has {count:,} lines, but there are {split.blocks or 0:,} natural rows."
    return None


def _is_exchange(line: bytes) -> bool:
    try:
        exchange = json.loads(line)
        messages = [*exchange["prompt"], exchange["answer"]]
        return all(isinstance(m[key], str) for m in messages for key in ("role", "content"))
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
