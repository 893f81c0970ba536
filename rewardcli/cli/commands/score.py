import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output, plain, table
from rewardcli.errors import ConfigurationError

if TYPE_CHECKING:
    from rewardcli.services.score import Scored

_BANDS = ((0.75, "green"), (0.5, "yellow"), (0.25, "dark_orange"), (0.0, "red"))


def score(
    reward: Annotated[
        Path,
        typer.Option(
            metavar="DIR", help="A folder from `train`, or a reward checkpoint of the old fork."
        ),
    ],
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE", help="One text each, or one a JSONL line. Default: standard input."
        ),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Colour each text token by token.")
    ] = False,
    ids: Annotated[bool, typer.Option("--ids", help="The inputs are lists of token ids.")] = False,
    device: o.Device = "auto",
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    encoding: o.Encoding = "utf-8",
    text_field: o.TextField = "text",
    allow_special: o.AllowSpecial = False,
    as_json: o.Json = False,
) -> None:
    """Say how natural each text is, from 0 to 1.

    The score is the share of the text that the reward model expects to be natural. A text longer
    than a block is judged in windows, and every token counts.
    """
    if not files and sys.stdin.isatty():
        raise ConfigurationError("There is no text to score.", "Name a file, or pipe text in.")

    from rewardcli.corpus.text import TextOptions
    from rewardcli.reward.store import open_reward
    from rewardcli.services.score import read_texts, score_texts

    out = Output(as_json)
    opened = open_reward(reward, device)
    reading = TextOptions(encoding=encoding, text_field=text_field)
    with Bar(out) as bar:
        results = score_texts(
            opened,
            read_texts(files or [Path("-")], sys.stdin.buffer, reading),
            choice=o.tokenizer_choice(tokenization, meta_path, tokenizer_path, tokenizer_option),
            as_ids=ids,
            allow_special=allow_special,
            explain=explain,
            progress=bar,
        )
    size = opened.scorer.block_size
    if not as_json:
        _show(out, results)
    out.remarks(opened.warnings)
    _note_lengths(out, results, size)
    out.json({"scores": [r.score for r in results], "block_size": size, "texts": results})


def _style(chance: float) -> str:
    return next(style for least, style in _BANDS if chance >= least)


def _show(out: Output, results: Sequence["Scored"]) -> None:
    marks = "{}" if out.stdout.options.ascii_only else "«»"
    scores = table("Score", "Tokens", "Text", right=["Score", "Tokens"])
    for result in results:
        value = Text(f"{result.score:.3f}", _style(result.score))
        scores.add_row(value, f"{result.tokens:,}", plain(result.name))
        if result.pieces and result.chances:
            text = _coloured(result.pieces, result.chances, marks)
            out.show(plain(result.name, "bold"), text, "")
    if results[0].pieces:
        has_colour = out.stdout.color_system and not out.stdout.no_color
        bands = [Text(f"{least:.0%}+", style) for least, style in _BANDS if has_colour]
        marked = Text(f"{marks[0]}under 50%{marks[1]}", "dim")
        out.show(Text("  ").join([Text("Chance of being natural:", "dim"), *bands, marked]), "")
    out.show(scores)


def _coloured(pieces: Sequence[str], chances: Sequence[float], marks: str) -> Text:
    """The marks stand around doubted stretches, for output with no colour."""
    text = Text()
    for is_doubted, run in groupby(zip(pieces, chances, strict=True), lambda t: t[1] < 0.5):
        text.append(marks[0] * is_doubted, "dim")
        for style, tokens in groupby(run, lambda token: _style(token[1])):
            text.append(plain("".join(piece for piece, _ in tokens), style))
        text.append(marks[1] * is_doubted, "dim")
    return text


def _note_lengths(out: Output, results: Sequence["Scored"], size: int) -> None:
    if any(result.windows > 1 for result in results):
        out.note(f"Texts over {size:,} tokens are scored in equal windows of at most that many.")
    if any(result.tokens < min(size, 64) / 2 for result in results):
        out.note("Short texts give little evidence; compare texts of like length.")
