"""`detect`: names the tokenizer of what is at a path, and the command to try next."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from rewardcli import hub
from rewardcli.corpus.formats import open_shard, read_head
from rewardcli.corpus.layout import Corpus, TextCorpus, corpus_at, is_reward_dataset
from rewardcli.corpus.load import claims_beside, claims_of, recorded_dtype
from rewardcli.corpus.records.outline import Outline, outline_of
from rewardcli.corpus.records.record import TextOptions
from rewardcli.corpus.records.source import refuse_pipe
from rewardcli.corpus.scan import spread_of_first_ids, start_warning, width_fault
from rewardcli.corpus.shard import Shard
from rewardcli.errors import (
    InputError,
    ModelError,
    TokenizationError,
    TokenizationMismatchError,
    command,
)
from rewardcli.files import WORK
from rewardcli.models.formats.foreign import ADAPTER_CONFIG
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import evidence_of, open_base_model, open_model
from rewardcli.services.api import public
from rewardcli.services.arguments import DetectOptions
from rewardcli.services.detect_records import ReadRecord, RecordFacts, examine_records, sentences
from rewardcli.services.discovery import chosen, find_corpus
from rewardcli.services.inputs import check, choice_of, text_options_of
from rewardcli.tokenization import debug
from rewardcli.tokenization.detection import (
    Confidence,
    Evidence,
    TokenizerChoice,
    claim_of_folder,
    weigh,
)
from rewardcli.tokenization.fit import check_fit
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.meta import (
    META_NAMES,
    Claim,
    claim_of,
    claim_of_size,
    is_meta,
    read_meta,
)
from rewardcli.tokenization.registry import restore


@dataclass(frozen=True, kw_only=True)
class DetectReport:
    path: Path
    kind: str
    container: str | None
    """For a text corpus, what its first file is: plain text, JSONL, Parquet and so on."""
    fields: list[str]
    """The fields of the first records."""
    records: str | None
    """What those records hold: "documents", "answers" or "chat"."""
    chat_shape: str | None
    first_record: ReadRecord | None
    """For answers and chat, the first record as it is read."""
    unused_fields: list[str]
    method: str
    vocab_size: int
    confidence: Confidence
    fingerprint: str | None
    meta_path: str | None
    evidence: tuple[str, ...]
    contradictions: tuple[str, ...]
    fits: bool | None
    """Whether the given model fits the tokenizer; None if no model was given."""
    fit_detail: str | None
    details: dict[str, str]
    next_command: str | None
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def run(options: DetectOptions) -> DetectReport:
    """Name the tokenizer of a corpus, a model or a dataset, with the evidence."""
    idle, choice, dtype = check(options), choice_of(options), options.dtype
    path = find_corpus(options.model, options) if options.path is None else Path(options.path)
    found = _examine(path, choice, dtype, text := text_options_of(options))
    model = open_base_model(options.model) if options.model else None
    evidence = replace(evidence_of(model), claims=found.evidence.claims, ids=found.evidence.ids)
    detection = weigh(choice, evidence, trust_ids=True)
    info = detection.info

    fits = fit_detail = None
    if model:
        try:
            assumption = check_fit(detection, evidence, model.name)
            fits, fit_detail = True, f"{model.name} has a vocabulary of {model.vocab_size:,}"
            if (padding := model.vocab_size - info.vocab_size) > 0:
                fit_detail += f"; the last {padding:,} are padding or added tokens, never sampled"
            fit_detail = assumption or fit_detail
        except TokenizationMismatchError as error:
            fits, fit_detail = False, error.message

    outline, records = found.outline, RecordFacts()
    if outline and outline.first:
        records = examine_records(outline, text, info, model)
    elif options.prompt_field:
        idle.append(f"--prompt-field and --answer-field have no effect: {path} has no records.")
    warnings = (*idle, *found.warnings, *records.warnings)
    words = [*found.next_words, *records.flags]
    if words[0] == "prepare":
        stated = [claim for claim in evidence.claims if not claim.is_fallback]
        is_overruled = any(claim.method != info.method for claim in stated[:1])
        if is_overruled and not choice.method:
            choice = replace(choice, name=info.method)
        if "--meta-path" in words:
            choice = replace(choice, meta_path=None)
        if "--tokenizer-path" in words:
            choice = replace(choice, path=None)
        if model and fits and "--model" not in words:
            words += ["--model", model.name]
        elif records.kind == "chat":
            words += ["--model", "CHAT_MODEL"]  # no nanoGPT checkpoint has a template
        if records.has_short_documents and _has_end_of_text(info):
            words.append("--per-document")
        words += [*choice.flags(), *(["--dtype", dtype] if dtype else [])]
    return DetectReport(
        path=path,
        kind=found.kind,
        container=outline.container.value if outline else None,
        fields=outline.fields if outline else [],
        records=records.kind,
        chat_shape=outline.chat_shape if outline and records.kind == "chat" else None,
        first_record=records.first,
        unused_fields=list(records.unused_fields),
        method=info.method,
        vocab_size=info.vocab_size,
        confidence="assumed" if found.doubts else detection.confidence,
        fingerprint=info.fingerprint,
        meta_path=info.meta_path,
        evidence=detection.evidence,
        contradictions=(*found.doubts, *detection.contradictions),
        fits=fits,
        fit_detail=fit_detail,
        details=_details(info) if options.verbose else {},
        next_command=None if fits is False else command(*words),
        warnings=tuple(dict.fromkeys([*warnings, *(model.warnings if model else ())])),
        notes=tuple(chosen(options.path is None and path)),
    )


detect = public("detect", DetectOptions, run)


def _details(info: TokenizationInfo) -> dict[str, str]:
    try:
        return debug.describe(restore(info))
    except TokenizationError as error:
        return {"details": sentences(error)}


def _has_end_of_text(info: TokenizationInfo) -> bool:
    with suppress(TokenizationError):
        return restore(info).end_of_text is not None
    return False


_MOST_FILES = 8


@dataclass(frozen=True)
class _PathFacts:
    kind: str
    evidence: Evidence
    next_words: list[object]
    doubts: list[str] = field(default_factory=list)
    warnings: tuple[str, ...] = ()
    outline: Outline | None = None


def _examine(
    path: Path, choice: TokenizerChoice, dtype: str | None, text: TextOptions
) -> _PathFacts:
    for given in filter(None, (path, choice.meta_path)):
        refuse_pipe(given)
    if path.is_file() and (is_whole := _PARTS.get(path.name)) and is_whole(path.parent):
        path = path.parent
    if _is_reward_model(path):
        return _reward_model(path)
    if path.name == "tokenizer.json" and path.is_file():
        return _tokenizer_files(path)
    if _is_metadata(path, text):
        words: list[object] = ["prepare", "--data", path.parent, "--meta-path", path]
        return _PathFacts("metadata", Evidence(claims=[read_meta(path)]), words)
    if _is_model(path):
        model = open_model(path)
        words = ["prepare", "--model", path] if model.writes_text else _scoring(path)
        return _PathFacts("model", _model_evidence(model), words, warnings=model.warnings)
    if _is_tokenizer(path):
        return _tokenizer_files(path)

    claims = claims_beside(path if path.exists() else None, choice)
    meta = claims[0].meta_path if claims else None
    if is_reward_dataset(path) or (path / WORK).is_dir():
        return _dataset(path, claims)
    try:
        corpus = corpus_at(path, options=text)
    except InputError:
        if not meta:
            raise
        return _PathFacts("metadata", Evidence(claims=claims), ["prepare", "--meta-path", meta])
    if isinstance(corpus, TextCorpus):
        return _text(path, corpus, claims, text)
    if not path.exists() and not meta:  # a glob
        claims = claims_beside(corpus.train[0], choice)
    return _token_files(path, corpus, claims, dtype)


def _is_metadata(path: Path, text: TextOptions) -> bool:
    """A pickle, or a JSON file of one object that is not a record of text."""
    if not path.is_file() or path.suffix.lower() not in (".pkl", ".json"):
        return False
    if path.suffix.lower() == ".json":
        with suppress(InputError):
            outline = outline_of(path, text)
            is_array = read_head(path).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
            has_text = bool(outline.first) and (outline.has_text_field or outline.is_chat)
            return not (is_array or has_text or len(outline.first) > 1)
    return True


def _text(path: Path, corpus: Corpus, claims: list[Claim], options: TextOptions) -> _PathFacts:
    """A fault in the text is only a warning here, since the tokenizer can still be named."""
    words: list[object] = ["prepare", "--data", path]
    if options.encoding != TextOptions.encoding:
        words += ["--encoding", options.encoding]
    facts = _PathFacts("text", Evidence(claims=claims), words, warnings=corpus.warnings)
    try:
        outline = outline_of(corpus.train[0], options)
    except InputError as error:
        return replace(facts, warnings=(*facts.warnings, sentences(error)))
    return replace(facts, outline=outline, warnings=(*facts.warnings, *outline.warnings))


def _is_model(path: Path) -> bool:
    if path.is_dir():
        return any((path / name).is_file() for name in ("ckpt.pt", ADAPTER_CONFIG)) or (
            (path / "config.json").is_file() and any(path.glob("*.safetensors"))
        )
    if path.is_file():
        is_named = path.suffix.lower() in (".pt", ".pth", ".ckpt", ".safetensors", ".gguf")
        return is_named or read_head(path).startswith(b"PK\x03\x04")
    return len(path.parts) == 2 and hub.is_hub_name(str(path))


def _is_reward_model(path: Path) -> bool:
    has_weights = (path / "reward.safetensors").is_file() or (path / "ckpt.pt").is_file()
    return has_weights and (path / "reward.json").is_file()


def _is_tokenizer(path: Path) -> bool:
    """A folder of a tokenizer's files, and not a corpus that has them beside it."""
    if not path.is_dir() or any((path / name).exists() for name in ("train.bin", "input.txt")):
        return False
    has_meta = any(is_meta(path / name) for name in META_NAMES)
    return not has_meta and claim_of_folder(str(path)) is not None


