"""Characters for charts in the terminal."""

import math
from collections.abc import Sequence

from rewardcli.cli.render.output import Output

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_ASCII = str.maketrans(
    {"┃": ">>>", "↵": "\\n", "…": "...", "█": "#"} | dict(zip("▁▂▃▄▅▆▇", "_.:-=+*", strict=True))
)


def glyphs(out: Output, drawing: str) -> str:
    """Our own drawing characters, or stand-ins on a console that has only ASCII."""
    return drawing.translate(_ASCII) if out.stdout.options.ascii_only else drawing


def column_chart(out: Output, shares: Sequence[float], lines: int) -> list[str]:
    """A character for each share of the full height, in `lines` lines from the top down."""
    heights = [math.ceil(8 * lines * share) for share in shares]
    bars = glyphs(out, _EIGHTHS)
    return [
        "".join(bars[min(max(height - 8 * line, 0), 8)] for height in heights)
        for line in reversed(range(lines))
    ]
