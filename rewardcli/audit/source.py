"""One source file and what it defines."""

import ast
import string
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from rewardcli.audit import names

_Def = ast.FunctionDef | ast.AsyncFunctionDef
FunctionNode = _Def | ast.Lambda

_PUNCTUATION = bytes.maketrans(string.punctuation.replace("_", "").encode(), b" " * 31)
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_NO_PARAMETERS = ast.arguments([], [], None, [], [], None, [])


@dataclass(eq=False)
class Function:
    """A function, a method, a lambda, or the top level of a module."""

    module: "Module"
    node: FunctionNode | ast.Module  # may be hollow: read `parameters` and `body`
    name: str
    owner: "Class | None" = None
    docstring: range = range(0)  # its lines

    @property
    def parameters(self) -> ast.arguments:
        return getattr(self._whole, "args", _NO_PARAMETERS)

    @property
    def body(self) -> list[ast.stmt] | ast.expr:
        return self._whole.body

    def hollow(self) -> None:
        """Free the syntax tree, which is 30 times the size of the text and may never be needed."""
        node = self.node
        # A form feed counts as a column, but not as an indent.
        if isinstance(node, _Def) and "\f" not in self.module.lines[node.lineno - 1]:
            node.args, node.body, node.returns = _NO_PARAMETERS, [], None

    @cached_property
    def _whole(self) -> FunctionNode | ast.Module:
        node = self.node
        if node.body or isinstance(node, ast.Module):
            return node
        # Parse it again, at its own line and column.
        above = "\n" * (node.lineno - 1)
        if node.col_offset:
            above = above[1:] + "if 1:\n"
        lines = self.module.lines[node.lineno - 1 : node.end_lineno]
        found: Any = parse(above + "\n".join([*lines, "\n"])).body[0]
        return cast(FunctionNode, found.body[0] if node.col_offset else found)

    @property
    def text(self) -> str:
        """Its code. A docstring often shows a tokenizer that the code never sees."""
        node, lines = self.node, self.module.lines
        if isinstance(node, ast.Module):
            return self.module.text
        start, end = node.lineno - 1, node.end_lineno
        if not self.docstring:
            return "\n".join(lines[start:end])
        return "\n".join(lines[start : self.docstring.start] + lines[self.docstring.stop : end])

    @cached_property
    def relevant(self) -> bool:
        return self.module.relevant and names.is_relevant(self.text)

    @cached_property
    def decorators(self) -> set[str]:
        return {names.last_name(node) for node in getattr(self.node, "decorator_list", ())}

    @property
    def line(self) -> int:
        return getattr(self.node, "lineno", 1)

    @cached_property
    def length(self) -> int:
        return self.text.count("\n") + 1

    @cached_property
    def words(self) -> set[str]:
        return set(map(sys.intern, identifiers(self.text)))


@dataclass(eq=False)
class Class:
    module: "Module"
    node: ast.ClassDef
    methods: dict[str, Function] = field(default_factory=dict)

    @property
    def ref(self) -> str:
        """The name for an instance about which nothing else is known."""
        return f"{self.module.file}:{self.node.name}"


@dataclass
class Symbols:
    top: Function
    functions: list[Function] = field(default_factory=list)  # not those nested in functions
    classes: dict[int, Class] = field(default_factory=dict)  # by line
    defined: dict[str, Function | Class] = field(default_factory=dict)
    imports: dict[str, str] = field(default_factory=dict)  # local name -> dotted name
    stars: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Module:
    file: str
    name: str  # dotted; a package's ends in `__init__`
    text: str
    relevant: bool

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def code(self, node: ast.expr | ast.stmt | ast.keyword) -> str:
        """A node as it is written. Columns count bytes."""
        *lines, last = (line.encode() for line in self.lines[node.lineno - 1 : node.end_lineno])
        code = b"\n".join([*lines, last[: node.end_col_offset]])[node.col_offset :]
        return code.decode(errors="replace")  # Python 3.11 misplaces some nodes in f-strings

    @cached_property
    def on_topic(self) -> bool:
        return names.is_on_topic(self.text)

    @cached_property
    def symbols(self) -> Symbols:
        """Only a relevant module has them from the start."""
        return self.declarations(parse(self.text))

    def declarations(self, tree: ast.Module) -> Symbols:
        found = Symbols(Function(self, tree, "<module>"))
        pending: list[tuple[ast.AST, Function | Class]] = [(n, found.top) for n in tree.body[::-1]]
        while pending:
            node, parent = pending.pop()
            parent = self._declare(node, parent, found)
            for block in _BLOCKS:
                if children := getattr(node, block, None):
                    pending.extend((child, parent) for child in reversed(children))
        for function in found.functions:
            if not function.relevant:
                function.hollow()
        vars(self).pop("lines", None)  # twice the size of the text, and most are not needed again
        return found

    def _declare(self, node: ast.AST, parent: Function | Class, found: Symbols) -> Function | Class:
        """Note what a statement defines, and return the parent of the statements in it."""
        if isinstance(node, _Def):
            function = Function(self, node, node.name, docstring=_docstring(node))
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
            cls = found.classes[node.lineno] = Class(self, node)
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


def _docstring(node: _Def) -> range:
    """The lines, from 0, that lie wholly inside the docstring."""
    match node.body[0]:
        case ast.Expr(ast.Constant(), lineno=first, end_lineno=int(last)) if last - first > 1:
            return range(first, last - 1)
    return range(0)


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # bad escapes are not ours to report
        return ast.parse(text)


def identifiers(text: str) -> set[str]:
    return set(text.encode().translate(_PUNCTUATION).decode().split())  # faster than a regex
