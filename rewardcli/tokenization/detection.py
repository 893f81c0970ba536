"""Decides which tokenizer made some data, from the flags, its metadata, the model and its ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from rewardcli import hub
from rewardcli.errors import ConfigurationError, RewardDataPrepError, TokenizationError
from rewardcli.tokenization import gpt2, vocab_merges
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.info import IDS_ONLY, TokenizationInfo
from rewardcli.tokenization.meta import (
    USE_IDS,
    Claim,
    claim_of,
    claim_of_size,
    find_meta,
    read_meta,
)
from rewardcli.tokenization.registry import build_tokenizer, extends, option_names

Confidence = Literal["certain", "inferred", "assumed"]
HIGH_IDS = 10_000
IDS_REACH = "ids reach"  # how one contradiction begins, for callers that report it in more detail
# Vocabularies in formats that we do not read.
_OTHER_VOCABULARIES = ("tokenizer.model", "spiece.model", "vocab.txt", "vocab.json", "encoder.json")


@dataclass(frozen=True, kw_only=True)
class TokenizerChoice:
    """The tokenizer flags, as given."""

    name: str = "auto"
    meta_path: Path | None = None
    path: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def method(self) -> str | None:
        return None if self.name.lower() == "auto" else self.name.lower()

    @property
    def may_ignore_meta(self) -> bool:
        """Whether a meta file is given with a tokenizer that has vocabulary files of its own."""
        return self.meta_path is not None and self.method in ("bpe", "hf")

    def flags(self) -> list[object]:
        """The command-line arguments that pass this choice on to another command."""
        pairs: list[tuple[str, object]] = [
            ("--tokenization", self.method),
            ("--meta-path", self.meta_path),
            ("--tokenizer-path", self.path),
            *(("--tokenizer-option", f"{key}={value}") for key, value in self.options.items()),
        ]
        return [word for pair in pairs if pair[1] for word in pair]


NO_CHOICE = TokenizerChoice()


@dataclass(frozen=True)
class IdSpread:
    count: int
    largest: int
    high_share: float
    """The share of ids that are `HIGH_IDS` or more. One stray id barely changes it."""
    largest_but_strays: int | None = None
    """The largest id, once a few beyond GPT-2's range are set aside."""

    @property
    def looks_like_gpt2(self) -> bool:
        # Any long text reaches GPT-2's last few hundred ids, which a vocabulary of 49,152 lacks.
        floor = 49_500 if self.count >= 20_000 else 40_000
        top = self.largest_but_strays or self.largest
        return floor <= top < gpt2.VOCAB_SIZE and self.high_share >= 0.01


@dataclass(frozen=True, kw_only=True)
class Evidence:
    claims: Sequence[Claim] = ()
    """What the data's own metadata, headers and side files say, the most reliable first."""
    ids: IdSpread | None = None
    """None if the data is text."""
    model: Claim | None = None
    """The model's own tokenizer, if that is known."""
    model_vocab_size: int | None = None
    model_dataset: str | None = None
    """The name of the data folder that a nanoGPT checkpoint says it was trained on."""
    model_end_ids: tuple[int, ...] = ()
    """The EOS ids in the model's generation config."""


@dataclass(frozen=True)
class Detection:
    info: TokenizationInfo
    confidence: Confidence
    evidence: tuple[str, ...]
    contradictions: tuple[str, ...] = ()
    fit_warning: str | None = None
    """What had to be assumed for a model to fit this tokenizer."""


def claim_of_folder(source: str) -> Claim | None:
    """The tokenizer whose files are in a model's or tokenizer's folder, or on the hub."""
    if Path(source).is_file():
        return Claim("hf", f"{source} is given as a tokenizer.json", {"path": source})
    if Path(source).is_dir() and (meta := find_meta(Path(source))):
        return read_meta(meta)
    if gpt2.files(source, optional=True) and not _adds_tokens(source):
        return Claim("bpe", f"{source} holds GPT-2's vocabulary", {"path": source})
    if hub.fetch(source, "tokenizer.json"):
        return Claim("hf", f"{source} holds a tokenizer.json", {"path": source})
    if vocab_merges.files(source):
        if reason := vocab_merges.objection(source):
            return _unreadable(source, f"a vocab.json and merges.txt, but {reason}")
        return Claim("hf", f"{source} holds its own vocab.json and merges.txt", {"path": source})
    for name in _OTHER_VOCABULARIES:
        if hub.fetch(source, name, optional=True):
            return _unreadable(source, f"its vocabulary as {name}, which cannot be read alone")
    return None


def _unreadable(source: str, what: str) -> Claim | None:
    """A model whose vocabulary we cannot read must still not be taken for GPT-2."""
    size = hub.settings_of(source, "config.json").get("vocab_size")
    if type(size) is not int:
        return None
    fault = f"{source} holds {what}"
    return Claim(IDS_ONLY, fault, {"vocab_size": size}, size, certain=False, fault=fault)


