"""From the texts that `score` is given to a reward's ids, and from places in those ids back."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rewardcli.corpus.encode import cut_into_batches
from rewardcli.corpus.records.chat import conversation_of, plain_fields, shape_of
from rewardcli.corpus.records.conversation import LOSSY, Conversation
from rewardcli.corpus.records.record import Record, TextOptions
from rewardcli.corpus.rows.answers import AnswerEncoder
from rewardcli.corpus.text import PIECE_CHARACTERS, Piece
from rewardcli.errors import InputError, TokenizationError
from rewardcli.reward.percentile import LONGEST
from rewardcli.reward.scorer import Array, JudgedIds
from rewardcli.reward.store import Reward
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.chat import ChatEncoder, losses_sentence
from rewardcli.tokenization.chat_template import template_for
from rewardcli.tokenization.coverage import UnknownCharacterError
from rewardcli.tokenization.detection import TokenizerChoice
from rewardcli.tokenization.ids import IdsTokenizer, parse_ids

MAX_CHARACTERS = 20_000_000  # in one text, which is held in memory whole

_ID_FIELDS = ("input_ids", "ids", "prompt_ids")  # as `export` and `generate` call them


class Text(NamedTuple):
    """What gets one score: a text, an answer, or all the answers of a conversation."""

    parts: list[JudgedIds]
    text: str | None = None
    """The characters that the judged ids stand for. None if only ids were given."""
    end_ids: tuple[int, ...] = ()
    """The ids that were added to end each answer. They stand for no characters."""
    rejected: "Text | None" = None
    """The other answer of a preference record."""

    def for_calibration(self) -> "Text":
        """Only as much as a calibration reads, so that many can be held."""
        return Text([JudgedIds(ids[: start + LONGEST].copy(), start) for ids, start in self.parts])

    @property
    def ids(self) -> Array:
        """Those that are judged."""
        if len(self.parts) == 1:
            return self.parts[0].ids[self.parts[0].start :]
        return np.concatenate([ids[start:] for ids, start in self.parts])

    def characters(self, tokens: int, tokenizer: BaseTokenizer) -> int | None:
        """How many characters that many of the judged ids stand for."""
        if self.text is None:
            return None
        ids = self.ids
        if self.end_ids:
            is_text = ~np.isin(ids, self.end_ids)
            ids, tokens = ids[is_text], int(is_text[:tokens].sum())
        return characters_in(self.text, ids, tokens, tokenizer)


class TextReader:
    """Reads a record as ids, as a prompt and its answer, as chat, or else as plain text."""

    def __init__(
        self,
        reward: Reward,
        options: TextOptions,
        choice: TokenizerChoice,
        *,
        as_ids: bool,
        template_file: Path | None,
    ) -> None:
        self._options, self._as_ids, self._source = options, as_ids, reward.source
        self.tokenizer = (
            IdsTokenizer(reward.vocab_size or 1 << 32) if as_ids else reward.tokenizer(choice)
        )
        if not as_ids and self.tokenizer.input_kind != "text":
            raise TokenizationError(
                f"The tokenizer of {reward.source} ({self.tokenizer.info()}) does not read text.",
                "Give the ids as numbers, with --ids.",
            )
        self._chat: ChatEncoder | None = None
        card = reward.card
        template = card.chat_template if card else None
        if template_file and not as_ids:
            template = template_for(self.tokenizer.info(), None, template_file)
        if template and not as_ids:
            ends = reward.scorer.end_ids
            self._chat = ChatEncoder(template, self.tokenizer, options.allow_special, ends)
        self._judge = reward.models.judge
        self._needs_template = bool(
            card and card.rows and card.rows.kind == "chat" and not template
        )
        self._stops = self._chat.stops if self._chat else reward.scorer.end_ids
        self._left_out, self._lost_in_prompts = Counter[str](), Counter[str]()

    @property
    def warnings(self) -> list[str]:
        """What the chat template did to the records that have been read."""
        skipped = [f"These are not scored: {what} ({n:,})." for what, n in self._left_out.items()]
        return list(filter(None, [*skipped, losses_sentence(self._lost_in_prompts, "answer")]))

    def read(self, record: Record, name: str) -> Text:
        """Raises for a record that cannot be scored, so that it does not fail its whole lot."""
        text = self._text_of(record, name)
        if self._judge and self._judge.translation:
            try:
                for part in [*text.parts, *(text.rejected.parts if text.rejected else ())]:
                    self._judge.translate(part.ids)
            except TokenizationError as error:
                raise TokenizationError(f"{name}: {error.message}", *error.hints) from error
        return text

    def _text_of(self, record: Record, name: str) -> Text:
        options = self._options
        if self._as_ids:
            return Text([_ids_of(record, name, options, self.tokenizer)])
        is_chat = not record.has(options.text_field) and shape_of(record) is not None
        if options.prompt_field or is_chat:
            return self._answers(record, name)
        text = record.text(options.text_field)
        return Text([JudgedIds(_encode(text, name, options, self.tokenizer))], text)

    def _answers(self, record: Record, name: str) -> Text:
        options = self._options
        if self._needs_template or not (self._chat or options.prompt_field or plain_fields(record)):
            raise InputError(
                f"{name} must be written as chat, and {self._source} holds no chat template.",
                "Give the template with --chat-template FILE, or name the text with --text-field.",
            )
        chosen = conversation_of(record, options)
        text = self._answers_in(chosen, record.place, name)
        if chosen.rejected:
            try:
                other = replace(chosen, messages=chosen.messages[: chosen.start] + chosen.rejected)
                return text._replace(rejected=self._answers_in(other, record.place, name))
            except (InputError, TokenizationError):
                self._left_out["rejected answers that are empty or cannot be encoded"] += 1
        return text

    def _answers_in(self, conversation: Conversation, place: str, name: str) -> Text:
        options = self._options
        # A reward for blocks never saw an answer end, so it gets a stand-in that is cut off again.
        stops, cut = (self._stops, 0) if self._stops else ((-1,), 1)
        encoder = AnswerEncoder(self.tokenizer, self._chat, stops, options, MAX_CHARACTERS)
        answers = encoder.answers(conversation, place)
        if not answers:
            raise InputError(f"{name} has no answer to score ({', '.join(encoder.left_out)}).")
        self._lost_in_prompts.update(encoder.lost_in_prompts)
        self._left_out.update({w: n for w, n in encoder.left_out.items() if w.startswith(LOSSY)})
        text = Text([JudgedIds(a.ids[: len(a.ids) - cut], a.prompt_length) for a in answers])
        written = self.tokenizer.decode(text.ids[~np.isin(text.ids, stops)])
        return Text(text.parts, written, stops)


def _encode(text: str, name: str, options: TextOptions, tokenizer: BaseTokenizer) -> Array:
    _check_length(text, name)
    try:
        parts = [
            np.asarray(tokenizer.encode_checked(part, allow_special=options.allow_special))
            for part in _in_parts(text, tokenizer)
        ]
    except UnknownCharacterError as error:
        line = text.count("\n", 0, max(0, text.find(error.character))) + 1
        count = text.count(error.character)
        raise TokenizationError(
            f"{name}, line {line}: {error.message} It occurs {count:,} time{'s' * (count > 1)}.",
            "A reward model reads only the alphabet that it was trained on; edit the text.",
            *error.hints,
        ) from error
    except TokenizationError as error:
        raise TokenizationError(f"{name}: {error.message}", *error.hints) from error
    ids = parts[0] if len(parts) == 1 else np.concatenate(parts).astype(np.int64)
    return _not_empty(ids, name)


def _in_parts(text: str, tokenizer: BaseTokenizer) -> list[str]:
    """A tokenizer may need hundreds of bytes for each character that it is given at once."""
    if len(text) <= PIECE_CHARACTERS:
        return [text]
    starts = range(0, len(text), PIECE_CHARACTERS)
    parts = (Piece(text[start : start + PIECE_CHARACTERS], not start, Path()) for start in starts)
    return [part for batch in cut_into_batches(parts, tokenizer) for part in batch if part]


def _ids_of(record: Record, name: str, options: TextOptions, tokenizer: BaseTokenizer) -> JudgedIds:
    """A record's list of ids, or the numbers in its text, and any `prompt_length`."""
    is_default = options.text_field == TextOptions.text_field
    keys = map(record.key, (*_ID_FIELDS[: 3 * is_default], options.text_field))
    if (key := next(filter(None, keys), None)) is None:
        record.text(options.text_field)  # raises, and lists the fields that there are
    value = record.fields[key or ""]
    text = value if isinstance(value, str) else json.dumps(value, default=repr)
    _check_length(text, name)
    ids = parse_ids(text, name, tokenizer)
    start = record.fields.get("prompt_length", 0) if key != "prompt_ids" else 0
    if not (str(start).isdecimal() and int(start) <= len(ids)):
        raise InputError(f"{name}: its prompt_length, {start!r:.40}, is not a place in its ids.")
    _not_empty(ids[int(start) :], name)
    return JudgedIds(ids, int(start))


def characters_in(text: str, ids: Array, count: int, tokenizer: BaseTokenizer) -> int:
    """How many whole characters of `text` its first `count` ids stand for."""
    if count in (0, len(ids)):
        return count and len(text)
    return min(len(tokenizer.decode(ids[:count]).rstrip("\ufffd")), len(text))


def pieces(tokenizer: BaseTokenizer, ids: Array) -> list[str]:
    """Each token's text. A character that spans several tokens goes to the last of them."""
    text, ends = tokenizer.decode_with_ends(ids)
    data = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
    starts = np.flatnonzero(data & 0xC0 != 0x80)
    cuts = np.searchsorted(np.append(starts[1:], len(data)), ends, side="right").tolist()
    return [text[start:stop] for start, stop in zip([0, *cuts], cuts, strict=False)]


def _check_length(text: str, name: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"{name} goes past {MAX_CHARACTERS:,} characters, the limit for one text.",
            "Give it as several texts, such as the lines of a JSONL file.",
        )


def _not_empty(ids: Array, name: str) -> Array:
    if not len(ids):
        raise InputError(f"{name} is empty, so it has no score.")
    return ids
