"""--config: flags from a TOML file."""

import json
from pathlib import Path

import pytest
import typer
from helpers import bins

from rewardcli.cli.app import app

CHAR, MODEL = "data/shakespeare_char", "out-shakespeare-char"
COMMANDS = typer.main.get_command(app).commands
SMALL = f'[prepare]\nmodel = "{MODEL}"\nmax-blocks = 2\nsamples-per-chunk = 2\nblock-size = 8\n'


@pytest.fixture
def run(cli, workspace):
    def with_file(text, *words, **options):
        Path("run.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli(*words, "--config", "run.toml", **options)

    return with_file


def settings(folder="data/reward_dataset"):
    return json.loads((Path(folder) / "manifest.json").read_text())["settings"]


def test_a_file_gives_the_same_dataset_as_its_flags(cli, run):
    run(SMALL + "temperature = 2\ntop_k = 5\noutput-dir = 'a'\n[inspect]\nshow = 1", "prepare")
    flags = "--max-blocks 2 --samples-per-chunk 2 --block-size 8 --temperature 2 --top-k 5"
    cli("prepare", *flags.split(), "--output-dir", "b")
    assert (bins("a"), settings("a")) == (bins("b"), settings("b"))


def test_a_flag_wins_even_with_its_default_value_and_unset_restores_one(run):
    text = SMALL + "seed = 7\ntop-k = 5\ntop-p = 0.5\ndry-run = true"
    run(text, "prepare", "--seed", 42, "--unset", "top_k", "--unset", "dry-run")
    assert [settings()[key] for key in ("seed", "top_k", "top_p")] == [42, None, 0.5]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_of_every_command_can_be_saved(name, tmp_path):
    examples = {bool: True, int: 33, float: 0.5, list[int]: [3], list[str]: ["a=b"]}
    by_name = {"encoding": "cp1252", "device": "cpu", "negatives": "edited", "memory": "1GB"}
    lines, words = [f"[{name}]"], []
    for param in (param for param in COMMANDS[name].params if param.expose_value):
        value = by_name.get(param.name) or examples.get(param.type_descriptor.annotation, "a")
        if param.metavar == "WORD":
            value = param.shell_complete(typer.Context(COMMANDS[name]), "")[0].value
        lines.append(f"{param.opts[0].lstrip('-')} = {json.dumps(value)}")
        flag = [param.opts[0]] if param.opts[0].startswith("-") else []
        words += flag if value is True else [*flag, str(value[0] if type(value) is list else value)]
    (tmp_path / "all.toml").write_text("\n".join(lines))

    def parsed(*args):
        parent = typer.Context(typer.main.get_command(app))
        return COMMANDS[name].make_context(name, list(args), parent).params

    assert parsed("--config", str(tmp_path / "all.toml")) == parsed(*words)


@pytest.mark.parametrize(
    "text",
    [
        f'\ufeff[validate-bins]\r\n# Ours.\r\npaths = ["{CHAR}"]\r\n\r\nvocab-size = 99\r\n',
        f"[Validate_Bins]\nPATHS = '{CHAR}'\n--vocab_size = 99",
        f'validate-bins = {{paths = ["{CHAR}"], vocab-size = 99}}',
    ],
)
def test_files_as_people_save_them(run, text):
    assert [f["vocab_size"] for f in run(text, "validate-bins", "--json").json["files"]] == [99, 99]


def test_typed_arguments_replace_the_saved_ones(run):
    text = f'[validate-bins]\npaths = ["none", "{CHAR}"]\njson = true'
    assert len(run(text, "validate-bins", f"{CHAR}/val.bin").json["files"]) == 1


def test_json_in_the_file_also_covers_a_failure(run):
    assert run("[detect]\njson = true\npath = 'no'", "detect", status=1).json["error"]


def test_config_may_come_before_the_command(cli, run):
    run(f"[detect]\npath = '{CHAR}'", "detect")
    assert cli("--config", "run.toml", "--json", "detect").json["vocab_size"] == 65
    assert cli("--config=run.toml", "detect", "--json").json["vocab_size"] == 65


def test_tokenizer_options_are_merged_by_key(run):
    text = "[detect]\ntokenization = 'ids'\ntokenizer-option = {vocab-size = 70, end_of_text = 3}"
    words = ["detect", "data/shakespeare_char/val.bin", "--json", "--tokenizer-option"]
    assert run(text, *words, "end_of_text=4", status=None).json["vocab_size"] == 70
    assert run(text, *words, "vocab_size=80", status=None).json["vocab_size"] == 80


@pytest.mark.parametrize(
    ("keys", "flags", "dropped"),
    [
        ("train-bin = 'a'\nval-bin = 'b'", f"--data {CHAR}", ["train-bin", "val-bin"]),
        ("data = 'a'", f"--train-bin {CHAR}/train.bin --val-bin {CHAR}/val.bin", ["data"]),
        ("kernel = 'compiled'", "--precision bfloat16", ["kernel"]),
        ("tokenizer-path = 'a'", "--tokenization CHAR", ["tokenizer-path"]),
        ("kernel = 'torch'", "--precision bfloat16", []),
    ],
)
def test_a_flag_wins_over_the_keys_that_it_excludes(run, keys, flags, dropped):
    notes = run(SMALL + keys, "prepare", *flags.split(), "--json").json["notes"]
    assert [note.split()[0] for note in notes if "in run.toml is not used" in note] == dropped


def test_the_classic_recipe_sets_aside_a_saved_time(run):
    said = run("[train]\nminutes = 5", "train", "absent", "--recipe", "classic", status=2).stderr
    assert "minutes in run.toml is not used" in said


def test_one_prompt_wins_over_a_saved_file_of_them(run):
    text = f"[generate]\nmodel = '{MODEL}'\nprompts = 'none.txt'\nmax-tokens = 2\nno-bos = true"
    assert run(text, "generate", "--prompt", "A", "--json").json["samples"][0]["prompt"] == "A"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("[prepare]\ntempreature = 1", "[prepare] has no key 'tempreature'", "is temperature."),
        ("[train]\nepoch = 1", "[train] has no key 'epoch'", "nearest known key is epochs."),
        ("[demo]\nconfig = 'a'", "[demo] has no key 'config'", "known keys are: folder, json."),
        ("[prepair]", "[prepair], but there is no such command", "table is prepare."),
        ("seed = 1", "'seed' is in no command's table", "below a line [prepare]"),
        ("[[prepare]]", "prepare must be one table", "the line [prepare]"),
        ("[prepare]\n[Prepare]", "two tables for prepare", "Join"),
        ("[prepare]\ntop-k = 1\ntop_k = 2", "sets --top-k twice", "Remove top_k"),
        ("[prepare]\ntop-k = '5'", 'top-k must be a whole number, not "5"', ""),
        ("[prepare]\ntop-k = true", "top-k must be a whole number, not true", ""),
        ("[prepare]\ntop-k = 2.5", "top-k must be a whole number, not 2.5", ""),
        ("[prepare]\ntop-p = [1]", "top-p must be a number, not [1]", ""),
        ("[prepare]\noverwrite = 'no'", 'overwrite must be true or false, not "no"', ""),
        ("[prepare]\ndata = 2024-01-02", "data must be text in quotes", ""),
        ("[prepare]\ndata = ''", "data is empty", "remove it"),
        ("[prepare]\nmode = 'txt'", "mode: 'txt' is not one of text, binary", ""),
        ("[inspect]\nshow = -1", "[inspect] show: ", ""),
        ("[train]\ndatasets = []", "datasets is an empty list", "remove it"),
        ("[prepare]\ndata = a.txt", "not valid TOML: Invalid value (at line 2", "top-k = 5"),
        ('[prepare]\ndata = "data\\new"', "data holds a control character", "single quotes"),
        ('[prepare]\ndata = "C:\\Users"', "not valid TOML", "single quotes"),
        ("[prepare]".encode("utf-16"), "is not UTF-8 text", "Save it as UTF-8"),
    ],
)
def test_a_fault_names_the_file_and_the_key(run, text, message, hint):
    error = run(text, "prepare", "--json", status=2).json["error"]
    assert error["message"].startswith("run.toml")
    assert message in error["message"]
    assert hint in " ".join(error["hints"])
    assert not Path("data/reward_dataset").exists()


