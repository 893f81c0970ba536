"""Streams text and JSONL files as pieces of documents. `tokenize` and `prepare` share it."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from rewardcli import files
from rewardcli.corpus.formats import read_head
from rewardcli.corpus.layout import JSONL_SUFFIXES
from rewardcli.errors import ConfigurationError, InputError, first_line

PIECE_CHARACTERS = 1 << 18
_BOM = "\ufeff"


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    encoding: str = "utf-8"
    text_field: str = "text"
    allow_special: bool = False

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except LookupError as error:
            raise ConfigurationError(
                f"--encoding {self.encoding} is not a text encoding.",
                "Common ones are utf-8, utf-16 and cp1252.",
            ) from error


class Piece(NamedTuple):
    text: str
    starts_document: bool
    path: Path
    record: int | None = None  # the line of a JSONL file


def read_pieces(paths: Iterable[Path], options: TextOptions) -> Iterator[Piece]:
    """A corpus's pieces: an empty document is no document."""
    return (piece for path in paths for piece in pieces_of(path, options) if piece.text)


def pieces_of(path: Path, options: TextOptions) -> Iterator[Piece]:
    """A text file is one document and a JSONL line is one. Line ends become "\\n"."""
    head, suffix = read_head(path), path.suffix.lower()
    files.refuse_lfs_pointer(path, head, "text", InputError)
    try:
        with path.open(encoding=options.encoding) as file:
            if suffix in JSONL_SUFFIXES or (suffix == ".json" and b"{" in head):
                yield from _records(file, path, options.text_field)
            else:
                yield from _plain(file, path)
    except UnicodeError as error:
        raise _wrong_encoding(path, options.encoding, first_line(error)) from error


def _without_nul(text: str) -> str:
    if "\0" in text:  # UTF-16 with no mark is valid UTF-8, and so are many token files
        raise UnicodeError("it holds NUL characters")
    return text


def _plain(file: TextIO, path: Path) -> Iterator[Piece]:
    text, is_first = file.read(PIECE_CHARACTERS + 1).removeprefix(_BOM), True
    while text:
        yield Piece(_without_nul(text), is_first, path)
        text, is_first = file.read(PIECE_CHARACTERS), False


def _records(file: TextIO, path: Path, field: str) -> Iterator[Piece]:
    lines = iter(lambda: file.readline(files.WHOLE_FILE_LIMIT + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > files.WHOLE_FILE_LIMIT:
            raise InputError(
                f"{path}, line {number}, is over the limit of 256 MB for one JSONL line.",
                "Put one document on each line, or give long documents as .txt files.",
            )
        if line := _without_nul(line).removeprefix(_BOM).strip():
            text = _text_of(line, field, path, number)
            for start in range(0, len(text) or 1, PIECE_CHARACTERS):
                yield Piece(text[start : start + PIECE_CHARACTERS], start == 0, path, number)


def _text_of(line: str, field: str, path: Path, number: int) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}, line {number}, is not JSON ({getattr(error, 'msg', 'too large or deep')}): "
            f"{line[:40]!r}",
            'JSONL has one object on each line, such as {"text": "..."}.',
        ) from error
    if not isinstance(record, dict):
        raise InputError(
            f"{path}, line {number}, is a JSON {type(record).__name__}, not an object."
        )
    keys = [field] if field in record else [k for k in record if k.strip().lower() == field.lower()]
    if len(keys) != 1:
        raise InputError(
            f"{path}, line {number}, has no field {field!r}; it has {list(record)[:10]}.",
            "Name the field that holds the text with --text-field.",
        )
    if not isinstance(text := record[keys[0]], str):
        raise InputError(f"{path}, line {number}: {field!r} is {json.dumps(text):.40}, not text.")
    return text


def _wrong_encoding(path: Path, encoding: str, cause: str) -> InputError:
    head = read_head(path)
    if head[:2] in (b"\xff\xfe", b"\xfe\xff"):
        hint = "It begins like UTF-16: add --encoding utf-16."
    elif b"\0" in head:
        hint = "For UTF-16 text add --encoding utf-16-le; for a token file, --mode binary."
    else:
        hint = "Name its encoding, for example --encoding cp1252 for text from Windows."
    return InputError(f"{path} is not {encoding} text: {cause}.", hint)


class Occurrence(NamedTuple):
    character: str
    path: Path
    line: int
    times: int


def find_characters(pieces: Iterable[Piece], wanted: Callable[[str], bool]) -> list[Occurrence]:
    """Where each wanted character first stands, and how often it occurs in all."""
    first: dict[str, tuple[Path, int]] = {}
    counts: Counter[str] = Counter()
    line = 1
    for piece in pieces:
        line = 1 if piece.starts_document else line
        for character, count in Counter(piece.text).items():
            if character not in counts and wanted(character):
                above = piece.text.count("\n", 0, piece.text.index(character))
                first[character] = piece.path, piece.record or line + above
            counts[character] += count
        line += piece.text.count("\n")
    return [Occurrence(character, *place, counts[character]) for character, place in first.items()]
