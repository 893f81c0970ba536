"""The prompts of `generate`: from an argument, a file or nothing, to the model's ids."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rewardcli.corpus.records.chat import question_in
from rewardcli.corpus.records.conversation import Conversation
from rewardcli.corpus.records.messages import Message
from rewardcli.corpus.records.reader import Container, read_records
from rewardcli.corpus.records.record import BadRecord, Record, TextOptions, check_prompt_length
from rewardcli.errors import ConfigurationError, InputError, TokenizationError
from rewardcli.files import StrPath
from rewardcli.generation.request import Integers
from rewardcli.models.language_model import LanguageModel
from rewardcli.options import MODEL_TEMPLATE, NO_TEMPLATE
from rewardcli.services.arguments import Given
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.chat import ChatEncoder
from rewardcli.tokenization.chat_template import TemplateRefusalError, template_for
from rewardcli.tokenization.ids import parse_ids

_ID_FIELDS = ("prompt_ids", "input_ids", "ids", "prompt", "text")


@dataclass(frozen=True)
class Prompt:
    ids: Integers
    text: str | None
    """As it was given. For chat it is the last message, and for ids it is what they decode to."""
    messages: list[Message] | None = None
    """What the chat template was given, if one was used."""
    losses: frozenset[str] = frozenset()
    """What that template did to the text, such as "leaves out system messages"."""


def read_prompts(
    prompts: StrPath | Iterable[Given] | None, encoding: str, field: str | None
) -> tuple[list[Record], list[str]]:
    """A record for each prompt, and any warnings. In plain text, each line is a prompt."""
    if prompts is None:
        return [], []
    if not isinstance(prompts, str | os.PathLike):
        records = [
            Record({field or "prompt": as_json(prompt)}, number, "Prompt")
            for number, prompt in enumerate(prompts, 1)
        ]
        if not records:
            raise ConfigurationError("The list of prompts is empty.", "Give None for no prompt.")
        return records, []
    origin = sys.stdin.buffer if str(prompts) == "-" else Path(prompts)
    with read_records(origin, TextOptions(encoding=encoding, text_field=field or "prompt")) as file:
        records = list(_each_prompt(file, file.container is Container.TEXT))
        if not records:
            raise InputError(f"{file.name} holds no prompts.")
        return records, file.warnings


def as_json(prompt: Any) -> Any:
    """Lists, whatever kind of sequence or array was given."""
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    if isinstance(prompt, list | tuple):
        return [as_json(item) for item in prompt]
    return prompt


def _each_prompt(records: Iterable[Record | BadRecord], is_text: bool) -> Iterator[Record]:
    for record in records:
        if isinstance(record, BadRecord):
            raise record.error
        if not is_text:
            yield record
            continue
        ((name, text),) = record.fields.items()
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield Record({name: line}, number, record.counted_in)


@dataclass(frozen=True, kw_only=True)
class PromptEncoder:
    model: LanguageModel
    tokenizer: BaseTokenizer
    chat: ChatEncoder | None
    system: str | None
    field: str | None
    as_ids: bool
    allow_special: bool

    def encode(self, record: Record) -> Prompt:
        if (field := self._field_of_ids(record)) is not None:
            ids = self._ids_in(record, field)
            return Prompt(
                ids, None if self.tokenizer.decoding_doubt else self.tokenizer.decode(ids)
            )
        if self.tokenizer.input_kind != "text":
            raise TokenizationError(
                f"The tokenizer ({self.tokenizer.info()}) does not read text.",
                "Give the prompts as numbers, with --ids.",
            )
        question = question_in(record, self.field)
        if not any(message["content"] for message in question.messages):
            raise InputError(f"{record.place} has an empty prompt.")
        try:
            prompt = self._chat(question, self.chat) if self.chat else self._plain(question, record)
        except TemplateRefusalError as error:
            raise InputError(
                f"{record.place}: the chat template fails on this prompt: {error.message}",
                "Edit the prompt, or give another template with --chat-template FILE.",
            ) from error
        except TokenizationError as error:
            raise TokenizationError(f"{record.place}: {error.message}", *error.hints) from error
        if not len(prompt.ids):
            raise InputError(f"{record.place} has a prompt that encodes to no tokens.")
        if prompt.messages and len(prompt.ids) > (self.model.context or len(prompt.ids)):
            raise InputError(
                f"{record.place} has {len(prompt.ids):,} tokens as chat, and the context of "
                f"{self.model.name} is {self.model.context:,}, so the model would answer without "
                "seeing the start.",
                "Shorten the prompt, or use a model with a longer context.",
            )
        return prompt

    @property
    def stops(self) -> tuple[int, ...]:
        """The end of a turn or of a text, and every id at which transformers would stop."""
        own = self.chat.stops if self.chat else [self.tokenizer.end_of_text]
        return tuple(i for i in dict.fromkeys([*own, *self.model.end_ids]) if i is not None)

    def nothing(self) -> Prompt:
        """With no prompt, start from BOS as transformers does, or a newline as nanoGPT does."""
        tokenizer = self.tokenizer
        for bos in (self.model.bos, self.model.listed_bos):
            if bos is not None and bos < tokenizer.vocab_size:
                return Prompt(np.array([bos]), "")
        try:
            ids = list(tokenizer.encode_checked("\n")) if tokenizer.input_kind == "text" else []
        except TokenizationError:
            ids = []
        if not ids and tokenizer.end_of_text is not None:
            ids = [tokenizer.end_of_text]
        if not ids:
            how = "" if tokenizer.input_kind == "text" else " and --ids"
            raise ConfigurationError(
                f"{self.model.name} needs a prompt, because it has no BOS token, newline or "
                "end-of-text token to start from.",
                f"Give one with --prompt{how}.",
            )
        return Prompt(np.array(ids, np.int64), "")

    def _field_of_ids(self, record: Record) -> str | None:
        """Under --ids any field is read as ids. Otherwise only a prompt that lists numbers is."""
        if self.as_ids:
            return self.field or next(filter(record.key, _ID_FIELDS), _ID_FIELDS[0])
        name = self.field or "prompt"
        value = record.value(name)
        return name if isinstance(value, list) and value and type(value[0]) is int else None

    def _ids_in(self, record: Record, field: str) -> Integers:
        value = record.value(field)
        text = str(value) if isinstance(value, list) else record.text(field, "--prompt-field")
        check_prompt_length(len(text), record.place)
        ids = parse_ids(text, record.place, self.tokenizer)
        if not len(ids):
            raise InputError(f"{record.place} has an empty prompt.")
        return ids

    def _chat(self, question: Conversation, chat: ChatEncoder) -> Prompt:
        messages = question.written_by(chat).messages
        if self.system is not None and not any(m["role"] == "system" for m in messages):
            messages = [{"role": "system", "content": self.system}, *messages]
        turn = chat.question(messages, question.tools)
        text = messages[-1]["content"]
        return Prompt(turn.ids.astype(np.int64), text, messages, turn.lost_in_prompt)

    def _plain(self, question: Conversation, record: Record) -> Prompt:
        text, _ = question.as_plain_text(record.place)
        ids = self.tokenizer.encode_checked(text, allow_special=self.allow_special)
        return Prompt(np.asarray(ids, np.int64), text)


def encode_all(encoder: PromptEncoder, records: list[Record]) -> list[Prompt]:
    prompts = [encoder.encode(record) for record in records] or [encoder.nothing()]
    if encoder.system is not None and not any(prompt.messages for prompt in prompts):
        raise ConfigurationError(
            "--system needs a prompt in text and a chat template.",
            "Give --prompt and a chat model, or drop --system.",
        )
    return prompts


def chat_for(
    model: LanguageModel, tokenizer: BaseTokenizer, choice: StrPath | None, allow_special: bool
) -> ChatEncoder | None:
    if choice == NO_TEMPLATE or (choice is None and tokenizer.input_kind != "text"):
        return None
    file = None if choice is None or choice == MODEL_TEMPLATE else Path(choice)
    template = template_for(tokenizer.info(), model.name, file)
    if template is None and choice is not None:
        raise TokenizationError(
            f"{model.name} has no chat template.",
            "Use the model's instruct version, or give a template with --chat-template FILE.",
        )
    try:
        return ChatEncoder(template, tokenizer, allow_special, model.end_ids) if template else None
    except TokenizationError as error:
        plain = f"To continue the prompt as plain text, add --chat-template {NO_TEMPLATE}."
        raise TokenizationError(error.message, *error.hints, plain) from error


def chat_notes(encoder: PromptEncoder, prompts: list[Prompt]) -> Iterator[str]:
    if (chat := encoder.chat) and any(prompt.messages for prompt in prompts):
        yield (
            f"The model answers through the chat template in {chat.template.origin}. To have it "
            f"continue plain text, add --chat-template {NO_TEMPLATE}."
        )
    if not (encoder.allow_special or encoder.as_ids):
        markers, plain = encoder.tokenizer.special_tokens, (p for p in prompts if not p.messages)
        found = (marker for p in plain for marker in markers if marker in (p.text or ""))
        if marker := next(found, chat.marker_seen if chat else None):
            yield (
                f"A prompt holds {marker}, which is encoded as ordinary text. --allow-special "
                "makes it the special id."
            )
