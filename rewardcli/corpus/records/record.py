"""One record of a corpus, and the flags for reading text."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from rewardcli.errors import ConfigurationError, InputError

MAX_FIELDS = 50_000  # a spreadsheet has at most 16,384 columns
MAX_PROMPT_CHARACTERS = 5_000_000  # over a million tokens, which a tokenizer takes in one piece

MISSING: Any = object()

_FIELDS_LISTED = 20
_FLAGS = {"true": True, "1": True, "false": False, "0": False, "-1": False}
# NumPy prints an array with no commas between its items, and wraps an inner one in `array(...)`.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<item>'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[\]})]|\b(?:True|False)\b)"""
    r"""(?P<gap>\s++(?=['"{\[TF]|array\())?"""
    r"""|(?P<call>\b(?:array|np\.\w++)\()|(?P<nan>\bnan\b)|,\s*+dtype=[\w'<>|]++|(?P<open>['"].*)""",
    re.DOTALL,
)


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    encoding: str = "utf-8"
    text_field: str = "text"
    allow_special: bool = False
    prompt_field: str | None = None
    """With `answer_field`, the records are read as prompts and answers, not as text."""
    answer_field: str | None = None
    end_marker: str = ""
    """The tokenizer's end-of-text marker, once that is known. It is taken off a record's ends."""

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except LookupError as error:
            raise ConfigurationError(
                f"--encoding {self.encoding} is not a text encoding.",
                "Common ones are utf-8, utf-16 and cp1252.",
            ) from error


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """A field's name, whatever its letter case and however its words are joined."""
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


def parsed(value: Any) -> Any:
    """The list or object that a text holds as JSON or in Python's syntax, or else `value` itself.

    A table has no other way to hold one, and pandas and datasets write Python's syntax there.
    """
    if not (isinstance(value, str) and value.lstrip()[:1] in ("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if len(value) <= MAX_PROMPT_CHARACTERS:
        faults = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
        with suppress(*faults), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(_NUMPY_SYNTAX.sub(_as_python, value.strip()))
    return value


def _as_python(match: re.Match[str]) -> str:
    if match["item"]:
        return match["item"] + "," * bool(match["gap"])
    return "(" if match["call"] else "None" if match["nan"] else match["open"] or ""


def truth_of(value: Any, *, or_number: bool = True) -> bool | None:
    """A boolean that is stored as such, as text or as a number. None for any other value."""
    word = str(value).strip().lower().removesuffix(".0")
    return _FLAGS.get(word) if or_number or word.isalpha() else None


def listed(names: list[str]) -> str:
    more = len(names) - _FIELDS_LISTED
    return ", ".join(name[:40] for name in names[:_FIELDS_LISTED]) + f" and {more:,} more" * (
        more > 0
    )


def shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:60]


def without_end(text: str, *markers: str) -> str:
    """`text` without the end markers that it ends with, since whoever encodes it adds one."""
    while marker := next((m for m in markers if m and text.rstrip().endswith(m)), None):
        text = text.rstrip()
        end = len(text)
        while text.endswith(marker, 0, end):  # padding may repeat it thousands of times
            end -= len(marker)
        text, markers = text[:end], tuple(m for m in markers if m != marker)
    return text


def distinct_names(names: list[str]) -> list[str]:
    """Adds its position to the name of each column that has none, or shares it with another."""
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name} column {i}".strip()
        for i, name in enumerate(names, 1)
    ]


def check_width(fields: int, place: str) -> None:
    if fields > MAX_FIELDS:
        raise InputError(
            f"{place} has {fields:,} fields; the limit for one record is {MAX_FIELDS:,}.",
            "Keep only the fields that you need. If each field is a text, give each a record.",
        )


def check_prompt_length(characters: int, place: str) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"{place} has {characters:,} characters; the limit for a prompt, an answer or a "
            f"conversation is {MAX_PROMPT_CHARACTERS:,}.",
            "Shorten it. If it is many prompts, give each its own line or record.",
        )


class Record(NamedTuple):
    fields: Mapping[str, Any]
    """A table's values are strings. Parquet and Arrow may also give dates, bytes and decimals."""
    number: int
    """From 1: the line on which it starts, or its position in an array, Parquet or Arrow file."""
    counted_in: str
    """The file and what `number` counts, such as "a.jsonl, line"."""

    @property
    def place(self) -> str:
        return f"{self.counted_in} {self.number}"

    def key(self, name: str) -> str | None:
        """The field called `name`, or else the only one that differs in case or spacing."""
        return _key_in(self.fields, name)

    def value(self, name: str) -> Any:
        """The value of a field, or MISSING. Dots reach into it, as in `answers.text.0`."""
        if (key := self.key(name)) is not None:
            return self.fields[key]
        first, *steps = name.split(".")
        value = self.value(first) if steps else MISSING
        for step in steps:
            value = parsed(value)
            if isinstance(value, dict) and (key := _key_in(value, step)) is not None:
                value = value[key]
            elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            else:
                return MISSING
        return value

    def outer_key(self, name: str) -> str | None:
        """The field that `value` takes `name` from."""
        return self.key(name) or self.key(name.partition(".")[0])

    def has(self, name: str) -> bool:
        return self.key(name) is not None or self.value(name) is not MISSING

    def text(self, name: str, flag: str = "--text-field") -> str:
        """The text in a field. If there is none, the error lists the fields and names `flag`."""
        if (text := self.value(name)) is MISSING:
            names = [name[:40] for name in self._names_like(name)]
            more = len(names) - _FIELDS_LISTED
            raise InputError(
                f"{self.place}, has no field {name!r}; it has {names[:_FIELDS_LISTED]}"
                + (f" and {more:,} more." if more > 0 else "."),
                f"Name the field that holds the text with {flag}.",
            )
        if not isinstance(text, str):
            inner = [f"{name}.{key}" for key in text] if isinstance(text, dict) else []
            hints = [f"Name a field inside it, as in {flag} {key:.60}." for key in inner[:1]]
            raise InputError(f"{self.place}: {name!r} is {shown(text):.40}, not text.", *hints)
        if flag != "--text-field":  # only a document is encoded in pieces
            check_prompt_length(len(text), f"{self.place}: {name!r}")
        return text

    def _names_like(self, name: str) -> list[str]:
        """The fields that lie where `name` was looked for."""
        outer = name.rpartition(".")[0]
        inner = parsed(self.value(outer)) if outer else None
        return [f"{outer}.{key}" for key in inner] if isinstance(inner, dict) else list(self.fields)


def _key_in(fields: Mapping[str, Any], name: str) -> str | None:
    if name in fields:
        return name
    keys = [key for key in fields if folded(str(key)) == folded(name)]
    return keys[0] if len(keys) == 1 else None


class BadRecord(NamedTuple):
    """A record that cannot be read. The records after it still can."""

    error: InputError
    number: int
