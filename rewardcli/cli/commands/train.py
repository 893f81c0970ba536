from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output, column_chart, facts, plain, table
from rewardcli.errors import command
from rewardcli.reward.recipes import BOUNDARY, RECIPES
from rewardcli.units import duration

if TYPE_CHECKING:
    from rewardcli.reward.training import Curve
    from rewardcli.services.train import TrainResult

_CURVE_ROWS, _COLUMN_WIDTH = 5, 3


def train(
    dataset: Annotated[Path, typer.Argument(metavar="DATASET", help="A folder from `prepare`.")],
    output_dir: o.OutputDir = Path("out-reward"),
    recipe: Annotated[
        str,
        o.choice(
            "--recipe",
            among=RECIPES,
            help=" ".join(recipe.summary for recipe in RECIPES.values()),
        ),
    ] = BOUNDARY.name,
    model: o.Model = None,
    epochs: Annotated[
        int | None,
        typer.Option(metavar="N", help="At most. Default: by the data's size; 10 for classic."),
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", help="Of samples to read from each split.")
    ] = 6_000_000,
    seed: o.Seed = 42,
    device: o.Device = "auto",
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Train a reward model on a dataset.

    The default recipe needs no base model. With --model it is more exact, but slower and larger.
    """
    from rewardcli.services.train import TrainSettings, train_reward

    out = Output(as_json)
    settings = TrainSettings(
        recipe=recipe,
        model=model,
        epochs=epochs,
        max_tokens=max_tokens,
        seed=seed,
        device=device,
    )
    choice = o.tokenizer_choice(tokenization, meta_path, tokenizer_path, tokenizer_option)
    with Bar(out) as bar:
        result = train_reward(
            dataset, output_dir, settings, choice=choice, overwrite=overwrite, progress=bar
        )
    _show(out, result)
    out.remarks(result.warnings)
    if not result.metrics.learned:
        out.warn(
            "The model learned nothing: on the validation split it is not clearly better than a "
            f"constant guess. Do not use it as a reward. {_advice(settings.recipe, model)}"
        )
    payload = asdict(result)
    out.json(payload.pop("metrics") | payload)
    if result.metrics.learned:
        how = "--explain" if result.reads_text else "--ids"
        out.next(command("score", "--reward", output_dir, how, "FILE"))


def _advice(recipe: str, model: str | None) -> str:
    if recipe != BOUNDARY.name:
        return "Try the default recipe, by leaving out --recipe."
    return "Try more blocks" + ("" if model else ", or --model") + "; `inspect` checks the labels."


def _show(out: Output, result: "TrainResult") -> None:
    metrics, curve = result.metrics, result.curve
    stopped = f"{curve.steps[-1]:,} of {curve.planned_steps:,}"
    rows = [
        ("Recipe", result.recipe),
        ("Samples", f"{result.samples['train']:,} of {result.block_size:,} tokens"),
        ("Steps", f"{stopped}; the weights kept are from step {curve.best_step:,}"),
        ("Time", duration(result.seconds)),
        ("Saved in", result.output_dir),
    ]
    heading = f"Validation, {result.samples['val']:,} samples"
    results = table(heading, "Model", "Constant guess", right=["Model", "Constant guess"])
    results.add_row("Mean squared error", f"{metrics.val_mse:.4f}", f"{metrics.constant_mse:.4f}")
    errors = (metrics.boundary_error, metrics.constant_boundary_error)
    results.add_row("Boundary error, in tokens", *(f"{error:.1f}" for error in errors))
    wins = "unknown" if metrics.win_rate is None else f"{metrics.win_rate:.1%}"
    results.add_row("Natural block beats its sample", wins, "50.0%")
    out.show(facts(rows), "", Text("Error on blocks held out from train", "bold"))
    out.show(*_chart(out, curve), "", results)


def _chart(out: Output, curve: "Curve") -> Sequence[Text]:
    """A column for each check, from zero up; the one that was kept stands out."""
    top = max(curve.held_out_mse) or 1.0
    best = curve.steps.index(curve.best_step)
    labels, lines = {0: f"{top:.4f}", _CURVE_ROWS - 1: "0"}, []
    shares = [error / top for error in curve.held_out_mse]
    for row, bars in enumerate(column_chart(out, shares, _CURVE_ROWS)):
        columns = (
            (bar * _COLUMN_WIDTH, "green" if i == best else "blue") for i, bar in enumerate(bars)
        )
        lines.append(Text.assemble((f"{labels.get(row, ''):>6} |", "dim"), *columns))
    last = f" {curve.steps[-1]:,}".rjust(len(curve.steps) * _COLUMN_WIDTH - 1)
    return [*lines, plain(f"{'step':>6}  0{last}", "dim")]
