"""The report of `inspect`, as the terminal shows it."""

from collections.abc import Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rewardcli.cli.render.output import Output, column_chart, facts, glyphs, plain, table
from rewardcli.quality.check import Check, percent
from rewardcli.quality.preview import Preview, Trace
from rewardcli.services.inspect import Inspection, SplitSummary
from rewardcli.tokenization.debug import sparkline
from rewardcli.units import size

PART_HEADERS = ("Mean tokens", "Prompt", "Natural", "Sampled", "Padding", "Cut off at N")
SIDE_HEADERS = ("Under the model", "Log-probability", "Entropy")

_STYLES = {"pass": "green", "warn": "bold yellow", "fail": "bold red", "skipped": "dim"}
_HISTOGRAM_LINES, _HISTOGRAM_COLUMNS = 3, 64
_PROMPT, _NATURAL, _SAMPLED = "blue", "green", "magenta"
_SIDE = 150  # A shortened sample shows this many characters of each part.


def split_headers(report: Inspection) -> tuple[str, ...]:
    natural = "Blocks" if report.rows == "blocks" else "Natural rows"
    return "Split", "Samples", natural, "N", "Type", "Size", "Mean label"


def part_cells(report: Inspection) -> list[tuple[str, ...]]:
    """Give the parts of each split's mean sample. There are no rows for a dataset of blocks."""
    return [
        (
            split.name,
            *(f"{tokens:,.1f}" for tokens in (p.prompt, p.natural, p.sampled, p.padding)),
            percent(1 - p.ended),
        )
        for split in report.splits
        if (p := split.parts)
    ]


def split_cells(split: SplitSummary) -> tuple[str, ...]:
    share = split.natural_share
    return (
        split.name,
        f"{split.samples:,}",
        "-" if split.blocks is None else f"{split.blocks:,}",
        f"{split.block_size:,}",
        split.dtype,
        size(split.bytes),
        "-" if share is None else f"{share:.3f}",
    )


def side_cells(report: Inspection) -> list[tuple[str, ...]]:
    """Give the nats per token on each side of K. There are no rows without --model."""
    sides = report.figures("model").get("sides", {})
    return [(side, f"{m['log_p']:.3f}", f"{m['entropy']:.3f}") for side, m in sides.items()]


def show_report(out: Output, report: Inspection, whole_samples: bool) -> None:
    known = [(label.capitalize(), value) for label, value in report.provenance.items()]
    out.show(facts([("Dataset", plain(report.dataset, "bold")), *known]))
    if report.command:
        out.next(report.command, "Made by")
    out.show("")
    out.show(_table(split_headers(report), [split_cells(split) for split in report.splits]), "")
    if parts := part_cells(report):
        out.show(_table(PART_HEADERS, parts), "")
    if report.charted:
        _show_histogram(out, report.charted[0])
    if report.previews:
        _show_previews(out, report.previews, whole_samples)
        out.show("")
    if sides := side_cells(report):
        out.show(_table(SIDE_HEADERS, sides), "")
    out.show(
        Text("Checks", "bold"), Padding(_checks(report.checks), (0, 0, 0, 2), expand=False), ""
    )
    out.show(Text.assemble((report.verdict, f"bold {_STYLES[report.worst]}"), f" {report.tally}."))


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    result = table(*headers, right=headers[1:])
    for row in rows:
        result.add_row(*row)
    return result


def _show_histogram(out: Output, split: SplitSummary) -> None:
    room = max(8, min(_HISTOGRAM_COLUMNS, out.chart_width - 4))
    histogram = split.histogram(room)
    counts, first, last = histogram.counts, histogram.first, histogram.last
    repeat = room // len(counts)
    scale = (
        f"  {split.name}; the tallest bar is {counts.max():,.0f} samples for each {histogram.step}"
    )
    out.show(Text.assemble((histogram.title, "bold"), (scale, "dim")))
    for line in column_chart(
        out, (counts / counts.max()).repeat(repeat).tolist(), _HISTOGRAM_LINES
    ):
        out.show(Text(f"  {line}", "cyan"))
    width = repeat * len(counts)
    out.show(Text(f"  {first}{last:>{width - len(str(first))}}", "dim"), "")


def _checks(checks: Sequence[Check]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for check in checks:
        faint = "dim" if check.status == "skipped" else ""
        status = Text(check.status, _STYLES[check.status])
        grid.add_row(status, Text(check.name, faint), plain(check.detail, faint))
    return grid


def _show_previews(out: Output, previews: Sequence[Preview], whole: bool) -> None:
    legend = ("natural", _NATURAL), " ", _marker(out), " ", ("sampled", _SAMPLED)
    has_prompts = any(sample.prompt_length for sample in previews)
    prompt = (("prompt", _PROMPT), " ", _prompt_marker(out), " ") if has_prompts else ()
    out.show(Text.assemble(("Samples  ", "bold"), *prompt, *legend))
    for sample in previews:
        body = _sparklines(out, sample.traces) if sample.traces else _text(out, sample, whole)
        out.show(plain(f"  {sample.title}", "dim"), Padding(body, (0, 0, 0, 4), expand=False))


def _marker(out: Output) -> Text:
    return Text(glyphs(out, "┃"), "bold")


def _prompt_marker(out: Output) -> Text:
    return Text("|||" if out.stdout.options.ascii_only else "│", "bold")


def _text(out: Output, sample: Preview, whole: bool) -> Text:
    natural, sampled, more = sample.natural, sample.sampled, glyphs(out, "…")
    prompt = sample.prompt
    if not whole:
        prompt, natural = (more + t[-_SIDE:] if len(t) > _SIDE else t for t in (prompt, natural))
    if not whole and len(sampled) > _SIDE:
        sampled = sampled[:_SIDE] + more
    newline = glyphs(out, "↵")
    return Text.assemble(
        plain(prompt.replace("\n", newline), _PROMPT),
        _prompt_marker(out) if sample.prompt_length else "",
        plain(natural.replace("\n", newline), _NATURAL),
        _marker(out),
        plain(sampled.replace("\n", newline), _SAMPLED),
        overflow="fold",
    )


def _sparklines(out: Output, traces: Sequence[Trace]) -> RenderableType:
    room = max(8, out.chart_width - 10 - max(len(trace.label) for trace in traces))
    rows = []
    for trace in traces:
        values = [*trace.natural, *trace.sampled]
        width = min(room, len(values))
        bars = glyphs(out, sparkline(values, width))
        cut = round(width * len(trace.natural) / max(len(values), 1))
        line = Text.assemble((bars[:cut], _NATURAL), _marker(out), (bars[cut:], _SAMPLED))
        rows.append((trace.label, line))
    return facts(rows)
