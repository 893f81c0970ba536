"""A review as Markdown, for a pull request."""

import re
from collections.abc import Iterator
from pathlib import Path

from rewardcli.audit.review import ACTIONS, ROLES, Finding, Flow, Place, Review
from rewardcli.errors import OutputError
from rewardcli.publish.one_file import check_file, publish_file

_TITLE = "# Tokenization review"


def to_markdown(review: Review) -> str:
    lines = [_TITLE, "", f"{review.summary()}.", ""]
    lines += [f"- {_code(warning)}" for warning in review.warnings]
    lines += ["", " ".join(review.limits)]
    lines += [f"- {_code(folder)}" for folder in review.test_folders]
    lines += ["", "## Findings", "", *([] if review.findings else ["None."])]
    for findings in review.by_kind().values():
        lines += _kind(findings)
    lines += ["", "## Flow map", ""]
    lines += [line for flow in review.flows for line in _flow(flow, 0)] or ["None."]
    lines += ["", "## Inventory"]
    for role, title in ROLES.items():
        lines += ["", f"### {title}", ""]
        lines += [f"- {_place(entry)}" for entry in review.entries(role)] or ["None."]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)) + "\n"


def check_report_path(path: Path) -> None:
    """Refuse a path at which the review would replace anything but an earlier review."""
    check_file(path)
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(_TITLE)) not in (b"", _TITLE.encode()):
                raise OutputError(
                    f"{path} exists and is not an earlier review, so it is not replaced.",
                    "Give the name of a new file.",
                )


def write_markdown(review: Review, path: Path) -> None:
    check_report_path(path)
    publish_file(path, to_markdown(review).encode())


def _kind(findings: list[Finding]) -> Iterator[str]:
    first = findings[0]
    yield from ("", f"### {first.kind} ({first.level})", "", first.risk, "")
    for cited in first.citations:
        yield from (f"> {_place(cited)}", "")
    for finding in findings:
        ends = dict.fromkeys(_code(str(place)) for place in (finding.source, finding.sink))
        yield f"1. {' to '.join(ends)}"
        yield from (f"   - {ACTIONS[step.action]}: {_place(step)}" for step in finding.steps)
        yield f"   - **Fix:** {_printable(finding.suggestion)}"


def _flow(flow: Flow, depth: int) -> Iterator[str]:
    kinds = "".join(f" **{kind}**" for kind in flow.kinds)
    yield f"{'  ' * depth}- {ACTIONS[flow.step.action]}: {_place(flow.step)}{kinds}"
    for following in flow.then:
        yield from _flow(following, depth + 1)


def _place(place: Place) -> str:
    return f"{_code(str(place))} {_code(place.code)}"


def _code(text: str) -> str:
    """A code span, inside which neither HTML nor Markdown means anything."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{_printable(text)}{pad}{fence}"


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
