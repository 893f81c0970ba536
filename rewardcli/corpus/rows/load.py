"""`load_rows`: from a corpus to each split's documents or answers, as rows of at most N ids."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from rewardcli.corpus.layout import Corpus, TextCorpus
from rewardcli.corpus.load import (
    LoadedCorpus,
    ModelToFit,
    Reading,
    detect_tokenizer,
    load_corpus,
    text_tokenizer,
)
from rewardcli.corpus.records.chat import plain_fields
from rewardcli.corpus.records.conversation import LOSSY
from rewardcli.corpus.records.outline import outline_of
from rewardcli.corpus.records.record import listed
from rewardcli.corpus.rows import answers, documents
from rewardcli.corpus.rows.index import RowIndex, SplitRows, covering_length
from rewardcli.errors import InputError, TokenizationError
from rewardcli.heldout import find_copies, find_leaks
from rewardcli.options import MODEL_TEMPLATE, NO_TEMPLATE
from rewardcli.progress import Progress, silent
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.chat import ChatEncoder, losses_sentence
from rewardcli.tokenization.chat_template import ChatTemplate, template_for
from rewardcli.tokenization.detection import Detection
from rewardcli.tokenization.registry import option_names

RowKind = Literal["documents", "answers", "chat"]

_COPIES = "validation rows that the training split also has"
_TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_SHARED_PROMPTS = "validation rows whose prompt the training split also has"


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    longest: int
    """The longest row that the model can take."""
    block_size: int | None = None
    """None: the shortest that covers 95% of the documents or answers."""
    per_document: bool = False
    chat_template: str | None = None
    """A file, "model" or "none". None: the model's, if the records call for one."""
    splits_by_prompt: bool = True
    """False resumes a run of release 0.2, which cut by position and left out only whole copies."""
    end_ids: tuple[int, ...] = ()
    """The end ids that an unfinished run began with. They replace the model's."""


@dataclass(frozen=True, kw_only=True)
class LoadedRows:
    kind: RowKind
    splits: dict[str, SplitRows]
    detection: Detection
    left_out: dict[str, int]
    """How many things gave no row, by a phrase that names them."""
    too_long: int
    """How many documents take several rows, or how many answers are cut short."""
    leaked: int = 0
    """How many of `left_out` are validation rows that the training split also has."""
    template: ChatTemplate | None = None
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def load_rows(
    corpus: Corpus,
    options: Reading,
    rows: RowOptions,
    model: ModelToFit | None = None,
    progress: Progress = silent,
) -> LoadedRows | None:
    """None if neither the options nor the records ask for rows, so that the corpus gives blocks."""
    if rows.per_document:
        loaded = _load_documents(corpus, options, rows, model, progress)
    elif options.text.prompt_field or _is_chat(corpus, options, rows):
        loaded = _load_answers(corpus, options, rows, model, progress)
    else:
        return None
    for name, split in loaded.splits.items():
        if not len(split.index):
            raise _no_rows(name, corpus, loaded)
    train, val = loaded.splits["train"], loaded.splits["val"]
    if rows.splits_by_prompt:
        leaks = find_leaks(val.text(), train.text(), progress)
    elif (leaks := find_copies(val.text(), train.text())).is_leaked.all():
        leaks = replace(leaks, is_leaked=~leaks.is_leaked)
    left_out, warnings = Counter(loaded.left_out), loaded.warnings
    if leaks.is_leaked.all():
        fault = (
            f"The training split of {corpus} also has the prompt or the text of every validation "
            "row, so nothing is held out."
        )
        if corpus.val:
            raise InputError(fault, unleak_hint(corpus))
        warnings += (f"{fault} The validation split is empty. {unleak_hint(corpus)}",)
    val = val.select(~leaks.is_leaked)
    left_out[_SHARED_PROMPTS] = leaks.shared_prompts
    left_out[_COPIES] = leaks.count - leaks.shared_prompts
    if left_out := +left_out:
        warnings += (_left_out_sentence(left_out),)
    splits = {"train": train, "val": val}
    return replace(
        loaded, splits=splits, left_out=dict(left_out), leaked=leaks.count, warnings=warnings
    )


def unleak_hint(corpus: Corpus) -> str:
    if corpus.val:
        return (
            "Give validation files of new text, or give only training files, which are then split."
        )
    return "Remove the repeated text. A folder may hold one file twice, as a.txt and a.txt.gz."


def _left_out_sentence(left_out: Mapping[str, int]) -> str:
    counts = "; ".join(f"{what} ({count:,})" for what, count in left_out.items() if count)
    return f"These are left out: {counts}." if counts else ""


