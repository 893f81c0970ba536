"""The pages that `--html` writes: one file each, with no script and nothing to fetch."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from html import escape
from importlib.resources import files
from pathlib import Path

from rewardcli.cli.render.output import plain
from rewardcli.publish.one_file import OutputFile, Read, output_file, publish_file

_OPENING = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="rewardcli {command}">
"""
_POLICY = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""


class Html(str):
    """Markup that we wrote. Any other string that reaches `tag` is escaped."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    """Make an element. Write `class_` for `class`, and `text_anchor` for `text-anchor`."""
    pairs = (
        f' {key.rstrip("_").replace("_", "-")}="{escape(_number(value))}"'
        for key, value in attributes.items()
    )
    inner = (c if isinstance(c, Html) else escape(plain(c).plain) for c in children)
    return Html(f"<{name}{''.join(pairs)}>{''.join(inner)}</{name}>")


def _number(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def numbers(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", h) for h in headers)), *body, class_="numbers")


def labelled(rows: Iterable[tuple[str, object]]) -> Html:
    return tag("table", *(tag("tr", tag("th", key), tag("td", value)) for key, value in rows))


def banner(headline: str, detail: object, status: str) -> Html:
    """A verdict, in the colour of a check's status."""
    return tag("p", tag("strong", headline), detail, class_=f"verdict {status}")


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def figure(title: str, parts: Iterable[Html], width: int, height: int) -> Html:
    chart = tag("svg", *parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), chart)


def label(text: object, x: float, y: float, anchor: str = "start") -> Html:
    return tag("text", text, x=x, y=y, text_anchor=anchor)


def polyline(xs: Iterable[float], ys: Iterable[float], style: str) -> Html:
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    return tag("polyline", points=points, class_=style)


def page_file(
    path: Path | None, command: str, overwrite: bool, reads: Iterable[Read]
) -> AbstractContextManager[OutputFile | None]:
    """Without --overwrite, a command replaces only a page that it wrote."""
    if path is None:
        return nullcontext()
    return output_file(
        path,
        reads=reads,
        suffixes=(".html", ".htm"),
        overwrite=overwrite,
        opening=_OPENING.format(command=command).encode(),
        kind=f"a page that `{command}` wrote",
    )


def publish_page(draft: Path, command: str, title: str, body: Iterable[Html]) -> None:
    style = Html(files("rewardcli.cli.render").joinpath("page.css").read_text(encoding="utf-8"))
    parts = "\n".join([tag("title", title), tag("style", style), *body])
    publish_file(draft, f"{_OPENING.format(command=command)}{_POLICY}{parts}\n</html>\n".encode())
