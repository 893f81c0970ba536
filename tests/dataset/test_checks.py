import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rewardcli.dataset import checks
from rewardcli.dataset.checks import RIGHT, UNCHECKED, WRONG, check_of, final_answer, verdicts
from rewardcli.dataset.samples import NaturalRows, Samples
from rewardcli.errors import ConfigurationError, MissingExtraError
from rewardcli.tokenization.char import CharTokenizer


@pytest.mark.parametrize(
    ("text", "final"),
    [
        ("2 + 3 = 5\n#### 5", "5"),
        ("2 + 3 = 5\r\n#### 5\r\n", "5"),
        ("A: 4 is too few.\nA: 18", "18"),
        ("\\boxed{1}, or rather $\\boxed{\\frac{1}{2}}$, as the answer is plain.", "\\frac{1}{2}"),
        ("\\boxed{\\{1, 2\\}}", "\\{1, 2\\}"),
        ("The answer is hard to see. So the answer is **Paris**.", "Paris"),
        ("**Final answer:**\n12", "12"),
        ("<think>The answer is 3.</think>\n<answer> 1 < 2 </answer>", "1 < 2"),
        ("<think>#### 3</think>\n\nParis", "Paris"),
        ("A: Let us think step by step.\nSo 7.", "A: Let us think step by step.\nSo 7."),
        ("A: 4\nB: 5\nSo B", "A: 4\nB: 5\nSo B"),
        ("#### Step 1\nAdd them.", "#### Step 1\nAdd them."),
        ("```\nprint(1)\n```", "```\nprint(1)\n```"),
    ],
)
def test_the_final_answer_is_what_the_text_marks_last(text, final):
    assert final_answer(text) == final


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "truth", "by_text", "by_value"),
    [
        ("So 3.\nA: 1000", "Ten hundreds.\n#### 1,000", True, True),
        ("#### 18.0", "#### 18", False, True),
        ("#### -18", "#### 18", False, False),
        ("\\boxed{\\frac12}", "#### 0.5", False, True),
        ("x^2+2x+1", "(x+1)^2", False, True),
        ("x^2+2x", "(x+1)^2", False, False),
        ("She pays $3 for 6 eggs, so she makes $18.", "#### 18", False, True),
        ("It takes 18 eggs.\nThe answer is 9 dollars.", "#### 18", False, False),
        ("No idea.", "#### 3", False, False),
        ("paris.", "Paris", True, None),
        ("3", " ", None, None),
    ],
)
def test_exact_compares_text_and_math_compares_values(answer, truth, by_text, by_value):
    assert check_of("exact")(answer, truth) is by_text
    assert check_of("math")(answer, truth) is by_value


@pytest.mark.parametrize("name", checks.CHECKS)
def test_the_checks_agree_with_the_labels_of_real_solutions(reference, name):
    lines = (reference / "judged/gsm8k_solutions.jsonl").read_text().splitlines()
    for problem in map(json.loads, lines):
        for solution in problem["solutions"]:
            assert check_of(name)(solution["text"], problem["human"]) == solution["correct"]


@pytest.mark.slow
def test_an_answer_that_runs_away_is_unchecked_and_the_next_is_checked_in_any_thread():
    with ThreadPoolExecutor(1) as pool:
        answers = ["\\boxed{9^{9^{9^9}}}", "\\boxed{2^2}"]
        assert list(pool.map(checks.math, answers, ["#### 4"] * 2)) == [None, True]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_that_is_killed_leaves_no_verdict_for_its_parent():
    assert checks.math("\\boxed{2^2}", "#### 4")
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            checks.math("\\boxed{9^{9^{9^9}}}", "#### 4")
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert checks.math("\\boxed{2^2}", "#### 4")


def test_no_answer_runs_code(tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    for text in (code, f"${code}$", f"\\boxed{{\\text{{{code}}}}}", f"#### 1+{code}"):
        assert not checks.math(text, "#### 7")
    # The library gives SymPy none of those today. If it did, SymPy would run them.
    program = "import sympy, sys; from rewardcli.dataset import checks; {}; sympy.S(sys.argv[1])"
    for guard, runs in (("checks.allow_only_arithmetic()", False), ("pass", True)):
        subprocess.run([sys.executable, "-c", program.format(guard), code], capture_output=True)
        assert (tmp_path / "ran").exists() == runs


def test_samples_are_checked_against_their_own_row_and_only_if_both_ended():
    tokenizer = CharTokenizer(list("$?123 "))

    def ids(*texts):
        return np.array([tokenizer.encode(text) for text in texts])

    natural = NaturalRows(ids("?1$$", "?2$$", "?333"), np.array([3, 3, 4]), None, np.ones(3, int))
    spans = np.array([[1, 1, length] for length in (3, 3, 4, 4, 3)])
    rows, block = ids("?1$$", "?1$$", "? 2$", "?2  ", "?3$$"), np.array([0, 1, 1, 1, 2])
    samples = Samples(rows, np.zeros((5, 2), np.float32), natural, block, spans)
    found = verdicts(check_of("exact"), samples, tokenizer, [0])
    assert found.tolist() == [RIGHT, WRONG, RIGHT, UNCHECKED, UNCHECKED]
    own = check_of(lambda answer, truth: None if truth == "1" else answer < truth)
    assert verdicts(own, samples, tokenizer, [0]).tolist()[:2] == [UNCHECKED, RIGHT]


def test_an_unknown_check_or_a_missing_library_is_refused(monkeypatch):
    with pytest.raises(ConfigurationError, match="math or exact"):
        check_of("fuzzy")
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(MissingExtraError, match=r"\.\[math\]"):
        check_of("math")
