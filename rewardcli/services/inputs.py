"""Checks a command's options, and opens its models, its corpus and their tokenizer, each once."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewardcli import hub
from rewardcli.corpus import load
from rewardcli.corpus.layout import Corpus, TextCorpus, TokenCorpus, corpus_at, expand, shards_of
from rewardcli.corpus.records.record import TextOptions, folded
from rewardcli.errors import ConfigurationError
from rewardcli.files import StrPath
from rewardcli.flags import Options, Problem, flags_of, refuse
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import evidence_of, open_base_model
from rewardcli.options import (
    MODEL_TEMPLATE,
    NO_TEMPLATE,
    CorpusOptions,
    RecordOptions,
    ServerOptions,
    TokenizerOptions,
)
from rewardcli.progress import Progress, silent
from rewardcli.tokenization.detection import TokenizerChoice
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.registry import tokenizer_class

if TYPE_CHECKING:
    from rewardcli.corpus.rows.load import LoadedRows

_PATH_METAVARS = ("MODEL", "PATH", "FILE", "DIR", "GLOB")


def check(options: Options) -> list[str]:
    """Refuses wrong values. Returns a warning for each flag that has no effect."""
    refuse(list(options.problems()))
    names = {name: getattr(options, name, None) for name in ("model", "judge")}
    empty = [f"--{name} is empty, so it has no effect." for name in names if names[name] == ""]
    return [*empty, *options.idle()]  # A shell variable may have been unset.


def check_with_files(
    options: TokenizerOptions, model: StrPath | None = None, data: StrPath | None = None
) -> list[str]:
    """As `check`, for a long job: one error also lists every file that is not there."""
    refuse(list(problems_of(options, model, data)))
    warnings = check(options)
    if data and isinstance(options, CorpusOptions) and options.train_bin and options.val_bin:
        warnings.append("--data is ignored: --train-bin and --val-bin win over it.")
    if choice_of(options).may_ignore_meta:
        kind = options.tokenization
        warnings.append(f"--meta-path has no effect unless it names the {kind} tokenizer.")
    return warnings


def problems_of(
    options: TokenizerOptions, model: StrPath | None, data: StrPath | None
) -> Iterator[Problem]:
    yield from options.problems()
    named = (
        (options.prompt_field, options.answer_field) if isinstance(options, RecordOptions) else ()
    )
    if len(pair := [folded(name) for name in named if name]) > len(set(pair)):
        yield Problem("--prompt-field and --answer-field name the same field.", "Name two fields.")
    try:
        if options.tokenization != "auto":
            tokenizer_class(options.tokenization)
    except ConfigurationError as error:
        yield Problem(error.message, error.hints[0])
    for url in options.server if isinstance(options, ServerOptions) else ():
        from rewardcli.generation.server.client import base_url

        try:
            base_url(url)
        except ConfigurationError as error:
            yield Problem(error.message, error.hints[0])
    for flag, value, what, fix in _missing(options, model, data):
        yield Problem(f"{flag} {value} {what}.", fix, is_usage=False)


def _missing(
    options: TokenizerOptions, model: StrPath | None, data: StrPath | None
) -> Iterator[tuple[str, StrPath, str, str]]:
    """Each flag that names no file, its value, what is wrong, and the fix."""
    absent = "does not exist"
    for flag, name, kinds in (
        ("--model", model, "a checkpoint, a model"),
        ("--tokenizer-path", options.tokenizer_path, "a tokenizer"),
    ):
        if name and not (Path(name).exists() or hub.is_hub_name(str(name))):
            yield flag, name, absent, f"Give {kinds} folder or a hub name."
    if isinstance(options, CorpusOptions):
        for flag, pattern in (("--train-bin", options.train_bin), ("--val-bin", options.val_bin)):
            if pattern and not shards_of(pattern):
                what = "holds no token files" if expand(pattern) else absent
                yield flag, pattern, what, "Give a token file, or a quoted glob that matches some."
        if data and not options.train_bin and not expand(data):
            yield "--data", data, absent, "Give a text or token file, or a folder of them."
    if (meta := options.meta_path) and not Path(meta).is_file():
        what = "is a pipe" if Path(meta).is_fifo() else "is not a file"
        yield "--meta-path", meta, what, "Give a meta.pkl or meta.json file."
    template = getattr(options, "chat_template", None)
    if template and template not in (MODEL_TEMPLATE, NO_TEMPLATE) and not Path(template).is_file():
        fix = f"Give a Jinja file, {MODEL_TEMPLATE} or {NO_TEMPLATE}."
        yield "--chat-template", template, "is not a file", fix


def named_files(options: Options) -> list[StrPath]:
    """All that the options name to be read, so that no output replaces any of it."""
    values = [
        getattr(options, one.name)
        for one, flag in flags_of(options)
        if (flag.is_argument or flag.metavar in _PATH_METAVARS)
        and not one.name.startswith("output")
    ]
    names = [name for v in values for name in (v if isinstance(v, list | tuple) else [v]) if name]
    return [path for name in names for path in expand(name) or [name]]


def choice_of(options: TokenizerOptions) -> TokenizerChoice:
    return TokenizerChoice(
        name=options.tokenization,
        meta_path=Path(options.meta_path) if options.meta_path else None,
        path=os.fspath(options.tokenizer_path) if options.tokenizer_path else None,
        options=options.tokenizer_options or {},
    )


def as_text(value: Any) -> str:
    """A tokenizer's option, as `--tokenizer-option` takes it."""
    return json.dumps(value) if isinstance(value, list | tuple | dict) else str(value)