def _no_rows(split: str, corpus: Corpus, loaded: LoadedRows) -> InputError:
    hints = ["Each split needs at least one document or answer. Give more data."]
    if loaded.left_out.get(answers.LONG_PROMPT):
        hints = ["Raise --block-size, if the model's context allows it."]
    elif any(what.startswith(LOSSY) for what in loaded.left_out):
        hints = ["Give a template that writes that text with --chat-template FILE, or remove it."]
    elif loaded.kind == "documents" and isinstance(corpus, TextCorpus):
        hints.append("A text file is one document, unless --allow-special reads its end markers.")
    message = f"The {split} split of {corpus} gives no rows. {_left_out_sentence(loaded.left_out)}"
    return InputError(message.strip(), *hints)


def _is_chat(corpus: Corpus, options: Reading, rows: RowOptions) -> bool:
    """Records that have the text field are text, unless a template is asked for."""
    if rows.chat_template not in (None, NO_TEMPLATE):
        return True
    if not isinstance(corpus, TextCorpus):
        return False
    outline = outline_of(corpus.train[0], options.text)
    return outline.is_chat and options.text.text_field == "text"


def _load_documents(
    corpus: Corpus,
    options: Reading,
    rows: RowOptions,
    model: ModelToFit | None,
    progress: Progress,
) -> LoadedRows:
    detection = None
    if is_text := isinstance(corpus, TextCorpus):  # refuse now, because encoding may take minutes
        detection = _for_plain_text(detect_tokenizer(corpus, options, model), options, rows, model)
        _end_of_text(text_tokenizer(detection))
    options = replace(options, whole_documents=True)
    loaded = load_corpus(corpus, options, model, progress, detection=detection)
    stops = _stops(_end_of_documents(loaded), loaded.tokenizer, rows, model)

    left_out: Counter[str] = Counter()
    tokens = loaded.splits
    if is_text or corpus.val:
        found = {}
        for split, other in (("train", "val"), ("val", "train")):
            # Unless the other split begins at an edge, it may hold the rest of this one's tail.
            keep_tail = bool(np.isin(tokens[other].read(0, 1), stops).any())
            found[split] = documents.documents_of(tokens[split], stops, left_out, keep_tail)
    else:
        cut, whole = len(tokens["train"]), tokens["train"].joined(tokens["val"])
        train, val = documents.parted(documents.documents_of(whole, stops, left_out), cut)
        cut = int(val.read(0, 1)["offset"][0]) if len(val) else len(whole)
        tokens = {"train": whole.part(0, cut), "val": whole.part(cut, len(whole))}
        found = {"train": train, "val": val.shifted(-cut)}
    if not any(map(len, found.values())):
        raise InputError(
            f"{corpus} has no document that ends with the end-of-text id, {stops[0]}.",
            "Give the records that the ids were made from, or leave out --per-document.",
        )

    size = rows.block_size or covering_length(found.values(), rows.longest)
    splits = {}
    for split, index in found.items():
        places = documents.rows_of(index, size, left_out)
        places = documents.without_open_end(places, tokens[split], size, stops, left_out)
        splits[split] = SplitRows(tokens[split], RowIndex(places), size, stops)
    return LoadedRows(
        kind="documents",
        splits=splits,
        detection=loaded.detection,
        left_out=left_out,
        too_long=_count_longer(list(found.values()), size + 1),
        warnings=loaded.warnings,
        notes=loaded.notes,
    )


def _model_ends(rows: RowOptions, model: ModelToFit | None) -> tuple[int, ...]:
    return rows.end_ids or (model.evidence.model_end_ids if model else ())


def _stops(
    end_of_text: int, tokenizer: BaseTokenizer, rows: RowOptions, model: ModelToFit | None
) -> tuple[int, ...]:
    return tuple(dict.fromkeys([end_of_text, *tokenizer.markers_among(_model_ends(rows, model))]))


def _for_plain_text(
    detection: Detection, options: Reading, rows: RowOptions, model: ModelToFit | None
) -> Detection:
    """Ends plain text with the end-of-text token, where a chat model's EOS is its end of turn."""
    tokenizer, info = text_tokenizer(detection), detection.info
    named = info.options.get("end_of_text")
    if not isinstance(named, str) or named in _TEXT_ENDS or "end_of_text" in options.choice.options:
        return detection
    ends = [tokenizer.decode([i]) for i in tokenizer.markers_among(_model_ends(rows, model))]
    end = next((marker for marker in ends if marker in _TEXT_ENDS), named)
    return replace(detection, info=replace(info, options={**info.options, "end_of_text": end}))


