"""What a record means, whatever its shape: its messages, its tools, and what is to be learnt."""

from dataclasses import dataclass, replace
from typing import Any

from rewardcli.corpus.records.messages import Message, message
from rewardcli.corpus.records.record import truth_of, without_end
from rewardcli.errors import InputError
from rewardcli.tokenization.chat import ChatEncoder
from rewardcli.tokenization.chat_template import reasoning_key

EMPTY = "empty answers"
NO_PROMPT = "answers with no prompt before them"
UNWEIGHTED = "answers with a weight of 0"
MASKED = "answers marked not to be learnt"
BAD = "answers whose label marks them as bad"
LOSSY = "answers in which the chat template"

_LEARNING_MARKS = ("loss", "train", "training", "loss_weight", "loss_mask", "step_loss_mask")


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    """The descriptions of the tools that the assistant may call."""
    start: int = 0
    """In a preference or labelled record, the index of the first message that was judged."""
    is_bad: bool = False
    """Whether the record's label marks its answer as bad. That can be scored, but never learnt."""
    rejected: list[Message] | None = None
    """In a preference record, the rejected alternative to the messages from `start` on."""
    used: frozenset[str] = frozenset()
    """The record's fields that it was read from."""

    @property
    def answers(self) -> dict[int, str | None]:
        """By each answer's index: None, or why it gives no row and serves only as context."""
        numbered = list(enumerate(self.messages))[self.start :]
        return {i: self._fault(i) for i, said in numbered if said["role"] == "assistant"}

    def _fault(self, index: int) -> str | None:
        said = self.messages[index]
        if not index:
            return NO_PROMPT
        if truth_of(said.get("weight")) is False:
            return UNWEIGHTED
        details = said.get("train_detail")
        marks = [said.get(key) for key in _LEARNING_MARKS]
        if isinstance(details, list):  # a row cannot learn only part of an answer
            marks += [detail.get("train") for detail in details if isinstance(detail, dict)]
        if False in map(truth_of, marks) or truth_of(said.get("masked")):
            return MASKED
        return None if said["content"].strip() or said.get("tool_calls") else EMPTY

    @property
    def question(self) -> "Conversation":
        """What is asked: the conversation without the answer at its end."""
        messages = without_answer(self.messages[: self.start or None])
        return Conversation(messages=messages, tools=self.tools, used=self.used)

    def written_by(self, chat: ChatEncoder) -> "Conversation":
        """The conversation as input for that template.

        Text that the template has already rendered is parsed back into messages, answers lose any
        end marker, and tool calls take the form that the template reads.
        """
        messages, start = self.messages, self.start
        if [said["role"] for said in messages] in (["user"], ["user", "assistant"]):
            prompt, *answer = (said["content"] for said in messages)
            if chat.unrendered(prompt) and (turns := chat.unrendered("".join([prompt, *answer]))):
                if answer and turns[-1]["role"] == "assistant":
                    messages, start = [*turns[:-1], messages[1] | turns[-1]], len(turns) - 1
                else:
                    asked = without_answer(turns)
                    messages, start = [*asked, *messages[1:]], len(asked)
        messages = chat.fitted(messages)
        for said in messages:
            if said["role"] == "assistant":
                said["content"] = without_end(said["content"], *chat.end_markers)
        return replace(self, messages=messages, start=start)

    def as_plain_text(self, place: str) -> tuple[str, str]:
        """The prompt and the answer for a model with no template. Instructions come first."""
        *asked, last = self.messages or [message("user", "")]
        if last["role"] != "assistant":
            asked, last = [*asked, last], message("assistant", "")
        roles = [said["role"] for said in asked if said["role"] not in ("system", "developer")]
        has_more = last.get("tool_calls") or last.get(reasoning_key(last) or "")
        if roles not in ([], ["user"]) or self.tools or has_more:
            raise InputError(
                f"{place} has a conversation, but no chat template is in use.",
                "Use the model's instruct version, or give a template with --chat-template FILE.",
            )
        return "\n\n".join(said["content"] for said in asked), last["content"]


def without_answer(messages: list[Message]) -> list[Message]:
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]
