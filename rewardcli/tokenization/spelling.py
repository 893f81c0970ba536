"""How vocabularies write spaces and bytes in their tokens, such as SentencePiece's U+2581."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Literal

from rewardcli.tokenization import gpt2
from rewardcli.tokenization.offsets import utf8

Spelling = Literal["plain", "sentencepiece", "byte_level", "wordpiece", "end_of_word", "unknown"]

_SPACE = "▁"
_BYTE = re.compile(rb"<0x[0-9A-F]{2}>")
_MARKER = re.compile(r"<[^<>]*>|\[.*\]")  # such as <unk> and [PAD], which any vocabulary may have
_TELLING_SHARE = 0.1  # of the entries longer than a character


def spelling_of(entries: Sequence[str]) -> Spelling:
    """Recognises a spelling by its marks. Single characters are always plain."""
    longer = [entry for entry in entries if len(entry) > 1 and not _MARKER.fullmatch(entry)]
    has_space = any(" " in entry for entry in entries)

    def is_common(mark: Callable[[str], bool]) -> bool:
        return sum(map(mark, longer)) > _TELLING_SHARE * len(longer)

    if is_common(lambda entry: entry.startswith(_SPACE)) or "<0x0A>" in entries:
        return "sentencepiece"
    if is_common(lambda entry: entry.endswith("</w>")):
        return "end_of_word"
    if not has_space and is_common(lambda entry: entry.startswith("Ġ")):
        return "byte_level"
    if not has_space and is_common(lambda entry: entry.startswith("##")):
        return "wordpiece"
    are_words = not has_space and len(longer) > len(entries) / 2
    lost_bytes = entries.count("\ufffd") > 1  # each token was decoded alone before it was stored
    if are_words or lost_bytes or is_common(lambda entry: entry.endswith("@@")):
        return "unknown"
    return "plain"


def decoded_bytes(tokens: Iterable[bytes], spelling: Spelling) -> list[bytes]:
    """The bytes that each token adds to a text."""
    match spelling:
        case "sentencepiece":
            return _sentencepiece(tokens)
        case "byte_level":
            return [byte_level(token.decode(errors="surrogatepass")) for token in tokens]
        case "wordpiece":
            return [token[2:] if token.startswith(b"##") else b" " + token for token in tokens]
        case "end_of_word":
            return [token.replace(b"</w>", b" ") for token in tokens]
    return list(tokens)


def byte_level(token: str) -> bytes:
    """The bytes of a token in GPT-2's spelling. An added token may be plain text instead."""
    is_spelt = gpt2.byte_alphabet().keys() >= set(token)
    return gpt2.unspell(token) if is_spelt else utf8(token)


def _sentencepiece(tokens: Iterable[bytes]) -> list[bytes]:
    """U+2581 is a space and <0xNN> is a byte. A run of bytes that is not UTF-8 is all U+FFFD."""
    result: list[bytes] = []
    for are_bytes, run in groupby(tokens, lambda token: bool(_BYTE.fullmatch(token))):
        if not are_bytes:
            result += (token.replace(_SPACE.encode(), b" ") for token in run)
            continue
        data = bytes(int(token[1:-1], 16) for token in run)
        is_text = data.decode(errors="replace").encode() == data
        result += (bytes([byte]) if is_text else "\ufffd".encode() for byte in data)
    return result
