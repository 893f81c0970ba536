"""The layouts of an export: which columns each has, and how a natural row becomes rows.

Ids are copied from the dataset without their padding, and never rebuilt from the text.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from rewardcli.dataset.checks import Check
from rewardcli.dataset.export_chat import Conversation, Trainer
from rewardcli.dataset.export_samples import DecodedIds, Group, Sample

Row = dict[str, Any]
Kind = Literal["text", "texts", "messages", "ids", "integer", "floats", "boolean", "booleans"]

CUT_OFF = "an answer was cut off at N"
_EQUAL = "both sides are equal"
_RIGHT = "the final answer is right"
_UNCHECKED = "the answer cannot be checked"
_MARKER = "a message holds text that a trainer would take for a special token"
_UNWRITABLE = "the chat template would write the answer differently"
_ENDED = "ends with an end id, and was not cut off at N"


@dataclass(frozen=True)
class Column:
    kind: Kind
    meaning: str


@dataclass
class Tally:
    """What became of one split's samples."""

    left_out: Counter[str] = field(default_factory=Counter)
    """By the reason."""
    without_text: Counter[str] = field(default_factory=Counter)
    """The rows that have null in their text columns, by the reason."""
    checked: Counter[bool | None] = field(default_factory=Counter)
    respelt: int = 0
    """The rows whose messages render as the same text, but are tokenized differently."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + vars(other)[name] for name, value in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    kind: str
    """What the dataset's rows are: blocks, documents, answers or chat."""
    has_text: bool
    check: Check | None = None
    trainer: Trainer | None = None
    has_tools: bool = False
    max_prompt_tokens: int | None = None

    purpose = ""

    @property
    def has_answers(self) -> bool:
        return self.kind in ("answers", "chat")

    @cached_property
    def columns(self) -> dict[str, Column]:
        return {name: Column(kind, what) for name, kind, what, is_in in self._columns() if is_in}

    def rows(self, group: Group, tally: Tally) -> Iterator[Row]:
        tally.left_out.update(f"no further {k} negative could be made" for k in group.lacking)
        encoder = self.trainer.encoder if self.trainer else None
        chat = Conversation(group, encoder) if group.exchange else None
        shared = {"prompt_length": group.prompt_length, "tools": chat and chat.tools}
        for row in self._rows(group, chat, tally):
            if isinstance(row, str):
                tally.left_out[row] += 1
            else:
                values = shared | row
                yield {name: values.get(name) for name in self.columns}

    @abstractmethod
    def _columns(self) -> Iterator[tuple[str, Kind, str, object]]:
        """Each column's name, kind and meaning, and whether this export has it."""

    @abstractmethod
    def _rows(self, group: Group, chat: Conversation | None, tally: Tally) -> Iterator[Row | str]:
        """Yields each row or, if it is left out, the reason."""

    def _marks(self) -> Iterator[tuple[str, Kind, str, object]]:
        has_spans = self.kind != "blocks"
        natural = "the prompt or natural" if has_spans else "natural"
        yield "k", "integer", f"K: how many tokens at the start are {natural}", True
        context = "P: how many tokens at the start are context only"
        yield "prompt_length", "integer", context, has_spans
        yield "tools", "text", "the tools for the chat template, as JSON", self.has_tools

    def _verdicts(self, of: str) -> Iterator[tuple[str, Kind, str, object]]:
        yield "negative", "text", f"what follows K in {of}: sampled, displaced or edited text", True
        yield "correct", "boolean", f"whether {of} is right; null if that is not known", self.check

    def _samples(self, group: Group, tally: Tally) -> list[Sample]:
        if self.check:
            tally.checked.update(sample.correct for sample in group.samples)
        return group.samples

    def _fault(self, chat: Conversation | None, *rows: DecodedIds) -> str | None:
        """Why these cannot be exported as text. Trainers add EOS even to a cut-off answer."""
        if not (self.has_text and self.has_answers):
            return None
        if chat and not chat.is_faithful:
            return _MARKER
        if not all(row.ended for row in rows):
            return CUT_OFF
        return _UNWRITABLE if chat and not all(map(chat.message, rows)) else None

    def _messages(self, chat: Conversation, tally: Tally, *rows: DecodedIds) -> list[Any]:
        found = list(filter(None, map(chat.message, rows)))
        tally.respelt += not all(has_same_ids for _, has_same_ids in found)
        return [message for message, _ in found]


