import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Two test processes share two cores, and idle OpenMP threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture(scope="session")
def fixtures():
    return FIXTURES


@pytest.fixture(scope="session")
def reference():
    """Real files written by other people's programs. Read-only."""
    folder = os.environ.get("REWARDCLI_REFERENCE_DATA")
    if not folder:
        pytest.skip("REWARDCLI_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The current folder: a writable copy of the small nanoGPT checkout in fixtures/."""
    folder = shutil.copytree(FIXTURES / "nanogpt", tmp_path / "nanogpt")
    monkeypatch.chdir(folder)
    return folder


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture(scope="session")
def cli():
    """Run the program in this process; fails unless it exits with `status` (None: any)."""
    from typer.testing import CliRunner

    from rewardcli.cli.app import app

    def run(*args, status=0, input=None, columns=200):
        words = [str(arg) for arg in args]
        env = {"COLUMNS": str(columns)}
        result = CliRunner().invoke(app, words, input=input, env=env, catch_exceptions=False)
        assert "This is a bug" not in result.stderr, result.stderr
        assert status in (None, result.exit_code), result.stdout + result.stderr
        return Result(result.exit_code, result.stdout, result.stderr)

    return run
