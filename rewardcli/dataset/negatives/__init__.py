"""Negatives that need no model: natural rows whose text after K is displaced or edited.

A reward must be able to tell a negative from its natural row only by its content. So a negative
keeps the row's length and kind of ending, breaks no word, and is tokenized as its text would be.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import numpy as np

from rewardcli.dataset.negatives.displaced import Displacer
from rewardcli.dataset.negatives.edited import Editor
from rewardcli.dataset.negatives.rows import Made, SourceRows
from rewardcli.dataset.samples import Integers, NaturalRows
from rewardcli.tokenization.base import BaseTokenizer, Ids

KINDS = ("sampled", "displaced", "edited")


@dataclass(frozen=True)
class Negatives:
    ids: Ids  # [made, N], padded with an end id
    spans: Integers  # [made, 3]: P, K and L
    row: Integers  # [made]: the natural row of each. A row that allows no negative is absent

    def __len__(self) -> int:
        return len(self.row)


class NegativeMaker:
    """Makes negatives of natural rows, with text from the other rows. Give it one split.

    A negative depends on the seed, `draw` and the rows' ids, and not on which rows are asked for
    together. Each `draw` gives a row another negative.
    """

    def __init__(
        self,
        natural: NaturalRows,
        tokenizer: BaseTokenizer | None,
        end_ids: Sequence[int] = (),
        seed: int = 0,
    ) -> None:
        self._rows = SourceRows(natural, tokenizer, end_ids, seed)
        self._displacer, self._editor = Displacer(self._rows), Editor(self._rows)

    def displaced(self, rows: Iterable[int] | None = None, draw: int = 0) -> Negatives:
        """Rows that go on with another row's text, which is from the same document if possible."""
        return self._each("displaced", self._displacer.displace, rows, draw)

    def edited(
        self, rows: Iterable[int] | None = None, draw: int = 0, *, final: bool | None = None
    ) -> Negatives:
        """Rows with one number or name changed. Ids that are not text give none.

        With `final`, it is the last number of a row that ends, and otherwise any number or name.
        By default, half of the answers get their last number changed.
        """
        edit = partial(self._editor.edit, final=final)
        return self._each("edited", edit, rows if self._rows.tokenizer else (), draw)

    def _each(
        self,
        kind: str,
        make: Callable[[int, Random], Made | None],
        rows: Iterable[int] | None,
        draw: int,
    ) -> Negatives:
        made = {}
        for row in range(len(self._rows.natural)) if rows is None else map(int, rows):
            if one := make(row, Random(f"{kind} {draw} {self._rows.keys[row]}")):
                made[row] = one
        shape, padding = (
            (len(made), self._rows.natural.ids.shape[1]),
            next(iter(self._rows.end_ids), 0),
        )
        ids = np.full(shape, padding, self._rows.natural.ids.dtype)
        spans = np.zeros((len(made), 3), np.int64)
        for i, (row, (new, k)) in enumerate(made.items()):
            ids[i, : len(new)], spans[i] = new, (self._rows.prompt[row], k, len(new))
        return Negatives(ids, spans, np.array(list(made), np.int64))
