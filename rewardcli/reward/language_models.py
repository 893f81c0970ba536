"""The base model and the judge of a reward: keeping them with it, and opening them again."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from rewardcli.errors import InputError, ModelError
from rewardcli.generation.generator import Generator, open_generator
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import open_base_model
from rewardcli.reward.card import (
    BASE_MODEL,
    HALF_PRECISIONS,
    JUDGE,
    JUDGE_TOKENIZER,
    Card,
    StoredModel,
)
from rewardcli.reward.judge import Judge, Translation, judges_tokenizer, other_tokenizer
from rewardcli.reward.scorer import Array
from rewardcli.reward.statistics import TokenStatistics, statistics_of
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.meta import claim_of_size, read_meta
from rewardcli.tokenization.registry import restore

BASE_TASK, JUDGE_TASK = "Running the base model", "Running the judge"
_SHARD_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class LanguageModels:
    """Loaded, and ready to measure texts in the reward's own ids."""

    base: TokenStatistics | None = None
    judge: Judge | None = None

    @property
    def notes(self) -> list[str]:
        """What the user should know about how they run."""
        return list(dict.fromkeys(note for one in self._loaded for note in one.generator.notes))

    @contextmanager
    def remembering(self) -> Iterator[None]:
        with ExitStack() as stack:
            for one in self._loaded:
                stack.enter_context(one.remembering())
            yield

    @property
    def _loaded(self) -> list[TokenStatistics]:
        return list(filter(None, (self.base, self.judge.statistics if self.judge else None)))


@dataclass(frozen=True)
class KeptModels:
    """The records by which a reward finds its language models."""

    base: StoredModel | None = None
    judge: StoredModel | None = None
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, card: Card) -> "KeptModels":
        unrecorded = StoredModel(name=BASE_MODEL) if card.uses_base_model else None  # version 1
        return cls(card.base_model or unrecorded, card.judge)

    def open(
        self,
        folder: Path,
        info: TokenizationInfo | None,
        tokenizer: BaseTokenizer | None,
        device: torch.device,
        tokens: float,
        precision: str,
        trial: Sequence[Array] = (),
    ) -> LanguageModels:
        """`tokens` is about how many they will read, which decides whether to compile kernels.

        With `trial` texts, they may read in int16 on the CPU. Only training gives any: int16 can
        move a judge's score by 5e-3, and a stored reward must keep its scores to 1e-3.
        """

        def measure(
            record: StoredModel, part: str, size: int | None, task: str, texts: Iterable[Array]
        ) -> TokenStatistics:
            model = _reopen(record, folder / part)
            generator = reading_generator(model, tokens, device, precision, texts)
            return statistics_of(generator, min(size or model.vocab_size, model.vocab_size), task)

        size, base, judge = info.vocab_size if info else None, None, None
        if self.base:
            base = measure(self.base, BASE_MODEL, size, BASE_TASK, trial)
        if self.judge:
            translation = None
            if self.judge.has_tokenizer:
                assert tokenizer is not None
                theirs = restore(read_meta(folder / JUDGE_TOKENIZER / "meta.json").info())
                size, translation = theirs.vocab_size, Translation(tokenizer, theirs)
            texts = (translation(ids)[0] if translation else ids for ids in trial)
            judge = Judge(measure(self.judge, JUDGE, size, JUDGE_TASK, texts), translation)
        return LanguageModels(base, judge)


def reading_generator(
    model: LanguageModel,
    tokens: float,
    device: torch.device,
    precision: str,
    trial: Iterable[Array] = (),
) -> Generator:
    """Half precision moves scores by far more than 1e-3, so a reward's "auto" never means it."""
    precision = "float32" if precision == "auto" and device.type != "cpu" else precision
    return open_generator(model, tokens, device=str(device), precision=precision, trial=trial)


def idle_precision(precision: str, models: LanguageModels) -> tuple[str, ...]:
    is_idle = precision in HALF_PRECISIONS and not (models.base or models.judge)
    return ("--precision has no effect on a reward that runs no base model or judge.",) * is_idle


def keep(
    folder: Path,
    base: LanguageModel | None,
    judge: LanguageModel | None,
    info: TokenizationInfo | None,
    tokenizer: BaseTokenizer | None,
) -> KeptModels:
    """Record the models for the reward in `folder`, which has that tokenizer if it is at hand."""
    kept = KeptModels(base=_keep(base, folder / BASE_MODEL) if base else None)
    if judge is None:
        return kept
    theirs = other_tokenizer(judge, info, bool(tokenizer and tokenizer.display_kind == "text"))
    own = (judge.tokenizer() or claim_of_size(judge.vocab_size)).info()
    if theirs:
        judges_tokenizer(theirs).save(folder / JUDGE_TOKENIZER)
    elif not (info and info.fingerprint and own.fingerprint):
        assumed = (
            f"The judge, {judge.name}, is taken to use the dataset's ids. Its vocabulary has the "
            "right size, but the tokens cannot be compared."
        )
        kept = replace(kept, warnings=(assumed,))
    record = _keep(judge, folder / JUDGE).model_copy(update={"has_tokenizer": bool(theirs)})
    return replace(kept, judge=record)


def _keep(model: LanguageModel, copy: Path) -> StoredModel:
    """A hub model is named. A local one is copied, and from then on only the copy is read."""
    if model.revision:
        return StoredModel(
            name=model.name, revision=model.revision, sha256=model.sha256(), bos_id=model.bos
        )
    copy.mkdir()
    first, *weights = model.files()
    shutil.copyfile(first, copy / (first.name if weights else "ckpt.pt"))
    index = first.with_name(_SHARD_INDEX)
    for path in [*weights, index] if weights and index.is_file() else weights:
        shutil.copyfile(path, copy / path.name)
    model.files()  # raises if it was saved again while it was being copied
    return StoredModel(name=model.name, sha256=model.sha256(), bos_id=model.bos)


def _reopen(record: StoredModel, copy: Path) -> LanguageModel:
    # A relative path could be taken for a hub name.
    where = record.name if record.revision else copy.absolute()
    try:
        model = open_base_model(where, record.revision)
    except (ModelError, InputError) as error:  # their hints are about --model
        hint = "Copy the reward's whole folder again, or train again."
        if record.revision:
            hint = (
                f"The reward runs revision {record.revision} of {record.name}, which must be on "
                "the hub or in this machine's Hugging Face cache."
            )
        raise type(error)(error.message, hint) from error
    model.bos = record.bos_id
    if record.sha256 and model.sha256() != record.sha256:
        raise ModelError(
            f"{where} is not the model that this reward was trained with: its checksum differs.",
            "Copy the reward's whole folder again, or train again.",
        )
    return model
