"""Notices when a corpus that is being cut into blocks would be better read as rows."""

from collections.abc import Iterator

import numpy as np

from rewardcli.corpus.layout import Corpus, TextCorpus
from rewardcli.corpus.load import LoadedCorpus
from rewardcli.corpus.records.outline import outline_of
from rewardcli.corpus.records.record import TextOptions
from rewardcli.corpus.rows.documents import shared_last_id
from rewardcli.tokenization.registry import end_of_text_of

_BLOCKS_READ = 64


def notes_on_blocks(
    corpus: Corpus, loaded: LoadedCorpus, block_size: int, options: TextOptions
) -> Iterator[str]:
    if isinstance(corpus, TextCorpus) and (
        shape := outline_of(corpus.train[0], options).chat_shape
    ):
        yield (
            f"The records also hold chat ({shape}), but their field {options.text_field!r} is "
            "read. To make a row for each answer, add --chat-template model."
        )
    if (share := _straddling_share(loaded, block_size)) > 0.5:
        yield (
            f"About {share:.0%} of the blocks run from one document into the next. With "
            "--per-document, each row lies in one document and sampling stops at its end."
        )


def _straddling_share(loaded: LoadedCorpus, block_size: int) -> float:
    """Estimated from a few blocks, so that it costs no time on a large corpus."""
    tokens = loaded.splits["train"]
    blocks = len(tokens) // block_size
    if not blocks or (end_of_text := _end_of_text_at_hand(loaded)) is None:
        return 0.0
    count = min(blocks, _BLOCKS_READ)
    starts = [i * blocks // count * block_size for i in range(count)]
    return float(np.mean([end_of_text in tokens.read(at, at + block_size - 1) for at in starts]))


def _end_of_text_at_hand(loaded: LoadedCorpus) -> int | None:
    """Work on ids alone must not need a download."""
    token = end_of_text_of(loaded.detection.info, may_download=loaded.id_spread is None)
    if token is not None:
        return token
    return None if loaded.id_spread is None else shared_last_id(loaded.splits["train"])
