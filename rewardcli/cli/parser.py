"""Where our command line is read, or described in --help, differently from Typer's default."""

import errno
import re
from collections.abc import Iterator
from copy import copy
from pathlib import Path
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from rewardcli.cli.render.output import warnings_from_parser
from rewardcli.errors import InputError
from rewardcli.torchrun import is_follower


class Group(TyperGroup):
    """The program as a whole. It tidies the words before any command reads them."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_switch_types(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        # --debug may stand anywhere, and the error boundary has already read it.
        words = [_expand_tilde(word) for word in args if word != "--debug"] or args
        return super().parse_args(ctx, _move_json_after_command(words))


class Command(TyperCommand):
    """One command. It makes the checks that hold for every command's flags and paths."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_switch_types(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, list(args))  # The parser empties the list that it is given.
        ctx.meta["warnings"] = [] if is_follower() else list(self._repeated_flags(ctx, args))
        return rest

    def invoke(self, ctx: Any) -> Any:
        for param in self.params:
            value = ctx.params.get(param.name)
            # A model or a tokenizer is a string, because it may also be a name on the hub.
            is_path = param.metavar in ("MODEL", "PATH")
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Path) or (item and is_path):
                    _refuse_link_loop(Path(item))
        with warnings_from_parser(ctx.meta["warnings"]):
            return super().invoke(ctx)

    def _repeated_flags(self, ctx: Any, args: list[str]) -> Iterator[str]:
        """Warn of each flag that takes one value but was given different ones."""
        # Typer keeps only the last value, so we parse again with options that collect them all.
        options = [copy(p) for p in self.params if isinstance(p, TyperOption)]
        options = [option for option in options if not (option.multiple or option.is_flag)]
        parser = self.make_parser(ctx)
        for option in options:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        given = parser.parse_args(list(args))[0]
        for option in options:
            values = given.get(str(option.name), [])
            if len(set(values)) > 1:
                yield (
                    f"{option.opts[0]} takes one value, but was given "
                    f"{' and then '.join(map(repr, values))}. Only the last is used."
                )


def _refuse_link_loop(path: Path) -> None:
    try:
        path.stat()
    except OSError as error:  # The command explains any other fault of its paths.
        if error.errno == errno.ELOOP:
            raise InputError(
                f"{path} cannot be opened, because its symbolic links form a loop.",
                "Point the link at a real file or folder, or remove it.",
            ) from error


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
