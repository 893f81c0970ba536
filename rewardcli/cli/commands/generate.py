from pathlib import Path
from typing import Annotated, Any

import typer

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.generate import show_generation
from rewardcli.cli.render.output import Output

_PROMPTS, _STEERING = "Prompts", "Steering"


def _option(metavar: str, help: str, panel: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel)


def generate(
    model: Annotated[
        str,
        typer.Option(
            "--model",
            "--model-path",
            metavar="MODEL",
            help="Sample from this checkpoint, model folder or Hugging Face Hub name.",
        ),
    ],
    prompt: Annotated[
        str | None,
        _option("TEXT", "Continue this text. A chat model answers it instead.", _PROMPTS),
    ] = None,
    prompts: Annotated[
        Path | None,
        _option(
            "FILE",
            "Read a prompt from each line of a text file, or from each record of JSONL, CSV, "
            "Parquet and others. - is standard input.",
            _PROMPTS,
        ),
    ] = None,
    prompt_field: Annotated[
        str | None,
        _option(
            "NAME",
            "Take each record's prompt from this field. Chat records need no flag, and nor do "
            "fields called prompt or text.",
            _PROMPTS,
        ),
    ] = None,
    ids: Annotated[
        bool,
        typer.Option(
            "--ids", help="Read each prompt as a list of token ids.", rich_help_panel=_PROMPTS
        ),
    ] = False,
    system: Annotated[
        str | None,
        _option("TEXT", "Give this system message to each chat that has none.", _PROMPTS),
    ] = None,
    chat_template: Annotated[
        str | None,
        _option(
            "FILE",
            "Write prompts with this Jinja template. 'model' is the model's own, which is the "
            "default where it has one, and 'none' leaves them as plain text.",
            _PROMPTS,
        ),
    ] = None,
    count: Annotated[int, _option("N", "Write this many samples for each prompt.", o.SAMPLES)] = 1,
    max_tokens: Annotated[
        int, _option("N", "Write at most this many new tokens in each sample.", o.SAMPLES)
    ] = 200,
    temperature: o.Temperature = 1.0,
    top_k: o.TopK = None,
    top_p: o.TopP = None,
    seed: o.Seed = 42,
    bos: o.Bos = None,
    ignore_eos: Annotated[
        bool,
        typer.Option(
            "--ignore-eos",
            help="Keep writing after an end-of-text or end-of-turn token.",
            rich_help_panel=o.SAMPLES,
        ),
    ] = False,
    reward: Annotated[
        Path | None,
        _option("DIR", "Steer toward natural text with this folder from `train`.", _STEERING),
    ] = None,
    candidates: Annotated[
        int | None,
        _option(
            "N", "Choose among this many candidates at each step. The default is 8.", _STEERING
        ),
    ] = None,
    candidate_tokens: Annotated[
        int | None,
        _option("N", "Make each candidate this many tokens long. The default is 8.", _STEERING),
    ] = None,
    output: Annotated[
        Path | None,
        _option(
            "FILE",
            "Write the samples to this file, and do not show them. The name chooses JSONL, JSON, "
            "CSV, TSV or Parquet.",
        ),
    ] = None,
    overwrite: o.Overwrite = False,
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    encoding: o.Encoding = "utf-8",
    allow_special: o.AllowSpecial = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    kernel: o.Kernel = "auto",
    threads: o.Threads = None,
    server: o.Server = None,
    server_concurrency: o.ServerConcurrency = None,
    server_timeout: o.ServerTimeout = None,
    as_json: o.Json = False,
) -> None:
    """Sample text from a model, and steer it with a reward.

    With --reward, the model drafts several candidates of a few tokens at each step. One is kept,
    and the more natural the reward finds a candidate, the likelier it is to be that one.
    """
    from rewardcli.services.generate import generate as service

    out = Output(as_json)
    with Bar(out) as bar:
        result = service(
            model,
            prompt,
            prompts=prompts,
            prompt_field=prompt_field,
            ids=ids,
            system=system,
            chat_template=chat_template,
            count=count,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            bos=bos,
            ignore_eos=ignore_eos,
            reward=reward,
            candidates=candidates,
            candidate_tokens=candidate_tokens,
            output=output,
            overwrite=overwrite,
            tokenization=tokenization,
            meta_path=meta_path,
            tokenizer_path=tokenizer_path,
            tokenizer_options=o.parse_options(tokenizer_option),
            encoding=encoding,
            allow_special=allow_special,
            device=device,
            precision=precision,
            kernel=kernel,
            threads=threads,
            server=server or (),
            server_concurrency=server_concurrency,
            server_timeout=server_timeout,
            progress=bar,
        )
    show_generation(out, result)
