"""Encodes what a chat template writes: a prompt, or a prompt with its whole answer."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rewardcli.tokenization.base import BaseTokenizer, Ids
from rewardcli.tokenization.chat_format import ChatFormat, any_of
from rewardcli.tokenization.chat_losses import LossFinder
from rewardcli.tokenization.chat_template import (
    ChatTemplate,
    Messages,
    TemplateRefusalError,
    reasoning_key,
)
from rewardcli.tokenization.offsets import common_length

_PROBE = "\ufdd1answer\ufdd1"
_SHIELD = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use
_SHIELDED = re.compile(f"{_SHIELD}([0-9]+){_SHIELD}")


@dataclass(frozen=True)
class Turn:
    ids: Ids
    """The template's ids, from the start of the conversation to the id that ends this answer."""
    prompt_length: int
    lost_in_answer: str | None = None
    """What the template does to the answer's text, such as "leaves out reasoning"."""
    lost_in_prompt: frozenset[str] = frozenset()


class ChatEncoder:
    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: BaseTokenizer,
        allow_special: bool = False,
        end_ids: Sequence[int] = (),
    ) -> None:
        """`end_ids` are the EOS ids in the model's generation config."""
        self.template, self._tokenizer = template, tokenizer
        end_of_text = [] if tokenizer.end_of_text is None else [tokenizer.end_of_text]
        eos = {"eos_token": tokenizer.decode(end_of_text)} if end_of_text else {}
        self._template = replace(template, tokens=eos | dict(template.tokens))
        markers = sorted(tokenizer.special_tokens, key=len, reverse=True)
        self._marker = any_of(markers)
        self._to_shield = [_SHIELD, *([] if allow_special else markers)]
        self._in_prompts = any_of(self._to_shield)
        # In an answer, <think> stays special: the model writes it, and templates split at it.
        self._in_answers = any_of(set(self._to_shield) - {"<think>", "</think>"})
        self.marker_seen: str | None = None
        """The first special token whose text was found in a message, and kept as text."""

        end_ids = tokenizer.markers_among(end_ids)
        form = ChatFormat(self._template, tokenizer, [tokenizer.decode([i]) for i in end_ids])
        self._format, self._losses = form, LossFinder(self._template)
        self.end_of_turn, end_of_call = (
            int(tokenizer.encode_special(end)[-1]) for end in (form.end_of_turn, form.end_of_call)
        )
        self.stops = tuple(dict.fromkeys([self.end_of_turn, *end_of_text, *end_ids, end_of_call]))
        """The ids that end an answer. The first is the end of an ordinary turn."""
        self.end_markers = [tokenizer.decode([i]).strip() for i in self.stops]
        self._end = any_of(self.end_markers)

    def fitted(self, messages: Messages) -> list[dict[str, Any]]:
        """The messages as this template takes them, which is how they are to be stored."""
        as_text = self._format.takes_arguments_as_text
        return [
            {**message, "tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
            if as_text and "tool_calls" in message
            else dict(message)
            for message in messages
        ]

    def unrendered(self, text: str) -> list[dict[str, str]] | None:
        """The messages of a text that the template has already written, if it is one."""
        return self._format.unrendered(text)

    def turns(
        self, messages: Messages, answers: Sequence[int], tools: Any = None
    ) -> Iterator[Turn]:
        """The turn for each of the assistant's messages whose index is in `answers`."""
        messages, tools = self._shielded_inputs(messages, tools)
        return (self._turn(messages[: i + 1], tools) for i in answers)

    def _turn(self, messages: Messages, tools: Any) -> Turn:
        *asked, answer = messages
        whole, prompt = self._template.render(tools, (messages, False), (asked, True))
        if not whole.startswith(prompt):
            # This template writes a prompt in another way once it has been answered.
            texts = ("tool_calls", reasoning_key(answer), "thinking")
            probed = {k: v for k, v in answer.items() if k not in texts} | {"content": _PROBE}
            (probe,) = self._template.render(tools, ([*asked, probed], False))
            prompt = whole[: common_length(whole, probe)]
        whole += self._format.closing_of_call if "tool_calls" in answer else self._format.closing
        ids = self._encode(whole)
        # One token may span the prompt's end and the answer's start. It counts as the answer's.
        start = common_length(ids.tolist(), self._encode(prompt).tolist())
        length = next(
            (i for i, token in enumerate(ids[start:].tolist(), 1) if token in self.stops), 0
        )
        if not (start and length):
            lack = "no end-of-turn token after" if start else "nothing before"
            raise TemplateRefusalError(f"it writes {lack} message {len(messages)}")
        end = self._end.search(whole, len(prompt))
        losses = self._losses.find(messages, tools, whole, whole[len(prompt) : end and end.start()])
        return Turn(
            ids[: start + length],
            start,
            min((loss.what for loss in losses if loss.is_in_answer), default=None),
            frozenset(loss.what for loss in losses if not loss.is_in_answer),
        )

    def prompt(self, messages: Messages, tools: Any = None) -> Ids:
        """The ids that ask the assistant to answer these messages."""
        messages, tools = self._shielded_inputs(messages, tools)
        return self._encode(*self._template.render(tools, (messages, True)))

    def question(self, messages: Messages, tools: Any = None) -> Turn:
        """The ids of `prompt`, with any text that the template drops or changes."""
        messages, tools = self._shielded_inputs(messages, tools)
        (text,) = self._template.render(tools, (messages, True))
        ids, losses = self._encode(text), self._losses.find(messages, tools, text, None)
        return Turn(ids, len(ids), None, frozenset(loss.what for loss in losses))

    def _shielded_inputs(self, messages: Messages, tools: Any) -> tuple[Messages, Any]:
        shielded = [
            self._shielded(m, self._in_answers if m["role"] == "assistant" else self._in_prompts)
            for m in messages
        ]
        return shielded, self._shielded(tools, self._in_prompts)

    def _shielded(self, value: Any, markers: re.Pattern[str]) -> Any:
        """Replaces each marker in `value` with a placeholder, to tell it from the template's."""
        if isinstance(value, str):
            return markers.sub(self._placeholder, value)
        if isinstance(value, dict):
            return {
                self._shielded(k, markers): self._shielded(v, markers) for k, v in value.items()
            }
        return [self._shielded(v, markers) for v in value] if isinstance(value, list) else value

    def _placeholder(self, match: re.Match[str]) -> str:
        if match[0] != _SHIELD:
            self.marker_seen = self.marker_seen or match[0]
        return f"{_SHIELD}{self._to_shield.index(match[0])}{_SHIELD}"

    def _encode(self, text: str) -> Ids:
        if _SHIELD not in text:
            return np.asarray(self._tokenizer.encode_checked(text, allow_special=True))
        parts = self._marker.split(text)
        parts[::2] = [_SHIELDED.sub(lambda m: self._to_shield[int(m[1])], p) for p in parts[::2]]
        return np.asarray(self._tokenizer.encode_with_markers(parts))


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def losses_sentence(losses: Mapping[str, int], thing: str) -> str:
    """Says what a template did to the prompts. `thing` is what `losses` counts, such as a row."""
    counts = "; ".join(
        f"{what} ({n:,} {thing}{'s' * (n > 1)})" for what, n in sorted(losses.items())
    )
    return f"In the prompts, the chat template {counts}." if counts else ""
