"""Abstract values: all that the analysis remembers about a Python object."""

import ast
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Protocol

from rewardcli.audit import gaps, names
from rewardcli.audit.facts import Fact, Site, ordered, rank
from rewardcli.audit.source import Class, Definition

# A field's key is a position, an attribute or a dict key, or one of these two.
Key = int | str
ITEM = "<item>"  # the elements of a list, at unknown positions
ENTRY = "<entry>"  # the values of a dict, under unknown keys

# Past these sizes a value is known less exactly, but holds the same text.
_MAX_SIZE, _MAX_REFS, _MAX_IDS, _MAX_ALTERNATIVES = 120, 4, 6, 6


class Scope(Protocol):
    """The variables around a nested function, which it can read and change."""

    variables: dict[str, "Value"]
    outer: "Scope | None"

    def read(self, name: str) -> "Value": ...

    def update(self, name: str, value: "Value") -> None: ...


@dataclass(frozen=True, slots=True)
class Target:
    """Something of the tree that a value may be, or (a string) a tokenizer's bound method."""

    definition: Definition | str
    receiver: "Value | None" = None
    closure: Scope | None = None
    args: tuple["Value", ...] = ()  # set by functools.partial
    kwargs: tuple[tuple[Key, "Value"], ...] = ()


@dataclass(slots=True)
class Value:
    """Never changed once made. (A frozen class would be several times slower to build.)"""

    facts: frozenset[Fact] = frozenset()  # true of the value and of each part not in `fields`
    fields: Mapping[Key, "Value"] = field(default_factory=dict)
    refs: frozenset[str] = frozenset()  # names for the object; equal names, same object
    targets: tuple[Target, ...] = ()
    cls: Class | None = None
    tokenizer: bool = False
    const: object = ...  # the ellipsis: not a known constant
    held: frozenset[Fact] = field(init=False, compare=False)  # the facts at any depth
    matters: bool = field(init=False, compare=False)  # more is known than a name or a constant
    depth: int = field(init=False, compare=False)
    size: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        self.matters = bool(self.fields or self.facts or self.targets or self.cls or self.tokenizer)
        if len(self.facts) > _MAX_IDS:  # a few origins show that these are ids; every text counts
            ids = [fact for fact in ordered(self.facts, "encode", "generate") if not fact.again]
            self.facts = self.facts.difference(ids[_MAX_IDS:])
        self.held, self.depth, self.size = self.facts, 0, 1
        for part in self.fields.values():
            if part.held:
                self.held |= part.held
            if part.depth >= self.depth:
                self.depth = part.depth + 1
            self.size += part.size

    def __hash__(self) -> int:
        return hash((self.held, self.refs, self.cls, len(self.fields)))

    @property
    def has_text(self) -> bool:
        return any(fact.is_text for fact in self.held)

    @property
    def length(self) -> int:
        """How many elements are known by their position."""
        return sum(isinstance(key, int) for key in self.fields)

    def adds_to(self, known: "Value") -> bool:
        """Whether this is worth another run: it holds the first ids, or something new to follow."""
        if not (self.held and known.held):
            return bool(self.held)
        return bool(self._followed() - known._followed())

    def _followed(self) -> set[Site]:
        """Where its text comes from, and its encoded ids that sampled ids have been joined to."""
        return {fact.site for fact in self.held if fact.is_text or fact.sampled_after}

    def trimmed(self) -> "Value":
        """The value at a bounded size. Parts without text or ids are the first to go."""
        value, depth = self, min(self.depth, gaps.NESTING)
        while value.depth > gaps.NESTING or (depth > 1 and value.size > _MAX_SIZE):
            depth -= 1
            value = self._cut(depth, gaps.NESTING if depth > 1 else 3)
        return value

    def _cut(self, depth: int, limit: int) -> "Value":
        """Without its parts below `depth`, though objects keep their text down to `limit`."""
        if self.depth <= depth:
            return self
        if depth > 0:
            parts = self.fields
        elif self.cls and limit > 0:  # an object is not its attributes
            parts = {key: part for key, part in self.fields.items() if part.has_text}
        else:  # a container takes over its parts' facts
            return self._holding(self.facts if self.cls else self.held, {})
        return self._holding(
            self.facts, {k: v._cut(depth - 1, limit - 1) for k, v in parts.items()}
        )

    def flat(self) -> "Value":
        """What remains when the value is turned into a string or a tensor."""
        return Value(self.held) if self.held else NOTHING

    def get(self, key: Key) -> "Value":
        """`value[key]` or `value.key`."""
        if isinstance(key, int):
            if key < 0:
                key += self.length
            if key in self.fields and ITEM not in self.fields:
                return self.fields[key]
            return self._part(key, (key, ITEM, ENTRY))
        if key in self.fields:
            return self.fields[key]
        found = self._part(key, (ENTRY,))
        rows = self.fields.get(ITEM)  # a dataset or a batch gives its rows' column
        return join(found, rows.fields[key]) if rows and key in rows.fields else found

    def item(self) -> "Value":
        """Any element, as a loop gives it."""
        return self._part(0, [key for key in self.fields if key == ITEM or isinstance(key, int)])

    def any(self) -> "Value":
        """`value[key]` for a key that is not known."""
        if len(self.fields) > _MAX_ALTERNATIVES:  # merging many shapes costs much, and says little
            targets = (target for part in self.fields.values() for target in part.targets)
            return Value(self.held, targets=tuple(targets))
        return self._part(0, self.fields)

    def _part(self, key: Key, among: Iterable[Key]) -> "Value":
        if self.fields or self.facts:
            parts = [self.fields[other] for other in among if other in self.fields]
            if facts := self._facts_of(key):
                parts.append(Value(facts))
            if parts:
                return join(*parts)
        if not self.refs:
            return NOTHING
        refs = frozenset([f"{ref}.{key}" for ref in self.refs])
        return Value(refs=refs, tokenizer=self.tokenizer and isinstance(key, int))

    def _facts_of(self, key: Key) -> frozenset[Fact]:
        if not self.facts or isinstance(key, int) or key in (ITEM, ENTRY) or names.holds_ids(key):
            return self.facts
        return frozenset(fact for fact in self.facts if fact.is_text)

    def put(self, key: Key, part: "Value") -> "Value":
        """The value after `value[key] = part`."""
        if key in (ITEM, ENTRY) and key in self.fields:
            part = join(self.fields[key], part)
        return self._holding(self.facts, {**self.fields, key: part})

    def _holding(self, facts: frozenset[Fact], fields: Mapping[Key, "Value"]) -> "Value":
        return Value(facts, fields, self.refs, self.targets, self.cls, self.tokenizer)

    def rewrite(self, change: Callable[[Fact], Fact | None]) -> "Value":
        """The value with each fact, at any depth, replaced or dropped."""
        changes = {fact: new for fact in self.held if (new := change(fact)) is not fact}
        return self._rewritten(changes)

    def _rewritten(self, changes: Mapping[Fact, Fact | None]) -> "Value":
        if self.held.isdisjoint(changes):
            return self
        facts = frozenset(filter(None, (changes.get(fact, fact) for fact in self.facts)))
        if 0 < len(facts) < len(self.facts):  # two became one: let it have the same trail each run
            facts = frozenset(
                filter(None, (changes.get(f, f) for f in sorted(self.facts, key=rank)))
            )
        return self._holding(facts, {k: v._rewritten(changes) for k, v in self.fields.items()})


