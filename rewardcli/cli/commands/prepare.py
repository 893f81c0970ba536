from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from rewardcli.cli.groups import Json
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output, facts, plain
from rewardcli.errors import command
from rewardcli.flags import SAVED
from rewardcli.services.prepare.config import LONG_JOB, LONG_JOB_HINT, RewardDataConfig
from rewardcli.torchrun import is_one_of_several
from rewardcli.units import duration, size

if TYPE_CHECKING:
    from rewardcli.services.prepare.repeat import Original
    from rewardcli.services.prepare.report import Report

_HUGE_TOKENS = 10**9
_ROW_KINDS = {
    "documents": "within one document",
    "answers": "a prompt and its answer, as plain text",
    "chat": "a conversation up to one of the assistant's answers",
}


def prepare(
    ctx: typer.Context,
    options: RewardDataConfig,
    from_dataset: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="DATASET",
            help="Make this dataset again with its recorded flags. Any that you give win.",
            rich_help_panel=SAVED,
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a reward dataset from a corpus and a base model.

    The corpus is cut into blocks, or read as documents or answers. Each sample keeps one of them
    up to a random point, and the model writes the rest.

    In a nanoGPT checkout, the model and the data are found for you. You can safely kill the
    job, because the same command continues where it stopped.
    """
    out, config = Output(as_json), options
    if from_dataset:
        from rewardcli.services.prepare.repeat import open_original

        original = open_original(from_dataset, config, ctx.meta["saved"].chosen)
        with original.named_in_errors():
            report = run_and_show(original.config, out, original)
        config = original.config_for(report.repeats) if report.repeats else config
    else:
        report = run_and_show(config, out)
    if report.rank == 0:
        out.json(report)
        real_run = command("prepare", *replace(config, dry_run=False).words())
        out.next(real_run if options.dry_run else command("inspect", report.output_dir))


def run_and_show(
    config: RewardDataConfig, out: Output, original: "Original | None" = None
) -> "Report":
    from rewardcli.services.inputs import check_with_files

    # Check the flags before the slow import of torch. Under torchrun the service checks them
    # later, because a rank that failed before joining the others would leave them waiting.
    if not is_one_of_several():
        check_with_files(config, config.model_path, config.data_path)
    from rewardcli.services.prepare.run import repeat, run

    shown: list[str] = []
    with Bar(out) as bar:

        def on_plan(plan: "Report") -> None:
            bar.clear()
            _show_plan(out, config, plan)
            shown.extend([*plan.warnings, *plan.notes])

        if original:
            report = repeat(original, progress=bar, on_plan=on_plan)
        else:
            report = run(config, None, bar, on_plan)
    if report.rank == 0:
        # An up-to-date dataset shows no plan, and loading the model may add a note.
        warnings = [text for text in report.warnings if text not in shown]
        out.remarks(warnings, [text for text in report.notes if text not in shown])
        out.show(_outcome(report, bool(config.minutes)))
    return report


def _show_plan(out: Output, config: RewardDataConfig, plan: "Report") -> None:
    limits = {"temperature": config.temperature, "top-k": config.top_k, "top-p": config.top_p}
    sampling = [f"{name} {value:.7g}" for name, value in limits.items() if value is not None]
    sampling += [f"after BOS (id {plan.bos_id})"] * (plan.bos_id is not None)
    machine = [plan.device, plan.precision, f"{plan.kernel} kernel"]
    if plan.servers:
        machine = list(plan.servers)
    rows = {
        "Model": f"{plan.model} ({plan.model_summary})",
        "Corpus": f"{plan.corpus_summary} ({plan.mode} mode)",
        "Tokenizer": f"{plan.tokenization}, {plan.vocab_size:,} ids: {plan.evidence[0]}",
        **(_blocks(plan) if plan.rows == "blocks" else _rows(plan)),
        "Samples": f"{_by_split(plan.samples)}, {size(plan.bytes)}",
        "Sampling": ", ".join([*sampling, f"seed {config.seed}"]),
        "Machine": ", ".join(machine + [f"{plan.ranks} ranks"] * (plan.ranks > 1)),
    }
    if repeats := plan.repeats:
        rows["Repeats"] = f"{repeats.dataset}: {'; '.join(repeats.changes) or 'no changes'}"
    out.show(facts(rows.items()), "")
    out.remarks(plan.warnings, plan.notes)
    total = sum(plan.samples.values())
    if plan.expected_tokens >= _HUGE_TOKENS or plan.bytes >= 10**10:
        out.warn(
            f"This is a huge job: {total:,} samples, {size(plan.bytes)}. --minutes or "
            "--max-blocks makes it smaller, and --dry-run times it."
        )
    if plan.resumed_samples:
        out.note(f"Resuming: {plan.resumed_samples:,} of {total:,} samples are already done.")


def _by_split(counts: dict[str, int]) -> str:
    return " + ".join(f"{count:,} {split}" for split, count in counts.items())


def _blocks(plan: "Report") -> dict[str, str]:
    unused = sum(plan.corpus_tokens.values()) - sum(plan.blocks.values()) * plan.block_size
    left_out = f" ({unused:,} tokens left out)" if unused else ""
    return {"Blocks": f"{_by_split(plan.blocks)}, of {plan.block_size:,} tokens{left_out}"}


def _rows(plan: "Report") -> dict[str, str]:
    counts = _by_split(plan.blocks)
    if plan.blocks != plan.available_blocks:
        counts += f" (of {sum(plan.available_blocks.values()):,})"
    length = f"up to {plan.block_size:,} tokens"
    if plan.longer_than_a_row:
        fate = (
            "documents that take several rows" if plan.rows == "documents" else "answers cut there"
        )
        length += f"; {fate}: {plan.longer_than_a_row:,}"
    template = {"Template": plan.chat_template} if plan.chat_template else {}
    return {**template, "Rows": f"{counts}, each {_ROW_KINDS[plan.rows]}", "Length": length}


def _outcome(report: "Report", has_budget: bool) -> Text:
    total = sum(report.samples.values())
    if report.estimated_seconds is not None:
        rate = report.expected_tokens / report.estimated_seconds
        headline = "Dry run: nothing was written."
        time = duration(report.estimated_seconds)
        detail = f"Sampling would take about {time} ({rate:,.0f} tokens/s)."
        if report.most_tokens > report.expected_tokens:
            longest = duration(report.most_tokens / rate)
            detail += f" If the model never ends a sample early, it would take about {longest}."
        detail += f" {LONG_JOB_HINT}" * (report.estimated_seconds > LONG_JOB and not has_budget)
    elif report.up_to_date:
        headline, detail = f"{report.output_dir} is up to date:", f"{total:,} samples."
    else:
        rate = report.generated_tokens / report.sampling_seconds
        headline = f"Wrote {total:,} samples to {report.output_dir}"
        products = ", with int16 products" * (report.products == "int16")
        detail = f"in {duration(report.sampling_seconds)} ({rate:,.0f} tokens/s{products})."
        if report.repeats and report.repeats.same_bytes:
            detail += f" The data has the same bytes as {report.repeats.dataset}."
    return Text.assemble(plain(headline, "bold green"), " ", plain(detail))
