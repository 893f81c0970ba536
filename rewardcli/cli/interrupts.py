"""Makes Ctrl-C and a scheduler's SIGTERM stop any command, and in the same tidy way."""

import signal
import sys
import threading
from _thread import interrupt_main
from collections.abc import Iterator
from contextlib import contextmanager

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
