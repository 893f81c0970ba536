"""Detection and encoding behind one object."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from rewardcli.errors import InputError, TokenizationError
from rewardcli.files import StrPath
from rewardcli.tokenization.base import BaseTokenizer, IdsLike
from rewardcli.tokenization.detection import Detection, Evidence, TokenizerChoice, weigh
from rewardcli.tokenization.fit import check_fit
from rewardcli.tokenization.meta import Claim, find_meta, read_meta
from rewardcli.tokenization.registry import restore


class TokenizationManager:
    """Finds the tokenizer of `data_path`, or takes it from `meta_path`, and encodes with it."""

    def __init__(self, data_path: StrPath | None = None, meta_path: StrPath | None = None) -> None:
        self.data_path = data_path
        self._given_meta = Path(meta_path) if meta_path else None
        self._choice = TokenizerChoice(meta_path=self._given_meta)
        self._evidence = Evidence()
        self._detection: Detection | None = None
        self._tokenizer: BaseTokenizer | None = None
        if data_path or meta_path:
            self._detect(data_path)

    @classmethod
    def _with(cls, choice: TokenizerChoice, evidence: Evidence) -> "TokenizationManager":
        """For the pipeline, which knows the flags and the model. A loader adds the data's part."""
        manager = cls()
        manager._choice, manager._evidence = choice, evidence
        return manager

    def _detect(self, data_path: StrPath | None, seen: Evidence | None = None) -> Detection:
        """Weigh again, with the metadata beside `data_path` and what a reader has `seen` in it."""
        if data_path and not Path(data_path).exists():
            raise InputError(f"{data_path} does not exist.")
        seen = seen or Evidence()
        claims = [*self._claims_beside(data_path), *seen.claims]
        self._evidence = replace(self._evidence, claims=claims, ids=seen.ids)
        self._detection, self._tokenizer = weigh(self._choice, self._evidence), None
        return self._detection

    def _fitted_to(self, model_name: str) -> Detection:
        """What was last detected, refused if the model cannot continue such ids."""
        assert self._detection is not None
        check_fit(self._detection, self._evidence, model_name)
        return self._detection

    def _claims_beside(self, data_path: StrPath | None) -> list[Claim]:
        meta = self._choice.meta_path or (find_meta(Path(data_path)) if data_path else None)
        return [read_meta(meta)] if meta else []

    def detect_tokenization_method(self, data_path: StrPath) -> str:
        """Adopt the tokenizer of the given metadata, or that at `data_path`; else GPT-2."""
        self.data_path, self._choice = data_path, TokenizerChoice(meta_path=self._given_meta)
        return self._detect(data_path).info.method

    def load_char_tokenization(self, meta_path: StrPath) -> None:
        self._choice = TokenizerChoice(name="char", meta_path=Path(meta_path))
        self._detect(None)

    def load_bpe_tokenization(self) -> None:
        self._choice, self._evidence = TokenizerChoice(name="bpe"), Evidence()
        self._detect(None)

    @property
    def tokenization_type(self) -> str | None:
        return self._detection.info.method if self._detection else None

    @property
    def vocab_size(self) -> int | None:
        return self._detection.info.vocab_size if self._detection else None

    @property
    def meta_path(self) -> str | None:
        return self._detection.info.meta_path if self._detection else None

    @property
    def block_alignment(self) -> int:
        """Known without a download for the tokenizers that might need one."""
        return 1 if self.tokenization_type in ("bpe", "hf") else self.tokenizer.block_alignment

    @property
    def tokenizer(self) -> BaseTokenizer:
        if self._detection is None:
            raise TokenizationError(
                "No tokenizer is loaded.",
                "Give data_path or meta_path, or call load_bpe_tokenization().",
            )
        if self._tokenizer is None:
            self._tokenizer = restore(self._detection.info)
        return self._tokenizer

    def encode(self, text: str) -> list[int]:
        ids: list[int] = np.asarray(self.tokenizer.encode(text)).tolist()
        return ids

    def decode(self, tokens: IdsLike) -> str:
        return self.tokenizer.decode(tokens)
