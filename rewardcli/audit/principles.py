"""The lines of a team's own principles file that bear on each kind of finding."""

import re
from pathlib import Path

from rewardcli.audit.review import Place
from rewardcli.errors import InputError, first_line

DEFAULT_NAME = "CONSIDERATIONS.md"

_CONVERTS = r"tokeni[sz]|\b(en|de)cod(e|ing)"
_CARRY_IDS = [
    [r"\b(re-?|de-?)tokeni[sz]|\bre-?encod|tokens?.in.tokens?.out"],
    [r"\bdecod", r"\bencod|\btokeni[sz](e[sd]?|ing)\b"],
    [r"round.?trip|back and forth", rf"{_CONVERTS}|\b(tokens?|ids|text)\b"],
    [r"\b(carry|keep|pass|preserve|reuse)\b", r"\b(ids|sampled tokens)\b"],
    [_CONVERTS, r"\b(once|twice|again|repeated|redundant|unnecessar|needless|duplicate)"],
]
# A line bears on a kind if it matches every pattern in one of the kind's lists.
_BEARS_ON = {
    "retokenization": _CARRY_IDS,
    "cross-tokenizer": [
        *_CARRY_IDS,
        [r"\b(same|different|another|shared?)\b", "tokeni[sz]er|vocab"],
    ],
    "double-special-tokens": [[r"special.tokens?|\bbos\b|chat.template"]],
    "split-encode": [
        [_CONVERTS, r"\b(once|separate|apart|together|whole|concat|join|boundar|seam|split)"]
    ],
    "silent-truncation": [
        [r"truncat(?!\w* (importance|normal|backprop|(the |long )?(logs?|files?|tables?)\b))"],
        [r"max(imum)?.(\w+.)?len|too long|\bcut.?off", r"\b(cut|drop|exceed|over|longer|silent)"],
    ],
}


def find_principles(root: Path) -> Path | None:
    found = (path for path in sorted(root.glob("*.[mM][dD]")) if path.is_file())
    return next((path for path in found if path.name.lower() == DEFAULT_NAME.lower()), None)


def read_principles(path: Path) -> dict[str, tuple[Place, ...]]:
    """Return the lines to cite for each kind of finding."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"The principles file {path} cannot be read: {first_line(error)}",
            "Give --principles a text file in UTF-8.",
        ) from error
    prose, in_code = [], False
    for number, line in enumerate(map(str.strip, lines), 1):
        in_code ^= line.startswith("```")
        if not (in_code or line.startswith("#")):  # Neither code nor a heading is a principle.
            prose.append(Place(path.name, number, line))
    return {kind: tuple(p for p in prose if _bears_on(kind, p.code)) for kind in _BEARS_ON}


def _bears_on(kind: str, line: str) -> bool:
    return any(all(re.search(p, line, re.IGNORECASE) for p in each) for each in _BEARS_ON[kind])
