"""Whether an answer is right: its final answer is compared with that of its natural row.

math-verify runs in a `Worker`, because its own time limit works only in the main thread, on Unix.
"""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardcli import worker
from rewardcli.dataset.samples import Samples
from rewardcli.errors import ConfigurationError, require
from rewardcli.tokenization.base import BaseTokenizer, Ids

Check = Callable[[str, str], bool | None]
"""Takes an answer and the true one, both whole. It returns None if it cannot tell."""

CHECKS = ("math", "exact")
RIGHT, WRONG, UNCHECKED = 1, 0, -1

_SECONDS = 3
_TAIL = 2000  # characters at the end of an answer in which math-verify looks for an unmarked result
_MARKED = re.compile(
    r"<answer>(?P<tagged>[^<]*(?:<(?!/?answer>)[^<]*)*)</answer>"
    # Before the last line, #### is a heading, and A: opens a reply or a list of choices.
    r"|(?:(?:(?<!#)####|^A:)(?=\s*+[^\n]*+\s*+\Z)|(?i:\banswer(?:\*\*)?(?: is\b:?|:)))"
    r"(?:\*\*)?\s*(?=(?P<line>[^\n]{1,500}))",
    re.MULTILINE,
)
_PLAIN_NUMBER = re.compile(r"-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]{1,5})?")
_PROSE = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{3}|(?<!\\)\$|\\[(\[]")
_ARITHMETIC = re.compile(r"[\d\s.+\-*/()eE]*")


def check_of(check: str | Check) -> Check:
    """The check of that name, or the function itself. A missing library is refused here."""
    if callable(check):
        return check
    if check not in CHECKS:
        raise ConfigurationError(f"There is no check {check!r}.", "Choose math or exact.")
    if check == "math" and not find_spec("math_verify"):
        require("math_verify", "math", "The math check")
    return math if check == "math" else exact


def verdicts(
    check: Check, samples: Samples, tokenizer: BaseTokenizer, end_ids: Sequence[int]
) -> NDArray[np.int8]:
    """[S]: RIGHT, WRONG or UNCHECKED. An answer that was cut off at N has no final answer."""

    def answers(ids: Ids, starts: Ids, stops: Ids) -> list[str | None]:
        return [
            tokenizer.decode(row[start : stop - 1]) if row[stop - 1] in end_ids else None
            for row, start, stop in zip(ids, starts, stops, strict=True)
        ]

    found = np.full(len(samples), UNCHECKED, np.int8)
    if natural := samples.natural:
        truths = answers(natural.ids, natural.prompt_length, natural.length)
        for i, answer in enumerate(answers(samples.ids, samples.prompt_length, samples.length)):
            truth = truths[samples.block[i]]
            if answer is not None and truth and (verdict := check(answer, truth)) is not None:
                found[i] = bool(verdict)
    return found


def final_answer(text: str) -> str:
    """The result that an answer marks or, if it marks none, all the text after its reasoning."""
    return _marked(text) or _conclusion(text)


def _conclusion(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _marked(text: str) -> str | None:
    r"""The last \boxed{}, or else the last of `#### x`, `A: x`, `answer is x` and <answer>."""
    text = _conclusion(text)
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return rest[: brace.start()].strip()
    found = [match["tagged"] or match["line"] or "" for match in _MARKED.finditer(text)]
    return found[-1].strip().removesuffix(".").strip("* ").removesuffix(".") if found else None


def exact(answer: str, truth: str) -> bool | None:
    """Whether the final answers are equal, ignoring case, spacing, a last "." and digit commas."""

    def words(text: str) -> list[str]:
        final = final_answer(text).casefold().removesuffix(".")
        return (final.replace(",", "") if _PLAIN_NUMBER.fullmatch(final) else final).split()

    return words(answer) == words(truth) if words(truth) else None


def math(answer: str, truth: str) -> bool | None:
    """Whether the final answers have one value. None if the truth has none, or time runs out."""
    marked = [_marked(answer), _marked(truth)]
    numbers = [Decimal(m.replace(",", "")) for m in marked if m and _PLAIN_NUMBER.fullmatch(m)]
    if len(numbers) == 2:
        return numbers[0] == numbers[1]
    if not _has_value(wanted := _readings(truth)):
        return None
    return _ask_worker(wanted, _readings(answer))


def _readings(text: str) -> tuple[str, ...]:
    """Texts for math-verify to parse, best first. It reads LaTeX only between delimiters."""
    marked, tail = _marked(text), _conclusion(text)[-_TAIL:]
    result = (marked or tail)[:_TAIL]
    is_bare = "\\boxed{" in tail or not (_PROSE.search(result) or "\n" in result)
    return f"\\boxed{{{result}}}" if is_bare else result, tail


@lru_cache(maxsize=4096)
def _has_value(truth: tuple[str, ...]) -> bool:
    """The truth is parsed alone first, so that a slow one does not time out for every sample."""
    return _ask_worker(truth) is not None


def _ask_worker(*readings: tuple[str, ...]) -> bool | None:
    try:
        verdict: bool | None = _worker.call(_SECONDS, *readings)
    except worker.Stopped:
        return None
    except OSError:
        require("math_verify", "math", "The math check")
        raise
    return verdict


# What follows runs in the worker.


def allow_only_arithmetic() -> None:
    """SymPy hands the text that it parses to `eval`. After this, no such text can call anything."""
    from sympy.parsing import sympy_parser

    original = sympy_parser.stringify_expr

    def guarded(text: str, *rest: Any) -> Any:
        if not (_ARITHMETIC.fullmatch(text) or text.isidentifier()):  # it parses its own names
            raise ValueError("only arithmetic is parsed")
        return original(text, *rest)

    sympy_parser.stringify_expr = guarded


def load_verifier() -> Callable[..., bool | None]:
    import math_verify

    @lru_cache(maxsize=64)
    def parse(*readings: str) -> Any:
        found = (math_verify.parse(text, parsing_timeout=None) for text in readings)
        return next(filter(None, found), [])

    def verify(*texts: tuple[str, ...]) -> bool | None:
        truth, *answer = (parse(*readings) for readings in texts)
        is_right = all(math_verify.verify(truth, a, timeout_seconds=None) for a in answer)
        return is_right if truth else None

    allow_only_arithmetic()
    # The first use imports much, which must not count against an answer's time.
    assert verify(("$(x+1)^2$",), ("$x^2+2x+1$",))
    return verify


_worker = worker.Worker(f"import {__name__} as m; m.worker.serve(m.load_verifier)")
