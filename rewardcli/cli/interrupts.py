"""Ctrl-C and SIGTERM, from the program's first moment to its last. It imports nothing heavy."""

import signal
import sys
import threading
from _thread import interrupt_main
from collections.abc import Iterator
from contextlib import contextmanager

_RETRY_SECONDS = 0.02

_postponed: list[int] = []


def _signals() -> list[signal.Signals]:
    """A job that a script starts in the background ignores Ctrl-C, and must go on doing so."""
    is_ignored = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    return [signal.SIGTERM] if is_ignored else [signal.SIGTERM, signal.SIGINT]


@contextmanager
def postponed() -> Iterator[None]:
    """Keep any interrupt for `dependable`, since nothing can report one while the program loads."""
    for number in _signals():
        signal.signal(number, lambda number, _: _postponed.append(number))
    try:
        yield
    finally:
        # Only Python's own exit is left, in which its handler would print a traceback.
        for number in _signals():
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def dependable() -> Iterator[None]:
    """Make every interrupt a KeyboardInterrupt, even one that is dropped or becomes an error."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual_hook, was_interrupted = sys.unraisablehook, False
    retries: list[threading.Timer] = []

    def interrupt(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    def retry(lost: "sys.UnraisableHookArgs") -> None:
        # Python drops an interrupt that lands in a C callback, as it often does while numba
        # compiles. If we resent it at once, it would land in this hook and be dropped again.
        if lost.exc_type is KeyboardInterrupt:
            retries.append(threading.Timer(_RETRY_SECONDS, interrupt_main, [signal.SIGTERM]))
            retries[-1].start()
        else:
            usual_hook(lost)

    usual_handlers = {number: signal.signal(number, interrupt) for number in _signals()}
    sys.unraisablehook = retry
    try:
        if _postponed:
            interrupt()
        yield
    except Exception:
        if was_interrupted:  # The error comes from an import or a callback that was cut short.
            raise KeyboardInterrupt from None
        raise
    finally:
        for timer in retries:
            timer.cancel()
        sys.unraisablehook = usual_hook
        for number, handler in usual_handlers.items():
            signal.signal(number, handler)
