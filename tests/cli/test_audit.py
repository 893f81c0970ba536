import pytest

PROGRAM = """\
def step(tokenizer, ids):
    text = tokenizer.decode(ids)  # [/x] :smile: \x1b[2J
    return tokenizer(text, truncation=True)
"""


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "[red]train.py").write_text(PROGRAM)
    (tmp_path / "CONSIDERATIONS.md").write_text("Tokenize once.\n")
    return tmp_path


def test_the_review_has_inventory_map_and_findings(cli, tree):
    shown = cli("audit", tree, status=1, columns=80).stdout
    for part in ("Decodes (1)", "└── text -> ids  line 3  retokenization", "Principle: carry"):
        assert part in shown
    assert "CONSIDERATIONS.md:1: Tokenize once." in shown
    assert "[red]train.py:2" in shown and r"[/x] :smile: \x1b[2J" in shown
    assert shown.endswith("1 error, 0 warnings, 1 note in 1 file.\n")


def test_json(cli, tree):
    (tree / "broken.py").write_text("def (")
    result = cli("audit", tree, "--json", status=1)
    finding = result.json["findings"][0]
    assert (finding["kind"], result.json["ok"]) == ("retokenization", False)
    assert (finding["source"]["line"], finding["sink"]["line"]) == (2, 3)
    assert finding["sink"]["file"] == "[red]train.py" and "`ids`" in finding["suggestion"]
    assert "warning: Skipped broken.py" in result.stderr


def test_json_keys_are_the_documented_ones(cli, tree):
    review = cli("audit", tree, "--json", status=1).json
    promised = "ok root files_read inventory flows findings ignored skipped gaps warnings"
    assert review.keys() >= set(promised.split())
    keys = " ".join(review["findings"][0])
    assert keys == "kind level source sink steps risk suggestion principle citations"


def test_a_gap_is_told_in_every_form(cli, tmp_path):
    (tmp_path / "a.py").write_text(f"a = tok.encode(x)\nb = {' + '.join('a' * 100)}\n")
    shown = cli("audit", tmp_path)
    assert "warning: Flows may be missed at a.py:2: more than" in shown.stderr
    assert "1 place not fully traced" in shown.stdout
    assert "missed at a.py:2" in cli("audit", tmp_path, "--markdown").stdout
    (gap,) = cli("audit", tmp_path, "--json").json["gaps"]
    assert (gap["file"], gap["line"], list(gap)) == ("a.py", 2, ["file", "line", "code", "reason"])


@pytest.mark.parametrize(
    ("flags", "status"),
    [([], 0), (["--fail-on", "warning"], 0), (["--fail_on", "NOTE"], 1), (["--fail-on", "x"], 2)],
)
def test_fail_on_moves_the_bar(cli, tmp_path, flags, status):
    (tmp_path / "a.py").write_text("ids = tokenizer(text, truncation=True)\n")
    assert cli("audit", tmp_path / "a.py", *flags, status=None).status == status


def test_markdown_goes_to_stdout_or_a_file(cli, tree):
    printed = cli("audit", tree, "--markdown", "--fail-on", "never").stdout
    cli("audit", "--markdown", tree / "first.md", tree, "--fail-on", "never")
    assert (tree / "first.md").read_text() == printed
    for heading in ("### retokenization (error)", "## Flow map", "## Inventory"):
        assert heading in printed
    for _ in range(2):  # an earlier review is replaced
        cli("audit", tree, "--markdown", tree / "review.md", status=1)
    assert (tree / "review.md").read_text() == printed


def test_other_files_are_never_replaced(cli, tree):
    cli("audit", tree, "--markdown", tree / "CONSIDERATIONS.md", "--fail-on", "never", status=1)
    assert "one PATH" in cli("audit", tree, tree / "[red]train.py", status=2).stderr
    assert (tree / "CONSIDERATIONS.md").read_text() == "Tokenize once.\n"


def test_a_missing_path(cli, tmp_path):
    error = cli("audit", tmp_path / "nowhere", "--json", status=1).json["error"]
    assert "nowhere does not exist" in error["message"]


@pytest.mark.parametrize("form", [[], ["--markdown"], ["--json"]])
def test_every_form_says_what_it_does_not_cover(cli, tmp_path, form):
    (tmp_path / "unit_tests").mkdir()
    (tmp_path / "unit_tests/a.py").write_text(PROGRAM)
    assert "--include-tests" in cli("audit", tmp_path, *form, status=1).stderr
    (tmp_path / "a.py").write_text("x = 1\n")
    shown = cli("audit", tmp_path, *form).stdout
    for part in ("through a server", "looked up in a registry", "--include-tests", "unit_tests"):
        assert part in shown
    shown = cli("audit", tmp_path, *form, "--include-tests", status=1).stdout
    assert "through a server" in shown and "--include-tests" not in shown
