import re
import textwrap

import pytest

from rewardcli.services.audit import audit_path


@pytest.fixture
def review_of(tmp_path):
    """Audit a program. A line `# file: a/b.py` starts another file."""

    def run(program, **options):
        parts = re.split(r"^# file: (\S+)\n", textwrap.dedent(program).lstrip("\n"), flags=re.M)
        for name, text in zip(["main.py", *parts[1::2]], parts[::2], strict=True):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        return audit_path(tmp_path, **options)

    return run
