"""`score`: a reward model's scores for a stream of texts, or its figures on a dataset."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from rewardcli.corpus.layout import is_reward_dataset
from rewardcli.corpus.records.reader import Container, read_records
from rewardcli.corpus.records.record import BadRecord, Record, TextOptions
from rewardcli.corpus.records.writer import writing_records
from rewardcli.dataset.reader import open_dataset
from rewardcli.errors import (
    ConfigurationError,
    InputError,
    OutputError,
    RewardDataPrepError,
    TokenizationError,
    TokenizationMismatchError,
)
from rewardcli.files import WORK
from rewardcli.models.runtime import using_threads
from rewardcli.progress import Progress, silent
from rewardcli.reward import texts
from rewardcli.reward.evaluation import Metrics, evaluate, within_budget
from rewardcli.reward.examples import load_examples
from rewardcli.reward.scorer import Assessment
from rewardcli.reward.store import Reward, open_reward
from rewardcli.tokenization.detection import NO_CHOICE, TokenizerChoice
from rewardcli.tokenization.info import TokenizationInfo

STANDARD_INPUT = Path("-")

_LOT_TOKENS, _LOT_TOKENS_WITH_MODELS, _LOT_TEXTS = 1 << 17, 1 << 13, 4096
_MOST_NAMED = 10  # bad records, in the warnings; the results name them all
_MOST_BAD_AT_START = 1000
_FIELD_NAMES = ("score", "reward_score")
_DEFAULT_MAX_TOKENS = 6_000_000


@dataclass(frozen=True, kw_only=True)
class ScoreSettings:
    choice: TokenizerChoice = NO_CHOICE
    reading: TextOptions = field(default_factory=TextOptions)
    as_ids: bool = False
    """Each input is a list of ids, so no tokenizer is needed."""
    chat_template: Path | None = None
    """Takes the place of the one that a reward for chat holds."""
    explain: bool = False
    output: Path | None = None
    """Where to write the input records, each with its score added."""
    min_score: float | None = None
    """Keeps only such texts in `output` or, with no `output`, in the results."""
    overwrite: bool = False
    device: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.min_score is not None and not 0 <= self.min_score <= 1:
            raise ConfigurationError(f"--min-score is {self.min_score}; scores run from 0 to 1.")
        if bool(self.reading.prompt_field) != bool(self.reading.answer_field):
            raise ConfigurationError("--prompt-field and --answer-field must be given together.")
        if self.threads is not None and self.threads < 1:
            raise ConfigurationError(f"--threads is {self.threads}; it must be 1 or more.")


@dataclass(kw_only=True)
class Scored:
    name: str
    score: float | None = None
    """None for a record that could not be scored. `error` then says why."""
    tokens: int = 0
    windows: int = 0
    boundary: int | None = None
    """The likeliest number of natural characters before the text turns. None for ids."""
    boundary_tokens: int | None = None
    pieces: Sequence[str] | None = None
    """When explaining: the text of each token."""
    chances: Sequence[float] | None = None
    """When explaining: the chance that each token is natural. Their mean is the score."""
    error: str | None = None


@dataclass(kw_only=True)
class FileScores:
    name: str
    texts: int = 0
    """How many were scored."""
    skipped: int = 0
    kept: int = 0
    """How many reached --min-score."""
    mean: float | None = None


@dataclass(kw_only=True)
class TextScores:
    block_size: int
    output: Path | None
    files: list[FileScores] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class DatasetScores:
    dataset: Path
    samples: int
    block_size: int
    metrics: Metrics
    warnings: tuple[str, ...]


def dataset_among(paths: Sequence[Path]) -> Path | None:
    """The input that is a reward dataset, finished or not. It must be the only input."""
    found = next(
        (path for path in paths if is_reward_dataset(path) or (path / WORK).is_dir()), None
    )
    if found and len(paths) > 1:
        raise ConfigurationError(f"{found} is a dataset, so it must be the only input.")
    return found


def score_dataset(
    source: Path, data_dir: Path, settings: ScoreSettings, progress: Progress = silent
) -> DatasetScores:
    """The figures that `train` reports, for the validation split of any dataset."""
    if settings.output or settings.min_score is not None or settings.explain:
        raise ConfigurationError(
            f"--output, --min-score and --explain are for texts, and {data_dir} is a dataset.",
            "To score its samples one by one, `export` it and give the file, with --ids.",
        )
    dataset = open_dataset(data_dir)
    split = dataset.split("val")
    with using_threads(settings.threads):
        reward = open_reward(source, settings.device, split.samples * split.block_size)
        card = reward.card
        most = card.max_tokens if card else _DEFAULT_MAX_TOKENS
        val = load_examples([dataset], "val", most)
        _check_ids(reward, data_dir, dataset.tokenization, val.largest_id)
        has_train = "train" in dataset.splits and dataset.split("train").samples
        guess = (load_examples([dataset], "train", most) if has_train else val).labels.mean()
        val = within_budget(val, reward.models.judge, card.judge_tokens if card else None)
        metrics = evaluate(reward.scorer, val, progress).metrics(guess)
    warnings = list(reward.warnings)
    if val.block_size != reward.scorer.block_size:
        warnings.append(
            f"The samples have {val.block_size:,} tokens, and the reward was trained on "
            f"{reward.scorer.block_size:,}, so these figures are not comparable with its own."
        )
    return DatasetScores(
        dataset=data_dir,
        samples=len(val.samples),
        block_size=val.block_size,
        metrics=metrics,
        warnings=tuple(warnings),
    )


def _check_ids(reward: Reward, data_dir: Path, info: TokenizationInfo | None, largest: int) -> None:
    ours, size = reward.tokenization, reward.vocab_size
    difference = ours.difference(info) if ours and info else None
    if size and largest >= size:
        difference = f"the dataset holds id {largest:,}, and the reward knows {size:,} ids"
    if difference:
        raise TokenizationMismatchError(
            f"{reward.source} and {data_dir} use different tokenizers: {difference}.",
            "To score the samples as text, `export` the dataset and give the file.",
        )


def score_texts(
    source: Path,
    paths: Sequence[Path],
    stdin: IO[bytes],
    settings: ScoreSettings,
    on_scored: Callable[[list[Scored]], None],
    progress: Progress = silent,
) -> TextScores:
    """Hands the results to `on_scored` in input order, a few thousand at a time."""
    if (output := settings.output) and output.is_file() and not settings.overwrite:
        raise OutputError(f"{output} already exists.", "Add --overwrite, or choose another name.")
    files, warnings = texts.files_of(paths)
    sizes = [0 if path == STANDARD_INPUT else path.stat().st_size for path in files]
    with ExitStack() as stack:
        write = stack.enter_context(writing_records(output)) if output else None
        stack.enter_context(using_threads(settings.threads))
        progress("Loading", 0, 0)
        # A pipe's length is not known, and is taken to be large.
        reward = open_reward(source, settings.device, sum(size or 1e4 for size in sizes) / 4)
        run = _Run(reward, settings, on_scored, write, progress)
        run.result.warnings += [*reward.warnings, *warnings]
        run.result.notes += reward.models.notes
        for i, path in enumerate(files):
            run.score_file(
                stdin if path == STANDARD_INPUT else path, sum(sizes[:i]), sum(sizes[i + 1 :])
            )
        return run.finish()


@dataclass
class _Item:
    """A record on its way through."""

    result: Scored
    file: FileScores
    fields: dict[str, Any] | None = None
    text: texts.Text | None = None


class _Run:
    """Gathers records into lots, scores each lot, and passes the results on."""

    def __init__(
        self,
        reward: Reward,
        settings: ScoreSettings,
        on_scored: Callable[[list[Scored]], None],
        write: Callable[[list[dict[str, Any]]], None] | None,
        progress: Progress,
    ) -> None:
        self._scorer, self._settings = reward.scorer, settings
        self._reader = texts.TextReader(
            reward,
            settings.reading,
            settings.choice,
            as_ids=settings.as_ids,
            template_file=settings.chat_template,
        )
        self._on_scored, self._write, self._progress = on_scored, write, progress
        self._passes = 1 + bool(reward.models.base) + bool(reward.models.judge)
        self._tasks: dict[str, int] = {}
        self._lot_tokens = _LOT_TOKENS if self._passes == 1 else _LOT_TOKENS_WITH_MODELS
        self._lot: list[_Item] = []
        self._waiting_tokens = self._done = self._read = self._total = 0
        self._errors: list[RewardDataPrepError] = []
        self._bad = self._good = 0
        self._score_field: str | None = None
        self._shortest, self._longest = np.inf, 0
        self.result = TextScores(block_size=reward.scorer.block_size, output=settings.output)

    def score_file(self, origin: Path | IO[bytes], bytes_before: int, bytes_after: int) -> None:
        settings = self._settings
        reading = settings.reading
        names = filter(None, [reading.prompt_field or reading.text_field, reading.answer_field])
        wanted = [] if settings.output or settings.as_ids else list(names)
        with read_records(origin, settings.reading, wanted=wanted) as records:
            self.result.warnings += records.warnings
            self.result.files.append(file := FileScores(name=records.name))
            self._total = bytes_before + records.size + bytes_after if records.size else 0
            is_whole, is_empty = records.container is Container.TEXT, True
            for record in records:
                name = records.name if is_whole else f"{records.name}:{record.number}"
                self._read, is_empty = bytes_before + records.bytes_read, False
                self._add(_Item(Scored(name=name), file), record)
            if is_empty:  # it still takes a place, so that later scores do not shift
                error = InputError(f"{records.name} is empty, so it has no score.")
                self._add(_Item(Scored(name=records.name), file), BadRecord(error, 1))

    def _add(self, item: _Item, record: Record | BadRecord) -> None:
        try:
            if isinstance(record, BadRecord):
                raise record.error
            item.text = self._reader.read(record, item.result.name)
            item.fields = record.fields if self._write else None
            self._good += 1
            self._waiting_tokens += sum(len(passage.ids) for passage in item.text.passages)
        except (InputError, TokenizationError) as error:
            item.result.error = error.message
            item.file.skipped += 1
            self._bad += 1
            self._errors += [error] if self._bad <= _MOST_NAMED else []
            if not self._good and self._bad >= _MOST_BAD_AT_START:  # a wrong flag, most likely
                raise self._errors[0] from None
        self._lot.append(item)
        if self._waiting_tokens >= self._lot_tokens or len(self._lot) >= _LOT_TEXTS:
            self._score_lot()

    def _score_lot(self) -> None:
        lot, self._lot, self._waiting_tokens = self._lot, [], 0
        good = [(item, item.text) for item in lot if item.text]
        passages = [passage for _, text in good for passage in text.passages]
        assessed = iter(
            self._scorer.assess(
                [p.ids for p in passages], [p.start for p in passages], self._advance
            )
        )
        self._done, least, tokenizer = (
            self._read,
            self._settings.min_score or 0,
            self._reader.tokenizer,
        )
        for item, text in good:
            chances, boundary = _joined([next(assessed) for _ in text.passages])
            result, file, ids, count = item.result, item.file, text.ids, len(chances)
            result.score = score = float(chances.sum()) / count
            result.tokens, result.boundary_tokens = count, boundary
            result.windows = -(-count // self._scorer.block_size)
            if text.text is not None:
                result.boundary = texts.characters_in(text.text, ids, boundary, tokenizer)
            if self._settings.explain:
                result.pieces, result.chances = texts.pieces(tokenizer, ids), chances.tolist()
            file.texts += 1
            file.kept += score >= least
            file.mean = (file.mean or 0) + (score - (file.mean or 0)) / file.texts
            self._shortest, self._longest = min(self._shortest, count), max(self._longest, count)
        kept = [item for item, _ in good if (item.result.score or 0) >= least]
        if self._write:
            self._write([self._with_score(item) for item in kept])
        self._on_scored([item.result for item in (kept if least and not self._write else lot)])

    def _advance(self, task: str, done: int, total: int, unit: str = "", /) -> None:
        """One bar for the whole input. The passes over a lot share the lot's bytes."""
        number = self._tasks.setdefault(task, len(self._tasks))
        share = min(1.0, (number + done / max(total, 1)) / self._passes)
        place = self._done + int((self._read - self._done) * share)
        self._progress("Scoring", place, self._total, "bytes")

    def _with_score(self, item: _Item) -> dict[str, Any]:
        fields = item.fields or {}
        if self._score_field is None:
            self._score_field = next((n for n in _FIELD_NAMES if n not in fields), None)
            if self._score_field != _FIELD_NAMES[0]:
                self.result.notes.append(
                    f"The records already have a score, so ours is in {self._score_field!r}."
                )
        if self._score_field is None or self._score_field in fields:
            raise InputError(
                f"{item.result.name} already has a field called "
                f"{self._score_field or _FIELD_NAMES[-1]!r}, which the score would replace.",
                "Rename that field.",
            )
        return fields | {self._score_field: item.result.score}

    def finish(self) -> TextScores:
        if not self._good:
            raise self._errors[0]
        self._score_lot()
        result, size = self.result, self._scorer.block_size
        result.warnings += [f"Skipped: {error.message}" for error in self._errors]
        if self._bad:
            more = f" The first {_MOST_NAMED} are named above." * (self._bad > _MOST_NAMED)
            total = self._bad + self._good
            result.warnings.append(f"{self._bad:,} of {total:,} texts could not be scored.{more}")
        if self._longest > size:
            result.notes.append(
                f"Texts over {size:,} tokens are scored in equal windows of at most that many."
            )
        if self._shortest < min(size, 64) / 2:
            result.notes.append("Short texts give little evidence; compare texts of like length.")
        return result


def _joined(answers: list[Assessment]) -> Assessment:
    """A conversation's answers as one text, which turns where the first of them does."""
    if len(answers) == 1:
        return answers[0]
    boundary = 0
    for chances, natural in answers:
        boundary += natural
        if natural < len(chances):
            break
    return Assessment(np.concatenate([answer.chances for answer in answers]), boundary)
