"""Reads the code around a finding, to see what becomes of the ids that it is about.

The trace knows where ids come from, but not every way in which they are used. So this module looks
at the syntax tree, and takes any use that it does not know as a real one.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

from rewardcli.audit import names
from rewardcli.audit.facts import Site
from rewardcli.audit.source import Function

_SIZES = names.word_set("shape size numel nelement length lengths attention_mask num_tokens")
# These attributes and methods give the same ids in another form.
_SAME_IDS = names.word_set("to cpu cuda tolist numpy long int squeeze unsqueeze flatten view")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.GeneratorExp)


class Body:
    """The code of a function and the functions nested in it, indexed for walking upwards."""

    def __init__(self, function: Function) -> None:
        self.function = function
        body = function.body
        statements: list[ast.stmt] = body if isinstance(body, list) else [ast.Return(body)]
        if isinstance(function.node, ast.Module):  # Its functions have bodies of their own.
            statements = [s for s in statements if not isinstance(s, _DEFINITIONS)]
        self.parents: dict[ast.AST, ast.AST] = {}
        self.reads: dict[str, list[ast.Name]] = defaultdict(list)
        nodes: list[ast.AST] = [ast.Module(statements, [])]
        for node in nodes:
            if isinstance(node, ast.Name):
                if isinstance(node.ctx, ast.Load):
                    self.reads[node.id].append(node)
                continue
            for child in ast.iter_child_nodes(node):
                self.parents[child] = node
                nodes.append(child)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def is_nested(self, node: ast.AST) -> bool:
        return any(isinstance(n, (*_DEFINITIONS, ast.Lambda)) for n in self.ancestors(node))

    @cached_property
    def comparisons(self) -> list[ast.Compare | ast.BinOp]:
        """Each comparison, and each subtraction, which may tell by how much one side is larger."""
        return [
            node
            for node in self.parents
            if isinstance(node, ast.Compare)
            or (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub))
        ]

    @cached_property
    def sources(self) -> dict[str, set[str]]:
        """For each variable, the variables that it is computed from."""
        found: dict[str, set[str]] = defaultdict(set)
        for node in self.parents:
            if isinstance(node, ast.Assign | ast.NamedExpr | ast.For | ast.comprehension):
                value = node.value if isinstance(node, ast.Assign | ast.NamedExpr) else node.iter
                for name in assigned_by(node):
                    found[name] |= variables(value)
        return found

    def later_reads(self, name: str, assignment: ast.stmt | ast.expr) -> list[ast.Name]:
        """The reads of a variable that may see what `assignment` put in it."""
        if any(isinstance(node, _LOOPS) for node in self.ancestors(assignment)):
            return [read for read in self.reads[name] if assignment not in self.ancestors(read)]
        return [read for read in self.reads[name] if is_after(read, assignment)]

    def is_shared(self, name: str) -> bool:
        """Whether code outside this body may read the variable."""
        if isinstance(self.function.node, ast.Module):
            return any(name in other.words for other in self.function.module.symbols.functions)
        return any(isinstance(node, ast.Global) and name in node.names for node in self.parents)


class Usage:
    def __init__(self, call_sites: Mapping[Function, set[Site]]) -> None:
        self._call_sites = call_sites
        self._bodies: dict[Function, Body] = {}

    def body_of(self, site: Site) -> Body | None:
        symbols, line = site.module.symbols, site.node.lineno
        around = (
            f for f in symbols.functions if f.line <= line <= getattr(f.node, "end_lineno", 0)
        )
        for function in (*around, symbols.top):
            if function not in self._bodies:
                self._bodies[function] = Body(function)
            if site.node in self._bodies[function].parents:
                return self._bodies[function]
        return None

    def callers(self, body: Body) -> set[Site]:
        return self._call_sites.get(body.function, set())

    def is_only_counted(self, site: Site) -> bool:
        """Whether the ids made at `site` are measured, and nothing else is done with them."""
        body = self.body_of(site)
        return body is not None and self._is_counted(body, site.node, set())

    def _is_counted(self, body: Body, node: ast.AST, seen: set[ast.AST]) -> bool:
        if node in seen:
            return True  # Its uses are already being checked.
        seen.add(node)
        parent = body.parents[node]
        match parent:
            case ast.Call(ast.Name("len")) | ast.Call(ast.Name("map"), [ast.Name("len"), _]):
                return True
            case ast.Compare(_, [ast.NotEq()], [other]) if names.is_special_id(other):
                return True  # `ids != pad_id` is an attention mask.
            case ast.Attribute(attr=part) | ast.Subscript(slice=ast.Constant(str(part))):
                if part in _SIZES:
                    return True
                is_same = names.holds_ids(part) or part in _SAME_IDS
                return is_same and self._is_counted(body, parent, seen)
            case ast.Subscript(value=inner) | ast.Call(func=inner) | ast.Await(value=inner):
                return inner is node and self._is_counted(body, parent, seen)
            case ast.ListComp() | ast.GeneratorExp():
                return self._is_counted(body, parent, seen)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                reads = [] if body.is_shared(name) else body.later_reads(name, parent)
            case ast.For(ast.Name(name)) | ast.comprehension(ast.Name(name)) if parent.iter is node:
                loop = parent if isinstance(parent, ast.For) else body.parents[parent]
                reads = [read for read in body.reads[name] if loop in body.ancestors(read)]
            case ast.Return():
                return self._is_counted_by_callers(body, parent, seen)
            case _:
                return False
        return bool(reads) and all(self._is_counted(body, read, seen) for read in reads)

    def _is_counted_by_callers(self, body: Body, node: ast.Return, seen: set[ast.AST]) -> bool:
        if body.is_nested(node):
            return False  # It returns from a nested function, whose callers we do not know.
        callers = [(self.body_of(site), site.node) for site in self.callers(body)]
        return bool(callers) and all(b and self._is_counted(b, call, seen) for b, call in callers)


def is_after(node: ast.expr | ast.stmt, other: ast.expr | ast.stmt) -> bool:
    return (node.lineno, node.col_offset) >= (other.end_lineno or 0, other.end_col_offset or 0)


def assigned_by(node: ast.AST) -> set[str]:
    targets = [node.target] if hasattr(node, "target") else getattr(node, "targets", [])
    return set().union(*map(variables, targets))


def variables(node: ast.AST) -> set[str]:
    """The variables in an expression, with their attributes and keys: `x["a"].b` is x.a.b."""
    match node:
        case ast.Name(name):
            return {name}
        case ast.Attribute(owner, part) | ast.Subscript(owner, ast.Constant(str(part))):
            found = variables(owner)
            return found if isinstance(owner, ast.Call) else {f"{v}.{part}" for v in found}
        case ast.Subscript(owner):
            return variables(owner)
        case ast.Call(callee, args, keywords):
            # The receiver of `mask.sum()` is what is measured, but that of `tok.encode(x)` is not.
            takes_text = names.last_name(callee) in names.METHODS
            receiver = (
                [callee.value] if isinstance(callee, ast.Attribute) and not takes_text else []
            )
            return set().union(*map(variables, (*receiver, *args, *keywords))) - {"self"}
    return set().union(*map(variables, ast.iter_child_nodes(node)))
