"""`read_records`: the records of a file or pipe in any container, in flat memory."""

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import IO, Any

from rewardcli import files
from rewardcli.corpus.records import columnar, delimited, jsons
from rewardcli.corpus.records.chat import SIDE_FIELDS
from rewardcli.corpus.records.record import BadRecord, Record, TextOptions, check_width, folded
from rewardcli.corpus.records.source import (
    BOM,
    NAME_THE_ENCODING,
    Source,
    inner_suffix,
    too_long,
    without_nul,
)
from rewardcli.errors import InputError, first_line, require
from rewardcli.tokenization.words import count_words

_BATCH_ROWS = 256
_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:|\s*\[\s*"([^"\\\n]|\\.)*"\s*,\s*"')
_ARCHIVES = {
    rb"PK\x03\x04": "a zip archive or a workbook",
    rb"(?s).{257}ustar(\x00|  \x00)": "a tar archive",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file",
    rb"SQLite format 3\x00": "an SQLite database",
}


class Container(StrEnum):
    TEXT = "plain text"
    JSONL = "JSONL"
    JSON = "JSON"
    TABLE = "CSV or TSV"
    PARQUET = "Parquet"
    ARROW = "Arrow"


SUFFIXES = {
    ".txt": Container.TEXT,
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Container.JSON),
    **dict.fromkeys((".csv", ".tsv"), Container.TABLE),
    ".parquet": Container.PARQUET,
    ".arrow": Container.ARROW,
}


def columnar_container(head: bytes) -> Container | None:
    if head.startswith(b"PAR1\x15"):
        return Container.PARQUET
    return Container.ARROW if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")) else None


@contextmanager
def read_records(
    origin: Path | IO[bytes],
    options: TextOptions,
    *,
    name: str | None = None,
    wanted: Collection[str] = (),
) -> Iterator["Records"]:
    """Open a file, a pipe or a binary stream (called `name` in messages) to be read once.

    If only the `wanted` fields matter, the other columns of Parquet and Arrow are not read, but for
    those that belong to a prompt and its answer.
    """
    is_path = isinstance(origin, Path)
    with ExitStack() as stack:
        source = Source(origin, name or (str(origin) if is_path else "standard input"), stack)
        suffix = inner_suffix(origin) if isinstance(origin, Path) else ""
        yield Records(source, suffix, options, wanted)


