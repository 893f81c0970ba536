"""What `detect` says of a file of records: what they hold, and how the first one is read."""

from dataclasses import dataclass, replace
from typing import Any

from rewardcli.corpus.records.chat import conversation_of
from rewardcli.corpus.records.conversation import BAD, LOSSY, Conversation
from rewardcli.corpus.records.messages import Message
from rewardcli.corpus.records.outline import Outline
from rewardcli.corpus.records.record import TextOptions
from rewardcli.errors import InputError, RewardDataPrepError, TokenizationError
from rewardcli.models.language_model import LanguageModel
from rewardcli.tokenization.chat import ChatEncoder
from rewardcli.tokenization.chat_template import TemplateRefusalError, template_for
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.registry import restore

_SHORT_DOCUMENT = 8000  # characters; about two blocks of 1,024 tokens


@dataclass(frozen=True, kw_only=True)
class ReadRecord:
    place: str
    tools: list[Any] | None
    messages: list[Message]
    """Each has a `use`: "prompt", "learnt", "rejected", or "left out" with the reason."""


@dataclass(frozen=True, kw_only=True)
class RecordFacts:
    kind: str | None = None
    flags: tuple[str, ...] = ()
    """Those with which `prepare` reads the records in this way."""
    first: ReadRecord | None = None
    unused_fields: tuple[str, ...] = ()
    has_short_documents: bool = False
    """Whether most blocks would run from one document into the next."""
    warnings: tuple[str, ...] = ()


def examine_records(
    outline: Outline, options: TextOptions, info: TokenizationInfo, model: LanguageModel | None
) -> RecordFacts:
    """A fault is only a warning here, since the tokenizer can still be named."""
    is_default = options.text_field == TextOptions.text_field
    pair = outline.likely_pair if is_default and not outline.has_text_field else None
    if options.prompt_field and options.answer_field:
        pair = options.prompt_field, options.answer_field
    elif is_default and outline.is_chat:
        return _conversations(RecordFacts(kind="chat"), outline, options, info, model)
    if not pair:
        return _documents(outline, options.text_field)
    flags = "--prompt-field", pair[0], "--answer-field", pair[1]
    options = replace(options, prompt_field=pair[0], answer_field=pair[1])
    return _conversations(RecordFacts(kind="answers", flags=flags), outline, options, info, model)


def _documents(outline: Outline, name: str) -> RecordFacts:
    warnings = []
    try:
        outline.first[0].text(name)
    except InputError as error:
        warnings.append(sentences(error))
    if not outline.has_text_field:
        name = outline.wordiest_field or name
    sizes = [len(text) for record in outline.first if isinstance(text := record.value(name), str)]
    used = outline.first[0].outer_key(name)
    return RecordFacts(
        kind="documents" if sizes else None,
        flags=() if name == TextOptions.text_field else ("--text-field", name),
        unused_fields=tuple(key for key in outline.fields if key != used),
        has_short_documents=len(sizes) > 1 and sum(sizes) < _SHORT_DOCUMENT * len(sizes),
        warnings=tuple(warnings),
    )


def _conversations(
    facts: RecordFacts,
    outline: Outline,
    options: TextOptions,
    info: TokenizationInfo,
    model: LanguageModel | None,
) -> RecordFacts:
    record, first, warnings = outline.first[0], None, []
    try:
        conversation = conversation_of(record, options)
        first = _as_read(conversation, conversation.answers, record.place)
        if template := template_for(info, model.name if model else None):
            chat = ChatEncoder(template, restore(info), end_ids=model.end_ids if model else ())
            first, losses = _as_written(conversation.written_by(chat), chat, record.place)
            warnings += [f"In this record's prompt, the chat template {loss}." for loss in losses]
        elif model and facts.kind == "chat":
            warnings.append(
                f"{model.name} has no chat template. Use its instruct version, or give `prepare` "
                "one with --chat-template FILE."
            )
    except TemplateRefusalError as error:
        warnings.append(f"{record.place}: the chat template fails on it: {error.message}")
    except (InputError, TokenizationError) as error:
        warnings.append(sentences(error))
    unused = tuple(outline.unused_fields(options))
    return replace(facts, first=first, unused_fields=unused, warnings=tuple(warnings))


def _as_written(
    conversation: Conversation, chat: ChatEncoder, place: str
) -> tuple[ReadRecord, list[str]]:
    """Also returns what the template does to the prompts."""
    faults, losses = conversation.answers, set[str]()
    usable = [i for i, fault in faults.items() if not fault]
    turns = chat.turns(conversation.messages, usable, conversation.tools)
    for i, turn in zip(usable, turns, strict=True):
        faults[i] = turn.lost_in_answer and f"{LOSSY} {turn.lost_in_answer}"
        losses |= turn.lost_in_prompt
    return _as_read(conversation, faults, place), sorted(losses)


def _as_read(conversation: Conversation, faults: dict[int, str | None], place: str) -> ReadRecord:
    if conversation.is_bad:
        faults = dict.fromkeys(faults, BAD)
    uses = {i: f"left out: {fault}" if fault else "learnt" for i, fault in faults.items()}
    messages = [m | {"use": uses.get(i, "prompt")} for i, m in enumerate(conversation.messages)]
    messages += [m | {"use": "rejected"} for m in conversation.rejected or ()]
    return ReadRecord(place=place, tools=conversation.tools, messages=messages)


def sentences(error: RewardDataPrepError) -> str:
    return " ".join([error.message, *error.hints])
