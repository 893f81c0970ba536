"""What calls that leave the tree do to text and ids. One that is not listed returns neither."""

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter

from rewardcli.audit import names
from rewardcli.audit.expressions import add, store
from rewardcli.audit.facts import Fact, ordered
from rewardcli.audit.frame import Frame
from rewardcli.audit.names import word_set
from rewardcli.audit.rules import beside_sampled
from rewardcli.audit.values import (
    ENTRY,
    ITEM,
    NOTHING,
    Call,
    Key,
    Target,
    Value,
    join,
    list_of,
    text_of,
    tuple_of,
)

# Methods that return their receiver, near enough.
_SAME_RECEIVER = word_set(
    """copy clone to cpu cuda detach tolist numpy long int astype contiguous squeeze unsqueeze view
    reshape flatten repeat repeat_interleave expand result filter shuffle select with_format
    remove_columns train_test_split to_list to_dict model_dump _asdict eval half bfloat16"""
)
# Methods that return text made of their receiver and arguments.
_TEXT_METHODS = word_set(
    """strip lstrip rstrip lower upper title capitalize casefold swapcase replace removeprefix
    removesuffix split rsplit splitlines partition rpartition join format format_map center ljust
    rjust zfill expandtabs translate encode decode group groups groupdict render substitute
    safe_substitute"""
)
# Functions that return their first argument, near enough.
_SAME_ARGUMENT = word_set(
    """list tuple set sorted reversed iter copy deepcopy tqdm track islice asdict array asarray
    tensor as_tensor LongTensor from_numpy stack pad pad_sequence repeat repeat_interleave
    gather_object broadcast_object_list gather_for_metrics from_list from_dict DataLoader DataFrame
    deque sample choices create_task ensure_future wait_for as_completed run run_until_complete"""
)
_ONE_ELEMENT = word_set("next min max choice")
_TEXT_FUNCTIONS = word_set("str repr dumps loads dedent indent fill shorten unescape")
_STRING_FUNCTIONS = {"str", *(f"str.{method}" for method in _TEXT_METHODS)}
_REGEX_SEARCHES = word_set("search match fullmatch findall finditer")
_CONCATENATIONS = word_set("cat concat concatenate hstack chain")
# Functions that call one of their arguments, by its position, with those that follow.
_RUNNERS = {"submit": 0, "to_thread": 0, "run_in_executor": 1}
# These matter even when nothing is known of their arguments but names and constants.
_STRUCTURAL = word_set("dict update zip enumerate getattr SimpleNamespace")
_MAPS = word_set("map imap imap_unordered apply")


def call_library(frame: Frame, call: Call) -> Value | None:
    """The result of a call, or `None` when nothing is known about the callee."""
    operands = (call.receiver or NOTHING, *call.inputs)
    if call.name not in _STRUCTURAL and not any(map(attrgetter("matters"), operands)):
        return None
    for model in (_higher_order, _container_method, _function, _text):
        if (result := model(frame, call)) is not None:
            return result
    return None


def _higher_order(frame: Frame, call: Call) -> Value | None:
    name, engine, first = call.name, frame.engine, call.arg(0, "function")
    if name == "partial":
        args, kwargs = tuple(call.args[1:]), tuple(call.kwargs.items())
        targets = tuple(replace(target, args=args, kwargs=kwargs) for target in _targets(first))
        return Value(targets=targets)
    if name in _RUNNERS:
        at = _RUNNERS[name]
        return engine.call(frame, call.of(call.arg(at), call.args[at + 1 :], call.kwargs))
    if name == "remote" and call.receiver and call.receiver.targets:  # Ray
        return engine.call(frame, call.of(call.receiver, call.args, call.kwargs))
    if name in ("Thread", "Process") and "target" in call.kwargs:
        given = call.kwargs.get("args", NOTHING)
        spread = [given.get(position) for position in range(given.length)]
        options = _named(call.kwargs.get("kwargs", NOTHING))
        engine.call(frame, call.of(call.kwargs["target"], spread, options))
        return NOTHING
    if name in ("max", "min", "sorted", "sort") and "key" in call.kwargs:  # the best of n
        ranked = call.arg(0) if call.args else call.receiver or NOTHING
        engine.call(frame, call.of(call.kwargs["key"], [ranked.item()], {}))
    if name not in _MAPS:
        return None
    if len(call.args) > 1 or not call.receiver:
        items = [argument.item() for argument in call.args[1:]]
        if first.refs & _STRING_FUNCTIONS:
            return list_of(text_of(*items))
        return list_of(engine.call(frame, call.of(first, items, {})))
    # A dataset: the function takes a row or a batch, and its result adds or replaces columns.
    row = join(call.receiver.item(), Value(fields=_named(call.receiver)))
    options = _named(call.kwargs.get("fn_kwargs", NOTHING))
    result = engine.call(frame, call.of(first, [row], options))
    return list_of(Value(result.facts, {**row.fields, **result.fields}))


def _targets(value: Value) -> tuple[Target, ...]:
    return (Target("__call__", value),) if value.tokenizer and not value.targets else value.targets


def _named(value: Value) -> dict[Key, Value]:
    return {k: part for k, part in value.fields.items() if isinstance(k, str) and k != ITEM}


