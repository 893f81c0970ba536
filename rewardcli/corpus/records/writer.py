"""Writes records a lot at a time, as JSONL, JSON, CSV, TSV or Parquet, by the file's name."""

import base64
import csv
import io
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from rewardcli.errors import ConfigurationError, OutputError, first_line, require
from rewardcli.publish import publishing_file

Lot = list[dict[str, Any]]
Write = Callable[[Lot], None]

_ANY_FIELDS = "JSONL takes records with any fields: give --output a name that ends in .jsonl."


@contextmanager
def writing_records(path: Path) -> Iterator[Write]:
    """The file appears, or replaces an earlier one, only when the block ends without an error."""
    if (writer := _WRITERS.get(path.suffix.lower())) is None:
        raise ConfigurationError(
            f"The name {path} does not say which format to write.",
            f"End it in one of: {', '.join(_WRITERS)}.",
        )
    with publishing_file(path) as file, writer(file, path) as write:
        yield write


def _plain(value: object) -> str:
    """Parquet and Arrow also hold bytes, dates and decimals."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_as_json = json.JSONEncoder(ensure_ascii=False, default=_plain).encode


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


@contextmanager
def _lines(file: BinaryIO, path: Path) -> Iterator[Write]:
    def write(lot: Lot) -> None:
        file.write(_encoded("".join(_as_json(record) + "\n" for record in lot)))

    yield write


@contextmanager
def _array(file: BinaryIO, path: Path) -> Iterator[Write]:
    def write(lot: Lot) -> None:
        for record in lot:
            file.write(_encoded(f"{',' if file.tell() > 1 else ''}\n{_as_json(record)}"))

    file.write(b"[")
    yield write
    file.write(b"\n]\n")


@contextmanager
def _table(file: BinaryIO, path: Path) -> Iterator[Write]:
    columns: list[str] = []

    def cell(value: object) -> object:
        is_nested = isinstance(value, list | dict)
        return (
            _as_json(value) if is_nested else _plain(value) if isinstance(value, bytes) else value
        )

    def write(lot: Lot) -> None:
        text = io.StringIO()
        rows = csv.writer(text, "excel-tab" if path.suffix.lower() == ".tsv" else "excel")
        if lot and not columns:
            columns.extend(_fields(lot))
            rows.writerow(columns)
        _check_fields(lot, columns, path)
        rows.writerows([cell(record.get(name)) for name in columns] for record in lot)
        file.write(_encoded(text.getvalue()))

    yield write


@contextmanager
def _parquet(file: BinaryIO, path: Path) -> Iterator[Write]:
    arrow, parquet = (
        require(m, "parquet", "Writing Parquet") for m in ("pyarrow", "pyarrow.parquet")
    )
    writer: Any = None

    def write(lot: Lot) -> None:
        nonlocal writer
        if not lot:
            return
        columns = writer.schema.names if writer else _fields(lot)
        _check_fields(lot, columns, path)
        try:
            table = arrow.table({name: [record.get(name) for record in lot] for name in columns})
            writer = writer or parquet.ParquetWriter(file, table.schema, compression="zstd")
            writer.write_table(table.cast(writer.schema))
        except (arrow.ArrowException, OverflowError, UnicodeError) as error:
            raise OutputError(
                f"{path} needs one type in each column: {first_line(error)}", _ANY_FIELDS
            ) from error

    try:
        yield write
    finally:
        (writer or parquet.ParquetWriter(file, arrow.schema([]))).close()


def _fields(lot: Lot) -> list[str]:
    return list(dict.fromkeys(name for record in lot for name in record))


def _check_fields(lot: Lot, columns: list[str], path: Path) -> None:
    if new := [name for name in _fields(lot) if name not in columns]:
        raise OutputError(
            f"A later record has the field {new[0]!r}, for which {path} has no column.", _ANY_FIELDS
        )


_WRITERS: dict[str, Callable[[BinaryIO, Path], AbstractContextManager[Write]]] = {
    ".jsonl": _lines,
    ".ndjson": _lines,
    ".json": _array,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
