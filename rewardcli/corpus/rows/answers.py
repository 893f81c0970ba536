"""Encodes records of prompts and answers, plain or as chat, into a row for each answer."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rewardcli.corpus.layout import Corpus
from rewardcli.corpus.records.chat import conversation_of
from rewardcli.corpus.records.conversation import BAD, EMPTY, LOSSY, NO_PROMPT, Conversation
from rewardcli.corpus.records.reader import Container, read_records
from rewardcli.corpus.records.record import BadRecord, Record, TextOptions, without_end
from rewardcli.corpus.rows.index import PLACE, Places, RowIndex, SplitRows
from rewardcli.corpus.shard import Shard, TokenSequence
from rewardcli.errors import InputError, TokenizationError
from rewardcli.heldout import PromptSplit
from rewardcli.progress import Progress
from rewardcli.tokenization.base import BaseTokenizer, Ids, id_dtype
from rewardcli.tokenization.chat import ChatEncoder
from rewardcli.tokenization.chat_template import TemplateRefusalError
from rewardcli.tokenization.offsets import common_length

LONG_PROMPT = "answers whose prompt fills the row"
NO_ANSWER = "conversations with no answer"
EARLY_END = "answers with an end-of-text marker inside them"

_PLACES_HELD = 1 << 10
# An unfinished run of release 0.2 goes on with the fields that it read.
_OLD_FIELDS = (
    *("messages", "conversations", "prompt", "completion"),
    *("instruction", "input", "output", "history", "system", "tools"),
)


class Answer(NamedTuple):
    ids: Ids
    """The prompt, the answer and the id that ends it."""
    prompt_length: int
    messages: dict[str, Any] | None = None


class _Store:
    """One split's answers, in temporary files."""

    def __init__(self, dtype: np.dtype[Any], longest: int) -> None:
        self._dtype, self._longest, self._index, self._offset = dtype, longest, RowIndex(), 0
        self._ids, self._messages = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._held: list[tuple[int, ...]] = []

    def add(self, answer: Answer) -> None:
        stored, start = answer.ids[: self._longest].astype(self._dtype), self._messages.tell()
        self._ids.write(stored.data)
        self._held.append((self._offset, answer.prompt_length, len(stored), len(answer.ids), start))
        self._offset += len(stored)
        if answer.messages:
            self._messages.write(json.dumps(answer.messages).encode() + b"\n")
        if len(self._held) >= _PLACES_HELD:
            self._index.append(np.array(self._held, PLACE))
            self._held = []

    def rows(self, source: Path, stops: tuple[int, ...]) -> SplitRows:
        self._index.append(np.array(self._held, PLACE))
        self._ids.flush()
        shard = Shard(source, "text", self._dtype, 0, self._offset, unnamed=self._ids)
        return SplitRows(TokenSequence([shard]), self._index, self._longest, stops, self._messages)


