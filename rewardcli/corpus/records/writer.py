"""Writes records as JSONL, JSON, CSV, TSV or Parquet, by the file's name.

The columns, their types and a free name for the score are known only after the last record. So the
records wait in a hidden file beside the output, and a field that first appears late does no harm.
"""

import base64
import csv
import io
import json
import marshal
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, compress, count, groupby
from pathlib import Path
from typing import IO, Any

from rewardcli.corpus.records.columnar import Row, python_values
from rewardcli.corpus.records.jsons import JsonObject
from rewardcli.corpus.records.record import MAX_FIELDS, folded
from rewardcli.errors import ConfigurationError, OutputError, require
from rewardcli.files import partial_file
from rewardcli.publish.one_file import OutputFile, Read, output_file

Fields = Mapping[str, Any]

_ROW_GROUP_BYTES = 1 << 25
_MOST_NESTED_KEYS, _MOST_LEVELS = 1000, 30  # larger or deeper objects are stored as JSON text
# A negative number is no formula, and a CSV input gives its numbers as text.
_FORMULA = re.compile(r"(?!-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)\s*[=+@-]")


class Extended(dict[str, Any]):
    """The fields of `source` that `names` has, under their new names, and then `added`."""

    def __init__(self, source: Fields, names: Mapping[str, str], added: Fields) -> None:
        super().__init__({new: source[old] for old, new in names.items() if old in source}, **added)
        self.source, self.names, self.added = source, names, added


@contextmanager
def writing_records(
    path: Path, *, reads: Iterable[Read] = (), overwrite: bool = False
) -> Iterator["RecordWriter"]:
    """An `output_file` of records. The writer's `notes` are complete when the block has ended."""
    if (kind := _WRITERS.get(path.suffix.lower())) is None:
        raise ConfigurationError(
            f"The name {path} does not say which format to write.",
            f"End it in one of: {', '.join(_WRITERS)}.",
        )
    claim = output_file(path, reads=reads, suffixes=_WRITERS, overwrite=overwrite)
    with claim as output, ExitStack() as stack:
        with output.writing():
            _, waiting = stack.enter_context(partial_file(path, ".records"))
        yield (writer := kind(output, waiting))
        writer.finish()


