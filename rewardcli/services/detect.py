"""`detect`: the verdict on a path, and the command to try next."""

from dataclasses import dataclass, replace
from pathlib import Path

from rewardcli.errors import (
    TokenizationError,
    TokenizationMismatchError,
    command,
)
from rewardcli.models.loading import evidence_of, open_generator
from rewardcli.services.detect_paths import subject_at
from rewardcli.tokenization import debug
from rewardcli.tokenization.detection import (
    Confidence,
    TokenizerChoice,
    weigh,
)
from rewardcli.tokenization.fit import check_fit
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.registry import restore


@dataclass(frozen=True, kw_only=True)
class Verdict:
    path: Path
    kind: str
    method: str
    vocab_size: int
    confidence: Confidence
    fingerprint: str | None
    meta_path: str | None
    evidence: tuple[str, ...]
    contradictions: tuple[str, ...]
    fits: bool | None
    """With the model that was given, if one was."""
    fit_detail: str | None
    details: dict[str, str]
    next_command: str | None


def detect(
    path: Path,
    choice: TokenizerChoice,
    model_name: str | None = None,
    dtype: str | None = None,
    verbose: bool = False,
) -> Verdict:
    subject = subject_at(path, choice, dtype)
    model = open_generator(model_name) if model_name else None
    evidence = replace(evidence_of(model), claims=subject.evidence.claims, ids=subject.evidence.ids)
    detection = weigh(choice, evidence, trust_ids=True)
    info = detection.info

    fits = fit_detail = None
    if model:
        try:
            check_fit(detection, evidence, model.name)
            fits, fit_detail = True, f"{model.name} has {model.rows:,} rows"
            if (padding := model.rows - info.vocab_size) > 0:
                fit_detail += f"; the last {padding} are padding and are never sampled"
        except TokenizationMismatchError as error:
            fits, fit_detail = False, error.message

    words = list(subject.next_words)
    if words[0] == "prepare":
        is_overruled = any(claim.method != info.method for claim in evidence.claims[:1])
        if is_overruled and not choice.method:
            choice = replace(choice, name=info.method)
        if "--meta-path" in words:
            choice = replace(choice, meta_path=None)
        if "--tokenizer-path" in words:
            choice = replace(choice, path=None)
        if model and fits and "--model" not in words:
            words += ["--model", model.name]
        words += [*choice.flags(), *(["--dtype", dtype] if dtype else [])]
    return Verdict(
        path=path,
        kind=subject.kind,
        method=info.method,
        vocab_size=info.vocab_size,
        confidence="assumed" if subject.doubts else detection.confidence,
        fingerprint=info.fingerprint,
        meta_path=info.meta_path,
        evidence=detection.evidence,
        contradictions=(*subject.doubts, *detection.contradictions),
        fits=fits,
        fit_detail=fit_detail,
        details=_details(info) if verbose else {},
        next_command=None if fits is False else command(*words),
    )


def _details(info: TokenizationInfo) -> dict[str, str]:
    try:
        return debug.describe(restore(info))
    except TokenizationError as error:
        return {"details": " ".join([error.message, *error.hints])}
