"""What a template writes around messages, found by giving it trial conversations."""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from rewardcli.errors import TokenizationError
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.chat_template import (
    OTHER_TEMPLATE,
    ChatTemplate,
    Messages,
    TemplateRefusalError,
)
from rewardcli.tokenization.offsets import common_length

# Stand-ins for text. They are plain letters, which no filter or escape changes.
_SYSTEM, _QUESTION, _ANSWER, _NEXT, _NAME, _VALUE = _STAND_INS = [f"zq{c}qz" for c in "squntv"]
_STAND_IN = re.compile("|".join(_STAND_INS))
_INSTRUCTED = {"role": "system", "content": _SYSTEM}
_ASKED = {"role": "user", "content": _QUESTION}
_ANSWERED = {"role": "assistant", "content": _ANSWER}
_ASKED_AGAIN = {"role": "user", "content": _NEXT}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F.", "parameters": _SCHEMA}}
]


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class _Frames(NamedTuple):
    """What precedes the first question, an answer, and a later question."""

    head: re.Pattern[str]
    to_answer: re.Pattern[str]
    to_question: re.Pattern[str]


class ChatFormat:
    def __init__(
        self, template: ChatTemplate, tokenizer: BaseTokenizer, model_ends: Collection[str]
    ) -> None:
        """`model_ends` are the EOS tokens in the model's generation config."""
        self._template, self._model_ends = template, model_ends
        self._special = set(tokenizer.special_tokens)
        self._marker = any_of([marker for marker in tokenizer.markers if marker.strip()])
        # Some templates take the first message for the system's, whatever its role.
        self._start: Messages = []
        if _QUESTION not in (text := self._try(None, [_ASKED, _ANSWERED])):
            self._start = [_INSTRUCTED]
            try:
                (text,) = template.render(None, ([_INSTRUCTED, _ASKED, _ANSWERED], False))
            except TemplateRefusalError as error:
                raise self._unusable(f"fails on a simple conversation: {error.message}") from error
        if _ANSWER not in text or _QUESTION not in text:
            raise self._unusable("leaves out the text of a simple conversation.")
        after = text.partition(_ANSWER)[2]
        between = self._between(None, [_ASKED, _ANSWERED, _ASKED_AGAIN], _ANSWER)
        # GLM writes nothing after an answer. Its models stop by opening the next speaker's turn.
        self.is_open_ended = not self._marker.search(after)
        if not (end := self._end_in(between if self.is_open_ended else after, between)):
            raise self._unusable(
                f"ends an answer with {after[:40]!r}, which holds none of the tokenizer's special "
                "tokens, so sampling could not tell where to stop."
            )
        self.end_of_turn = end
        self.closing = between[: between.find(end) + len(end)] if self.is_open_ended else ""
        """What has to follow the template's text to end an answer."""
        self.end_of_call, self.closing_of_call = self._find_end_of_call()

    def _unusable(self, fault: str) -> TokenizationError:
        return TokenizationError(
            f"The chat template in {self._template.origin} {fault}", OTHER_TEMPLATE
        )

    def _try(self, tools: Any, messages: Messages, asks: bool = False) -> str:
        with suppress(TemplateRefusalError):
            return self._template.render(tools, ([*self._start, *messages], asks))[0]
        return ""

    def _between(self, tools: Any, messages: Messages, last: str) -> str:
        """What is written from `last` to the text of the next message."""
        before, found, _ = self._try(tools, messages).rpartition(_NEXT)
        return before.partition(last)[2] if found else ""

    def _end_in(self, after: str, between: str) -> str | None:
        """The first special token in `after`, or the model's EOS if that directly follows it."""
        markers: list[str] = self._marker.findall(after)
        first = next((m for m in markers if m in self._special or m in self._model_ends), None)
        own = next((m for m in markers if m in self._model_ends), None)
        if first and own and first + own in between:
            return own
        return first or next(iter(markers), None)

    def _called(self, arguments: Any) -> Messages:
        function = {"name": _NAME, "arguments": arguments}
        call = {"id": "abcdefghi", "type": "function", "function": function}
        return [_ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}]

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Most templates serialize a tool call's arguments. A few need them as JSON text."""
        written = self._try(_TOOLS, self._called({"a": _VALUE}))
        if _VALUE in written and str({"a": _VALUE}) not in written:
            return False
        return f'{{"a": "{_VALUE}"}}' in self._try(_TOOLS, self._called(f'{{"a": "{_VALUE}"}}'))

    def _find_end_of_call(self) -> tuple[str, str]:
        """The marker that ends a turn with a tool call, and any text that must be added for it."""
        as_text = self.takes_arguments_as_text
        called = self._called(f'{{"a": "{_VALUE}"}}' if as_text else {"a": _VALUE})
        text = self._try(_TOOLS, called)
        last = _VALUE if _VALUE in text else _NAME
        if last not in text:
            return self.end_of_turn, self.closing
        after = text.rpartition(last)[2]
        markers = self._marker.findall(after)
        if ends := [m for m in markers if m == self.end_of_turn or m in self._model_ends]:
            return self.end_of_turn if self.end_of_turn in ends else ends[0], ""
        if markers and not self.is_open_ended:
            return markers[-1], ""
        result = {"role": "tool", "content": _NEXT, "name": _NAME, "tool_call_id": "abcdefghi"}
        added = self._between(_TOOLS, [*called, result], last).removeprefix(after.rstrip())
        end = self._end_in(added, "")
        return (end, added[: added.find(end) + len(end)]) if end else (self.end_of_turn, "")

    def unrendered(self, text: str) -> list[dict[str, str]] | None:
        """The messages of a text that this template has already written, if it is one."""
        if not (frames := self._frames) or not (head := frames.head.match(text)):
            return None
        messages = [{"role": "system", "content": head["system"]}] if head["system"] else []
        for turn in frames.to_question.split(text[head.end() :]):
            question, *rest = frames.to_answer.split(turn, 1)
            if not (rest or self._marker.search(head[0])):  # it only begins like "User: "
                return None
            question = question if rest else question.rstrip().removesuffix(self.end_of_turn)
            messages.append({"role": "user", "content": question})
            if rest:
                opening, answer = rest
                if opening.rstrip().endswith("<think>") and "</think>" in answer:
                    answer = opening[opening.rfind("<think>") :] + answer
                messages.append({"role": "assistant", "content": answer})
        return messages

    @cached_property
    def _frames(self) -> _Frames | None:
        turns = [_ASKED, _ANSWERED, _ASKED_AGAIN]
        plain = _STAND_IN.split(self._try(None, turns, True))
        if len(plain) != 4 or not all(part.strip() for part in plain[:3]):
            return None
        head, to_answer, to_question, tail = plain
        bos = self._template.tokens.get("bos_token", "")

        def after_bos(text: str) -> str:
            return re.escape(text.lstrip().removeprefix(bos).lstrip())

        heads = [after_bos(head)]
        # A template's default system message is no part of the frame, so a text may lack it.
        opening = head[len(head) - common_length(head[::-1], to_question[::-1]) :]
        if marker := self._marker.search(opening := opening.rpartition(self.end_of_turn)[2]):
            heads.append(re.escape(opening[marker.start() :]))
        instructed = _STAND_IN.split(self._try(None, [_INSTRUCTED, *turns], True))
        before, after = "(?!)", ""
        if len(instructed) == 5 and instructed[1].strip():
            before, after = after_bos(instructed[0]), re.escape(instructed[1])
        heads.append(f"{before}(?P<system>.*?){after}")
        # The generation prompt may differ from the text that precedes a finished answer.
        openings = {form for text in (to_answer, tail) for form in (text, text.rstrip())}
        return _Frames(
            re.compile(rf"\s*+(?:{re.escape(bos)})?+\s*+(?:{'|'.join(heads)})", re.DOTALL),
            any_of([text for text in openings if text.strip() not in ("", self.end_of_turn)]),
            re.compile(re.escape(to_question)),
        )