class Rows(Layout):
    purpose = "One row for each sample, for training a model to predict the natural share."

    def _columns(self) -> Iterator[tuple[str, Kind, str, object]]:
        yield "input_ids", "ids", "the L ids of the sample", True
        yield "text", "text", "`input_ids`, decoded", self.has_text
        is_chat = self.has_text and self.kind == "chat"
        yield "messages", "messages", "the conversation, ending in this sample", is_chat
        yield from self._marks()
        yield "label", "floats", "[(K-P)/(L-P), (L-K)/(L-P)]", True
        yield "ended", "boolean", f"whether the sample {_ENDED}", self.kind != "blocks"
        yield from self._verdicts("the sample")

    def _rows(self, group: Group, chat: Conversation | None, tally: Tally) -> Iterator[Row | str]:
        for sample in self._samples(group, tally):
            row, k, p = sample.row, sample.k, group.prompt_length
            size = max(1, len(row.ids) - p)
            values = vars(sample) | {"input_ids": row.ids, "ended": row.ended}
            values["label"] = [(k - p) / size, (len(row.ids) - k) / size]
            if fault := self._fault(chat, row):
                tally.without_text[fault] += 1
            elif self.has_text:
                values["text"] = row.text
                values["messages"] = chat and chat.prompt + self._messages(chat, tally, row)
            yield values


class Pairs(Layout):
    purpose = "A better and a worse continuation of the same start, for preference training."

    def _columns(self) -> Iterator[tuple[str, Kind, str, object]]:
        text: Kind = "messages" if self.kind == "chat" else "text"
        start = "the conversation before the answer" if text == "messages" else "the first K tokens"
        yield "prompt", text, start, self.has_text or text == "messages"
        yield "chosen", text, "the better continuation", self.has_text
        yield "rejected", text, "the worse continuation", self.has_text
        for side in ("chosen", "rejected"):
            yield f"{side}_ids", "ids", f"the ids of prompt plus {side}", True
        yield from self._marks()
        for side in ("chosen", "rejected"):
            yield f"{side}_ended", "boolean", f"whether {side} {_ENDED}", self.kind != "blocks"
        yield from self._verdicts("rejected")
        meaning = "whether chosen is a right sample, and not the corpus's own answer"
        yield "chosen_is_sampled", "boolean", meaning, self.check

    def _rows(self, group: Group, chat: Conversation | None, tally: Tally) -> Iterator[Row | str]:
        natural = Sample(group.natural, len(group.natural.ids), "")
        for sample in self._samples(group, tally):
            yield _RIGHT if sample.correct else self._pair(natural, sample, chat, tally)
        for right, wrong in self._rivals(group, chat):
            if isinstance(pair := self._pair(right, wrong, chat, tally), dict):
                yield pair

    def _rivals(self, group: Group, chat: Conversation | None) -> Iterator[tuple[Sample, Sample]]:
        """A right and a wrong sample that are each other's nearest in K.

        More natural text makes a sample likelier to be right, so other pairs would teach style.
        """

        def nearest(others: list[Sample], to: Sample) -> Sample:
            return min(others, key=lambda other: abs(other.k - to.k))

        checked = (s for s in group.samples if s.negative == "sampled" and s.correct is not None)
        usable = [s for s in checked if not self._fault(chat, s.row)]
        right = [s for s in usable if s.correct and s.row.text != group.natural.text]
        wrong = [s for s in usable if not s.correct]
        for one in right if wrong else ():
            if nearest(right, rival := nearest(wrong, one)) is one:
                yield one, rival

    def _pair(
        self, better: Sample, worse: Sample, chat: Conversation | None, tally: Tally
    ) -> Row | str:
        chosen, rejected, k = better.row, worse.row, min(better.k, worse.k)
        if chosen.ids == rejected.ids or (self.has_text and chosen.body.text == rejected.body.text):
            return _EQUAL
        # The corpus's own message is stored whole, even if its row was cut off at N.
        if fault := self._fault(chat, rejected, *([] if chat else [chosen])):
            return fault
        values = vars(worse) | {"k": k, "chosen_is_sampled": bool(better.negative)}
        values |= {"chosen_ids": chosen.ids, "chosen_ended": chosen.ended}
        values |= {"rejected_ids": rejected.ids, "rejected_ended": rejected.ended}
        if chat:  # an answer is one message, so it is not split at K
            values["prompt"] = chat.prompt
            if self.has_text:
                first, second = self._messages(chat, tally, chosen, rejected)
                values |= {"chosen": [first], "rejected": [second]}
        elif self.has_text:
            values["prompt"] = prompt = chosen.head(k, rejected)
            values |= {
                "chosen": chosen.text[len(prompt) :],
                "rejected": rejected.text[len(prompt) :],
            }
        return values


