from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output, facts, plain
from rewardcli.errors import command
from rewardcli.torchrun import is_one_of_several
from rewardcli.units import duration, size

if TYPE_CHECKING:
    from rewardcli.services.prepare.config import RewardDataConfig
    from rewardcli.services.prepare.report import Report

_SAMPLES, _MACHINE = "Samples", "Machine"
_HUGE_TOKENS = 10**9


def _option(*flags: str, metavar: str, help: str, panel: str | None = None) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, rich_help_panel=panel)


def prepare(
    model: o.Model = None,
    data: Annotated[
        Path | None,
        _option("--data", "--data-path", metavar="PATH", help="A text or token file, or a folder."),
    ] = None,
    mode: Annotated[
        str | None,
        o.choice(
            "--mode", "--input-mode", among=["text", "binary"], help="Default: from the inputs."
        ),
    ] = None,
    train_bin: Annotated[
        Path | None, _option(metavar="GLOB", help="Token files for train; they win over --data.")
    ] = None,
    val_bin: Annotated[Path | None, _option(metavar="GLOB", help="Token files for val.")] = None,
    dtype: o.Dtype = None,
    train_split: o.TrainSplit = 0.9,
    output_dir: o.OutputDir = Path("data/reward_dataset"),
    overwrite: o.Overwrite = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan and a timed estimate; write nothing.")
    ] = False,
    samples_per_chunk: Annotated[
        int, _option(metavar="N", help="Samples from each block.", panel=_SAMPLES)
    ] = 10,
    block_size: Annotated[
        int | None,
        _option(
            metavar="N", help="Tokens in a sample. Default: the model's context.", panel=_SAMPLES
        ),
    ] = None,
    max_blocks: Annotated[
        int | None,
        _option(metavar="N", help="A cap for each split, spread evenly over it.", panel=_SAMPLES),
    ] = None,
    temperature: Annotated[float, _option(metavar="T", help="0 is greedy.", panel=_SAMPLES)] = 1.0,
    top_k: Annotated[
        int | None, _option(metavar="K", help="Draw from the K likeliest tokens.", panel=_SAMPLES)
    ] = None,
    top_p: Annotated[
        float | None,
        _option(metavar="P", help="Draw from the likeliest that add up to P.", panel=_SAMPLES),
    ] = None,
    seed: o.Seed = 42,
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    encoding: o.Encoding = "utf-8",
    text_field: o.TextField = "text",
    allow_special: o.AllowSpecial = False,
    device: o.Device = "auto",
    precision: Annotated[
        str,
        o.choice(
            "--precision",
            among=["auto", "float32", "bfloat16", "float16"],
            help="auto is bfloat16 where CUDA has it, else float32.",
            rich_help_panel=_MACHINE,
        ),
    ] = "auto",
    kernel: Annotated[
        str,
        o.choice(
            "--kernel",
            among=["auto", "compiled", "torch"],
            help="auto compiles for all but small jobs on the CPU.",
            rich_help_panel=_MACHINE,
        ),
    ] = "auto",
    memory: Annotated[
        str | None,
        _option(metavar="SIZE", help="For the cache. Default: 4GB; half of a GPU.", panel=_MACHINE),
    ] = None,
    threads: Annotated[
        int | None,
        _option(metavar="N", help="Default: all cores, shared among ranks.", panel=_MACHINE),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Write a reward dataset from a corpus and a base model.

    In a nanoGPT checkout, the model and the data are found for you.
    It is safe to kill: the same command continues where it stopped.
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
        device=device,
        precision=precision,
        kernel=kernel,
        memory=memory,
        threads=threads,
    )
    out = Output(as_json)
    report = run_and_show(config, out)
    if report.rank == 0:
        from rewardcli.services.prepare.config import command_of

        out.json(report)
        real_run = command_of(replace(config, dry_run=False))
        out.next(real_run if dry_run else command("inspect", report.output_dir))


def run_and_show(config: "RewardDataConfig", out: Output) -> "Report":
    from rewardcli.services.prepare.validation import ConfigurationValidator

    # A typo should not wait for torch; but a rank must greet the others before it fails.
    if not is_one_of_several():
        ConfigurationValidator().check(config)
    from rewardcli.services.prepare.run import prepare as service

    with Bar(out) as bar:

        def on_plan(plan: "Report") -> None:
            bar.clear()
            _show_plan(out, config, plan)

        report = service(config, progress=bar, on_plan=on_plan)
    if report.rank == 0:
        if report.up_to_date:  # so no plan was shown
            out.remarks(report.warnings, report.notes)
        out.show(_outcome(report))
    return report


def _show_plan(out: Output, config: "RewardDataConfig", plan: "Report") -> None:
    def by_split(counts: dict[str, int]) -> str:
        return " + ".join(f"{count:,} {split}" for split, count in counts.items())

    limits = {"temperature": config.temperature, "top-k": config.top_k, "top-p": config.top_p}
    sampling = [f"{name} {value:.7g}" for name, value in limits.items() if value is not None]
    machine = [plan.device, plan.precision, f"{plan.kernel} kernel"]
    unused = sum(plan.corpus_tokens.values()) - sum(plan.blocks.values()) * plan.block_size
    left_out = f" ({unused:,} tokens left out)" if unused else ""
    rows = {
        "Model": f"{plan.model} ({plan.model_summary})",
        "Corpus": f"{plan.corpus_summary} ({plan.mode} mode)",
        "Tokenizer": f"{plan.tokenization}, {plan.vocab_size:,} ids: {plan.evidence[0]}",
        "Blocks": f"{by_split(plan.blocks)}, of {plan.block_size:,} tokens{left_out}",
        "Samples": f"{by_split(plan.samples)}, {size(plan.bytes)}",
        "Sampling": ", ".join([*sampling, f"seed {config.seed}"]),
        "Machine": ", ".join(machine + [f"{plan.ranks} ranks"] * (plan.ranks > 1)),
    }
    out.show(facts(rows.items()), "")
    out.remarks(plan.warnings, plan.notes)
    total = sum(plan.samples.values())
    if total * plan.block_size // 2 >= _HUGE_TOKENS or plan.bytes >= 10**10:
        out.warn(
            f"This is a huge job: {total:,} samples, {size(plan.bytes)}. --max-blocks makes it "
            "smaller, and --dry-run times it."
        )
    if plan.resumed_samples:
        out.note(f"Resuming: {plan.resumed_samples:,} of {total:,} samples are already done.")


def _outcome(report: "Report") -> Text:
    total = sum(report.samples.values())
    if report.estimated_seconds is not None:
        rate = total * report.block_size / 2 / report.estimated_seconds
        headline = "Dry run: nothing was written."
        time = duration(report.estimated_seconds)
        detail = f"Sampling would take about {time} ({rate:,.0f} tokens/s)."
    elif report.up_to_date:
        headline, detail = f"{report.output_dir} is up to date:", f"{total:,} samples."
    else:
        rate = report.generated_tokens / report.sampling_seconds
        headline = f"Wrote {total:,} samples to {report.output_dir}"
        detail = f"in {duration(report.sampling_seconds)} ({rate:,.0f} tokens/s)."
    return Text.assemble(plain(headline, "bold green"), " ", detail)
