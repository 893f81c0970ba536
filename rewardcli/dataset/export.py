"""The files of an export: JSONL or Parquet, and the dataset card.

The card is a README.md whose header tells the `datasets` library which file holds which split.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from rewardcli.dataset.export_layouts import Column, Layout, Row
from rewardcli.errors import OutputError
from rewardcli.files import read_small, sha256

CARD = "README.md"
_TAG = "- rewardcli"
_HUB_SPLITS = {"train": "train", "val": "validation"}

Batches = Iterable[list[Row]]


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
        "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
        "texts": pa.list_(pa.string()),
        "boolean": pa.bool_(),
        "booleans": pa.list_(pa.bool_()),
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
    without_text: int = 0
    """How many of the rows have null in their text columns."""


def card(
    name: str,
    layout: Layout,
    files: Sequence[ExportedFile],
    remarks: Sequence[str],
    provenance: Mapping[str, str],
    stage: Path,
) -> bytes:
    """`stage` is the folder where the files lie now."""
    lines = ["---", "tags:", _TAG, "configs:", "- config_name: default"]
    # `datasets` caches by this header and the folder's name, and would give an older export's rows.
    hashes = " ".join(sha256(stage / file.path.name)[:16] for file in files)
    lines += [f"  description: The files' SHA-256 sums begin with {hashes}.", "  data_files:"]
    for file in files:
        lines += [f"  - split: {_HUB_SPLITS[file.split]}", f"    path: {file.path.name}"]
    lines += ["---", "", f"# Reward data: {name}", "", layout.purpose, ""]
    lines += [
        "A sample is a prompt of P tokens, if it has one, then natural text up to K, then other "
        "text up to its length L. That is `sampled` from a base model, `displaced` from elsewhere "
        "in the corpus, or the natural text `edited` in one number or name. Train on the ids where "
        "you can: encoding the text again does not always give them back.",
        "",
        "| split | file | rows | left out |",
        "|---|---|---:|---:|",
        *(f"| {_HUB_SPLITS[f.split]} | {f.path.name} | {f.rows} | {f.left_out} |" for f in files),
    ]
    lines += [line for remark in remarks for line in ("", remark)]
    lines += ["", "## Columns", "", "| column | content |", "|---|---|"]
    lines += [f"| `{key}` | {column.meaning} |" for key, column in layout.columns.items()]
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
