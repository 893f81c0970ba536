"""Compares a decoder with the model's plain forward pass, on a few tokens, before it is trusted."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rewardcli.models.decoders.base import Decoder, Rows
from rewardcli.models.runtime import is_out_of_memory

_COLUMNS = 7
# The mean error that rounding may cause, as a share of the logits' spread. Faults give about 1.
_FULL_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.2


class SelfCheck:
    """Three rows of two texts join at different columns, and then one of them leaves."""

    def __init__(self, plain: Callable[[Tensor], Tensor], like: Decoder, is_half: bool) -> None:
        """`plain` takes one sequence and returns its logits, with no cache and no batch."""
        self._columns = min(_COLUMNS, like.context or _COLUMNS)
        ids = np.random.default_rng(0).integers(min(like.vocab_size, 1000), size=(2, self._columns))
        self._texts = torch.from_numpy(ids).to(like.device)
        self._expected = [plain(text) for text in self._texts]
        self._tolerance = _HALF_TOLERANCE if is_half else _FULL_TOLERANCE

    def fault(self, decoder: Decoder) -> str | None:
        """How the decoder fails, or None if it agrees with the plain pass."""
        try:
            error = self._error(decoder)
        except Exception as failure:  # an architecture's cache can fail in any way
            if is_out_of_memory(failure):
                raise
            return f"raises {type(failure).__name__}"
        finally:
            decoder.release()
        # NaN passes here, and is reported as NaN by whatever meets it.
        return "gives other logits" if error > self._tolerance else None

    def _error(self, decoder: Decoder) -> float:
        last = self._columns - 1
        text, column = np.array([0, 1, 0]), np.array([2, 2, 3]).clip(max=last - 1)
        shift = np.array([0, 1, 2]).clip(max=column) * decoder.can_shift
        padded = torch.cat([self._texts, self._texts[:, :1]], 1)
        decoder.prefill(padded, Rows(text, column - shift, shift if shift.any() else None))
        errors, places = [], np.arange(3)
        for at in range(int(column[0]), last + 1):
            if at == last:  # the second row leaves, and the first takes its place
                decoder.move(places[:1], places[1:2])
                places = np.array([0, 2])
            rows = places[column[places] <= at]
            cells = list(zip(text[rows].tolist(), (at - shift[rows]).tolist(), strict=True))
            tokens = torch.stack([self._texts[cell] for cell in cells])
            found = decoder.step(tokens, at, first=3 - len(places))
            expected = torch.stack([self._expected[i][position] for i, position in cells])
            is_finite = expected.isfinite()  # some models rule ids out with minus infinity
            difference = (found - expected).where(is_finite, 0).std(-1)
            errors.append(difference / expected.where(is_finite, 0).std(-1).clamp(min=1e-3))
        return float(torch.cat(errors).mean())
