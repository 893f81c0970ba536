"""The format of an export: the columns of each layout, the file types and the dataset card.

The card is a README.md whose header tells the `datasets` library which file holds which split.
Ids are copied from the dataset, and never rebuilt from the text.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, BinaryIO, Literal

from rewardcli.dataset.reader import SplitData
from rewardcli.dataset.samples import Integers
from rewardcli.errors import OutputError
from rewardcli.files import read_small
from rewardcli.tokenization.base import Ids

CARD = "README.md"
_TAG = "- rewardcli"
_HUB_SPLITS = {"train": "train", "val": "validation"}

Row = dict[str, Any]
Batches = Iterable[list[Row]]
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
    row_of: Callable[[Sample], Row | None]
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


def _row(sample: Sample) -> Row:
    text = {} if sample.row.text is None else {"text": sample.row.text}
    return {"input_ids": sample.row.ids, **text, "k": sample.k, "label": sample.label}


def _pair(sample: Sample) -> Row | None:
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


def _prompt(sample: Sample) -> Row | None:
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


def prompts_up_to(limit: int) -> Layout:
    """The `prompts` layout without the prompts that would leave a policy too little context."""
    return replace(
        LAYOUTS["prompts"],
        row_of=lambda sample: _prompt(sample) if sample.k <= limit else None,
        left_out=f"the prompt is empty or longer than {limit:,} tokens (--max-prompt-tokens)",
    )


def _write_jsonl(file: BinaryIO, columns: Mapping[str, Column], batches: Batches) -> int:
    encode, rows = json.JSONEncoder(separators=(",", ":")).encode, 0
    for batch in batches:
        file.write("".join(encode(row) + "\n" for row in batch).encode())
        rows += len(batch)
    return rows


def _write_parquet(file: BinaryIO, columns: Mapping[str, Column], batches: Batches) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {
        "text": pa.string(),
        "ids": pa.list_(pa.int64()),
        "integer": pa.int64(),
        "floats": pa.list_(pa.float64()),
    }
    schema, rows = pa.schema({name: types[column.kind] for name, column in columns.items()}), 0
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_table(pa.Table.from_pylist(batch, schema))
            rows += len(batch)
    return rows


WRITERS: dict[str, Callable[[BinaryIO, Mapping[str, Column], Batches], int]] = {
    "jsonl": _write_jsonl,
    "parquet": _write_parquet,
}


@dataclass(frozen=True)
class ExportedFile:
    split: str
    path: Path
    rows: int
    left_out: int
    bytes: int


def card(
    name: str,
    layout: Layout,
    columns: Mapping[str, Column],
    files: Sequence[ExportedFile],
    provenance: Mapping[str, str],
) -> bytes:
    lines = ["---", "tags:", _TAG, "configs:", "- config_name: default", "  data_files:"]
    for file in files:
        lines += [f"  - split: {_HUB_SPLITS[file.split]}", f"    path: {file.path.name}"]
    lines += ["---", "", f"# Natural against sampled: {name}", "", layout.purpose, ""]
    lines += [
        "A sample is the first K tokens of a block of N from a corpus, then N-K tokens sampled "
        "from a base model. Train on the ids: encoding the text again does not always give them "
        "back.",
        "",
        "| split | file | rows | left out |",
        "|---|---|---:|---:|",
        *(f"| {_HUB_SPLITS[f.split]} | {f.path.name} | {f.rows} | {f.left_out} |" for f in files),
    ]
    if any(file.left_out for file in files):
        lines += ["", f"A sample is left out when {layout.left_out}."]
    lines += ["", "## Columns", "", "| column | content |", "|---|---|"]
    lines += [f"| `{key}` | {column.meaning} |" for key, column in columns.items()]
    # Inside a fenced JSON block, no character of a path is taken for Markdown.
    lines += ["", "## Provenance", "", "```json", json.dumps(provenance, indent=2), "```", ""]
    lines += ["The terms of the corpus and of the base model apply to this data.", ""]
    return "\n".join(lines).encode()


def earlier_export(folder: Path) -> list[str]:
    """The card in `folder` and the files that it lists. Refuses a README that is not a card."""
    path = folder / CARD
    if not path.is_file():
        return []
    text = read_small(path).decode("utf-8-sig", "replace")
    if not (text.startswith("---") and _TAG in text.splitlines()):
        raise OutputError(
            f"{path} was not written by `export`, and the dataset card needs that name.",
            "Choose another --output-dir; --overwrite does not replace it.",
        )
    names = re.findall(r"^    path: ((?:train|val)\.(?:jsonl|parquet))\s*$", text, re.MULTILINE)
    return [*names, CARD]
