"""Scores a stream of texts, a lot at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from rewardcli.corpus.records.record import BadRecord, Record
from rewardcli.corpus.records.writer import RecordWriter, writing_records
from rewardcli.errors import (
    InputError,
    RewardDataPrepError,
    TokenizationError,
)
from rewardcli.models.runtime import using_threads
from rewardcli.options import TokenizerOptions
from rewardcli.reward.store import open_reward
from rewardcli.services.arguments import ScoreOptions
from rewardcli.services.score import encoding
from rewardcli.services.score.inputs import STANDARD_INPUT, InputFiles, NamedRecords
from rewardcli.services.score.labels import MEANINGS, USUAL_RATE, Agreement, Tally, label_of
from rewardcli.services.score.loaded import Scored, TextScorer, check_rate

_LOT_TOKENS, _LOT_TOKENS_WITH_MODELS, _LOT_TEXTS = 1 << 17, 1 << 13, 4096
_LOT_BYTES = 1 << 25  # records may hold large fields beside their texts
_MOST_NAMED = 10  # bad records, in the warnings; the results name them all
_MOST_BAD_AT_START = 1000
_TAIL, _FEWEST_FOR_SHIFT = 0.1, 20


def unused(options: ScoreOptions, *, on_dataset: bool) -> list[str]:
    """A warning for each flag that was given and has no effect."""
    for_text = ["prompt_field", "answer_field", "chat_template", "allow_special"]
    for_text += [one.name for one in fields(TokenizerOptions)]
    idle = {
        "on a dataset": ["ids", "text_field", "encoding", *for_text] * on_dataset,
        "with --ids": for_text * (options.ids and not on_dataset),
        "without --output": ["overwrite"] * (not options.output),
    }
    return [
        f"{options.flag_of(name)} has no effect {when}."
        for when, names in idle.items()
        for name in names
        if name in options.changed()
    ]


@dataclass(kw_only=True)
class FileScores:
    name: str
    texts: int = 0
    """How many were scored."""
    skipped: int = 0
    kept: int = 0
    """How many passed the filter."""
    mean: float | None = None


@dataclass(kw_only=True)
class TextScores(Agreement):
    block_size: int
    output: Path | None
    files: list[FileScores] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def score_texts(
    options: ScoreOptions, paths: Sequence[Path], on_scored: Callable[[list[Scored]], None]
) -> TextScores:
    """Hands the results to `on_scored` in input order, a few thousand at a time."""
    source, output, has_labels = Path(options.reward), options.output, bool(options.label_field)
    files = InputFiles(paths, options, reads_all=bool(output) or has_labels)
    natural = InputFiles(
        [Path(options.calibrate)] if options.calibrate else [], options, has_labels
    )
    with ExitStack() as stack:
        writer = None
        if output:
            texts = [files.stdin if p == STANDARD_INPUT else p for p in files.paths + natural.paths]
            reads = [source, options.chat_template, options.meta_path, options.tokenizer_path]
            writer = stack.enter_context(
                writing_records(Path(output), reads=[*texts, *reads], overwrite=options.overwrite)
            )
        stack.enter_context(using_threads(options.threads))
        options.progress("Loading", 0, 0)
        # A pipe's length is not known, and is taken to be large.
        tokens = sum(size or 1e4 for size in files.sizes + natural.sizes) / 4
        use = "filter texts" if options.filters else None
        reward = open_reward(source, options.device, tokens, options.precision, to=use)
        scorer = TextScorer(reward, options)
        if options.calibrate:
            scorer.calibrate_on(natural, options.label_field, options.false_positive_rate)
        elif options.false_positive_rate:
            stored = scorer.need_calibration("--false-positive-rate")
            check_rate(options.false_positive_rate, stored.texts)
        run = _Run(scorer, files, options, on_scored, writer)
        for name, records in files:
            run.score_file(name, records)
        result = run.finish()
    result.notes += writer.notes if writer else []
    return result


@dataclass
class _Item:
    """A record on its way through."""

    result: Scored
    file: FileScores
    fields: Mapping[str, Any] | None = None
    text: encoding.Text | None = None
    is_natural: bool | None = None
    """What its label says."""


class _Run:
    """Gathers records into lots, scores each lot, and passes the results on."""

    def __init__(
        self,
        scorer: TextScorer,
        files: InputFiles,
        options: ScoreOptions,
        on_scored: Callable[[list[Scored]], None],
        writer: RecordWriter | None,
    ) -> None:
        self._scorer, self._files, self._options = scorer, files, options
        self._reward = reward = scorer.reward
        self._reader, self._tally = scorer.reader(options.ids), Tally()
        self._labels: Counter[bool | str] = Counter()
        self._tails: Counter[bool] = Counter()
        self._on_scored, self._writer, self._progress = on_scored, writer, options.progress
        self._passes = 1 + bool(reward.models.base) + bool(reward.models.judge)
        self._tasks: dict[str, int] = {}
        self._lot_tokens = _LOT_TOKENS if self._passes == 1 else _LOT_TOKENS_WITH_MODELS
        self._lot: list[_Item] = []
        self._waiting_tokens = self._done = 0
        self._errors: list[RewardDataPrepError] = []
        self._bad = self._good = self._prompted = 0
        self._shortest, self._longest = np.inf, 0
        self.result = TextScores(
            block_size=reward.scorer.block_size,
            output=Path(options.output) if options.output else None,
        )

    def score_file(self, file_name: str, records: NamedRecords) -> None:
        self.result.files.append(file := FileScores(name=file_name))
        for name, record in records:
            self._add(_Item(Scored(name=name), file), record)

    def _add(self, item: _Item, record: Record | BadRecord) -> None:
        try:
            if isinstance(record, BadRecord):
                raise record.error
            item.fields = record.fields if self._writer else None
            item.text = self._reader.read(record, item.result.name)
            if self._options.label_field:
                self._labels[label := label_of(record, self._options.label_field)] += 1
                item.is_natural = label if isinstance(label, bool) else None
            self._good += 1
            self._prompted += item.text.parts[0].start > 0
            self._waiting_tokens += sum(len(part.ids) for part in item.text.parts)
        except (InputError, TokenizationError) as error:
            item.result.error = error.message
            item.file.skipped += 1
            self._bad += 1
            self._errors += [error] if self._bad <= _MOST_NAMED else []
            if not self._good and self._bad >= _MOST_BAD_AT_START:  # a wrong flag, most likely
                raise self._errors[0] from None
        self._lot.append(item)
        if (
            self._waiting_tokens >= self._lot_tokens
            or len(self._lot) >= _LOT_TEXTS
            or (self._writer and self._files.bytes_read - self._done >= _LOT_BYTES)
        ):
            self._score_lot()

    def _score_lot(self) -> None:
        options = self._options
        if options.filters and self._good and (fault := self._unprompted()):
            raise InputError(f"{fault[0]}, so it cannot filter them.", fault[1])
        if self._labels and not (self._labels[True] or self._labels[False]):
            raise InputError(
                f"No record has a label that we understand. {self._odd_labels()}", MEANINGS
            )
        lot, self._lot, self._waiting_tokens = self._lot, [], 0
        good = [(item.result, item.text) for item in lot if item.text]
        self._scorer.fill_in(good, self._advance, options.explain)
        self._done = self._files.bytes_read
        for item in lot:
            self._count(item)
        if self._writer:
            items = [item for item in lot if item.fields is not None]
            self._writer.write(
                [item.fields or {} for item in items],
                [item.result.score for item in items],
                [self._is_kept(item.result) for item in items],
            )
        self._on_scored([i.result for i in lot if self._writer or self._is_kept(i.result)])

    def _is_kept(self, result: Scored) -> bool:
        """Only a filter drops a record that could not be scored."""
        if result.score is None:
            return not self._options.filters
        is_usual = (result.percentile or 1) > (self._options.false_positive_rate or 0)
        return is_usual and result.score >= (self._options.min_score or 0)

    def _count(self, item: _Item) -> None:
        result, file, score = item.result, item.file, item.result.score
        if score is None or item.text is None:
            return
        file.texts += 1
        file.kept += self._is_kept(result)
        file.mean = (file.mean or 0) + (score - (file.mean or 0)) / file.texts
        self._shortest = min(self._shortest, result.tokens)
        self._longest = max(self._longest, result.tokens)
        if result.percentile and not _TAIL < result.percentile <= 1 - _TAIL:
            self._tails[result.percentile > 0.5] += 1
        if item.is_natural is not None:
            self._tally.add_text(item.is_natural, result.percentile or score, result.tokens)
        if item.text.rejected and result.rejected_score is not None:
            extra = result.tokens - len(item.text.rejected.ids)
            self._tally.add_pair(score - result.rejected_score, extra)

    def _advance(self, task: str, done: int, total: int, unit: str = "", /) -> None:
        """One bar for the whole input. The passes over a lot share the lot's bytes."""
        number = self._tasks.setdefault(task, len(self._tasks))
        share = min(1.0, (number + done / max(total, 1)) / self._passes)
        place = self._done + int((self._files.bytes_read - self._done) * share)
        self._progress("Scoring", place, self._files.total_bytes, "bytes")

    def finish(self) -> TextScores:
        if not self._good:
            raise self._errors[0]
        self._score_lot()
        result, size = self.result, self.result.block_size
        self._tally.report(result, self._options.false_positive_rate or USUAL_RATE)
        result.warnings += [*self._scorer.warnings, *self._label_faults(), *self._shift()]
        result.warnings += [*self._reward.warnings, *self._misuses(), *self._files.warnings]
        result.warnings += self._reader.warnings
        result.notes += self._reward.models.notes
        result.warnings += [f"Skipped: {error.message}" for error in self._errors]
        if self._bad:
            more = f" The first {_MOST_NAMED} are named above." * (self._bad > _MOST_NAMED)
            total = self._bad + self._good
            count = f"{self._bad:,} of {total:,} texts could not be scored.{more}"
            hints = dict.fromkeys(hint for error in self._errors for hint in error.hints[:1])
            result.warnings.append(" ".join([count, *hints]))
        if self._longest > size:
            result.notes.append(
                f"Texts over {size:,} tokens are scored in equal windows of at most that many."
            )
        if self._shortest < min(size, 64) / 2:
            result.notes.append("Short texts give little evidence; compare texts of like length.")
        return result

    def _odd_labels(self) -> str:
        odd = [
            f"{label} ({n:,})" for label, n in self._labels.most_common() if isinstance(label, str)
        ]
        return f"In {self._options.label_field!r}, they have: {', '.join(odd[:5])}." * bool(odd)

    def _label_faults(self) -> Iterator[str]:
        result = self.result
        if odd := self._odd_labels():
            yield f"Some records are left out of the figures for their labels. {odd} {MEANINGS}"
        if self._labels and result.auroc is None:
            yield "There is no AUROC, because it needs both natural texts and others."
        elif self._labels and result.intervals["auroc"][1] < 0.5:
            yield f"The reward prefers the texts that are labelled as not natural. {MEANINGS}"

    def _shift(self) -> Iterator[str]:
        """A tenth of natural texts lie in each tail, so half in one is no accident."""
        is_high, count = max(self._tails.items(), key=lambda item: item[1], default=(False, 0))
        if self._good >= _FEWEST_FOR_SHIFT and 2 * count > self._good and not self._labels:
            share, other = f"{count / self._good:.0%}", "" if is_high else "not natural, or "
            yield (
                f"This input lies far from the calibration text: {share} of it is in that text's "
                f"{'highest' if is_high else 'lowest'} tenth. It is {other}of another kind. For "
                "another kind, give natural examples of it with --calibrate."
            )

    def _misuses(self) -> Iterator[str]:
        options = self._options
        yield from unused(options, on_dataset=False)
        if self._prompted:
            return
        if options.chat_template and not options.ids:
            yield "--chat-template has no effect, because no record was read as chat."
        if fault := self._unprompted():
            yield f"{fault[0]}, so the scores may mislead. {fault[1]}"

    def _unprompted(self) -> tuple[str, str] | None:
        """The fault and its fix, if a reward for answers has been given no prompt so far."""
        card, as_ids = self._reward.card, self._options.ids
        if self._prompted or not (card and card.rows and card.rows.kind != "documents"):
            return None
        how = "a prompt_length field" if as_ids else "--prompt-field and --answer-field"
        return (
            f"{self._reward.source} was trained on answers that follow a prompt, and no text "
            "here has one",
            f"Mark the prompts with {how}.",
        )
