from pathlib import Path
from typing import Annotated

import typer

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output, facts
from rewardcli.errors import command

_RECORDINGS = "Reading recordings"


def tokenize(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT",
            help="The text files, JSONL files or sensor recordings to read, or folders of them.",
        ),
    ],
    output_dir: o.OutputDir,
    train_split: o.TrainSplit = 0.9,
    overwrite: o.Overwrite = False,
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    encoding: o.Encoding = "utf-8",
    text_field: o.TextField = "text",
    allow_special: o.AllowSpecial = False,
    channels: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...",
            help="Read only these columns. By default, every column but the time is read.",
            rich_help_panel=_RECORDINGS,
        ),
    ] = None,
    decimal_mark: Annotated[
        str | None,
        o.choice(
            "--decimal-mark",
            among=["point", "comma"],
            help="Say which decimal mark a table uses, if its numbers could be read either way.",
            rich_help_panel=_RECORDINGS,
        ),
    ] = None,
    ignore_time: Annotated[
        bool,
        typer.Option(
            "--ignore-time",
            help="Treat the rows as evenly spaced in time, even if the time column has gaps.",
            rich_help_panel=_RECORDINGS,
        ),
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Tokenize a corpus into nanoGPT's train.bin and val.bin.

    --tokenization char builds its vocabulary from the characters of the corpus, unless --meta-path
    gives one. With auto, the metadata beside the input decides, and GPT-2's BPE is used where
    there is none.

    The conv, processor_based and phase_space tokenizers read sensor recordings (CSV, TSV, .npy,
    .npz). They are fitted on the training split, unless --tokenizer-path gives a fitted one.
    """
    from rewardcli.corpus.recordings.options import RecordingOptions
    from rewardcli.corpus.text import TextOptions
    from rewardcli.services.tokenize import tokenize as service

    out = Output(as_json)
    choice = o.tokenizer_choice(tokenization, meta_path, tokenizer_path, tokenizer_option)
    text = TextOptions(encoding=encoding, text_field=text_field, allow_special=allow_special)
    recordings = RecordingOptions(
        encoding=encoding,
        channels=tuple(channels.split(",")) if channels else (),
        decimal_mark=decimal_mark,
        ignore_time=ignore_time,
    )
    with Bar(out) as bar:
        result = service(inputs, output_dir, choice, text, train_split, overwrite, bar, recordings)

    out.remarks(result.warnings, result.notes)
    counts = " + ".join(f"{count:,} {split}" for split, count in result.tokens.items())
    rows = {
        "Tokenizer": f"{result.tokenization}, {result.vocab_size:,} ids: {result.evidence[0]}",
        "Read": result.recordings,
        "Tokens": f"{counts}, as {result.dtype}",
        "Wrote": f"{output_dir}: {', '.join(result.written)}",
    }
    out.show(facts((label, value) for label, value in rows.items() if value))
    out.json(result)
    out.next(command("prepare", "--data", output_dir))
