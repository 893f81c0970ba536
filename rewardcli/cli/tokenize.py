from pathlib import Path
from typing import Annotated

import typer

from rewardcli.cli import options as o
from rewardcli.cli.bar import Bar
from rewardcli.cli.output import Output, facts
from rewardcli.errors import command


def tokenize(
    inputs: Annotated[
        list[Path], typer.Argument(metavar="INPUT...", help="Text or JSONL files, or folders.")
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
    as_json: o.Json = False,
) -> None:
    """Write nanoGPT's train.bin and val.bin.

    --tokenization char learns the sorted alphabet unless --meta-path gives one. With auto, the
    metadata beside the input decides, and GPT-2's BPE is used where there is none.
    """
    from rewardcli.corpus.text import TextOptions
    from rewardcli.pipeline.tokenize import tokenize as service

    out = Output(as_json)
    choice = o.tokenizer_choice(tokenization, meta_path, tokenizer_path, tokenizer_option)
    text = TextOptions(encoding=encoding, text_field=text_field, allow_special=allow_special)
    with Bar(out) as bar:
        result = service(inputs, output_dir, choice, text, train_split, overwrite, bar)

    out.remarks(result.warnings, result.notes)
    counts = " + ".join(f"{count:,} {split}" for split, count in result.tokens.items())
    rows = {
        "Tokenizer": f"{result.method}, {result.vocab_size:,} ids ({result.evidence})",
        "Tokens": f"{counts}, as {result.dtype}",
        "Wrote": f"{output_dir}: {', '.join(result.files)}",
    }
    out.show(facts(rows.items()))
    out.json(result)
    out.next(command("prepare", "--data", output_dir))
