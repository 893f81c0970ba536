from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from rewardcli.cli import options
from rewardcli.cli.bar import Bar
from rewardcli.cli.output import Output, facts, plain, table
from rewardcli.cli.samples import glyphs
from rewardcli.errors import command
from rewardcli.progress import duration

if TYPE_CHECKING:
    from rewardcli.reward.fit import Curve
    from rewardcli.reward.training import TrainResult

_CURVE_ROWS, _COLUMN_WIDTH = 5, 3
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def train(
    dataset: Annotated[Path, typer.Argument(metavar="DATASET", help="A folder from `prepare`.")],
    output_dir: options.OutputDir = Path("out-reward"),
    recipe: Annotated[
        str,
        options.choice(
            "--recipe",
            among=["boundary", "classic"],
            help="classic is the old fork's head on a frozen --model.",
        ),
    ] = "boundary",
    model: options.Model = None,
    epochs: Annotated[
        int | None,
        typer.Option(metavar="N", help="At most. Default: by the data's size; 10 for classic."),
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", help="Of samples to read from each split.")
    ] = 6_000_000,
    seed: options.Seed = 42,
    device: options.Device = "auto",
    tokenization: options.Tokenization = "auto",
    meta_path: options.MetaPath = None,
    tokenizer_path: options.TokenizerPath = None,
    tokenizer_option: options.TokenizerOptions = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Train a reward model on a dataset.

    The default recipe needs no base model. With --model it is more exact, but slower and larger.
    """
    from rewardcli.reward.training import TrainSettings, train_reward

    out = Output(as_json)
    settings = TrainSettings(
        recipe="classic" if recipe == "classic" else "boundary",
        model=model,
        epochs=epochs,
        max_tokens=max_tokens,
        seed=seed,
        device=device,
    )
    choice = options.tokenizer_choice(tokenization, meta_path, tokenizer_path, tokenizer_option)
    with Bar(out) as bar:
        result = train_reward(
            dataset, output_dir, settings, choice=choice, overwrite=overwrite, progress=bar
        )
    payload = asdict(result)
    out.json(payload.pop("metrics") | payload)
    _show(out, result)
    for warning in result.warnings:
        out.warn(warning)
    if not result.metrics.learned:
        out.warn(
            "The model learned nothing: on the validation split it is not clearly better than a "
            f"constant guess. Do not use it as a reward. {_advice(settings.recipe, model)}"
        )
    else:
        how = "--explain" if result.scores_text else "--ids"
        out.next(command("score", "--reward", output_dir, how, "FILE"))


def _advice(recipe: str, model: str | None) -> str:
    if recipe == "classic":
        return "Try the default recipe, by leaving out --recipe."
    return "Try more blocks" + ("" if model else ", or --model") + "; `inspect` checks the labels."


def _show(out: Output, result: "TrainResult") -> None:
    metrics, curve = result.metrics, result.curve
    stopped = f"{curve.steps[-1]:,} of {curve.planned_steps:,}"
    rows = [
        ("Recipe", result.recipe),
        ("Samples", f"{result.train_samples:,} of {result.block_size:,} tokens"),
        ("Steps", f"{stopped}; the weights kept are from step {curve.best_step:,}"),
        ("Time", duration(result.seconds)),
        ("Saved in", result.output_dir),
    ]
    heading = f"Validation, {metrics.val_samples:,} samples"
    results = table(heading, "model", "constant guess", right=["model", "constant guess"])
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
    labels = {_CURVE_ROWS - 1: f"{top:.4f}", 0: "0"}
    bars, lines = glyphs(out, _EIGHTHS), []
    for row in reversed(range(_CURVE_ROWS)):
        line = Text.assemble((f"{labels.get(row, ''):>6} |", "dim"))
        for i, error in enumerate(curve.held_out_mse):
            eighths = min(8, max(0, round(8 * (error / top * _CURVE_ROWS - row))))
            line.append(bars[eighths] * _COLUMN_WIDTH, "green" if i == best else "blue")
        lines.append(line)
    last = f" {curve.steps[-1]:,}".rjust(len(curve.steps) * _COLUMN_WIDTH - 1)
    return [*lines, plain(f"{'step':>6}  0{last}", "dim")]
