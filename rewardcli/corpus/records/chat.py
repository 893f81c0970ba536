"""The one step from a record of any shape to a conversation. Every command reads its result."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from typing import Any

from rewardcli.corpus.records.columnar import Row
from rewardcli.corpus.records.conversation import Conversation, without_answer
from rewardcli.corpus.records.messages import (
    Message,
    holds_messages,
    message,
    read_messages,
    read_tools,
    read_transcript,
)
from rewardcli.corpus.records.record import (
    MISSING,
    Record,
    TextOptions,
    check_prompt_length,
    folded,
    parsed,
    shown,
    truth_of,
)
from rewardcli.errors import InputError
from rewardcli.tokenization.offsets import common_length

# For each part of a record, the names that it goes by, in the order in which they are tried.
_MESSAGES = ("messages", "conversations", "conversation", "input.messages")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
_CHOSEN = ("chosen", "chosen_response", "preferred_output")
_REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
_SYSTEM = ("system", "system_prompt")
_TOOLS = ("tools", "functions", "input.tools")
_LABELS = ("label", "kto_tag")
SIDE_FIELDS = (*_SYSTEM, *_TOOLS, *_LABELS, *_REJECTED, "context", "input", "history")
"""The fields that are read in addition to --prompt-field and --answer-field."""
# The fields that are appended to a prompt's text, by its field. The default is `context` alone.
_BESIDE = {"instruction": ["input", "context"], "text": []}


class ChatShape(StrEnum):
    PREFERENCE = "chosen and rejected"
    MESSAGES = "messages"
    SHAREGPT = "ShareGPT"
    COMPLETION = "prompt and completion"
    STEPS = "prompt and steps"
    ALPACA = "Alpaca"


_PAIRS = {
    ChatShape.COMPLETION: ("prompt", "completion"),
    ChatShape.STEPS: ("prompt", "completions", "labels"),
    ChatShape.ALPACA: ("instruction", "output"),
}


def is_filled(value: Any) -> bool:
    return value not in (None, "", [], "[]")


def shape_of(record: Record) -> ChatShape | None:
    return _Reader(record).shape()


def conversation_of(record: Record, options: TextOptions | None = None) -> Conversation:
    """The conversation in the two fields that `options` names, or else in a chat record."""
    with _reading(record) as reader:
        if options and options.prompt_field and options.answer_field:
            return reader.named(options.prompt_field, options.answer_field)
        return reader.by_shape()


def question_in(record: Record, field: str | None = None) -> Conversation:
    """What a record asks. With no `field`, it is chat, or has an instruction, prompt or text."""
    with _reading(record) as reader:
        if field is None and reader.shape():
            return reader.by_shape().question
        name = field or reader.find(("instruction", "prompt", "text")) or "prompt"
        return reader.finished(reader.prompt(name)).question


def plain_fields(record: Record) -> tuple[str, str] | None:
    """The names under which a chat record can also be read as a prompt and its answer."""
    reader = _Reader(record)
    if (shape := reader.shape()) in (ChatShape.COMPLETION, ChatShape.ALPACA):
        return _PAIRS[shape][0], _PAIRS[shape][1]
    prompt, chosen = reader.find(_PROMPTS), reader.find(_CHOSEN)
    return (prompt, chosen) if prompt and chosen else None


@contextmanager
def _reading(record: Record) -> Iterator["_Reader"]:
    try:
        yield _Reader(record)
    except RecursionError as error:
        raise InputError(f"{record.place} is nested over 100 levels deep.") from error


class _Reader:
    """Reads the fields of one record, and remembers which it has used."""

    def __init__(self, record: Record) -> None:
        self._record, self._used = record, set[str]()
        self._names = set(map(folded, record.fields))

    def find(self, names: Iterable[str], *, may_be_empty: bool = False) -> str | None:
        """The first of these fields with a value. In a table, unused fields are there but empty."""
        for name in names:
            if folded(name.partition(".")[0]) in self._names:
                value = self._record.value(name)
                if value is not MISSING and (may_be_empty or is_filled(value)):
                    return name
        return None

    def shape(self) -> ChatShape | None:
        for lax in (False, True):
            chosen, rejected = (
                self.find(names, may_be_empty=lax) for names in (_CHOSEN, _REJECTED)
            )
            name = self._messages_field(lax)
            has_reply = any(map(self._is_reply, filter(None, (chosen, rejected))))
            if chosen and has_reply and (rejected or name or self.find(_PROMPTS)):
                return ChatShape.PREFERENCE
            if name:
                return ChatShape.SHAREGPT if name == "conversations" else ChatShape.MESSAGES
            for shape, names in _PAIRS.items():
                if all(self.find([name], may_be_empty=lax) for name in names):
                    return shape
        return None

    def _messages_field(self, may_be_empty: bool = False) -> str | None:
        name = self.find(_MESSAGES, may_be_empty=may_be_empty)
        is_text = name == "conversation" and not isinstance(parsed(self._record.value(name)), list)
        return None if is_text else name

    def _is_reply(self, name: str) -> bool:
        """A column called `chosen` may also hold a flag or an index."""
        value = self._record.value(name)
        return isinstance(value, str | list | dict) and truth_of(value, or_number=False) is None

    def by_shape(self) -> Conversation:
        match shape := self.shape():
            case ChatShape.PREFERENCE:
                name = self._messages_field()
                if name and (asked := self._messages(name)):
                    asked = without_answer(asked)
                else:
                    asked = self.prompt(name) if (name := self.find(_PROMPTS)) else []
                return self._preference(asked, self.find(_CHOSEN, may_be_empty=True) or "")
            case ChatShape.MESSAGES | ChatShape.SHAREGPT:
                messages = self._messages(
                    self._messages_field() or self._messages_field(True) or ""
                )
                asked = without_answer(messages)
                if len(asked) == len(messages) and self.find(["completion"]):
                    messages = _joined(asked, self._turns("completion", "assistant"))
                return self._judged(asked, messages)
            case ChatShape.STEPS:
                return self._steps()
            case ChatShape.COMPLETION | ChatShape.ALPACA:
                asked = self.prompt(_PAIRS[shape][0])
                return self._judged(
                    asked, _joined(asked, self._turns(_PAIRS[shape][1], "assistant"))
                )
        raise InputError(
            f"{self._record.place}, is not a chat record: its fields are "
            f"{list(self._record.fields)[:20]}.",
            "Give every record one of: messages; conversations; prompt and completion; chosen and "
            "rejected; instruction and output. Or name its fields with --prompt-field and "
            "--answer-field.",
        )

    def named(self, prompt_field: str, answer_field: str) -> Conversation:
        self._use(answer_field)  # it is the answer, even if it is called `label` or `context`
        asked = self.prompt(prompt_field)
        if folded(answer_field) in map(folded, (*_CHOSEN, *_REJECTED)):
            return self._preference(asked, answer_field)
        return self._judged(asked, _joined(asked, self._turns(answer_field, "assistant")))

    def prompt(self, name: str) -> list[Message]:
        """The messages in a field. Text gets the history, input and context that lie beside it."""
        if holds_messages(self._use(name)):
            return self._messages(name)
        parts = [self._record.text(name, "--prompt-field")]
        for side in _BESIDE.get(folded(name), ["context"]):
            if self._unused([side]) and isinstance(text := self._text(side), str):
                self._use(side)
                parts.append(text)
        return [*self._history(), message("user", "\n\n".join(filter(None, parts)))]

    def finished(self, messages: list[Message]) -> Conversation:
        """Adds the record's system message and tools."""
        record, tools = self._record, None
        name = self._unused(_SYSTEM)
        if name and not any(said["role"] == "system" for said in messages):
            messages = [*self._turns(name, "system"), *messages]
        if name := self._unused(_TOOLS):
            tools = read_tools(record.value(name), self._is_padded(name))
            if tools is not None:
                self._use(name)
            elif self.shape():  # in other records, it may be any column of that name
                raise InputError(
                    f"{record.place}: {name!r} is {shown(record.value(name))}, not a list of tools."
                )
        values = [*(value for said in messages for value in said.values()), *(tools or ())]
        check_prompt_length(sum(len(str(value)) for value in values), record.place)
        return Conversation(messages=messages, tools=tools or None, used=frozenset(self._used))

    def _judged(self, asked: list[Message], messages: list[Message]) -> Conversation:
        """Adds the record's label or rejected answer, which apply only to the last answer."""
        is_good, rejected = None, None
        if name := self._unused(_LABELS):
            # In a record of no known shape, a label of 0 or 1 is as likely to be a class.
            is_good = truth_of(self._record.value(name), or_number=bool(self.shape()))
            if is_good is not None:
                self._use(name)
        if (name := self._unused(_REJECTED)) and self._is_reply(name):
            rejected = _joined(asked, self._turns(name, "assistant"))
        if is_good is None and rejected is None:
            return self.finished(messages)
        return self._with_start(asked, messages, rejected, is_good is False)

    def _preference(self, asked: list[Message], name: str) -> Conversation:
        other = self._unused(_REJECTED)
        replies = [self._turns(field, "assistant") for field in filter(None, (name, other))]
        texts = [reply[0]["content"] for reply in replies if len(reply) == 1]
        if len(asked) == 1 and (turns := read_transcript(asked[0]["content"])):
            asked = turns
        if len(texts) == len(replies):
            if all(transcripts := [read_transcript(text) or [] for text in texts]):
                replies = transcripts
            elif len(texts) == 2 and (prefix := _shared_prompt(asked, texts)):
                asked = asked or [message("user", prefix)]
                replies = [[r[0] | {"content": r[0]["content"][len(prefix) :]}] for r in replies]
        chosen, *rejected = (_joined(asked, reply) for reply in replies)
        return self._with_start(asked, chosen, rejected[0] if rejected else None, False)

    def _with_start(
        self,
        asked: list[Message],
        messages: list[Message],
        rejected: list[Message] | None,
        is_bad: bool,
    ) -> Conversation:
        start = len(asked)
        if rejected:
            pairs = enumerate(zip(messages, rejected, strict=False))
            start = next((i for i, (a, b) in pairs if a != b), len(messages))
        start = min(start, len(without_answer(messages)))
        whole = self.finished(messages)
        added = len(whole.messages) - len(messages)  # the system message
        return replace(
            whole, start=start + added, is_bad=is_bad, rejected=rejected and rejected[start:]
        )

    def _steps(self) -> Conversation:
        asked = self.prompt("prompt")
        steps, labels = (parsed(self._use(name)) for name in ("completions", "labels"))
        if not (isinstance(steps, list) and isinstance(labels, list)) or not all(
            isinstance(step, str) for step in steps
        ):
            raise InputError(
                f"{self._record.place}: 'completions' and 'labels' must be lists, of the steps "
                "and of whether each is right."
            )
        messages = [*asked, message("assistant", "\n".join(steps))]
        return self._with_start(asked, messages, None, not all(map(truth_of, labels)))

    def _history(self) -> list[Message]:
        """Earlier turns, as pairs of texts or as messages."""
        name = self._unused(["history"])
        if not (name and isinstance(pairs := parsed(self._record.value(name)), list)):
            return []
        if holds_messages(pairs):
            return self._messages(name)
        if not isinstance(pairs[0], list | tuple):
            return []
        self._use(name)
        for pair in pairs:
            if not (isinstance(pair, list | tuple) and [type(text) for text in pair] == [str, str]):
                raise InputError(
                    f"{self._record.place}: 'history' holds {shown(pair)}, not two texts."
                )
        return [said for pair in pairs for said in map(message, ("user", "assistant"), pair)]

    def _turns(self, name: str, role: str) -> list[Message]:
        """A field that holds either the text of one message, or messages."""
        if holds_messages(self._use(name)):
            return self._messages(name)
        if not isinstance(text := self._text(name), str):
            text = self._record.text(name, "--answer-field")  # raises, and says what is there
        return [message(role, text)]

    def _text(self, name: str) -> Any:
        """A number is text too, as it would be in a table."""
        value = self._record.value(name)
        return str(value) if type(value) in (int, float) and value == value else value

    def _messages(self, name: str) -> list[Message]:
        return read_messages(self._use(name), self._record.place, name, self._is_padded(name))

    def _is_padded(self, name: str) -> bool:
        """Whether the field holds Arrow structs, which pad missing keys with nulls."""
        value = self._record.value(name)
        first = value[0] if isinstance(value, list) and value else value
        return isinstance(self._record.fields, Row) and not isinstance(first, str)

    def _use(self, name: str) -> Any:
        self._used.add(self._record.outer_key(name) or name)
        return self._record.value(name)

    def _unused(self, names: Iterable[str]) -> str | None:
        name = self.find(names)
        return None if name is None or self._record.key(name) in self._used else name


