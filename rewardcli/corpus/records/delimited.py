"""Streams the rows of a CSV or TSV file, after finding its separator and its header."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from operator import length_hint
from typing import Any

from rewardcli import files
from rewardcli.corpus.records.record import (
    BadRecord,
    Record,
    TextOptions,
    check_width,
    distinct_names,
    folded,
)
from rewardcli.corpus.records.source import Source, fault_in, not_text
from rewardcli.errors import InputError

_SEPARATORS = "\t,;|"
_ONE_COLUMN = "\x1f"  # a separator that text does not hold, so that commas stay in the cell
_ROWS_SEARCHED = 10  # for the header
_ROWS_COMPARED = 50
_MOST_HEAD_BYTES = 4 << 20
_LINES_AHEAD = 1000  # that are read to see where a quotation mark closes
_MOST_HELD = 1 << 24  # characters buffered until a row shows whether a TSV file has quoting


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
    has_quoting: bool | None = True
    """Many TSV files have none, so that a quotation mark is text. None until a row shows which."""

    def reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            skipinitialspace=self.has_spaces,
            quoting=csv.QUOTE_NONE if self.has_quoting is False else csv.QUOTE_MINIMAL,
            strict=True,
        )


def dialect_of(
    source: Source, options: TextOptions, is_named: bool, is_tsv: bool
) -> Dialect | None:
    """The dialect, as the start of the file shows it; None if that holds no row.

    The header is the first row that names the text field, or else the first that is as wide as
    most of the rows below it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), files.WHOLE_FILE_LIMIT))
    head = source.head_text(options.encoding)
    if is_named or re.match(r'[\w.",;|\t]{1000}', head):  # prose has spaces
        source.widen_head(_ROWS_SEARCHED + 2, _MOST_HEAD_BYTES)
        head = source.head_text(options.encoding)
    lines, is_cut = re.findall(r".*\n|.+", head), source.is_head_cut
    if is_cut and len(lines) == 1 and is_named:
        raise InputError(
            f"The header of {source.name} is over the limit of 4 MB.",
            "Keep only the columns that you need, and end each row with a line break.",
        )
    candidates = [
        found
        for separator in _SEPARATORS
        for found in _headers(lines, separator, options.text_field, is_cut)
    ]
    if not candidates:
        return None
    _, dialect = max(candidates, key=lambda candidate: candidate[0])
    if len(dialect.header) == 1:
        dialect = replace(dialect, separator=_ONE_COLUMN)
    elif all(name.startswith(" ") for name in dialect.header[1:] if name):
        dialect = replace(dialect, has_spaces=any(dialect.header[1:]))
        dialect = replace(dialect, header=[name.strip(' "') for name in dialect.header])
    may_lack_quoting = dialect.separator == "\t" or (is_tsv and len(dialect.header) == 1)
    if may_lack_quoting and '"' not in lines[dialect.header_line - 1]:
        rows = _Rows(replace(dialect, has_quoting=None), source.name)
        for _ in rows.until_quoting_shows(iter(lines[dialect.header_line :]), is_cut):
            pass
        return rows.dialect
    return dialect


def _headers(
    lines: list[str], separator: str, text_field: str, is_cut: bool
) -> Iterator[tuple[tuple[float, ...], Dialect]]:
    """Each of the first rows as a header, with a rank that is higher for a likelier one."""
    reader = csv.reader(lines, delimiter=separator)
    rows: list[tuple[int, list[str]]] = []
    with suppress(csv.Error):
        filled = ((reader.line_num, row) for row in reader if "".join(row).strip())
        rows += islice(filled, _ROWS_COMPARED)
    if is_cut and len(rows) > 1 and rows[-1][0] == len(lines):
        rows.pop()
    sizes = [(_width(row), len(row)) for _, row in rows]
    for i, (line, row) in enumerate(rows[:_ROWS_SEARCHED]):
        below, width = sizes[i + 1 :] or [sizes[i]], sizes[i][0]
        fitting = sum(least <= width <= most for least, most in below) / len(below)
        is_table = width > 1 and fitting >= 0.5
        names_field = folded(text_field) in (folded(name).strip('"') for name in row)
        above = (" ".join(filter(None, cells)) for _, cells in rows[:i])
        title = " ".join(text for text in above if not re.fullmatch("sep=.?", text.strip()))
        rank = (names_field, is_table, -line, fitting, width)
        yield rank, Dialect(separator, row, line, title)


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones that trailing separators leave."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)


