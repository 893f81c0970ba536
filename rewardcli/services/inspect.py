"""The service behind `inspect`: can one train on this dataset?"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rewardcli.dataset.identify import identify
from rewardcli.dataset.integrity import IntegrityScan, scan
from rewardcli.dataset.manifest import BLOCKS_VERSION
from rewardcli.dataset.reader import Dataset, SplitData, open_dataset
from rewardcli.dataset.summary import provenance
from rewardcli.files import StrPath
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import check_author, open_base_model
from rewardcli.progress import Progress, silent
from rewardcli.quality import soundness
from rewardcli.quality.check import Array, Check, skipped
from rewardcli.quality.degeneration import duplicates, label_noise, loops
from rewardcli.quality.excerpt import Excerpt, draw_excerpt
from rewardcli.quality.overlap import baseline, leakage
from rewardcli.quality.preview import Preview, preview, require_index
from rewardcli.quality.shortcuts import crossovers, drift, shortcuts
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.detection import NO_CHOICE, TokenizerChoice
from rewardcli.tokenization.info import TokenizationInfo

_EXCERPT_TOKENS = 1 << 20
_FEW_BLOCKS = 100
_STATISTICS = (
    *("leakage", "label_noise", "loops", "duplicates"),
    *("shortcuts", "crossovers", "drift", "signal"),
)


@dataclass(frozen=True)
class SplitSummary:
    name: str
    samples: int
    block_size: int
    blocks: int | None
    dtype: str
    bytes: int
    crossovers: Array | None
    """How many samples have each K in 0..N; None if the files could not be read."""

    @property
    def natural_share(self) -> float | None:
        if self.crossovers is None or not self.samples:
            return None
        mean_k = np.average(np.arange(len(self.crossovers)), weights=self.crossovers)
        return float(mean_k / self.block_size)

    def histogram(self, bars: int) -> tuple[Array, int, int]:
        """The mean count of samples per K in at most `bars` ranges, and the first and last K."""
        assert self.crossovers is not None
        counts = self.crossovers
        first, last = int(counts[0] == 0), self.block_size - int(counts[-1] == 0)
        ranges = np.arange(last + 1 - first) * min(bars, last + 1 - first) // (last + 1 - first)
        return np.bincount(ranges, counts[first : last + 1]) / np.bincount(ranges), first, last


@dataclass(frozen=True, kw_only=True)
class Inspection:
    ok: bool
    verdict: str
    dataset: Path
    format_version: int
    provenance: dict[str, str]
    splits: tuple[SplitSummary, ...]
    checks: tuple[Check, ...]
    previews: tuple[Preview, ...]
    notes: tuple[str, ...]

    @property
    def tally(self) -> str:
        counts = Counter[str](check.status for check in self.checks)
        words = {"fail": "failed", "warn": "warned", "pass": "passed", "skipped": "skipped"}
        return ", ".join(
            f"{counts[status]} {word}" for status, word in words.items() if counts[status]
        )

    @property
    def is_old(self) -> bool:
        return self.format_version < BLOCKS_VERSION

    @property
    def charted(self) -> list[SplitSummary]:
        """The splits that have a histogram."""
        return [split for split in self.splits if split.natural_share is not None]

    def figures(self, check: str) -> Mapping[str, Any]:
        """The figures behind the named check. They are empty if it was skipped."""
        return next(found.figures for found in self.checks if found.name == check)

    @property
    def worst(self) -> str:
        statuses = {check.status for check in self.checks}
        return "fail" if not self.ok else "warn" if "warn" in statuses else "pass"


def inspect_dataset(
    data_dir: StrPath,
    *,
    show: int = 3,
    indices: tuple[int, ...] = (),
    split: str = "train",
    strict: bool = False,
    model: str | None = None,
    device: str = "auto",
    choice: TokenizerChoice = NO_CHOICE,
    seed: int = 42,
    progress: Progress = silent,
) -> Inspection:
    """Checks a dataset. It previews samples `indices` of `split`, or else `show` random ones."""
    dataset = open_dataset(data_dir)
    for index in indices:
        require_index(dataset.split(split), index)
    base_model = None if model is None else open_base_model(model)
    scanned = scan(dataset, progress)
    found = identify(dataset, choice, scanned.ids)
    tokenizer, note = found.for_display()
    # The random streams are separate, so that showing more samples changes no verdict.
    for_checks, for_samples = np.random.default_rng(seed % 2**64).spawn(2)

    checks = soundness.integrity_checks(
        dataset, scanned, found.info.vocab_size if found.info else None
    )
    checks.append(soundness.split_check(dataset))
    train, is_readable = dataset.splits.get("train"), "sizes" not in scanned.faults
    if is_readable and train and train.samples:
        excerpt = draw_excerpt(train, _EXCERPT_TOKENS, for_checks)
        checks += _statistics(dataset, scanned, excerpt, tokenizer, for_checks, progress)
        checks.append(
            _model(dataset, scanned, excerpt, base_model, found.info, device, for_checks, progress)
        )
    else:
        reason = "There are no train samples." if is_readable else soundness.UNREADABLE
        checks += [skipped(name, reason) for name in (*_STATISTICS, "model")]

    previews = []
    if is_readable and (shown := dataset.splits.get(split)):
        drawn = for_samples.choice(shown.samples, min(show, shown.samples), replace=False)
        previews = [preview(shown, tokenizer, i) for i in indices or sorted(drawn.tolist())]
    facts = provenance(dataset, found.info)
    if found.evidence:
        facts["evidence"] = found.evidence
    ok, verdict = _verdict(checks, strict)
    return Inspection(
        ok=ok,
        verdict=verdict,
        dataset=dataset.folder,
        format_version=dataset.version,
        provenance=facts,
        splits=tuple(_summary(data, scanned) for data in dataset.splits.values()),
        checks=tuple(checks),
        previews=tuple(previews),
        notes=tuple(filter(None, [note, _too_small(train)])),
    )


def _statistics(
    dataset: Dataset,
    scanned: IntegrityScan,
    excerpt: Excerpt,
    tokenizer: BaseTokenizer,
    rng: np.random.Generator,
    progress: Progress,
) -> list[Check]:
    train, val = dataset.split("train"), dataset.splits.get("val")
    if val and val.samples:
        leaks, signal = leakage(train, val, excerpt, rng, progress), baseline(train, val, rng)
    else:
        reason = "There are no validation samples."
        leaks, signal = skipped("leakage", reason), skipped("signal", reason)
    return [
        leaks,
        label_noise(excerpt),
        loops(excerpt),
        duplicates(excerpt),
        shortcuts(excerpt, tokenizer),
        crossovers(scanned.crossovers),
        drift(excerpt, tokenizer, rng),
        signal,
    ]


def _model(
    dataset: Dataset,
    scanned: IntegrityScan,
    excerpt: Excerpt,
    model: LanguageModel | None,
    info: TokenizationInfo | None,
    device: str,
    rng: np.random.Generator,
    progress: Progress,
) -> Check:
    if model is None:
        return skipped("model", "Add --model to test that the base model drew these samples.")
    if "ids" in scanned.faults or scanned.ids is None:
        return skipped("model", "The check was not run, since an id is outside the vocabulary.")
    from rewardcli.models.runtime import pick_device
    from rewardcli.quality.likelihood import likelihood

    check_author(model, info, scanned.ids.largest, excerpt.block_size)
    return likelihood(excerpt, model, info, dataset.manifest, pick_device(device), rng, progress)


def _too_small(train: SplitData | None) -> str | None:
    blocks = train.samples // (train.per_block or 1) if train else 0
    if not 0 < blocks < _FEW_BLOCKS:
        return None
    return (
        f"The train split has at most {blocks} blocks. That is enough for a trial, but a reward "
        "model needs hundreds."
    )


def _verdict(checks: list[Check], strict: bool) -> tuple[bool, str]:
    statuses = {check.status for check in checks}
    if "fail" in statuses:
        return False, "Do not train on this."
    if "warn" in statuses and strict:
        return False, "Do not train on this: it has warnings, which --strict counts as failures."
    if "warn" in statuses:
        return True, "You can train on this, but read the warnings."
    return True, "You can train on this."


def _summary(split: SplitData, scanned: IntegrityScan) -> SplitSummary:
    return SplitSummary(
        split.name,
        split.samples,
        split.block_size,
        split.blocks,
        split.x.dtype.name,
        sum(table.size for table in split.tables),
        scanned.crossovers.get(split.name),
    )
