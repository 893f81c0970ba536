"""Where our command line is read, or described in --help, differently from Typer's default."""

import re
from pathlib import Path
from typing import Any

from typer.core import TyperCommand, TyperGroup


class Group(TyperGroup):
    """The program as a whole. It tidies the words before any command reads them."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_switch_types(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        # --debug may stand anywhere, and the error boundary has already read it.
        words = [_expand_tilde(word) for word in args if word != "--debug"] or args
        return super().parse_args(ctx, _move_json_after_command(words))


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_switch_types(super().get_params(ctx))


def _hide_switch_types(params: list[Any]) -> list[Any]:
    for param in params:
        if getattr(param, "is_flag", False):
            param.metavar = ""  # Typer would show <bool>, as if the switch took a value.
    return params


def _move_json_after_command(words: list[str]) -> list[str]:
    """--json belongs to the command, but people also type it before the command's name."""
    command = next((i for i, word in enumerate(words) if not word.startswith("-")), len(words))
    before, rest = words[:command], words[command:]
    if "--json" not in before or len(words) == 1:
        return words
    before.remove("--json")
    return [*before, rest[0], "--json", *rest[1:]] if rest else before


def _expand_tilde(word: str) -> str:
    """Shells do not expand the tilde in --flag=~/path, which is how nanoGPT's flags are written."""
    return re.sub(r"^(--[\w-]+=)~(?=/)", lambda m: m[1] + str(Path.home()), word)
