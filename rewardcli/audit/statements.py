"""Runs a function's statements in order, down every branch and round every loop."""

import ast

from rewardcli.audit import gaps, names
from rewardcli.audit.expressions import add, assign, destructure, evaluate, store
from rewardcli.audit.frame import Frame, Variables, merge, narrowed
from rewardcli.audit.gaps import Cut
from rewardcli.audit.values import NOTHING, Target, Value, join, list_of


class Walker:
    """Each method takes the variables before some code and returns those after it.

    `None` means that control does not come out at the bottom.
    """

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.exits: list[Variables | None] = []
        self.raises: list[Variables | None] = []
        self.breaks: list[Variables | None] = []
        self.continues: list[Variables | None] = []

    def run(self) -> None:
        """Leave the frame's variables as they are when the function returns."""
        frame, body = self.frame, self.frame.function.body
        if isinstance(body, ast.expr):
            frame.returned.append(evaluate(frame, body))
        else:
            end = self._block(body, frame.variables)
            frame.variables = merge([*self.exits, end]) or frame.variables

    def _block(self, body: list[ast.stmt], state: Variables | None) -> Variables | None:
        if state is None:
            return None
        state = dict(state)
        for statement in body:
            self.frame.engine.spend()
            self.frame.variables, self.frame.line = state, statement.lineno
            state = self._statement(statement, state)
            if state is None:
                break
        return state

    def _statement(self, node: ast.stmt, state: Variables) -> Variables | None:
        frame = self.frame
        match node:
            case ast.Assign():
                value = evaluate(frame, node.value)
                for target in node.targets:
                    assign(frame, target, value)
            case ast.Expr():
                evaluate(frame, node.value)
            case ast.If():
                return self._branches(node, state)
            case ast.Return():
                frame.returned.append(evaluate(frame, node.value))
                self.exits.append(state)
                return None
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node, state)
            case ast.AnnAssign(value=ast.expr() as given):
                value = frame.engine.typed(evaluate(frame, given), node.annotation, frame.module)
                assign(frame, node.target, value)
            case ast.AugAssign():
                self._augment(node)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    value = evaluate(frame, item.context_expr)
                    if item.optional_vars:
                        assign(frame, item.optional_vars, value)
                return self._block(node.body, state)
            case ast.Try() | ast.TryStar():
                return self._try(node, state)
            case ast.Match():
                return self._match(node, state)
            case ast.Assert():
                frame.engine.rules.checked(frame.site(node), [evaluate(frame, node.test)])
            case ast.Raise():
                self.raises.append(state)
                return None
            case ast.Break() | ast.Continue():
                (self.breaks if isinstance(node, ast.Break) else self.continues).append(state)
                return None
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                if not isinstance(frame.function.node, ast.Module):
                    frame.bind(node.name, frame.close_over(node))
            case ast.ClassDef():
                frame.bind(
                    node.name, Value(targets=(Target(frame.module.symbols.classes[node.lineno]),))
                )
            case ast.Global() | ast.Nonlocal():
                frame.shared.update(node.names)
        return state

    def _augment(self, node: ast.AugAssign) -> None:
        parts = [(part, evaluate(self.frame, part)) for part in (node.target, node.value)]
        if isinstance(node.op, ast.Add):
            value = add(self.frame, node, parts)
        else:
            (_, old), (_, operand) = parts
            value = join(old, operand) if isinstance(node.op, ast.BitOr) else old
        if isinstance(node.target, ast.Name) and not value.fields:
            self.frame.bind(node.target.id, value.flat())
        else:  # lists and dicts change in place
            store(self.frame, node.target, value)

    def _branches(self, node: ast.If, state: Variables) -> Variables | None:
        ends = []
        while True:  # an `elif` chain nests in the tree, and can be long
            self.frame.variables = state
            evaluate(self.frame, node.test)
            known = self._known(node.test)
            if known is not False:
                ends.append(self._block(node.body, narrowed(state, node.test)))
            if known is True:
                return merge(ends)
            if len(node.orelse) != 1 or not isinstance(node.orelse[0], ast.If):
                break
            node = node.orelse[0]
        if not node.orelse and any(ends) and names.tests_for_bos(node.test):
            return merge(ends)  # `if text.startswith(bos)`: the other path has no BOS to strip
        return merge([*ends, self._block(node.orelse, state)])

    def _known(self, test: ast.expr) -> bool | None:
        """The outcome of a test on a flag that this caller passed as a constant."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            known = self._known(test.operand)
            return None if known is None else not known
        flag = self.frame.arguments.get(test.id, NOTHING) if isinstance(test, ast.Name) else NOTHING
        return flag.const if isinstance(flag.const, bool) else None

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, state: Variables) -> Variables | None:
        frame, outer = self.frame, (self.breaks, self.continues)
        items = None if isinstance(node, ast.While) else evaluate(frame, node.iter)
        self.breaks = []
        for _ in range(gaps.LOOP_TURNS):
            self.continues = []
            frame.variables = turn = dict(state)
            if isinstance(node, ast.While):
                evaluate(frame, node.test)
            elif items:
                assign(frame, node.target, items.item())
            end = merge([self._block(node.body, turn), *self.continues])
            before, state = state, merge([state, end]) or state
            if items and end and not isinstance(node, ast.While):
                state = self._keep_changed_rows(node, items.item(), end, state)
            carried = (name for name in state if name in before or name in frame.missed)
            if not any(state[name].adds_to(before.get(name, NOTHING)) for name in carried):
                break  # the next turn would start with nothing new
        else:
            frame.line = node.lineno
            frame.gap(Cut.LOOP_TURNS)
        breaks = self.breaks
        self.breaks, self.continues = outer
        endless = isinstance(node, ast.While) and getattr(node.test, "value", None) is True
        return merge([None if endless else self._block(node.orelse, state), *breaks])

    def _keep_changed_rows(
        self, node: ast.For | ast.AsyncFor, first: Value, end: Variables, state: Variables
    ) -> Variables:
        """`for row in rows: row["text"] = ...` changes `rows`."""
        pairs: list[tuple[ast.expr, ast.expr]] = [(node.target, node.iter)]
        if isinstance(node.target, ast.Tuple) and isinstance(node.iter, ast.Call):
            skipped = {"zip": 0, "enumerate": 1}.get(names.last_name(node.iter))
            rows = [] if skipped is None else node.target.elts[skipped:]
            pairs = list(zip(rows, node.iter.args, strict=False))
        self.frame.variables = state
        for target, source in pairs:
            row = end.get(target.id, NOTHING) if isinstance(target, ast.Name) else NOTHING
            if (
                row.fields
                and row.held - first.held
                and isinstance(source, ast.Name | ast.Attribute)
            ):
                store(self.frame, source, join(evaluate(self.frame, source), list_of(row)))
        return state

    def _try(self, node: ast.Try | ast.TryStar, state: Variables) -> Variables | None:
        passed: list[Variables | None] = [state]  # an exception can come after any statement
        earlier = len(self.raises)
        for statement in node.body:
            passed.append(self._block([statement], passed[-1]))
        failed = merge([*passed, *self.raises[earlier:]])
        ends = [self._block(node.orelse, passed[-1])]
        ends += [self._block(handler.body, failed) for handler in node.handlers]
        end = merge(ends)
        after = self._block(node.finalbody, end or failed)
        return None if end is None else after

    def _match(self, node: ast.Match, state: Variables) -> Variables | None:
        subject = evaluate(self.frame, node.subject)
        ends = []
        for case in node.cases:
            self.frame.variables = entered = dict(state)
            destructure(self.frame, case.pattern, subject)
            evaluate(self.frame, case.guard)
            ends.append(self._block(case.body, entered))
        last = node.cases[-1]
        total = isinstance(last.pattern, ast.MatchAs) and not (last.pattern.pattern or last.guard)
        return merge([*ends, None if total else state])
