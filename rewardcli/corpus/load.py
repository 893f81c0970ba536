"""`load_corpus`: from text or token files to checked training and validation ids."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from rewardcli.corpus.encode import encode_corpus
from rewardcli.corpus.formats import open_shard
from rewardcli.corpus.layout import Corpus, TextCorpus
from rewardcli.corpus.records.record import TextOptions
from rewardcli.corpus.records.source import refuse_pipe
from rewardcli.corpus.scan import (
    range_fault,
    same_ids,
    scan,
    spread,
    spread_of_first_ids,
    start_warning,
    tail_fault,
    width_fault,
)
from rewardcli.corpus.shard import DocumentIndex, Offsets, Shard, TokenSequence
from rewardcli.errors import BinaryFileError, TokenizationError, command
from rewardcli.progress import Progress, silent
from rewardcli.tokenization.base import BaseTokenizer, id_dtype
from rewardcli.tokenization.detection import (
    NO_CHOICE,
    Detection,
    Evidence,
    IdSpread,
    TokenizerChoice,
    claims_of_metadata,
    weigh,
)
from rewardcli.tokenization.fit import check_fit
from rewardcli.tokenization.meta import Claim
from rewardcli.tokenization.registry import block_alignment_of, restore

COPIED_SPLIT = "The validation ids are a copy of the training ids, so validation will mean nothing."


@dataclass(frozen=True, kw_only=True)
class Reading:
    choice: TokenizerChoice = NO_CHOICE
    """The tokenizer flags."""
    text: TextOptions = field(default_factory=TextOptions)
    dtype: str | None = None
    """The id type of token files that record none."""
    train_split: float = 0.9
    """The share for training, where the files do not name their splits."""
    whole_documents: bool = False
    """Whether to move the cut between the splits of text to the edge of a document."""


@dataclass(frozen=True)
class ModelToFit:
    """A model that will read the ids. It helps to detect the tokenizer, and must fit it."""

    name: str
    evidence: Evidence


@dataclass(frozen=True, kw_only=True)
class LoadedCorpus:
    splits: dict[str, TokenSequence]
    """The ids of "train" and "val". They stay on disk, and are read in pieces."""
    detection: Detection
    id_spread: IdSpread | None = None
    """What the scan of token files found. Text is not scanned."""
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @cached_property
    def tokenizer(self) -> BaseTokenizer:
        """It is built on first use, because work on ids alone must not need a download."""
        return restore(self.detection.info)

    @property
    def block_alignment(self) -> int:
        return block_alignment_of(self.detection.info)

    def document_ends(self, split: str) -> Iterator[Offsets] | None:
        """Where each document of a split ends, in batches; None if nothing marks the edges.

        An end is the offset just past the document and its end-of-text id, so the last one is
        the length of the split. A document that `train_split` cuts has a part in each split.
        """
        tokens = self.splits[split]
        if all(shard.document_index for shard in tokens.shards):
            return tokens.document_ends(None)
        end_of_text = self.tokenizer.end_of_text
        return None if end_of_text is None else tokens.document_ends(end_of_text)


def load_corpus(
    corpus: Corpus,
    options: Reading,
    model: ModelToFit | None = None,
    progress: Progress = silent,
    *,
    detection: Detection | None = None,
) -> LoadedCorpus:
    """Encode text, or check every id of token files. A given `detection` is taken as it is."""
    if isinstance(corpus, TextCorpus):
        loaded = _load_text(corpus, options, model, progress, detection)
    else:
        loaded = _load_token_files(corpus, options, model, progress, detection)
    if warning := loaded.detection.fit_warning:
        loaded = replace(loaded, warnings=(*loaded.warnings, warning))
    if same_ids(loaded.splits["train"], loaded.splits["val"]):
        return replace(loaded, warnings=(*loaded.warnings, COPIED_SPLIT))
    return loaded


def detect_tokenizer(
    corpus: Corpus, options: Reading, model: ModelToFit | None = None
) -> Detection:
    """A quick detection, from the metadata and the first ids. A model that does not fit raises."""
    first = corpus.train[0]
    claims, ids = claims_beside(first, options.choice), None
    if not isinstance(corpus, TextCorpus):
        shard = open_shard(first, options.dtype or recorded_dtype(claims))
        claims, ids = [*claims, *claims_of([shard])], spread_of_first_ids([shard])
    evidence = replace(model.evidence if model else Evidence(), claims=claims, ids=ids)
    detection = weigh(options.choice, evidence)
    if model:
        detection = replace(detection, fit_warning=check_fit(detection, evidence, model.name))
    return detection


def text_tokenizer(detection: Detection) -> BaseTokenizer:
    tokenizer = restore(detection.info)
    if tokenizer.input_kind == "signal":
        raise TokenizationError(
            f"The {tokenizer.name} tokenizer reads recordings, not text.",
            "Make token files with `rewardcli tokenize`, and give their folder with --data.",
        )
    return tokenizer


def claims_beside(path: Path | None, choice: TokenizerChoice) -> list[Claim]:
    """What the metadata file says: the one that the flags give, or else the one beside `path`."""
    if choice.meta_path:
        refuse_pipe(choice.meta_path)
    return claims_of_metadata(path, choice)


def claims_of(shards: Iterable[Shard]) -> list[Claim]:
    """What the headers and side files say about the tokenizer, without repeats."""
    return list({shard.claim.evidence: shard.claim for shard in shards if shard.claim}.values())


def recorded_dtype(claims: Iterable[Claim]) -> str | None:
    return next((claim.dtype for claim in claims if claim.dtype), None)


def _load_text(
    corpus: TextCorpus,
    options: Reading,
    model: ModelToFit | None,
    progress: Progress,
    detection: Detection | None,
) -> LoadedCorpus:
    # The fit is checked first, because encoding may take minutes.
    detection = detection or detect_tokenizer(corpus, options, model)
    tokenizer = text_tokenizer(detection)
    ids, indexes = (
        {split: tempfile.TemporaryFile() for split in ("train", "val")}  # noqa: SIM115
        for _ in range(2)
    )
    encoded = encode_corpus(
        corpus,
        tokenizer,
        ids,
        options.train_split,
        options.text,
        progress,
        indexes,
        options.whole_documents,
    )
    splits = {}
    for split, count in encoded.tokens.items():
        ids[split].flush()
        index = _document_index(corpus.train[0], indexes[split])
        shard = Shard(corpus.train[0], "text", id_dtype(tokenizer.vocab_size), 0, count)
        splits[split] = TokenSequence([replace(shard, unnamed=ids[split], document_index=index)])
    return LoadedCorpus(
        splits=splits, detection=detection, warnings=encoded.warnings, notes=encoded.notes
    )


def _document_index(path: Path, file: IO[bytes]) -> DocumentIndex:
    file.flush()
    ends = Shard(path, "index", np.dtype("<i8"), 0, file.tell() // 8, unnamed=file)
    return lambda: (chunk.astype(np.int64) for chunk in ends.chunks())


def _load_token_files(
    corpus: Corpus,
    options: Reading,
    model: ModelToFit | None,
    progress: Progress,
    detection: Detection | None,
) -> LoadedCorpus:
    claims = claims_beside(corpus.train[0], options.choice)
    shards, faults = [], []
    for path in corpus.files:
        try:
            shards.append(open_shard(path, options.dtype or recorded_dtype(claims)))
        except BinaryFileError as error:
            faults.append(error)
    widths = [fault for shard in shards if (fault := width_fault(shard))]
    _raise_all(faults + (widths if options.dtype is None else []), corpus)

    scans = scan(shards, progress)
    evidence = model.evidence if model else Evidence()
    evidence = replace(evidence, claims=[*claims, *claims_of(shards)], ids=spread(scans))
    detection = detection or weigh(options.choice, evidence)
    hint = f"If the tokenizer is wrong, this says why: {command('detect', corpus.train[0])}"
    found = [range_fault(result, detection.info.vocab_size, hint) for result in scans]
    _raise_all([*filter(None, found), *filter(None, map(tail_fault, shards))], corpus)
    if model:
        detection = replace(detection, fit_warning=check_fit(detection, evidence, model.name))

    whole = TokenSequence(shards)
    cut = sum(shard.count for shard in shards[: len(corpus.train)])
    if not corpus.val:
        cut = int(len(whole) * options.train_split)
        cut -= cut % block_alignment_of(detection.info)
    return LoadedCorpus(
        splits={"train": whole.part(0, cut), "val": whole.part(cut, len(whole))},
        detection=detection,
        id_spread=evidence.ids,
        warnings=(*(fault.message for fault in widths), *filter(None, map(start_warning, shards))),
    )


def _raise_all(faults: Sequence[BinaryFileError], corpus: Corpus) -> None:
    if not faults:
        return
    lines = [fault.message for fault in faults[:10]]
    hints = list(dict.fromkeys(hint for fault in faults[:10] for hint in fault.hints))
    if len(faults) > 10:
        lines.append(f"... and {len(faults) - 10:,} more.")
        hints.append(f"See them all: {command('validate-bins', corpus.train[0].parent)}")
    raise BinaryFileError("\n".join(lines), *hints)