class RecordWriter(ABC):
    def __init__(self, output: OutputFile, waiting: IO[bytes]) -> None:
        self._output, self._path, self._waiting = output, output.path, waiting
        self._names: dict[str, None] = {}  # of the fields, in the order in which they were met
        self._has_scores = False
        self._non_finite = 0
        self.notes: list[str] = []

    def write(
        self,
        records: Sequence[Fields],
        scores: Sequence[float | None] = (),
        kept: Sequence[bool] = (),
    ) -> None:
        """With `scores`, each record gets its own as one more field. All are kept by default."""
        self._has_scores |= bool(scores)
        self._meet(records)
        kept = list(kept) or [True] * len(records)
        numbers = iter(compress(scores or [None] * len(records), kept))
        for size, piece in self._pieces(records, kept):
            data = marshal.dumps((piece, [next(numbers) for _ in range(size)]))
            with self._output.writing():
                self._waiting.write(len(data).to_bytes(8) + data)

    def finish(self) -> None:
        taken = set(map(folded, self._names))
        names = chain(["score", "reward_score"], (f"reward_score_{n}" for n in count(2)))
        name = next(name for name in names if folded(name) not in taken)
        if self._has_scores and name != "score":
            self.notes.append(f"The records already have a score, so the new one is in {name!r}.")
        with self._output.writing():
            self._write_all(name if self._has_scores else None)
        if self._non_finite:
            self.notes.append(
                f"JSON has no NaN or infinity, so {self._non_finite:,} such "
                f"value{'s are' if self._non_finite > 1 else ' is'} null in {self._path}."
            )

    def _meet(self, records: Sequence[Fields]) -> None:
        self._names |= dict.fromkeys(chain.from_iterable(records))
        if len(self._names) > MAX_FIELDS:
            raise OutputError(
                f"{self._path} would have over {MAX_FIELDS:,} columns, which is the limit.",
                "JSONL takes records with any fields: give --output a name that ends in .jsonl.",
            )

    @abstractmethod
    def _pieces(self, records: Sequence[Fields], kept: list[bool]) -> Iterator[tuple[int, Any]]:
        """The kept records in groups: each group's size, and its content as built-in values."""

    @abstractmethod
    def _write_all(self, score_name: str | None) -> None: ...

    def _stored(self) -> Iterator[tuple[Any, list[float | None]]]:
        self._waiting.seek(0)
        while size := self._waiting.read(8):
            yield marshal.loads(self._waiting.read(int.from_bytes(size)))

    def _json(self, value: Any) -> str:
        try:
            return _strict_json(value)
        except ValueError:
            return _strict_json(self._finite(value))

    def _finite(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._finite(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            self._non_finite += 1
            return None
        return value


def _plain(value: object) -> str:
    """Parquet and Arrow also hold bytes, dates and decimals."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_strict_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain).encode


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


class _Json(RecordWriter):
    def _meet(self, records: Sequence[Fields]) -> None:
        """JSON needs no list of columns, so only names that may clash with the score are kept."""
        names = set(chain.from_iterable(records))
        self._names |= dict.fromkeys(name for name in names if "score" in folded(name))

    def _pieces(self, records: Sequence[Fields], kept: list[bool]) -> Iterator[tuple[int, Any]]:
        yield sum(kept), [self._object(record) for record in compress(records, kept)]

    def _object(self, record: Fields) -> str:
        source = record.source if isinstance(record, JsonObject) else ""
        if not source or "NaN" in source or "Infinity" in source:
            return self._json(dict(record))
        return re.sub(r"\n\s*", " ", source) if "\n" in source else source

    def _write_all(self, score_name: str | None) -> None:
        file, is_array = self._output.file, self._path.suffix.lower() == ".json"
        file.write(b"[" * is_array)
        for texts, scores in self._stored():
            for text, score in zip(texts, scores, strict=True):
                if score_name:
                    start = f"{text[:-1]}, " if text[1:-1].strip() else "{"
                    text = f'{start}"{score_name}": {self._json(score)}}}'
                line = f"{',' * (file.tell() > 1)}\n{text}" if is_array else f"{text}\n"
                file.write(_encoded(line))
        file.write(b"\n]\n" * is_array)


class _Table(RecordWriter):
    _formulas = 0

    def _pieces(self, records: Sequence[Fields], kept: list[bool]) -> Iterator[tuple[int, Any]]:
        rows = compress(records, kept)
        yield sum(kept), [{name: self._cell(value) for name, value in r.items()} for r in rows]

    def _cell(self, value: object) -> str:
        if isinstance(value, list | dict):
            return self._json(value)
        if isinstance(value, str | bytes) and _FORMULA.match(text := _plain(value)):
            self._formulas += 1
            return f"'{text}"
        return "" if value is None else _plain(value)

    def _write_all(self, score_name: str | None) -> None:
        added = [score_name] if score_name else []
        self._write_rows([[*map(self._cell, self._names), *added]] if self._names else [])
        for rows, scores in self._stored():
            self._write_rows(
                [*(row.get(name) for name in self._names), *[score] * len(added)]
                for row, score in zip(rows, scores, strict=True)
            )
        if self._formulas:
            self.notes.append(
                f"In {self._path}, an apostrophe is put before {self._formulas:,} "
                f"cell{'s' * (self._formulas > 1)} that a spreadsheet would run as a formula. "
                "JSONL, JSON and Parquet keep the exact text."
            )

    def _write_rows(self, rows: Iterable[list[Any]]) -> None:
        text = io.StringIO()
        dialect = "excel-tab" if self._path.suffix.lower() == ".tsv" else "excel"
        csv.writer(text, dialect).writerows(rows)
        self._output.file.write(_encoded(text.getvalue()))


class _Parquet(RecordWriter):
    """Columns that came from Arrow wait as an IPC stream, which keeps types; others as JSON."""

    def __init__(self, output: OutputFile, waiting: IO[bytes]) -> None:
        super().__init__(output, waiting)
        self._arrow, self._parquet = (
            require(name, "parquet", "Writing Parquet") for name in ("pyarrow", "pyarrow.parquet")
        )
        self._errors = (self._arrow.ArrowException, OverflowError, ValueError, TypeError)
        self._fields: dict[str, list[Any]] = {}  # the Arrow fields that each column has had
        self._untyped: set[str] = set()
        self._everywhere: set[str] | None = None
        self._metadata: Any = None

    def _pieces(self, records: Sequence[Fields], kept: list[bool]) -> Iterator[tuple[int, Any]]:
        sources = [r.source if isinstance(r, Extended) else r for r in records]
        batches = [source.batch if isinstance(source, Row) else None for source in sources]
        for batch, group in groupby(range(len(records)), batches.__getitem__):
            places = [i for i in group if kept[i]]
            rows: list[Any] = [records[i] for i in places]
            if not batch:
                yield len(rows), (None, self._python_piece(rows))
            elif rows and isinstance(rows[0], Extended):
                columns = self._arrow_piece(batch, [row.source for row in rows], rows[0].names)
                yield len(rows), (columns, self._python_piece([row.added for row in rows]))
            else:
                yield (
                    len(rows),
                    (self._arrow_piece(batch, rows, {n: n for n in batch.places}), "{}"),
                )

    def _arrow_piece(self, batch: Any, rows: list[Row], names: Mapping[str, str]) -> bytes:
        arrow, schema = self._arrow, batch.arrow.schema
        # Slices work for every type, which `take` does not.
        runs = [list(run) for _, run in groupby(enumerate(rows), lambda p: p[1].index - p[0])]
        slices = [batch.arrow.slice(run[0][1].index, len(run)) for run in runs]
        table = arrow.Table.from_batches(slices, schema).combine_chunks()
        places = {names[name]: i for name, i in batch.places.items() if name in names}
        table = table.select(list(places.values())).rename_columns(list(places))
        self._note({name: schema.field(i).with_name(name) for name, i in places.items()})
        self._metadata = self._metadata or schema.metadata
        sink, options = io.BytesIO(), arrow.ipc.IpcWriteOptions(compression="lz4")
        with arrow.ipc.new_stream(sink, table.schema, options=options) as stream:
            stream.write_table(table)
        return sink.getvalue()

    def _python_piece(self, rows: list[Fields]) -> str:
        columns = {n: [row.get(n) for row in rows] for n in set(chain.from_iterable(rows))}
        text = json.dumps(columns, default=_plain)
        self._note({name: self._field_of(name, v) for name, v in json.loads(text).items()})
        return text

    def _field_of(self, name: str, values: list[Any]) -> Any:
        for kind in (None, self._arrow.uint64()) if _is_regular(values) else ():
            with suppress(*self._errors):
                if kind is None or all(type(v) is int for v in values if v is not None):
                    return self._arrow.field(_text(name), self._arrow.array(values, kind).type)
        return None

    def _note(self, fields: dict[str, Any]) -> None:
        self._everywhere = set(fields) & (
            set(fields) if self._everywhere is None else self._everywhere
        )
        for name, field in fields.items():
            if field is None:
                self._untyped.add(name)
            elif field not in (known := self._fields.setdefault(name, [])):
                known.append(field)

    def _columns(self) -> Iterator[tuple[dict[str, Any], list[float | None]]]:
        for (stream, text), scores in self._stored():
            columns = json.loads(text)
            if stream:
                table = self._arrow.ipc.open_stream(stream).read_all()
                columns |= dict(zip(table.column_names, table.columns, strict=True))
            yield columns, scores

    def _common_fields(self) -> dict[str, Any]:
        """The field of each column whose values all keep their value in one Parquet type."""
        arrow, common = self._arrow, {}
        for name in self._names:
            fields = self._fields.get(name, [arrow.field(_text(name), arrow.null())])
            with suppress(*self._errors):
                if name not in self._untyped:
                    schemas = [arrow.schema([field]) for field in fields]
                    field = arrow.unify_schemas(schemas, promote_options="permissive").field(0)
                    if len(fields) > 1 and str(field.type).count(":") > _MOST_NESTED_KEYS:
                        continue
                    if {str(f.type) for f in fields} - {"null"} == {"int64", "uint64"}:
                        field = field.with_type(arrow.uint64())
                    self._parquet.ParquetWriter(io.BytesIO(), arrow.schema([field])).close()
                    is_full = name in (self._everywhere or ())
                    common[name] = field if is_full else field.with_nullable(True)
        changed = {name for name in common if len(self._fields.get(name, ())) > 1}
        for columns, _ in self._columns() if changed else ():
            for name in changed & columns.keys() & common.keys():
                try:
                    self._converted(columns[name], common[name].type)
                except self._errors:
                    del common[name]
        return common

    def _converted(self, column: Any, kind: Any) -> Any:
        return self._arrow.array(column, kind) if isinstance(column, list) else column.cast(kind)

    def _as_json(self, column: Any) -> list[str | None]:
        values = column if isinstance(column, list) else python_values(column)
        return [None if value is None else _text(self._json(value)) for value in values]

    def _write_all(self, score_name: str | None) -> None:
        arrow, common = self._arrow, self._common_fields()
        fields = {n: common.get(n, arrow.field(_text(n), arrow.string())) for n in self._names}
        added = [arrow.field(score_name, arrow.float64())] if score_name else []
        schema = arrow.schema([*fields.values(), *added], self._metadata)
        held, size = [], 0
        with self._parquet.ParquetWriter(self._output.file, schema, compression="zstd") as writer:
            for columns, scores in self._columns():
                arrays = []
                for name, field in fields.items():
                    if name not in columns:
                        arrays.append(arrow.nulls(len(scores), field.type))
                        continue
                    column = columns[name] if name in common else self._as_json(columns[name])
                    arrays.append(self._converted(column, field.type))
                arrays += [arrow.array(scores, field.type) for field in added]
                held.append(arrow.Table.from_arrays(arrays, schema=schema))
                if (size := size + held[-1].nbytes) >= _ROW_GROUP_BYTES:
                    writer.write_table(arrow.concat_tables(held))
                    held, size = [], 0
            if held:
                writer.write_table(arrow.concat_tables(held))
        if mixed := [name for name in self._names if name not in common]:
            self.notes.append(
                f"No single Parquet type holds all the values of {', '.join(map(repr, mixed[:10]))}"
                f"{' and others' * (len(mixed) > 10)}, so {self._path} has them as JSON text."
            )


def _text(text: str) -> str:
    return _encoded(text).decode()


def _is_regular(values: list[Any], level: int = 0) -> bool:
    """Whether JSON values have one shape. Arrow would turn true into 1.0 among numbers."""
    kinds = set(map(type, values)) - {type(None)}
    if level > _MOST_LEVELS:
        return False
    if kinds == {list}:
        return _is_regular(list(chain.from_iterable(filter(None, values))), level + 1)
    if kinds == {dict}:
        inner: dict[str, list[Any]] = {}
        for key, value in chain.from_iterable(v.items() for v in filter(None, values)):
            inner.setdefault(key, []).append(value)
        is_narrow = len(inner) <= _MOST_NESTED_KEYS
        return is_narrow and all(_is_regular(v, level + 1) for v in inner.values())
    return len(kinds) <= 1 or kinds == {int, float}


_WRITERS: dict[str, type[RecordWriter]] = {
    ".jsonl": _Json,
    ".ndjson": _Json,
    ".json": _Json,
    ".csv": _Table,
    ".tsv": _Table,
    ".parquet": _Parquet,
}
