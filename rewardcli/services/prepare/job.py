"""Turns a configuration into a checked job. Bad inputs are refused here, before any sampling."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from rewardcli.corpus.layout import Corpus
from rewardcli.corpus.load import LoadedCorpus
from rewardcli.corpus.rows.advice import notes_on_blocks
from rewardcli.corpus.rows.load import LoadedRows, unleak_hint
from rewardcli.corpus.shard import TokenSequence
from rewardcli.dataset.manifest import (
    SPLITS,
    Budget,
    ModelRecord,
    RowsRecord,
    ServerRecord,
    Settings,
    Split,
)
from rewardcli.dataset.work import Identity, Unit, Work
from rewardcli.errors import ConfigurationError, InputError
from rewardcli.generation.draw import Sampling
from rewardcli.generation.plan import RowPlan, SplitPlan, requests_for, samples_of
from rewardcli.generation.request import Integers, Request
from rewardcli.generation.server.model import ServedModel
from rewardcli.heldout import TOLERATED_SHARE, Rows, Text, find_leaks, lots_of
from rewardcli.models.language_model import LanguageModel
from rewardcli.progress import Progress
from rewardcli.services import inputs
from rewardcli.services.discovery import find_pair
from rewardcli.services.prepare.config import RewardDataConfig
from rewardcli.services.prepare.repeat import Repetition
from rewardcli.tokenization.base import Ids, id_dtype
from rewardcli.tokenization.debug import for_display
from rewardcli.tokenization.detection import Detection
from rewardcli.torchrun import is_one_of_several

_HASHED_WHOLE = 1 << 27  # ids; past that, a capped run hashes only the blocks that it uses
_IDS_HASHED_AT_ONCE = 1 << 17


@dataclass(frozen=True, kw_only=True)
class Job:
    config: RewardDataConfig
    model: LanguageModel
    corpus: Corpus
    detection: Detection
    tokens: dict[str, TokenSequence]
    plans: Mapping[Split, SplitPlan | RowPlan]
    rows: LoadedRows | None = None
    """None when the rows are blocks."""
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    repeats: Repetition | None = None
    """How it compares with the dataset of --from."""
    budget: Budget | None = None

    @property
    def block_size(self) -> int:
        return self.plans["train"].block_size

    @property
    def samples(self) -> dict[str, int]:
        return {split: plan.samples for split, plan in self.plans.items()}

    @property
    def expected_tokens(self) -> int:
        """About how many tokens the model will write."""
        return self.plans["train"].expected_tokens(sum(self.samples.values()))

    @property
    def most_tokens(self) -> int:
        """The same, if no sample ends before N."""
        return self.plans["train"].most_tokens(sum(self.samples.values()))

    @property
    def dataset_bytes(self) -> int:
        """The size of the .bin files."""
        row = self.block_size * id_dtype(self.detection.info.vocab_size).itemsize + 8
        sample, natural = (row + 12, row + 8) if self.rows else (row, row)  # with their spans
        return sum(sample * plan.samples + natural * plan.blocks for plan in self.plans.values())

    @property
    def sampling(self) -> Sampling:
        return Sampling.of(self.config, self.detection.info.vocab_size)

    @property
    def server(self) -> ServerRecord | None:
        if not isinstance(self.model, ServedModel):
            return None
        software, name, weights = self.model.pool.protocol.identity
        return ServerRecord(software=software, model=name, weights=weights)

    def blocks(self, split: Split, start: int, stop: int) -> Ids:
        """The natural blocks `start` to `stop` of a split's plan."""
        tokens, size, plan = self.tokens[split], self.block_size, self.plans[split]
        assert isinstance(plan, SplitPlan)
        offsets = plan.offsets(start, stop)
        first, last = int(offsets[0]), int(offsets[-1]) + size
        if last - first > 16 * size * len(offsets):  # far apart: read each alone
            return np.stack([tokens.read(at, at + size) for at in offsets.tolist()])
        return np.take(tokens.read(first, last), (offsets - first)[:, None] + np.arange(size))

    def requests(self, unit: Unit) -> tuple[list[Request], Callable[[list[Integers]], Integers]]:
        """A unit's requests, and the function that turns their results into its samples."""
        plan, span = self.plans[unit.split], (unit.start, unit.stop)
        if isinstance(plan, RowPlan):
            requests = plan.requests(*span)
            return requests, partial(plan.samples_of, requests)
        blocks = self.blocks(unit.split, *span)
        return requests_for(blocks, plan.keys(*span)), partial(samples_of, blocks)

    def identity(self, progress: Progress) -> Identity:
        config, model = self.config, self.model
        return Identity(
            model=ModelRecord(
                name=model.name,
                sha256=model.sha256(),
                rows=model.vocab_size,
                revision=model.revision,
                server=self.server,
            ),
            tokenization=self.detection.info,
            ids_sha256={split: self._hash_ids(split, progress) for split in self.plans},
            settings=Settings(
                block_size=self.block_size,
                samples_per_chunk=config.samples_per_chunk,
                **config.drawing(),
                seed=config.seed,
                max_blocks=config.max_blocks,
                budget=self.budget,
            ),
            rows=self._rows_record(),
        )

    def _rows_record(self) -> RowsRecord | None:
        if self.rows is None:
            return None
        kind, stops = self.rows.kind, list(self.rows.splits["train"].stops)
        return RowsRecord(kind=kind, end_ids=stops, pad_id=stops[0], left_out=self.rows.left_out)

    def _hash_ids(self, split: Split, progress: Progress) -> str:
        """Hashes the ids and not the files, so that text and its token files count as the same."""
        tokens, plan = self.tokens[split], self.plans[split]
        if isinstance(plan, RowPlan):
            return _hash_rows(plan, progress)
        total, chunks = len(tokens), tokens.chunks()
        if total > _HASHED_WHOLE and plan.blocks < plan.available:
            total, chunks = plan.blocks * plan.block_size, self._used_ids(split)
        dtype = id_dtype(self.detection.info.vocab_size)
        digest, done = hashlib.sha256(), 0
        for chunk in chunks:
            digest.update(chunk.astype(dtype, copy=False).data)
            done += len(chunk)
            progress(f"Hashing {split}", done, total, "tokens")
        return digest.hexdigest()

    def _used_ids(self, split: Split) -> Iterator[Ids]:
        count = self.plans[split].blocks
        for start in range(0, count, 256):
            yield self.blocks(split, start, min(start + 256, count)).ravel()


