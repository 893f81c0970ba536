"""From the texts that `score` is given to a reward's ids, and from places in those ids back."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rewardcli.corpus.layout import TextCorpus, corpus_at
from rewardcli.corpus.records.record import Record, TextOptions
from rewardcli.errors import InputError, TokenizationError, first_line
from rewardcli.reward.scorer import Array
from rewardcli.tokenization.base import BaseTokenizer, UnknownCharacterError

MAX_CHARACTERS = 20_000_000  # in one text, which is held in memory whole

_ID_FIELDS = ("input_ids", "ids", "prompt_ids")  # as `export` and `generate` call them


def files_of(paths: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Each folder stands for all of its text files. Also returns warnings of files left out."""
    files: list[Path] = []
    warnings: list[str] = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif isinstance(corpus := corpus_at(path, prefer_text=True), TextCorpus):
            files += corpus.files
            warnings += corpus.warnings
        else:
            raise InputError(f"{path} holds token files, not text.")
    return files, warnings


def encode(text: str, name: str, options: TextOptions, tokenizer: BaseTokenizer) -> Array:
    _check_length(text, name)
    try:
        ids = tokenizer.encode_checked(text, allow_special=options.allow_special)
    except UnknownCharacterError as error:
        line = text.count("\n", 0, max(0, text.find(error.character))) + 1
        count = text.count(error.character)
        raise TokenizationError(
            f"{name}, line {line}: {error.message} It occurs {count:,} time{'s' * (count > 1)}.",
            "A reward model reads only the alphabet that it was trained on; edit the text.",
            *error.hints,
        ) from error
    except TokenizationError as error:
        raise TokenizationError(f"{name}: {error.message}", *error.hints) from error
    return _not_empty(np.asarray(ids), name)


def ids_of(record: Record, name: str, options: TextOptions, tokenizer: BaseTokenizer) -> Array:
    """A record's list of ids, or the numbers in its text."""
    is_default = options.text_field == TextOptions.text_field
    keys = map(record.key, (*_ID_FIELDS[: 3 * is_default], options.text_field))
    if (key := next(filter(None, keys), None)) is None:
        record.text(options.text_field)  # raises, and lists the fields that there are
    value = record.fields[key or ""]
    text = value if isinstance(value, str) else json.dumps(value, default=repr)
    _check_length(text, name)
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    try:
        ids = np.array(tokenizer.checked([int(word) for word in words]), np.int64)
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"{name} is not a list of this model's ids: {first_line(error)}",
            "--ids takes whole numbers with spaces or commas between them.",
        ) from error
    return _not_empty(ids, name)


def characters_in(text: str, ids: Array, count: int, tokenizer: BaseTokenizer) -> int:
    """How many whole characters of `text` its first `count` ids stand for."""
    if count in (0, len(ids)):
        return count and len(text)
    return min(len(tokenizer.decode(ids[:count]).rstrip("\ufffd")), len(text))


def pieces(tokenizer: BaseTokenizer, ids: Array) -> list[str]:
    """Each token's text. A character that spans several tokens goes to the last of them."""
    text, ends = tokenizer.decode_with_ends(ids)
    data = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
    starts = np.flatnonzero(data & 0xC0 != 0x80)
    cuts = np.searchsorted(np.append(starts[1:], len(data)), ends, side="right").tolist()
    return [text[start:stop] for start, stop in zip([0, *cuts], cuts, strict=False)]


def _check_length(text: str, name: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"{name} goes past {MAX_CHARACTERS:,} characters, the limit for one text.",
            "Give it as several texts, such as the lines of a JSONL file.",
        )


def _not_empty(ids: Array, name: str) -> Array:
    if not len(ids):
        raise InputError(f"{name} is empty, so it has no score.")
    return ids