def _shared_prompt(asked: list[Message], texts: list[str]) -> str:
    """The prompt with which both answers of a pair begin, if they do."""
    shared = texts[0][: common_length(*texts)]
    if asked:
        return prompt if shared.startswith(prompt := asked[-1]["content"]) else ""
    return shared[: max(0, *map(shared.rfind, " \n"))]


def _joined(asked: list[Message], reply: list[Message]) -> list[Message]:
    """A reply may begin with the prompt's last messages again, which are then asked only once."""
    if not reply or reply[0]["role"] not in ("system", "developer", "user"):
        return [*asked, *reply]
    system = [said for said in reply if said["role"] == "system"]
    old, new = ([said for said in part if said["role"] != "system"] for part in (asked, reply))
    before, after = ([(m["role"], m["content"].strip()) for m in part] for part in (old, new))
    starts = (i for i, said in enumerate(before) if after[:1] == [said])
    cut = next((i for i in starts if after[: len(before) - i] == before[i:]), None)
    if cut is None and len(before) == 1:  # the prompt may be a later question, or a reworded one
        questions = [text for role, text in after if role == "user" and text]
        cut = 0 if any(q in before[0][1] or before[0][1] in q for q in questions) else None
    if cut is None:
        return [*asked, *reply]
    return [*(system or (said for said in asked if said["role"] == "system")), *old[:cut], *new]
