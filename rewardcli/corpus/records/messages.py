"""Converts messages and tools from each program's format to the one that chat templates take."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rewardcli.corpus.records.record import parsed, shown
from rewardcli.errors import InputError

Message = dict[str, Any]  # "role" and "content", and any other keys that a template may read

_CALL = "tool_call"  # a role only until its message has become the assistant's
_ROLES = {
    **{role: role for role in ("system", "developer")},
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bard", "bing", "bot"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), _CALL),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_TURN_KEYS = (("human", "assistant"), ("user", "assistant"), ("input", "output"))
_STARTS_LIKE_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](role|from)["']:\s*["']\w+["'],\s*["'](content|value)["']:"""
    r"""|\s*\[\s*\{\s*'content':.*'role':""",
    re.DOTALL,
)
_MAY_BE_MESSAGES = re.compile(r"""["'](role|from)\\?["']""")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_message(item: Any) -> bool:
    """Text such as {"from": "Oslo", "value": 3} is an answer, and not a message."""
    if not (isinstance(item, dict) and item.keys() & {"content", "value", "tool_calls"}):
        return False
    return "role" in item or str(item.get("from")).strip().lower() in _ROLES


def holds_messages(value: Any) -> bool:
    """Whether a field that may hold either text or messages holds messages."""
    if isinstance(value, str):
        if value.lstrip()[:1] not in ("[", "{") or not _MAY_BE_MESSAGES.search(value):
            return False
        if (inner := parsed(value)) is value:  # a cell that was cut short must not pass for text
            return bool(_STARTS_LIKE_MESSAGES.match(value))
        return bool(inner) and all(map(is_message, _items(inner) or [None]))
    if isinstance(value, dict):
        return is_message(value)
    return isinstance(value, list) and all(isinstance(parsed(item), dict) for item in value)


def read_messages(value: Any, place: str, name: str, is_padded: bool) -> list[Message]:
    """`is_padded` says that structs gave each object the keys of all the others, as nulls."""
    if (items := _items(parsed(value))) is None:
        raise InputError(f"{place}: {name!r} is {shown(value)}, not a list of messages.")
    # A file converted from Parquet keeps that padding, so even user messages have null tool_calls.
    is_padded = is_padded or any(
        isinstance(item, dict) and item.get("role") == "user" and item.get("tool_calls", 0) is None
        for item in items
    )
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        for one in _read_item(item, f"{place}: message {number} of {name!r}", is_padded):
            if one["role"] != _CALL:
                messages.append(one)
            elif messages and (last := messages[-1])["role"] == "assistant":
                # Parallel calls, and the words before them, are one turn.
                calls = [*last.get("tool_calls", ()), *one["tool_calls"]]
                messages[-1] = last | one | message("assistant", last["content"])
                messages[-1]["tool_calls"] = calls
            else:
                messages.append(one | {"role": "assistant"})
    return messages


def read_tools(value: Any, is_padded: bool) -> list[Any] | None:
    """The tools as the schemas that models were trained on. None if `value` is not such a list."""
    items = _items(parsed(value))
    if items is None or not all(isinstance(item, dict) for item in items):
        return None
    tools = []
    for tool in _plain(items, is_padded or _has_null_property(items)):
        if "name" in tool and not tool.keys() & {"type", "function"}:
            tool = {"type": "function", "function": tool}
        if isinstance(function := tool.get("function"), dict) and "parameters" in function:
            function["parameters"] = parsed(function["parameters"])
        tools.append(tool)
    return tools


def read_transcript(text: str) -> list[Message] | None:
    """The turns of a text like Anthropic's "Human: ... Assistant: ...", if it is one."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"]:
        return None
    turns = [
        message(_ROLES[who.lower()], said) for who, said in zip(*[iter(parts)] * 2, strict=True)
    ]
    return turns if turns[-1]["content"].strip() else turns[:-1]


def _items(value: Any) -> list[Any] | None:
    """A list's items, of which each may be JSON text. One object stands for a list of one."""
    if isinstance(value, dict):
        columns = list(value.values())
        if columns and all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns):
            # datasets' `Sequence` turns a list of objects into an object of lists.
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
        return [value]
    return list(map(parsed, value)) if isinstance(value, list | tuple) else None


