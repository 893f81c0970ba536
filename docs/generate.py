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
[`--json`](json.md), [`--config`](#flags-in-a-file) and `--debug`. Flags may be spelt with
underscores, and choices in any letter case.
Piped output is not wrapped unless `COLUMNS` is set, and a reader that leaves early, such as
`head`, does not stop the work. If a flag that takes one value is given different ones, the last is
used, with a warning.

The commands that rewardcli suggests are quoted for a POSIX shell. On Windows they are quoted for
both cmd.exe and PowerShell 7, except that a word holding `$`, `%`, a backtick or a double quote is
quoted for PowerShell alone. That quoting is tested with a stand-in for the platform, and has never
run on Windows.

## Flags in a file

`--config FILE` reads flags from a TOML file that has a table for each command.

```toml
[prepare]
model = "out-shakespeare-char"
max-blocks = 20
top-k = 40
tokenizer-option = { end_of_text = "$" }

[inspect]
dataset = "data/reward_dataset"
strict = true
```

- A key is a flag without its dashes. A switch is `true` or `false`, and a flag that can be repeated
  takes a list.
- Arguments have keys too: `dataset` (`inspect`, `export`), `datasets` (`train`, `migrate`), `path`
  (`detect`, `audit`), `paths` (`validate-bins`), `inputs` (`tokenize`), `files` (`score`), `models`
  (`compare`), `report` (`audit`) and `folder` (`demo`).
- What you type wins. It replaces a whole list, except that tokenizer options are merged by name. A
  flag also sets aside the keys that it cannot be used with, with a note: `--data` does so to
  `train-bin`, and `--prompt` to `prompts`.
- `--unset KEY` ignores one key, so that the flag has its default. This turns off a saved switch.
- Relative paths start from the current folder, as in flags, wherever the file is. `~` is your home
  folder. No shell reads the file, so a glob works only where a quoted one would.
- Every table is checked, whichever command runs. An unknown table or key is an error that names the
  nearest known one. A value of the wrong type is an error too. The file is UTF-8, up to 1 MB.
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
