"""What an audit returns, and the advice for each kind of finding."""

from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

LEVELS = ("error", "warning", "note")

Action = Literal["encode", "decode", "render", "generate", "pass", "return", "join", "cut"]

ACTIONS: dict[Action, str] = {
    "encode": "text -> ids",
    "decode": "ids -> text",
    "render": "chat -> text",
    "generate": "generated",
    "pass": "passed on",
    "return": "returned",
    "join": "ids + ids",
    "cut": "ids cut",
}


ROLES = {
    "reward": "Reward-model entry points",
    "encode": "Encodes",
    "decode": "Decodes",
    "render": "Chat templates rendered to text",
}

OUT_OF_REACH = (
    "The audit cannot follow text or ids through a server, or into a class that is looked up in a"
    " registry. Check those paths yourself."
)


class Advice(NamedTuple):
    level: str
    risk: str
    principle: str


KINDS = {
    "retokenization": Advice(
        "error",
        "Decoded text is encoded again by the same tokenizer. The new ids can differ from the"
        " old, so a model sees tokens that were never written.",
        "carry ids",
    ),
    "double-special-tokens": Advice(
        "warning",
        "The chat template has already written the special tokens, and encoding adds them again."
        " A second BOS is an input that the model was not trained on.",
        "use one function for training and scoring",
    ),
    "split-encode": Advice(
        "warning",
        "Texts are encoded apart and their ids joined. Tokens cannot merge across the seam, and"
        " special tokens or padding can land in it, so the ids differ from the whole text's.",
        "encode once",
    ),
    "cross-tokenizer": Advice(
        "note",
        "Decoded text is encoded by another tokenizer. That is needed only if the two really"
        " differ; if they are the same, the ids can change for nothing.",
        "carry ids",
    ),
    "silent-truncation": Advice(
        "note",
        "Ids past a maximum length are dropped. Unless that is counted, nobody learns that a"
        " reward was given to part of a text.",
        "record every truncation",
    ),
}


@dataclass(frozen=True, order=True)
class Place:
    file: str  # from the root of the audited tree
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Step(Place):
    action: Action


@dataclass(frozen=True)
class Entry(Place):
    """A line of the inventory."""

    role: str  # a key of ROLES


@dataclass(frozen=True)
class Gap(Place):
    """A place past which a flow could not be followed."""

    reason: str


@dataclass(frozen=True)
class Flow:
    """A step of the flow map, the findings that end at it, and the steps that follow."""

    step: Step
    kinds: tuple[str, ...]
    then: tuple["Flow", ...]


@dataclass(frozen=True)
class Finding:
    kind: str
    level: str
    source: Place
    sink: Place
    steps: tuple[Step, ...]  # from source to sink, both included
    risk: str
    suggestion: str
    principle: str
    citations: tuple[Place, ...]  # the lines of the principles file that bear on this kind


@dataclass(frozen=True)
class Review:
    root: str
    files_read: int
    inventory: tuple[Entry, ...]
    flows: tuple[Flow, ...]
    findings: tuple[Finding, ...]  # the gravest first
    ignored: int  # findings silenced by a comment
    skipped: tuple[str, ...]  # files and folders that could not be audited
    gaps: tuple[Gap, ...]
    warnings: tuple[str, ...]  # on those two, and on misspelt comments
    test_folders: tuple[str, ...]  # those that were left out
    limits: tuple[str, ...]  # sentences on what this review does not cover

    def entries(self, role: str) -> list[Entry]:
        return [entry for entry in self.inventory if entry.role == role]

    def by_kind(self) -> dict[str, list[Finding]]:
        return {kind: list(group) for kind, group in groupby(self.findings, lambda f: f.kind)}

    def count(self, level: str) -> int:
        return sum(finding.level == level for finding in self.findings)

    def reaches(self, level: str) -> bool:
        """Whether any finding is at least this grave."""
        return any(self.count(graver) for graver in LEVELS[: LEVELS.index(level) + 1])

    def summary(self) -> str:
        counts = ", ".join(_counted(self.count(level), level) for level in LEVELS)
        parts = [
            f"{counts if self.findings else 'No findings'} in {_counted(self.files_read, 'file')}"
        ]
        if self.ignored:
            parts.append(f"{self.ignored:,} ignored")
        if self.skipped:
            parts.append(f"{_counted(len(self.skipped), 'file')} skipped")
        if self.gaps:
            parts.append(f"{_counted(len(self.gaps), 'place')} not fully traced")
        return "; ".join(parts)


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