def _plain(value: Any, is_padded: bool, depth: int = 0) -> Any:
    """A copy in JSON's types alone, so that what is stored is what the template was given."""
    if value is None or isinstance(value, str | int | float):
        return value
    if depth > 100:
        raise RecursionError
    if isinstance(value, dict):
        items = ((k, v) for k, v in value.items() if not (is_padded and v is None))
        return {str(key): _plain(item, is_padded, depth + 1) for key, item in items}
    if isinstance(value, list | tuple):
        return [_plain(item, is_padded, depth + 1) for item in value]
    return str(value)


def _has_null_property(value: Any) -> bool:
    """No real schema has a null property, so one shows that the file came from padded structs."""
    if isinstance(value, dict):
        properties = value.get("properties")
        if isinstance(properties, dict) and None in properties.values():
            return True
        value = list(value.values())
    return isinstance(value, list) and any(map(_has_null_property, value))


def _read_item(item: Any, place: str, is_padded: bool) -> Iterator[Message]:
    fields = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(speaker, str):
        for keys in _TURN_KEYS:  # a question and its answer in one object
            if all(isinstance(fields.get(key), str) for key in keys):
                yield from map(message, ("user", "assistant"), (fields[key] for key in keys))
                return
        raise InputError(f"{place} is {shown(item)}, which has no 'role' or 'from'.")
    if (role := _ROLES.get(speaker.strip().lower())) is None:
        raise InputError(
            f"{place} has the role {speaker[:40]!r}, which is not known.",
            "Rename it to system, user, assistant or tool.",
        )
    fields = _plain(fields, is_padded)
    content = fields.pop("content" if "content" in fields else "value", None)
    if _are_parts(content, "tool_result"):  # Anthropic's API puts these in a user message
        for part in content:
            yield from _read_item({"role": "tool", "content": part.get("content")}, place, False)
        return
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if content is None and (calls or {"content", "value"} & item.keys()):
        content = ""
    if role == _CALL:
        if isinstance(content, str) and (thought := _THOUGHT.match(content)):
            fields["reasoning_content"], content = thought[1].strip(), content[thought.end() :]
        calls, content = calls or content or [None], ""
    elif role == "tool" and not (
        content is None or isinstance(content, str) or _are_parts(content, "text")
    ):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        content, more = _read_parts(content, place)
        calls = calls or more.pop("tool_calls", None)
        fields |= more
    if not isinstance(content, str):
        raise InputError(f"{place} is {shown(item)}, which has no text in 'content' or 'value'.")
    if calls and (calls := _read_calls(calls, place)):
        fields["tool_calls"] = calls
    yield message(role, content) | fields


def _are_parts(content: Any, kind: str) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == kind for part in content or [None]
    )


def _read_parts(parts: list[Any], place: str) -> tuple[str, dict[str, Any]]:
    """The text of a list of parts, and the reasoning and tool calls among them."""
    text, more = "", dict[str, Any]()
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type"))
        said = next((fields[key] for key in ("text", "value", kind) if key in fields), None)
        if kind == "tool_use":
            call = {"name": fields.get("name"), "arguments": fields.get("input", {})}
            more.setdefault("tool_calls", []).append(call)
        elif kind == "tool_call" and said:
            more.setdefault("tool_calls", []).append(said)
        elif not isinstance(said, str) or kind.startswith(("image", "audio", "video")):
            raise InputError(f"{place} has a part that is not text: {shown(part)}")
        elif kind in ("thinking", "reasoning"):
            more["reasoning_content"] = more.get("reasoning_content", "") + said
        else:
            text += said
    return text, more


def _read_calls(value: Any, place: str) -> list[Any]:
    """Templates write the arguments as JSON, so those that are JSON text already are read first."""
    calls, items = [], _items(parsed(value))
    for call in [value] if items is None else items:
        if isinstance(call, dict) and "function" not in call:
            outer = {key: call.pop(key) for key in ("id", "type") if key in call}
            call = {"type": "function"} | outer | {"function": call}
        function = parsed(call["function"]) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise InputError(
                f"{place} has a tool call that cannot be read: {shown(value)}",
                'A call is JSON such as {"name": "add", "arguments": {"a": 1}}.',
            )
        arguments = function.pop("arguments", None) or function.pop("parameters", None) or {}
        function["arguments"] = parsed(arguments)
        calls.append(_plain(call | {"function": function}, False))
    return calls
