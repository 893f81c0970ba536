"""Runs the small programs in programs/*.txt and compares findings with their comments.

`=== name` starts a program. `# source` marks where findings start and `# KIND` where one ends;
a program without marks must give no finding.
"""

import re
from pathlib import Path

import pytest

from rewardcli.audit.review import KINDS


def programs():
    for path in sorted((Path(__file__).parent / "programs").glob("*.txt")):
        parts = re.split(r"^=== (.+)\n", path.read_text(), flags=re.M)
        for name, program in zip(parts[1::2], parts[2::2], strict=True):
            yield pytest.param(program, id=f"{path.stem}: {name}")


@pytest.mark.parametrize("program", list(programs()))
def test_findings_are_exactly_the_marked_ones(program, review_of, tmp_path):
    review = review_of(program)
    marks = {
        (word, path.relative_to(tmp_path).as_posix(), number)
        for path in tmp_path.rglob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        for word in line.partition("  # ")[2].split()
    }
    found = {(f.kind, f.sink.file, f.sink.line) for f in review.findings}
    found |= {
        ("source", f.source.file, f.source.line) for f in review.findings if f.source != f.sink
    }
    assert review.warnings == ()
    assert {word for word, _, _ in marks} <= {"source", *KINDS}
    assert found == marks
