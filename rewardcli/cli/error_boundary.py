"""The one place where failures and interrupts become messages and exit statuses."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import typer

from rewardcli.cli import interrupts
from rewardcli.cli.parser import Group
from rewardcli.cli.render.output import Output, discard
from rewardcli.errors import ConfigurationError, RewardDataPrepError, public_type
from rewardcli.torchrun import is_follower

_PATH_FAULTS = {
    FileNotFoundError: "does not exist",
    IsADirectoryError: "is a folder, not a file",
    NotADirectoryError: "is a file, or under one, where a folder is needed",
}


class ErrorBoundary(Group):
    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        # These flags are read from the raw words, because a usage error can stop the parser first.
        # Under torchrun, only the first rank prints the JSON object.
        ctx.meta["json"] = "--json" in args and not is_follower()
        ctx.meta["debug"] = "--debug" in args
        ctx.meta["bare"] = not args
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        with _reported(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _reported(ctx), interrupts.dependable():
            return super().invoke(ctx)


@contextmanager
def _reported(ctx: Any) -> Iterator[None]:
    try:
        yield
    except (typer.Exit, BrokenPipeError):
        raise
    except (Exception, KeyboardInterrupt) as error:
        if ctx.meta["bare"] and isinstance(error, typer.TyperException):
            raise  # With no arguments, Typer shows the help by raising an exception.
        kind, message, hints = explain(error)
        out = Output(ctx.meta["json"])
        with suppress(OSError):  # The message may have nowhere to go, but the status still counts.
            if ctx.meta["debug"] or kind == "Bug":
                out.stderr.print_exception()
            out.error(kind, message, [*hints, *getattr(error, "__notes__", ())])
        _drop_unwritable_output()
        status = {"KeyboardInterrupt": 130, ConfigurationError.__name__: 2}.get(kind, 1)
        raise typer.Exit(status) from error


def _drop_unwritable_output() -> None:
    """Python would try again to write it at exit, print that failure, and exit with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            discard(stream)


def explain(error: BaseException) -> tuple[str, str, tuple[str, ...]]:
    """Return the type, message and hints. Programs read the type, so its names are our own."""
    if isinstance(error, KeyboardInterrupt):
        return "KeyboardInterrupt", "Interrupted.", ()
    if isinstance(error, RewardDataPrepError):
        return public_type(error), error.message, error.hints
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        path = context.command_path if context else "rewardcli"
        return ConfigurationError.__name__, error.format_message(), (f"See: {path} --help",)
    if isinstance(error, OSError):
        if error.filename and (fault := _PATH_FAULTS.get(type(error))):
            return "OSError", f"{error.filename} {fault}.", ()
        where = f"{error.filename}: " if error.filename else ""
        return "OSError", f"{where}{error.strerror or error}", ()
    if isinstance(error, RuntimeError) and str(error).startswith("Symlink loop"):
        return "OSError", f"{error}.", ()  # Path.resolve raises this before Python 3.13.
    if isinstance(error, MemoryError):
        return "MemoryError", "Out of memory.", ()
    return "Bug", f"{type(error).__name__}: {error}", ("This is a bug in rewardcli.",)
