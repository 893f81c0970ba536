"""Evaluates expressions on abstract values, and assigns to them."""

import ast
from collections.abc import Callable, Sequence
from typing import Any

from rewardcli.audit import names
from rewardcli.audit.frame import Frame, identified, narrowed
from rewardcli.audit.rules import Operand
from rewardcli.audit.values import (
    ENTRY,
    ITEM,
    NOTHING,
    Call,
    Key,
    Value,
    constant,
    join,
    list_of,
    text_of,
    tuple_of,
)

_MAX_FIELDS = 64  # a longer literal is a table; its parts are not told apart
_SPLITS = ("train", "validation", "test")


def evaluate(frame: Frame, node: ast.expr | None) -> Value:
    return _RULES.get(type(node), _opaque)(frame, node) if node else NOTHING


def assign(frame: Frame, target: ast.expr, value: Value) -> None:
    """`target = value`."""
    match target:
        case ast.Name(id=name):
            frame.bind(name, value)
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            starred = [i for i, part in enumerate(parts) if isinstance(part, ast.Starred)]
            length = value.length
            for i, part in enumerate(parts):
                if isinstance(part, ast.Starred):
                    rest = range(i, length - (len(parts) - i - 1))
                    taken = [value.get(position) for position in rest] or [value.item()]
                    assign(frame, part.value, list_of(*taken))
                else:
                    position = i + length - len(parts) if starred and i > starred[0] else i
                    assign(frame, part, value.get(position))
        case ast.Attribute(attr=name):
            store(frame, target, identified(value, name, frame.scope, frame.module))
        case _:
            store(frame, target, value)


def destructure(frame: Frame, pattern: ast.pattern, value: Value) -> None:
    """Bind the names in a pattern of a `match`."""
    parts: list[tuple[ast.pattern, Value]] = []
    match pattern:
        case ast.MatchAs(inner):
            parts = [(inner, value)] if inner else []
        case ast.MatchOr(patterns):
            parts = [(inner, value) for inner in patterns]
        case ast.MatchSequence(patterns):
            starred = any(isinstance(inner, ast.MatchStar) for inner in patterns)
            parts = [(p, value.item() if starred else value.get(i)) for i, p in enumerate(patterns)]
        case ast.MatchMapping(keys, patterns):
            parts = [(p, _lookup(frame, value, k)) for k, p in zip(keys, patterns, strict=True)]
        case ast.MatchClass(_, patterns, attributes, by_attribute):
            parts = [(inner, value.any() if value.cls else value) for inner in patterns]
            parts += zip(by_attribute, map(value.get, attributes), strict=True)
    for inner, part in parts:
        destructure(frame, inner, part)
    if name := getattr(pattern, "name", None) or getattr(pattern, "rest", None):
        frame.bind(name, list_of(value) if isinstance(pattern, ast.MatchStar) else value)


def store(frame: Frame, place: ast.expr, value: Value) -> None:
    """Make `place` hold `value`, by changing the variable that `place` is a part of."""
    if isinstance(place, ast.Name):
        frame.update(place.id, value)
    elif isinstance(place, ast.Attribute):
        owner = evaluate(frame, place.value)
        if value.matters or place.attr in owner.fields:
            store(frame, place.value, owner.put(place.attr, value))
    elif isinstance(place, ast.Subscript):
        owner, key = evaluate(frame, place.value), evaluate(frame, place.slice).const
        if isinstance(key, str) or (isinstance(key, int) and key in owner.fields):
            store(frame, place.value, owner.put(key, value))
        elif value.matters:  # into a list or a dict: we cannot tell which
            store(frame, place.value, owner.put(ITEM, value).put(ENTRY, value))
    elif isinstance(place, ast.Call) and isinstance(method := place.func, ast.Attribute):
        for key_node in place.args[:1] if method.attr == "setdefault" else ():
            store(frame, ast.Subscript(method.value, key_node, ast.Store()), value)


def add(frame: Frame, node: ast.expr | ast.stmt, parts: Sequence[Operand]) -> Value:
    """Strings or lists, one after the other."""
    if not any(value.matters for _, value in parts):
        return NOTHING
    values = frame.engine.rules.joined(frame.site(node), parts)
    facts = frozenset().union(*(value.facts for value in values))
    return Value(facts, list_of(*(value.item() for value in values if value.fields)).fields)


