"""`export`: writes a dataset for other trainers, as one file for each split and a card."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from rewardcli.dataset.checks import Check, check_of
from rewardcli.dataset.export import CARD, WRITERS, ExportedFile, card, earlier_export
from rewardcli.dataset.export_chat import Trainer
from rewardcli.dataset.export_layouts import CUT_OFF, LAYOUTS, Layout, Pairs, Prompts, Row, Tally
from rewardcli.dataset.export_samples import Source
from rewardcli.dataset.identify import identify
from rewardcli.dataset.integrity import verified
from rewardcli.dataset.reader import Dataset, SplitData, open_dataset
from rewardcli.dataset.summary import provenance
from rewardcli.errors import DatasetError, OutputError, require
from rewardcli.files import naming
from rewardcli.progress import Progress
from rewardcli.publish import check_names, staged, swap, write_files
from rewardcli.services import inputs
from rewardcli.services.api import public
from rewardcli.services.arguments import ExportOptions
from rewardcli.services.discovery import find_dataset
from rewardcli.tokenization.base import BaseTokenizer

_LONGER = "A larger --block-size in `prepare` lets more answers end."


@dataclass(frozen=True)
class Export:
    output_dir: Path
    layout: str
    format: str
    columns: tuple[str, ...]
    files: tuple[ExportedFile, ...]
    card: Path
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    left_out: dict[str, int]
    """How many samples were left out, by the reason."""
    left_out_when: str
    """Those reasons as one phrase. It may be empty."""
    checked: dict[str, int] | None
    """With a check, how many samples were right, wrong and unchecked."""


def run(options: ExportOptions) -> Export:
    """Write a dataset for other trainers: one file for each split, and a dataset card."""
    idle, (data_dir, using) = inputs.check(options), find_dataset(options.dataset)
    dataset, folder = open_dataset(data_dir), Path(options.output_dir)
    splits = [split for split in dataset.splits.values() if split.samples]
    _check_fit(options, dataset, splits)
    check = check_of(options.check) if options.check else None
    if options.format == "parquet":
        require("pyarrow.parquet", "parquet", "Writing Parquet")

    with staged(folder) as stage:
        owned = earlier_export(folder)
        check_names(folder, [*(f"{split.name}.{options.format}" for split in splits), CARD], owned)
        if owned and not options.overwrite:
            raise OutputError(
                f"{folder} already holds an export.",
                "Add --overwrite, or choose another --output-dir.",
            )
        found = identify(
            dataset, inputs.choice_of(options), verified(dataset, options.progress).ids
        )
        tokenizer, reason = found.for_display()
        shape, warnings = _layout(options, dataset, splits, tokenizer, reason, check)
        judge = None if isinstance(shape, Prompts) else check  # prompts have no samples to check
        source = Source(tokenizer, options.kinds, judge, options.seed)
        files, tallies = _write(splits, source, shape, options, stage)
        is_cut = any(CUT_OFF in tally.left_out for tally in tallies.values())
        if not files and is_cut and isinstance(shape, Pairs):  # no trainer adds an end to ids
            shape = replace(shape, has_text=False)
            files, tallies = _write(splits, source, shape, options, stage)
            warnings.append(f"The pairs have ids only, because in each {CUT_OFF}. {_LONGER}")
        total = sum(tallies.values(), Tally())
        if not files:
            raise DatasetError(
                f"{dataset.folder} has nothing to export: in every sample, "
                f"{_either(total.left_out)}.",
                *[_LONGER] * (CUT_OFF in total.left_out),
            )
        notes = _notes(shape, total)
        remarks = [f"Left out: {count:,} where {why}." for why, count in total.left_out.items()]
        warnings += _losses(dataset, files, tallies, total)
        origin = provenance(dataset, found.info)
        if options.kinds != ["sampled"]:
            origin["negatives"] = f"{', '.join(options.kinds)}, with seed {options.seed}"
        if check:
            origin["check"] = getattr(check, "__name__", type(check).__name__)
        remarks += [*_nulls(total), *notes]
        page = card(options.layout, shape, files, remarks, origin, stage)
        write_files(stage, {CARD: page})
        swap(stage, owned, last=[CARD])

    if shape.trainer and shape.trainer.template_file:
        notes.append(
            f"Give your trainer the chat template in {shape.trainer.template_file}, which wrote "
            "these rows."
        )
    return Export(
        output_dir=folder,
        layout=options.layout,
        format=options.format,
        columns=tuple(shape.columns),
        files=tuple(files),
        card=folder / CARD,
        warnings=(*idle, *warnings),
        notes=(*using, *notes),
        left_out=dict(total.left_out),
        left_out_when=_either(total.left_out),
        checked=_checked(total) if judge else None,
    )


export = public("export", ExportOptions, run)


def _check_fit(options: ExportOptions, dataset: Dataset, splits: list[SplitData]) -> None:
    """Refuses flags that this kind of dataset cannot serve."""
    if not splits:
        raise DatasetError(f"{dataset.folder} has nothing to export: it has no samples.")
    kind = dataset.rows.kind if dataset.rows else "blocks"
    if kind in ("blocks", "documents") and (options.check or options.layout == "steps"):
        raise DatasetError(
            f"The rows of {dataset.folder} are {kind}, and "
            f"{'--check' if options.check else '--layout steps'} needs prompts with answers.",
            "Prepare it from chat records, or with --prompt-field and --answer-field.",
        )
    made = [kind for kind in options.kinds if kind != "sampled"]
    if (made or options.layout == "pairs") and not all(split.per_block for split in splits):
        raise DatasetError(
            f"{dataset.folder} does not hold its natural blocks, which "
            f"{f'{made[0]} negatives need' if made else 'the pairs layout needs'}. Only `prepare` "
            "stores them; migration cannot bring them back.",
            "Export its samples with --layout rows or --layout prompts, or make the dataset again.",
        )


def _layout(
    options: ExportOptions,
    dataset: Dataset,
    splits: list[SplitData],
    tokenizer: BaseTokenizer,
    reason: str | None,
    check: Check | None,
) -> tuple[Layout, list[str]]:
    """`reason` says why the tokenizer gives no text, if it is not at hand."""
    kind = dataset.rows.kind if dataset.rows else "blocks"
    has_text = tokenizer.display_kind == "text"
    warnings, why = [], reason or "These ids are not text."
    needs = {
        "--check": check,
        "--layout steps": options.layout == "steps",
        "--negatives edited": "edited" in options.kinds,
        # Without its tokenizer, text would be cut inside words, and a signal inside frames.
        "--negatives displaced": "displaced" in options.kinds and reason,
    }
    if not has_text:
        if flag := next((flag for flag, is_given in needs.items() if is_given), None):
            raise DatasetError(f"{flag} needs the text of {dataset.folder}.", why)
        warnings.append(f"The text columns are left out. {why}")

    has_tools, keys = False, set[str]()
    for exchange in chain.from_iterable(split.exchanges() for split in splits):
        has_tools |= bool(exchange.get("tools"))
        keys.update(*exchange["prompt"], exchange["answer"])
    if options.format == "parquet" and options.layout != "steps" and keys - {"role", "content"}:
        others = ", ".join(map(repr, sorted(keys - {"role", "content"})[:5]))
        raise DatasetError(
            f"Some messages in {dataset.folder} have keys besides role and content ({others}). A "
            "Parquet column would give them to every message, which can change what a chat "
            "template writes.",
            "Use --format jsonl.",
        )
    trainer = Trainer(dataset, tokenizer) if kind == "chat" and has_text else None
    if trainer and not trainer.encoder:
        warnings.append(
            f"The chat template that wrote {dataset.folder} is not at hand, so it is not known "
            "whether a trainer that encodes the messages gets the stored ids."
        )
    if has_tools and not trainer and options.layout == "prompts":
        warnings.append("TRL's GRPO reads no `tools` column, so its policy will not see the tools.")
    limit = options.max_prompt_tokens
    if limit is None and kind in ("blocks", "documents"):
        # A block usually fills the model's context, so the other half is left for the completion.
        limit = min(split.block_size for split in splits) // 2
    return LAYOUTS[options.layout](
        kind=kind,
        has_text=has_text,
        check=check,
        trainer=trainer,
        has_tools=has_tools,
        max_prompt_tokens=limit,
    ), warnings


def _write(
    splits: list[SplitData], source: Source, layout: Layout, options: ExportOptions, stage: Path
) -> tuple[list[ExportedFile], dict[str, Tally]]:
    """A file for each split that gives a row, and every split's tally."""
    files, tallies = [], {}
    for split in splits:
        lots, tally = _rows(split, source, layout, options.progress)
        tallies[split.name] = tally
        path = Path(options.output_dir, f"{split.name}.{options.format}")
        if lots:
            with naming(path), (stage / path.name).open("wb") as file:
                rows, size = WRITERS[options.format](file, layout.columns, lots), file.tell()
            counts = rows, tally.left_out.total(), size, tally.without_text.total()
            files.append(ExportedFile(split.name, path, *counts))
    return files, tallies