def _hash_rows(plan: RowPlan, progress: Progress) -> str:
    """Hashes the rows that are used, with their edges, since the same ids can be cut otherwise."""
    digest = hashlib.sha256(str(plan.available).encode())
    step = max(1, _IDS_HASHED_AT_ONCE // plan.block_size)
    for start in range(0, plan.blocks, step):
        places = plan.places(start, min(start + step, plan.blocks))
        edges = [places[name] for name in ("offset", "prompt", "length")]
        digest.update(np.column_stack([*edges, plan.rows.ids(places)]).astype("<i8").tobytes())
        progress(f"Hashing {plan.split}", start + len(places), plan.blocks, "rows")
    return digest.hexdigest()


def plan_job(config: RewardDataConfig, progress: Progress, revision: str | None = None) -> Job:
    """`revision` pins a hub model to one commit."""
    warnings = inputs.check_with_files(config, config.model_path, config.data_path)
    if config.server:
        warnings += _check_server_flags(config)
    found = find_pair(
        config.model_path, config.data_path, config, revision=revision, progress=progress
    )
    model, corpus = found.model, found.corpus
    warnings += [*model.warnings, *inputs.corpus_warnings(config, corpus)]
    begun = None if config.overwrite else Work.found_in(Path(config.output_dir))
    old_rows = begun.record.identity.rows if begun else None
    loaded = inputs.load_for(
        [model],
        corpus,
        config,
        progress,
        block_size=config.block_size,
        bos=config.bos,
        splits_by_prompt=not begun or begun.record.splits_by_prompt,
        end_ids=old_rows.end_ids if old_rows else (),
    )
    plans: Mapping[Split, SplitPlan | RowPlan]
    if isinstance(loaded, LoadedRows):
        plans = _plan_rows(config, loaded)
        tokens, notes = {name: split.tokens for name, split in loaded.splits.items()}, loaded.notes
    else:
        block_size = config.block_size or model.default_block_size
        plans, tokens = _plan_blocks(config, corpus, loaded, block_size), loaded.splits
        notes = (
            *loaded.notes,
            *notes_on_blocks(corpus, loaded, block_size, inputs.text_options_of(config)),
        )

    detection = loaded.detection
    warnings += [*loaded.warnings, *(f"{text}." for text in detection.contradictions)]
    if config.top_k and config.top_k >= detection.info.vocab_size:
        warnings.append(f"--top-k has no effect: there are only {detection.info.vocab_size} ids.")
    job = Job(
        config=config,
        model=model,
        corpus=corpus,
        detection=detection,
        tokens=tokens,
        plans=plans,
        rows=loaded if isinstance(loaded, LoadedRows) else None,
        warnings=tuple(dict.fromkeys(warnings)),
        notes=notes,
    )
    if job.rows is None and (leaked := _leaked_blocks(job, progress)):
        job = replace(job, warnings=(*job.warnings, leaked))
    if isinstance(model, ServedModel):
        doubts = model.check(for_display(detection.info)[0], job.sampling)
        job = replace(job, warnings=(*job.warnings, *doubts))
    return job


def _leaked_blocks(job: Job, progress: Progress) -> str | None:
    """Blocks are never dropped, so this is said before the sampling. It takes a second at most."""
    size = job.block_size
    if job.plans["train"].blocks * size > _HASHED_WHOLE:
        return None

    def text(split: Split) -> Text:
        plan = job.plans[split]
        assert isinstance(plan, SplitPlan)

        def lots() -> Iterator[Rows]:
            for lot in lots_of(plan.blocks, size):
                span, full = (int(lot[0]), int(lot[-1]) + 1), np.full(len(lot), size)
                offsets = plan.offsets(*span).astype(np.int64)
                yield Rows(job.blocks(split, *span), full, 0 * full, offsets)

        return Text(lots, plan.blocks * size, stands_alone=False)

    leaks = find_leaks(text("val"), text("train"), progress)
    if leaks.is_leaked.mean() <= TOLERATED_SHARE:
        return None
    return f"{leaks.sentence('blocks')}. `train` will not count them. {unleak_hint(job.corpus)}"


def _check_server_flags(config: RewardDataConfig) -> list[str]:
    """Returns a warning for each flag that is about a model that runs here."""
    if is_one_of_several():
        raise ConfigurationError(
            "--server cannot be used under torchrun.",
            "Run one process, and repeat --server for each server.",
        )
    names = sorted(config.changed().keys() & {"device", "precision", "kernel", "memory"})
    return [f"{config.flag_of(name)} has no effect with --server." for name in names]


def _plan_blocks(
    config: RewardDataConfig, corpus: Corpus, loaded: LoadedCorpus, block_size: int
) -> dict[Split, SplitPlan]:
    plans = {
        split: SplitPlan(
            split=split,
            tokens=len(loaded.splits[split]),
            block_size=block_size,
            per_block=config.samples_per_chunk,
            seed=config.seed,
            alignment=loaded.block_alignment,
            max_blocks=config.max_blocks,
        )
        for split in SPLITS
    }
    for plan in plans.values():
        if not plan.blocks:
            raise _too_short(plan, corpus)
    return plans


def _plan_rows(config: RewardDataConfig, loaded: LoadedRows) -> dict[Split, RowPlan]:
    return {
        split: RowPlan(
            split=split,
            tokens=len(loaded.splits[split].tokens),
            block_size=loaded.splits[split].block_size,
            per_block=config.samples_per_chunk,
            seed=config.seed,
            max_blocks=config.max_blocks,
            rows=loaded.splits[split],
        )
        for split in SPLITS
    }


def _too_short(plan: SplitPlan, corpus: Corpus) -> InputError:
    files = corpus.val if plan.split == "val" and corpus.val else corpus.train
    fixes = ["Give more data"] + ([] if corpus.val else ["change --train-split"])
    if plan.tokens >= 2:
        fixes.append(f"use --block-size {plan.tokens} or less")
    return InputError(
        f"The {plan.split} split ({Corpus(files)}) holds {plan.tokens} tokens; one block needs "
        f"{plan.block_size}.",
        ", or ".join(fixes) + ".",
    )