# Files that stand for their folder, if that is the kind of folder that they belong to.
_PARTS: dict[str, Callable[[Path], bool]] = {
    "config.json": lambda folder: _is_model(folder) or _is_tokenizer(folder),
    "manifest.json": is_reward_dataset,
    "reward.json": _is_reward_model,
    **dict.fromkeys(
        ("tokenizer_config.json", "vocab.json", "vocab.txt", "merges.txt"), _is_tokenizer
    ),
}


def _scoring(path: Path) -> list[object]:
    return ["score", "--reward", path, "FILE"]


def _model_evidence(model: LanguageModel) -> Evidence:
    if claim := model.tokenizer():
        return Evidence(claims=[claim if model.dataset is None else replace(claim, certain=False)])
    return Evidence(claims=[claim_of_size(model.vocab_size)])


def _tokenizer_files(path: Path) -> _PathFacts:
    claims = list(filter(None, [claim_of_folder(str(path))]))
    return _PathFacts("tokenizer", Evidence(claims=claims), ["prepare", "--tokenizer-path", path])


def _token_files(path: Path, corpus: Corpus, claims: list[Claim], dtype: str | None) -> _PathFacts:
    files = [*corpus.train[:_MOST_FILES], *corpus.val[:_MOST_FILES]]
    shards = [open_shard(file, dtype or recorded_dtype(claims)) for file in files]
    faults = [] if dtype else [fault for shard in shards if (fault := width_fault(shard))]
    evidence = Evidence(claims=[*claims, *claims_of(shards)], ids=spread_of_first_ids(shards))
    if faults:
        doubts = list(map(sentences, faults))
        return _PathFacts("token files", evidence, ["validate-bins", path], doubts, corpus.warnings)
    warnings = (*corpus.warnings, *filter(None, map(start_warning, shards)))
    return _PathFacts("token files", evidence, ["prepare", "--data", path], warnings=warnings)


def _dataset(path: Path, claims: list[Claim]) -> _PathFacts:
    from rewardcli.dataset.reader import open_dataset  # pydantic is slow to import

    dataset = open_dataset(path)
    if info := dataset.tokenization:
        record = "manifest.json" if dataset.manifest else "its metadata"
        claims = [claim_of(info, f"{record} records {info}"), *claims]
    tables = [split.x for split in dataset.splits.values() if split.x.map().size]
    shards = [Shard(t.path, "dataset", t.dtype, 0, t.rows * t.columns) for t in tables]
    evidence = Evidence(claims=claims, ids=spread_of_first_ids(shards) if shards else None)
    return _PathFacts(f"reward dataset, format {dataset.version}", evidence, ["inspect", path])


def _reward_model(path: Path) -> _PathFacts:
    from rewardcli.reward.card import CARD, Card

    info = Card.read(path / CARD, ModelError).tokenization
    if info is None:
        raise TokenizationError(f"{path} was trained on ids alone, and records no tokenizer.")
    evidence = Evidence(claims=[claim_of(info, f"{CARD} records {info}")])
    return _PathFacts("reward model", evidence, _scoring(path))
