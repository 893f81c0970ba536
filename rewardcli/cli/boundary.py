"""The one place where failures become messages and exit statuses."""

import io
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from rewardcli.cli.help import Group
from rewardcli.cli.output import Output
from rewardcli.errors import ConfigurationError, RewardDataPrepError
from rewardcli.pipeline.launch import is_follower


class Boundary(Group):
    def invoke(self, ctx: Any) -> Any:
        # Read from the raw words, because a usage error stops the parser before it sees them.
        as_json = "--json" in ctx.args and not is_follower()  # one object a run
        debug = "--debug" in ctx.args or ctx.params.get("debug")
        ctx.args = [word for word in ctx.args if word != "--debug"]  # valid after any command
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        try:
            with _terminate_as_interrupt():
                return super().invoke(ctx)
        except (typer.Exit, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            status, message, hints = _explain(error)
            out = Output(as_json)
            if debug or status is None:
                out.stderr.print_exception()
            out.error(type(error).__name__, message, hints)
            raise typer.Exit(status or 1) from error


def _explain(error: BaseException) -> tuple[int | None, str, tuple[str, ...]]:
    """Exit status, message and hints. No status means a bug."""
    notes = tuple(getattr(error, "__notes__", ()))
    if isinstance(error, KeyboardInterrupt):
        return 130, "Interrupted.", notes
    if isinstance(error, RewardDataPrepError):
        status = 2 if isinstance(error, ConfigurationError) else 1
        return status, error.message, error.hints + notes
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        path = context.command_path if context else "rewardcli"
        return 2, error.format_message(), (f"See: {path} --help",)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return 1, f"{where}{error.strerror or error}", notes
    if isinstance(error, MemoryError):
        return 1, "Out of memory.", notes
    return None, f"{type(error).__name__}: {error}", ("This is a bug in rewardcli.",)


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Schedulers send SIGTERM: leave as tidily as on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
