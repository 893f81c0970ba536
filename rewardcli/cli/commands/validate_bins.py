from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output
from rewardcli.cli.render.validate_bins import show_files


def validate_bins(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH", help="The token files to check, or folders or globs of them."
        ),
    ],
    model: o.Model = None,
    vocab_size: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Check that every token id is below this number."),
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(
            min=2,
            metavar="N",
            help="Check that each split holds a block of this many tokens."
            " The default is the model's context length.",
        ),
    ] = None,
    dtype: o.Dtype = None,
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    as_json: o.Json = False,
) -> None:
    """Check token files from first byte to last.

    The command reports every problem that it finds, and exits with 1 if there is any.
    """
    from rewardcli.services import validate_bins as service

    out = Output(as_json)
    choice = o.tokenizer_choice(tokenization, meta_path, tokenizer_path, tokenizer_option)
    expected = service.Expectations(
        choice=choice, model=model, vocab_size=vocab_size, dtype=dtype, block_size=block_size
    )
    with Bar(out) as bar:
        found = service.validate_bins(paths, expected, bar)

    if found.files:
        show_files(out, found.files)
    out.remarks(found.warnings, found.notes)
    for problem in found.problems:
        out.problem(problem.message, problem.hints)
    count = len(found.problems)
    out.json(
        {
            "ok": not count,
            "problems": [" ".join([p.message, *p.hints]) for p in found.problems],
            "files": found.files,
        }
    )
    if count:
        out.show(Text(f"{count:,} problem{'s' * (count > 1)}.", "bold red"))
        raise typer.Exit(1)
    tokens = sum(file.tokens or 0 for file in found.files)
    out.show(Text(f"No problems in {tokens:,} tokens.", "bold green"))
