from pathlib import Path
from typing import Annotated

import typer

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output
from rewardcli.reward.recipes import BOUNDARY, RECIPES


def train(
    datasets: Annotated[
        list[Path],
        typer.Argument(
            metavar="DATASET...",
            help="Folders from `prepare`, for one or more generators, samplers or rounds.",
        ),
    ],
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
    judge: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="A language model that knows natural text better than the base model does. It may "
            "have another tokenizer.",
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Most passes over the training data. By default, the recipe chooses."
        ),
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", help="Read at most this many sample tokens from each split.")
    ] = 6_000_000,
    judge_tokens: Annotated[
        int,
        typer.Option(
            metavar="N", help="Let the judge read about this many tokens of each split, at most."
        ),
    ] = 150_000,
    seed: o.Seed = 42,
    device: o.Device = "auto",
    threads: o.Threads = None,
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    tensorboard: o.TensorBoard = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Train a reward model on one or more datasets.

    With no flags this is quick and offline, which is enough against a weak generator. With --model,
    it also trains and tests against other sampling settings. A good generator needs a --judge.
    """
    from rewardcli.cli.render.train import show_training
    from rewardcli.services.train import train_reward

    out = Output(as_json)
    with Bar(out) as bar:
        result = train_reward(
            datasets,
            output_dir,
            recipe=recipe,
            model=model,
            judge=judge,
            epochs=epochs,
            max_tokens=max_tokens,
            judge_tokens=judge_tokens,
            seed=seed,
            device=device,
            threads=threads,
            tokenization=tokenization,
            meta_path=meta_path,
            tokenizer_path=tokenizer_path,
            tokenizer_options=o.parse_options(tokenizer_option),
            overwrite=overwrite,
            tensorboard=tensorboard,
            progress=bar,
        )
    show_training(out, result)
