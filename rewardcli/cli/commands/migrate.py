from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.padding import Padding
from rich.text import Text

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output, facts, plain
from rewardcli.errors import ConfigurationError, RewardDataPrepError, command, public_type

if TYPE_CHECKING:
    from rewardcli.services.migrate import Migration


def migrate(
    datasets: Annotated[
        list[Path], typer.Argument(metavar="DATASET", help="Folders of reward datasets.")
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and show the changes; write nothing.")
    ] = False,
    output_dir: Annotated[
        Path | None,
        typer.Option(
            "--output-dir",
            metavar="DIR",
            help="Migrate a copy, here. Several datasets get a subfolder each.",
        ),
    ] = None,
    overwrite: o.Overwrite = False,
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    as_json: o.Json = False,
) -> None:
    """Bring old datasets to the current format.

    The data is checked first and never rewritten, and the old metadata is kept as a backup. It is
    safe to stop at any point, and to run again.
    """
    from rewardcli.services.migrate import migrate as service

    out = Output(as_json)
    done, failures = [], []
    for dataset, target in _targets(datasets, output_dir):
        try:
            with Bar(out) as bar:
                result = service(
                    dataset,
                    dry_run=dry_run,
                    tokenization=tokenization,
                    meta_path=meta_path,
                    tokenizer_path=tokenizer_path,
                    tokenizer_options=o.parse_options(tokenizer_option),
                    output_dir=target,
                    overwrite=overwrite,
                    progress=bar,
                )
        except RewardDataPrepError as error:
            if len(datasets) == 1 or isinstance(error, ConfigurationError):
                raise
            # One bad dataset does not hold up the others.
            kind, message, hints = public_type(error), error.message, error.hints
            Output().error(kind, message, hints)
            failures.append({"dataset": dataset, "type": kind, "message": message, "hints": hints})
        else:
            done.append(result)
            _show(out, result)

    payload: dict[str, object] = {"ok": not failures, "datasets": done, "failures": failures}
    out.json(payload | ({"error": failures[0]} if failures else {}))
    if failures:
        raise typer.Exit(1)
    if not dry_run:
        out.next(command("inspect", done[0].output_dir))


def _targets(datasets: list[Path], output_dir: Path | None) -> list[tuple[Path, Path | None]]:
    if output_dir is None or len(datasets) == 1:
        return [(dataset, output_dir) for dataset in datasets]
    names = [dataset.resolve().name for dataset in datasets]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigurationError(
            f"Two of the datasets would be copied to {output_dir / twice[0]}.",
            "Migrate them one at a time, each with its own --output-dir.",
        )
    return [(dataset, output_dir / name) for dataset, name in zip(datasets, names, strict=True)]


def _show(out: Output, result: "Migration") -> None:
    if not result.changes:
        outcome = f"is up to date (version {result.to_version})"
    elif result.from_version == result.to_version:
        outcome = f"stays at version {result.to_version}"
    else:
        outcome = f"goes from version {result.from_version} to {result.to_version}"
    headline = Text.assemble(plain(result.output_dir, "bold"), " ", (outcome, "green"))
    if result.output_dir != result.dataset:
        headline += plain(f", as a copy of {result.dataset}")
    if result.dry_run and result.changes:
        headline.append(" (dry run: nothing was written)", "yellow")
    out.show(headline)

    rows: list[tuple[str, object]] = [
        (f"{step.from_version} -> {step.to_version}", step.change) for step in result.steps
    ]
    for file in result.changes:
        rows.append((file.action, file.name))
        rows += [("", plain(f"- {line}", "red")) for line in file.removed]
        rows += [("", plain(f"+ {line}", "green")) for line in file.added]
    if rows:
        out.show(Padding(facts(rows), (0, 0, 0, 2), expand=False))
    for missing in result.warnings:
        out.warn(f"{result.output_dir}: {missing} A later run with the flag fills that in.")
