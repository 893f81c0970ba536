"""What samples alone say about their blocks, for datasets that store none."""

import numpy as np
from numpy.typing import NDArray

from rewardcli.tokenization.base import Ids

Integers = NDArray[np.int64]


def infer_blocks(x: Ids, k: Integers) -> Integers:
    """[rows], ascending from 0. Neighbours that agree while both are natural share a block."""
    both_natural = np.arange(x.shape[1]) < np.minimum(k[1:], k[:-1]).clip(min=1)[:, None]
    is_new = ((x[1:] != x[:-1]) & both_natural).any(axis=1)
    return np.concatenate([[0], np.cumsum(is_new)])


def most_natural_rows(k: Integers, block: Integers) -> Integers:
    """For each block, the row that holds the most of it."""
    order = np.lexsort((-k, block))
    return order[np.unique(block[order], return_index=True)[1]]
