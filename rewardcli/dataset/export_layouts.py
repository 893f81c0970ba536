"""The columns of each export layout. Ids come from the dataset, never from the text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, Literal

from rewardcli.dataset.reader import SplitData

Record = dict[str, Any]
Decode = Callable[[list[int]], str]


@dataclass(frozen=True)
class Sample:
    ids: list[int]
    k: int
    natural: list[int]
    """Its block; empty where the dataset holds none."""


@dataclass(frozen=True)
class Column:
    kind: Literal["text", "ids", "integer", "floats"]
    meaning: str


@dataclass(frozen=True)
class Layout:
    purpose: str
    columns: dict[str, Column]
    record: Callable[[Sample, Decode | None], Record | None]
    """None leaves the sample out. Without a `Decode`, there are no text columns."""
    left_out: str = ""
    needs_blocks: bool = False


def samples(split: SplitData, start: int, stop: int) -> Iterator[Sample]:
    rows = split.x.read(start, stop).tolist()
    crossovers = split.crossovers(split.y.read(start, stop)).tolist()
    per_block = split.per_block or 1
    first = start // per_block
    blocks = split.natural.read(first, -(-stop // per_block)).tolist() if split.natural else None
    for index, (ids, k) in enumerate(zip(rows, crossovers, strict=True), start):
        yield Sample(ids, k, blocks[index // per_block - first] if blocks else [])


def _row(sample: Sample, decode: Decode | None) -> Record:
    size = len(sample.ids)
    label = [sample.k / size, (size - sample.k) / size]
    text = {"text": decode(sample.ids)} if decode else {}
    return {"input_ids": sample.ids, **text, "k": sample.k, "label": label}


def _pair(sample: Sample, decode: Decode | None) -> Record | None:
    if sample.ids == sample.natural:
        return None
    texts = {}
    if decode:
        chosen, rejected = decode(sample.natural), decode(sample.ids)
        if chosen == rejected:  # other ids for the same text
            return None
        prompt = _head(decode(sample.ids[: sample.k]), chosen, rejected)
        cut = len(prompt)
        texts = {"prompt": prompt, "chosen": chosen[cut:], "rejected": rejected[cut:]}
    return texts | {"chosen_ids": sample.natural, "rejected_ids": sample.ids, "k": sample.k}


def _prompt(sample: Sample, decode: Decode | None) -> Record | None:
    if not sample.k:
        return None
    ids = sample.ids[: sample.k]
    text = {"prompt": _head(decode(ids), decode(sample.natural or sample.ids))} if decode else {}
    return text | {"prompt_ids": ids, "k": sample.k}


def _head(prefix: str, *wholes: str) -> str:
    """`prefix`, less the part of a character that the crossover cuts through."""
    if all(whole.startswith(prefix) for whole in wholes):
        return prefix
    return commonprefix([prefix, *wholes])  # noqa: RUF071 - these are texts, not paths


_K = Column("integer", "K: how many tokens at the start are natural")
_PROMPT = Column("text", "the first K tokens, decoded")

LAYOUTS = {
    "rows": Layout(
        "One row a sample, for training a model to predict the natural share.",
        {
            "input_ids": Column("ids", "the N ids: K natural, then N-K sampled"),
            "text": Column("text", "`input_ids`, decoded"),
            "k": _K,
            "label": Column("floats", "[K/N, (N-K)/N]"),
        },
        _row,
    ),
    "pairs": Layout(
        "A natural block against a sample that starts like it, for preference training.",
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
