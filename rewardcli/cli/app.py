"""The `rewardcli` program: its commands, their panels and their examples."""

import os
import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Annotated

import typer

from rewardcli.cli import completion
from rewardcli.cli.error_boundary import ErrorBoundary
from rewardcli.cli.groups import with_flags
from rewardcli.cli.parser import Command
from rewardcli.version import __version__

_MAIN, _DATA, _REWARD, _MORE = "Reward data", "Data in and out", "Reward models", "More"

# Each command's name, help panel and example, in the order of --help. An example must fit
# on one line of it at 80 columns. The command itself is the function NAME in `commands/NAME.py`.
_COMMANDS: list[tuple[str, str, str]] = [
    ("detect", _MAIN, "data/shakespeare_char"),
    ("validate-bins", _MAIN, "data/shakespeare_char"),
    ("prepare", _MAIN, "--mode text --tokenization char"),
    ("inspect", _MAIN, "data/reward_dataset"),
    ("migrate", _MAIN, "old_dataset/"),
    ("tokenize", _DATA, "input.txt --output-dir data/mine"),
    ("export", _DATA, "data/reward_dataset --layout pairs"),
    ("train", _REWARD, "data/reward_dataset --output-dir out-reward"),
    ("score", _REWARD, "--reward out-reward --explain speech.txt"),
    ("generate", _REWARD, "--model out --prompt ROMEO:"),
    ("compare", _REWARD, "out out-tuned --data data/mine"),
    ("tune", _REWARD, "--model out --data data/mine --minutes 5"),
    ("audit", _MORE, "path/to/trainer --markdown"),
    ("demo", _MORE, ""),
]

app = typer.Typer(
    name="rewardcli",
    cls=ErrorBoundary,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda word: word.replace("_", "-"),
    },
)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"rewardcli {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show the traceback of any error.")
    ] = False,
) -> None:
    """Make reward-model training data from a corpus and a base language model.

    Each sample starts as text from the corpus, and the model writes the rest. The label is the
    share of the tokens that came from the corpus.

    Export the data to your trainer, or train a reward model on it here. Then
    use that to score and filter text, or to steer sampling.
    """


def _help_of(function: Callable[..., None]) -> str:
    """Typer would keep the docstring's line breaks, so the lines of each paragraph are joined."""
    return re.sub(r"(?<=\S)\n *(?=\S)", " ", function.__doc__ or "")


app.callback(help=_help_of(_root))(_root)
for _name, _panel, _example in _COMMANDS:
    _identifier = _name.replace("-", "_")
    _function = getattr(import_module(f"rewardcli.cli.commands.{_identifier}"), _identifier)
    _summary = _function.__doc__.splitlines()[0]
    _line = f"rewardcli {_name} {_example}".strip()
    app.command(
        _name,
        cls=Command,
        help=_help_of(_function),
        rich_help_panel=_panel,
        short_help=f"{_summary}\n[dim]{_line}[/dim]",
        epilog=f"Example: {_line}",
    )(with_flags(_function))


def main() -> None:
    # OpenMP's threads wait for each other by spinning, for milliseconds by default. When
    # another process is busy too, that makes sampling many times slower.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    completion.tidy_words()
    # Typer would build every command's flags. Only a config file needs those of the others.
    named = [one for one in app.registered_commands if [one.name] == sys.argv[1:2]]
    if named and not any(word.startswith("--config") for word in sys.argv):
        app.registered_commands = named
    app(prog_name="rewardcli")
