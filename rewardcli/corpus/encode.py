"""Encodes a text corpus on all cores, to the same ids as encoding each document whole."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import IO

import numpy as np

from rewardcli.corpus import text as reader
from rewardcli.corpus.layout import TextCorpus
from rewardcli.corpus.records.record import TextOptions
from rewardcli.corpus.shard import Offsets, usable_cores
from rewardcli.corpus.text import Piece, find_characters, find_word, read_pieces
from rewardcli.errors import InputError, TokenizationError
from rewardcli.progress import Progress, silent
from rewardcli.tokenization.base import BaseTokenizer, Ids, id_dtype
from rewardcli.tokenization.coverage import UnknownCharacterError, UnknownWordError

_MOST_THREADS = 32  # one reading thread cannot keep more than these busy
_SPACE = re.compile(r"\s")

Batch = list[str | None]  # each text is encoded alone, and None separates two documents


@dataclass(frozen=True)
class Encoded:
    tokens: dict[str, int]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def encode_corpus(
    corpus: TextCorpus,
    tokenizer: BaseTokenizer,
    outputs: Mapping[str, IO[bytes]],
    train_split: float,
    options: TextOptions,
    progress: Progress = silent,
    indexes: Mapping[str, IO[bytes]] | None = None,
    whole_documents: bool = False,
) -> Encoded:
    """Write each split's ids to its file in `outputs`.

    Each file in `indexes` gets, as int64, the byte of the output at which each document ends.
    With `whole_documents`, the cut between train and val falls between two documents.
    """
    if tokenizer.end_of_text is not None and tokenizer.markers_among([tokenizer.end_of_text]):
        options = replace(options, end_marker=tokenizer.decode([tokenizer.end_of_text]))
    sizes, warnings = _count_characters(corpus, options, progress)
    tokenizer.encode("")  # load it here, not in every thread at once
    total = sum(sizes)
    cut = sizes[0] if corpus.val else int(total * train_split)  # as nanoGPT does
    if whole_documents and not corpus.val:
        cut = _edge_of_document(read_pieces(corpus.files, options), cut)
    elif tokenizer.reads_whole_words and not corpus.val:
        cut = _end_of_word(read_pieces(corpus.files, options), cut)
    spans = {"train": (0, cut), "val": (cut, total)}
    special = re.compile("|".join(map(re.escape, tokenizer.special_tokens)))

    tokens, done, seen = dict.fromkeys(spans, 0), 0, None
    pieces = _Pieces(read_pieces(corpus.files, options))
    try:
        for split, (start, stop) in spans.items():
            batches = cut_into_batches(pieces.take(stop - start), tokenizer)
            for batch, ids, ends in _in_parallel(batches, tokenizer, options.allow_special):
                if indexes:
                    indexes[split].write(((ends + tokens[split]) * ids.itemsize).data)
                outputs[split].write(ids.data)
                tokens[split] += len(ids)
                for text in filter(None, batch):
                    done += len(text)
                    if special.pattern and not seen:
                        seen = special.search(text)
                progress("Encoding", done, total, "characters")
    except UnknownWordError as error:
        raise _unknown_word(corpus, options, error) from error
    except UnknownCharacterError as error:
        raise _unknown_characters(corpus, tokenizer, options, error) from error

    notes = []
    if seen and not options.allow_special:
        notes.append(
            f"The text holds {seen[0]}, which is encoded as ordinary text, as nanoGPT does. "
            "--allow-special makes it the special id."
        )
    return Encoded(tokens, tuple(notes), tuple(warnings))


def _count_characters(
    corpus: TextCorpus, options: TextOptions, progress: Progress
) -> tuple[list[int], list[str]]:
    """The characters of the train files and of the val files, and the readers' warnings.

    Any fault in the files shows up in this pass, before the slower one that encodes.
    """
    total, done = sum(path.stat().st_size for path in corpus.files), 0
    sizes, warnings, reported = [0, 0], [], -1
    for i, paths in enumerate((corpus.train, corpus.val)):
        for path in paths:
            before = sizes[i]
            with reader.open_text(path, options) as records:
                for piece in reader.pieces_in(records, path, options):
                    sizes[i] += len(piece.text)
                    if reported != (position := done + records.bytes_read):
                        progress("Reading", reported := position, total, "bytes")
                warnings += records.warnings
                done += records.size or 0
            if sizes[i] == before:
                warnings.append(f"{path} holds no text.")
    if not sum(sizes):
        raise InputError(f"{corpus} holds no text.")
    return sizes, warnings


def _edge_of_document(pieces: Iterable[Piece], index: int) -> int:
    """Where the first document from `index` on starts or, if there is none, the last before it.

    The start of the text does not count. With only one document, this is the end of the text.
    """
    start = edge = 0
    for piece in pieces:
        if piece.starts_document and start:
            edge = start
            if edge >= index:
                break
        start += len(piece.text)
    return edge or start


def _end_of_word(pieces: Iterable[Piece], index: int) -> int:
    """The first character from `index` on that is white space or starts a document."""
    start = 0
    for piece in pieces:
        if piece.starts_document and start >= index:
            break
        if space := _SPACE.search(piece.text, max(0, index - start)):
            return start + space.start()
        start += len(piece.text)
    return start


class _Pieces:
    """Hands out a stream of pieces by the character."""

    def __init__(self, pieces: Iterator[Piece]) -> None:
        self._pieces = pieces
        self._rest: Piece | None = None

    def take(self, count: int) -> Iterator[Piece]:
        while count > 0:
            piece, self._rest = self._rest or next(self._pieces, None), None
            if piece is None:
                raise InputError("The text became shorter while it was being read.")
            if len(piece.text) > count:
                self._rest = piece._replace(text=piece.text[count:], starts_document=False)
                piece = piece._replace(text=piece.text[:count])
            count -= len(piece.text)
            yield piece


def cut_into_batches(pieces: Iterable[Piece], tokenizer: BaseTokenizer) -> Iterator[Batch]:
    """Small documents share a batch; a long one is cut only where its tokenizer allows."""
    batch: Batch = []
    size = 0
    uncut: list[str] = []  # the current document since its last cut
    for piece in pieces:
        text = piece.text
        if uncut and piece.starts_document:
            batch += ["".join(uncut), None]
            uncut = []
        elif uncut and (cut := tokenizer.cut_point(text, 1)) is not None:
            batch.append("".join([*uncut, text[:cut]]))
            uncut, text = [], text[cut:]
        uncut.append(text)
        size += len(piece.text)
        if batch and size >= reader.PIECE_CHARACTERS:
            yield batch
            batch, size = [], 0
    if uncut:
        yield [*batch, "".join(uncut)]


def _in_parallel(
    batches: Iterable[Batch], tokenizer: BaseTokenizer, allow_special: bool
) -> Iterator[tuple[Batch, Ids, Offsets]]:
    """Yields each batch in order, with its ids and the offsets at which documents end in them."""
    encode = partial(tokenizer.encode_checked, allow_special=allow_special)
    size = tokenizer.vocab_size
    between = [] if tokenizer.end_of_text is None else [tokenizer.end_of_text]

    def run(batch: Batch) -> tuple[Batch, Ids, Offsets]:
        parts = [np.asarray(between if text is None else encode(text)) for text in batch]
        for i, text in enumerate(batch[1:] if allow_special else (), 1):
            if text is None and between and parts[i - 1][-1:].tolist() == between:
                parts[i] = parts[i][:0]  # the text already ends with the end-of-text id
        ids = np.concatenate([part for part in parts if len(part)] or [np.empty(0, np.uint8)])
        if len(ids) and not 0 <= ids.min() <= ids.max() < size:  # the cast below would wrap it
            raise TokenizationError(
                f"The {tokenizer.name} tokenizer gave ids from {ids.min()} to {ids.max()}, "
                f"outside its vocabulary of {size}."
            )
        ends = np.cumsum(list(map(len, parts)), dtype="<i8")[[text is None for text in batch]]
        return batch, ids.astype(id_dtype(size), copy=False), ends

    cores = min(usable_cores(), _MOST_THREADS)
    running: deque[Future[tuple[Batch, Ids, Offsets]]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for batch in batches:
            running.append(pool.submit(run, batch))
            if len(running) > 2 * cores:  # bounds the memory
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _unknown_word(
    corpus: TextCorpus, options: TextOptions, error: UnknownWordError
) -> TokenizationError:
    if not (found := find_word(read_pieces(corpus.files, options), error.character)):
        return TokenizationError(
            f"{error.message} It is part of a longer word, which the split into train and val "
            "probably cuts.",
            "Change --train-split, or give the two splits as separate files.",
        )
    return TokenizationError(
        f"{error.message} It occurs {found.times:,} time{'s' * (found.times > 1)}, first in "
        f"{found.path}, line {found.line}.",
        "Use a tokenizer that was made from this text, or edit the text.",
        *error.hints,
    )


def _unknown_characters(
    corpus: TextCorpus, tokenizer: BaseTokenizer, options: TextOptions, met: UnknownCharacterError
) -> TokenizationError:
    def is_unknown(character: str) -> bool:
        try:
            tokenizer.encode_checked(character)
        except UnknownCharacterError:
            return True
        return character == met.character

    found = find_characters(read_pieces(corpus.files, options), is_unknown)
    lines = [
        f"  {c!r} (U+{ord(c):04X}), {times:,} time{'s' * (times > 1)}, first in {path}, line {line}"
        for c, path, line, times in found[:8]
    ]
    if len(found) > 8:
        lines.append(f"  and {len(found) - 8:,} more")
    return TokenizationError(
        "\n".join([f"The vocabulary of {tokenizer.vocab_size:,} lacks some of the text:", *lines]),
        "Give the vocabulary that was made from this text with --meta-path, or edit the text.",
        *met.hints,
    )
