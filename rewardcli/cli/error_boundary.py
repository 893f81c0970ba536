"""The one place where failures and interrupts become messages and exit statuses."""

import io
import re
import signal
import sys
import threading
from _thread import interrupt_main
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from rewardcli.cli.help import Group
from rewardcli.cli.render.output import Output
from rewardcli.errors import ConfigurationError, RewardDataPrepError, public_type
from rewardcli.torchrun import is_follower

_PATH_FAULTS = {
    FileNotFoundError: "does not exist",
    IsADirectoryError: "is a folder, not a file",
    NotADirectoryError: "is a file, or under one, where a folder is needed",
}


class ErrorBoundary(Group):
    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        if not args:  # Typer shows the help by raising
            return super().parse_args(ctx, args)
        # Read from the raw words, because a usage error stops the parser before it sees them.
        ctx.meta["json"] = "--json" in args and not is_follower()  # one object a run
        ctx.meta["debug"] = "--debug" in args
        words = _json_after_command([_at_home(w) for w in args if w != "--debug"] or args)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        with _reported(ctx):
            return super().parse_args(ctx, words)

    def invoke(self, ctx: Any) -> Any:
        with _reported(ctx), dependable_interrupts():
            return super().invoke(ctx)


def _json_after_command(words: list[str]) -> list[str]:
    """The flag belongs to the command, but people also type it first."""
    command = next((i for i, word in enumerate(words) if not word.startswith("-")), len(words))
    before, rest = words[:command], words[command:]
    if "--json" not in before or len(words) == 1:
        return words
    before.remove("--json")
    return [*before, rest[0], "--json", *rest[1:]] if rest else before


def _at_home(word: str) -> str:
    """Shells leave the tilde in --flag=~/path, which is how nanoGPT's flags are written."""
    return re.sub(r"^(--[\w-]+=)~(?=/)", lambda m: m[1] + str(Path.home()), word)


@contextmanager
def _reported(ctx: Any) -> Iterator[None]:
    try:
        yield
    except (typer.Exit, BrokenPipeError):
        raise
    except (Exception, KeyboardInterrupt) as error:
        kind, message, hints = _explain(error)
        out = Output(ctx.meta["json"])
        if ctx.meta["debug"] or kind == "Bug":
            out.stderr.print_exception()
        out.error(kind, message, [*hints, *getattr(error, "__notes__", ())])
        status = {"KeyboardInterrupt": 130, ConfigurationError.__name__: 2}.get(kind, 1)
        raise typer.Exit(status) from error


def _explain(error: BaseException) -> tuple[str, str, tuple[str, ...]]:
    """Type, message and hints. Programs read the type, so it is never another library's name."""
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
    if isinstance(error, MemoryError):
        return "MemoryError", "Out of memory.", ()
    return "Bug", f"{type(error).__name__}: {error}", ("This is a bug in rewardcli.",)


_RETRY_SECONDS = 0.02


@contextmanager
def dependable_interrupts() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual_hook = sys.unraisablehook
    retries: list[threading.Timer] = []

    def retry(lost: "sys.UnraisableHookArgs") -> None:
        # Python drops an interrupt that lands in a C callback, as it often does while numba
        # compiles. Sent at once, it would land in this hook and be dropped again.
        if lost.exc_type is KeyboardInterrupt:
            retries.append(threading.Timer(_RETRY_SECONDS, interrupt_main, [signal.SIGTERM]))
            retries[-1].start()
        else:
            usual_hook(lost)

    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = retry
    try:
        yield
    except Exception:
        if retries:  # the callback that it cut short has left something undone
            raise KeyboardInterrupt from None
        raise
    finally:
        for timer in retries:
            timer.cancel()
        sys.unraisablehook = usual_hook
        signal.signal(signal.SIGTERM, usual_handler)
