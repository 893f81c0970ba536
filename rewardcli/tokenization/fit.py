"""Checks that a model reads the data's ids as the same tokens as the data's tokenizer does."""

from pathlib import Path

from rewardcli.errors import TokenizationMismatchError
from rewardcli.tokenization import gpt2
from rewardcli.tokenization.detection import Detection, Evidence
from rewardcli.tokenization.info import IDS_ONLY, TokenizationInfo
from rewardcli.tokenization.registry import extends

_MOST_ADDED = 128
_WRONG_MODEL = (
    "Use the model that was trained on this data, or the data that the model was trained on."
)


def size_fits(model_size: int, vocab_size: int) -> bool:
    """Trainers pad the embedding to a multiple of 64 for speed, by a little."""
    padding = model_size - vocab_size
    return padding == 0 or (model_size % 64 == 0 and 0 < padding <= max(128, vocab_size / 100))


def may_be_trained_on(model_size: int, info: TokenizationInfo) -> bool:
    """Whether nanoGPT's train.py gives a model this vocabulary size for data with `info`."""
    is_default = model_size == gpt2.PADDED_SIZE and _gets_default_size(info)
    return is_default or size_fits(model_size, info.vocab_size)


def _gets_default_size(info: TokenizationInfo) -> bool:
    """Whether nanoGPT's train.py gives this data a vocabulary of 50,304, for lack of a meta.pkl."""
    meta = Path(info.meta_path or "")
    is_smaller = info.vocab_size < gpt2.PADDED_SIZE
    return is_smaller and meta.name == "meta.json" and not meta.with_name("meta.pkl").exists()


def check_fit(detection: Detection, evidence: Evidence, model_name: str) -> str | None:
    """Raises if the model does not fit. Returns a warning if its fit rests on an assumption."""
    info = detection.info
    own = evidence.model.info() if evidence.model else None
    warning = None
    if not (own and extends(own, info)):
        warning = _check_size(detection, evidence, model_name)
        if evidence.model and own and info.fingerprint and (difference := info.difference(own)):
            is_guess = detection.confidence != "certain" and own.method == "hf"
            raise TokenizationMismatchError(
                f"The data and {model_name} use different tokenizers: {difference}.",
                f"The data: {detection.evidence[0]}.",
                f"The model: {evidence.model.evidence}.",
                _WRONG_MODEL,
                *["If the ids are the model's own, add --tokenization hf."] * is_guess,
            )
    _check_ids(detection, evidence, model_name)
    return warning


def _check_size(detection: Detection, evidence: Evidence, model_name: str) -> str | None:
    info, size = detection.info, evidence.model_vocab_size
    assert size is not None
    if size_fits(size, info.vocab_size):
        return None
    if 0 < size - info.vocab_size <= min(_MOST_ADDED, info.vocab_size / 100):
        return (
            f"{model_name} has a vocabulary of {size:,}, and the data's tokenizer has "
            f"{info.vocab_size:,} ids. The rest are taken to be added tokens, and are not sampled."
        )
    hints = [_WRONG_MODEL]
    if size == gpt2.PADDED_SIZE and evidence.model is None and _gets_default_size(info):
        folder = Path(str(info.meta_path)).absolute().parent
        is_plausible = evidence.model_dataset is None and info.method not in ("char", IDS_ONLY)
        if is_plausible or evidence.model_dataset == folder.name:
            return (
                f"{model_name} has a vocabulary of {size:,}, which nanoGPT's train.py gives to "
                f"any data without a meta.pkl. It is assumed to have been trained on {folder}."
            )
        if evidence.model_dataset:
            hints.append(f"It was trained on data/{evidence.model_dataset}, not on {folder}.")
    raise TokenizationMismatchError(
        f"The data's tokenizer has {info.vocab_size:,} ids ({info.method}), but {model_name} "
        f"has a vocabulary of {size:,}.",
        f"The tokenizer is taken to be {info.method} because {detection.evidence[0]}.",
        *hints,
    )


def _check_ids(detection: Detection, evidence: Evidence, model_name: str) -> None:
    info, size, ids = detection.info, evidence.model_vocab_size, evidence.ids
    assert size is not None
    if ids and ids.largest >= size and ids.largest < info.vocab_size:
        raise TokenizationMismatchError(
            f"The data holds id {ids.largest:,}, but {model_name} has a vocabulary of only "
            f"{size:,}.",
            _WRONG_MODEL,
        )
    for claim in evidence.claims:
        claimed = claim.vocab_size or info.vocab_size
        if ids and claim.fingerprint and ids.largest < claimed < info.vocab_size:
            raise TokenizationMismatchError(
                f"The ids are to be read as {info}, but {claim.evidence}, and they all fit that.",
                "Drop --tokenization, or remove that file if it is stale.",
            )
    is_guess = detection.confidence == "assumed" and info.method == IDS_ONLY
    if ids and is_guess and ids.largest + 1 < size / 2:
        raise TokenizationMismatchError(
            f"The ids stop at {ids.largest:,}, far below the vocabulary size of {model_name} "
            f"({size:,}), and no metadata says what they are.",
            "Give their meta.pkl with --meta-path, and a model that was trained on them.",
            "If they do belong to this model, say so: --tokenization ids (or bpe, or hf).",
        )
