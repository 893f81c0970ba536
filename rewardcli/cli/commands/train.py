from dataclasses import replace

from rewardcli.cli.groups import Json
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output
from rewardcli.services.arguments import TrainOptions


def train(options: TrainOptions, as_json: Json = False) -> None:
    """Train a reward model on one or more datasets.

    It learns to tell natural text from the model's samples, from text that belongs elsewhere, and
    from text with a changed number or name. It uses the probabilities of the model that wrote the
    dataset. If that model writes fluently, add a stronger one with --judge.
    """
    from rewardcli.cli.render.train import show_training
    from rewardcli.services.train import run

    out = Output(as_json)
    with Bar(out) as bar:

        def on_long_plan(note: str) -> None:
            bar.clear()
            out.note(note)

        result = run(replace(options, progress=bar), on_long_plan)
    show_training(out, result)