def claims_of_metadata(path: Path | None, choice: TokenizerChoice) -> list[Claim]:
    """What the metadata file says: the one that the flags give, or else the one beside `path`.

    Under `--tokenization ids`, a file that cannot be used only gives a warning.
    """
    try:
        meta = choice.meta_path or (find_meta(path) if path else None)
        claims = [read_meta(meta)] if meta else []
    except RewardDataPrepError as error:
        if choice.method != IDS_ONLY or (choice.meta_path and not choice.meta_path.is_file()):
            raise
        return [Claim(IDS_ONLY, error.message, fault=error.message)]
    if path and not (claims and claims[0].certain):
        folder = path if path.is_dir() else path.parent
        if (folder / "tokenizer.json").is_file() or vocab_merges.files(str(folder)):
            evidence = f"a tokenizer's files lie beside the ids, in {folder}"
            claims.append(Claim("hf", evidence, {"path": str(folder)}, is_fallback=True))
    return claims


def _adds_tokens(source: str) -> bool:
    return hub.fetch(source, "added_tokens.json", optional=True) is not None


def weigh(choice: TokenizerChoice, evidence: Evidence, *, trust_ids: bool = False) -> Detection:
    """Flags win over metadata, metadata over the model, and the model over a guess.

    Metadata that the ids contradict still wins, so that each bad id is then reported, unless
    `trust_ids` is set. Then metadata that is plainly stale gives way to the ids.
    """
    claims, unreachable = _within_reach(evidence, bool(choice.method or choice.path))
    if choice.path is not None and choice.method is None:
        given = claim_of_folder(choice.path)
        if given is None or given.fault:
            raise TokenizationError(
                f"{choice.path} holds no tokenizer.json, meta file, or vocab.json with merges.txt "
                "that can be used.",
                "Check --tokenizer-path.",
                vocab_merges.CONVERT,
            )
        claims.insert(0, given)

    confidence: Confidence
    if choice.method is not None:
        winner, confidence = _named(choice, claims, evidence), "certain"
    elif claims and not (trust_ids and _is_stale(claims[0], evidence.ids)):
        winner = _completed_by_model(claims[0], evidence.model)
        confidence = "certain" if winner.certain else "inferred"
    else:
        winner, confidence = _guess(evidence)
    if evidence.ids and confidence != "certain" and winner.fingerprint == gpt2.FINGERPRINT:
        winner = _own_vocabulary(evidence.claims, evidence.ids, unreachable) or winner

    info = _with_options(winner, choice)
    agreeing, contradictions = [winner.evidence], unreachable
    for claim in claims:
        if claim.evidence in winner.evidence:
            continue
        if _contradicts(claim, info):
            contradictions.append(f"{claim.evidence}, but the tokenizer is taken to be {info}")
        else:
            agreeing.append(claim.evidence)
    if evidence.ids and evidence.ids.largest >= info.vocab_size:
        contradictions.append(
            f"{IDS_REACH} {evidence.ids.largest:,}, beyond the vocabulary ({info})"
        )
    elif evidence.ids and confidence == "certain":
        agreeing.append(f"the {evidence.ids.count:,} ids read are all below {info.vocab_size:,}")
    return Detection(info, confidence, tuple(agreeing), tuple(contradictions))


def _within_reach(evidence: Evidence, is_chosen: bool) -> tuple[list[Claim], list[str]]:
    """Sets aside a named tokenizer that does not load, since work on ids must need no download."""
    claims, unreachable = [], []
    for claim in evidence.claims:
        if claim.is_fallback:
            continue
        if claim.fault and claim.vocab_size is None:
            unreachable.append(f"{claim.fault} That file is ignored")
            continue
        try:
            if evidence.ids and claim.vocab_size is None:
                claim.info()
            claims.append(claim)
        except RewardDataPrepError as error:
            if isinstance(error, hub.HubError) and not is_chosen:  # or an outage would change it
                raise hub.HubError(error.message, *error.hints, USE_IDS) from error
            unreachable.append(
                f"{claim.evidence}, which does not load here (--tokenizer-path can supply it), "
                f"so it is ignored. {error.message.rstrip('.')}"
            )
    return claims, unreachable


def _own_vocabulary(claims: Sequence[Claim], ids: IdSpread, doubts: list[str]) -> Claim | None:
    """A tokenizer beside the ids that holds them all and is not GPT-2's, as was guessed."""
    for claim in claims:
        if claim.is_fallback and not gpt2.files(claim.options["path"]):
            try:
                info = claim.info()
            except RewardDataPrepError as error:
                doubts.append(f"{claim.evidence}, but they do not load ({error.message})")
                continue
            if ids.largest < info.vocab_size and not extends(info, gpt2.INFO):
                return claim
    return None


