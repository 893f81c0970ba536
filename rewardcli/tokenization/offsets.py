"""Finds the UTF-8 byte at which each token ends in a decoded text, in linear time."""

import codecs
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Offsets = NDArray[np.int64]

_CONTEXT = 8  # tokens; a decoder's treatment of one token depends on only a few before it


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # a char vocabulary can hold a lone surrogate


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    shorter = min(len(a), len(b))
    if a[:shorter] == b[:shorter]:
        return shorter
    return next(i for i in range(shorter) if a[i] != b[i])


def ends_of_pieces(pieces: Sequence[bytes], text: bytes) -> Offsets | None:
    """The ends if `text` is the tokens' own bytes joined together, or else None."""
    joined = b"".join(pieces)
    ends = np.cumsum([len(piece) for piece in pieces], dtype=np.int64)
    if not joined.endswith(text):
        joined, ends = _with_replacement_characters(pieces)
    stripped = len(joined) - len(text)  # SentencePiece drops the space before the first word
    if not joined.endswith(text) or joined[:stripped].strip(b" "):
        return None
    return (ends - stripped).clip(min=0)


def _with_replacement_characters(pieces: Sequence[bytes]) -> tuple[bytes, Offsets]:
    """Joins the pieces as decoding does, with U+FFFD for bytes that form no character."""
    decoder, text, ends = codecs.getincrementaldecoder("utf-8")("replace"), bytearray(), []
    for number, piece in enumerate(pieces, start=1):
        text += decoder.decode(piece, final=number == len(pieces)).encode()
        ends.append(len(text) + len(decoder.getstate()[0]))
    return bytes(text), np.array(ends, np.int64)


def ends_by_decoding(ids: list[int], decode: Callable[[list[int]], str], size: int) -> Offsets:
    """The ends for any decoder, from how much each token lengthens the few tokens before it."""
    growth = []
    for i in range(len(ids)):
        before = ids[max(0, i - _CONTEXT) : i]
        growth.append(len(utf8(decode([*before, ids[i]]))) - len(utf8(decode(before))))
    ends = np.cumsum(growth, dtype=np.int64).clip(0, size)
    ends[-1:] = size
    # The text can also shrink, as when a token completes a character that showed as U+FFFD.
    return np.minimum.accumulate(ends[::-1])[::-1].copy()
