"""The `audit` command: trace the Python code in a file or folder, and build the review."""

import gc
import platform
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rewardcli.audit import names
from rewardcli.audit.comments import Comments
from rewardcli.audit.engine import Engine
from rewardcli.audit.facts import Hop, Site
from rewardcli.audit.principles import find_principles, read_principles
from rewardcli.audit.project import Project
from rewardcli.audit.review import (
    KINDS,
    OUT_OF_REACH,
    Entry,
    Finding,
    Flow,
    Gap,
    Place,
    Review,
    Step,
)
from rewardcli.audit.rules import Fault
from rewardcli.audit.source import Module
from rewardcli.audit.suggestions import suggest
from rewardcli.errors import InputError
from rewardcli.progress import Progress, silent

_MAX_CODE = 160  # A longer line of code is shortened when it is quoted.
_TESTS_LEFT_OUT = "Test folders were left out, and --include-tests adds them."


def audit_path(
    path: Path,
    principles: Path | None = None,
    progress: Progress = silent,
    include_tests: bool = False,
) -> Review:
    """Review the Python code at `path`. None of it is imported, run or changed."""
    principles = principles or find_principles(path if path.is_dir() else path.parent)
    citations = read_principles(principles) if principles else {}
    with _collector_paused():
        engine = Engine(Project(path, progress, include_tests))
        engine.trace(progress)
        return _review(engine, citations)


def _review(engine: Engine, citations: Mapping[str, tuple[Place, ...]]) -> Review:
    project = engine.project

    def was_read(*sites: Site) -> bool:
        return not any(site.module.file in project.skipped for site in sites)

    modules = [module for module in project.modules if module.file not in project.skipped]
    skips = [f"Skipped {file}: {why}." for file, why in sorted(project.skipped.items())]
    if not modules:
        raise InputError(
            f"No file could be audited. {skips[0]}",
            f"Give source that Python {platform.python_version()} can parse.",
        )
    comments = Comments(modules)
    faults = {f: trail for f, trail in engine.rules.faults() if was_read(f.source, f.sink)}
    # Faults are grouped by line, because two calls on one line are one finding to the reader.
    by_line = {fault: (fault.kind, _place(fault.source), _place(fault.sink)) for fault in faults}
    findings = {
        by_line[fault]: _finding(fault, trail, citations)
        for fault, trail in faults.items()
        if not comments.silence(fault)
    }
    trails = [t for t in engine.rules.trails.values() if was_read(*(hop.site for hop in t))]
    cuts = {(*_quote(module, line), why.value) for module, line, why in engine.rules.gaps}
    gaps = tuple(Gap(*cut) for cut in sorted(cuts))
    missed = [f"Flows may be missed at {gap}: {gap.reason}." for gap in gaps]
    rank = list(KINDS).index
    return Review(
        root=str(project.root),
        files_read=len(modules),
        inventory=_inventory(modules, engine.rules.inventory),
        flows=_flows([[_step(hop) for hop in trail] for trail in trails], findings.values()),
        findings=tuple(sorted(findings.values(), key=lambda f: (rank(f.kind), f.sink, f.source))),
        ignored=len(set(by_line.values())) - len(findings),
        skipped=tuple(sorted(project.skipped)),
        gaps=gaps,
        warnings=(*skips, *missed, *comments.warnings),
        test_folders=tuple(sorted(project.test_folders)),
        limits=(OUT_OF_REACH, _TESTS_LEFT_OUT) if project.test_folders else (OUT_OF_REACH,),
    )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """An audit makes little garbage, and rescanning its syntax trees would double the run time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _inventory(modules: list[Module], calls: Mapping[Site, str]) -> tuple[Entry, ...]:
    """List the calls that the trace met, and the definitions whose names mention a reward."""
    lines = {(site.module, site.node.lineno, role) for site, role in calls.items()}
    for module in modules:
        if module.relevant:
            named = [(line, cls.node.name) for line, cls in module.symbols.classes.items()]
            named += [(function.line, function.name) for function in module.symbols.functions]
            lines.update((module, n, "reward") for n, name in named if names.defines_reward(name))
    read = set(modules)
    return tuple(
        Entry(*e) for e in sorted((*_quote(m, n), role) for m, n, role in lines if m in read)
    )


def _finding(
    fault: Fault, trail: tuple[Hop, ...], citations: Mapping[str, tuple[Place, ...]]
) -> Finding:
    advice = KINDS[fault.kind]
    return Finding(
        kind=fault.kind,
        level=advice.level,
        source=_place(fault.source),
        sink=_place(fault.sink),
        steps=tuple(map(_step, trail)),
        risk=advice.risk,
        suggestion=suggest(fault, trail),
        principle=advice.principle,
        citations=citations.get(fault.kind, ()),
    )


def _flows(trails: list[list[Step]], findings: Iterable[Finding]) -> tuple[Flow, ...]:
    """Build the flow map. Trails that begin with the same steps share those steps in one tree."""
    kinds: dict[tuple[Step, Step], set[str]] = defaultdict(set)
    for finding in findings:
        for step in finding.steps[:-1]:
            if step.action not in ("pass", "return"):
                kinds[step, finding.steps[-1]].add(finding.kind)

    def grow(rests: list[list[Step]], last: Step | None) -> tuple[Flow, ...]:
        branches = defaultdict(list)
        for first, *rest in filter(None, rests):
            branches[first].append(rest)
        return tuple(
            Flow(
                step,
                tuple(kind for kind in KINDS if last and kind in kinds[last, step]),
                grow(branches[step], last if step.action in ("pass", "return") else step),
            )
            for step in sorted(branches, key=lambda step: (step.file, step.line, step.action))
        )

    return grow(trails, None)


def _quote(module: Module, line: int) -> tuple[str, int, str]:
    code = module.lines[line - 1].strip()
    return module.file, line, code if len(code) <= _MAX_CODE else f"{code[: _MAX_CODE - 3]}..."


def _place(site: Site) -> Place:
    return Place(*_quote(site.module, site.node.lineno))


def _step(hop: Hop) -> Step:
    return Step(*_quote(hop.site.module, hop.site.node.lineno), hop.action)
