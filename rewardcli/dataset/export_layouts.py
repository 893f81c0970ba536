"""The columns of each export layout. Ids come from the dataset, never from the text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any, Literal

from rewardcli.dataset.reader import SplitData
from rewardcli.dataset.samples import Integers
from rewardcli.tokenization.base import Ids

Record = dict[str, Any]
Decode = Callable[[list[int]], str]


@dataclass(frozen=True)
class Passage:
    ids: list[int]
    decode: Decode | None
    """If this is None, the text columns are left out."""

    @cached_property
    def text(self) -> str | None:
        return self.decode(self.ids) if self.decode else None

    def head(self, k: int, *others: "Passage") -> str:
        """The text of the first `k` ids, without any character that `k` cuts through."""
        prefix = Passage(self.ids[:k], self.decode).text or ""
        wholes = [passage.text or "" for passage in (self, *others)]
        if all(whole.startswith(prefix) for whole in wholes):
            return prefix
        return commonprefix([prefix, *wholes])  # noqa: RUF071 - these are texts, not paths


@dataclass(frozen=True)
class Sample:
    """One of `Samples`, as plain lists without padding."""

    row: Passage
    k: int
    label: list[float]
    natural: Passage
    """The natural row of its block, or the row itself if the dataset stores no natural rows."""


@dataclass(frozen=True)
class Column:
    kind: Literal["text", "ids", "integer", "floats"]
    meaning: str


@dataclass(frozen=True)
class Layout:
    purpose: str
    columns: dict[str, Column]
    record: Callable[[Sample], Record | None]
    """It returns None for a sample that is to be left out."""
    left_out: str = ""
    needs_blocks: bool = False


def samples(split: SplitData, start: int, stop: int, decode: Decode | None) -> Iterator[Sample]:
    batch = split.read(start, stop)
    rows = naturals = _passages(batch.ids, batch.length, decode)
    if batch.natural is not None:
        blocks = _passages(batch.natural.ids, batch.natural.length, decode)
        naturals = [blocks[block] for block in batch.block.tolist()]  # each is decoded only once
    return map(Sample, rows, batch.k.tolist(), batch.exact_labels.tolist(), naturals)


def _passages(ids: Ids, lengths: Integers, decode: Decode | None) -> list[Passage]:
    return [
        Passage(row[:length].tolist(), decode) for row, length in zip(ids, lengths, strict=True)
    ]


def _row(sample: Sample) -> Record:
    text = {} if sample.row.text is None else {"text": sample.row.text}
    return {"input_ids": sample.row.ids, **text, "k": sample.k, "label": sample.label}


def _pair(sample: Sample) -> Record | None:
    chosen, rejected = sample.natural, sample.row
    if chosen.ids == rejected.ids:
        return None
    texts = {}
    if chosen.text is not None and rejected.text is not None:
        if chosen.text == rejected.text:  # other ids for the same text
            return None
        prompt = chosen.head(sample.k, rejected)
        cut = len(prompt)
        texts = {"prompt": prompt, "chosen": chosen.text[cut:], "rejected": rejected.text[cut:]}
    return texts | {"chosen_ids": chosen.ids, "rejected_ids": rejected.ids, "k": sample.k}


def _prompt(sample: Sample) -> Record | None:
    if not sample.k:
        return None
    text = {"prompt": sample.natural.head(sample.k)} if sample.natural.decode else {}
    return text | {"prompt_ids": sample.row.ids[: sample.k], "k": sample.k}


_K = Column("integer", "K: how many tokens at the start are natural")
_PROMPT = Column("text", "the first K tokens, decoded")

LAYOUTS = {
    "rows": Layout(
        "One row for each sample, for training a model to predict the natural share.",
        {
            "input_ids": Column("ids", "the N ids: K natural, then N-K sampled"),
            "text": Column("text", "`input_ids`, decoded"),
            "k": _K,
            "label": Column("floats", "[K/N, (N-K)/N]"),
        },
        _row,
    ),
    "pairs": Layout(
        "A natural block paired with a sample that starts like it, for preference training.",
        {
            "prompt": _PROMPT,
            "chosen": Column("text", "the corpus's own continuation"),
            "rejected": Column("text", "the model's continuation"),
            "chosen_ids": Column("ids", "the ids of prompt plus chosen"),
            "rejected_ids": Column("ids", "the ids of prompt plus rejected"),
            "k": _K,
        },
        _pair,
        left_out="both sides are equal",
        needs_blocks=True,
    ),
    "prompts": Layout(
        "The natural start of each sample, for a policy to continue in GRPO.",
        {"prompt": _PROMPT, "prompt_ids": Column("ids", "the first K ids"), "k": _K},
        _prompt,
        left_out="the prompt is empty",
    ),
}
