from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from rewardcli.cli.groups import Json
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output
from rewardcli.progress import silent
from rewardcli.services.arguments import TuneOptions
from rewardcli.torchrun import is_follower


def tune(
    options: TuneOptions,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 if the base model's weights are written.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Improve a model on a corpus, and say whether that worked.

    Give the sampling flags that you will decode with. The model is fine-tuned while its held-out
    loss falls, and then learns from a judge that has its tokenizer. If its samples loop or use few
    distinct words, it is also trained against a reward, which it learns along the way. A round that
    makes the model worse is undone.

    After a kill, the same command goes on from the last finished round.
    """
    from rewardcli.cli.render.tune import show_round, show_tuning
    from rewardcli.services.tune.run import run

    out = Output(as_json)
    with Bar(out) as bar:
        progress = silent if is_follower() else bar
        result = run(replace(options, progress=progress, on_round=partial(show_round, out, bar)))
    if not is_follower():
        show_tuning(out, result)
        if strict and not result.kept_round:
            raise typer.Exit(1)
