"""Numbers as spreadsheets write them: either decimal mark, and digits in groups."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

MARKS = {"point": ".", "comma": ","}
MISSING = {"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "null", "none"}

_SWAP = str.maketrans(",.", ".,")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,' \u00a0\u202f]\d{3})+(\.\d*)?")


def parse(cell: str, mark: str) -> float | None:
    text = cell.strip().replace("\u2212", "-")
    if mark == ",":
        text = text.translate(_SWAP)
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[^\d.+-]", "", text)
    try:
        return float(text)
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    return parse(cell, ".") is not None or parse(cell, ",") is not None


def parse_column(cells: Sequence[str], mark: str) -> NDArray[np.float64]:
    """A cell that is not a number gives NaN."""
    with suppress(ValueError):
        plain = cells if mark == "." else "\0".join(cells).translate(_SWAP).split("\0")
        return np.fromiter(map(float, plain), np.float64, len(cells))
    values = (parse(cell, mark) for cell in cells)
    return np.array([math.nan if value is None else value for value in values])


def decimal_mark(cells: Sequence[str], separator: str) -> tuple[str | None, int | None]:
    """The decimal mark that `cells` show, or else the index of an ambiguous cell like 1,234."""
    # 1.234 is ambiguous only between semicolons, since such files often have decimal commas.
    doubtful, joined = ",." if separator == ";" else ",", "".join(cells)
    if not any(mark in joined for mark in doubtful):
        return "." if "." in joined else None, None
    readings = [(parse(cell, "."), parse(cell, ",")) for cell in cells]
    points = sum(point is not None and comma is None for point, comma in readings)
    commas = sum(point is None and comma is not None for point, comma in readings)
    if points or commas:
        return "." if points >= commas else ",", None
    doubts = (i for i, cell in enumerate(cells) if set(cell) & set(doubtful) and is_number(cell))
    return None, next(doubts, None)
