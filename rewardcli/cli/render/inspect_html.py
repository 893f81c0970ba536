"""The page that `inspect --html` writes."""

from collections.abc import Iterator
from pathlib import Path

from rewardcli.cli.render import inspect_charts as charts
from rewardcli.cli.render.inspect import (
    PART_HEADERS,
    SIDE_HEADERS,
    part_cells,
    side_cells,
    split_cells,
    split_headers,
)
from rewardcli.cli.render.page import Html, banner, labelled, note, numbers, publish_page, tag
from rewardcli.quality.check import Check
from rewardcli.quality.preview import Preview
from rewardcli.services.inspect import Inspection

_COMPARISONS = {
    "loops": "Tokens that repeat a phrase of their row",
    "duplicates": "Passages that occur more than once",
    "variety": "Words that are distinct",
    "drift": "Rows that decoding and encoding would change",
    "ending": "Rows that are cut off at N",
}


def write_page(path: Path, report: Inspection) -> None:
    publish_page(path, "inspect", f"{report.dataset}: {report.verdict}", _body(report))


def _body(report: Inspection) -> Iterator[Html]:
    yield tag("h1", report.dataset)
    yield banner(report.verdict, report.tally, report.worst)
    yield from map(note, (*report.warnings, *report.notes))
    yield tag("h2", "Dataset")
    yield labelled((key.capitalize(), value) for key, value in report.provenance.items())
    if report.command:
        yield note("Made by:")
        yield tag("pre", report.command)
    yield numbers(split_headers(report), [split_cells(split) for split in report.splits])
    if parts := part_cells(report):
        yield numbers(PART_HEADERS, parts)
    yield tag("h2", "Checks")
    yield tag("table", *map(_check, report.checks))
    if figures := list(_charts(report)):
        yield tag("h2", "Charts")
        yield tag("div", *figures, class_="charts")
    if sides := side_cells(report):
        yield tag("h2", "Each side of K, in nats per token")
        yield numbers(SIDE_HEADERS, sides)
    if report.previews:
        has_prompts = any(sample.prompt_length for sample in report.previews)
        legend = ("prompt ", " natural ") if has_prompts else ("", "natural ")
        yield tag("h2", "Samples: ", *_parts(*legend, " sampled"))
        for sample in report.previews:
            yield from _sample(sample)


def _check(check: Check) -> Html:
    status = tag("td", check.status, class_="status")
    return tag("tr", status, tag("th", check.name), tag("td", check.detail), class_=check.status)


def _charts(report: Inspection) -> Iterator[Html]:
    yield from map(charts.histogram, report.charted)
    for name, title in _COMPARISONS.items():
        if found := report.figures(name):
            shares = {side: found[side] for side in ("natural", "sampled")}
            yield charts.bars(title, shares, ".1%", scale=0.1)
    if found := report.figures("length"):
        lengths = {side: found[side] for side in ("natural", "sampled")}
        yield charts.bars("Mean length after the prompt, in tokens", lengths, ",.0f", scale=1)
    if found := report.figures("signal"):
        errors = {"n-grams": found["baseline_mse"], "constant": found["constant_mse"]}
        yield charts.bars("Validation MSE; lower is better", errors, ".4f", scale=1 / 12)
    if found := report.figures("model"):
        yield charts.profile(**found["profile"])


def _parts(prompt: str, natural: str, sampled: str) -> tuple[Html, ...]:
    first, second = tag("span", natural, class_="natural"), tag("span", sampled, class_="sampled")
    context = (tag("span", prompt, class_="prompt"), tag("b", "│")) if prompt else ()
    return *context, first, tag("b", "┃"), second


def _sample(sample: Preview) -> Iterator[Html]:
    yield tag("h3", sample.title)
    if sample.traces:
        yield from map(charts.trace, sample.traces)
    else:
        yield tag("pre", *_parts(sample.prompt, sample.natural, sample.sampled))
