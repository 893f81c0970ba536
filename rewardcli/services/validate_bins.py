"""`validate-bins`: reads every byte of some token files, and reports every problem in them."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from os import PathLike
from pathlib import Path

from rewardcli.corpus.formats import open_shard
from rewardcli.corpus.layout import by_split, expand, is_reward_dataset, shards_of
from rewardcli.corpus.load import COPIED_SPLIT, claims_beside, claims_of, recorded_dtype
from rewardcli.corpus.scan import (
    Scan,
    range_fault,
    same_ids,
    scan,
    spread,
    start_warning,
    tail_fault,
    width_fault,
)
from rewardcli.corpus.shard import Shard, TokenSequence
from rewardcli.errors import ConfigurationError, InputError, RewardDataPrepError, command
from rewardcli.models.loading import evidence_of, open_model
from rewardcli.services.api import public
from rewardcli.services.arguments import ValidateBinsOptions
from rewardcli.services.discovery import chosen, find_corpus
from rewardcli.services.inputs import check, choice_of
from rewardcli.tokenization.debug import for_display
from rewardcli.tokenization.detection import IDS_REACH, Detection, Evidence, weigh
from rewardcli.tokenization.fit import check_fit

_PREVIEW_TOKENS = 40


@dataclass(frozen=True)
class FileReport:
    """A file that could not be read has only its path here."""

    path: Path
    format: str | None = None
    dtype: str | None = None
    tokens: int | None = None
    min_id: int | None = None
    max_id: int | None = None
    distinct_ids: int | None = None
    distinct_is_exact: bool = True
    tokenization: str | None = None
    vocab_size: int | None = None
    preview: str | None = None


@dataclass
class BinsReport:
    ok: bool = True
    problems: list[str] = field(default_factory=list)
    """Each with its fix."""
    files: list[FileReport] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    errors: list[RewardDataPrepError] = field(default_factory=list, repr=False)
    """The same problems, each with its message and hints apart."""


def run(options: ValidateBinsOptions) -> BinsReport:
    """Check token files from first byte to last. A problem is reported, and not raised."""
    found, patterns = BinsReport(warnings=check(options)), options.paths
    if not patterns:
        patterns = find_corpus(options.model, options, "binary")
        found.notes += chosen(patterns)
    evidence = Evidence()
    if options.model:
        model = open_model(options.model)
        evidence = evidence_of(model)
        found.warnings += model.warnings
        options = replace(options, block_size=options.block_size or model.default_block_size)

    paths: list[Path] = []
    for pattern in map(Path, [patterns] if isinstance(patterns, str | PathLike) else patterns):
        paths += (matched := shards_of(pattern))
        if not matched:
            found.errors.append(_nothing_at(pattern))
    # A folder's files share a tokenizer, and are weighed together.
    for _, group in groupby(
        sorted(dict.fromkeys(paths), key=lambda p: p.parent), lambda p: p.parent
    ):
        _validate_folder(list(group), options, evidence, found)
    found.ok = not found.errors
    found.problems = [" ".join([e.message, *e.hints]) for e in found.errors]
    return found


validate_bins = public("validate_bins", ValidateBinsOptions, run)


def _nothing_at(pattern: Path) -> InputError:
    if is_reward_dataset(pattern):
        return InputError(f"{pattern} is a reward dataset.", f"Use: {command('inspect', pattern)}")
    what = "holds no token files (*.bin, *.npy, *.ds)" if expand(pattern) else "does not exist"
    return InputError(f"{pattern} {what}.")


def _validate_folder(
    paths: list[Path], options: ValidateBinsOptions, evidence: Evidence, found: BinsReport
) -> None:
    claims = []
    try:
        claims = claims_beside(paths[0], choice_of(options))
    except RewardDataPrepError as error:
        found.errors.append(error)

    shards, misread = [], set()
    for path in paths:
        try:
            shards.append(shard := open_shard(path, options.dtype or recorded_dtype(claims)))
        except InputError as error:
            found.errors.append(error)
            found.files.append(FileReport(path))
            continue
        if (fault := width_fault(shard)) and options.dtype:
            found.warnings.append(f"{fault.message} It is read as --dtype says.")
        elif fault:
            found.errors.append(fault)
            misread.add(path)
    if not shards:
        return

    scans = scan(shards, options.progress)
    sound = [s for s in scans if s.shard.path not in misread] or scans
    evidence = replace(evidence, claims=[*claims, *claims_of(shards)], ids=spread(sound))
    detection = _detect(options, evidence, found)
    known = detection.info if detection and detection.confidence != "assumed" else None
    limit = options.vocab_size or (known.vocab_size if known else evidence.model_vocab_size)
    if not limit:
        found.notes.append(
            f"The vocabulary of {paths[0].parent} is not known, so the range of its ids is not "
            "checked. Give --meta-path, --model or --vocab-size."
        )
    tokenizer = None
    if known:
        tokenizer, reason = for_display(known)
        found.notes += [reason] if reason else []

    for result in scans:
        shard = result.shard
        report = _report(result, known.method if known else None, limit)
        if shard.path not in misread:
            found.errors += filter(None, [range_fault(result, limit), tail_fault(shard)])
            found.warnings += filter(None, [start_warning(shard)])
        head = shard.read(0, min(shard.count, _PREVIEW_TOKENS))
        text = " ".join(map(str, head))
        is_known = tokenizer and head.min() >= 0 and head.max() < tokenizer.vocab_size
        if tokenizer and is_known and tokenizer.display_kind != "numbers":
            text = tokenizer.decode(head)
        found.files.append(replace(report, preview=text))
    _check_splits(shards, options.block_size, found)


def _detect(
    options: ValidateBinsOptions, evidence: Evidence, found: BinsReport
) -> Detection | None:
    detection = None
    try:
        detection = weigh(choice_of(options), evidence)
        found.warnings += [f"{c}." for c in detection.contradictions if not c.startswith(IDS_REACH)]
        if options.model and (warning := check_fit(detection, evidence, str(options.model))):
            found.warnings.append(warning)
    except RewardDataPrepError as error:
        if isinstance(error, ConfigurationError):
            raise
        found.errors.append(error)
    return detection


def _report(result: Scan, method: str | None, vocab_size: int | None) -> FileReport:
    shard = result.shard
    return FileReport(
        shard.path,
        shard.format,
        shard.dtype.name,
        shard.count,
        result.smallest,
        result.largest,
        result.distinct,
        result.distinct_is_exact,
        method,
        vocab_size,
    )


def _check_splits(shards: list[Shard], block_size: int | None, found: BinsReport) -> None:
    by_path = {shard.path: shard for shard in shards}
    train, val = (TokenSequence([by_path[p] for p in paths]) for paths in by_split(list(by_path)))
    if same_ids(train, val):
        found.warnings.append(f"{val.shards[0].path}: {COPIED_SPLIT}")
    for split in (train, val):
        if block_size and 0 < len(split) < block_size:
            names = ", ".join(str(shard.path) for shard in split.shards)
            problem = f"{names} holds {len(split)} tokens; one block needs {block_size}."
            found.errors.append(InputError(problem, "Give more data, or a smaller --block-size."))
