"""From a corpus of either kind to checked train and validation ids."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from warnings import warn

from rewardcli.corpus.encode import encode_corpus
from rewardcli.corpus.formats import open_shard
from rewardcli.corpus.layout import Corpus, TextCorpus, TokenCorpus, corpus_at, shards_of
from rewardcli.corpus.scan import (
    glance,
    range_fault,
    same_ids,
    scan,
    spread,
    tail_fault,
    width_fault,
)
from rewardcli.corpus.shard import Shard, TokenSequence
from rewardcli.corpus.text import TextOptions
from rewardcli.errors import (
    BinaryFileError,
    ConfigurationError,
    InputError,
    TokenizationError,
    command,
)
from rewardcli.files import StrPath
from rewardcli.progress import Progress, silent
from rewardcli.tokenization.base import Ids, id_dtype
from rewardcli.tokenization.detection import Evidence
from rewardcli.tokenization.manager import TokenizationManager
from rewardcli.tokenization.meta import Claim

COPIED_SPLIT = "The validation ids are a copy of the training ids, so validation will mean nothing."


@dataclass(frozen=True)
class Splits:
    tokens: dict[str, TokenSequence]
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def claims_of(shards: Iterable[Shard]) -> list[Claim]:
    """What the headers and side files say, each thing once."""
    return list({shard.claim.evidence: shard.claim for shard in shards if shard.claim}.values())


def recorded_dtype(claims: Iterable[Claim]) -> str | None:
    return next((claim.dtype for claim in claims if claim.dtype), None)


class DataLoader:
    """Gives ids as read-only memory maps. A manager with no tokenizer yet detects one."""

    def __init__(self, tokenization_manager: TokenizationManager) -> None:
        self.tokenization_manager = tokenization_manager

    def load_from_text(self, text_path: StrPath, train_split: float = 0.9) -> tuple[Ids, Ids]:
        if not 0 < train_split < 1:
            raise ConfigurationError(f"train_split is {train_split}; it must be between 0 and 1.")
        corpus = corpus_at(text_path, prefer_text=True)
        if not isinstance(corpus, TextCorpus):
            raise InputError(f"{text_path} holds token files, not text.", "Use load_from_binary.")
        tokens = self._text(corpus, train_split, TextOptions()).tokens
        return tokens["train"].array(), tokens["val"].array()

    def load_from_binary(self, train_bin: StrPath, val_bin: StrPath) -> tuple[Ids, Ids]:
        tokens = self._tokens(_pair(train_bin, val_bin)).tokens
        return tokens["train"].array(), tokens["val"].array()

    def validate_binary_files(self, train_bin: StrPath, val_bin: StrPath) -> bool:
        """True, or a `BinaryFileError` that names every fault."""
        self._tokens(_pair(train_bin, val_bin))
        return True

    def _glance(self, corpus: Corpus, dtype: str | None = None) -> None:
        """Have the manager detect from the metadata and the first ids alone."""
        manager, first, seen = self.tokenization_manager, corpus.train[0], Evidence()
        if isinstance(corpus, TokenCorpus):
            shard = open_shard(first, dtype or recorded_dtype(manager._claims_beside(first)))
            seen = Evidence(claims=claims_of([shard]), ids=glance([shard]))
        manager._detect(first, seen)

    def _text(
        self,
        corpus: TextCorpus,
        train_split: float,
        options: TextOptions,
        progress: Progress = silent,
    ) -> Splits:
        manager = self.tokenization_manager
        if manager.tokenization_type is None:
            self._glance(corpus)
        tokenizer = manager.tokenizer
        if tokenizer.input_kind == "signal":
            raise TokenizationError(
                f"The {tokenizer.name} tokenizer reads recordings, not text.",
                "Make token files with `rewardcli tokenize`, and give their folder with --data.",
            )
        files = {split: tempfile.TemporaryFile() for split in ("train", "val")}  # noqa: SIM115
        encoded = encode_corpus(corpus, tokenizer, files, train_split, options, progress)
        dtype, tokens = id_dtype(tokenizer.vocab_size), {}
        for split, file in files.items():
            file.flush()
            shard = Shard(corpus.train[0], "text", dtype, 0, encoded.tokens[split], unnamed=file)
            tokens[split] = TokenSequence([shard])
        return _splits(tokens, encoded.notes)

    def _tokens(
        self,
        corpus: Corpus,
        train_split: float = 0.9,
        dtype: str | None = None,
        progress: Progress = silent,
    ) -> Splits:
        manager = self.tokenization_manager
        recorded = recorded_dtype(manager._claims_beside(corpus.train[0]))
        shards, faults = [], []
        for path in corpus.files:
            try:
                shards.append(open_shard(path, dtype or recorded))
            except BinaryFileError as error:
                faults.append(error)
        widths = [fault for shard in shards if (fault := width_fault(shard))]
        doubts = [fault.message for fault in widths]
        _raise_all(faults + (widths if dtype is None else []), corpus)

        scans = scan(shards, progress)
        if manager._detection is None:
            manager._detect(corpus.train[0], Evidence(claims=claims_of(shards), ids=spread(scans)))
        elif manager._detection.confidence == "assumed" and not spread(scans).looks_like_gpt2:
            doubt = f"GPT-2 is only assumed for {corpus}, and the ids do not spread over its range."
            warn(doubt, stacklevel=3)
        stale = f"If the tokenizer is wrong, this says why: {command('detect', corpus.train[0])}"
        found = [range_fault(result, manager.vocab_size, stale) for result in scans]
        _raise_all([*filter(None, found), *filter(None, map(tail_fault, shards))], corpus)

        whole = TokenSequence(shards)
        cut = sum(shard.count for shard in shards[: len(corpus.train)])
        if not corpus.val:
            cut = int(len(whole) * train_split)
            cut -= cut % manager.block_alignment
        tokens = {"train": whole.part(0, cut), "val": whole.part(cut, len(whole))}
        return _splits(tokens, warnings=doubts)


def _splits(
    tokens: dict[str, TokenSequence], notes: Sequence[str] = (), warnings: Sequence[str] = ()
) -> Splits:
    copied = [COPIED_SPLIT] if same_ids(tokens["train"], tokens["val"]) else []
    return Splits(tokens, (*warnings, *copied), tuple(notes))


def _pair(train_bin: StrPath, val_bin: StrPath) -> TokenCorpus:
    train, val = (shards_of(pattern) or (Path(pattern),) for pattern in (train_bin, val_bin))
    return TokenCorpus(train, val)


def _raise_all(faults: Sequence[BinaryFileError], corpus: Corpus) -> None:
    if not faults:
        return
    lines = [fault.message for fault in faults[:10]]
    hints = list(dict.fromkeys(hint for fault in faults[:10] for hint in fault.hints))
    if len(faults) > 10:
        lines.append(f"... and {len(faults) - 10:,} more.")
        hints.append(f"See them all: {command('validate-bins', corpus.train[0].parent)}")
    raise BinaryFileError("\n".join(lines), *hints)
