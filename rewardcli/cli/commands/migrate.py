import os
from pathlib import Path
from typing import Annotated

import typer

from rewardcli.cli import options as o
from rewardcli.cli.error_boundary import explain
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.migrate import show_migration
from rewardcli.cli.render.output import Output
from rewardcli.errors import ConfigurationError, RewardDataPrepError, command


def migrate(
    datasets: Annotated[
        list[Path],
        typer.Argument(
            metavar="DATASET", readable=False, help="The folders of the reward datasets."
        ),
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and write nothing.")
    ] = False,
    output_dir: Annotated[
        Path | None,
        typer.Option(
            "--output-dir",
            metavar="DIR",
            help="Migrate a copy in this folder. With several datasets, each gets a subfolder.",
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

    The data is checked first and never rewritten, and the old metadata is kept as a backup. You can
    safely stop the command at any point and run it again.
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
        except (RewardDataPrepError, OSError) as error:
            if len(datasets) == 1 or isinstance(error, ConfigurationError):
                raise
            # One bad dataset does not hold up the others.
            kind, message, hints = explain(error)
            Output().error(kind, message, hints)
            failures.append({"dataset": dataset, "type": kind, "message": message, "hints": hints})
        else:
            done.append(result)
            show_migration(out, result)

    payload: dict[str, object] = {"ok": not failures, "datasets": done, "failures": failures}
    out.json(payload | ({"error": failures[0]} if failures else {}))
    if failures:
        raise typer.Exit(1)
    if not dry_run:
        out.next(command("inspect", done[0].output_dir))


def _targets(datasets: list[Path], output_dir: Path | None) -> list[tuple[Path, Path | None]]:
    if output_dir is None or len(datasets) == 1:
        return [(dataset, output_dir) for dataset in datasets]
    names = [Path(os.path.realpath(dataset)).name for dataset in datasets]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigurationError(
            f"Two of the datasets would be copied to {output_dir / twice[0]}.",
            "Migrate them one at a time, each with its own --output-dir.",
        )
    return [(dataset, output_dir / name) for dataset, name in zip(datasets, names, strict=True)]
