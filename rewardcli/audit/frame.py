"""The variables of one run of one function, and the global names of modules."""

import ast
import builtins
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, Protocol

from rewardcli.audit import names
from rewardcli.audit.facts import Site
from rewardcli.audit.gaps import Cut
from rewardcli.audit.project import Project
from rewardcli.audit.rules import Rules
from rewardcli.audit.schedule import Root, Schedule
from rewardcli.audit.source import Class, Function, FunctionNode, Module, find_method
from rewardcli.audit.values import NOTHING, Call, Scope, Target, Value, join

Variables = dict[str, Value]

_BUILTINS = frozenset(dir(builtins))


class Outcome(NamedTuple):
    result: Value
    changed: Variables  # the arguments that were changed in place


class Tracer(Protocol):
    """What running code may ask of the engine. `engine.Engine` documents each method."""

    project: Project
    rules: Rules
    schedule: Schedule
    globals: "Globals"
    carriers: set[str]

    def call(self, frame: "Frame", call: Call) -> Value: ...
    def run(
        self, function: Function, arguments: Variables, outer: Scope | None, called: bool
    ) -> Outcome: ...
    def walk(self, frame: "Frame") -> None: ...
    def wake(self, roots: list[Root]) -> None: ...
    def spend(self) -> None: ...
    def is_worth_running(
        self, function: Function, receiver: Value, inputs: list[Value]
    ) -> bool: ...
    def summary(self, function: Function, inputs: Iterable[Value]) -> Value: ...
    def typed(self, value: Value, annotation: ast.expr | None, module: Module) -> Value: ...
    def blank(self, cls: Class, ref: str) -> Value: ...
    def instance(self, cls: Class) -> Value: ...


class Frame:
    def __init__(self, engine: Tracer, function: Function, outer: Scope | None = None) -> None:
        self.engine = engine
        self.function = function
        self.module = function.module
        self.outer = outer
        self.line = function.line  # of the statement that is running
        self.scope = f"{self.module.file}:{self.line}"  # a prefix for the names of unknown objects
        self.variables: Variables = {}
        self.arguments: Variables = {}  # the parameters that have not been bound again
        self.shared: set[str] = set()  # declared `global` or `nonlocal`
        self.missed: set[str] = set()  # read while not a variable here
        self.nested: dict[ast.AST, Function] = {}
        self.returned: list[Value] = []

    def site(self, node: ast.expr | ast.stmt) -> Site:
        return Site(self.module, node)

    def read(self, name: str) -> Value:
        if name in self.variables:
            return self.variables[name]
        self.missed.add(name)
        if self.outer:
            return self.outer.read(name)
        return self.engine.globals.read(self.module, name)

    def gap(self, why: Cut) -> None:
        self.engine.rules.gaps.add((self.module, self.line, why))

    def bounded(self, value: Value) -> Value:
        """The value at a size that is safe to keep."""
        if value.depth < 2:
            return value
        trimmed = value.trimmed()
        if trimmed is not value and any(fact.is_text for fact in value.held - trimmed.held):
            self.gap(Cut.NESTING)
        return trimmed

    def bind(self, name: str, value: Value) -> None:
        """`name = value`."""
        self.arguments.pop(name, None)
        value, scope = self.bounded(value), self.scope
        if value is NOTHING and self.variables.get(name, NOTHING).tokenizer:
            scope = f"{self.module.file}:{self.line}"  # it may be another one now
        self.variables[name] = identified(value, name, scope, self.module)
        if name in self.shared:
            self._share(name, value)
            if self.variables[name].tokenizer:  # the one that other functions know by this name
                del self.variables[name]

    def update(self, name: str, value: Value) -> None:
        """The object called `name` has changed in place."""
        value = self.bounded(value)
        if name not in self.variables or name in self.shared:
            self.shared.add(name)
            self._share(name, value)
        self.variables[name] = value

    def _share(self, name: str, value: Value) -> None:
        outer = self.outer
        while outer and name not in outer.variables:
            outer = outer.outer
        if outer:
            outer.update(name, join(outer.variables[name], value))
        else:
            self.engine.globals.write(self.module, name, value)

    def close_over(self, node: FunctionNode) -> Value:
        if node not in self.nested:
            self.nested[node] = Function(self.module, node, getattr(node, "name", "<lambda>"))
        return Value(targets=(Target(self.nested[node], closure=self),))

    def attribute(self, owner: Value, name: str, site: Site) -> Value:
        """`owner.name`."""
        if owner.refs and not owner.matters:  # by far the most common case
            return _unknown_attribute(owner.refs, name, self.module.on_topic)
        project = self.engine.project
        if owner.tokenizer and name in names.METHODS:
            return Value(targets=(Target(name, owner),))
        if owner.tokenizer and names.is_own_tokenizer(name):
            return Value(refs=owner.refs, tokenizer=True)
        if name not in owner.fields:
            if owner.cls and (method := find_method(project.lineage(owner.cls), name)):
                bound = bound_method(method, owner)
                if not method.decorators & {"property", "cached_property"}:
                    return bound
                value = self.engine.call(self, Call(site, name, bound, None, [], {}))
                return identified(
                    value if value.matters else owner.get(name), name, self.scope, self.module
                )
            for target in owner.targets:
                if isinstance(target.definition, Module):
                    return self.engine.globals.member(target.definition, name)
                if isinstance(target.definition, Class):
                    method = find_method(project.lineage(target.definition), name)
                    if method:
                        receiver = owner if "classmethod" in method.decorators else None
                        return Value(targets=(Target(method, receiver),))
        return identified(owner.get(name), name, self.scope, self.module)

    def parent_method(self, name: str) -> Value:
        """`super().name`."""
        instance, owner = self.read("self"), self.function.owner
        line = self.engine.project.lineage(instance.cls) if instance.cls else []
        method = find_method(line[line.index(owner) + 1 :], name) if owner in line else None
        return bound_method(method, instance) if method else NOTHING


