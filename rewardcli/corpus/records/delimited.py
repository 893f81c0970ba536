"""Streams the rows of a CSV or TSV file, after finding its separator and its header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from rewardcli import files
from rewardcli.corpus.records.record import BadRecord, Record, TextOptions, folded
from rewardcli.corpus.records.source import Source, fault_in, not_text
from rewardcli.errors import InputError

_SEPARATORS = "\t,;|"
_ONE_COLUMN = "\x1f"  # a separator that text does not hold, so that commas stay in the cell
_ROWS_SEARCHED = 10  # for the header
_ROWS_COMPARED = 50


@dataclass(frozen=True)
class Dialect:
    separator: str
    header: list[str]
    header_line: int
    """The last line of the header, from 1."""
    title: str = ""
    """What stands above the header."""
    has_spaces: bool = False
    """Whether a space follows each separator."""
    has_quoting: bool = True
    """Many TSV files have none: a quotation mark in them is an ordinary character."""

    def reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            skipinitialspace=self.has_spaces,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            strict=True,
        )


def dialect_of(head: str, text_field: str) -> Dialect | None:
    """Judged from the start of the file; None if that holds no row.

    The header is the first row that names the text field, or else the first that is as wide as
    most of the rows below it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), files.WHOLE_FILE_LIMIT))
    lines = re.findall(r".*\n|.+", head)
    candidates = [
        found for separator in _SEPARATORS for found in _headers(lines, separator, text_field)
    ]
    if not candidates:
        return None
    _, dialect = max(candidates, key=lambda candidate: candidate[0])
    if len(dialect.header) == 1:
        return replace(dialect, separator=_ONE_COLUMN)
    if all(name.startswith(" ") for name in dialect.header[1:] if name):
        dialect = replace(dialect, has_spaces=any(dialect.header[1:]))
        dialect = replace(dialect, header=[name.strip(' "') for name in dialect.header])
    if dialect.separator == "\t":
        try:
            list(dialect.reader(lines[dialect.header_line :]))
        except csv.Error as error:
            return replace(dialect, has_quoting="end of data" in str(error))  # the head is cut
    return dialect


def _headers(
    lines: list[str], separator: str, text_field: str
) -> Iterator[tuple[tuple[float, ...], Dialect]]:
    """Each of the first rows as a header, with a rank that is higher for a likelier one."""
    reader = csv.reader(lines, delimiter=separator)
    rows: list[tuple[int, list[str]]] = []
    with suppress(csv.Error):
        filled = ((reader.line_num, row) for row in reader if "".join(row).strip())
        rows += islice(filled, _ROWS_COMPARED)
    for i, (line, row) in enumerate(rows[:_ROWS_SEARCHED]):
        below = [cells for _, cells in rows[i + 1 :]] or [row]
        width = _width(row)
        fitting = sum(_width(cells) <= width <= len(cells) for cells in below) / len(below)
        is_table = width > 1 and fitting >= 0.5
        names_field = folded(text_field) in (folded(name).strip('"') for name in row)
        above = (" ".join(filter(None, cells)) for _, cells in rows[:i])
        title = " ".join(text for text in above if not re.fullmatch("sep=.?", text.strip()))
        rank = (names_field, is_table, -line, fitting, width)
        yield rank, Dialect(separator, row, line, title)


def _width(cells: list[str]) -> int:
    """Without the empty cells that trailing separators leave."""
    return max((i for i, cell in enumerate(cells, 1) if cell.strip()), default=0)


def read_rows(
    source: Source, options: TextOptions, dialect: Dialect
) -> Iterator[Record | BadRecord]:
    names, counted_in = _distinct_names(dialect.header), f"{source.name}, line"
    reader = dialect.reader(source.lines(options.encoding, dialect.header_line))
    while True:
        number = dialect.header_line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            fault = InputError(
                f"{counted_in} {number}, is not a row of a table: {error}.",
                "Put quotes around the cell, and double each quote inside it.",
            )
            yield BadRecord(fault, number)
            continue
        if cells is None:
            return
        is_header_again = len(names) > 1 and cells == dialect.header  # in files that were joined
        if is_header_again or not any(map(str.strip, cells)):
            continue
        if cause := fault_in("".join(cells)):
            yield BadRecord(not_text(f"{counted_in} {number}", options.encoding, cause), number)
        elif len(cells) == len(names) or _width(cells) <= len(names) < len(cells):
            yield Record(dict(zip(names, cells, strict=False)), number, counted_in)
        else:
            fault = InputError(
                f"{counted_in} {number}, has {len(cells):,} cell{'s' * (len(cells) > 1)}, but the "
                f"header has {len(names):,}: {dialect.separator.join(cells)[:40]!r}",
                f"Put quotes around a cell that holds {dialect.separator!r} or a line break, and "
                "remove a row that is not a record.",
            )
            yield BadRecord(fault, number)


def _distinct_names(header: list[str]) -> list[str]:
    """A column with no name, or with the name of another, is told apart by its position."""
    names = [name.strip() for name in header[: _width(header)]]
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name} column {i}".strip()
        for i, name in enumerate(names, 1)
    ]
