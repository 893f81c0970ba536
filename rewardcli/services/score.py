"""The service behind `rewardcli score`."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from rewardcli.corpus.text import TextOptions, pieces_of
from rewardcli.errors import InputError, TokenizationError, first_line
from rewardcli.progress import Progress, silent
from rewardcli.reward.scorer import Array, windows
from rewardcli.reward.store import Reward
from rewardcli.tokenization.base import BaseTokenizer, UnknownCharacterError
from rewardcli.tokenization.debug import decode_parts
from rewardcli.tokenization.detection import NO_CHOICE, TokenizerChoice
from rewardcli.tokenization.ids import IdsTokenizer

MAX_CHARACTERS = 20_000_000  # of all the texts in one call

_DECODE_TOKENS, _DECODE_MARGIN = 64, 8


class Text(NamedTuple):
    name: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Scored:
    name: str
    score: float
    tokens: int
    windows: int
    pieces: Sequence[str] | None
    """When explaining: the text of each token."""
    chances: Sequence[float] | None
    """When explaining: the chance that each token is natural. Their mean is the score."""


def read_texts(paths: Sequence[Path], stdin: BinaryIO, options: TextOptions) -> list[Text]:
    """A file is one text, and so is a JSONL line. The path "-" is `stdin`."""
    found: list[tuple[str, list[str]]] = []
    size = 0
    for path in paths:
        for name, text in _stream(stdin, options) if str(path) == "-" else _file(path, options):
            if name is not None:
                found.append((name, []))
            found[-1][1].append(text)
            if (size := size + len(text)) > MAX_CHARACTERS:
                raise InputError(
                    f"{found[-1][0]} takes the input past {MAX_CHARACTERS:,} characters, the "
                    "limit for one call.",
                    "Score it in parts.",
                )
    return [Text(name, "".join(parts)) for name, parts in found]


def _stream(stream: BinaryIO, options: TextOptions) -> Iterator[tuple[str | None, str]]:
    try:
        text = io.TextIOWrapper(stream, options.encoding).read(MAX_CHARACTERS + 1)
    except UnicodeError as error:
        raise InputError(
            f"Standard input is not {options.encoding} text: {first_line(error)}.",
            "Name its encoding with --encoding.",
        ) from error
    yield "standard input", text.removeprefix("\ufeff")


def _file(path: Path, options: TextOptions) -> Iterator[tuple[str | None, str]]:
    """Pieces of text, each with a name if it begins a text."""
    is_empty = True
    for piece in pieces_of(path, options):
        name, is_empty = f"{path}:{piece.record}" if piece.record else str(path), False
        yield name if piece.starts_document else None, piece.text
    if is_empty:  # to pass over it would shift every later score
        yield str(path), ""


def score_texts(
    reward: Reward,
    texts: Sequence[Text],
    *,
    choice: TokenizerChoice = NO_CHOICE,
    as_ids: bool = False,
    allow_special: bool = False,
    explain: bool = False,
    progress: Progress = silent,
) -> list[Scored]:
    """With `as_ids`, each text is a list of numbers and no tokenizer is needed."""
    tokenizer = IdsTokenizer(reward.vocab_size or 1 << 32) if as_ids else reward.tokenizer(choice)
    if not as_ids and tokenizer.input_kind != "text":
        raise TokenizationError(
            f"The tokenizer of {reward.source} ({tokenizer.info()}) does not read text.",
            "Give the ids as numbers, with --ids.",
        )
    encoded = [
        _parse_ids(text, tokenizer) if as_ids else _encode(text, tokenizer, allow_special)
        for text in texts
    ]
    if empty := [text.name for text, ids in zip(texts, encoded, strict=True) if not len(ids)]:
        raise InputError(f"{empty[0]} is empty, so it has no score.")
    chances = reward.scorer.chances(encoded, [0] * len(texts), progress)
    return [
        Scored(
            name=text.name,
            score=float(values.mean()),
            tokens=len(ids),
            windows=len(windows(0, len(ids), reward.scorer.block_size)),
            pieces=list(_pieces(tokenizer, ids)) if explain else None,
            chances=values.tolist() if explain else None,
        )
        for text, ids, values in zip(texts, encoded, chances, strict=True)
    ]


def _encode(text: Text, tokenizer: BaseTokenizer, allow_special: bool) -> Array:
    try:
        encode = tokenizer.encode_special if allow_special else tokenizer.encode
        return np.asarray(encode(text.text))
    except UnknownCharacterError as error:
        line = text.text.count("\n", 0, text.text.index(error.character)) + 1
        count = text.text.count(error.character)
        raise TokenizationError(
            f"{text.name}, line {line}: {error.message} It occurs {count:,} "
            f"time{'s' * (count > 1)}.",
            "A reward model reads only the alphabet that it was trained on; edit the text.",
        ) from error


def _parse_ids(text: Text, tokenizer: BaseTokenizer) -> Array:
    words = text.text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    try:
        return np.array(tokenizer.checked([int(word) for word in words]))
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{text.name} is not a list of this model's ids: {first_line(error)}",
            "--ids takes whole numbers with spaces or commas between them.",
        ) from error


def _pieces(tokenizer: BaseTokenizer, ids: Array) -> Iterable[str]:
    """Each token's text. `decode_parts` costs the square of its input, so it gets short ones."""
    for start, stop in windows(0, len(ids), _DECODE_TOKENS):
        first = max(0, start - _DECODE_MARGIN)
        cuts = range(start - first, stop - first + 1)
        yield from decode_parts(tokenizer, ids[first : stop + _DECODE_MARGIN], cuts)[1:-1]