def _opaque(frame: Frame, node: ast.expr) -> Value:
    """An expression whose result is neither text nor ids, though calls may hide in it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr):
            evaluate(frame, child)
    return NOTHING


def _attribute(frame: Frame, node: ast.Attribute) -> Value:
    return frame.attribute(evaluate(frame, node.value), node.attr, frame.site(node))


def _subscript(frame: Frame, node: ast.Subscript) -> Value:
    value, index = evaluate(frame, node.value), node.slice
    if isinstance(index, ast.Tuple) and index.elts:
        index = index.elts[-1]
    if not isinstance(index, ast.Slice):
        return _lookup(frame, value, node.slice)
    evaluate(frame, node.slice)
    value = frame.engine.rules.sliced(frame.site(node), node.value, value, index)
    return Value(value.facts, list_of(value.item()).fields) if value.fields else value.flat()


def _lookup(frame: Frame, value: Value, index: ast.expr) -> Value:
    key = evaluate(frame, index).const
    if isinstance(key, str):
        if key in _SPLITS and key not in value.fields and ITEM in value.fields:
            return value  # one split of a dataset has the columns of all
        return identified(value.get(key), key, frame.scope, frame.module)
    if isinstance(key, int):
        return value.get(key)
    if value.tokenizer and not value.fields:  # `tokenizers[i]` need not be `tokenizers[j]`
        refs = frozenset(f"{ref}[{frame.module.code(index)}]" for ref in value.refs)
        return Value(refs=refs, tokenizer=True)
    return value.any()


def _binary(frame: Frame, node: ast.BinOp) -> Value:
    if isinstance(node.op, ast.Add):
        operands: list[ast.expr] = []
        left: ast.expr = node
        while isinstance(left, ast.BinOp) and isinstance(left.op, ast.Add):  # chains can be long
            operands.append(left.right)
            left = left.left
        return add(frame, node, [(n, evaluate(frame, n)) for n in [left, *reversed(operands)]])
    a, b = evaluate(frame, node.left), evaluate(frame, node.right)
    if isinstance(node.op, ast.Mod):
        return text_of(a, b)
    if isinstance(node.op, ast.Mult | ast.BitOr) and (a.matters or b.matters):
        return join(*(side for side in (a, b) if side.matters))
    return NOTHING


def _unary(frame: Frame, node: ast.UnaryOp) -> Value:
    number = evaluate(frame, node.operand).const
    if isinstance(node.op, ast.USub) and isinstance(number, int):
        return constant(-number)
    return NOTHING


def _compare(frame: Frame, node: ast.Compare) -> Value:
    sides = [node.left, *node.comparators]
    values = [evaluate(frame, side) for side in sides]
    if isinstance(node.ops[0], ast.Eq | ast.NotEq) and any(value.held for value in values):
        single = (isinstance(n, ast.Constant) or names.is_special_id(n) for n in sides)
        if not any(single):  # `ids == pad_id` makes a mask; it checks nothing
            frame.engine.rules.checked(frame.site(node), values)
    return NOTHING


def _choice(frame: Frame, node: ast.IfExp) -> Value:
    evaluate(frame, node.test)
    return join(evaluate(frame, node.body), evaluate(frame, node.orelse))


def _sequence(frame: Frame, node: ast.List | ast.Tuple | ast.Set) -> Value:
    values = [evaluate(frame, element) for element in node.elts]
    spread = [isinstance(element, ast.Starred) for element in node.elts]
    if any(spread):
        # An element that is not spread is a single id, and so no half of a text.
        whole = [
            value if is_spread else NOTHING for value, is_spread in zip(values, spread, strict=True)
        ]
        marked = frame.engine.rules.joined(
            frame.site(node), list(zip(node.elts, whole, strict=True))
        )
        values = [new if new.held else old for new, old in zip(marked, values, strict=True)]
    if any(spread) or len(values) > _MAX_FIELDS:
        return list_of(*values)
    # A tuple can carry a tokenizer that has yet to be recognised; only its name is known.
    kept = isinstance(node, ast.Tuple) or any(value.matters for value in values)
    return tuple_of(values) if kept else NOTHING


def _dict(frame: Frame, node: ast.Dict) -> Value:
    facts, fields = NOTHING.facts, dict[Key, Value]()
    for key_node, value_node in zip(node.keys, node.values, strict=True):
        key, value = evaluate(frame, key_node).const, evaluate(frame, value_node)
        if key_node is None:
            facts |= value.facts
            fields.update(value.fields)
        elif isinstance(key, str) and len(node.keys) <= _MAX_FIELDS:
            fields[key] = value
        elif value.matters:
            fields[ENTRY] = join(fields.get(ENTRY, value), value)
    return Value(facts, fields)


def _comprehension(
    frame: Frame, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
) -> Value:
    outside = frame.variables, frame.arguments
    frame.variables, frame.arguments = dict(frame.variables), dict(frame.arguments)
    for loop in node.generators:
        assign(frame, loop.target, evaluate(frame, loop.iter).item())
        for condition in loop.ifs:
            evaluate(frame, condition)
            frame.variables = narrowed(frame.variables, condition)
    if isinstance(node, ast.DictComp):
        evaluate(frame, node.key)
        value = evaluate(frame, node.value)
        result = Value(fields={ENTRY: value}) if value.matters else NOTHING
    else:
        result = list_of(evaluate(frame, node.elt))
    # The loop variables are the comprehension's own; other changes last.
    own = {n.id for g in node.generators for n in ast.walk(g.target) if isinstance(n, ast.Name)}
    outside[0].update({k: v for k, v in frame.variables.items() if k not in own})
    frame.variables, frame.arguments = outside
    return result


def _walrus(frame: Frame, node: ast.NamedExpr) -> Value:
    value = evaluate(frame, node.value)
    assign(frame, node.target, value)
    return value


def _yield(frame: Frame, node: ast.Yield | ast.YieldFrom) -> Value:
    value = evaluate(frame, node.value)
    frame.returned.append(list_of(value) if isinstance(node, ast.Yield) else value)
    return NOTHING


def _call(frame: Frame, node: ast.Call) -> Value:
    site, function = frame.site(node), node.func
    call = Call(site, names.last_name(function), NOTHING, None, [], {})
    for argument in node.args:
        if isinstance(argument, ast.Starred):
            value = evaluate(frame, argument.value)
            known = [part for key, part in value.fields.items() if isinstance(key, int)]
            call.args += known or [value.item()]
        else:
            call.nodes[len(call.args)] = argument
            call.args.append(evaluate(frame, argument))
    for keyword in node.keywords:
        value = evaluate(frame, keyword.value)
        if keyword.arg:
            call.kwargs[keyword.arg], call.nodes[keyword.arg] = value, keyword.value
        else:
            call.kwargs.update({k: v for k, v in value.fields.items() if isinstance(k, str)})
            if value.facts:
                call.kwargs[ENTRY] = Value(value.facts)
    # The receiver comes last, since evaluating the arguments may have changed it.
    match function:
        case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))):
            call.callee = frame.parent_method(call.name)
            call.nodes[""] = ast.Name("self", ast.Load())
        case ast.Attribute(value=owner):
            call.receiver, call.nodes[""] = evaluate(frame, owner), owner
            call.callee = frame.attribute(call.receiver, call.name, site)
        case _:
            call.callee = evaluate(frame, function)
    return frame.engine.call(frame, call)


_RULES: dict[type[ast.expr], Callable[[Frame, Any], Value]] = {
    ast.Name: lambda frame, node: frame.read(node.id),
    ast.Constant: lambda frame, node: constant(node.value),
    ast.Attribute: _attribute,
    ast.Subscript: _subscript,
    ast.Call: _call,
    ast.BinOp: _binary,
    ast.BoolOp: lambda frame, node: join(*(evaluate(frame, part) for part in node.values)),
    ast.UnaryOp: _unary,
    ast.Compare: _compare,
    ast.IfExp: _choice,
    ast.JoinedStr: lambda frame, node: text_of(*(evaluate(frame, part) for part in node.values)),
    ast.FormattedValue: lambda frame, node: evaluate(frame, node.value),
    ast.Await: lambda frame, node: evaluate(frame, node.value),
    ast.Starred: lambda frame, node: evaluate(frame, node.value).item(),
    ast.Dict: _dict,
    ast.NamedExpr: _walrus,
    ast.Lambda: lambda frame, node: frame.close_over(node),
    **dict.fromkeys([ast.List, ast.Tuple, ast.Set], _sequence),
    **dict.fromkeys([ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp], _comprehension),
    **dict.fromkeys([ast.Yield, ast.YieldFrom], _yield),
}
