"""Shared by the benchmarks: timing a command, and reporting against a target."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))  # for the naive loop and the makers of inputs

REWARDCLI = [sys.executable, "-m", "rewardcli"]


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float
    stdout: str


def run(*words, **env):
    """Wall time and peak resident memory of a command.

    A child starts with its parent's peak, so scripts that report memory stay small themselves.
    """
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            [*map(str, words)], stdout=out, stderr=errors, env=os.environ | env
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0), errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{words} failed:\n{out.read()}{errors.read()}")
        return Run(seconds, usage.ru_maxrss * 1024 / 1e6, out.read())


def fastest(times, *words):
    return min((run(*words) for _ in range(times)), key=lambda result: result.seconds)


def target(name, value, *, least=None, most=None):
    bound = f"at least {least}" if most is None else f"at most {most}"
    print(f"{name}: {value:,.2f} (the aim is {bound})", flush=True)


def make_checkpoint(path, **spec):
    """With random weights, in another process, so that this one never imports torch."""
    code = f"import helpers; helpers.save_checkpoint({str(path)!r}, **{spec!r})"
    run(sys.executable, "-c", code, PYTHONPATH=str(ROOT / "tests"))
    return path
