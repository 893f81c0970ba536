"""The report of `compare`, as the terminal shows it."""

from collections.abc import Mapping

from rich.padding import Padding
from rich.text import Text

from rewardcli.cli.render.compare_curve import Plot, drawn, letter
from rewardcli.cli.render.output import Output, facts, glyphs, plain, table
from rewardcli.quality.check import percent
from rewardcli.quality.estimates import Figure
from rewardcli.quality.verdict import is_share
from rewardcli.services.compare import Comparison, ModelReport

GREEDY_CURVE = "The models were run greedily, and the curve shows what sampling would give."
MATCHED = "To compare at equal diversity, one model was also run at another temperature."

STYLES = {"better": "green", "worse": "red", "trade-off": "yellow", "same": "default"}
_SIGNS = {"better": "+", "worse": "-"}
_LABEL_WIDTH, _CELL_WIDTH = 24, 18
_SHOWN = 140  # characters of each text


def labels(report: Comparison) -> dict[str, str]:
    unit, widths = report.unit, report.widths
    return {
        **({"accuracy": "Right answers"} if report.checked else {}),
        "val_loss": "Validation loss, nats",
        "val_bits": f"  in bits per {unit}",
        "detector": "Detector's accuracy",
        "quality": f"Quality, bits/{unit}",
        "distinct_ngrams": f"Distinct {widths['distinct_ngrams']}-grams",
        "distinct_words": "Distinct words",
        "coverage": f"Coverage, bits/{unit}",
        "repetition": f"Repeated {widths['repetition']}-grams",
        "overuse": "Top word's excess",
        "copied": f"Copied {widths['copied']}-grams",
    }


def cell(name: str, measures: Mapping[str, Figure]) -> tuple[str, str]:
    """The value of a measure, and how far its interval reaches."""
    if (figure := measures.get(name)) is None:
        return "", ""
    reach = max(figure.high - figure.value, figure.value - figure.low)
    if is_share(name):
        return f"{figure.value:.1%}", f"±{100 * reach:.1f}"
    return f"{figure.value:.3f}", f"±{reach:.3f}"


def setup(report: Comparison) -> list[tuple[str, str]]:
    """Say which letter stands for which model, and how the models were run."""
    how = [f"temperature {report.temperature:g}"]
    how += [f"top-{k} {v}" for k, v in (("k", report.top_k), ("p", report.top_p)) if v]
    sampling = "greedy" if report.greedy else ", ".join(how)
    return [
        *((letter(i), m.name + " (the base)" * (i == 0)) for i, m in enumerate(report.models)),
        ("Corpus", report.data),
        *([("Judge", report.judge)] if report.judge else []),
        (
            "Samples",
            f"{report.prompts:,} prompts, up to {report.max_tokens} new tokens, {sampling}",
        ),
    ]


def overused(model: ModelReport) -> str:
    return ", ".join(
        f"{word.word} {percent(word.sampled.value)} (corpus {percent(word.natural.value)})"
        for word in model.overused
    )


def show_report(out: Output, report: Comparison) -> None:
    out.show(facts(setup(report)), "")
    show_samples(out, report)
    _show_curve(out, report)
    show_measures(out, report)
    named = [(letter(i), model) for i, model in enumerate(report.models)]
    if words := [(name, overused(model)) for name, model in named if model.overused]:
        _show_list(out, "Overused words", words)
    if copies := [(name, _short(out, text)) for name, m in named for text in m.copies[:1]]:
        _show_list(out, "Longest copy from the training split", copies)
    for name, model in named:
        if model.verdict:
            verdict = f"{name}: {model.verdict}.", f"bold {STYLES[model.verdict]}"
            out.show(Text.assemble(verdict, " ", plain(model.reason)))


def _show_list(out: Output, title: str, rows: list[tuple[str, str]]) -> None:
    out.show(Text(title, "bold"), Padding(facts(rows), (0, 0, 0, 2), expand=False), "")


def _short(out: Output, text: str, is_prompt: bool = False) -> str:
    if len(text) > _SHOWN:
        text = glyphs(out, "…") + text[-_SHOWN:] if is_prompt else text[:_SHOWN] + glyphs(out, "…")
    return text.replace("\n", glyphs(out, "↵"))


def show_samples(out: Output, report: Comparison) -> None:
    if report.samples:
        out.show(Text("Samples", "bold"))
    for sample in report.samples:
        rows = [
            ("prompt", plain(_short(out, sample.prompt, is_prompt=True), "blue")),
            ("corpus", plain(_short(out, sample.natural), "green")),
            *((letter(i), plain(_short(out, t))) for i, t in enumerate(sample.continuations)),
        ]
        out.show(Padding(facts(rows), (0, 0, 0, 2), expand=False), "")


def _show_curve(out: Output, report: Comparison) -> None:
    plot = Plot(report)
    legend = "  o is A at each temperature, and * is the corpus"
    out.show(Text.assemble(("Quality against diversity", "bold"), (legend, "dim")))
    out.show(Text(plot.y_title, "dim"), *drawn(plot, out.chart_width))
    out.show(*[Text(GREEDY_CURVE, "dim")] * report.greedy, "")


Column = tuple[str, Mapping[str, Figure], Mapping[str, str]]


def columns_of(report: Comparison) -> list[Column]:
    """Each header, with its figures and the changes that the verdict found in them."""
    columns: list[Column] = [("Corpus", report.corpus, {})]
    for i, model in enumerate(report.models):
        changes, match = model.changes or {}, model.matched
        if match is None:
            columns.append((letter(i), model.measures, changes))
        elif match.is_base:
            columns.append((f"A at {match.temperature:.2f}", match.measures, {}))
            columns.append((letter(i), model.measures, changes))
        else:
            unmatched = {n: change for n, change in changes.items() if n not in match.measures}
            columns.append((letter(i), model.measures, unmatched))
            columns.append((f"{letter(i)} at {match.temperature:.2f}", match.measures, changes))
    return columns


def show_measures(out: Output, report: Comparison) -> None:
    columns = columns_of(report)
    step = max(1, (out.stdout.width - _LABEL_WIDTH) // _CELL_WIDTH)
    plus_minus = "+/-" if out.stdout.options.ascii_only else "±"
    for start in range(0, len(columns), step):
        part = columns[start : start + step]
        result = table("Measure", *(header for header, _, _ in part))
        for name, label in labels(report).items():
            cells = []
            for _, measures, changes in part:
                value, reach = cell(name, measures)
                change = changes.get(name, "same") if value else "same"
                sign = f" {_SIGNS[change]}" if change in _SIGNS else ""
                reach = f" {reach:<6}".replace("±", plus_minus)
                style = STYLES[change]
                cells.append(Text.assemble((f"{value:>6}", style), (reach, "dim"), (sign, style)))
            result.add_row(label, *cells)
        out.show(result, "")
    lines = ["Intervals are 95%. For samples, the best value is the corpus's own."]
    lines += ["+ is clearly better than A, and - is clearly worse."] * (len(report.models) > 1)
    lines += [MATCHED] * any(model.matched for model in report.models)
    out.show(Text("\n".join(lines), "dim"), "")
