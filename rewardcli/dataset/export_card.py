"""The dataset card: a README.md whose header tells `datasets` which file is which split."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rewardcli.dataset.export_layouts import LAYOUTS, Column
from rewardcli.errors import OutputError
from rewardcli.files import read_small

CARD = "README.md"

_TAG = "- rewardcli"
_HUB_SPLITS = {"train": "train", "val": "validation"}


@dataclass(frozen=True)
class ExportedFile:
    split: str
    path: Path
    rows: int
    left_out: int
    bytes: int


def card(
    layout: str,
    columns: Mapping[str, Column],
    files: Sequence[ExportedFile],
    provenance: Mapping[str, str],
) -> bytes:
    lines = ["---", "tags:", _TAG, "configs:", "- config_name: default", "  data_files:"]
    for file in files:
        lines += [f"  - split: {_HUB_SPLITS[file.split]}", f"    path: {file.path.name}"]
    lines += ["---", "", f"# Natural against sampled: {layout}", "", LAYOUTS[layout].purpose, ""]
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
        lines += ["", f"A sample is left out when {LAYOUTS[layout].left_out}."]
    lines += ["", "## Columns", "", "| column | content |", "|---|---|"]
    lines += [f"| `{name}` | {column.meaning} |" for name, column in columns.items()]
    # As JSON in a fence, a path stays text whatever it holds.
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
