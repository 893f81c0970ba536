from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output
from rewardcli.cli.render.prepare import outcome, show_plan
from rewardcli.errors import command
from rewardcli.torchrun import is_one_of_several

if TYPE_CHECKING:
    from rewardcli.services.prepare.config import RewardDataConfig
    from rewardcli.services.prepare.repeat import Original
    from rewardcli.services.prepare.report import Report


def _option(*flags: str, metavar: str, help: str, panel: str | None = None) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, rich_help_panel=panel)


def prepare(
    ctx: typer.Context,
    model: o.Model = None,
    data: Annotated[
        Path | None,
        _option(
            "--data",
            "--data-path",
            metavar="PATH",
            help="The corpus. Give text, records, a token file or a folder of them.",
        ),
    ] = None,
    mode: Annotated[
        str | None,
        o.choice(
            "--mode",
            "--input-mode",
            among=["text", "binary"],
            help="Read the corpus as text or as token files. By default, the inputs decide.",
        ),
    ] = None,
    train_bin: Annotated[
        Path | None,
        _option(
            metavar="GLOB",
            help="Take the training split from these token files, in place of --data.",
        ),
    ] = None,
    val_bin: Annotated[
        Path | None,
        _option(metavar="GLOB", help="Take the validation split from these token files."),
    ] = None,
    dtype: o.Dtype = None,
    train_split: o.TrainSplit = 0.9,
    output_dir: o.OutputDir = Path("data/reward_dataset"),
    overwrite: o.Overwrite = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Show the plan and estimate how long it would take. Write nothing."
        ),
    ] = False,
    from_dataset: Annotated[
        Path | None,
        _option(
            "--from",
            metavar="DATASET",
            help="Make this dataset again from its manifest. Any other flag is taken as a change.",
            panel=o.SAVED,
        ),
    ] = None,
    per_document: o.PerDocument = False,
    prompt_field: o.PromptField = None,
    answer_field: o.AnswerField = None,
    chat_template: o.ChatTemplate = None,
    samples_per_chunk: Annotated[
        int,
        _option(
            metavar="N",
            help="Make this many samples from each block, document or answer.",
            panel=o.SAMPLES,
        ),
    ] = 10,
    block_size: Annotated[
        int | None,
        _option(
            metavar="N",
            help="Make samples this many tokens long. The default is the model's context length or,"
            " for documents and answers, the length that covers 95% of them.",
            panel=o.SAMPLES,
        ),
    ] = None,
    max_blocks: Annotated[
        int | None,
        _option(
            metavar="N",
            help="Use at most this many blocks or rows of each split, spread evenly over it.",
            panel=o.SAMPLES,
        ),
    ] = None,
    temperature: o.Temperature = 1.0,
    top_k: o.TopK = None,
    top_p: o.TopP = None,
    seed: o.Seed = 42,
    bos: o.Bos = None,
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    encoding: o.Encoding = "utf-8",
    text_field: o.TextField = "text",
    allow_special: o.AllowSpecial = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    kernel: o.Kernel = "auto",
    memory: Annotated[
        str | None,
        _option(
            metavar="SIZE",
            help="Size each batch to fit its KV cache in this much memory."
            " The default is 4GB, or 70% of a GPU's free memory.",
            panel=o.MACHINE,
        ),
    ] = None,
    threads: Annotated[
        int | None,
        _option(
            metavar="N",
            help="Use this many CPU threads. By default, the ranks share all the cores.",
            panel=o.MACHINE,
        ),
    ] = None,
    server: o.Server = None,
    server_concurrency: o.ServerConcurrency = None,
    server_timeout: o.ServerTimeout = None,
    as_json: o.Json = False,
) -> None:
    """Write a reward dataset from a corpus and a base model.

    In a nanoGPT checkout, the model and the data are found for you. You can safely kill the
    job, because the same command continues where it stopped.
    """
    from rewardcli.services.prepare.config import RewardDataConfig

    config = RewardDataConfig(
        model,
        input_mode=mode,
        data_path=data,
        train_bin=train_bin,
        val_bin=val_bin,
        tokenization=tokenization,
        meta_path=meta_path,
        tokenizer_path=tokenizer_path,
        tokenizer_options=o.parse_options(tokenizer_option),
        dtype=dtype,
        encoding=encoding,
        text_field=text_field,
        per_document=per_document,
        prompt_field=prompt_field,
        answer_field=answer_field,
        chat_template=chat_template,
        allow_special=allow_special,
        output_dir=output_dir,
        overwrite=overwrite,
        dry_run=dry_run,
        train_split=train_split,
        samples_per_chunk=samples_per_chunk,
        block_size=block_size,
        max_blocks=max_blocks,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        bos=bos,
        device=device,
        precision=precision,
        kernel=kernel,
        memory=memory,
        threads=threads,
        server=server or (),
        server_concurrency=server_concurrency,
        server_timeout=server_timeout,
    )
    out = Output(as_json)
    if from_dataset:
        from rewardcli.services.prepare.repeat import open_original

        original = open_original(from_dataset, config, ctx.meta["saved"].chosen)
        with original.named_in_errors():
            report = run_and_show(original.config, out, original)
        config = original.config_for(report.repeats) if report.repeats else config
    else:
        report = run_and_show(config, out)
    if report.rank == 0:
        from rewardcli.services.prepare.config import arguments_of

        out.json(report)
        real_run = command(*arguments_of(replace(config, dry_run=False)))
        out.next(real_run if dry_run else command("inspect", report.output_dir))


def run_and_show(
    config: "RewardDataConfig", out: Output, original: "Original | None" = None
) -> "Report":
    from rewardcli.services.prepare.validation import ConfigurationValidator

    # Check the flags before the slow import of torch. Under torchrun the service checks them
    # later, because a rank that failed before joining the others would leave them waiting.
    if not is_one_of_several():
        ConfigurationValidator().check(config)
    from rewardcli.services.prepare.run import prepare as service
    from rewardcli.services.prepare.run import repeat

    shown: list[str] = []
    with Bar(out) as bar:

        def on_plan(plan: "Report") -> None:
            bar.clear()
            show_plan(out, config, plan)
            shown.extend([*plan.warnings, *plan.notes])

        if original:
            report = repeat(original, progress=bar, on_plan=on_plan)
        else:
            report = service(config, progress=bar, on_plan=on_plan)
    if report.rank == 0:
        # An up-to-date dataset shows no plan, and loading the model may add a note.
        warnings = [text for text in report.warnings if text not in shown]
        out.remarks(warnings, [text for text in report.notes if text not in shown])
        out.show(outcome(report))
    return report