class _Rows:
    """Reads each row below the header as its line number, and its cells or its error."""

    def __init__(self, dialect: Dialect, name: str) -> None:
        self.dialect, self._name, self._width = dialect, name, _width(dialect.header)
        self._line = dialect.header_line  # the last one that was given out
        self._unread: list[str] = []
        self._has_bare_quote = False
        self._is_unsure = False  # a cell was wholly in quotes, which may be quoting or text

    def read(
        self, lines: Iterator[str], warn: Callable[[str], None]
    ) -> Iterator[tuple[int, list[str] | csv.Error]]:
        if self.dialect.has_quoting is None:
            yield from self.until_quoting_shows(lines)
            if self.dialect.has_quoting is None:
                return
            if not self.dialect.has_quoting:
                warn(no_quoting(self._name))
        reader = self.dialect.reader(chain(self._unread, lines))
        while True:
            number = self._line + reader.line_num + 1
            cells: list[str] | csv.Error | None
            try:
                cells = next(reader, None)
            except csv.Error as error:
                cells = error
            if cells is None:
                return
            yield number, cells

    def until_quoting_shows(
        self, lines: Iterator[str], is_cut: bool = False
    ) -> Iterator[tuple[int, list[str]]]:
        """Yields rows while they read alike with and without quoting, then buffers in `_unread`."""
        has_quoting, held = None, 0
        for line in lines:
            taken, cells = [line], self._split(line)
            if '"' in line:
                taken, quoted = self._read_as_quoted(line, lines)
                if is_cut and not length_hint(lines):
                    return  # the rest of the row is not in the head
                has_quoting = self._judge(taken, cells, quoted)
            if has_quoting is None and not self._is_unsure:
                self._line += 1
                yield self._line, cells
                continue
            self._unread += taken
            if has_quoting is not None or (held := held + len(line)) > _MOST_HELD:
                break
        if has_quoting is not None or (self._is_unsure and not is_cut):
            self.dialect = replace(self.dialect, has_quoting=has_quoting is not False)

    def _read_as_quoted(
        self, line: str, lines: Iterator[str]
    ) -> tuple[list[str], list[str] | None]:
        """The lines that the row spans under CSV quoting, and its cells if it is well formed."""
        taken: list[str] = []

        def taking() -> Iterator[str]:
            for each in chain([line], islice(lines, _LINES_AHEAD)):
                taken.append(each)
                yield each

        try:
            return taken, next(self.dialect.reader(taking()))
        except csv.Error:
            return taken, None

    def _judge(self, taken: list[str], literal: list[str], quoted: list[str] | None) -> bool | None:
        """Whether the file has quoting, if this row shows that."""
        if quoted == literal:
            self._has_bare_quote = True  # a writer that quotes would have doubled it
            return False if self._is_unsure else None
        is_sound = quoted is not None and self._fits(quoted)
        if not self._fits(literal):
            return True if is_sound or len(taken) > 1 else None
        if is_sound and any(cell.startswith('"') and '""' in cell[1:-1] for cell in literal):
            return True
        if len(taken) == 1:
            if not is_sound or self._has_bare_quote:
                return False
            self._is_unsure = True
            return None
        if self._width == 1:
            return self._judge_one_column(taken, is_sound)
        below = [self._split(line) for line in taken[1:] if line.strip()]
        like_rows = sum(self._fits(cells) and _is_alike(literal[0], cells[0]) for cells in below)
        return 2 * like_rows <= len(below) and bool(below)

    def _judge_one_column(self, taken: list[str], is_sound: bool) -> bool:
        if not is_sound or self._has_bare_quote:
            return False
        if any('""' in line for line in taken):
            return True
        above = self._line + len(self._unread)
        raise InputError(
            f"{self._name}, line {above + 1}, opens a quotation mark that line "
            f"{above + len(taken)} closes. With one column, that may be one text or several.",
            "If it is one, rename the file to .csv. If each line is a text, add a column of ids.",
        )

    def _split(self, line: str) -> list[str]:
        cells = line.removesuffix("\n").split(self.dialect.separator)
        return [cell.lstrip(" ") for cell in cells] if self.dialect.has_spaces else cells

    def _fits(self, cells: list[str]) -> bool:
        return _width(cells) <= self._width <= len(cells)


def _is_alike(first: str, later: str) -> bool:
    """Whether two cells can be of one column. A line of a quoted text may be indented by a tab."""
    if first.isdecimal():
        return any(map(str.isdecimal, later))
    return bool(later.strip()) or not first.strip()


def no_quoting(name: str) -> str:
    return (
        f"{name} does not quote its cells as CSV does, so its quotation marks are read as part of "
        "the text."
    )


def read_rows(
    source: Source, options: TextOptions, dialect: Dialect, warn: Callable[[str], None]
) -> Iterator[Record | BadRecord]:
    names = distinct_names([name.strip() for name in dialect.header[: _width(dialect.header)]])
    check_width(len(names), f"The header of {source.name}")
    rows, counted_in = _Rows(dialect, source.name), f"{source.name}, line"
    lines = source.lines(options.encoding, dialect.header_line)
    for number, cells in rows.read(lines, warn):
        if isinstance(cells, csv.Error):
            fault = InputError(
                f"{counted_in} {number}, is not a row of a table: {cells}.",
                "Put quotes around the cell, and double each quote inside it.",
            )
            yield BadRecord(fault, number)
            continue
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
