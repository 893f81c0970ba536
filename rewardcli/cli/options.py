"""Flags that mean the same in every command."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rewardcli.errors import ConfigurationError

if TYPE_CHECKING:
    from rewardcli.tokenization.detection import TokenizerChoice


def choice(*flags: str, among: Iterable[str], help: str, **settings: Any) -> Any:
    """Make an option that takes one of a few words in any letter case, with tab completion."""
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
    """Turn repeated `--tokenizer-option KEY=VALUE` flags into a dict."""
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

    return TokenizerChoice.of(name, meta_path, path, parse_options(options))


_TOKENIZER = "Tokenizer"
_TEXT = "Reading text"
_ROWS = "Documents, answers and chat"
SAMPLES, MACHINE, SERVER, SAVED = "Samples", "Machine", "Server", "Saved flags"

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing result.")]
OutputDir = Annotated[
    Path, typer.Option("--output-dir", metavar="DIR", help="Write the result to this folder.")
]
TensorBoard = Annotated[
    Path | None,
    typer.Option(
        "--tensorboard",
        metavar="DIR",
        help="Also log each step to this folder for TensorBoard. It needs the tensorboard extra.",
    ),
]
HtmlPage = Annotated[
    Path | None,
    typer.Option(
        "--html", metavar="FILE", help="Also write the report as a self-contained web page."
    ),
]
Seed = Annotated[
    int, typer.Option("--seed", metavar="N", help="Seed every random choice with this number.")
]
Threads = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="Use this many CPU threads.")
]
Device = Annotated[
    str,
    typer.Option(
        "--device",
        metavar="NAME",
        autocompletion=lambda: ["auto", "cpu", "cuda", "mps"],
        help="Run the model on this device: auto, cpu, cuda, cuda:N or mps.",
    ),
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        "--model-path",
        metavar="MODEL",
        help="The base model. Give a checkpoint, a model folder or a Hugging Face Hub name.",
    ),
]
NewTokens = Annotated[
    int | None,
    typer.Option(
        "--max-tokens",
        metavar="N",
        help="Continue each prompt by at most this many of the base model's tokens."
        " The default is 64, or 128 for answers, within three quarters of the context;"
        " a very small validation split lowers it.",
        rich_help_panel=SAMPLES,
    ),
]
Temperature = Annotated[
    float,
    typer.Option(
        "--temperature",
        metavar="T",
        help="Sample at this temperature. 0 always takes the likeliest token.",
        rich_help_panel=SAMPLES,
    ),
]
TopK = Annotated[
    int | None,
    typer.Option(
        "--top-k",
        metavar="K",
        help="Sample only from the K likeliest tokens.",
        rich_help_panel=SAMPLES,
    ),
]
TopP = Annotated[
    float | None,
    typer.Option(
        "--top-p",
        metavar="P",
        help="Sample only from the likeliest tokens whose probabilities add up to P.",
        rich_help_panel=SAMPLES,
    ),
]
Bos = Annotated[
    bool | None,
    typer.Option(
        "--bos/--no-bos",
        help="Let the model see its BOS token before each sample. The token is not stored."
        " By default, it does if its tokenizer adds one, as Llama's and Gemma's do.",
        rich_help_panel=SAMPLES,
    ),
]
Precision = Annotated[
    str,
    choice(
        "--precision",
        among=["auto", "float32", "bfloat16", "float16"],
        help="Run the model in this precision."
        " auto is bfloat16 on a CUDA device that supports it, and float32 elsewhere."
        " With auto, prepare may keep the KV cache in float16 on the CPU.",
        rich_help_panel=MACHINE,
    ),
]
Kernel = Annotated[
    str,
    choice(
        "--kernel",
        among=["auto", "compiled", "torch"],
        help="Sample with our compiled CPU kernels or with torch."
        " auto uses the compiled ones on the CPU, except for small jobs.",
        rich_help_panel=MACHINE,
    ),
]
TrainSplit = Annotated[
    float,
    typer.Option(
        metavar="SHARE",
        help="Put this share of the corpus in the training split, unless it is already split.",
    ),
]
PerDocument = Annotated[
    bool,
    typer.Option(
        "--per-document",
        help="Keep each sample within one document, and stop sampling at end-of-text.",
        rich_help_panel=_ROWS,
    ),
]
PromptField = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Take each record's prompt from this field. Chat records need no flag.",
        rich_help_panel=_ROWS,
    ),
]
AnswerField = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Take each record's answer from this field.", rich_help_panel=_ROWS
    ),
]
ChatTemplate = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="Write prompts and answers with this Jinja template. 'model' is the model's own,"
        " which is the default where it has one, and 'none' joins them as plain text.",
        rich_help_panel=_ROWS,
    ),
]
Tokenization = Annotated[
    str,
    typer.Option(
        "--tokenization",
        metavar="NAME",
        autocompletion=_tokenizer_names,
        help="Use this kind of tokenizer: char, bpe, hf, ids or another registered one."
        " auto detects it.",
        rich_help_panel=_TOKENIZER,
    ),
]
MetaPath = Annotated[
    Path | None,
    typer.Option(
        "--meta-path",
        metavar="FILE",
        help="Read the tokenizer from this meta.pkl or meta.json."
        " The default is the one beside the data.",
        rich_help_panel=_TOKENIZER,
    ),
]
TokenizerPath = Annotated[
    str | None,
    typer.Option(
        "--tokenizer-path",
        metavar="PATH",
        help="Load the tokenizer from this folder or Hugging Face Hub name.",
        rich_help_panel=_TOKENIZER,
    ),
]
TokenizerOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--tokenizer-option",
        metavar="KEY=VALUE",
        help="Pass an option to the tokenizer. Repeat the flag to pass several.",
        rich_help_panel=_TOKENIZER,
    ),
]
Dtype = Annotated[
    str | None,
    choice(
        "--dtype",
        among=["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"],
        help="Read token files as this integer type if they do not record one."
        " The default is uint16.",
    ),
]
Encoding = Annotated[
    str,
    typer.Option(
        "--encoding",
        metavar="NAME",
        help="Read text files in this character encoding.",
        rich_help_panel=_TEXT,
    ),
]
TextField = Annotated[
    str,
    typer.Option(
        "--text-field",
        metavar="KEY",
        help="Take the text from this field of each record.",
        rich_help_panel=_TEXT,
    ),
]
AllowSpecial = Annotated[
    bool,
    typer.Option(
        "--allow-special",
        help="Encode text such as <|endoftext|> as the special token that it names.",
        rich_help_panel=_TEXT,
    ),
]
Server = Annotated[
    list[str] | None,
    typer.Option(
        "--server",
        metavar="URL",
        help="Sample on this vLLM, SGLang or llama.cpp server. --model then gives only the"
        " tokenizer. Repeat the flag for more servers. Any API key is read from"
        " REWARDCLI_SERVER_KEY.",
        rich_help_panel=SERVER,
    ),
]
ServerConcurrency = Annotated[
    int | None,
    typer.Option(
        "--server-concurrency",
        metavar="N",
        help="Send each server at most this many requests at once. The default is 128, or twice"
        " the slots of a llama.cpp server.",
        rich_help_panel=SERVER,
    ),
]
ServerTimeout = Annotated[
    float | None,
    typer.Option(
        "--server-timeout",
        metavar="SECONDS",
        help="Wait this long for a reply, and for failing servers to recover. The default is 600.",
        rich_help_panel=SERVER,
    ),
]
