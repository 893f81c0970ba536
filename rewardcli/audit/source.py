"""One source file and what it defines."""

import ast
import string
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from rewardcli.audit import names

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_PUNCTUATION = bytes.maketrans(string.punctuation.replace("_", "").encode(), b" " * 31)
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")


@dataclass(eq=False)
class Function:
    """A function, a method, a lambda, or the top level of a module."""

    module: "Module"
    node: FunctionNode | ast.Module
    name: str
    owner: "Class | None" = None

    @cached_property
    def text(self) -> str:
        if isinstance(self.node, ast.Module):
            return self.module.text
        return "\n".join(self.module.lines[self.node.lineno - 1 : self.node.end_lineno])

    @cached_property
    def relevant(self) -> bool:
        return self.module.relevant and names.is_relevant(self.text)

    @cached_property
    def decorators(self) -> set[str]:
        return {names.last_name(node) for node in getattr(self.node, "decorator_list", ())}

    @cached_property
    def length(self) -> int:
        return self.text.count("\n") + 1

    @cached_property
    def words(self) -> set[str]:
        return identifiers(self.text)


@dataclass(eq=False)
class Class:
    module: "Module"
    node: ast.ClassDef
    methods: dict[str, Function] = field(default_factory=dict)


@dataclass
class Symbols:
    top: Function
    functions: list[Function] = field(default_factory=list)  # not those nested in functions
    classes: dict[ast.ClassDef, Class] = field(default_factory=dict)
    defined: dict[str, Function | Class] = field(default_factory=dict)
    imports: dict[str, str] = field(default_factory=dict)  # local name -> dotted name
    stars: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Module:
    file: str
    name: str  # dotted; a package's ends in `__init__`
    text: str
    relevant: bool
    tree: ast.Module | None  # kept only where it is sure to be needed: trees are large

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def on_topic(self) -> bool:
        return names.is_on_topic(self.text)

    @cached_property
    def users(self) -> dict[str, list[Function]]:
        """For each word, the functions that have it."""
        found = defaultdict(list)
        for function in (self.symbols.top, *self.symbols.functions):
            for word in function.words:
                found[word].append(function)
        return found

    @cached_property
    def symbols(self) -> Symbols:
        tree = self.tree or parse(self.text)
        found = Symbols(Function(self, tree, "<module>"))
        pending: list[tuple[ast.AST, Function | Class]] = [(n, found.top) for n in tree.body[::-1]]
        while pending:
            node, parent = pending.pop()
            parent = self._declare(node, parent, found)
            for block in _BLOCKS:
                if children := getattr(node, block, None):
                    pending.extend((child, parent) for child in reversed(children))
        return found

    def _declare(self, node: ast.AST, parent: Function | Class, found: Symbols) -> Function | Class:
        """Note what a statement defines, and return the parent of the statements in it."""
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            function = Function(self, node, node.name)
            if isinstance(parent, Class):
                function.owner = parent
                if "setter" not in function.decorators:
                    parent.methods[node.name] = function
            elif parent is found.top:
                found.defined[node.name] = function
            else:
                return function
            found.functions.append(function)
            return function
        if isinstance(node, ast.ClassDef):
            cls = found.classes[node] = Class(self, node)
            if parent is found.top:
                found.defined[node.name] = cls
            return cls
        if isinstance(node, ast.Import):
            for alias in node.names:
                head = alias.name.partition(".")[0]
                found.imports[alias.asname or head] = alias.name if alias.asname else head
        elif isinstance(node, ast.ImportFrom):
            package = self.name.split(".")[: -node.level] if node.level else []
            origin = [*package, node.module] if node.module else package
            for alias in node.names:
                if alias.name == "*":
                    found.stars.append(".".join(origin))
                else:
                    found.imports[alias.asname or alias.name] = ".".join([*origin, alias.name])
        return parent


Definition = Function | Class | Module


def find_method(classes: Iterable[Class], name: str) -> Function | None:
    return next((cls.methods[name] for cls in classes if name in cls.methods), None)


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # bad escapes are not ours to report
        return ast.parse(text)


def identifiers(text: str) -> set[str]:
    return set(text.encode().translate(_PUNCTUATION).decode().split())  # faster than a regex