def _contradicts(claim: Claim, info: TokenizationInfo) -> bool:
    if claim.vocab_size is None:  # not worth a download
        return False
    return claim.info().difference(info) is not None


def _is_stale(claim: Claim, ids: IdSpread | None) -> bool:
    return bool(ids and ids.looks_like_gpt2 and (claim.vocab_size or 1 << 32) <= ids.largest)


def _completed_by_model(claim: Claim, model: Claim | None) -> Claim:
    """If the claim is only a size, and the model's tokenizer has that size, use the model's."""
    if claim.method == IDS_ONLY and model and model.info().vocab_size == claim.vocab_size:
        return replace(model, evidence=f"{claim.evidence}; {model.evidence}", certain=False)
    return claim


def _named(choice: TokenizerChoice, claims: Sequence[Claim], evidence: Evidence) -> Claim:
    method, flag = choice.method, f"--tokenization says {choice.method}"
    assert method is not None
    for claim in [*claims, evidence.model]:
        if claim and claim.method == method:
            return replace(claim, evidence=f"{flag}; {claim.evidence}")
    options: dict[str, Any] = {}
    if method == IDS_ONLY:
        sizes = [claim.vocab_size for claim in claims] + [evidence.model_vocab_size]
        sizes.append(evidence.ids.largest + 1 if evidence.ids else None)
        options["vocab_size"] = next(filter(None, sizes), None)
    elif evidence.model and "path" in evidence.model.options and method == "hf":
        options["path"] = evidence.model.options["path"]
    return Claim(method, flag, options)


def _guess(evidence: Evidence) -> tuple[Claim, Confidence]:
    ids, model, model_size = evidence.ids, evidence.model, evidence.model_vocab_size
    if ids is None:
        if model and model.fault:
            raise TokenizationError(
                f"Text cannot be encoded for this model: {model.fault}.",
                vocab_merges.CONVERT,
                "Or give token files that were made with its tokenizer.",
            )
        if model:
            return model, "inferred"
        if model_size in (gpt2.VOCAB_SIZE, gpt2.PADDED_SIZE):
            return claim_of_size(model_size), "inferred"
        reason = "no meta.pkl names a tokenizer, so GPT-2 is assumed, as nanoGPT does"
        return claim_of(gpt2.INFO, reason), "assumed"

    if model:
        size = model.info().vocab_size
        could_be_gpt2 = ids.looks_like_gpt2 and size >= gpt2.VOCAB_SIZE and not model.fault
        if size / 2 <= ids.largest + 1 <= size and not could_be_gpt2:
            reason = f"{model.evidence}, and the ids (up to {ids.largest:,}) span that vocabulary"
            return replace(model, evidence=reason), "inferred"
    if ids.looks_like_gpt2:
        top = ids.largest_but_strays or ids.largest
        reason = f"the ids spread over GPT-2's range (up to {top:,} of 50,257)"
        return claim_of(gpt2.INFO, reason), "inferred"
    doubt = "beyond its range" if ids.largest >= gpt2.VOCAB_SIZE else "short of its 50,257"
    reason = (
        f"no metadata names a tokenizer, and GPT-2 is doubtful: the largest id is "
        f"{ids.largest:,}, {doubt}; the ids are treated as plain numbers"
    )
    size = model_size or ids.largest + 1
    return Claim(IDS_ONLY, reason, {"vocab_size": size}, size), "assumed"


def _with_options(claim: Claim, choice: TokenizerChoice) -> TokenizationInfo:
    options = dict(choice.options)
    if choice.path is not None and choice.method is not None:
        if "path" not in option_names(claim.method):
            raise ConfigurationError(
                f"The {claim.method} tokenizer reads nothing from --tokenizer-path.",
                "Drop that flag, or give a meta.pkl with --meta-path.",
            )
        options["path"] = choice.path
    if not options and claim.vocab_size is not None:
        return claim.info()
    tokenizer = build_tokenizer(claim.method, **{**claim.options, **options})
    if tokenizer.needs_fit:
        raise TokenizationError(
            f"The {claim.method} tokenizer needs its vocabulary, and no meta.pkl or meta.json "
            "with one was given or found beside the data.",
            "Give the one that the model was trained with: --meta-path FILE",
        )
    return tokenizer.info(None if claim.meta_path is None else str(claim.meta_path))


def unfitted(choice: TokenizerChoice) -> BaseTokenizer | None:
    """The tokenizer that the flags name, if they leave it to learn its vocabulary from a corpus."""
    if choice.method is None or choice.meta_path or choice.path:
        return None
    tokenizer = build_tokenizer(choice.method, **choice.options)
    return tokenizer if tokenizer.needs_fit else None
