"""Patches described by a convolutional encoder that is trained on them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rewardcli.progress import Progress
from rewardcli.tokenization.signal.features import Floats
from rewardcli.tokenization.signal.layout import PatchSize
from rewardcli.tokenization.signal.patch import PatchTokenizer
from rewardcli.tokenization.signal.store import Tensors

if TYPE_CHECKING:
    from rewardcli.tokenization.signal.autoencoder import Encoder

_WEIGHTS = "encoder."


class ConvTokenizer(PatchTokenizer):
    name = "conv"

    def __init__(
        self,
        patch_size: PatchSize | None = None,
        feature_dim: int | None = None,
        codebook_size: int | None = None,
        hidden_dim: int | None = None,
        conv_out_dim: int | None = None,
        T_fixed: int | None = None,
        train_steps: int | None = None,
        path: Path | None = None,
    ) -> None:
        super().__init__(
            path,
            patch_size=patch_size,
            feature_dim=feature_dim,
            codebook_size=codebook_size,
            hidden_dim=hidden_dim,
            conv_out_dim=conv_out_dim,
            T_fixed=T_fixed,
            train_steps=train_steps,
        )
        self._encoder: Encoder | None = None

    def _network(self, learnt: Tensors) -> "Encoder":
        # Showing ids needs no network, so torch waits until here.
        from rewardcli.tokenization.signal.autoencoder import make_encoder

        weights = {k.removeprefix(_WEIGHTS): v for k, v in learnt.items() if k.startswith(_WEIGHTS)}
        sizes = (self.settings[key] for key in ("hidden_dim", "conv_out_dim", "T_fixed"))
        return make_encoder(*sizes, weights=weights)

    def _learn(self, channels: Sequence[Floats], progress: Progress) -> Tensors:
        from rewardcli.tokenization.signal.autoencoder import train

        level = np.array([patches.mean() for patches in channels])
        spread = np.array([patches.std() if np.ptp(patches) else 1.0 for patches in channels])
        scaled = ((patches - level[i]) / spread[i] for i, patches in enumerate(channels))
        self._encoder = self._network({})
        errors = train(self._encoder, scaled, self.settings["train_steps"], progress)
        weights = {_WEIGHTS + k: v.numpy() for k, v in self._encoder.state_dict().items()}
        return weights | {"level": level, "spread": spread, "errors": np.array(errors)}

    def _features(self, patches: Floats, channel: int | None) -> Floats:
        self._encoder = self._encoder or self._network(self._learnt)
        if channel is not None:
            patches = (patches - self._learnt["level"][channel]) / self._learnt["spread"][channel]
        return self._encoder.features(patches)

    def details(self) -> dict[str, str]:
        (before, after), settings = self.fitted.learnt["errors"], self.settings
        own = {
            "encoder": f"{settings['T_fixed']:,} samples in, {settings['hidden_dim']:,} wide, "
            f"{settings['conv_out_dim']:,} out",
            "training": f"{settings['train_steps']:,} steps took the squared error from "
            f"{before:.3f} to {after:.3f} of the variance",
        }
        return own | super().details()
