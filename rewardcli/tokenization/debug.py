"""Debug output about any tokenizer. What is particular to one comes from the tokenizer."""

from collections.abc import Mapping, Sequence

from rewardcli.errors import RewardDataPrepError
from rewardcli.tokenization.base import BaseTokenizer, IdsLike
from rewardcli.tokenization.ids import IdsTokenizer
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.registry import restore


def describe(tokenizer: BaseTokenizer) -> dict[str, str]:
    common = {
        "reads": tokenizer.input_kind,
        "vocabulary": f"{tokenizer.vocab_size:,} ids",
        "fingerprint": tokenizer.fingerprint or "not known",
    }
    if tokenizer.block_alignment > 1:
        common["blocks start at"] = f"multiples of {tokenizer.block_alignment} ids"
    return common | tokenizer.details()


def for_display(
    info: TokenizationInfo, options: Mapping[str, str] | None = None
) -> tuple[BaseTokenizer, str | None]:
    """The recorded tokenizer; or, where it is not at hand, one that shows numbers and why."""
    try:
        tokenizer = restore(info, options)
        tokenizer.decode([0])  # some load their files on first use
    except RewardDataPrepError as error:
        reason = " ".join(["Ids are shown as numbers.", error.message, *error.hints])
        return IdsTokenizer(info.vocab_size), reason
    return tokenizer, None


def decode_parts(tokenizer: BaseTokenizer, ids: IdsLike, cuts: Sequence[int]) -> list[str]:
    """The decoded `ids`, cut where the tokens at `cuts` begin.

    Decoding the parts alone would break a character that spans two tokens, and drop the space
    that some tokenizers strip from the start of a text.
    """
    whole = tokenizer.decode(ids)
    edges = [0]
    for cut in cuts:
        head = tokenizer.decode(ids[:cut])
        shared = next(
            (i for i, (a, b) in enumerate(zip(head, whole, strict=False)) if a != b), None
        )
        edges.append(max(edges[-1], len(head) if shared is None else shared))
    return [whole[start:stop] for start, stop in zip(edges, [*edges[1:], None], strict=True)]
