"""An audit's review in the terminal: the inventory, the flow map, then the findings, worst last."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text
from rich.tree import Tree

from rewardcli.audit.review import ACTIONS, KINDS, ROLES, Finding, Flow, Review, Step
from rewardcli.cli.render.output import facts, plain

_LEVEL_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}


def render_review(review: Review) -> Iterator[RenderableType]:
    if review.inventory:
        yield from (Text("Inventory", "bold"), _inventory(review), "")
    if review.flows:
        tree = Tree(Text("Flow map", "bold"), guide_style="dim")
        for flow in review.flows:
            _grow(tree, flow, "")
        yield from (tree, "")
    for findings in reversed(review.by_kind().values()):
        yield from _kind(findings)
    yield Text(" ".join(review.limits), "dim")
    yield from (plain(f"  {folder}", "dim") for folder in review.test_folders)
    yield ""
    style = _LEVEL_STYLES[review.findings[0].level] if review.findings else "bold green"
    yield Text(f"{review.summary()}.", style)


def _inventory(review: Review) -> RenderableType:
    tree = Tree("", hide_root=True, guide_style="dim")
    for role, title in ROLES.items():
        lines = defaultdict(list)
        for entry in review.entries(role):
            lines[entry.file].append(str(entry.line))
        if lines:
            branch = tree.add(Text(f"{title} ({len(review.entries(role))})"))
            for file, numbers in lines.items():
                branch.add(Text.assemble(plain(file, "cyan"), ":", ", ".join(numbers)))
    return tree


def _grow(parent: Tree, flow: Flow, file: str) -> None:
    label = Text.assemble(ACTIONS[flow.step.action], "  ", _where(flow.step, file))
    for kind in flow.kinds:
        label.append(f"  {kind}", _LEVEL_STYLES[KINDS[kind].level])
    branch = parent.add(label)
    for following in flow.then:
        _grow(branch, following, flow.step.file)


def _where(step: Step, file: str) -> Text:
    return plain(f"line {step.line}" if step.file == file else step, "cyan")


def _kind(findings: list[Finding]) -> Iterator[RenderableType]:
    first = findings[0]
    yield Text.assemble(
        (f"{first.level}: {first.kind}", _LEVEL_STYLES[first.level]), f" ({len(findings)})"
    )
    yield Text(first.risk)
    for cited in first.citations:
        yield Text.assemble(plain(f"{cited}: ", "cyan"), plain(cited.code, "italic"))
    is_shared = len(findings) > 1 and len({finding.suggestion for finding in findings}) == 1
    for finding in findings:
        rows: list[tuple[str, object]] = []
        file = ""
        for step in finding.steps:
            code = plain(step.code)
            code.no_wrap, code.overflow = True, "ellipsis"
            rows += [(f"  {ACTIONS[step.action]}", _where(step, file)), ("", code)]
            file = step.file
        if not is_shared:
            rows.append(("  fix", plain(finding.suggestion, "green")))
        yield from ("", facts(rows))
    if is_shared:
        yield from ("", facts([("  fix for each", plain(first.suggestion, "green"))]))
    yield ""
