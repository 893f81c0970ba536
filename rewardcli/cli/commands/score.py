import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output
from rewardcli.errors import ConfigurationError


def score(
    reward: Annotated[
        Path,
        typer.Option(
            metavar="DIR", help="A folder from `train`, or a nanoGPT checkpoint with a reward head."
        ),
    ],
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE",
            help="Text files, files of records (JSONL, CSV, Parquet and others), or one dataset. "
            "By default, standard input is read.",
        ),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Colour each text token by token.")
    ] = False,
    ids: Annotated[bool, typer.Option("--ids", help="Read lists of token ids, not text.")] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            metavar="FILE",
            help="Write the input records here, each with its score added. The name chooses "
            "JSONL, JSON, CSV, TSV or Parquet.",
        ),
    ] = None,
    min_score: Annotated[
        float | None,
        typer.Option(metavar="SCORE", help="Keep only the texts that score at least this."),
    ] = None,
    prompt_field: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Take each record's prompt, which is context only, from this field.",
        ),
    ] = None,
    answer_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="Score the answer in this field.")
    ] = None,
    chat_template: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Format chat with this Jinja template in place of the reward's."
        ),
    ] = None,
    overwrite: o.Overwrite = False,
    device: o.Device = "auto",
    threads: o.Threads = None,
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

    The score is the share of the text that the reward model expects to be natural. The boundary is
    the likeliest number of characters (with --ids, tokens) before it stops being natural. Given a
    dataset, this reports `train`'s figures for it.
    """
    stdin = sys.stdin.buffer if sys.stdin else io.BytesIO()  # a scheduler may have closed it
    if not files and stdin.isatty():
        raise ConfigurationError("There is no text to score.", "Name a file, or pipe text in.")

    from rewardcli.cli.render import score as render
    from rewardcli.corpus.text import TextOptions
    from rewardcli.services.score import texts as service
    from rewardcli.services.score.dataset import dataset_among, score_dataset
    from rewardcli.services.score.inputs import STANDARD_INPUT

    out, paths = Output(as_json), files or [STANDARD_INPUT]
    settings = service.ScoreSettings(
        choice=o.tokenizer_choice(tokenization, meta_path, tokenizer_path, tokenizer_option),
        reading=TextOptions(
            encoding=encoding,
            text_field=text_field,
            allow_special=allow_special,
            prompt_field=prompt_field,
            answer_field=answer_field,
        ),
        as_ids=ids,
        chat_template=chat_template,
        explain=explain,
        output=output,
        min_score=min_score,
        overwrite=overwrite,
        device=device,
        threads=threads,
    )
    if dataset := dataset_among(paths):
        with Bar(out) as bar:
            figures = score_dataset(reward, dataset, settings, bar)
        render.show_dataset_scores(out, figures)
        return
    with render.Listing(out, has_rows=output is None) as listing:
        with Bar(out) as bar:
            result = service.score_texts(reward, paths, stdin, settings, listing.add, bar)
        listing.finish(result, is_filtered=min_score is not None)
