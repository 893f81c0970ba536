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
from rewardcli.files import naming, write_errors
from rewardcli.publish import publishing_file

Lot = list[dict[str, Any]]
Write = Callable[[Lot], None]

_ANY_FIELDS = "JSONL takes records with any fields: give --output a name that ends in .jsonl."
_ROW_GROUP_BYTES = 1 << 25


class _NotAboutWritingError(Exception):
    """Carries the caller's own OSError past the code that would blame the output for it."""

    def __init__(self, error: OSError) -> None:
        self.error = error


@contextmanager
def writing_records(path: Path) -> Iterator[Write]:
    """The file appears, or replaces an earlier one, only when the block ends without an error."""
    if (writer := _WRITERS.get(path.suffix.lower())) is None:
        raise ConfigurationError(
            f"The name {path} does not say which format to write.",
            f"End it in one of: {', '.join(_WRITERS)}.",
        )
    try:
        with publishing_file(path) as file, writer(file, path) as write:

            def write_or_explain(lot: Lot) -> None:
                with write_errors(path.parent), naming(path):
                    write(lot)

            try:
                yield write_or_explain
            except OSError as error:
                raise _NotAboutWritingError(error) from None
    except _NotAboutWritingError as carrier:
        raise carrier.error from carrier.error.__cause__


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
    held: list[Any] = []  # a lot may be too small to show every column and its type
    held_bytes = 0

    @contextmanager
    def explaining_types() -> Iterator[None]:
        try:
            yield
        except (arrow.ArrowException, OverflowError, UnicodeError, TypeError) as error:
            raise OutputError(
                f"{path} needs one type in each column: {first_line(error)}", _ANY_FIELDS
            ) from error

    @explaining_types()
    def write(lot: Lot) -> None:
        nonlocal held_bytes
        if not lot:
            return
        if writer:
            _check_fields(lot, writer.schema.names, path)
        held.append(arrow.table({name: [r.get(name) for r in lot] for name in _fields(lot)}))
        if (held_bytes := held_bytes + held[-1].nbytes) >= _ROW_GROUP_BYTES:
            write_row_group()

    @explaining_types()
    def write_row_group() -> None:
        nonlocal writer, held_bytes
        earlier = [writer.schema.empty_table()] if writer else []
        table = arrow.concat_tables([*earlier, *held], promote_options="permissive")
        writer = writer or parquet.ParquetWriter(file, table.schema, compression="zstd")
        # A cast would turn numbers into text, and drop the new fields of a nested record.
        for old, new in zip(writer.schema, table.schema, strict=True):
            if old.type != new.type:
                raise TypeError(f"{old.name!r} was {old.type}, and is later {new.type}.")
        writer.write_table(table)
        held.clear()
        held_bytes = 0

    try:
        yield write
        if held:
            write_row_group()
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
