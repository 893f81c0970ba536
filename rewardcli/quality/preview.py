"""One sample, ready to show: its text or a signal's traces, split at the crossover."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from rewardcli.dataset.reader import SplitData
from rewardcli.errors import ConfigurationError
from rewardcli.tokenization import debug
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.ids import IdsTokenizer


@dataclass(frozen=True)
class Trace:
    label: str
    natural: NDArray[Any]
    sampled: NDArray[Any]


@dataclass(frozen=True)
class Preview:
    split: str
    index: int
    crossover: int
    block_size: int
    prompt_length: int
    length: int
    prompt: str = ""
    natural: str = ""
    sampled: str = ""
    traces: tuple[Trace, ...] = ()
    """A signal has traces in place of the texts."""

    @property
    def title(self) -> str:
        natural, sampled = self.crossover - self.prompt_length, self.length - self.crossover
        prompt = f"{self.prompt_length} prompt + " if self.prompt_length else ""
        return (
            f"{self.split} {self.index}: {prompt}{natural} natural + {sampled} sampled tokens, "
            f"label {natural / max(natural + sampled, 1):.3f}"
        )


def require_index(split: SplitData, index: int) -> None:
    if not 0 <= index < split.samples:
        raise ConfigurationError(
            f"There is no sample {index}: the {split.name} split has {split.samples:,}, "
            "counted from 0."
        )


def preview(split: SplitData, tokenizer: BaseTokenizer, index: int) -> Preview:
    require_index(split, index)
    sample = split.read(index, index + 1)
    # Damaged spans are put in order, so that the row can still be shown.
    prompt_length, crossover, length = sorted(sample.spans[0].clip(max=split.block_size).tolist())
    ids = sample.ids[0, :length]
    if ids.max(initial=0) >= tokenizer.vocab_size:  # still show a damaged row, as numbers
        tokenizer = IdsTokenizer(1 << 32)
    place = split.name, index, crossover, split.block_size, prompt_length, length
    if whole := tokenizer.traces(ids):
        head = tokenizer.traces(ids[:crossover]) or {}
        parts = (Trace(label, head[label], whole[label][len(head[label]) :]) for label in whole)
        return Preview(*place, traces=tuple(parts))
    prompt, natural, sampled = debug.decode_parts(tokenizer, ids, [prompt_length, crossover])
    return Preview(*place, prompt, natural, sampled)
