"""Checks that a model reads the data's ids as the same tokens as the data's tokenizer does."""

from rewardcli.errors import TokenizationMismatchError
from rewardcli.tokenization.detection import Detection, Evidence
from rewardcli.tokenization.info import IDS_ONLY


def rows_fit(rows: int, vocab_size: int) -> bool:
    """Trainers pad the embedding to a multiple of 64 for speed, by a little."""
    padding = rows - vocab_size
    return padding == 0 or (rows % 64 == 0 and 0 < padding <= max(128, vocab_size / 100))


def check_fit(detection: Detection, evidence: Evidence, model_name: str) -> None:
    info, size, ids = detection.info, evidence.model_vocab_size, evidence.ids
    assert size is not None
    hint = "Use the model that was trained on this data, or the data that the model was trained on."
    own = evidence.model.info() if evidence.model else None
    is_own = bool(own and own.fingerprint and own.fingerprint == info.fingerprint)

    if not (is_own or rows_fit(size, info.vocab_size)):
        raise TokenizationMismatchError(
            f"The data's tokenizer has {info.vocab_size:,} ids ({info.method}), but {model_name} "
            f"has a vocabulary of {size:,}.",
            f"The tokenizer is taken to be {info.method} because {detection.evidence[0]}.",
            hint,
        )
    if evidence.model and own and info.fingerprint and (difference := info.difference(own)):
        raise TokenizationMismatchError(
            f"The data and {model_name} use different tokenizers: {difference}.",
            f"The data: {detection.evidence[0]}.",
            f"The model: {evidence.model.evidence}.",
            hint,
        )
    if ids and ids.largest >= size and ids.largest < info.vocab_size:
        raise TokenizationMismatchError(
            f"The data holds id {ids.largest:,}, but {model_name} has a vocabulary of only "
            f"{size:,}.",
            hint,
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