def _container_method(frame: Frame, call: Call) -> Value | None:
    owner, name, key = call.receiver, call.name, call.arg(0).const
    if owner is None:
        return None
    if name in ("append", "appendleft", "add", "insert", "put", "put_nowait") and call.args:
        added = call.args[-1]
        code = frame.module.code(call.nodes[0]) if owner.facts and 0 in call.nodes else ""
        if name == "append" and names.names_sampled_ids(code):  # one step of a sampling loop
            store(frame, call.nodes[""], owner := beside_sampled(owner, False, True))
        changed = join(list_of(owner.item(), added), replace(owner, fields=_named(owner)))
    elif name == "extend" and 0 in call.nodes:
        added = call.args[0]
        parts = [(call.nodes[""], owner), (call.nodes[0], added)]
        changed = add(frame, call.site.node, parts)
    elif name == "update" or (name == "add_column" and isinstance(key, str)):
        column: dict[Key, Value] = {str(key): call.arg(1)}
        fields = {**call.arg(0).fields, **call.kwargs} if name == "update" else column
        added = Value(call.arg(0).facts, fields)
        changed = replace(owner, facts=owner.facts | added.facts, fields={**owner.fields, **fields})
        if name == "add_column":
            return changed
    elif not owner.matters:
        return None
    elif name in ("get", "pop", "popleft", "setdefault", "get_nowait"):
        return join(owner.get(key) if isinstance(key, str | int) else owner.any(), *call.args[1:])
    elif name == "rename_column" and isinstance(key, str):
        return owner.put(str(call.arg(1).const), owner.get(key))
    elif name in ("values", "items"):
        return list_of(owner.any() if name == "values" else tuple_of([NOTHING, owner.any()]))
    else:
        return owner if name in _SAME_RECEIVER else None
    if added.matters:
        store(frame, call.nodes[""], changed)
    return NOTHING


def _function(frame: Frame, call: Call) -> Value | None:
    name, first = call.name, call.arg(0, "data")
    if name == "zip":
        if len(call.args) == 1 and 0 not in call.nodes:  # zip(*rows) gives the columns
            return Value(first.facts, {k: list_of(part) for k, part in first.fields.items()})
        return list_of(tuple_of(argument.item() for argument in call.args))
    if name == "enumerate":
        return list_of(tuple_of([NOTHING, first.item()]))
    if name == "getattr" and isinstance(attribute := call.arg(1).const, str):
        return frame.attribute(first, attribute, call.site)
    if name in ("dict", "SimpleNamespace"):
        entries: Mapping[Key, Value] = (
            {ENTRY: first.item().get(1)} if ITEM in first.fields else first.fields
        )
        return Value(first.facts, {**entries, **call.kwargs})
    if not (first.matters or call.holds_facts or name == "cast"):
        return None
    if name in _SAME_ARGUMENT or (name == "get" and _is_module(call, "ray")):
        return first
    if name in ("cast", "filter"):
        return call.arg(1)
    if name in _ONE_ELEMENT:
        return join(first.item(), *call.args[1:])
    if name == "gather":
        return list_of(*call.args)
    if name in ("sum", "from_iterable"):
        return list_of(first.item().item())
    if name in _CONCATENATIONS:
        return _concatenate(frame, call)
    if name == "generate":
        prompts = ordered(join(*call.inputs).held, "encode")
        frame.engine.rules.used(call.inputs)
        trails = [fact.then("generate", call.site) for fact in prompts[:1]]
        return Value(frozenset(Fact("generate", call.site, trail=trail) for trail in trails))
    return None


def _is_module(call: Call, name: str) -> bool:
    """Whether the receiver is this module, under its own name or an alias."""
    return bool(call.receiver and name in (*call.receiver.refs, names.dotted(call.nodes[""])))


def _concatenate(frame: Frame, call: Call) -> Value:
    if call.name == "chain":
        parts = [(call.nodes.get(i, call.site.node), value) for i, value in enumerate(call.args)]
        return add(frame, call.site.node, parts)
    pieces = call.arg(0, "tensors")
    nodes = getattr(call.nodes.get(0), "elts", [])
    axis = call.kwargs.get("axis") or call.arg(1, "dim")
    along_rows = call.name != "hstack" and (axis is NOTHING or axis.const == 0)
    parts = [(node, pieces.get(i)) for i, node in enumerate(nodes)]
    return join(pieces.item(), *frame.engine.rules.joined(call.site, parts, along_rows))


def _text(frame: Frame, call: Call) -> Value | None:
    name, owner = call.name, call.receiver or NOTHING
    if not (owner.held or call.holds_facts):
        return None
    # `re.sub(pattern, ...)` has one argument more than `pattern.sub(...)`.
    module = not call.receiver or _is_module(call, "re") or _is_module(call, "regex")
    if name in ("sub", "subn"):  # the pattern is not in the result
        result = text_of(*call.args[module:], *call.kwargs.values())
    elif name in _REGEX_SEARCHES or (name == "split" and module):
        result = text_of(call.arg(module, "string"))
    elif name in _TEXT_METHODS and call.receiver:
        written = (
            call.inputs if name.startswith(("join", "format", "render", "subst", "safe")) else []
        )
        written = call.args[1:] if name == "replace" else written
        result = text_of(owner, *written, *call.kwargs.values())
    elif name in _TEXT_FUNCTIONS or names.tidies_text(name):
        result = text_of(*call.inputs)
    elif name[:1].isupper() and call.kwargs:  # a record from another library
        return Value(fields=call.kwargs)
    else:
        return None
    if name.startswith(("sub", "replace", "remove", "lstrip")) and 0 in call.nodes:
        return frame.engine.rules.edited(result, call.nodes[0])
    return result
