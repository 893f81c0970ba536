"""What is on record about a tokenizer: enough to compare it and to build it again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

IDS_ONLY = "ids"  # the method of a vocabulary of which only the size is known


@dataclass(frozen=True)
class TokenizationInfo:
    method: str
    """A registered tokenizer name."""
    vocab_size: int
    meta_path: str | None = None
    """The metadata file that the tokenizer came from, as it was given."""
    fingerprint: str | None = field(default=None, kw_only=True)
    """SHA-256 of the id-to-token mapping; None where the mapping is not known."""
    options: Mapping[str, Any] = field(default_factory=dict, kw_only=True, repr=False, hash=False)
    """What `build_tokenizer(method, **options)` needs. A char vocabulary is here whole."""

    def __post_init__(self) -> None:
        if self.meta_path is not None:
            object.__setattr__(self, "meta_path", str(self.meta_path))

    def to_dict(self) -> dict[str, Any]:
        result = {f.name: getattr(self, f.name) for f in fields(self)}
        if self.fingerprint is None and not self.options:
            del result["fingerprint"], result["options"]  # the old interface's three keys
        return result

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})

    def __str__(self) -> str:
        return f"{self.method}, {self.vocab_size:,} ids"

    def difference(self, other: "TokenizationInfo") -> str | None:
        """Why ids from one cannot be read with the other; None if nothing known says so."""
        if self.vocab_size == other.vocab_size:
            if self.fingerprint and other.fingerprint:
                if self.fingerprint == other.fingerprint:
                    return None  # GPT-2 is one vocabulary, through tiktoken or tokenizers
                return (
                    f"both have {self.vocab_size:,} ids, but the ids stand for different tokens "
                    f"(fingerprints {self.fingerprint[:12]} and {other.fingerprint[:12]})"
                )
            if self.method == other.method or IDS_ONLY in (self.method, other.method):
                return None
        return f"one is {self}, the other {other}"
