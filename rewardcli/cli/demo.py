import shlex
from pathlib import Path
from typing import Annotated

import typer
from rich.rule import Rule

from rewardcli.cli import options as o
from rewardcli.cli.output import Output, plain
from rewardcli.cli.prepare import run_and_show


def demo(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="A new folder, or an earlier demo.")
    ] = Path("demo"),
    as_json: o.Json = False,
) -> None:
    """Lay out a small workspace and run the main job in it.

    It needs no network. The dialogue is model-written; the model learnt from Tiny Shakespeare.
    """
    from rewardcli.cli.inspect import inspect
    from rewardcli.pipeline.demo import lay_out

    out = Output(as_json)
    config = lay_out(folder)
    out.show(Rule(plain("prepare", "bold"), align="left", style="dim"))
    report = run_and_show(config, out)
    out.json(report)
    if as_json:
        return
    out.show("", Rule(plain("inspect", "bold"), align="left", style="dim"))
    inspect(report.output_dir)
    out.show("", Rule(plain("your turn", "bold"), align="left", style="dim"))
    for line in (
        shlex.join(["cd", str(folder)]),
        "rewardcli detect data/shakespeare_char",
        "rewardcli prepare --mode text --tokenization char",
        "rewardcli migrate old_dataset/",
    ):
        out.stdout.print(plain(line, "cyan"), soft_wrap=True)
