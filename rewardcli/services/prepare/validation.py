"""Finds everything that is wrong with a configuration, before any large file is read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path

from rewardcli import hub
from rewardcli.corpus.layout import Corpus, TextCorpus, TokenCorpus, corpus_at, expand, shards_of
from rewardcli.corpus.records.record import folded
from rewardcli.corpus.rows.load import MODEL_TEMPLATE, NO_TEMPLATE
from rewardcli.corpus.text import TextOptions
from rewardcli.errors import ConfigurationError, InputError
from rewardcli.generation.server.client import base_url
from rewardcli.services.prepare.config import (
    RewardDataConfig,
    changed,
    choice_of,
    flag_of,
    parse_size,
    text_options_of,
)
from rewardcli.tokenization.registry import tokenizer_class

_WORDS = {
    "input_mode": (None, "text", "binary"),
    "dtype": (None, "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"),
    "precision": ("auto", "float32", "bfloat16", "float16"),
    "kernel": ("auto", "compiled", "torch"),
}
_SMALLEST = {"samples_per_chunk": 1, "block_size": 2, "max_blocks": 1, "top_k": 1, "threads": 1}
_MOST_SAMPLES_PER_CHUNK = 100_000
_MOST_REQUESTS, _LONGEST_TIMEOUT = 1024, 86_400


@dataclass(frozen=True)
class Problem:
    message: str
    fix: str
    is_usage: bool = True
    """False when the flag is sound but the file that it names is not there."""


@dataclass(frozen=True)
class Validation:
    problems: tuple[Problem, ...]
    warnings: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems


class ConfigurationValidator:
    def validate(self, config: RewardDataConfig) -> Validation:
        """Returns every problem with its fix, and warnings about flags that have no effect."""
        problems = [*_bad_values(config), *_bad_paths(config)]
        corpus = None
        if not problems:
            try:
                corpus = given_corpus(config)
            except InputError as error:
                problems.append(
                    Problem(error.message, " ".join(error.hints or ["Check --data."]), False)
                )
        warnings = [
            *_flags_with_no_effect(config),
            *(corpus_warnings(config, corpus) if corpus else ()),
        ]
        return Validation(tuple(problems), tuple(warnings))

    def validate_config(self, config: RewardDataConfig) -> bool:
        """Whether the configuration has no problem."""
        return self.validate(config).ok

    def check(self, config: RewardDataConfig) -> tuple[str, ...]:
        """Returns the warnings, or raises one error that lists every problem."""
        result = self.validate(config)
        if result.ok:
            return result.warnings
        problems = result.problems
        kind = ConfigurationError if any(p.is_usage for p in problems) else InputError
        if len(problems) == 1:
            raise kind(problems[0].message, problems[0].fix)
        lines = [f"  {i}. {problem.message}" for i, problem in enumerate(problems, 1)]
        fixes = [f"{i}. {problem.fix}" for i, problem in enumerate(problems, 1)]
        raise kind("\n".join([f"{len(problems)} problems:", *lines]), *fixes)


def given_corpus(config: RewardDataConfig) -> Corpus | None:
    """The corpus that the flags name, or None if they leave it to be discovered."""
    if config.train_bin and config.val_bin:
        return TokenCorpus(shards_of(config.train_bin), shards_of(config.val_bin))
    if config.data_path:
        return corpus_at(config.data_path, config.input_mode == "text", text_options_of(config))
    return None


def _bad_values(config: RewardDataConfig) -> Iterator[Problem]:
    def problem(name: str, fix: str) -> Problem:
        return Problem(f"{flag_of(name)} cannot be {getattr(config, name)!r}.", fix)

    def within(value: object, low: float, high: float) -> bool:
        return isinstance(value, Real) and low <= float(value) <= high and math.isfinite(value)

    for name, words in _WORDS.items():
        if getattr(config, name) not in words:
            yield problem(name, f"Use one of: {', '.join(filter(None, words))}.")
    for name, smallest in _SMALLEST.items():
        value = getattr(config, name)
        is_unset = value is None and name != "samples_per_chunk"
        if not (is_unset or (isinstance(value, Integral) and int(value) >= smallest)):
            yield problem(name, f"Give a whole number from {smallest} up, or leave it out.")
    if within(config.samples_per_chunk, _MOST_SAMPLES_PER_CHUNK + 1, math.inf):
        yield problem("samples_per_chunk", f"The limit is {_MOST_SAMPLES_PER_CHUNK:,}.")
    if not isinstance(config.seed, Integral):
        yield problem("seed", "Give a whole number.")
    if not within(config.temperature, 0, math.inf):
        yield problem("temperature", "Give a finite number from 0 (greedy) up; 1 is the default.")
    if not within(config.train_split, 0, 1) or config.train_split in (0, 1):
        yield problem("train_split", "Give a share between 0 and 1, such as 0.9.")
    if config.top_p is not None and not (within(config.top_p, 0, 1) and config.top_p):
        yield problem("top_p", "Give a share above 0 and up to 1, such as 0.95.")
    if config.memory is not None and not parse_size(config.memory):
        yield problem("memory", "Give a size with its unit, such as 4GB or 512MB.")
    kind, _, index = str(config.device).partition(":")
    if kind not in ("auto", "cpu", "cuda", "mps") or not (index or "0").isdecimal():
        yield problem("device", "Use auto, cpu, cuda, cuda:N or mps.")
    if bool(config.train_bin) != bool(config.val_bin):
        given, lacking = ("train", "val") if config.train_bin else ("val", "train")
        yield Problem(
            f"--{given}-bin is given without --{lacking}-bin.",
            "Give both, or give one token file with --data to have it cut by --train-split.",
        )
    most, seconds = config.server_concurrency, config.server_timeout
    if most is not None and not (isinstance(most, Integral) and within(most, 1, _MOST_REQUESTS)):
        yield problem("server_concurrency", f"Give a whole number from 1 to {_MOST_REQUESTS}.")
    if seconds is not None and not (within(seconds, 0, _LONGEST_TIMEOUT) and seconds):
        yield problem("server_timeout", f"Give seconds, above 0 and up to {_LONGEST_TIMEOUT}.")
    try:
        for url in config.server:
            base_url(str(url))
    except ConfigurationError as error:
        yield Problem(error.message, error.hints[0])
    yield from _conflicting_rows(config)
    try:
        TextOptions(encoding=config.encoding)
    except ConfigurationError as error:
        yield Problem(error.message, error.hints[0])
    try:
        if config.tokenization != "auto":
            tokenizer_class(config.tokenization)
    except ConfigurationError as error:
        yield Problem(error.message, error.hints[0])


def _conflicting_rows(config: RewardDataConfig) -> Iterator[Problem]:
    if bool(config.prompt_field) != bool(config.answer_field):
        given, lacking = ("prompt", "answer") if config.prompt_field else ("answer", "prompt")
        yield Problem(f"--{given}-field is given without --{lacking}-field.", "Give both.")
    elif config.prompt_field and folded(config.prompt_field) == folded(config.answer_field or ""):
        yield Problem("--prompt-field and --answer-field name the same field.", "Name two fields.")
    elif config.per_document and (config.prompt_field or config.chat_template):
        flag = "--prompt-field" if config.prompt_field else "--chat-template"
        yield Problem(
            f"--per-document and {flag} ask for different kinds of rows.", "Give only one of them."
        )


def _bad_paths(config: RewardDataConfig) -> Iterator[Problem]:
    def missing(name: str, fix: str, what: str = "does not exist") -> Problem:
        return Problem(f"{flag_of(name)} {getattr(config, name)} {what}.", fix, is_usage=False)

    for name, kinds in (("model_path", "a checkpoint, a model"), ("tokenizer_path", "a tokenizer")):
        source = getattr(config, name)
        if source and not (Path(source).exists() or hub.is_hub_name(str(source))):
            yield missing(name, f"Give {kinds} folder or a hub name.")
    for name in ("train_bin", "val_bin"):
        if (pattern := getattr(config, name)) and not shards_of(pattern):
            what = "holds no token files" if expand(pattern) else "does not exist"
            yield missing(name, "Give a token file, or a quoted glob that matches some.", what)
    if config.data_path and not config.train_bin and not expand(config.data_path):
        yield missing("data_path", "Give a text or token file, or a folder of them.")
    if config.meta_path and not Path(config.meta_path).is_file():
        what = "is a pipe" if Path(config.meta_path).is_fifo() else "is not a file"
        yield missing("meta_path", "Give a meta.pkl or meta.json file.", what)
    template = config.chat_template
    if template and template not in (MODEL_TEMPLATE, NO_TEMPLATE) and not Path(template).is_file():
        fix = f"Give a Jinja file, {MODEL_TEMPLATE} or {NO_TEMPLATE}."
        yield missing("chat_template", fix, "is not a file")
    output = Path(config.output_dir)
    if not next(path for path in (output, *output.absolute().parents) if path.exists()).is_dir():
        yield missing("output_dir", "Give a folder, new or existing.", "is, or is under, a file")


def _flags_with_no_effect(config: RewardDataConfig) -> Iterator[str]:
    given = changed(config)
    if config.temperature == 0:
        for name in sorted(given.keys() & {"top_k", "top_p"}):
            yield f"{flag_of(name)} has no effect at --temperature 0, which is greedy."
    if not config.server:
        for name in sorted(given.keys() & {"server_concurrency", "server_timeout"}):
            yield f"{flag_of(name)} has no effect without --server."
    if config.train_bin and config.val_bin and config.data_path:
        yield "--data is ignored: --train-bin and --val-bin win over it."
    if "text_field" in given and config.prompt_field:
        yield "--text-field has no effect on prompts and answers."
    if choice_of(config).may_ignore_meta:
        yield f"--meta-path has no effect unless it names the {config.tokenization} tokenizer."


def corpus_warnings(config: RewardDataConfig, corpus: Corpus) -> Iterator[str]:
    yield from corpus.warnings
    is_text = isinstance(corpus, TextCorpus)
    mode, kind = ("text", "text") if is_text else ("binary", "token files")
    if config.input_mode not in (None, mode):
        yield f"--mode {config.input_mode} does not match {corpus}; using --mode {mode}."
    given = changed(config)
    for name in ["dtype"] if is_text else ["encoding", "text_field", "allow_special"]:
        if name in given:
            yield f"{flag_of(name)} has no effect on {kind}."
    if corpus.val and "train_split" in given:
        yield "--train-split has no effect: the files already name their splits."