NOTHING = Value()


def join(*values: Value) -> Value:
    """A value that may be any of these."""
    result = values[0] if values else NOTHING
    for other in values[1:]:
        if other is not result and other != result:
            result = _join(result, other)
    return result


def _join(a: Value, b: Value) -> Value:
    fields = dict(a.fields)
    for key, part in b.fields.items():
        if fields.setdefault(key, part) is not part:
            fields[key] = join(fields[key], part)
    for side in (a, b):  # a field hides its owner's facts, so it takes those of a side without it
        if side.facts:
            for key in fields.keys() - side.fields.keys():
                fields[key] = join(fields[key], Value(side._facts_of(key)))
    refs = a.refs | b.refs
    return Value(
        a.facts | b.facts,
        fields,
        refs if len(refs) <= _MAX_REFS else frozenset(sorted(refs)[:_MAX_REFS]),
        (*a.targets, *(target for target in b.targets if target not in a.targets)),
        a.cls or b.cls,
        a.tokenizer or b.tokenizer,
        a.const if a.const == b.const else ...,
    )


@lru_cache(maxsize=1 << 14, typed=True)
def constant(value: object) -> Value:
    return Value(const=value)


def list_of(*elements: Value) -> Value:
    element = join(*elements)
    return Value(fields={ITEM: element}) if element.matters else NOTHING


def tuple_of(elements: Iterable[Value]) -> Value:
    return Value(fields=dict(enumerate(elements)))


def text_of(*values: Value) -> Value:
    """A string built from these. Ids that are written into it are no longer ids."""
    facts = frozenset(fact for value in values for fact in value.held if fact.is_text)
    return Value(facts) if facts else NOTHING


@dataclass(slots=True)
class Call:
    """A call with its parts evaluated."""

    site: Site
    name: str  # the last word of the callee
    callee: Value
    receiver: Value | None
    args: list[Value]
    kwargs: dict[Key, Value]
    # The code of each argument, by position or keyword, and of the receiver under "".
    nodes: dict[Key, ast.expr] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Value]:
        return [*self.args, *self.kwargs.values()]

    @property
    def holds_facts(self) -> bool:
        return any(map(attrgetter("held"), self.inputs))

    def arg(self, position: int, keyword: str = "") -> Value:
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(keyword, NOTHING)

    def of(self, callee: Value, args: list[Value], kwargs: dict[Key, Value]) -> "Call":
        """The call that this one makes on our behalf, as `map` does."""
        return Call(self.site, "", callee, None, args, kwargs)