class Globals:
    """The global names of every module."""

    def __init__(self, engine: Tracer) -> None:
        self._engine = engine
        self._project = engine.project
        self._frames: dict[Module, Frame] = {}
        self._fixed: dict[tuple[Module, str], Value] = {}  # definitions, imports and builtins
        self._written: dict[tuple[Module, str], Value] = {}  # by functions

    def run(self, module: Module, again: bool = False) -> Frame:
        """The top level of a module, once it has run."""
        if again or module not in self._frames:
            frame = self._frames[module] = Frame(self._engine, module.symbols.top)
            self._engine.walk(frame)
        return self._frames[module]

    def read(self, module: Module, name: str) -> Value:
        place = module, name
        if known := self._fixed.get(place):
            return known
        home, name = self._project.home(module, name)
        if definition := self._project.definition(home, name):
            return self._fixed.setdefault(place, Value(targets=(Target(definition),)))
        is_builtin = name in _BUILTINS and f"\n{name} =" not in home.text
        if imported := home.symbols.imports.get(name, name if is_builtin else ""):
            value = identified(Value(refs=frozenset([imported])), name, home.file, home)
            return self._fixed.setdefault(place, value)
        value = NOTHING
        if home.relevant or home.symbols.top in self._engine.schedule.woken:
            value = self.run(home).variables.get(name, NOTHING)
        value = join(value, self._written.get((home, name), value))
        return identified(value, name, home.file, home)

    def member(self, module: Module, name: str) -> Value:
        """`module.name`, which may be a submodule."""
        submodule = self._project.module(f"{module.name.removesuffix('.__init__')}.{name}", module)
        if submodule and name not in module.symbols.imports:
            return Value(targets=(Target(submodule),))
        return self.read(module, name)

    def write(self, module: Module, name: str, value: Value) -> None:
        place = self._project.home(module, name)
        kept = self._written.get(place, NOTHING)
        if value.adds_to(kept):
            self._written[place] = join(kept, value)
            self._engine.wake(self._engine.schedule.functions_with(name))


@lru_cache(maxsize=1 << 14)
def _unknown_attribute(owner: frozenset[str], name: str, on_topic: bool) -> Value:
    refs = Value(refs=owner).get(name).refs
    return Value(refs=refs, tokenizer=names.is_tokenizer(name, on_topic))


@lru_cache(maxsize=1 << 14)
def _unknown(name: str, scope: str, on_topic: bool) -> Value:
    return Value(refs=frozenset([f"{scope}:{name}"]), tokenizer=names.is_tokenizer(name, on_topic))


def bound_method(method: Function, instance: Value) -> Value:
    if "classmethod" in method.decorators and method.owner:
        instance = Value(targets=(Target(instance.cls or method.owner),))
    receiver = None if "staticmethod" in method.decorators else instance
    return Value(targets=(Target(method, receiver),))


def identified(value: Value, name: str, scope: str, module: Module) -> Value:
    """A value that has just got a name: the name may be all that tells what it is."""
    if value is NOTHING:
        return _unknown(name, scope, module.on_topic)
    if value.held or value.targets or value.const not in (..., None):
        return value
    refs = value.refs or frozenset([f"{scope}:{name}"])
    # A class of the tree speaks for itself, so only a plain name overrules it.
    tokenizer = value.tokenizer or names.is_tokenizer(name, module.on_topic and not value.cls)
    if tokenizer == value.tokenizer and (value.refs or (value.const is None and not tokenizer)):
        return value
    return Value(value.facts, value.fields, refs, (), value.cls, tokenizer, value.const)


def narrowed(variables: Variables, test: ast.expr) -> Variables:
    """The variables where `test` holds: a message with another's role is not the model's text."""
    match test:
        case ast.Compare(left, [ast.Eq()], [ast.Constant("user" | "system" | "tool")]):
            message = getattr(getattr(left, "func", left), "value", None)
            name = message.id if isinstance(message, ast.Name) else ""
            value = variables.get(name, NOTHING)
            if value.held and value.get("role").const in ("assistant", ...):
                return {**variables, name: value.rewrite(lambda f: None if f.is_text else f)}
    return variables


def merge(states: list[Variables | None]) -> Variables | None:
    """The variables where paths meet. `None` is a path that does not get there."""
    reached = [state for state in states if state is not None]
    if not reached:
        return None
    merged = dict(reached[0])
    for state in reached[1:]:
        for name, value in state.items():
            known = merged.get(name)
            if known is not value:
                merged[name] = value if known is None else join(known, value)
    return merged
