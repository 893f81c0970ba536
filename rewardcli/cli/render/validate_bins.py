"""The report of `validate-bins`: a row for each token file, then how the first few begin."""

from os.path import commonpath
from pathlib import Path
from typing import TYPE_CHECKING

from rewardcli.cli.render.output import Output, facts, plain, table

if TYPE_CHECKING:
    from rewardcli.services.validate_bins import FileReport

_MOST_PREVIEWS = 4


def show_files(out: Output, files: list["FileReport"]) -> None:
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
