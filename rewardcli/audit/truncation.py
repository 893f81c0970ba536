"""Decides whether a truncation is silent, or whether the code logs it, records it or drops the row.

We look for a comparison of the same sequence's length with the same limit, and then at what the
code does when the sequence is too long.
"""

import ast
from collections.abc import Iterator

from rewardcli.audit import names
from rewardcli.audit.facts import Site
from rewardcli.audit.usage import Body, Usage, assigned_by, is_after, variables

_MIRRORED: dict[type, type] = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE}
# For `length OP limit`, whether a true result means that the sequence is too long.
_TOO_LONG: dict[type, bool] = {
    **dict.fromkeys([ast.Gt, ast.GtE, ast.Eq], True),
    **dict.fromkeys([ast.Lt, ast.LtE, ast.NotEq], False),
}
_REDUCTIONS = names.word_set("any all sum mean max int float bool item tolist clamp")


def is_accounted_for(site: Site, usage: Usage) -> bool:
    body = usage.body_of(site)
    if body is None:
        return False
    cut = _Cut(site, body)
    if cut.is_announced() or cut.is_tested():
        return True
    # A dataset is often tokenized by one function, and then filtered by the one that called it.
    callers = [(usage.body_of(call), call.node) for call in usage.callers(body)]
    return bool(callers) and all(b and cut.is_filtered_after(call, b) for b, call in callers)


