"""What an export is made of: each natural row with its samples and negatives, checked if asked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise, repeat

import numpy as np

from rewardcli.dataset.checks import Check
from rewardcli.dataset.negatives import NegativeMaker, Negatives
from rewardcli.dataset.reader import SplitData
from rewardcli.dataset.samples import Exchange
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.offsets import common_length

_TOKENS_AT_ONCE = 1 << 19  # also the size of a Parquet row group
_LENDING_TOKENS = 1 << 20  # a negative borrows text only from a stretch of this many tokens


@dataclass(frozen=True)
class DecodedIds:
    ids: list[int]
    tokenizer: BaseTokenizer | None
    """None if the ids are not text."""
    ended: bool = False
    """Whether the last id is an end id of format 3."""

    @cached_property
    def text(self) -> str:
        if not self.tokenizer:
            return ""
        # Chat is encoded again only to test what a trainer would make of the text.
        text = self.tokenizer.decode(self.ids)  # rewardcli: ignore
        # A lone surrogate, which a char vocabulary can hold, is not valid in either format.
        return text.encode(errors="replace").decode()

    @cached_property
    def body(self) -> "DecodedIds":
        """The row without its end id."""
        return DecodedIds(self.ids[:-1], self.tokenizer) if self.ended else self

    def head(self, k: int, *others: "DecodedIds") -> str:
        """The text of the first `k` ids, without any character that `k` cuts through."""
        prefix = DecodedIds(self.ids[:k], self.tokenizer).text
        return prefix[: min(common_length(prefix, row.text) for row in (self, *others))]

    def answer(self, prompt_length: int) -> str:
        """The text between the prompt and the end id."""
        return self.body.text[len(self.body.head(prompt_length)) :]


@dataclass(frozen=True)
class Sample:
    row: DecodedIds
    k: int
    negative: str = "sampled"
    correct: bool | None = None
    """None if it was not checked, or could not be."""


@dataclass(frozen=True)
class Group:
    natural: DecodedIds
    """If the dataset stores no natural rows, it is the one sample itself."""
    prompt_length: int
    exchange: Exchange | None
    samples: list[Sample] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)
    """The kind of each negative that could not be made."""


@dataclass(frozen=True)
class Source:
    """Reads groups from a split. A row gets up to as many negatives of each kind as samples."""

    tokenizer: BaseTokenizer
    negatives: Sequence[str]
    check: Check | None
    seed: int

    def batches(self, split: SplitData) -> Iterator[list[Group]]:
        total, each = split.natural_rows, split.per_block or 1
        end_ids = split.rows.end_ids if split.rows else []
        exchanges = chain(split.exchanges(), repeat(None))
        size = max(1, _TOKENS_AT_ONCE // (split.block_size * each * len(self.negatives)))
        stretches = min(total, -(-total * split.block_size // _LENDING_TOKENS))
        for first, last in pairwise(i * total // stretches for i in range(stretches + 1)):
            natural = split.take_natural(np.arange(first, last))
            maker = NegativeMaker(natural, self.tokenizer, end_ids, self.seed)
            length = natural.length if split.blocks else np.full(len(natural), split.block_size)
            marks = list(zip(natural.prompt_length.tolist(), length.tolist(), strict=True))
            for start in range(0, len(natural), size):
                rows = range(start, min(start + size, len(natural)))
                groups = {}
                for row, exchange in zip(rows, exchanges, strict=False):
                    ids = natural.ids[row, : marks[row][1]].tolist()
                    groups[row] = Group(self._decoded(ids, end_ids), marks[row][0], exchange)
                for kind in self.negatives:
                    if kind == "sampled":
                        read = split.read((first + start) * each, (first + rows.stop) * each)
                        of_rows = start + np.arange(len(read)) // each
                        lots = [Negatives(read.ids, read.spans, of_rows)]
                    else:
                        lots = [self._made(maker, kind, rows, draw) for draw in range(each)]
                    self._add(groups, kind, lots, end_ids)
                yield list(groups.values())

    def _made(self, maker: NegativeMaker, kind: str, rows: range, draw: int) -> Negatives:
        if kind == "displaced":
            return maker.displaced(rows, draw)
        # A check reads only the final answer, so an edit anywhere else would pass it.
        return maker.edited(rows, draw, final=True if self.check else None)

    def _decoded(self, ids: list[int], end_ids: list[int]) -> DecodedIds:
        is_text = self.tokenizer.display_kind == "text"
        return DecodedIds(ids, self.tokenizer if is_text else None, ids[-1] in end_ids)

    def _add(
        self, groups: dict[int, Group], kind: str, lots: list[Negatives], end_ids: list[int]
    ) -> None:
        for lot in lots:
            lacking = set() if kind == "sampled" else set(groups)
            for padded, (_, k, length), row in zip(
                lot.ids, lot.spans.tolist(), lot.row.tolist(), strict=True
            ):
                group, ids = groups[row], padded[:length].tolist()
                earlier = (other.row.ids for other in group.samples if other.negative == kind)
                if kind == "sampled" or ids not in earlier:
                    decoded = self._decoded(ids, end_ids)
                    group.samples.append(Sample(decoded, k, kind, self._verdict(decoded, group)))
                    lacking.discard(row)
            for row in lacking:
                groups[row].lacking.append(kind)

    def _verdict(self, row: DecodedIds, group: Group) -> bool | None:
        if not (self.check and row.ended and group.natural.ended):
            return None
        verdict = self.check(*(one.answer(group.prompt_length) for one in (row, group.natural)))
        return None if verdict is None else bool(verdict)
