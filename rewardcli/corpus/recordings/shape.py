"""Works out from a table's first lines its separator, its header and where its numbers begin."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rewardcli.corpus.recordings.clock import is_called_time, is_stamp
from rewardcli.corpus.recordings.numbers import MISSING, is_number
from rewardcli.errors import InputError

Row = tuple[int, list[str]]  # its line in the file, from 1, and its cells

_SEPARATORS = "\t;|, "  # in order of trust: commas and spaces also stand inside cells


@dataclass(frozen=True)
class Shape:
    separator: str
    header: list[str] | None
    width: int
    first_line: int
    """The line on which the data begins."""


def rows_of(lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader)


def trimmed(cells: Sequence[str]) -> list[str]:
    """The cells without the empty ones that a trailing separator leaves."""
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_stamp(cell)


def _separator(lines: Sequence[str], mark: str | None) -> str:
    def score(separator: str) -> int:
        rows = (trimmed(cells) for _, cells in rows_of(lines, separator))
        if separator == " ":
            return sum(len(row) > 1 and all(map(_is_value, row)) for row in rows)
        return sum(len(row) > 1 and any(map(_is_value, row)) for row in rows)

    is_mark = mark == "," and not any('"' in line for line in lines)
    scores = {s: score(s) for s in _SEPARATORS if not (s == "," and is_mark)}
    lone = sum(is_number(line.strip().strip('";,')) for line in lines)
    enough = max(*scores.values(), lone, 1) / 2
    if found := next((s for s, count in scores.items() if count > enough), None):
        return found
    return "," if any(line.rstrip().endswith(",") for line in lines[-1:]) else ";"  # one column


def shape_of(lines: Sequence[str], path: Path, mark: str | None) -> Shape:
    """`mark` is the decimal mark, if the user named it."""
    separator = _separator(lines, mark)
    rows = [(line, row) for line, cells in rows_of(lines, separator) if (row := trimmed(cells))]
    patterns = [tuple(map(_is_value, row)) for _, row in rows]
    common = Counter(filter(any, patterns)).most_common(1)
    if not common:
        raise InputError(
            f"{path} holds no numbers in its first {len(lines):,} lines."
            if rows
            else f"{path} is empty.",
            "A recording has a column for each channel and a row for each sample.",
        )
    width, start = len(common[0][0]), patterns.index(common[0][0])

    # Above the first ordinary row stand rows with a fault, then the header, then titles.
    while start and _is_faulty_data(rows[start - 1][1], width):
        start -= 1
    if header := _header(rows[:start], width):
        header[0] = header[0].removeprefix("# ")  # NumPy's savetxt
        return Shape(separator, header, len(header), rows[start][0])
    if _numbers_its_columns(rows[start:]):
        return Shape(separator, None, width, rows[start + 1][0])

    if start and 1 < len(rows[start - 1][1]) < width and not any(patterns[start - 1]):
        raise InputError(
            f"{path}, row {rows[start - 1][0]}, names {len(rows[start - 1][1])} columns, but row "
            f"{rows[start][0]} has {width}.",
            "Name every column. With decimal commas, separate the columns with semicolons.",
        )
    is_pairs = all(re.fullmatch(r"-?\d+(,\d+)?", ",".join(row)) for _, row in rows[start:])
    if separator == "," and width == 2 and is_pairs and mark is None:
        raise InputError(
            f"{path}, row {rows[start][0]}: {','.join(rows[start][1])!r} may be one number with a "
            "decimal comma, or two columns.",
            "Say which: --decimal-mark comma for one, --decimal-mark point for two.",
        )
    return Shape(separator, None, width, rows[start][0])


def _header(above: Sequence[Row], width: int) -> list[str] | None:
    """Picks the column names from the titles, group names and units above the data."""
    block: list[Row] = []
    for line, row in reversed(above):
        is_apart = bool(block) and (len(row) < 2 or line + 1 < block[0][0])
        if is_apart or len(row) < width or any(map(is_stamp, row)):
            break
        block.insert(0, (line, row))
    rows = [row for _, row in block if not any(map(is_number, row)) or is_called_time(row[0])]
    timed = [row for row in rows if any(map(is_called_time, row))]
    distinct = [row for row in rows if all(row[1:]) and len(set(row)) == len(row)]
    return next(iter(timed[::-1] + distinct + rows[::-1]), None)


def _is_faulty_data(row: Sequence[str], width: int) -> bool:
    filled = [cell for cell in row if cell]
    if set(filled) == {"-"} or is_called_time(row[0]):  # units; a header of numbered channels
        return False
    if all(_is_value(cell) or cell.lower() in MISSING for cell in filled):
        return len(filled) > 1 or not is_stamp(filled[0])  # a date alone is a title
    return len(row) >= width and any(map(is_number, row))


def _numbers_its_columns(rows: Sequence[Row]) -> bool:
    """pandas calls unnamed columns 0, 1, 2, after an empty cell if it writes its index."""
    first = rows[0][1]
    numbers = first if first[0] else first[1:]
    if len(rows) < 2 or len(first) < 2 or numbers != [str(i) for i in range(len(numbers))]:
        return False
    # 0,1 may well be a sample, unless it stands above fractions.
    return first != ["0", "1"] or not any(cell.lstrip("-").isdigit() for cell in rows[1][1])
