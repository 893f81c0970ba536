"""Streams the text of a corpus as pieces of documents. `tokenize` and `prepare` share it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from rewardcli.corpus.records.reader import Container, Records, read_records
from rewardcli.corpus.records.record import BadRecord, TextOptions, without_end
from rewardcli.tokenization.words import entry_pattern

PIECE_CHARACTERS = 1 << 18


class Piece(NamedTuple):
    text: str
    starts_document: bool
    path: Path
    record: int | None = None
    """The number of its record; None in plain text."""


def read_pieces(paths: Iterable[Path], options: TextOptions) -> Iterator[Piece]:
    """The pieces of a corpus, without its empty documents."""
    return (piece for path in paths for piece in pieces_of(path, options) if piece.text)


def open_text(path: Path, options: TextOptions) -> AbstractContextManager[Records]:
    return read_records(path, options, wanted=[options.text_field])


def pieces_of(path: Path, options: TextOptions) -> Iterator[Piece]:
    with open_text(path, options) as records:
        yield from pieces_in(records, path, options)


def pieces_in(records: Records, path: Path, options: TextOptions) -> Iterator[Piece]:
    """A file of plain text is one document, and so is a record. A bad record raises."""
    if records.container is Container.TEXT:
        for i, text in enumerate(records.plain_text(PIECE_CHARACTERS)):
            yield Piece(text, i == 0, path)
        return
    for record in records:
        if isinstance(record, BadRecord):
            raise record.error
        marker = options.end_marker
        text = without_end(record.text(options.text_field), marker).removeprefix(marker)
        for start in range(0, len(text) or 1, PIECE_CHARACTERS):
            yield Piece(text[start : start + PIECE_CHARACTERS], start == 0, path, record.number)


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


def find_word(pieces: Iterable[Piece], word: str) -> Occurrence | None:
    """Where `word` first stands, other than inside a longer one, and how often it occurs."""
    place, times, line = None, 0, 1
    for piece in pieces:
        line = 1 if piece.starts_document else line
        matches = entry_pattern().finditer(piece.text) if word in piece.text else ()
        for match in (match for match in matches if match[0] == word):
            if place is None:
                place = piece.path, piece.record or line + piece.text.count("\n", 0, match.start())
            times += 1
        line += piece.text.count("\n")
    return Occurrence(word, *place, times) if place else None
