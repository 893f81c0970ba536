"""Turns a configuration into a checked job. Bad inputs are refused here, before any sampling."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rewardcli.corpus.layout import Corpus
from rewardcli.corpus.load import ModelToFit, load_corpus
from rewardcli.corpus.shard import TokenSequence
from rewardcli.dataset.manifest import SPLITS, ModelRecord, Settings, Split
from rewardcli.dataset.work import Identity
from rewardcli.errors import ConfigurationError, InputError
from rewardcli.generation.draw import Sampling
from rewardcli.generation.plan import SplitPlan
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import evidence_of
from rewardcli.progress import Progress
from rewardcli.services.prepare.config import RewardDataConfig
from rewardcli.services.prepare.discovery import corpus_options, discover
from rewardcli.services.prepare.validation import ConfigurationValidator, corpus_warnings
from rewardcli.tokenization.base import Ids, id_dtype
from rewardcli.tokenization.detection import Detection

_HASHED_WHOLE = 1 << 27  # ids; past that, a capped run hashes only the blocks that it uses


@dataclass(frozen=True, kw_only=True)
class Job:
    config: RewardDataConfig
    model: LanguageModel
    corpus: Corpus
    detection: Detection
    tokens: dict[str, TokenSequence]
    plans: dict[Split, SplitPlan]
    warnings: tuple[str, ...]
    notes: tuple[str, ...]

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
    def dataset_bytes(self) -> int:
        row = self.block_size * id_dtype(self.detection.info.vocab_size).itemsize + 8
        return row * sum(plan.samples + plan.blocks for plan in self.plans.values())

    @property
    def sampling(self) -> Sampling:
        config = self.config
        return Sampling(
            vocab_size=self.detection.info.vocab_size,
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
        )

    def blocks(self, split: Split, start: int, stop: int) -> Ids:
        """The natural blocks `start` to `stop` of a split's plan."""
        tokens, size = self.tokens[split], self.block_size
        offsets = self.plans[split].offsets(start, stop)
        first, last = int(offsets[0]), int(offsets[-1]) + size
        if last - first > 16 * size * len(offsets):  # far apart: read each alone
            return np.stack([tokens.read(at, at + size) for at in offsets.tolist()])
        return np.take(tokens.read(first, last), (offsets - first)[:, None] + np.arange(size))

    def identity(self, progress: Progress) -> Identity:
        config, model = self.config, self.model
        return Identity(
            model=ModelRecord(
                name=model.name,
                sha256=model.sha256(),
                rows=model.vocab_size,
                revision=model.revision,
            ),
            tokenization=self.detection.info,
            ids_sha256={split: self._hash_ids(split, progress) for split in self.plans},
            settings=Settings(
                block_size=self.block_size,
                samples_per_chunk=config.samples_per_chunk,
                temperature=config.temperature,
                top_k=config.top_k,
                top_p=config.top_p,
                seed=config.seed,
                max_blocks=config.max_blocks,
            ),
        )

    def _hash_ids(self, split: Split, progress: Progress) -> str:
        """Hashes the ids and not the files, so that text and its token files count as the same."""
        tokens, plan = self.tokens[split], self.plans[split]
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


def plan_job(config: RewardDataConfig, progress: Progress) -> Job:
    warnings = list(ConfigurationValidator().check(config))
    found = discover(config)
    model, corpus = found.model, found.corpus
    warnings += [*model.warnings, *corpus_warnings(config, corpus)]
    if config.bos is not None:
        model.choose_bos(config.bos)
    block_size = config.block_size or model.default_block_size
    if model.context and block_size > model.context:
        raise ConfigurationError(
            f"--block-size {block_size} is over the context of {model.name}, {model.context}.",
            *filter(None, [model.context_note]),
            f"Use --block-size {model.context} or less.",
        )

    to_fit = ModelToFit(model.name, evidence_of(model))
    loaded = load_corpus(corpus, corpus_options(config), to_fit, progress)
    detection = loaded.detection

    warnings += [*loaded.warnings, *(f"{text}." for text in detection.contradictions)]
    if config.top_k and config.top_k >= detection.info.vocab_size:
        warnings.append(f"--top-k has no effect: there are only {detection.info.vocab_size} ids.")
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
    return Job(
        config=config,
        model=model,
        corpus=corpus,
        detection=detection,
        tokens=loaded.splits,
        plans=plans,
        warnings=tuple(dict.fromkeys(warnings)),
        notes=loaded.notes,
    )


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
