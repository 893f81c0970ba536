"""A BOS token as hidden context: the model sees it, but it is in no input and no output.

A sequence that already begins with BOS is not given a second one.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def after_bos(ids: NDArray[np.int64], bos: int | None) -> NDArray[np.int64]:
    """The ids that the model should see."""
    if bos is None or (len(ids) and ids[0] == bos):
        return ids
    return np.concatenate([np.array([bos], np.int64), ids])


def with_bos(network: Callable[[Tensor], Tensor], bos: int) -> Callable[[Tensor], Tensor]:
    def run(ids: Tensor) -> Tensor:
        extra, has_own = torch.full_like(ids[:, :1], bos), ids[:, :1] == bos
        # A row with its own BOS gets the extra token at its end, where no other token sees it.
        logits = network(
            torch.where(has_own, torch.cat([ids, extra], 1), torch.cat([extra, ids], 1))
        )
        if not has_own.any():
            return logits[:, 1:]
        return torch.where(has_own[..., None], logits[:, :-1], logits[:, 1:])

    return run
