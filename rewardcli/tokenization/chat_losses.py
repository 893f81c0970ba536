"""Checks that a template writes each piece of a conversation's text exactly once.

Two checks share the work. A copy of the conversation, with a tag in place of each piece, shows what
the template drops or repeats by role and position; conversations of one shape share that result.
A search for the real text then shows what it drops or changes by content.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from rewardcli.tokenization.chat_template import (
    ChatTemplate,
    Messages,
    TemplateRefusalError,
    reasoning_key,
)

_THINK = re.compile(r"(</?think>)")
_TAG = re.compile(r"zq(\d+)qz")
_ESCAPED = re.compile(r"""[\s"'\\]+""")
_SHAPES_KEPT = 4096
_REASONING, _CALLS, _TOOLS = "reasoning", "tool calls", "tools"


class Piece(NamedTuple):
    message: int
    """The index of its message, or -1 for a tool."""
    kind: str
    texts: list[str]


class Loss(NamedTuple):
    what: str
    """Such as "leaves out reasoning"."""
    is_in_answer: bool


class LossFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._counts: dict[Any, Counter[int] | None] = {}

    def find(self, messages: Messages, tools: Any, text: str, answer: str | None) -> set[Loss]:
        """`text` is what was written, and `answer` its part for the last message, if it has one."""
        pieces: list[Piece] = []
        tagged = [_tagged(message, i, pieces) for i, message in enumerate(messages)]
        tagged_tools = tools and [_tagged_tool(tool, pieces) for tool in tools]
        shape = (
            answer is None,
            *((message["role"], *message) for message in messages),
            *((piece.message, piece.kind) for piece in pieces),
        )
        if shape not in self._counts:
            if len(self._counts) >= _SHAPES_KEPT:
                self._counts.clear()
            self._counts[shape] = self._count_tags(tagged, tagged_tools, answer is None)
        counts, losses = self._counts[shape], set()
        for number, piece in enumerate(pieces):
            is_in_answer = answer is not None and piece.message == len(messages) - 1
            count, within = (
                1 if counts is None else counts[number],
                answer if is_in_answer else text,
            )
            if not count:
                losses.add(Loss(f"leaves out {piece.kind}", is_in_answer))
            elif count > 1 and piece.kind not in (_CALLS, _TOOLS):  # tool results repeat the name
                losses.add(Loss(f"repeats {piece.kind}", is_in_answer))
            elif not all(_is_in(part, within or "") for part in piece.texts):
                losses.add(Loss(f"cuts or changes {piece.kind}", is_in_answer))
        return losses

    def _count_tags(self, messages: Messages, tools: Any, asks: bool) -> Counter[int] | None:
        with suppress(TemplateRefusalError):  # then only the real text is looked for
            (text,) = self._template.render(tools, (messages, asks))
            return Counter(map(int, _TAG.findall(text)))
        return None


def _tag(pieces: list[Piece], message: int, kind: str, *texts: str) -> str:
    pieces.append(Piece(message, kind, list(texts)))
    return f"zq{len(pieces) - 1}qz"


def _tagged(message: Mapping[str, Any], index: int, pieces: list[Piece]) -> dict[str, Any]:
    """Templates look for <think> in the text, so those markers stay where they are."""
    result, parts = dict(message), _THINK.split(message["content"])
    last_thought = max((i for i, part in enumerate(parts) if part == "</think>"), default=0)
    for i in range(0, len(parts), 2):
        if text := parts[i].strip():
            is_thought = i < last_thought and message["role"] == "assistant"
            kind = _REASONING if is_thought else f"{message['role']} messages"
            parts[i] = _tag(pieces, index, kind, text)
    result["content"] = "".join(parts)
    if (key := reasoning_key(message)) and (text := str(message[key]).strip()):
        tag = _tag(pieces, index, _REASONING, text)
        result |= {name: tag for name, value in message.items() if value is message[key]}
    if isinstance(calls := message.get("tool_calls"), list):
        result["tool_calls"] = [_tagged_function(call, index, _CALLS, pieces) for call in calls]
    return result


def _tagged_tool(tool: Any, pieces: list[Piece]) -> Any:
    return _tagged_function(tool, -1, _TOOLS, pieces)


def _tagged_function(outer: Any, index: int, kind: str, pieces: list[Piece]) -> Any:
    """A call or a tool, with a tag for its name. A template may shorten a tool's schema."""
    function = outer.get("function", outer) if isinstance(outer, dict) else None
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
        return outer
    tagged = function | {
        "name": _tag(pieces, index, kind, name, *_texts(function.get("arguments")))
    }
    return tagged if function is outer else outer | {"function": tagged}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _is_in(piece: str, text: str) -> bool:
    """Whether `text` holds `piece`, ignoring white space and JSON escapes."""
    return piece in text or _has_words(piece, text) or _has_words(json.dumps(piece), text)


def _has_words(piece: str, text: str) -> bool:
    at = 0
    for word in _ESCAPED.split(piece):
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return True
