"""Flags that mean the same in every command."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rewardcli.errors import ConfigurationError

if TYPE_CHECKING:
    from rewardcli.tokenization.detection import TokenizerChoice


def choice(*flags: str, among: Iterable[str], help: str, **settings: Any) -> Any:
    """An option that takes one of a few words, in any letter case, and completes them."""
    words = list(among)

    def parse(value: str) -> str:
        if value.lower() not in words:
            raise typer.BadParameter(f"{value!r} is not one of {', '.join(words)}.")
        return value.lower()

    return typer.Option(
        *flags,
        parser=parse,
        metavar="WORD",
        autocompletion=lambda: words,
        help=f"{help} One of: {', '.join(words)}.",
        **settings,
    )


def _tokenizer_names() -> list[str]:
    from rewardcli.tokenization.registry import tokenizer_names

    return ["auto", *tokenizer_names()]


def parse_options(pairs: list[str] | None) -> dict[str, str]:
    """Repeated `--tokenizer-option KEY=VALUE` flags as a dict."""
    options = {}
    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise ConfigurationError(f"--tokenizer-option takes KEY=VALUE, not {pair!r}.")
        options[key.strip().replace("-", "_")] = value
    return options


def tokenizer_choice(
    name: str, meta_path: Path | None, path: str | None, options: list[str] | None
) -> "TokenizerChoice":
    from rewardcli.tokenization.detection import TokenizerChoice

    return TokenizerChoice(
        name=name, meta_path=meta_path, path=path, options=parse_options(options)
    )


_TOKENIZER = "Tokenizer"
_TEXT = "Reading text"

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing result.")]
OutputDir = Annotated[Path, typer.Option("--output-dir", metavar="DIR", help="Where to write.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", help="Fixes every random choice.")]
Device = Annotated[
    str,
    typer.Option(
        "--device",
        metavar="NAME",
        autocompletion=lambda: ["auto", "cpu", "cuda", "mps"],
        help="auto, cpu, cuda, cuda:N or mps.",
    ),
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        "--model-path",
        metavar="MODEL",
        help="The base model: a checkpoint, a model folder or a hub name.",
    ),
]
TrainSplit = Annotated[
    float,
    typer.Option(metavar="SHARE", help="The share for train, when the source names no splits."),
]
Tokenization = Annotated[
    str,
    typer.Option(
        "--tokenization",
        metavar="NAME",
        autocompletion=_tokenizer_names,
        help="auto, char, bpe, hf, ids or another registered name.",
        rich_help_panel=_TOKENIZER,
    ),
]
MetaPath = Annotated[
    Path | None,
    typer.Option(
        "--meta-path",
        metavar="FILE",
        help="A meta.pkl or meta.json. Default: the one beside the data.",
        rich_help_panel=_TOKENIZER,
    ),
]
TokenizerPath = Annotated[
    str | None,
    typer.Option(
        "--tokenizer-path",
        metavar="PATH",
        help="A local tokenizer folder or a hub name.",
        rich_help_panel=_TOKENIZER,
    ),
]
TokenizerOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--tokenizer-option",
        metavar="KEY=VALUE",
        help="An option of the tokenizer. Repeatable.",
        rich_help_panel=_TOKENIZER,
    ),
]
Dtype = Annotated[
    str | None,
    choice(
        "--dtype",
        among=["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"],
        help="The id type of token files that record none. Default: uint16.",
    ),
]
Encoding = Annotated[
    str,
    typer.Option("--encoding", metavar="NAME", help="Of text files.", rich_help_panel=_TEXT),
]
TextField = Annotated[
    str,
    typer.Option(
        "--text-field", metavar="KEY", help="Holds the text in JSONL.", rich_help_panel=_TEXT
    ),
]
AllowSpecial = Annotated[
    bool,
    typer.Option(
        "--allow-special",
        help="Encode text such as <|endoftext|> as its special id.",
        rich_help_panel=_TEXT,
    ),
]
