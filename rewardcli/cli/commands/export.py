from pathlib import Path
from typing import Annotated

import typer

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output, facts, plain, table
from rewardcli.units import size


def export(
    dataset: Annotated[
        Path, typer.Argument(metavar="DATASET", help="The folder of the reward dataset.")
    ],
    layout: Annotated[
        str,
        o.choice(
            "--layout",
            among=["rows", "pairs", "prompts"],
            help="Write labelled samples, pairs of natural and sampled text, or prompts for GRPO.",
        ),
    ] = "rows",
    format: Annotated[
        str, o.choice("--format", among=["jsonl", "parquet"], help="Write files of this type.")
    ] = "jsonl",
    max_prompt_tokens: Annotated[
        int | None,
        typer.Option(
            "--max-prompt-tokens",
            metavar="N",
            min=1,
            help="With --layout prompts, leave out longer prompts, so that a completion fits in the"
            " model's context. The default is half the block size, or no limit for answers and"
            " chat.",
        ),
    ] = None,
    output_dir: o.OutputDir = Path("data/reward_export"),
    overwrite: o.Overwrite = False,
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    as_json: o.Json = False,
) -> None:
    """Write a dataset as JSONL or Parquet, for other trainers.

    Each split gets one file, and a dataset card lets `datasets.load_dataset` open the folder.
    Token ids are copied from the dataset, and never rebuilt from the text. A chat dataset also gets
    TRL's conversational columns.
    """
    from rewardcli.services.export import export as service

    out = Output(as_json)
    with Bar(out) as bar:
        result = service(
            dataset,
            output_dir,
            layout=layout,
            format=format,
            max_prompt_tokens=max_prompt_tokens,
            choice=o.tokenizer_choice(tokenization, meta_path, tokenizer_path, tokenizer_option),
            overwrite=overwrite,
            progress=bar,
        )
    out.remarks(result.warnings)
    files = table("File", "Rows", "Left out", "Size", right=["Rows", "Left out", "Size"])
    for file in result.files:
        files.add_row(plain(file.path), f"{file.rows:,}", f"{file.left_out:,}", size(file.bytes))
    rows: list[tuple[str, object]] = [("Columns", ", ".join(result.columns)), ("Card", result.card)]
    if any(file.left_out for file in result.files):
        rows.append(("Left out", f"samples where {result.left_out_when}"))
    out.show(files, "", facts(rows))
    out.json(result)
    out.next(f"datasets.load_dataset({str(result.output_dir)!r})", "Open with")