def test_a_value_that_the_command_refuses_is_traced_to_the_file(run):
    assert "run.toml sets --top-p." in run("[prepare]\ntop-p = 7", "prepare", status=2).stderr
    assert "run.toml" not in run("[prepare]\ntop-p = 1", "prepare", "--top-p", 7, status=2).stderr


def test_paths_start_from_the_current_folder_or_from_home(cli, workspace, monkeypatch):
    Path("data/run.toml").write_text("[detect]\npath = 'shakespeare_char'")
    assert f"You may mean {CHAR}." in cli("detect", "--config", "data/run.toml", status=1).stderr
    monkeypatch.setenv("HOME", str(workspace / "data"))
    Path("data/run.toml").write_text("[detect]\npath = '~/shakespeare_char'")
    assert cli("detect", "--config", "data/run.toml", "--json").json["vocab_size"] == 65


def test_what_has_no_effect_is_a_warning(cli, run):
    assert "no [detect] table" in run(SMALL, "detect", CHAR, "--json").json["warnings"][0]
    assert "--unset has no effect" in cli("detect", CHAR, "--unset", "dtype").stderr
    assert "key is dtype" in cli("detect", CHAR, "--unset", "dtyp", status=2).stderr


def test_a_missing_or_huge_file_is_refused_but_help_still_shows(cli, run):
    assert "no.toml does not exist" in cli("demo", "--config", "no.toml", status=1).stderr
    assert "--config" in cli("demo", "--config", "no.toml", "--help").stdout
    assert "over 1 MB" in run("#" * (10**6 + 1), "demo", status=1).stderr