def _end_of_documents(loaded: LoadedCorpus) -> int:
    """Where the tokenizer names no end-of-text id, an index of documents may show it."""
    shared = None
    if loaded.tokenizer.end_of_text is None:
        shared = documents.shared_last_id(loaded.splits["train"].joined(loaded.splits["val"]))
    return _end_of_text(loaded.tokenizer) if shared is None else shared


def _end_of_text(tokenizer: BaseTokenizer) -> int:
    if tokenizer.end_of_text is not None:
        return tokenizer.end_of_text
    value = "TOKEN" if tokenizer.input_kind == "text" else "ID"
    raise TokenizationError(
        f"The {tokenizer.name} tokenizer has no end-of-text id, so the model could not end a row.",
        f"Name one with --tokenization {tokenizer.name} --tokenizer-option end_of_text={value}."
        if "end_of_text" in option_names(tokenizer.name)
        else "Use a model whose tokenizer has one, or make blocks, which need none.",
    )


def _load_answers(
    corpus: Corpus,
    options: Reading,
    rows: RowOptions,
    model: ModelToFit | None,
    progress: Progress,
) -> LoadedRows:
    if not isinstance(corpus, TextCorpus):
        raise InputError(
            f"{corpus} holds token ids, which do not say where a prompt ends.",
            "Give the records with --data, or use --per-document.",
        )
    detection = detect_tokenizer(corpus, options, model)
    tokenizer, text = text_tokenizer(detection), options.text
    template = None
    if (choice := rows.chat_template or MODEL_TEMPLATE) != NO_TEMPLATE:
        file = None if choice == MODEL_TEMPLATE else Path(choice)
        template = template_for(detection.info, model.name if model else None, file)
    if template is None and (rows.chat_template == MODEL_TEMPLATE or not text.prompt_field):
        raise _no_template(corpus, options, rows, model)
    chat = None
    if template:
        chat = ChatEncoder(template, tokenizer, text.allow_special, _model_ends(rows, model))
        stops = rows.end_ids or chat.stops
    else:
        if (plain := _for_plain_text(detection, options, rows, model)) != detection:
            detection, tokenizer = plain, text_tokenizer(plain)
        stops = _stops(_end_of_text(tokenizer), tokenizer, rows, model)

    encoder = answers.AnswerEncoder(tokenizer, chat, stops, text, rows.block_size or rows.longest)
    whole, left_out = (
        encoder.encode(corpus, options.train_split, rows.splits_by_prompt, progress),
        encoder.left_out,
    )
    indexes = [split.index for split in whole.values()]
    size = rows.block_size or covering_length(indexes, rows.longest)
    splits = {
        name: replace(
            split, index=RowIndex(answers.rows_of(split.index, size, left_out)), block_size=size
        )
        for name, split in whole.items()
    }
    notes = []
    if unused := outline_of(corpus.train[0], text).unused_fields(text):
        notes.append(f"These fields are not used: {listed(unused)}.")
    losses = losses_sentence(encoder.lost_in_prompts, "row")
    if chat and chat.marker_seen:
        notes.append(
            f"A message holds {chat.marker_seen}, which is encoded as ordinary text. "
            "--allow-special makes it the special id."
        )
    return LoadedRows(
        kind="chat" if chat else "answers",
        splits=splits,
        detection=detection,
        left_out=left_out,
        too_long=_count_longer(indexes, size),
        template=template,
        warnings=tuple(filter(None, [*encoder.warnings, losses, detection.fit_warning])),
        notes=tuple(notes),
    )


def _no_template(
    corpus: Corpus, options: Reading, rows: RowOptions, model: ModelToFit | None
) -> InputError:
    outline = outline_of(corpus.train[0], options.text)
    hints = ["Use the model's instruct version, or give a template with --chat-template FILE."]
    if names := outline.first and plain_fields(outline.first[0]):
        prompt, answer = names
        hints.append(
            f"Or read only those two fields, as plain text: --prompt-field {prompt} "
            f"--answer-field {answer}"
        )
    lack = f"{model.name if model else 'the tokenizer'} has no chat template"
    if rows.chat_template == NO_TEMPLATE:
        lack = f"--chat-template is {NO_TEMPLATE}"
    return InputError(f"{corpus} is read as chat, but {lack}.", *hints)


def _count_longer(indexes: Sequence[RowIndex], size: int) -> int:
    batches = (places for index in indexes for places in index.batches())
    return sum(
        int(np.count_nonzero((places["length"] > size) & (places["prompt"] < size)))
        for places in batches
    )
