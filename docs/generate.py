"""Write commands.md from --help, and with --picture the README's picture. Run by `make docs`."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from rewardcli.cli.app import app

DOCS = Path(__file__).parent
INTRODUCTION = """# Commands

Generated from `--help` by `make docs`.

Results go to stdout; progress, warnings and errors to stderr. Every command takes
[`--json`](json.md) and `--debug`. Flags may be spelt with underscores, and choices in any letter
case. Piped output is not wrapped unless `COLUMNS` is set, and a reader that leaves early, such as
`head`, does not stop the work. If a flag that takes one value is given different ones, the last is
used, with a warning.

The commands that rewardcli suggests are quoted for a POSIX shell. On Windows they are quoted for
both cmd.exe and PowerShell 7, except that a word holding `$`, `%`, a backtick or a double quote is
quoted for PowerShell alone. That quoting is tested with a stand-in for the platform, and has never
run on Windows.
"""


def output_of(*words, **env):
    # Typer turns colour on when it sees some CI systems, so the environment is a bare one.
    kept = {key: os.environ[key] for key in ("PATH", "HOME", "SYSTEMROOT") if key in os.environ}
    env = kept | {"COLUMNS": "96", "PYTHONIOENCODING": "utf-8"} | env
    command = [sys.executable, "-m", "rewardcli", *words]
    return subprocess.run(
        command, env=env, check=True, capture_output=True, encoding="utf-8"
    ).stdout


def reference():
    sections = [INTRODUCTION]
    for name in [None, *(command.name for command in app.registered_commands)]:
        lines = output_of(*filter(None, [name]), "--help").splitlines()
        body = "\n".join(line.rstrip() for line in lines).strip("\n")
        sections.append((f"## {name}\n\n" if name else "") + f"```text\n{body}\n```\n")
    return "\n".join(sections)


def picture():
    console = Console(record=True, width=88, file=io.StringIO(), force_terminal=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        output_of("demo", ".")
        for line in (
            "prepare --mode text --tokenization char",
            "inspect data/reward_dataset --show 2",
        ):
            console.print(Text.assemble(("$ ", "dim"), (f"rewardcli {line}", "bold")))
            shown = output_of(*line.split(), COLUMNS="88", FORCE_COLOR="1", TERM="xterm-256color")
            console.print(Text.from_ansi(shown))
    svg = console.export_svg(title="rewardcli", unique_id="rewardcli")
    start, stop = svg.index("@font-face"), svg.index(".rewardcli-matrix")
    return svg[:start] + svg[stop:]  # without its web fonts, the picture loads nothing


if __name__ == "__main__":
    (DOCS / "commands.md").write_text(reference(), encoding="utf-8")
    if "--picture" in sys.argv:
        (DOCS / "terminal.svg").write_text(picture(), encoding="utf-8")