class _Cut:
    """One truncation: a slice, or a tokenizer's call with `truncation=`."""

    def __init__(self, site: Site, body: Body) -> None:
        self.site, self.body = site, body
        node = site.node
        if isinstance(node, ast.Call):
            texts = [*node.args, *(k.value for k in node.keywords if k.arg in names.TEXT_KEYWORDS)]
            limits = [k.value for k in node.keywords if k.arg == "max_length"]
        else:
            assert isinstance(node, ast.Subscript)
            texts, limits = [node.value], [node.slice]
        self.limits = {word for limit in limits for word in _words(limit)}
        lineage = (node, *body.ancestors(node))
        self.statement = next(n for n in lineage if isinstance(n, ast.stmt))
        self.results = assigned_by(self.statement)
        self.sequences = self.results.union(*map(variables, texts))

    def is_announced(self) -> bool:
        """Whether a statement next to the cut logs a message about truncation."""
        block = _block_of(self.body, self.statement)
        at = block.index(self.statement)
        logged = filter(_logs, block[max(at - 2, 0) : at + 3])
        parts = (part for statement in logged for part in ast.walk(statement))
        texts = (str(part.value) for part in parts if isinstance(part, ast.Constant))
        return any(map(names.mentions_truncation, texts))

    def is_tested(self) -> bool:
        for test, length, too_long in self._length_tests(self.body):
            if self._is_about_us(test, length) and self._is_acted_on(test, too_long, set()):
                return True
        return self.is_filtered_after(self.site.node, self.body)

    def is_filtered_after(self, place: ast.expr | ast.stmt, body: Body) -> bool:
        """Whether a `filter` drops the rows that were made at `place` and reach the limit."""
        rows = set().union(*map(assigned_by, body.ancestors(place)))
        for test, _, too_long in self._length_tests(body):
            if too_long or not is_after(test, place) or self._passes_every_cut_row(test):
                continue
            for call in body.ancestors(test):
                if isinstance(call, ast.Call) and names.last_name(call) == "filter":
                    # A nested function is taken to be mapped over the dataset that is filtered.
                    is_same_rows = body.is_nested(place) or _overlap(rows, variables(call))
                    if is_same_rows or call in body.ancestors(place):
                        return True
        return False

    def _length_tests(self, body: Body) -> Iterator[tuple[ast.expr, ast.expr, bool]]:
        """Yield each comparison with the limit, its other side, and whether true is too long."""
        for node in body.comparisons:
            match node:
                case ast.Compare(left, [op], [right]):
                    kind: type = type(op)
                    if not self._is_limit(right):
                        left, right, kind = right, left, _MIRRORED.get(kind, kind)
                    if self._is_limit(right) and kind in _TOO_LONG:
                        yield node, left, _TOO_LONG[kind]
                case ast.BinOp(left, ast.Sub(), right) if self._is_limit(right):
                    yield node, left, True  # This is the number of ids that are lost.

    def _is_limit(self, node: ast.expr) -> bool:
        words = _words(node)
        if not self.limits:  # The tokenizer's own maximum applies.
            return any(names.is_maximum(word, True) for word in words)
        return bool(words & self.limits)

    def _is_about_us(self, test: ast.expr, length: ast.expr) -> bool:
        """Whether a test guards the cut, or measures the sequence before or after it."""
        guards = (n.test for n in self.body.ancestors(self.site.node) if isinstance(n, ast.If))
        if not {test, *self.body.ancestors(test)}.isdisjoint(guards):
            return True
        measured = variables(length)
        if _overlap(measured, self.results) and is_after(test, self.statement):
            return not self._passes_every_cut_row(test)
        pending = list(measured)
        while pending:  # `n = len(ids)` makes `n` a measure of `ids`.
            found = self.body.sources.get(pending.pop(), set())
            pending += found - measured
            measured |= found
        return _overlap(measured, self.sequences)

    def _passes_every_cut_row(self, test: ast.expr) -> bool:
        """After the cut, `len(ids) > limit` is never true, and so it tells nobody anything."""
        match test:
            case ast.Compare(_, [ast.Gt() | ast.LtE()], [limit]) if self._is_limit(limit):
                return not isinstance(limit, ast.BinOp)
            case ast.Compare(limit, [ast.Lt() | ast.GtE()]) if self._is_limit(limit):
                return not isinstance(limit, ast.BinOp)
        return isinstance(test, ast.BinOp)

    def _is_acted_on(
        self, test: ast.AST, too_long: bool, seen: set[ast.AST], always: bool = True
    ) -> bool:
        """Follow a test's result. `always` is false once another condition must hold as well."""
        if test in seen:
            return False
        seen.add(test)
        parent = self.body.parents[test]
        match parent:
            case ast.If():
                return self._handles(parent, too_long, always)
            case ast.Assert():
                return always and not too_long
            case ast.comprehension():
                return always and not too_long and parent.iter is not test
            case ast.UnaryOp(ast.Not() | ast.Invert()):
                return self._is_acted_on(parent, not too_long, seen, always)
            case ast.BoolOp(op):
                always &= isinstance(op, ast.Or) == too_long
                return self._is_acted_on(parent, too_long, seen, always)
            case ast.Assign([ast.Name(name)]):
                reads = self.body.later_reads(name, parent)
                return any(self._is_acted_on(read, too_long, seen, always) for read in reads)
            case ast.Assign() | ast.AugAssign() | ast.Dict() | ast.Return():
                return True  # The result is kept where others can see it.
            case ast.Expr():
                return _logs(parent) or _records(parent)
            case ast.keyword(arg=str(name)) if names.mentions_truncation(name):
                return True
            case ast.Call() if not self._carries(parent):
                return False
            case ast.Slice() | ast.Subscript() | ast.IfExp() | ast.Lambda():
                return False
        return isinstance(parent, ast.expr | ast.keyword) and self._is_acted_on(
            parent, too_long, seen, always
        )

    def _carries(self, call: ast.Call) -> bool:
        """Whether a call logs a test's result, or only converts it or adds it up."""
        is_statement = isinstance(self.body.parents[call], ast.Expr)
        return is_statement or names.last_name(call) in _REDUCTIONS

    def _handles(self, node: ast.If, too_long: bool, always: bool) -> bool:
        """Whether the branch that a too long sequence takes logs it, records it or drops it."""
        branch, other = (node.body, node.orelse) if too_long else (node.orelse, node.body)
        if not branch and isinstance(other[-1], ast.Return | ast.Continue):
            block = _block_of(self.body, node)
            branch = block[block.index(node) + 1 :]
        inside = [n for statement in branch for n in ast.walk(statement)]
        if any(_logs(n) or _records(n) for n in inside):
            return True
        if not always or self.site.node in inside:
            return False
        if branch:
            return any(map(_drops, branch))
        return is_after(node, self.statement) and any(map(self._keeps_row, other))

    def _keeps_row(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(
                ast.Yield(ast.expr() as row) | ast.Call(ast.Attribute(_, "append"), [row])
            ):
                return _overlap(variables(row), self.sequences)
        return False


def _logs(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call() as call):
            return names.logs(names.last_name(call))
    return False


def _records(node: ast.AST) -> bool:
    """Whether a statement counts something, or notes a truncation in a flag or a list."""
    match node:
        case ast.AugAssign(op=ast.Add(), value=ast.Constant(1)):
            return True
        case (
            ast.AugAssign(place)
            | ast.Assign([place], ast.Constant(True | "length"))
            | ast.Expr(ast.Call(ast.Attribute(place, "append" | "add" | "inc" | "update")))
        ):
            # `truncated.append(ids[:limit])` keeps the cut ids, and is no record of the cut.
            is_cut = any(isinstance(part, ast.Slice) for part in ast.walk(node))
            return names.mentions_truncation(ast.unparse(place)) and not is_cut
    return False


def _drops(statement: ast.stmt) -> bool:
    match statement:
        case ast.Continue() | ast.Raise() | ast.Assign(value=ast.Constant(None)):
            return True
        case ast.Return(None | ast.Constant(None | False) | ast.List([]) | ast.Dict([])):
            return True
    return False


def _block_of(body: Body, statement: ast.stmt) -> list[ast.stmt]:
    blocks = (block for _, block in ast.iter_fields(body.parents[statement]))
    return next(block for block in blocks if isinstance(block, list) and statement in block)


def _overlap(first: set[str], second: set[str]) -> bool:
    """Whether a variable of one set is, or is a part of, a variable of the other."""
    return any(f"{a}.".startswith(f"{b}.") or b.startswith(f"{a}.") for a in first for b in second)


def _words(limit: ast.AST) -> set[str]:
    """The last word of each variable in a limit, and each number large enough to be one."""
    numbers = (str(node.value) for node in ast.walk(limit) if isinstance(node, ast.Constant))
    words = {variable.rpartition(".")[2] for variable in variables(limit)}
    return words | {n for n in numbers if n.isdigit() and names.is_maximum(n, True)}