class Records:
    """Yields a `Record` or a `BadRecord` for each record; damage past recovery raises.

    Plain text is one record, whose only field is the text field.
    """

    def __init__(
        self, source: Source, suffix: str, options: TextOptions, wanted: Collection[str]
    ) -> None:
        self._source, self._options, self._wanted = source, options, set(map(folded, wanted))
        self.name, self.size = source.name, source.size
        self.warnings: list[str] = []
        """What was skipped or looks wrong. Reading the records may add to them."""
        self._is_tsv, named = suffix == ".tsv", SUFFIXES.get(suffix)
        self._title_lines = 0
        self._dialect: delimited.Dialect | None = None
        self._share_read: float | None = None
        with self._decoding():
            self.container = columnar_container(source.head) or self._text_container(named)

    @property
    def bytes_read(self) -> int:
        """How far the reading has come in the stored file, of `size` bytes if that is known."""
        if self._share_read is None:
            return self._source.bytes_read
        return int(self._share_read * (self.size or 0))

    def __iter__(self) -> Iterator[Record | BadRecord]:
        source, options = self._source, self._options
        with self._decoding():
            match self.container:
                case Container.TEXT:
                    yield Record({options.text_field: self._whole_text()}, 1, f"{self.name}, line")
                case Container.JSONL:
                    yield from jsons.read_lines(source, options, self._title_lines)
                case Container.JSON:
                    yield from jsons.read_array(source, options, self._title_lines)
                case Container.TABLE:
                    if self._dialect:
                        yield from delimited.read_rows(
                            source, options, self._dialect, self.warnings.append
                        )
                case _:
                    yield from self._columnar_records()

    def plain_text(self, characters: int) -> Iterator[str]:
        """Plain text in parts of about this length, in place of its one record."""
        with self._decoding():
            file = self._source.text(self._options.encoding)
            text = file.read(characters + 1).removeprefix(BOM)
            while text:
                yield without_nul(text)
                text = file.read(characters)

    def _whole_text(self) -> str:
        parts, size = [], 0
        for part in self.plain_text(1 << 20):
            parts.append(part)
            if (size := size + len(part)) > files.WHOLE_FILE_LIMIT:
                raise too_long(f"{self.name}, read as one text")
        return "".join(parts)

    def _text_container(self, named: Container | None) -> Container:
        """The container of a text file, by its name where that tells, or else by its content."""
        for magic, kind in _ARCHIVES.items():
            if re.match(magic, self._source.head):
                raise InputError(
                    f"{self.name} is {kind}.",
                    "Unpack it, or export its records as CSV, JSONL or Parquet.",
                )
        if named in (Container.PARQUET, Container.ARROW):
            raise InputError(
                f"{self.name} is called {named}, but begins {self._source.head[:20]!r}.",
                "Copy or download the file again.",
            )
        head = self._source.head_text(self._options.encoding)
        if named is Container.TEXT or not _JSON_START.match(head):
            # A NUL spoils only its own record, but one in the first line suggests UTF-16.
            without_nul(head if named in (None, Container.TEXT) else head.partition("\n")[0])
        if _JSON_START.match(head) and named is Container.TEXT:
            self.warnings.append(
                f"{self.name} begins like JSON records, but is read as plain text because of its "
                "name. To read the records, rename it to .json or .jsonl."
            )
        elif _JSON_START.match(head) or named is Container.JSON:
            return self._json_container(head)
        elif named is not Container.TEXT and self._is_table(named):
            return Container.TABLE
        return Container.TEXT

    def _json_container(self, head: str) -> Container:
        if re.fullmatch(r"\s*\[\s*\d[\d\s,]*\]?\s*", head):  # one list of ids
            return Container.TEXT
        title, rest = jsons.split_title(head)
        self._title_lines = title.count("\n")
        self._skip_title(title)
        return Container.JSONL if jsons.is_one_a_line(rest) else Container.JSON

    def _is_table(self, named: Container | None) -> bool:
        source, options, is_named = self._source, self._options, named is Container.TABLE
        self._dialect = dialect = delimited.dialect_of(source, options, is_named, self._is_tsv)
        if dialect is None:
            return named is Container.TABLE
        names = [folded(name) for name in dialect.header if name]
        if named is not Container.TABLE:  # prose has commas too, so only a clear header counts
            is_plain = all(re.fullmatch(r'[\w."]*', name) for name in dialect.header)
            has_field = len(names) > 1 and folded(self._options.text_field) in names
            return is_plain and has_field and not dialect.title
        check_width(len(names), f"The header of {self.name}")
        asked = self._wanted | {folded(self._options.text_field)}
        rows = "".join(source.head_text(options.encoding).splitlines()[dialect.header_line :])
        if asked == {"text"} and "text" not in names and rows and not count_words(rows):
            self.warnings.append(
                f"{self.name} is a table of numbers, and is read as plain text. For sensor "
                "streams, run `tokenize` with --tokenization processor_based, phase_space or conv."
            )
            return False
        self._skip_title(dialect.title)
        if dialect.has_quoting is False:
            self.warnings.append(delimited.no_quoting(self.name))
        return True

    def _skip_title(self, title: str) -> None:
        if title := " ".join(title.split()):
            self.warnings.append(f"Skipped above the records of {self.name}: {title[:80]!r}")

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            head = self._source.head
            if head[:2] in (b"\xff\xfe", b"\xfe\xff"):
                hint = "It begins like UTF-16: add --encoding utf-16."
            elif b"\0" in head:
                hint = "For UTF-16 text add --encoding utf-16-le. Otherwise it is a binary file."
            else:
                hint = NAME_THE_ENCODING
            message = f"{self.name} is not {self._options.encoding} text: {first_line(error)}."
            raise InputError(message, hint) from error

    def _columnar_records(self) -> Iterator[Record]:
        pyarrow = require("pyarrow", "parquet", f"Reading {self.name}")
        number, counted_in = 0, f"{self.name}, row"
        with columnar.explaining(self.name, self.container):
            for whole in self._batches(pyarrow):
                check_width(whole.num_columns, self.name)
                if columns := self._columns(whole.schema.names):
                    whole = whole.select(columns)
                whole.validate(full=True)  # converting a damaged batch can crash the process
                for start in range(0, whole.num_rows, _BATCH_ROWS):
                    part = whole.slice(start, _BATCH_ROWS)
                    batch = columnar.Batch(part, self.name, self.container)
                    for index in range(part.num_rows):
                        number += 1
                        yield Record(columnar.Row(batch, index), number, counted_in)

    def _columns(self, names: list[str]) -> list[str] | None:
        """The columns to read. None means all, so that a missing field's error can list them."""
        known = set(map(folded, names))
        wanted = {name if name in known else name.partition(".")[0] for name in self._wanted}
        if not (wanted and wanted <= known):
            return None
        wanted.update(map(folded, SIDE_FIELDS if self._options.prompt_field else ()))
        return [name for name in names if folded(name) in wanted]

    def _batches(self, pyarrow: Any) -> Iterator[Any]:
        source = self._source
        if source.head.startswith(b"\xff"):  # Arrow's stream format, which `datasets` writes
            yield from pyarrow.ipc.open_stream(source.stream)
            return
        if source.seekable is None:
            raise InputError(
                f"{self.name} is {self.container}, which keeps its index at the end, so it cannot "
                "be read from a pipe or through compression.",
                "Give the file itself.",
            )
        if self.container is Container.ARROW:
            file = pyarrow.ipc.open_file(source.seekable)
            for i in range(file.num_record_batches):
                self._share_read = (i + 1) / file.num_record_batches
                yield file.get_batch(i)
            return
        parquet = require("pyarrow.parquet", "parquet", f"Reading {self.name}")
        # Without a buffer size, pyarrow holds a whole row group, which may be gigabytes.
        file, done = parquet.ParquetFile(source.seekable, buffer_size=1 << 20, pre_buffer=False), 0
        check_width(file.metadata.num_columns, self.name)
        columns = self._columns(file.schema_arrow.names)
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            done += batch.num_rows
            self._share_read = done / max(file.metadata.num_rows, done, 1)
            yield batch
