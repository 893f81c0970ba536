"""Checks `rewardcli audit` on three releases of TRL, and times it against parsing alone.

    python benchmarks/audit_trl.py [--wheels DIR] [--stdlib]

The wheels are fetched with `pip download --no-deps`, unpacked to a temporary folder and only read.
Exits with 1 if a known flow is missed, a known non-flow is reported, or a target is missed.
"""

import argparse
import ast
import gc
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

from rewardcli.services.audit import audit_path

MAX_RATIO = 5
ROUNDS = 7

# Under trl/trainer/: (file, kind, the lines that its way must have, from source to sink).
EXPECTED = {
    "0.14.0": [
        ("grpo_trainer.py", "cross-tokenizer", [464, 481]),
        ("online_dpo_trainer.py", "cross-tokenizer", [541, 582]),
        ("online_dpo_trainer.py", "split-encode", [576, 582, 587]),
        ("online_dpo_trainer.py", "double-special-tokens", [571, 576]),
        ("dpo_trainer.py", "silent-truncation", [625]),
        ("dpo_trainer.py", "silent-truncation", [627]),
        ("dpo_trainer.py", "silent-truncation", [628]),
    ],
    "0.23.0": [("grpo_trainer.py", "retokenization", [1110, 1284])],
    "0.24.0": [("grpo_trainer.py", "cross-tokenizer", [1471, 1483, 1039])],
}
# Encodes that come before the decode, and so must end no finding.
INNOCENT = {"0.23.0": [("grpo_trainer.py", 1089)]}


def unpack(version: str, wheels: Path, into: Path) -> Path:
    pattern = f"trl-{version}-*.whl"
    if not any(wheels.glob(pattern)):
        download = ["download", "-q", "--no-deps", "--only-binary", ":all:", f"trl=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *download, "-d", wheels], check=True)
    with zipfile.ZipFile(next(wheels.glob(pattern))) as wheel:
        wheel.extractall(into / version)
    return into / version


def check_flows(version: str, tree: Path) -> bool:
    findings, results = audit_path(tree).findings, []
    for file, kind, lines in EXPECTED[version]:
        found = any(
            (f.kind, f.source.file, f.sink.file) == (kind, *[f"trl/trainer/{file}"] * 2)
            and (f.source.line, f.sink.line) == (lines[0], lines[-1])
            and set(lines) <= {step.line for step in f.steps}
            for f in findings
        )
        results.append(report(found, f"{file} {' -> '.join(map(str, lines))} {kind}"))
    for file, line in INNOCENT.get(version, ()):
        clean = all(str(f.sink) != f"trl/trainer/{file}:{line}" for f in findings)
        results.append(report(clean, f"{file} {line} is not reported"))
    return all(results)


def check_speed(tree: Path) -> bool:
    def parse() -> None:
        for path in tree.rglob("*.py"):
            ast.parse(path.read_bytes())

    rounds = [(seconds(parse), seconds(lambda: audit_path(tree))) for _ in range(ROUNDS)]
    parsing, auditing = map(min, zip(*rounds, strict=True))
    ratio = auditing / parsing
    return report(
        ratio <= MAX_RATIO, f"audit {auditing:.2f} s, parse {parsing:.2f} s: {ratio:.1f}x"
    )


def seconds(work: Callable[[], object]) -> float:
    gc.collect()  # so that neither side pays for the other's garbage
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def report(passed: bool, what: str) -> bool:
    print(f"  {'ok    ' if passed else 'FAILED'} {what}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--wheels", type=Path, help="a folder in which to keep the wheels")
    parser.add_argument("--stdlib", action="store_true", help="also audit the standard library")
    options, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for version in EXPECTED:
            print(f"TRL {version}")
            tree = unpack(version, options.wheels or Path(scratch), Path(scratch))
            results += [check_flows(version, tree), check_speed(tree)]
    if options.stdlib:
        print("Standard library")
        review = audit_path(Path(sysconfig.get_path("stdlib")), include_tests=True)
        results.append(report(not review.findings, review.summary()))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
