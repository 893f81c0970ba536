"""Samples in the terminal: the natural part, a marker, then the sampled part."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from rewardcli.cli.render.drawing import glyphs
from rewardcli.cli.render.output import Output, facts, plain

if TYPE_CHECKING:
    from rewardcli.quality.preview import Preview, Trace

NATURAL, SAMPLED = "green", "magenta"

_SIDE = 150  # characters on each side of the marker, unless the whole sample is asked for


def show_previews(out: Output, previews: Sequence["Preview"], whole: bool = False) -> None:
    if not previews:
        return
    legend = ("natural", NATURAL), " ", _marker(out), " ", ("sampled", SAMPLED)
    out.show(Text.assemble(("Samples  ", "bold"), *legend))
    for sample in previews:
        body = _sparklines(out, sample.traces) if sample.traces else _text(out, sample, whole)
        out.show(plain(f"  {sample.title}", "dim"), Padding(body, (0, 0, 0, 4), expand=False))


def _marker(out: Output) -> Text:
    return Text(glyphs(out, "┃"), "bold")


def _text(out: Output, sample: "Preview", whole: bool) -> Text:
    natural, sampled, more = sample.natural, sample.sampled, glyphs(out, "…")
    if not whole and len(natural) > _SIDE:
        natural = more + natural[-_SIDE:]
    if not whole and len(sampled) > _SIDE:
        sampled = sampled[:_SIDE] + more
    newline = glyphs(out, "↵")
    return Text.assemble(
        plain(natural.replace("\n", newline), NATURAL),
        _marker(out),
        plain(sampled.replace("\n", newline), SAMPLED),
        overflow="fold",
    )


def _sparklines(out: Output, traces: Sequence["Trace"]) -> RenderableType:
    from rewardcli.tokenization.debug import sparkline

    room = max(8, out.chart_width - 10 - max(len(trace.label) for trace in traces))
    rows = []
    for trace in traces:
        values = [*trace.natural, *trace.sampled]
        width = min(room, len(values))
        bars = glyphs(out, sparkline(values, width))
        cut = round(width * len(trace.natural) / max(len(values), 1))
        line = Text.assemble((bars[:cut], NATURAL), _marker(out), (bars[cut:], SAMPLED))
        rows.append((trace.label, line))
    return facts(rows)
