"""A model that runs on a server. Its name gives only its tokenizer and its BOS token."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import numpy as np

from rewardcli import hub
from rewardcli.errors import InputError, ModelError, TokenizationMismatchError
from rewardcli.files import StrPath
from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import BaseGenerator, open_generator
from rewardcli.generation.request import Request, TokenIds
from rewardcli.generation.server.client import Client, Failed, Refused
from rewardcli.generation.server.generator import ServerGenerator
from rewardcli.generation.server.pool import Pool
from rewardcli.models.formats.foreign import refuse_trainer_folder
from rewardcli.models.formats.huggingface_config import (
    LONGEST_DEFAULT_BLOCK,
    bos_of,
    context_of,
    end_ids_of,
    json_reader,
    text_config,
)
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import open_base_model
from rewardcli.options import MachineOptions
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.detection import claim_of_folder
from rewardcli.tokenization.meta import Claim

_USUAL_PARAMETERS = 8 * 10**9
_IDS_COMPARED = 256
_WRONG_MODEL = "Give the folder or hub name of the model that the server runs, for its tokenizer."


@dataclass(kw_only=True)
class ServedModel(LanguageModel):
    pool: Pool
    claim: Claim | None
    longest: int | None
    """The most tokens that a prompt and its continuation may have together, with any BOS."""

    def __post_init__(self) -> None:
        self._fit_context()

    def tokenizer(self) -> Claim | None:
        return self.claim

    def parameters(self) -> int:
        """A guess, unless the server says. It only sets how much work is done by default."""
        return self.pool.protocol.parameters or _USUAL_PARAMETERS

    def sha256(self) -> str:
        """Of what the server says about its model, since the weights cannot be seen."""
        return hashlib.sha256(json.dumps(self.pool.protocol.fingerprint).encode()).hexdigest()

    def choose_bos(self, is_wanted: bool) -> None:
        super().choose_bos(is_wanted)
        self._fit_context()

    def _fit_context(self) -> None:
        self.context = self.longest and self.longest - (self.bos is not None)
        self.default_block_size = min(self.context or 1 << 30, LONGEST_DEFAULT_BLOCK)

    def generator(self) -> ServerGenerator:
        return ServerGenerator(self.pool, self.vocab_size, self.longest, self.bos)

    def check(self, tokenizer: BaseTokenizer, sampling: Sampling) -> list[str]:
        """Refuse a server with another vocabulary, or that cannot sample so. Returns warnings."""
        ids = _plain_ids(tokenizer, min(tokenizer.vocab_size, self.vocab_size))
        warnings = [
            f"The vocabulary of {client.url} could not be compared with the tokenizer's, because "
            + ("the server does not decode ids." if ids else "the tokenizer gives no text.")
            for client in self.pool.reachable
            if not (ids and self._compare_vocabulary(client, tokenizer, ids))
        ]
        trials = [Request(ids[:1] or [0], 1)] * len(self.pool.reachable)  # each server gets one
        self.generator().generate(trials, sampling)
        return warnings

    def _compare_vocabulary(self, client: Client, tokenizer: BaseTokenizer, ids: list[int]) -> bool:
        """Returns False if the server cannot decode ids. Raises if it decodes them otherwise."""

        def theirs(some: list[int]) -> str | None:
            try:
                return self.pool.patiently(client, partial(self.pool.protocol.decode, client, some))
            except (Refused, Failed) as error:
                # An id that it cannot decode may give 500. Other failures say nothing about that.
                if isinstance(error, Failed) and error.status != 500:
                    raise
                return None

        def agree(some: list[int]) -> bool:
            # Tokenizers differ in the spaces that they put around a text and its punctuation.
            text = theirs(some)
            return text is not None and _unspaced(text) == _unspaced(tokenizer.decode(some))

        if agree(ids):
            return True
        if theirs(ids[:1]) is None:
            return False
        while len(ids) > 1:
            first, second = ids[: len(ids) // 2], ids[len(ids) // 2 :]
            ids = second if agree(first) else first
        if agree(ids):  # the one request that failed did so by chance
            return False
        text = theirs(ids)
        raise TokenizationMismatchError(
            f"{client.url} runs {self.pool.protocol}, which has another vocabulary: id {ids[0]:,} "
            f"is {client.quote(repr(text)) if text else 'nothing'} there, and "
            f"{tokenizer.decode(ids)!r} in the tokenizer.",
            _WRONG_MODEL,
        )

    def save(self, gpt: object, folder: Path) -> NoReturn:
        self._transformer("cpu")

    def _paths(self) -> list[Path]:
        return []

    def _transformer(self, device: object) -> NoReturn:
        raise ModelError(f"{self.name} runs on a server, which gives neither weights nor logits.")

    def _decoder(self, runtime: object) -> NoReturn:
        self._transformer("cpu")


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _plain_ids(tokenizer: BaseTokenizer, size: int) -> list[int]:
    """Ids from all over the vocabulary that are whole characters, and are no special tokens."""
    if tokenizer.display_kind != "text" or tokenizer.decoding_doubt:
        return []
    spread = np.unique(np.linspace(0, size - 1, _IDS_COMPARED).astype(int)).tolist()
    texts = {i: tokenizer.decode([i]).strip() for i in spread}
    return [
        i
        for i, text in texts.items()
        if text and text.isprintable() and "\ufffd" not in text
        if text not in tokenizer.special_tokens and text[0] + text[-1] not in ("<>", "[]")
    ]


def open_served_model(name: StrPath, pool: Pool, revision: str | None = None) -> ServedModel:
    """`name` is a model's or a tokenizer's folder or hub name, or a nanoGPT checkpoint.

    Of a folder or hub repository, only the small JSON and vocabulary files are read.
    """
    path, protocol = Path(name), pool.protocol
    if path.suffix == ".gguf":
        raise ModelError(
            f"The tokenizer inside {name} cannot be read.",
            "Give the folder or hub name of the model that it was converted from.",
        )
    is_checkpoint = path.is_file() or (
        (path / "ckpt.pt").is_file() and not (path / "config.json").is_file()
    )
    if is_checkpoint or not (path.is_dir() or hub.is_hub_name(str(name))):
        local = open_base_model(name)
        own = _Settings(local.name, local.tokenizer(), local.vocab_size, local.context)
        own.bos, own.listed_bos, own.dataset = local.bos, local.listed_bos, local.dataset
    else:
        own = _settings_in(str(name) if path.is_dir() else hub.repo_id(str(name)), revision)
        if not (own.claim or own.vocab_size):
            refuse_trainer_folder(path, "holds no tokenizer and no config.json")
    size = protocol.vocab_size or own.vocab_size or (own.claim and own.claim.info().vocab_size)
    if not size:
        raise InputError(f"{name} holds no tokenizer and no config.json.", _WRONG_MODEL)
    if own.vocab_size not in (None, size):
        raise TokenizationMismatchError(
            f"The server runs {protocol}, which has a vocabulary of {size:,}, but {own.name} has "
            f"one of {own.vocab_size:,}.",
            _WRONG_MODEL,
        )
    return ServedModel(
        name=own.name,
        vocab_size=size,
        context=None,
        context_note="That is the most that the server takes." if protocol.longest else None,
        default_block_size=LONGEST_DEFAULT_BLOCK,
        summary=f"served as {protocol}",
        dataset=own.dataset,
        revision=own.revision,
        warnings=tuple(pool.warnings),
        bos=own.bos,
        listed_bos=own.listed_bos,
        end_ids=tuple(i for i in own.end_ids if i < size),
        pool=pool,
        claim=own.claim,
        longest=protocol.longest or own.context,
    )


@dataclass
class _Settings:
    """What a served model's own files say."""

    name: str
    claim: Claim | None
    vocab_size: int | None
    context: int | None
    bos: int | None = None
    listed_bos: int | None = None
    end_ids: tuple[int, ...] = ()
    dataset: str | None = None
    revision: str | None = None


def _settings_in(source: str, revision: str | None) -> _Settings:
    """The architecture is the server's business, so no setting of it is refused here."""
    path = hub.fetch(source, "config.json", revision)
    revision = hub.revision_of(source, path) if path else None
    read = json_reader(source, revision)
    config = read("config.json") or {}
    size, (bos, needs_bos) = text_config(config).get("vocab_size"), bos_of(config, read)
    return _Settings(
        source,
        claim_of_folder(source),
        size if type(size) is int else None,
        context_of(config, source)[0],
        bos=bos if needs_bos else None,
        listed_bos=bos,
        end_ids=end_ids_of(config, read),
        revision=revision,
    )


def generator_for(
    model: LanguageModel,
    tokens: float,
    machine: MachineOptions,
    trial: Iterable[TokenIds] = (),
    temperature: float = 1.0,
) -> BaseGenerator:
    """As `open_generator`, for a model that may be on a server."""
    if isinstance(model, ServedModel):
        return model.generator()
    return open_generator(
        model,
        tokens,
        device=machine.device,
        precision=machine.precision,
        kernel=machine.kernel,
        trial=trial,
        temperature=temperature,
    )
