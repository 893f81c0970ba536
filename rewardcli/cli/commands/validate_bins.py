from os.path import commonpath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output, facts, plain, table

if TYPE_CHECKING:
    from rewardcli.services.validate_bins import FileReport

_MOST_PREVIEWS = 4


def validate_bins(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH", help="Token files, folders or globs.")
    ],
    model: o.Model = None,
    vocab_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Every id must be below this.")
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(
            min=2, metavar="N", help="Each split must hold a block. Default: the model's."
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

    Reports every problem, and exits with 1 if there is one.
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
        _show_files(out, found.files)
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


def _show_files(out: Output, files: list["FileReport"]) -> None:
    folder = Path(commonpath([file.path.absolute().parent for file in files]))
    names = [file.path.absolute().relative_to(folder) for file in files]
    numbers = ("Tokens", "Range", "Ids used")
    grid = table("File", "Format", "Type", *numbers, right=numbers)
    for name, file in zip(names, files, strict=True):
        if file.tokens is None:
            grid.add_row(plain(name, "red"), "unreadable")
            continue
        used = f"{file.distinct_ids:,}{'' if file.distinct_is_exact else '+'}"
        used += f"/{file.vocab_size:,}" if file.vocab_size else ""
        span = f"{file.min_id}-{file.max_id}"
        grid.add_row(plain(name), file.format, file.dtype, f"{file.tokens:,}", span, used)
    previews = [
        (str(n), repr(f.preview[:120])) for n, f in zip(names, files, strict=True) if f.preview
    ]
    out.show(grid, "")
    if previews:
        out.show(facts(previews[:_MOST_PREVIEWS]), "")
