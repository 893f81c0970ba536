"""How SentencePiece spells its tokens: U+2581 for a space, and <0xNN> for a single byte."""

import re
from collections.abc import Iterable
from itertools import groupby

SPACE = "▁"
_BYTE = re.compile(rb"<0x[0-9A-F]{2}>")


def decoded_bytes(tokens: Iterable[bytes]) -> list[bytes]:
    """What each token adds to a text. A run of bytes that is not UTF-8 gives U+FFFD for each."""
    result: list[bytes] = []
    for are_bytes, run in groupby(tokens, lambda token: bool(_BYTE.fullmatch(token))):
        if not are_bytes:
            result += (token.replace(SPACE.encode(), b" ") for token in run)
            continue
        data = bytes(int(token[1:-1], 16) for token in run)
        is_text = data.decode(errors="replace").encode() == data
        result += (bytes([byte]) if is_text else "\ufffd".encode() for byte in data)
    return result
