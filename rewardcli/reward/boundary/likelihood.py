"""What the base model makes of each token: optional features for the default recipe."""

import shutil
from pathlib import Path

import numpy as np
import torch

from rewardcli.models.language_model import LanguageModel
from rewardcli.progress import Progress, silent
from rewardcli.reward.scorer import Array

FEATURES = 3
_MOST_LOGITS = 1 << 24
_MOST_TOKENS = 4096
_SHARD_INDEX = "model.safetensors.index.json"


class Likelihood:
    def __init__(
        self, model: LanguageModel, vocab_size: int | None, block_size: int, device: torch.device
    ) -> None:
        self._model, self._network = model, model.network(device)
        self._vocab_size = vocab_size or model.vocab_size  # padding rows are never sampled
        self._block_size, self._device = block_size, device

    def __call__(self, rows: Array, progress: Progress = silent) -> Array:
        """[R, L, FEATURES]: each token's log-probability and log rank, and the entropy before it.

        The first token has zeros. A row longer than a block is read in blocks that overlap by half.
        """
        (count, length), size = rows.shape, self._block_size
        result = np.zeros((count, length, FEATURES), np.float16)
        step = max(
            1, min(_MOST_TOKENS, _MOST_LOGITS // self._model.vocab_size) // min(length, size)
        )
        for first in range(0, count, step):
            progress("Running the base model", first * length, count * length, "tokens")
            done = 1
            while done < length:
                start = max(0, done - max(1, size // 2))
                stop = min(start + size, length)
                read = self._read(rows[first : first + step, start:stop])
                result[first : first + step, done:stop] = read[:, done - stop :]
                done = stop
        return result

    @torch.no_grad()
    def _read(self, rows: Array) -> Array:
        ids = torch.from_numpy(rows.astype(np.int64)).to(self._device)
        log_p = self._network(ids[:, :-1])[..., : self._vocab_size].log_softmax(-1)
        own = log_p.gather(-1, ids[:, 1:, None])
        rank = (log_p > own).sum(-1)
        entropy = -(log_p.exp() * log_p).nansum(-1)
        features = torch.stack([own[..., 0].clamp(min=-30), rank.log1p(), entropy], -1)
        return (features / 2).cpu().numpy()

    def save(self, folder: Path) -> None:
        """Copy the model to where `open_model(folder)` finds it."""
        folder.mkdir()
        first, *weights = self._model.files()
        shutil.copyfile(first, folder / (first.name if weights else "ckpt.pt"))
        for path in weights:
            shutil.copyfile(path, folder / path.name)
        if weights and (index := weights[0].with_name(_SHARD_INDEX)).is_file():
            shutil.copyfile(index, folder / _SHARD_INDEX)
