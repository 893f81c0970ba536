"""The settings of a `prepare` run. `ConfigurationValidator` says what is wrong with them."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

from rewardcli.corpus.text import TextOptions
from rewardcli.errors import as_argument
from rewardcli.files import StrPath
from rewardcli.tokenization.detection import TokenizerChoice

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt])(i?)b?", re.IGNORECASE)
_SHORT_FLAGS = {
    "model_path": "--model",
    "input_mode": "--mode",
    "data_path": "--data",
    "tokenizer_options": "--tokenizer-option",
}


@dataclass(frozen=True)
class RewardDataConfig:
    model_path: StrPath | None = None
    """A checkpoint, a model folder or a hub name. None: discovered in out*/ckpt.pt."""
    _: KW_ONLY
    input_mode: str | None = None
    """Either "text" or "binary". None: from the inputs."""
    data_path: StrPath | None = None
    """A text or token file, a folder of them, or a glob. None: discovered in data/*/."""
    train_bin: StrPath | None = None
    """Token files for train; a glob is allowed. With `val_bin`, they win over `data_path`."""
    val_bin: StrPath | None = None
    tokenization: str = "auto"
    """Or a registered tokenizer name."""
    meta_path: StrPath | None = None
    """A meta.pkl or meta.json. None: the one beside the data."""
    tokenizer_path: StrPath | None = None
    """A tokenizer folder or hub name."""
    tokenizer_options: Mapping[str, Any] = field(default_factory=dict)
    dtype: str | None = None
    """Of token files that record none. None: uint16."""
    encoding: str = "utf-8"
    text_field: str = "text"
    """The field of each record that holds its text."""
    per_document: bool = False
    """Keep each row within one document, in place of blocks."""
    prompt_field: str | None = None
    """With `answer_field`, each record is a prompt and its answer."""
    answer_field: str | None = None
    chat_template: StrPath | None = None
    """A Jinja file, "model" or "none". None: the model's, for chat and for prompts and answers."""
    allow_special: bool = False
    """Encode text such as <|endoftext|> as its special id."""
    output_dir: StrPath = "data/reward_dataset"
    overwrite: bool = False
    """Replace a dataset or unfinished work that does not match this run."""
    dry_run: bool = False
    """Plan and time the job, and write nothing."""
    train_split: float = 0.9
    """The share for train, when the source names no splits."""
    samples_per_chunk: int = 10
    """Samples drawn from each block."""
    block_size: int | None = None
    """None: the model's context, and at most 1024 for a hub model. For documents and answers,
    the length that covers 95% of them."""
    max_blocks: int | None = None
    """A cap for each split; the blocks are spread evenly over it."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 42
    bos: bool | None = None
    """Whether the model sees its BOS token before each sample. None: if its tokenizer adds one."""
    device: str = "auto"
    precision: str = "auto"
    """Or float32, bfloat16 or float16."""
    kernel: str = "auto"
    """Or "compiled" or "torch". Auto compiles for all but small float32 jobs on the CPU."""
    memory: str | None = None
    """For the sampler's cache, such as "4GB". None: 4GB, or 70% of a GPU's free memory."""
    threads: int | None = None
    """None: torch's choice, or under torchrun this rank's share of the cores."""
    server: str | Sequence[str] = ()
    """The URLs of servers that run the model. With any, `model_path` names only its tokenizer."""
    server_concurrency: int | None = None
    """The most requests at once for each URL. None: 128, or twice llama.cpp's slots."""
    server_timeout: float | None = None
    """Seconds to wait for a reply, and for failing servers to recover. None: 600."""

    def __post_init__(self) -> None:
        for name in ("input_mode", "tokenization", "dtype", "device", "precision", "kernel"):
            if isinstance(word := getattr(self, name), str):
                object.__setattr__(self, name, word.lower())
        urls = [self.server] if isinstance(self.server, str) else self.server or ()
        object.__setattr__(self, "server", tuple(urls))


def flag_of(name: str) -> str:
    return _SHORT_FLAGS.get(name, "--" + name.replace("_", "-"))


def changed(config: RewardDataConfig) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    default = RewardDataConfig()
    values = {f.name: getattr(config, f.name) for f in fields(config)}
    return {
        name: value
        for name, value in values.items()
        if value != (usual := getattr(default, name)) and str(value) != str(usual)
    }


def command_of(config: RewardDataConfig) -> str:
    """The command to record with unfinished work. It has POSIX quoting on every platform."""
    return shlex.join(["rewardcli", *map(as_argument, arguments_of(config))])


def arguments_of(config: RewardDataConfig) -> list[object]:
    """The words after `rewardcli` that would run this configuration."""
    words: list[object] = ["prepare"]
    for name, value in changed(config).items():
        if name == "tokenizer_options":
            words += TokenizerChoice(options=value).flags()
        elif name == "server":
            words += [word for url in value for word in ("--server", url)]
        elif value is False:
            words.append(flag_of(f"no_{name}"))
        else:
            words += [flag_of(name)] if value is True else [flag_of(name), value]
    return words


def choice_of(config: RewardDataConfig) -> TokenizerChoice:
    path = config.tokenizer_path or None
    return TokenizerChoice.of(config.tokenization, config.meta_path, path, config.tokenizer_options)


def text_options_of(config: RewardDataConfig) -> TextOptions:
    return TextOptions(
        encoding=config.encoding,
        text_field=config.text_field,
        allow_special=config.allow_special,
        prompt_field=config.prompt_field,
        answer_field=config.answer_field,
    )


def parse_size(text: str) -> int | None:
    """The bytes in "4GB", "512MiB" or "1.5g"; None for anything else, a bare number included."""
    match = _SIZE.fullmatch(str(text).strip())
    if match is None:
        return None
    return int(
        float(match[1]) * (1024 if match[3] else 1000) ** (1 + "kmgt".index(match[2].lower()))
    )
