"""The report of `migrate`: the steps between versions, and what changes in each file."""

from typing import TYPE_CHECKING

from rich.padding import Padding
from rich.text import Text

from rewardcli.cli.render.output import Output, facts, plain

if TYPE_CHECKING:
    from rewardcli.services.migrate import Migration


def show_migration(out: Output, result: "Migration") -> None:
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