class Prompts(Layout):
    purpose = "Prompts for a policy to continue in GRPO."

    @property
    def writes_tools(self) -> bool:
        """TRL's GRPO reads no tools from a dataset, so such prompts go to it already rendered."""
        return self.has_tools and self.trainer is not None

    def _columns(self) -> Iterator[tuple[str, Kind, str, object]]:
        if self.kind == "chat":
            name = "conversation" if self.writes_tools else "prompt"
            yield name, "messages", "the conversation before the answer", True
        is_text = self.writes_tools or (self.has_text and self.kind != "chat")
        yield "prompt", "text", "`prompt_ids`, as text", is_text
        yield "prompt_ids", "ids", "the ids that the policy continues", True
        has_answer = self.kind == "chat" or (self.has_answers and self.has_text)
        yield "answer", "text", "the corpus's answer; null if it was cut off at N", has_answer
        yield from self._marks()

    def _rows(self, group: Group, chat: Conversation | None, tally: Tally) -> Iterator[Row | str]:
        natural, p = group.natural, group.prompt_length
        if not self.has_answers:
            for sample in group.samples:
                yield self._prompt(natural.ids[: sample.k], {"prompt": natural.head(sample.k)})
            return
        ids, answer = natural.ids[:p], natural.answer(p) if natural.ended else None
        values: Row = {"prompt": natural.head(p)}
        if chat:
            ids, answer = chat.prompt_ids(), chat.answer["content"]
            values = {"prompt": chat.prompt, "conversation": chat.prompt}
            if self.trainer and self.writes_tools:
                values["prompt"], ids = self.trainer.as_text(ids)
        if chat and not chat.is_faithful:
            yield _MARKER
        elif self.check and (not answer or self.check(answer, answer) is None):
            yield _UNCHECKED
        else:
            yield self._prompt(ids, values | {"answer": answer, "prompt_length": len(ids)})

    def _prompt(self, ids: list[int], values: Row) -> Row | str:
        if self.max_prompt_tokens is not None and len(ids) > self.max_prompt_tokens:
            limit = f"{self.max_prompt_tokens:,} tokens (--max-prompt-tokens)"
            return f"the prompt is longer than {limit}"
        return values | {"prompt_ids": ids, "k": len(ids)} if ids else "the prompt is empty"


class Steps(Layout):
    """Math-Shepherd's rule: a step is good if some continuation from it is known to end well."""

    purpose = "Answers as lines, each with whether it can lead to the right final answer."

    def _columns(self) -> Iterator[tuple[str, Kind, str, object]]:
        yield "prompt", "text", "the prompt, decoded", True
        yield "completions", "texts", "the answer's lines", True
        meaning = "for each line, whether some right answer begins with the lines up to it"
        yield "labels", "booleans", meaning, True
        yield "negative", "text", "sampled, displaced or edited; null for the corpus's own", True
        yield "correct", "boolean", "whether the answer is right", self.check

    def _rows(self, group: Group, chat: Conversation | None, tally: Tally) -> Iterator[Row | str]:
        natural, p = group.natural, group.prompt_length
        ids = self.trainer.without_bos(natural.ids[:p]) if self.trainer else natural.ids[:p]
        prompt = DecodedIds(ids, natural.tokenizer).text

        def steps(row: DecodedIds) -> list[str]:
            return [line for line in row.answer(p).split("\n") if line.strip()]

        def is_right(sample: Sample) -> bool:  # displaced text may end on the right number
            return bool(sample.correct) and sample.negative == "sampled"

        good = [steps(natural), *(steps(s.row) for s in group.samples if is_right(s))]
        seen: list[list[str]] = []
        for sample in [None, *self._samples(group, tally)]:
            row = sample.row if sample else natural
            lines, is_good = steps(row), not sample or is_right(sample)
            if not (row.ended and natural.ended):
                yield CUT_OFF
            elif not lines or lines in seen:
                yield "the answer is empty or repeats another"
            elif sample and sample.negative == "sampled" and sample.correct is None:
                yield _UNCHECKED
            elif sample and sample.correct and not is_good:
                yield _RIGHT
            else:
                seen.append(lines)
                labels = [any(one[:n] == lines[:n] for one in good) for n in range(1, len(lines))]
                values = {"prompt": prompt, "completions": lines, "labels": [*labels, is_good]}
                yield values | {"negative": sample and sample.negative, "correct": is_good}


LAYOUTS: dict[str, type[Rows | Pairs | Prompts | Steps]] = {
    "rows": Rows,
    "pairs": Pairs,
    "prompts": Prompts,
    "steps": Steps,
}
