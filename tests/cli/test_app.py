"""What holds for every command: start-up, completion, errors, and users' text."""

import ctypes
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import save_checkpoint
from rich.console import Console

import rewardcli
from rewardcli.cli.app import _COMMANDS
from rewardcli.cli.render import bar as bar_module
from rewardcli.cli.render.output import Output

CHAR = "data/shakespeare_char"
NAMES = [name for name, _, _ in _COMMANDS]
SCRIPT = Path(sys.executable).with_name("rewardcli")


def run(*words, **env):
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | env, check=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", ["--help", f"detect {CHAR}", f"validate-bins {CHAR} data/shakespeare"]
)
def test_light_commands_import_nothing_heavy(workspace, words):
    result = run(sys.executable, "-X", "importtime", "-m", "rewardcli", *words.split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "numba", "sklearn", "transformers", "pyarrow"}


def test_help_puts_the_main_five_first_each_with_an_example(cli):
    shown = cli("--help", columns=80).stdout
    assert sorted(NAMES, key=lambda name: shown.index(f"rewardcli {name}"))[:5] == [
        "detect", "validate-bins", "prepare", "inspect", "migrate",
    ]  # fmt: skip
    assert all(f"rewardcli {name} {example}" in shown for name, _, example in _COMMANDS)  # unbroken
    assert cli("--json", "--version").stdout == f"rewardcli {rewardcli.__version__}\n"


@pytest.mark.parametrize("name", NAMES)
def test_wrong_usage_is_status_2_and_one_json_object(cli, name):
    error = cli(name, "--json", "--no-such-flag", status=2).json["error"]
    assert error.keys() == {"type", "message", "hints"}
    shown = cli(name, "--help").stdout
    assert "--json" in shown
    assert not re.search(r"<(bool|Path|list|str)", shown)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pre", "prepare"),
        ("prepare --tokeniza", "--tokenization"),
        ("prepare --mode b", "binary"),
        ("prepare --tokenization ch", "char"),
        ("prepare --mode = t", "text"),  # This is how bash splits --mode=t.
        ("prepare --seed = 1 --input_mode = b", "binary"),
    ],
)
def test_completion_installs_and_completes(tmp_path, typed, offered):
    script = (
        "rewardcli --install-completion >/dev/null && source ~/.bashrc\n"
        f"COMP_WORDS=(rewardcli {typed}); COMP_CWORD={len(typed.split())}\n"
        '_rewardcli_completion rewardcli; echo "${COMPREPLY[@]}"'
    )
    path = f"{SCRIPT.parent}{os.pathsep}{os.environ['PATH']}"
    assert run("bash", "-c", script, HOME=str(tmp_path), PATH=path).stdout.split() == [offered]


def test_fish_and_zsh_get_the_flag_back_with_its_value():
    asked = {"_REWARDCLI_COMPLETE": "complete_fish", "_TYPER_COMPLETE_FISH_ACTION": "get-args"}
    line = "rewardcli prepare --seed=1 --mode=t"
    assert run(SCRIPT, **asked, _TYPER_COMPLETE_ARGS=line).stdout == "--mode=text\n"


