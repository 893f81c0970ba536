from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from rewardcli.cli import options as o
from rewardcli.cli.render.output import Output, facts, plain

_CONFIDENCE = {"certain": "green", "inferred": "cyan", "assumed": "yellow"}
_RECORDS = {
    "documents": "one document each",
    "answers": "a prompt and its answer, to judge by the fields' names",
    "chat": "chat ({}), which is read through the model's chat template",
}


def detect(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH",
            help="The corpus, meta.pkl, tokenizer, model or reward dataset to examine.",
        ),
    ],
    model: o.Model = None,
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    dtype: o.Dtype = None,
    encoding: o.Encoding = "utf-8",
    text_field: o.TextField = "text",
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also show the details of the tokenizer.")
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Say which tokenizer some data or a model uses, and why.

    For a file of records, also say whether they are documents, answers or chat.
    With --model, also say whether that model fits the data, and exit with 1 if it does not.
    """
    from rewardcli.corpus.text import TextOptions
    from rewardcli.services.detect import detect as service

    out = Output(as_json)
    choice = o.tokenizer_choice(tokenization, meta_path, tokenizer_path, tokenizer_option)
    text = TextOptions(encoding=encoding, text_field=text_field)
    verdict = service(path, choice, model, dtype, verbose, text)
    out.remarks(verdict.warnings)

    conclusion = Text.assemble(
        plain(verdict.method, "bold"),
        f", {verdict.vocab_size:,} ids (",
        (verdict.confidence, _CONFIDENCE[verdict.confidence]),
        ")",
    )
    rows: list[tuple[str, object]] = [
        ("Path", f"{path} ({verdict.kind})"),
        ("Tokenizer", conclusion),
    ]
    if verdict.fields:
        rows.insert(1, ("Records", f"{verdict.container}: {', '.join(verdict.fields[:20])}"))
    if verdict.records:
        rows.insert(2, ("They hold", _RECORDS[verdict.records].format(verdict.chat_shape)))
    rows += [("" if i else "Evidence", line) for i, line in enumerate(verdict.evidence)]
    rows += [("Contradiction", plain(line, "yellow")) for line in verdict.contradictions]
    if verdict.fits is not None:
        answer = Text("fits: ", "green") if verdict.fits else Text("does not fit: ", "bold red")
        rows.append(("Model", Text.assemble(answer, plain(verdict.fit_detail))))
    rows += [(label.capitalize(), value) for label, value in verdict.details.items()]
    out.show(facts(rows))
    out.json(verdict)
    if verdict.next_command is None:  # The model does not fit the data.
        raise typer.Exit(1)
    out.next(verdict.next_command)
