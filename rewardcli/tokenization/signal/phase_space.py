"""Patches described by the geometry of their delay embedding."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rewardcli.errors import ConfigurationError
from rewardcli.progress import Progress
from rewardcli.tokenization.signal.features import Columns, Floats, decorrelation_lag, geometry
from rewardcli.tokenization.signal.layout import PatchSize
from rewardcli.tokenization.signal.patch import PatchTokenizer
from rewardcli.tokenization.signal.store import Tensors

_LEAST_POINTS = 3  # of a path that can bend


class PhaseSpaceTokenizer(PatchTokenizer):
    """With no `time_delay`, each channel takes its own from its autocorrelation."""

    name = "phase_space"

    def __init__(
        self,
        patch_size: PatchSize | None = None,
        feature_dim: int | None = None,
        codebook_size: int | None = None,
        embedding_dim: int | None = None,
        time_delay: int | None = None,
        path: Path | None = None,
    ) -> None:
        super().__init__(
            path,
            patch_size=patch_size,
            feature_dim=feature_dim,
            codebook_size=codebook_size,
            embedding_dim=embedding_dim,
            time_delay=time_delay,
        )
        sizes = self.settings["patch_size"]
        for stream, size in sizes.items() if isinstance(sizes, dict) else [("", sizes)]:
            self._check_room(size, f" of stream {stream!r}" if stream else "")

    def _check_room(self, samples: int, whose: str = "") -> None:
        dimensions, delay = self.settings["embedding_dim"], self.settings["time_delay"] or 1
        needed = (dimensions - 1) * delay + _LEAST_POINTS
        if samples < needed:
            raise ConfigurationError(
                f"A patch{whose} has {samples:,} samples, too few for the delay: embedding_dim "
                f"{dimensions} with time_delay {delay:,} needs {needed:,}.",
                "Raise patch_size, or lower time_delay or embedding_dim.",
            )

    def _delay(self, patches: Floats) -> int:
        if given := self.settings["time_delay"]:
            return int(given)
        # The path keeps at least half of the patch.
        longest = patches.shape[1] // (2 * (self.settings["embedding_dim"] - 1))
        room = (patches.shape[1] - _LEAST_POINTS) // (self.settings["embedding_dim"] - 1)
        return decorrelation_lag(patches, max(1, min(longest, room)))

    def _learn(self, channels: Sequence[Floats], progress: Progress) -> Tensors:
        return {"delays": np.array([self._delay(patches) for patches in channels], np.int64)}

    def _geometry(self, patches: Floats, delay: int) -> Columns:
        return geometry(patches, self.settings["embedding_dim"], delay)

    def _features(self, patches: Floats, channel: int | None) -> Floats:
        self._check_room(patches.shape[1])
        delay = self._delay(patches) if channel is None else int(self._learnt["delays"][channel])
        return np.column_stack(list(self._geometry(patches, delay).values()))

    def _feature_names(self) -> list[str]:
        return list(self._geometry(np.zeros((1, self.settings["embedding_dim"] + 2)), 1))

    def details(self) -> dict[str, str]:
        if given := self.settings["time_delay"]:
            delay = f"{given:,} samples"
        else:
            pairs = zip(self.fitted.layout.channels, self._learnt["delays"], strict=True)
            lags = ", ".join(f"{channel.label} {lag}" for channel, lag in pairs)
            delay = f"{lags} (samples: the autocorrelation's first zero, if a patch has room)"
        own = {"phase space": f"{self.settings['embedding_dim']} dimensions", "delay": delay}
        return own | super().details()
