"""The quality-diversity curve of `compare`: its points and its scale, and its terminal drawing."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from string import ascii_uppercase

import numpy as np
from rich.text import Text

from rewardcli.quality.estimates import Figure
from rewardcli.services.compare import Comparison

_LINES, _MOST_COLUMNS, _MARGIN = 13, 70, 8


def letter(number: int) -> str:
    """Models go by letters, since their paths are too long for a table or a chart."""
    return ascii_uppercase[number % 26] + (str(number // 26) if number >= 26 else "")


@dataclass(frozen=True)
class Point:
    label: str
    x: Figure
    y: Figure

    @classmethod
    def of(cls, label: str, measures: Mapping[str, Figure]) -> "Point":
        return cls(label, measures["distinct_ngrams"], measures["quality"])


def _range(figures: list[Figure]) -> tuple[float, float]:
    """From the lowest interval to the highest, with some room for labels."""
    low, high = min(figure.low for figure in figures), max(figure.high for figure in figures)
    room = 0.06 * (high - low) or 0.01
    return max(0.0, low - room), high + room


class Plot:
    """Variety grows to the right, and likelier text lies higher."""

    def __init__(self, report: Comparison) -> None:
        self.sweep = [Point.of(f"{round(p.temperature, 2):g}", p.measures) for p in report.curve]
        self.marks = [Point.of(letter(i), m.measures) for i, m in enumerate(report.models)]
        self.marks.append(Point.of("corpus", report.corpus))
        points = [*self.sweep, *self.marks]
        self.left, self.right = _range([point.x for point in points])
        self.right = min(self.right, 1.0)
        self.top, self.bottom = _range([point.y for point in points])
        reader = "the judge" if report.judge else "the corpus's n-grams"
        self.y_title = f"Bits per {report.unit} under {reader}; likelier text lies higher"
        self.x_title = f"Distinct {report.widths['distinct_ngrams']}-{report.unit} n-grams"

    def across(self, x: float) -> float:
        return (x - self.left) / (self.right - self.left)

    def down(self, y: float) -> float:
        return (y - self.top) / (self.bottom - self.top)

    def ticks(self, count: int) -> tuple[list[float], list[float]]:
        xs, ys = (
            np.linspace(self.left, self.right, count),
            np.linspace(self.top, self.bottom, count),
        )
        return xs.tolist(), ys.tolist()


def drawn(plot: Plot, width: int) -> list[Text]:
    """The lines of a chart of ASCII characters that is at most `width` columns wide."""
    columns = max(20, min(_MOST_COLUMNS, width - _MARGIN - 1))
    cells = [[(" ", "")] * columns for _ in range(_LINES)]

    def place(x: float, y: float) -> tuple[int, int]:
        return round(plot.down(y) * (_LINES - 1)), round(plot.across(x) * (columns - 1))

    def write(point: Point, text: str, style: str, shifts: tuple[int, ...]) -> None:
        """Writes at the first of the shifts that covers no other label."""
        line, column = place(point.x.value, point.y.value)
        for shift in shifts:
            start = min(max(column + shift, 0), columns - len(text))
            if all(char in " ." for char, _ in cells[line][start : start + len(text)]):
                cells[line][start : start + len(text)] = [(char, style) for char in text]
                return

    for a, b in pairwise(plot.sweep):
        steps = np.linspace((a.x.value, a.y.value), (b.x.value, b.y.value), columns)
        for line, column in (place(x, y) for x, y in steps.tolist()):
            cells[line][column] = ".", "dim"
    nearby = tuple(sorted(range(-columns, columns), key=abs))
    *models, corpus = plot.marks
    write(corpus, "*", "bold green", nearby)
    for number, point in enumerate(models):
        write(point, point.label, "bold magenta" if number else "bold blue", nearby)
    for point in plot.sweep:
        write(point, "o", "cyan", (0,))
    for point in plot.sweep:
        write(point, f" {point.label} ", "cyan", (-len(point.label) - 2, 1))

    xs, ys = plot.ticks(_LINES)
    lines = [
        Text.assemble((f"{y:6.2f} |" if i % 4 == 0 else "|".rjust(_MARGIN), "dim"), *row)
        for i, (y, row) in enumerate(zip(ys, cells, strict=True))
    ]
    low, high = f"{xs[0]:.0%}", f"{xs[-1]:.0%}"
    axis = low + plot.x_title.center(columns - len(low) - len(high)) + high
    return [
        *lines,
        Text("+".rjust(_MARGIN) + "-" * columns, "dim"),
        Text(" " * _MARGIN + axis, "dim"),
    ]
