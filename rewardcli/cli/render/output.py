"""Output for people or as JSON. Results go to stdout, and everything else goes to stderr."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import IO, Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

# Control codes other than newline, bidi controls, line separators and lone surrogates.
_UNSAFE = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_PIPED_WIDTH = 10_000
_PARSER_REMARKS: ContextVar[tuple[Sequence[str], Sequence[str]]] = ContextVar(
    "parser_remarks", default=((), ())
)
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_ASCII = str.maketrans(
    {"┃": ">>>", "↵": "\\n", "…": "...", "█": "#"} | dict(zip("▁▂▃▄▅▆▇", "_.:-=+*", strict=True))
)


def plain(value: object, style: str = "") -> Text:
    """Turn a value from a user or a file into text that no terminal will act on."""
    escaped = _UNSAFE.sub(lambda m: m[0].encode("unicode_escape").decode(), str(value))
    return Text(escaped, style=style)


def facts(rows: Iterable[tuple[str, object]]) -> Table:
    """Lay out labels and values in two columns."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(plain(label), value if isinstance(value, Text) else plain(value))
    return grid


def table(*headers: str, right: Iterable[str] = ()) -> Table:
    """Make an empty table in our style. `right` names the columns to align right."""
    result = Table(box=None, header_style="bold", pad_edge=False)
    numbers = set(right)
    for header in headers:
        result.add_column(header, justify="right" if header in numbers else "left", overflow="fold")
    return result


def discard(stream: IO[str]) -> None:
    """Throw away what a stream still holds, and all that is written to it later."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def _naming_stdout() -> Iterator[None]:
    """Say what could not be written, as when stdout is a file on a full disk."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, "standard output") from error


class _Console(Console):
    def __init__(self, stderr: bool = False) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, stderr=stderr)
        if not (self.is_terminal or "COLUMNS" in os.environ):
            self.width = _PIPED_WIDTH  # Each row stays on one line, for grep and sort.

    def on_broken_pipe(self) -> None:
        """A reader such as `head` has left. The work goes on, and its exit status is unchanged."""
        self.quiet = True
        discard(self.file)


class Output:
    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        self.stdout: Console = _Console()
        self.stderr: Console = _Console(stderr=True)
        warnings, notes = _PARSER_REMARKS.get()
        self._remarks = {"warnings": list(warnings), "notes": list(notes)}

    @property
    def chart_width(self) -> int:
        """Charts get 80 columns in piped output, which otherwise has no limit on its width."""
        return 80 if self.stdout.width == _PIPED_WIDTH else self.stdout.width

    @_naming_stdout()
    def show(self, *renderables: RenderableType) -> None:
        """Print part of the result for people. Under --json, this prints nothing."""
        for renderable in () if self.as_json else renderables:
            if self.stdout.is_terminal:
                self.stdout.print(renderable)
                continue
            with self.stdout.capture() as captured:
                self.stdout.print(renderable)
            self.write("\n".join(line.rstrip(" ") for line in captured.get().split("\n")))

    @_naming_stdout()
    def write(self, text: str) -> None:
        """Write text to stdout unchanged. This bypasses Rich, which would wrap it."""
        try:
            print(text, end="", flush=True)  # Unlike stdout.write, print allows a closed stdout.
        except BrokenPipeError:
            self.stdout.on_broken_pipe()

    def json(self, payload: object, lists: Mapping[str, Iterable[str]] | None = None) -> None:
        """Under --json, print the result together with the warnings and notes given so far.

        `lists` adds lists that are too long to hold. Each comes as JSON text, less its brackets.
        """
        if not self.as_json:
            return
        self.write("{")
        for key, parts in (lists or {}).items():
            for part in chain([f"\n  {json.dumps(key)}: ["], parts, ["],"]):
                self.write(part)
        self.write(json.dumps(_jsonable(payload) | self._remarks, indent=2)[1:] + "\n")

    @_naming_stdout()
    def next(self, command: str, label: str = "Next") -> None:
        """Suggest a command to run next. It is never wrapped, so that it can be copied."""
        if not self.as_json:
            self.stdout.print()
            line = Text.assemble((f"{label}: ", "dim"), plain(command, "cyan"))
            self.stdout.print(line, soft_wrap=True)

    def note(self, message: str) -> None:
        self._remarks["notes"].append(message)
        _labelled(self.stderr, "note", "blue", message)

    def warn(self, message: str) -> None:
        self._remarks["warnings"].append(message)
        _labelled(self.stderr, "warning", "yellow", message)

    def remarks(self, warnings: Iterable[str], notes: Iterable[str] = ()) -> None:
        for warning in warnings:
            self.warn(warning)
        for note in notes:
            self.note(note)

    def error(self, kind: str, message: str, hints: Iterable[str] = ()) -> None:
        hints = list(hints)
        _labelled(self.stderr, "error", "red", message)
        for hint in hints:
            _labelled(self.stderr, "hint", "cyan", hint)
        if self.as_json:
            error = {"type": kind, "message": message, "hints": hints}
            self.write(json.dumps({"error": error}, indent=2) + "\n")

    @_naming_stdout()
    def problem(self, message: str, hints: Iterable[str] = ()) -> None:
        """Print a fault that a checking command found. It is a result, so it goes to stdout."""
        if not self.as_json:
            _labelled(self.stdout, "problem", "red", message)
            for hint in hints:
                _labelled(self.stdout, "hint", "cyan", hint)


@contextmanager
def remarks_from_parser(warnings: Sequence[str], notes: Sequence[str]) -> Iterator[None]:
    """Print remarks from before the command began, and add them to its JSON result."""
    Output().remarks(warnings, notes)
    token = _PARSER_REMARKS.set((warnings, notes))
    try:
        yield
    finally:
        _PARSER_REMARKS.reset(token)


def glyphs(out: Output, drawing: str) -> str:
    """Replace our drawing characters with stand-ins if the console can show only ASCII."""
    return drawing.translate(_ASCII) if out.stdout.options.ascii_only else drawing


def column_chart(out: Output, shares: Sequence[float], lines: int) -> list[str]:
    """Draw a column for each share of the full height, and return the lines from the top down."""
    heights = [math.ceil(8 * lines * share) for share in shares]
    bars = glyphs(out, _EIGHTHS)
    return [
        "".join(bars[min(max(height - 8 * line, 0), 8)] for height in heights)
        for line in reversed(range(lines))
    ]


def _labelled(console: Console, label: str, colour: str, message: str) -> None:
    tag, text = Text(f"{label}: ", f"bold {colour}"), plain(message)
    # We do not wrap in logs, which are searched by line, nor a command that may be copied.
    if not console.is_terminal or re.search("(:|&&) rewardcli ", message):
        console.print(Text.assemble(tag, text), soft_wrap=True)
    else:
        indent = Text("\n" + " " * len(tag))
        lines = text.wrap(console, max(20, console.width - len(tag)))
        console.print(Text.assemble(tag, indent.join(lines)), soft_wrap=True)


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _jsonable(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy arrays and scalars
        return _jsonable(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
