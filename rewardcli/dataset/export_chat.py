"""Turns chat rows back into messages that a trainer's chat template renders as the same rows.

A template cannot be run backwards. So a few likely messages are tried, and each is rendered.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rewardcli import hub
from rewardcli.dataset.export_samples import DecodedIds, Group
from rewardcli.dataset.identify import model_sources
from rewardcli.dataset.manifest import starting_points
from rewardcli.dataset.reader import Dataset
from rewardcli.dataset.samples import Exchange, Message
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.chat import ChatEncoder
from rewardcli.tokenization.chat_template import TemplateRefusalError, reasoning_key, template_for
from rewardcli.tokenization.hf import HfTokenizer

_THOUGHT, _SAID = "zqthoughtqz", "zqsaidqz"  # plain letters, which no template's filter changes
_ROWS_TRIED = 8
_CALL_START = re.compile(r'\{\s*"name"')


class Trainer:
    """Renders messages as a trainer does: a special token's text in a message becomes its id."""

    def __init__(self, dataset: Dataset, tokenizer: BaseTokenizer) -> None:
        self._tokenizer, self._dataset = tokenizer, dataset
        self.template_file: Path | None = None
        """The file that `prepare` was given in place of the model's own template."""
        self.encoder = self._find_encoder()
        """None if the template that wrote the rows is not found. Messages then go unverified."""

    def _find_encoder(self) -> ChatEncoder | None:
        dataset, manifest = self._dataset, self._dataset.manifest
        split = next(split for split in dataset.splits.values() if split.samples)
        rows = split.take_natural(np.arange(min(_ROWS_TRIED, split.natural_rows)))
        end_ids = dataset.rows.end_ids if dataset.rows else []
        given = manifest and manifest.inputs and manifest.inputs.chat_template
        roots = [Path(), *starting_points(dataset.folder, manifest)]
        files = [root / given for root in roots if (root / given).is_file()] if given else []
        for file in [*files, None]:
            for model in [*model_sources(dataset), None]:
                with hub.if_at_hand():
                    if not (template := template_for(self._tokenizer.info(), model, file)):
                        continue
                    encoder = ChatEncoder(template, self._tokenizer, True, end_ids)
                    for i, exchange in enumerate(islice(split.exchanges(), len(rows))):
                        ids = rows.ids[i, : rows.length[i]].tolist()
                        if _rendered(encoder, exchange, exchange["answer"])[: len(ids)] == ids:
                            self.template_file = file
                            return encoder
        return None

    def without_bos(self, ids: list[int]) -> list[int]:
        """Drops a leading BOS token, for a trainer that adds its own to every prompt."""
        bos = self.encoder and self.encoder.template.tokens.get("bos_token")
        return ids[1:] if bos and self._tokenizer.decode(ids[:1]) == bos else ids

    def as_text(self, ids: list[int]) -> tuple[str, list[int]]:
        """A prompt as text, and the ids that a trainer gives that text: it may add BOS."""
        added = (
            self._tokenizer.added_by_default() if isinstance(self._tokenizer, HfTokenizer) else []
        )
        text = self._tokenizer.decode(ids[len(added) :] if ids[: len(added)] == added else ids)
        return text, added + self._tokenizer.checked(self._tokenizer.encode_special(text))


def _rendered(encoder: ChatEncoder, exchange: Exchange, answer: Message) -> list[int]:
    messages = [*exchange["prompt"], answer]
    with suppress(TemplateRefusalError):
        turn = next(encoder.turns(messages, [len(messages) - 1], exchange.get("tools")))
        return list(turn.ids.tolist())
    return []


