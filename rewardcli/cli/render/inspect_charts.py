"""The charts of the page that `inspect --html` writes."""

from collections.abc import Mapping, Sequence

from rewardcli.cli.render.output import plain
from rewardcli.cli.render.page import Html, figure, label, polyline, tag
from rewardcli.quality.preview import Trace
from rewardcli.services.inspect import SplitSummary

_WIDTH, _HEIGHT = 400, 120
_LEFT, _TOP, _BASE = 40, 8, 102  # The plot area runs to the right edge of the chart.
_MOST_POINTS = 2000


def _axes(low: str, high: str, first: object, last: object) -> list[Html]:
    return [
        tag("line", x1=_LEFT, x2=_WIDTH, y1=_BASE, y2=_BASE, class_="axis"),
        label(high, _LEFT - 5, _TOP + 6, "end"),
        label(low, _LEFT - 5, _BASE, "end"),
        label(first, _LEFT, _HEIGHT - 4),
        label(last, _WIDTH, _HEIGHT - 4, "end"),
    ]


def histogram(split: SplitSummary) -> Html:
    spread = split.histogram(64)
    counts, first, last = spread.counts, spread.first, spread.last
    step, parts = (_WIDTH - _LEFT) / len(counts), _axes("0", f"{counts.max():,.0f}", first, last)
    for number, height in enumerate((counts / counts.max() * (_BASE - _TOP)).tolist()):
        x, y = _LEFT + number * step, _BASE - height
        parts.append(tag("rect", x=x, y=y, width=step * 0.85, height=height, class_="plain"))
    return figure(
        f"{spread.title}, {split.name}: samples for each {spread.step}", parts, _WIDTH, _HEIGHT
    )


def bars(title: str, values: Mapping[str, float], form: str, scale: float) -> Html:
    """Draw a bar for each value. Full length stands for `scale`, or the largest value if more."""
    parts, start, room = [], 68, _WIDTH - 125
    for number, (name, value) in enumerate(values.items()):
        y, length = 4 + 24 * number, max(1.0, room * value / max(scale, *values.values()))
        style = name if name in ("natural", "sampled") else "plain"
        parts += [
            label(name, 0, y + 13),
            tag("rect", x=start, y=y, width=length, height=18, rx=2, class_=style),
            label(format(value, form), start + length + 6, y + 13),
        ]
    return figure(title, parts, _WIDTH, 4 + 24 * len(values))


def profile(distance: Sequence[int], log_p: Sequence[float], entropy: Sequence[float]) -> Html:
    """Plot surprise and entropy. They meet after K if this model sampled at temperature 1."""
    surprise = [-value for value in log_p]
    top, span = max(*surprise, *entropy, 1e-9), max(distance[-1] - distance[0], 1)

    def across(d: float) -> float:
        return _LEFT + (_WIDTH - _LEFT) * (d - distance[0]) / span

    parts = _axes("0", f"{top:.1f}", f"K{distance[0]:+}", f"K{distance[-1]:+}")
    parts.append(tag("line", x1=across(-0.5), x2=across(-0.5), y1=0, y2=_BASE, class_="cut"))
    for values, style in ((entropy, "faint"), (surprise, "plain")):
        heights = (_BASE - (_BASE - _TOP) * value / top for value in values)
        parts.append(polyline(map(across, distance), heights, style))
    return figure("Surprise (solid) and entropy (dashed) around K, in nats", parts, _WIDTH, _HEIGHT)


def trace(signal: Trace) -> Html:
    values, cut = [*signal.natural.tolist(), *signal.sampled.tolist()], len(signal.natural)
    low, high, width, height = min(values, default=0), max(values, default=0), 2 * _WIDTH, 56
    xs = [width * i / max(len(values) - 1, 1) for i in range(len(values))]
    ys = [height - 3 - (height - 6) * (value - low) / ((high - low) or 1) for value in values]
    step, join = -(-len(values) // _MOST_POINTS) or 1, max(cut - 1, 0)
    edge = xs[join] if xs else 0
    plot = tag(
        "svg",
        polyline(xs[:cut:step], ys[:cut:step], "natural"),
        polyline(xs[join::step], ys[join::step], "sampled"),
        tag("line", x1=edge, x2=edge, y1=0, y2=height, class_="cut"),
        viewBox=f"0 0 {width} {height}",
        role="img",
        aria_label=plain(signal.label).plain,
    )
    return tag("figure", tag("figcaption", f"{signal.label}: {low:.4g} to {high:.4g}"), plot)
