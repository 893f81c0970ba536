"""The groups of options that commands share. A command's class mixes in those that it takes."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from rewardcli.files import StrPath
from rewardcli.flags import (
    CORPUS,
    MACHINE,
    ROWS,
    SAMPLES,
    SERVER,
    TEXT,
    TOKENIZER,
    Check,
    Options,
    Problem,
    flag,
    switch,
    whole,
)

MODEL_TEMPLATE, NO_TEMPLATE = "model", "none"  # what --chat-template takes in place of a file


@dataclass(frozen=True, kw_only=True)
class DrawOptions(Options):
    """How one token is drawn. `generation.draw.Sampling` is these with the size of a vocabulary."""

    temperature: float = flag(
        1.0,
        "T",
        "Sample at this temperature. 0 always takes the likeliest token.",
        SAMPLES,
        check=Check(lambda t: 0 <= t < math.inf, "Give a finite number from 0 (greedy) up."),
    )
    top_k: int | None = flag(
        None, "K", "Sample only from the K likeliest tokens.", SAMPLES, check=whole()
    )
    top_p: float | None = flag(
        None,
        "P",
        "Sample only from the likeliest tokens whose probabilities add up to P.",
        SAMPLES,
        check=Check(lambda p: 0 < p <= 1, "Give a share above 0 and up to 1, such as 0.95."),
    )

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def effective_temperature(self) -> float:
        return 0.0 if self.is_greedy else self.temperature

    def drawing(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(DrawOptions)}

    def idle(self) -> Iterator[str]:
        yield from super().idle()
        for name in self.changed() if self.temperature == 0 else ():
            if name in self.drawing() and name != "temperature":
                yield f"{self.flag_of(name)} has no effect at --temperature 0, which is greedy."


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(DrawOptions):
    seed: int = flag(42, "N", "Seed every random choice with this number.", SAMPLES)
    bos: bool | None = flag(
        None,
        "",
        "Give the model its BOS token before each sample, without storing it. This is the default "
        "if its tokenizer adds one, as Llama's and Gemma's do.",
        SAMPLES,
    )


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions(Options):
    tokenization: str = flag(
        "auto",
        "NAME",
        "Use this kind of tokenizer: char, bpe, hf, ids or another registered one. auto detects "
        "it.",
        TOKENIZER,
    )
    meta_path: StrPath | None = flag(
        None,
        "FILE",
        "Read the tokenizer from this meta.pkl or meta.json. The default is the one beside the "
        "data.",
        TOKENIZER,
    )
    tokenizer_path: StrPath | None = flag(
        None,
        "PATH",
        "Load the tokenizer from this folder or Hugging Face Hub name.",
        TOKENIZER,
        as_typed=True,
    )
    tokenizer_options: Mapping[str, Any] | None = flag(
        None,
        "KEY=VALUE",
        "Pass an option to the tokenizer. Repeat the flag to pass several.",
        TOKENIZER,
        names=("--tokenizer-option",),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "tokenizer_options", self.tokenizer_options or {})
        if isinstance(self.tokenization, str):
            object.__setattr__(self, "tokenization", self.tokenization.lower())


def _is_encoding(name: str) -> bool:
    try:
        return bool("a".encode(name))
    except (LookupError, ValueError):
        return False


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(Options):
    encoding: str = flag(
        "utf-8",
        "NAME",
        "Read text files in this character encoding.",
        TEXT,
        check=Check(_is_encoding, "Give a text encoding, such as utf-8, utf-16 or cp1252."),
    )
    text_field: str = flag("text", "KEY", "Take the text from this field of each record.", TEXT)
    allow_special: bool = switch(
        "Encode text such as <|endoftext|> as the special token that it names.", TEXT
    )


@dataclass(frozen=True, kw_only=True)
class RecordOptions(ReadingOptions):
    prompt_field: str | None = flag(
        None, "NAME", "Take each record's prompt from this field. Chat records need no flag.", ROWS
    )
    answer_field: str | None = flag(
        None, "NAME", "Take each record's answer from this field.", ROWS
    )
    chat_template: StrPath | None = flag(
        None,
        "FILE",
        "Write prompts and answers with this Jinja template. 'model' is the model's own, which is "
        "the default where it has one, and 'none' joins them as plain text.",
        ROWS,
        as_typed=True,
    )

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        if bool(self.prompt_field) != bool(self.answer_field):
            given, lacking = ("prompt", "answer") if self.prompt_field else ("answer", "prompt")
            yield Problem(f"--{given}-field is given without --{lacking}-field.", "Give both.")


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(RecordOptions, TokenizerOptions):
    """How to read a corpus. The command declares the field that names it."""

    per_document: bool = switch(
        "Keep each sample within one document, and stop sampling at end-of-text.", ROWS
    )
    train_split: float = flag(
        0.9,
        "SHARE",
        "Put this share of the corpus in the training split, unless it is already split.",
        CORPUS,
        check=Check(lambda share: 0 < share < 1, "Give a share between 0 and 1, such as 0.9."),
    )
    input_mode: str | None = flag(
        None,
        "WORD",
        "Read the corpus as text, or as token files (binary). By default, its files decide.",
        CORPUS,
        names=("--mode", "--input-mode"),
        among=("text", "binary"),
    )
    train_bin: StrPath | None = flag(
        None, "GLOB", "Take the training split from these token files, in place of --data.", CORPUS
    )
    val_bin: StrPath | None = flag(
        None, "GLOB", "Take the validation split from these token files.", CORPUS
    )
    dtype: str | None = flag(
        None,
        "WORD",
        "Read token files as this integer type if they do not record one. The default is uint16.",
        CORPUS,
        among=("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"),
    )

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        if bool(self.train_bin) != bool(self.val_bin):
            given, lacking = ("train", "val") if self.train_bin else ("val", "train")
            yield Problem(
                f"--{given}-bin is given without --{lacking}-bin.",
                "Give both, or give one token file with --data to have it cut by --train-split.",
            )
        if self.per_document and (self.prompt_field or self.chat_template):
            other = "--prompt-field" if self.prompt_field else "--chat-template"
            yield Problem(
                f"--per-document and {other} ask for different kinds of rows.",
                "Give only one of them.",
            )

    def idle(self) -> Iterator[str]:
        yield from super().idle()
        if "text_field" in self.changed() and self.prompt_field:
            yield "--text-field has no effect on prompts and answers."


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    device: str = flag(
        "auto",
        "NAME",
        "Run models on this device: auto, cpu, cuda, cuda:N or mps.",
        MACHINE,
        check=Check(
            re.compile(r"(auto|cpu|cuda|mps)(:\d*)?", re.IGNORECASE).fullmatch,
            "Use auto, cpu, cuda, cuda:N or mps.",
        ),
    )
    threads: int | None = flag(
        None,
        "N",
        "Use this many CPU threads. The default is all cores, divided among any torchrun ranks.",
        MACHINE,
        check=whole(),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.device, str):
            object.__setattr__(self, "device", self.device.lower())


@dataclass(frozen=True, kw_only=True)
class MachineOptions(DeviceOptions):
    precision: str = flag(
        "auto",
        "WORD",
        "Run the model in this precision. auto is bfloat16 on a CUDA device that supports it, and "
        "float32 elsewhere. On the CPU, auto may use int16 products and a float16 KV cache, if a "
        "short test shows that they leave the distribution almost unchanged.",
        MACHINE,
        among=("auto", "float32", "bfloat16", "float16"),
    )
    kernel: str = flag(
        "auto",
        "WORD",
        "Sample with rewardcli's compiled CPU kernels or with torch. auto uses the compiled ones "
        "on the CPU, except for small jobs.",
        MACHINE,
        among=("auto", "compiled", "torch"),
    )


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    server: str | Sequence[str] = flag(
        (),
        "URL",
        "Sample on this vLLM, SGLang or llama.cpp server. --model then gives only the tokenizer. "
        "Repeat the flag for more servers. Any API key is read from REWARDCLI_SERVER_KEY.",
        SERVER,
    )
    server_concurrency: int | None = flag(
        None,
        "N",
        "Send each server at most this many requests at once. The default is 128, or twice the "
        "slots of a llama.cpp server.",
        SERVER,
        check=whole(1, 1024),
    )
    server_timeout: float | None = flag(
        None,
        "SECONDS",
        "Wait this long for a reply, and for failing servers to recover. The default is 600.",
        SERVER,
        check=Check(lambda s: 0 < s <= 86_400, "Give seconds, above 0 and up to 86400."),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        urls = [self.server] if isinstance(self.server, str) else self.server or ()
        object.__setattr__(self, "server", tuple(urls) if isinstance(urls, Iterable) else urls)

    def idle(self) -> Iterator[str]:
        yield from super().idle()
        for name in () if self.server else self.changed():
            if name.startswith("server_"):
                yield f"{self.flag_of(name)} has no effect without --server."
