"""`export`: writes a dataset for other trainers, as one file for each split and a card."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from rewardcli.dataset.export import (
    CARD,
    LAYOUTS,
    WRITERS,
    Decode,
    ExportedFile,
    Layout,
    Row,
    card,
    earlier_export,
    prompts_up_to,
    samples,
)
from rewardcli.dataset.identify import Identified, identify
from rewardcli.dataset.integrity import verified
from rewardcli.dataset.reader import SplitData, open_dataset
from rewardcli.dataset.summary import provenance
from rewardcli.errors import ConfigurationError, DatasetError, OutputError, require
from rewardcli.files import StrPath, naming
from rewardcli.progress import Progress, silent
from rewardcli.publish import check_names, staged, swap, write_files
from rewardcli.tokenization.detection import NO_CHOICE, TokenizerChoice

_TOKENS_AT_ONCE = 1 << 19  # also the size of a Parquet row group


@dataclass(frozen=True)
class Export:
    output_dir: Path
    layout: str
    format: str
    columns: tuple[str, ...]
    files: tuple[ExportedFile, ...]
    card: Path
    warnings: tuple[str, ...]
    left_out_when: str
    """The condition under which this layout leaves a sample out. It may be empty."""


def export(
    data_dir: StrPath,
    output_dir: StrPath,
    *,
    layout: str = "rows",
    format: str = "jsonl",
    max_prompt_tokens: int | None = None,
    choice: TokenizerChoice = NO_CHOICE,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Export:
    dataset, folder = open_dataset(data_dir), Path(output_dir)
    splits = [split for split in dataset.splits.values() if split.samples]
    shape = _layout(layout, max_prompt_tokens, dataset.folder, splits)
    if format == "parquet":
        require("pyarrow.parquet", "parquet", "Writing Parquet")
    names = {split.name: f"{split.name}.{format}" for split in splits}

    with staged(folder) as stage:
        owned = earlier_export(folder)
        check_names(folder, [*names.values(), CARD], owned)
        if owned and not overwrite:
            raise OutputError(
                f"{folder} already holds an export.",
                "Add --overwrite, or choose another --output-dir.",
            )
        found = identify(dataset, choice, verified(dataset, progress).ids)
        decode, warnings = _decoder(found)
        columns = {name: c for name, c in shape.columns.items() if decode or c.kind != "text"}
        files = []
        for split in splits:
            batches, name = _batches(split, shape, decode, progress), names[split.name]
            if first := next(batches, None):
                with naming(folder / name), (stage / name).open("wb") as file:
                    rows = WRITERS[format](file, columns, chain([first], batches))
                    counts = rows, split.samples - rows, file.tell()
                files.append(ExportedFile(split.name, folder / name, *counts))
        if not files:
            cause = f"in every sample, {shape.left_out}" if splits else "it has no samples"
            raise DatasetError(f"{dataset.folder} has nothing to export: {cause}.")
        origin = provenance(dataset, found.info)
        write_files(stage, {CARD: card(layout, shape, columns, files, origin)})
        swap(stage, owned, last=[CARD])

    for name, split in dataset.splits.items():
        if name not in {file.split for file in files}:
            cause = f"in all {split.samples:,} samples, {shape.left_out}"
            warnings.append(f"No {name} file: {cause if split.samples else 'the split is empty'}.")
    return Export(
        output_dir=folder,
        layout=layout,
        format=format,
        columns=tuple(columns),
        files=tuple(files),
        card=folder / CARD,
        warnings=tuple(warnings),
        left_out_when=shape.left_out,
    )


def _layout(name: str, limit: int | None, source: Path, splits: list[SplitData]) -> Layout:
    if name == "prompts":
        # A block usually fills the model's context, so the other half is left for the completion.
        half = min((split.block_size for split in splits), default=0) // 2
        return prompts_up_to(half if limit is None else limit)
    if limit is not None:
        raise ConfigurationError(
            f"--max-prompt-tokens does not apply to the {name} layout.",
            "Add --layout prompts, or drop the flag.",
        )
    if LAYOUTS[name].needs_blocks and not all(split.per_block for split in splits):
        raise DatasetError(
            f"{source} does not hold its natural blocks, which the {name} layout needs. "
            "Only `prepare` stores them; migration cannot bring them back.",
            "Use --layout rows or --layout prompts, or make the dataset again.",
        )
    return LAYOUTS[name]


def _decoder(found: Identified) -> tuple[Decode | None, list[str]]:
    tokenizer, reason = found.for_display()
    if tokenizer.display_kind != "text":
        return None, [f"The text columns are left out. {reason or 'These ids are not text.'}"]
    # A lone surrogate, which a char vocabulary can hold, is not valid in either format.
    return lambda ids: tokenizer.decode(ids).encode(errors="replace").decode(), []


def _batches(
    split: SplitData, layout: Layout, decode: Decode | None, progress: Progress
) -> Iterator[list[Row]]:
    step = max(1, _TOKENS_AT_ONCE // split.block_size)
    for start in range(0, split.samples, step):
        progress(f"Exporting {split.name}", start, split.samples, "samples")
        batch = samples(split, start, min(start + step, split.samples), decode)
        if rows := list(filter(None, map(layout.row_of, batch))):
            yield rows