class AnswerEncoder:
    """Without `chat`, a row is the prompt's text, the answer's text and the end-of-text id."""

    def __init__(
        self,
        tokenizer: BaseTokenizer,
        chat: ChatEncoder | None,
        stops: tuple[int, ...],
        options: TextOptions,
        longest: int,
    ) -> None:
        """`longest` is the most ids that a row can come to hold. No more than that are stored."""
        self._tokenizer, self._chat, self._options = tokenizer, chat, options
        self._stops, self._longest = stops, longest
        self._is_old_run = False
        self.left_out: Counter[str] = Counter()
        self.lost_in_prompts: Counter[str] = Counter()
        """How many rows have a prompt that the template changed, by what it did."""
        self.warnings: list[str] = []
        self._end_markers = [tokenizer.decode([i]) for i in tokenizer.markers_among(stops)]

    def encode(
        self, corpus: Corpus, train_split: float, by_prompt: bool, progress: Progress
    ) -> dict[str, SplitRows]:
        """Each split's whole answers. A record's rows all lie in one split."""
        cut, self._is_old_run = None if corpus.val else PromptSplit(by_prompt), not by_prompt
        counts = [self._count(paths, cut, progress) for paths in (corpus.train, corpus.val)]
        if not (total := sum(counts)):
            bad = f" but {self.left_out[BAD]:,} {BAD}" if self.left_out[BAD] else ""
            raise InputError(f"{corpus} holds no records{bad}.")
        named = chain(repeat(False, counts[0]), repeat(True, counts[1]))
        in_validation = cut.in_validation(train_split) if cut else named
        dtype = id_dtype(self._tokenizer.vocab_size)
        train, val = (_Store(dtype, self._longest) for _ in range(2))
        conversations = zip(self._learnt(corpus.files), in_validation, strict=False)
        for done, ((conversation, place), is_val) in enumerate(conversations, 1):
            for answer in self.answers(conversation, place):
                (val if is_val else train).add(answer)
            progress("Encoding", done, total, "records")
        return {
            "train": train.rows(corpus.train[0], self._stops),
            "val": val.rows(corpus.files[-1], self._stops),
        }

    def _learnt(
        self, paths: Sequence[Path], left_out: Counter[str] | None = None
    ) -> Iterator[tuple[Conversation, str]]:
        """Each conversation that is not marked as bad, with its file and line."""
        for record in self._records(paths):
            if not (conversation := conversation_of(record, self._options)).is_bad:
                yield conversation, record.place
            elif left_out is not None:
                left_out[BAD] += 1

    def _records(self, paths: Sequence[Path]) -> Iterator[Record]:
        options = self._options
        wanted = [name for name in (options.prompt_field, options.answer_field) if name]
        for path in paths:
            with read_records(path, options, wanted=wanted) as records:
                if records.container is Container.TEXT:
                    raise InputError(
                        f"{path} is plain text, so it has no prompts and answers.",
                        "Give records: JSONL, JSON, CSV, TSV, Parquet or Arrow.",
                    )
                for record in records:
                    if isinstance(record, BadRecord):
                        raise record.error
                    yield _only(record, wanted or _OLD_FIELDS) if self._is_old_run else record
                self.warnings += [text for text in records.warnings if text not in self.warnings]

    def _count(self, paths: Sequence[Path], cut: PromptSplit | None, progress: Progress) -> int:
        """A malformed record shows up in this pass, before the slower one that encodes."""
        count = 0
        for count, (conversation, place) in enumerate(self._learnt(paths, self.left_out), 1):
            if not self._chat:
                conversation.as_plain_text(place)
            if cut:
                cut.add(*_asked(conversation))
            if count % _PLACES_HELD == 0:
                progress("Reading", count, 0, "records")
        return count

    def answers(self, conversation: Conversation, place: str) -> list[Answer]:
        """One for each answer that gives a row. `left_out` counts the others."""
        try:
            if self._chat:
                return list(self._turns(conversation.written_by(self._chat), self._chat))
            return list(self._plain(conversation, place))
        except TemplateRefusalError as error:
            raise InputError(
                f"{place}: the chat template fails on this conversation: {error.message}",
                "Edit the record, or give another template with --chat-template FILE.",
            ) from error
        except TokenizationError as error:
            raise TokenizationError(f"{place}: {error.message}", *error.hints) from error

    def _plain(self, conversation: Conversation, place: str) -> Iterator[Answer]:
        prompt, answer = conversation.as_plain_text(place)
        answer = without_end(answer, *self._end_markers)
        fault = next(iter(conversation.answers.values()), NO_ANSWER)
        if fault := (fault if prompt.strip() else NO_PROMPT) or (None if answer.strip() else EMPTY):
            self.left_out[fault] += 1
            return
        if not (prompt[-1].isspace() or answer[0].isspace()):
            prompt += "\n"
        encode, allow_special = self._tokenizer.encode_checked, self._options.allow_special
        alone, whole = (
            np.asarray(encode(text, allow_special=allow_special), np.int64)
            for text in (prompt, prompt + answer)
        )
        # One token may span the prompt's end and the answer's start. It counts as the answer's.
        start = common_length(alone.tolist(), whole.tolist())
        if not 0 < start < self._longest:
            self.left_out[LONG_PROMPT if start else NO_PROMPT] += 1
            return
        if not set(self._stops).isdisjoint(whole[start:].tolist()):
            self.left_out[EARLY_END] += 1
            return
        yield Answer(np.append(whole, self._stops[0]), start)

    def _turns(self, conversation: Conversation, chat: ChatEncoder) -> Iterator[Answer]:
        messages, tools, faults = conversation.messages, conversation.tools, conversation.answers
        self.left_out.update(filter(None, faults.values()) if faults else [NO_ANSWER])
        usable = [i for i, fault in faults.items() if not fault]
        for done, (i, turn) in enumerate(
            zip(usable, chat.turns(messages, usable, tools), strict=True)
        ):
            if turn.prompt_length >= self._longest:  # the later prompts are longer still
                self.left_out[LONG_PROMPT] += len(usable) - done
                return
            if turn.lost_in_answer:
                self.left_out[f"{LOSSY} {turn.lost_in_answer}"] += 1
                continue
            self.lost_in_prompts.update(turn.lost_in_prompt)
            exchange = {"prompt": messages[:i], "answer": messages[i]}
            yield Answer(
                turn.ids, turn.prompt_length, exchange | ({"tools": tools} if tools else {})
            )


def _only(record: Record, names: Sequence[str]) -> Record:
    keys = filter(None, map(record.outer_key, names))
    return record._replace(fields={key: record.fields[key] for key in keys})


def _asked(conversation: Conversation) -> tuple[str, str]:
    """The first thing that the user says, and all that comes before the last answer."""
    said = [(message["role"], message["content"]) for message in conversation.messages]
    last = max((i for i, (role, _) in enumerate(said) if role == "assistant"), default=0)
    opening = next((text for role, text in said if role == "user"), "")
    return opening, "\0".join(text.strip() for _, text in said[:last])


def rows_of(answers: RowIndex, block_size: int, left_out: Counter[str]) -> Iterator[Places]:
    """The answers whose prompts leave room, each cut to `block_size`."""
    for places in answers.batches():
        rows = places[places["prompt"] < block_size]
        left_out[LONG_PROMPT] += len(places) - len(rows)
        rows["stored"] = rows["length"] = rows["length"].clip(max=block_size)
        yield rows
