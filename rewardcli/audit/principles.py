"""The lines of a team's own principles file that speak of tokenization or truncation."""

import re
from pathlib import Path

from rewardcli.audit.review import Place
from rewardcli.errors import InputError, first_line

DEFAULT_NAME = "CONSIDERATIONS.md"

_TOPICS = {
    "tokenization": re.compile(
        r"tokeni[sz]|\b(re-?)?(en|de)cod(e|ing)|special.tokens?|token.ids|chat.template", re.I
    ),
    "truncation": re.compile(r"truncat|max(imum)?.(\w+.)?len|\bcut.?off", re.I),
}


def find_principles(root: Path) -> Path | None:
    found = (path for path in sorted(root.glob("*.[mM][dD]")) if path.is_file())
    return next((path for path in found if path.name.lower() == DEFAULT_NAME.lower()), None)


def read_principles(path: Path) -> dict[str, tuple[Place, ...]]:
    """The lines to cite, by topic. A heading is a title, not a principle."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"The principles file {path} cannot be read: {first_line(error)}",
            "Give --principles a text file in UTF-8.",
        ) from error
    places = [Place(path.name, number, line.strip()) for number, line in enumerate(lines, 1)]
    prose = [place for place in places if not place.code.startswith("#")]
    return {
        topic: tuple(place for place in prose if pattern.search(place.code))
        for topic, pattern in _TOPICS.items()
    }