INTERRUPTED_IMPORT = """
import signal, sys, tomllib
from importlib.metadata import EntryPoint

class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.{signal})
            except KeyboardInterrupt:
                raise ImportError("Some libraries turn it into an error.")

with open({project!r}, "rb") as file:
    entry = tomllib.load(file)["project"]["scripts"]["rewardcli"]
sys.meta_path.insert(0, Interrupter())
EntryPoint("rewardcli", entry, "console_scripts").load()()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name"), [("typer", "SIGINT"), ("rich", "SIGTERM"), ("numpy", "SIGINT")]
)
def test_an_interrupt_while_the_program_loads_prints_no_traceback(workspace, module, name):
    project = str(Path(__file__).parents[2] / "pyproject.toml")
    script = INTERRUPTED_IMPORT.format(module=module, signal=name, project=project)
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){script}"
    result = run(sys.executable, "-c", script, "detect", CHAR, "--json")
    assert (result.returncode, result.stderr) == (130, "error: Interrupted.\n")
    assert json.loads(result.stdout)["error"]["type"] == "KeyboardInterrupt"


def test_an_interrupt_while_python_exits_prints_no_traceback():
    script = (
        "import atexit, signal; from rewardcli.__main__ import main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "atexit.register(signal.raise_signal, signal.SIGINT); main()"
    )
    result = run(sys.executable, "-c", script, "--version")
    assert (result.stdout, result.stderr) == (f"rewardcli {rewardcli.__version__}\n", "")


def test_tracebacks_only_under_debug(cli, workspace):
    assert "Traceback" not in cli("detect", "none.txt", status=1).stderr
    assert "Traceback" in cli("detect", "none.txt", "--debug", status=1).stderr
    assert "Traceback" in cli("--debug", "detect", "none.txt", status=1).stderr


def test_a_bug_shows_its_traceback_and_fails(cli, workspace, monkeypatch):
    monkeypatch.setattr("rewardcli.services.detect.run", lambda *args: [][0])
    with pytest.raises(AssertionError, match=r"(?s)Traceback.*IndexError.*This is a bug"):
        cli("detect", CHAR)


def test_paths_stay_text(cli, workspace):
    name = "[bold]:smile:\x1b[31m$(x) é\u202e"
    shutil.copytree(CHAR, name)
    shown = cli("detect", name).stdout
    assert "[bold]:smile:\\x1b[31m$(x) é\\u202e (token files)" in shown
    assert "--data '[bold]:smile:" in shown
    assert "[/x]" in cli("detect", "[/x]", status=1).stderr
    narrow = run(SCRIPT, "validate-bins", name, "--vocab-size", "9", PYTHONIOENCODING="ascii")
    assert (narrow.returncode, narrow.stderr) == (1, "")
    assert "\\xe9" in narrow.stdout


def test_a_path_that_looks_like_a_flag_can_be_pasted(cli, workspace):
    shutil.copytree(CHAR, "-x")
    assert "prepare --data ./-x" in cli("detect", "./-x").stdout


def test_a_tilde_after_an_equals_sign_is_the_home_folder(cli, workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cli("tokenize", CHAR, "--output_dir=~/tokens")
    assert (tmp_path / "tokens/train.bin").exists()


def test_a_glob_under_a_folder_with_brackets(cli, workspace):
    shutil.copytree(CHAR, "d [1]")
    assert len(cli("validate-bins", "d [1]/*.bin", "--json").json["files"]) == 2


def test_piped_rows_are_whole_and_unpadded(workspace, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    folder = shutil.copytree(CHAR, "long" * 30)
    lines = run(SCRIPT, "detect", folder).stdout.splitlines()
    assert lines[0].split() == ["Path", folder, "(token", "files)"]
    assert lines == [line.rstrip() for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_reader_that_leaves_stops_no_work(workspace, fixtures, flags):
    folders = [shutil.copytree(fixtures / "legacy/v1_char", name) for name in "ab"]
    reading, writing = os.pipe()
    os.close(reading)
    words = [SCRIPT, "migrate", *folders, *flags]
    result = subprocess.run(words, stdout=writing, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writing)
    assert (result.returncode, "Broken" in result.stderr) == (0, False)
    assert Path("b/manifest.json").exists()


def test_a_closed_stdout_is_no_failure(workspace):
    assert run("bash", "-c", f"'{SCRIPT}' detect {CHAR} >&-").returncode == 0


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"detect {CHAR} --json", "standard output: No space left on device"),
        (f"detect {CHAR}", "standard output: No space left on device"),
        ("detect none.txt --json", "none.txt does not exist."),
        ("--help", "No space left on device"),
    ],
)
def test_output_to_a_full_disk_is_a_plain_error(workspace, words, message):
    result = run("bash", "-c", f"'{SCRIPT}' {words} > /dev/full", PYTHONUNBUFFERED="")
    assert (result.returncode, result.stderr) == (1, f"error: {message}\n")


@pytest.mark.parametrize(
    "words",
    [
        "detect loop",
        f"detect {CHAR} --tokenizer-path loop",
        f"validate-bins {CHAR} loop/train.bin",
        "prepare --model loop",
        "prepare --train-bin loop",
        "inspect loop",
        f"migrate {CHAR} loop --output-dir copies",
        f"tokenize {CHAR} --output-dir loop",
        "export loop",
        "train loop",
        "score --reward loop",
        "generate --model loop",
        "compare loop --data loop",
        "audit loop",
        "demo loop",
    ],
)
def test_a_loop_of_symbolic_links_is_named(cli, workspace, words):
    Path("loop").symlink_to("back")
    Path("back").symlink_to("loop")
    error = cli(*words.split(), "--json", status=1).json["error"]
    assert error["message"].startswith("loop")
    assert "symbolic links form a loop" in error["message"]


def test_a_loop_that_a_service_meets_is_no_bug(cli, workspace, monkeypatch):
    Path("loop").symlink_to("loop")
    monkeypatch.setattr(
        "rewardcli.services.detect.run", lambda *_: Path("loop").resolve(strict=True)
    )
    assert cli("detect", CHAR, "--json", status=1).json["error"]["type"] == "OSError"


def test_the_last_of_two_values_wins_with_a_warning(cli, workspace):
    result = cli("validate-bins", CHAR, "--vocab-size", "3", "--vocab_size=65", "--json")
    warning = (
        "--vocab-size takes one value, but was given '3' and then '65'. Only the last is used."
    )
    assert (result.json["warnings"], result.stderr) == ([warning], f"warning: {warning}\n")
    assert cli("validate-bins", CHAR, "--json").json["warnings"] == []


def test_two_spellings_of_a_flag_are_one_flag(cli, workspace):
    shown = cli("prepare", "--model_path", "a.pt", "--model", "b.pt", status=1).stderr
    assert "warning: --model takes one value, but was given 'a.pt' and then 'b.pt'" in shown


@pytest.mark.parametrize(
    "words",
    [
        "detect none --dtype uint16 --dtype uint16 --verbose --verbose",
        "inspect none --index 1 --index 2",
        "validate-bins -- --dtype a --dtype b",
    ],
)
def test_a_repeat_that_loses_nothing_gets_no_warning(cli, workspace, words):
    assert "takes one value" not in cli(*words.split(), status=1).stderr


@pytest.mark.parametrize("naps", [0, 1000])
def test_an_interrupt_inside_a_c_callback_is_not_lost(cli, workspace, monkeypatch, naps):
    def compile_kernels(*_):
        ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGTERM))()
        for _ in range(naps):
            time.sleep(0.01)
        woke.append(naps)
        raise RuntimeError("no compiled object yet")

    woke = []
    monkeypatch.setattr("rewardcli.services.detect.run", compile_kernels)
    assert cli("detect", CHAR, status=130).stderr == "error: Interrupted.\n"
    assert 1000 not in woke


@pytest.mark.slow
def test_id_work_succeeds_offline_and_text_work_names_the_flag(workspace, tmp_path):
    with socket.socket() as closed:  # bound but not listening, so it refuses connections
        closed.bind(("127.0.0.1", 0))
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
        }
        save_checkpoint("gpt2.pt", rows=50304, width=8)
        job = [
            SCRIPT,
            "prepare",
            "--model",
            "gpt2.pt",
            "--data",
            "data/shakespeare",
            "--max-blocks",
            "1",
        ]
        assert run(*job, **env).returncode == 0
        assert run(SCRIPT, "validate-bins", "data/shakespeare", **env).returncode == 0
        text = run(*job, "--mode", "text", **env)
    assert text.returncode == 1
    assert "--tokenizer-path" in text.stderr


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress(monkeypatch, is_terminal):
    out, now = Output(), [0.0]
    out.stderr = Console(
        file=io.StringIO(), force_terminal=is_terminal, force_interactive=is_terminal, width=80
    )
    monkeypatch.setattr(bar_module, "monotonic", lambda: now[0])
    with bar_module.Bar(out) as bar:
        bar("Loading", 0, 0)
        for second in range(601):
            now[0] = second
            bar("Sampling", 5000 + second * 10, 20_000, "tokens")  # resumed work is not speed
    text = out.stderr.file.getvalue()
    if is_terminal:
        assert "━" in text
        assert "10 tokens/s  15.0 min left" in text
    else:
        assert "\x1b" not in text
        assert len(text.splitlines()) == 13
        assert text.splitlines()[-1] == "Sampling:  53%  10 tokens/s  15.7 min left"


@pytest.mark.parametrize(
    ("batches", "prefill", "ramp"), [(1, 30, 20), (1, 0, 40), (6, 12, 8), (20, 0.5, 2)]
)
def test_no_estimate_is_wild_while_sampling_warms_up(monkeypatch, batches, prefill, ramp):
    """A job of three minutes. In each batch, nothing is written at first, and then ever more."""
    times = np.arange(0, 180, 0.1)
    speed = ((times % (180 / batches) - prefill) / ramp).clip(0, 1)
    written, now, shown = np.ceil(1000 * speed.cumsum()).astype(int).tolist(), [0.0], []
    out = Output()
    out.stderr = Console(file=io.StringIO(), force_terminal=True, force_interactive=True)
    monkeypatch.setattr(bar_module, "monotonic", lambda: now[0])
    monkeypatch.setattr(bar_module, "duration", lambda left: shown.append((now[0], left)))
    with bar_module.Bar(out) as bar:
        for now[0], done in zip(times.tolist(), written, strict=True):
            bar("Sampling", done, written[-1], "tokens")
    assert shown[0][0] < 90
    assert all(180 / 2 < elapsed + left < 180 * 2 for elapsed, left in shown)


def test_a_terminal_wraps_prose_but_never_a_command():
    out, command = Output(), "rewardcli inspect " + "folder/" * 10
    out.stderr = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=40)
    out.error("InputError", "word " * 12, [f"See: {command}"])
    first, second, hint = map(str.rstrip, out.stderr.file.getvalue().splitlines())
    assert (first, second) == ("error:" + " word" * 6, " " * 6 + " word" * 6)
    assert hint == f"hint: See: {command}"


def test_the_public_api():
    errors = {name for name in rewardcli.__all__ if name.endswith("Error")}
    assert set(rewardcli.__all__) - errors == {
        *("compare", "generate", "train_reward", "tune"),
        *("detect", "inspect", "score", "validate_bins", "load_reward", "export"),
        "BaseTokenizer", "ConfigurationValidator", "DataLoader", "RewardDataConfig",
        "RewardDataset", "TokenizationInfo", "TokenizationManager", "build_tokenizer",
        "create_reward_dataloaders", "migrate", "prepare", "print_dataset_info",
        "reward_function", "save_reward_dataset",
    }  # fmt: skip
    assert all(callable(getattr(rewardcli, name)) for name in rewardcli.__all__)
    assert all(
        issubclass(getattr(rewardcli, name), rewardcli.RewardDataPrepError) for name in errors
    )
    assert not hasattr(rewardcli, "no_such_name")
