"""Follows a call: into a tokenizer, into a function or class of the tree, or out of it."""

import ast
from dataclasses import replace

from rewardcli.audit import gaps, names
from rewardcli.audit.expressions import store
from rewardcli.audit.facts import Fact, Hop
from rewardcli.audit.frame import Frame, Variables, bound_method
from rewardcli.audit.gaps import Cut
from rewardcli.audit.library import call_library
from rewardcli.audit.source import Class, Function, find_method
from rewardcli.audit.values import ENTRY, NOTHING, Call, Key, Target, Value, join, tuple_of

_HARMLESS = {"len", "isinstance", "range", "any", "all", "size", "numel", "type"}


def follow(frame: Frame, call: Call) -> Value:
    rules, node = frame.engine.rules, call.site.node
    path = names.dotted(node.func) if call.name and isinstance(node, ast.Call) else ""
    if names.calls_reward(path):
        rules.inventory[call.site] = "reward"
    if (result := rules.convert(call)) is not None:
        return result
    if not call.callee.targets:
        if (result := call_library(frame, call)) is not None:
            return result
        call.callee = _guess_callee(frame, call)
    called = [getattr(target.definition, "name", "") for target in call.callee.targets]
    if targets := call.callee.targets:
        dropped = called[gaps.CALLEES :]
        if dropped and (call.holds_facts or not frame.engine.carriers.isdisjoint(dropped)):
            frame.gap(Cut.CALLEES)
        result = join(*(_enter(frame, call, target) for target in targets[: gaps.CALLEES]))
    elif call.holds_facts:
        if names.only_looks(call.name):
            rules.checked(call.site, call.inputs)
        elif call.name not in _HARMLESS:
            rules.used(call.inputs)
    if any(map(names.is_template_helper, [call.name, *called])):
        return _template_helper(frame, call, result)
    return _maybe_loaded(call, path, result or NOTHING)


def _maybe_loaded(call: Call, path: str, result: Value) -> Value:
    """The result as a tokenizer, if the callee's name says that it loads one."""
    if result.held or result.targets or (result.tokenizer and not result.cls):
        return result
    loads = names.loads_tokenizer(path) or any(map(names.loads_tokenizer, call.callee.refs))
    if not (loads or (call.name == "from_pretrained" and result is NOTHING)):  # it may hold one
        return result
    # Two loads are of one tokenizer when they name the same thing.
    source = next(iter(call.inputs), NOTHING)
    name = repr(source.const) if isinstance(source.const, str) else sorted(source.refs)
    known = name or (call.site.position if call.inputs else path)
    folder = call.kwargs.get("subfolder", NOTHING).const
    return replace(result, refs=frozenset([f"load({known}, {folder})"]), tokenizer=loads)


def _guess_callee(frame: Frame, call: Call) -> Value:
    """The method behind a call that names none, or whose receiver's class is not known."""
    project, callee, owner = frame.engine.project, call.callee, call.receiver
    if callee.cls:
        line = project.lineage(callee.cls)
        method = find_method(line, "__call__") or find_method(line, "forward")
        call.nodes.pop("", None)
        return bound_method(method, callee) if method else callee
    if not owner or not (call.holds_facts or call.name in frame.engine.carriers):
        return callee
    if owner.cls or owner.held or call.name in names.COMMON_METHODS:
        return callee
    if names.dotted(call.nodes[""]).partition(".")[0] in frame.module.symbols.imports:
        return callee
    if any(value.has_text for value in call.inputs) or call.name in frame.engine.carriers:
        methods = project.methods_named(call.name)
        if 0 < len(methods) <= 2 and not hasattr({}, call.name) and not hasattr("", call.name):
            del call.nodes[""]
            return join(
                *(bound_method(m, frame.engine.instance(m.owner)) for m in methods if m.owner)
            )
    return callee


def _template_helper(frame: Frame, call: Call, result: Value | None) -> Value:
    """A function named after `apply_chat_template`, as in TRL, stands for the template itself."""
    rules = frame.engine.rules
    if result is None:
        if call.kwargs.get("tokenize", Value(const=False)).const is not False:
            return NOTHING
        row = call.arg(0)  # each column is rendered apart
        columns = {key: rules.render(call.site, part) for key, part in row.fields.items()}
        return Value(rules.render(call.site, row).facts, columns)
    if any(fact.action == "render" for fact in result.held):
        rules.inventory[call.site] = "render"
    here = Fact("render", call.site, trail=(Hop("render", call.site),))
    return result.rewrite(lambda fact: here if fact.action == "render" else fact)


