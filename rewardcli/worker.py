"""Runs a function in a child process, with limits on its CPU time and memory.

A chat template or a math answer may hold an expression such as `9 ** 9 ** 9`. It can stay in C for
hours, where nothing but the end of the process stops it.
"""

import atexit
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

MEMORY = 1 << 30  # beyond what the child's imports take. Only Linux enforces it


class Stopped(Exception):
    """The function passed a limit, or its process died."""


class Worker:
    """One child for all threads. It starts when it is first needed, and again after it has ended.

    `program` is Python source that calls `serve`.
    """

    def __init__(self, program: str) -> None:
        self._program = program
        self._forget_child()
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):  # A forked process must not share its parent's pipes.
            os.register_at_fork(after_in_child=self._forget_child)

    def _forget_child(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, seconds: int, *arguments: object) -> Any:
        """The served function's result. Raises `OSError` if the child does not start."""
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                return self._exchange(seconds, arguments)
            except BaseException:  # After Ctrl-C, the next request would get this one's reply.
                self.stop()
                raise

    def _start(self) -> None:
        self.stop()
        # -P keeps the working folder's modules out, so the child is told where this package is.
        paths, home = [str(path) for path in sys.path if path], str(Path(__file__).parents[1])
        paths = paths if home in paths else [home, *paths]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", self._program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"},
        )
        assert self._process.stdout
        if not self._process.stdout.read(1):
            raise OSError(f"{sys.executable} could not run: {self._program}")

    def _exchange(self, seconds: int, arguments: object) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((seconds, arguments)))
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = process.wait()
        if status == (-signal.SIGPROF if hasattr(signal, "SIGPROF") else 1):
            raise Stopped(f"it ran for over {seconds} seconds")
        raise Stopped(f"its process ended with status {status}")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


def serve(load: Callable[[], Callable[..., object]]) -> None:
    """The child's loop. `load` returns the function to serve, and runs outside the limits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    requests, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    function = load()
    _limit_memory()
    reply = b"\n"  # says that the child is ready
    with suppress(EOFError):
        while True:
            replies.write(reply)
            replies.flush()
            seconds, arguments = pickle.load(requests)
            _end_after(seconds)
            reply = pickle.dumps(function(*arguments))
            _end_after(0)


def _end_after(seconds: int) -> None:
    """End this process after that time, even inside a C call. Zero lifts the limit."""
    if hasattr(signal, "setitimer"):  # It counts CPU time, so a busy machine changes nothing.
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _limit_memory() -> None:
    if sys.platform == "linux":
        import resource

        with suppress(OSError, ValueError):  # such as when a lower limit is in force
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY, used + MEMORY))