def _rows(
    split: SplitData, source: Source, layout: Layout, progress: Progress
) -> tuple[Iterator[list[Row]] | None, Tally]:
    """Batches of rows, or None if there is no row. The tally grows as they are taken."""
    tally, task = Tally(), f"Exporting {split.name}"

    def lots() -> Iterator[list[Row]]:
        progress(task, done := 0, split.samples, "samples")
        for groups in source.batches(split):
            rows: list[Row] = []
            for group in groups:
                rows += layout.rows(group, tally)
                done += split.per_block or 1
                progress(task, done, split.samples, "samples")
            if rows:
                yield rows

    first = next(batches := lots(), None)
    return chain([first], batches) if first else None, tally


def _either(reasons: Counter[str]) -> str:
    return ", or ".join(why for why, _ in reasons.most_common())


def _nulls(total: Tally) -> list[str]:
    return [
        f"{count:,} rows have ids and a label but null for their text, because {why}."
        + f" {_LONGER}" * (why == CUT_OFF)
        for why, count in total.without_text.items()
    ]


def _losses(
    dataset: Dataset, files: list[ExportedFile], tallies: dict[str, Tally], total: Tally
) -> list[str]:
    warnings = _nulls(total)
    for name in (name for name in dataset.splits if name not in {file.split for file in files}):
        cause = name in tallies and f"in every sample, {_either(tallies[name].left_out)}"
        warnings.append(f"No {name} file: {cause or 'the split is empty'}.")
    if (count := total.left_out[CUT_OFF]) > sum(file.rows for file in files):
        warnings.append(f"{count:,} samples are left out, because {CUT_OFF}. {_LONGER}")
    return warnings


def _checked(total: Tally) -> dict[str, int]:
    verdicts = {"right": True, "wrong": False, "unchecked": None}
    return {name: total.checked[verdict] for name, verdict in verdicts.items()}


def _notes(layout: Layout, total: Tally) -> list[str]:
    notes = []
    if count := total.checked[None]:
        notes.append(
            f"{count:,} of {total.checked.total():,} samples could not be checked: an answer was "
            "cut off at the block size, the corpus gives no final answer, or the check timed out."
        )
    if total.respelt:
        notes.append(
            f"In {total.respelt:,} of the rows, a trainer that encodes the messages gets other ids "
            "than those stored, since the model tokenized or ended its answer in an unusual way."
        )
    if isinstance(layout, Prompts) and layout.writes_tools:
        notes.append(
            "TRL's GRPO reads no `tools` column, so `prompt` is text that already holds the tools. "
            "The messages are in `conversation`."
        )
    return notes
