"""The page that `compare --html` writes."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from rewardcli.cli.render.compare import (
    GREEDY_CURVE,
    MATCHED,
    cell,
    columns_of,
    labels,
    overused,
    setup,
)
from rewardcli.cli.render.compare_curve import Plot, letter
from rewardcli.cli.render.page import (
    Html,
    banner,
    figure,
    label,
    labelled,
    note,
    numbers,
    polyline,
    publish_page,
    tag,
)
from rewardcli.quality.estimates import Figure
from rewardcli.services.compare import Comparison, SideBySide

_STATUS = {"better": "pass", "worse": "fail", "trade-off": "warn", "same": "skipped"}
_KEY = (
    "Intervals are 95%, over prompts. For samples, the best value is the corpus's own. "
    "Quality is how surprising the samples are, and coverage is how surprising held-out text is "
    "to a model of the samples' n-grams."
)
_SWEPT = "accuracy", "detector", "quality", "distinct_ngrams", "coverage", "repetition"


def write_page(path: Path, report: Comparison) -> None:
    title = " against ".join(model.name for model in report.models)
    publish_page(path, "compare", title, _body(report))


def _body(report: Comparison) -> Iterator[Html]:
    named, names = [(letter(i), model) for i, model in enumerate(report.models)], labels(report)
    yield tag("h1", "Models beside the corpus")
    for name, model in named:
        if model.verdict:
            headline = f"{name}, {model.name}: {model.verdict}"
            yield banner(headline, model.reason, _STATUS[model.verdict])
    yield from map(note, (*report.warnings, *report.notes))
    yield labelled(setup(report))

    yield tag("h2", "Measures")
    columns = columns_of(report)
    rows = [
        [title, *(_cell(key, measures, changes) for _, measures, changes in columns)]
        for key, title in names.items()
    ]
    yield tag("div", numbers(["Measure", *(name for name, _, _ in columns)], rows), class_="wide")
    yield note(_KEY + f" {MATCHED}" * any(model.matched for model in report.models))

    yield tag("h2", "Quality against diversity")
    yield _curve(Plot(report))
    legend = "The dashed line is A at each temperature, which is what scaling its logits gives."
    yield note(GREEDY_CURVE if report.greedy else legend)
    swept = [key for key in _SWEPT if key in names]
    rows = [
        [f"{round(p.temperature, 2):g}", *(_cell(k, p.measures) for k in swept)]
        for p in report.curve
    ]
    yield tag("div", numbers(["A at", *(names[key] for key in swept)], rows), class_="wide")

    if words := [(name, overused(model)) for name, model in named if model.overused]:
        yield tag("h2", "Overused words")
        yield labelled(words)
    if copies := [(name, tag("pre", text)) for name, model in named for text in model.copies]:
        yield tag("h2", "Longest copies from the training split")
        yield labelled(copies)
    if report.samples:
        yield tag("h2", "Samples")
        yield from map(_sample, report.samples)


def _curve(plot: Plot) -> Html:
    """Draw the base model's sweep as a line, and each model and the corpus with its intervals."""
    width, height, left, base = 800, 340, 60, 300

    def across(x: float) -> float:
        return left + (width - left - 30) * plot.across(x)

    def down(y: float) -> float:
        return 8 + (base - 8) * plot.down(y)

    parts = [label(plot.x_title, width / 2, height - 4, "middle")]
    for x, y in zip(*plot.ticks(5), strict=True):
        parts += [
            tag("line", x1=across(x), x2=across(x), y1=down(plot.top), y2=base, class_="axis"),
            tag("line", x1=left, x2=across(plot.right), y1=down(y), y2=down(y), class_="axis"),
            label(f"{x:.1%}", across(x), base + 16, "middle"),
            label(f"{y:.2f}", left - 6, down(y) + 4, "end"),
        ]
    xs, ys = [across(p.x.value) for p in plot.sweep], [down(p.y.value) for p in plot.sweep]
    parts.append(polyline(xs, ys, "faint"))
    styles = ["sweep"] * len(xs) + ["plain"] + ["sampled"] * (len(plot.marks) - 2) + ["natural"]
    for point, style in zip([*plot.sweep, *plot.marks], styles, strict=True):
        x, y, is_sweep = across(point.x.value), down(point.y.value), style == "sweep"
        name = (
            label(point.label, x - 8, y + 16, "end")
            if is_sweep
            else label(point.label, x + 8, y - 7)
        )
        parts.append(
            tag(
                "g",
                tag("line", x1=across(point.x.low), x2=across(point.x.high), y1=y, y2=y),
                tag("line", x1=x, x2=x, y1=down(point.y.low), y2=down(point.y.high)),
                tag("circle", cx=x, cy=y, r=2 if is_sweep else 4),
                name,
                class_=f"point {style}",
            )
        )
    return figure(plot.y_title, parts, width, height)


def _cell(
    name: str, measures: Mapping[str, Figure], changes: Mapping[str, str] | None = None
) -> Html:
    (value, reach), change = cell(name, measures), (changes or {}).get(name, "same")
    change = change if value else "same"
    mark = [tag("span", change, " ", class_=f"change {_STATUS[change]}")] * (change != "same")
    return tag("span", *mark, value, " ", tag("small", reach))


def _sample(sample: SideBySide) -> Html:
    texts = [("Corpus", sample.natural, "natural")]
    texts += [(letter(i), text, "sampled") for i, text in enumerate(sample.continuations)]
    prompt = tag("span", sample.prompt, class_="prompt")
    boxes = (
        tag("figure", tag("figcaption", name), tag("pre", prompt, tag("span", text, class_=style)))
        for name, text, style in texts
    )
    return tag("div", *boxes, class_="beside")