def tokenizer_flags(info: TokenizationInfo, beside: Sequence[Path] = ()) -> dict[str, Any]:
    """The settings that name this tokenizer. A meta file `beside` these files needs no naming."""
    options = {key: value for key, value in info.options.items() if value is not None}
    path = options.pop("path", None)
    if info.meta_path is None:
        flags = {"tokenization": info.method, "tokenizer_path": path and str(path)}
    else:
        options.pop("vocabulary", None)  # The meta file holds it.
        is_beside = Path(info.meta_path).parent in [path.parent for path in beside]
        flags = {"meta_path": None if is_beside else info.meta_path}
    return flags | {"tokenizer_options": {key: as_text(value) for key, value in options.items()}}


def text_options_of(options: Options) -> TextOptions:
    """A command that lacks one of these flags gets its default."""
    names = vars(TextOptions()).keys() & vars(options).keys()
    return TextOptions(**{name: getattr(options, name) for name in names})


def open_model(
    name: StrPath,
    *,
    bos: bool | None = None,
    served: ServerOptions | None = None,
    revision: str | None = None,
    progress: Progress = silent,
) -> LanguageModel:
    """A base model, a rival or a judge. If `served` has URLs, it runs on those servers."""
    if served and served.server:
        from rewardcli.generation.server.model import open_served_model
        from rewardcli.generation.server.pool import Pool

        most, seconds = served.server_concurrency, served.server_timeout
        pool = Pool(served.server, concurrency=most, timeout=seconds, progress=progress)
        model: LanguageModel = open_served_model(name, pool, revision)
    else:
        model = open_base_model(name, revision)
    if bos is not None:
        model.choose_bos(bos)
    return model


def given_corpus(data: StrPath | None, options: CorpusOptions) -> Corpus | None:
    """The corpus that the flags name, or None if they leave it to be discovered."""
    if options.train_bin and options.val_bin:
        return TokenCorpus(shards_of(options.train_bin), shards_of(options.val_bin))
    return corpus_at(data, options.input_mode == "text", text_options_of(options)) if data else None


def corpus_warnings(options: CorpusOptions, corpus: Corpus) -> Iterator[str]:
    yield from corpus.warnings
    is_text = isinstance(corpus, TextCorpus)
    mode, kind = ("text", "text") if is_text else ("binary", "token files")
    if options.input_mode not in (None, mode):
        yield f"--mode {options.input_mode} does not match {corpus}; using --mode {mode}."
    given = options.changed()
    for name in ["dtype"] if is_text else ["encoding", "text_field", "allow_special"]:
        if name in given:
            yield f"{options.flag_of(name)} has no effect on {kind}."
    if corpus.val and "train_split" in given:
        yield "--train-split has no effect: the files already name their splits."


def reading_of(options: CorpusOptions) -> load.Reading:
    return load.Reading(
        choice=choice_of(options),
        text=text_options_of(options),
        dtype=options.dtype,
        train_split=options.train_split,
    )


def load_for(
    models: Sequence[LanguageModel],
    corpus: Corpus,
    options: CorpusOptions,
    progress: Progress,
    *,
    block_size: int | None,
    bos: bool | None,
    splits_by_prompt: bool = True,
    end_ids: Sequence[int] = (),
) -> "LoadedRows | load.LoadedCorpus":
    """The corpus in the first model's ids: as a stream, or as rows that every model can read.

    A chat template writes BOS where a model needs it, so for chat this turns off the hidden one.
    """
    from rewardcli.corpus.rows.load import RowOptions, load_rows  # `detect` starts sooner without

    for model in models:
        if model.context and block_size and block_size > model.context:
            raise ConfigurationError(
                f"--block-size {block_size} is over the context of {model.name}, {model.context}.",
                *filter(None, [model.context_note]),
                f"Use --block-size {model.context} or less.",
            )
    reading, to_fit = reading_of(options), load.ModelToFit(models[0].name, evidence_of(models[0]))
    row_options = RowOptions(
        longest=min(model.context or model.default_block_size for model in models),
        block_size=block_size,
        per_document=options.per_document,
        chat_template=None if options.chat_template is None else str(options.chat_template),
        splits_by_prompt=splits_by_prompt,
        end_ids=tuple(end_ids),
    )
    rows = load_rows(corpus, reading, row_options, to_fit, progress)
    if rows and rows.kind == "chat" and bos is None:
        for model in models:
            model.choose_bos(False)
    return rows or load.load_corpus(corpus, reading, to_fit, progress)
