"""Places in the source, and facts about where some text or ids came from."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rewardcli.audit.review import Action
from rewardcli.audit.source import Module

_MAX_TRAIL = 12  # a longer way is shown without its middle


class Site(NamedTuple):
    module: Module
    node: ast.expr | ast.stmt

    @property
    def start(self) -> tuple[int, int]:
        return self.node.lineno, self.node.col_offset

    @property
    def end(self) -> tuple[int, int]:
        return self.node.end_lineno or 0, self.node.end_col_offset or 0

    @property
    def position(self) -> tuple[str, tuple[int, int], tuple[int, int]]:
        return self.module.file, self.start, self.end

    @property
    def lines(self) -> range:
        return range(self.start[0], self.end[0] + 1)

    def encloses(self, other: "Site") -> bool:
        return self.module is other.module and self.start <= other.start and other.end <= self.end


class Hop(NamedTuple):
    action: Action
    site: Site


@dataclass(frozen=True, slots=True)
class Fact:
    """Where text or ids in a value came from."""

    action: Literal["decode", "render", "encode", "generate"]
    site: Site
    tokenizer: frozenset[str] = frozenset()  # its `refs`
    again: bool = False  # ids that were encoded from decoded text
    tail: bool = False  # `ids[len(prompt):]`: the end of a text that was encoded whole
    sampled_before: bool = False  # ids that sampled ids have been joined in front of
    sampled_after: bool = False  # ids that sampled ids have been joined behind
    caller: Site | None = None  # tells apart the ids from two calls of one helper
    # One way that it got here. Not compared: a second way is nothing new.
    trail: tuple[Hop, ...] = field(default=(), compare=False)

    @property
    def is_text(self) -> bool:
        return self.action in ("decode", "render")

    def then(self, action: Action, site: Site) -> tuple[Hop, ...]:
        trail, origin = self.trail[-_MAX_TRAIL:], Hop(self.action, self.site)
        if trail and origin not in trail:
            trail = (origin, *trail[1:])
        return (*trail, Hop(action, site))


def ordered(facts: Iterable[Fact], *actions: str) -> list[Fact]:
    """The facts of some kinds, in an order that is the same on every run."""
    return sorted((fact for fact in facts if fact.action in actions), key=rank)


def rank(fact: Fact) -> tuple[object, ...]:
    caller = fact.caller or fact.site
    flags = fact.tail, fact.again, fact.sampled_before, fact.sampled_after
    return fact.site.position, caller.position, flags, sorted(fact.tokenizer)