class Conversation:
    """The messages of one natural row, and of its samples."""

    def __init__(self, group: Group, encoder: ChatEncoder | None) -> None:
        assert group.exchange
        self._group, self._exchange, self._encoder = group, group.exchange, encoder
        self.prompt, self.answer = group.exchange["prompt"], group.exchange["answer"]
        self.tools = json.dumps(group.exchange.get("tools", []))
        self._key = reasoning_key(self.answer)
        self._found: dict[int, tuple[Message, bool] | None] = {}

    @cached_property
    def is_faithful(self) -> bool:
        """False if a message holds a special token's text, which the dataset kept as text."""
        if not self._encoder:
            return True
        ids = self._group.natural.ids
        return _rendered(self._encoder, self._exchange, self.answer)[: len(ids)] == ids

    def prompt_ids(self) -> list[int]:
        """The generation prompt. It may end in a space or <think> that the row puts after P."""
        if not self._encoder:
            return self._group.natural.ids[: self._group.prompt_length]
        return list(self._encoder.prompt(self.prompt, self._exchange.get("tools")).tolist())

    def message(self, row: DecodedIds) -> tuple[Message, bool] | None:
        """The answer that renders as this row's text, and whether it gives the very same ids."""
        if row.ids == self._group.natural.ids:
            return self.answer, True
        if id(row) not in self._found:
            self._found[id(row)] = next(self._tested(row), None)
        return self._found[id(row)]

    def _tested(self, row: DecodedIds) -> Iterator[tuple[Message, bool]]:
        for message in self._candidates(row):
            ids = _rendered(self._encoder, self._exchange, message) if self._encoder else row.ids
            if ids == row.ids or DecodedIds(ids[:-1], row.tokenizer).text == row.body.text:
                yield message, ids == row.ids

    def _candidates(self, row: DecodedIds) -> Iterator[Message]:
        """Those with the natural answer's keys come first, or the keys would reveal the winner."""
        others = {k: v for k, v in self.answer.items() if k not in (self._key, "tool_calls")}
        for key in dict.fromkeys([self._key, None]):
            if parts := self._parts(row, key):
                thought, said = parts
                for content in self._contents(said):
                    yield others | ({key: thought} if key else {}) | content
        yield others | {"content": row.answer(self._group.prompt_length)}

    def _parts(self, row: DecodedIds, key: str | None) -> tuple[str, str] | None:
        """The row's reasoning and what follows it, if it has the template's text around them."""
        frame, text = self._frames.get(key), row.body.text
        if not (frame and text.startswith(frame[0])):
            return None
        lead, middle, tail = frame
        rest = text[len(lead) :].removesuffix(tail)
        if not key:
            return "", rest
        # A template may space a tool call otherwise than it spaces words.
        for mark in filter(None, (middle, middle.rstrip())):
            thought, found, said = rest.partition(mark)
            if found:
                return thought, said
        return None

    @cached_property
    def _frames(self) -> dict[str | None, tuple[str, str, str]]:
        """The template's text before, between and after reasoning and content, by reasoning key."""
        natural, frames = self._group.natural, {}
        for key in dict.fromkeys([self._key, None]) if self._encoder else [self._key]:
            if self._encoder:
                thought, said, start = _THOUGHT, _SAID, 0
                probe = {"role": self.answer["role"], "content": said}
                probe |= {key: thought} if key else {}
                ids = _rendered(self._encoder, self._exchange, probe)
                text = DecodedIds(ids[:-1], natural.tokenizer).text
            else:  # the natural answer stands in for the probe
                thought, said = str(self.answer.get(key or "", "")), self.answer["content"]
                text, start = natural.body.text, len(natural.head(self._group.prompt_length))
                thought, said = (t if t in text[start:] else t.strip() for t in (thought, said))
            first = text.find(thought if key else said, start)
            second = text.find(said, first + len(thought)) if key else first
            if min(first, second) >= 0:
                tail = text[second + len(said) :] if self._encoder else ""
                frames[key] = text[:first], text[first + len(thought) : second] * bool(key), tail
        return frames

    def _contents(self, said: str) -> Iterator[Message]:
        """Ways to read what follows the reasoning: with tool calls, or as words alone."""
        if calls := self.answer.get("tool_calls"):
            _, natural = self._parts(self._group.natural, self._key) or ("", "")
            written = natural.strip().removeprefix(self.answer["content"].strip()).strip()
            if written and said.rstrip().endswith(written):
                words = said.rstrip().removesuffix(written)
                for content in dict.fromkeys([words.rstrip(), words]):
                    yield {"content": content, "tool_calls": calls}
            if self._encoder and (found := list(_calls_in(said, calls))):
                words = said.partition(written.partition("{")[0].strip() or "{")[0]
                for content in dict.fromkeys([words.rstrip(), words]):
                    yield {"content": content, "tool_calls": found}
        yield {"content": said}


def _calls_in(text: str, natural: list[Any]) -> Iterator[Any]:
    """The tool calls that a text holds as JSON, in the form of the natural ones."""
    stop, models = 0, iter(natural)
    while match := _CALL_START.search(text, stop):
        try:
            call, stop = json.JSONDecoder().raw_decode(text, match.start())
        except (ValueError, RecursionError):
            return
        model = next(models, natural[-1])
        function = {
            "name": call["name"],
            "arguments": call.get("arguments", call.get("parameters")),
        }
        yield model | {"function": function} if "function" in model else model | function