def _enter(frame: Frame, call: Call, target: Target) -> Value:
    if target.args or target.kwargs:
        call = call.of(NOTHING, [*target.args, *call.args], {**dict(target.kwargs), **call.kwargs})
    if isinstance(target.definition, Class):
        return _construct(frame, call, target.definition)
    if not isinstance(target.definition, Function):
        return NOTHING
    result, changed = _run(frame, call, target.definition, target)
    for key, value in changed.items():
        if key in call.nodes:
            store(frame, call.nodes[key], value)
    return result


def _construct(frame: Frame, call: Call, cls: Class) -> Value:
    engine = frame.engine
    line = engine.project.lineage(cls)
    instance = engine.blank(cls, f"{cls.node.name}@{call.site.position}")
    constructor = find_method(line, "__init__")
    if constructor:
        _, changed = _run(frame, call, constructor, Target(constructor, instance))
        instance = changed.get("") or replace(engine.instance(cls), refs=instance.refs)
    else:
        instance = replace(instance, fields=_record_fields(call, line))
    # Python calls the first; a data loader, out of sight, calls the others.
    hooks = ["__post_init__"] * (not constructor) + ["__getitem__", "__iter__"] * instance.has_text
    for method in filter(None, (find_method(line, hook) for hook in hooks)):
        result, changed = _run(frame, call.of(NOTHING, [], {}), method, Target(method, instance))
        engine.rules.used([result])
        instance = changed.get("", instance)
    return instance


def _record_fields(call: Call, line: list[Class]) -> dict[Key, Value]:
    """For a dataclass, or the like: its annotated attributes take the arguments."""
    statements = [s for c in reversed(line) for s in c.node.body if isinstance(s, ast.AnnAssign)]
    fields = [names.last_name(statement.target) for statement in statements]
    given: dict[Key, Value] = {**dict(zip(fields, call.args, strict=False)), **call.kwargs}
    if any(names.last_name(base) == "NamedTuple" for base in line[0].node.bases):
        given.update({i: given.get(name, NOTHING) for i, name in enumerate(fields)})
    return {key: part for key, part in given.items() if part.matters or part.refs}


def _run(
    frame: Frame, call: Call, function: Function, target: Target
) -> tuple[Value, dict[Key, Value]]:
    """What a function returns, and the arguments that it changes, by their key in the call."""
    site, engine = call.site, frame.engine
    engine.rules.call_sites[function].add(site)
    inputs = [target.receiver or NOTHING, *call.inputs]
    given = frozenset().union(*(value.held for value in inputs))

    def passed(fact: Fact) -> Fact:
        return replace(fact, trail=fact.then("pass", site)) if fact.is_text else fact

    def returned(fact: Fact) -> Fact:
        if fact in given:
            return fact
        if fact.is_text:
            return replace(fact, trail=fact.then("return", site))
        return replace(fact, caller=site)

    if not (
        target.closure or engine.is_worth_running(function, target.receiver or NOTHING, call.inputs)
    ):
        return engine.summary(function, call.inputs).rewrite(returned), {}
    keys, arguments = _match_arguments(function, target.receiver, call)
    for name, value in arguments.items():
        if value.has_text and keys.get(name) != "":
            arguments[name] = value.rewrite(passed)
    outcome = engine.run(function, arguments, target.closure, called=True)
    changed = {keys[name]: value for name, value in outcome.changed.items() if name in keys}
    return outcome.result.rewrite(returned), changed


def _match_arguments(
    function: Function, receiver: Value | None, call: Call
) -> tuple[dict[str, Key], Variables]:
    """For each parameter that a call fills: its key in the call, and its value."""
    spec = function.parameters
    positional = [parameter.arg for parameter in (*spec.posonlyargs, *spec.args)]
    named = {*positional, *(parameter.arg for parameter in spec.kwonlyargs)}
    given: list[tuple[Key, Value]] = [("", receiver)] if receiver else []
    given += enumerate(call.args)
    filled = dict(zip(positional, given, strict=False))
    filled.update({name: (name, value) for name, value in call.kwargs.items() if name in named})
    arguments = {name: value for name, (_, value) in filled.items()}
    if spec.vararg and (extra := given[len(positional) :]):
        arguments[spec.vararg.arg] = tuple_of(value for _, value in extra)
    rest: dict[Key, Value] = {k: v for k, v in call.kwargs.items() if k not in named}
    if spec.kwarg and rest:
        arguments[spec.kwarg.arg] = Value(fields=rest)
    if ENTRY in rest and "input_ids" in named:  # f(**encoding)
        arguments.setdefault("input_ids", rest[ENTRY])
    return {name: key for name, (key, _) in filled.items()}, arguments
