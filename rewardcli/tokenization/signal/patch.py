"""The two steps that every signal tokenizer takes: `embed`, then the codebook."""

import sys
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import numpy as np

from rewardcli.errors import InputError, TokenizationError, require
from rewardcli.progress import Progress, silent
from rewardcli.tokenization.base import BaseTokenizer, Ids, IdsLike, id_dtype
from rewardcli.tokenization.signal import settings
from rewardcli.tokenization.signal.codebook import VECTORS_PER_CODE, Codebook, Projection, nearest
from rewardcli.tokenization.signal.features import Floats
from rewardcli.tokenization.signal.layout import Layout
from rewardcli.tokenization.signal.recording import (
    UNNAMED,
    Recording,
    as_array,
    as_recording,
    place,
)
from rewardcli.tokenization.signal.store import Fitted, Tensors

_CHUNK_SAMPLES = 1 << 17
FIT_VECTORS = 50_000
FIT_SAMPLES = 1 << 24  # the tighter bound where patches are long


class PatchTokenizer(BaseTokenizer):
    """A subclass gives the raw features of one channel's patches. An option of None is its default,
    or with `path`, what was fitted.
    """

    input_kind = "signal"
    display_kind = "signal"

    def __init__(self, path: Path | str | None, **given: Any) -> None:
        self._path = path
        self._fitted: Fitted | None = None
        self._learnt: Tensors = {}
        self.settings = settings.checked(given)
        if path is not None:
            fitted = Fitted.load(Path(path))
            if fitted.tokenizer != self.name:
                raise TokenizationError(
                    f"{path} holds a {fitted.tokenizer} tokenizer, not a {self.name} one.",
                    "Drop --tokenization.",
                )
            settings.check_agreement(given, fitted.settings, Path(path))
            self._fitted, self._learnt, self.settings = fitted, fitted.learnt, fitted.settings

    @abstractmethod
    def _features(self, patches: Floats, channel: int | None) -> Floats:
        """(n, samples) -> (n, features). `channel` indexes the layout; None before `fit`."""

    @abstractmethod
    def _learn(self, channels: Sequence[Floats], progress: Progress) -> Tensors:
        """What `_features` is to find in `self._learnt`, from each channel's training patches."""

    def _feature_names(self) -> list[str]:
        """Empty where the features have no meaning of their own."""
        return []

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise TokenizationError(
                f"The {self.name} tokenizer has not been fitted.",
                "Fit it with `rewardcli tokenize`, or give a fitted one with --tokenizer-path.",
            )
        return self._fitted

    @property
    def needs_fit(self) -> bool:
        return self._fitted is None

    @property
    def vocab_size(self) -> int:
        return len(self.fitted.codebook.centres)

    @property
    def block_alignment(self) -> int:
        return len(self.fitted.layout.channels)

    @property
    def fingerprint(self) -> str:
        return self.fitted.fingerprint

    def layout_for(self, first: Recording) -> Layout:
        """The fitted layout, or the one that fitting on `first` will give."""
        if self._fitted:
            return self._fitted.layout
        require("sklearn", "signal", "Fitting a signal tokenizer")  # before the long steps
        return Layout.of(first, self.settings["patch_size"])

    def fit(self, inputs: Iterable[Any], /, progress: Progress = silent) -> None:
        """Learn from recordings: each an array (rows, channels), or a dict of them by stream."""
        if self._fitted:
            raise TokenizationError(f"This {self.name} tokenizer is fitted already.")
        if isinstance(inputs, Mapping | Recording) or getattr(inputs, "ndim", 3) < 3:
            inputs = [inputs]  # iterating over one recording would give its rows
        recordings = map(as_recording, inputs)
        if (first := next(recordings, None)) is None:
            raise InputError("There is no recording to fit the tokenizer on.")
        layout = self.layout_for(first)
        wanted = _sample_size(layout, self.settings["codebook_size"])
        patches = _sample_patches(map(layout.cut, chain([first], recordings)), wanted)
        if len(patches[0]) < 2:
            raise InputError(
                f"Fitting takes at least 2 patches; the training data holds {len(patches[0])}.",
                "Give longer recordings, or a smaller --tokenizer-option patch_size=N.",
            )

        self._learnt = self._learn(patches, progress)
        features = []
        for channel, rows in enumerate(patches):
            progress("Fitting the codebook", channel, len(patches) + 1)
            features.append(np.concatenate([self._features(p, channel) for p in _chunks(rows)]))
        is_flat = [bool((rows == rows[0]).all()) for rows in patches]
        projection = Projection.fit(features, is_flat, self.settings["feature_dim"])
        vectors = [projection(raw, channel) for channel, raw in enumerate(features)]
        bounds = np.concatenate([[raw.min(0), raw.max(0)] for raw in features])
        self._fitted = Fitted(
            tokenizer=self.name,
            settings=self.settings,
            layout=layout,
            feature_names=self._feature_names(),
            ranges=np.stack([bounds.min(0), bounds.max(0)]),
            learnt=self._learnt,
            projection=projection,
            codebook=Codebook.fit(vectors, patches, self.settings["codebook_size"]),
        )
        progress("Fitting the codebook", len(patches) + 1, len(patches) + 1)

    def embed(self, patches: Any, return_raw_features: bool = False) -> Any:
        """(batch, patches, samples, channels) -> (batch, patches, channels, feature_dim).

        Takes an array, a torch tensor or a dict of them by stream, and answers in kind. With
        `return_raw_features`, gives (vectors, raw features). Before `fit`, a vector is the first
        `feature_dim` raw features, unscaled.
        """
        streams = patches if isinstance(patches, Mapping) else {UNNAMED: patches}
        arrays = {name: as_array(stream) for name, stream in streams.items()}
        vectors: dict[str, Any] = {}
        features: dict[str, Any] = {}
        for name, channels in self._channels_of(arrays).items():
            rows = arrays[name].reshape(-1, *arrays[name].shape[2:])
            embedded = [self._embed(rows[..., i], channel) for i, channel in enumerate(channels)]
            vectors[name] = _like(streams[name], [vector for vector, _ in embedded])
            features[name] = _like(streams[name], [raw for _, raw in embedded])
        answer = (
            (vectors, features) if streams is patches else (vectors[UNNAMED], features[UNNAMED])
        )
        return answer if return_raw_features else answer[0]

    def _channels_of(self, arrays: Mapping[str, Floats]) -> dict[str, Sequence[int | None]]:
        for name, array in arrays.items():
            least = settings.COUNTS["patch_size"].least
            if array.ndim != 4 or not array.size or array.shape[2] < least:
                raise InputError(
                    f"{place('The batch', name)} has shape {array.shape}; embed takes "
                    f"(batch, patches, samples, channels), with {least} samples or more."
                )
            if not np.isfinite(array).all():
                raise InputError(f"{place('The batch', name)} holds NaN or infinity.")
        if self._fitted is None:
            return {name: [None] * array.shape[3] for name, array in arrays.items()}
        layout, start = self._fitted.layout, 0
        channels: dict[str, Sequence[int | None]] = {}
        for name, stream in layout.matched(arrays, "The batch").items():
            if arrays[name].shape[2:] != (shape := (stream.patch_size, len(stream.channels))):
                raise InputError(
                    f"{place('The batch', name)} has (samples, channels) of "
                    f"{arrays[name].shape[2:]}, but the tokenizer was fitted on {shape}."
                )
            channels[name] = range(start, start := start + shape[1])
        return {name: channels[name] for name in arrays}

    def _embed(self, patches: Floats, channel: int | None) -> tuple[Floats, Floats]:
        raw = np.concatenate([self._features(part, channel) for part in _chunks(patches)])
        if channel is None:
            return raw @ np.eye(raw.shape[1], self.settings["feature_dim"]), raw
        return self.fitted.projection(raw, channel), raw

    def encode(self, recording: Any, /) -> Ids:
        """The ids of each whole patch in turn, in the order of `fitted.layout.channels`."""
        centres = self.fitted.codebook.centres
        channels = self.fitted.layout.cut(as_recording(recording))
        ids = np.empty((len(channels[0]), len(channels)), id_dtype(self.vocab_size))
        for channel, patches in enumerate(channels):
            if len(patches):
                vectors = (self._embed(part, channel)[0] for part in _chunks(patches))
                ids[:, channel] = np.concatenate([nearest(part, centres) for part in vectors])
        return ids.ravel()

    def traces(self, ids: IdsLike, /) -> dict[str, Floats]:
        channels, codes = self.fitted.layout.channels, self.checked(ids)
        return {
            channel.label: self.fitted.prototypes[i][codes[i :: len(channels)]].ravel()
            for i, channel in enumerate(channels)
        }

    def decode(self, ids: IdsLike, /) -> str:
        """A line for each id: its channel and its prototype patch."""
        channels = cycle(zip(self.fitted.layout.channels, self.fitted.prototypes, strict=True))
        return "".join(
            f"{channel.label}: {' '.join(f'{value:.5g}' for value in prototypes[code])}\n"
            for code, (channel, prototypes) in zip(self.checked(ids), channels, strict=False)
        )

    def options(self) -> dict[str, Any]:
        options = {key: value for key, value in self.settings.items() if value is not None}
        return options if self._path is None else options | {"path": str(self._path)}

    def details(self) -> dict[str, str]:
        fitted = self.fitted
        low, high = fitted.ranges
        details = {"a patch": str(fitted.layout), "codebook use": fitted.codebook.use()}
        details["features"] = (
            f"{len(low):,}, from {low.min():.3g} to {high.max():.3g}, in vectors of "
            f"{self.settings['feature_dim']:,}"
        )
        for i, name in enumerate(fitted.feature_names):
            details[f"  {name}"] = f"{low[i]:.3g} to {high[i]:.3g}"
        return details

    def save_files(self, folder: Path) -> bool:
        self.fitted.save(folder)
        return True

    def nanogpt_meta(self) -> dict[str, Any]:
        return {"vocab_size": self.vocab_size}


def reading_recordings(tokenizer: BaseTokenizer) -> PatchTokenizer:
    if not isinstance(tokenizer, PatchTokenizer):
        raise TokenizationError(
            f"The {tokenizer.name} tokenizer does not say how it cuts a recording into patches.",
            "Call its encode method from Python, and write the ids to train.bin and val.bin.",
        )
    return tokenizer


def _sample_size(layout: Layout, codebook_size: int) -> int:
    """How many patches to fit on."""
    channels, samples = len(layout.channels), sum(c.patch_size for c in layout.channels)
    ample = max(FIT_VECTORS, 16 * codebook_size) // channels
    least = max(-(-VECTORS_PER_CODE * codebook_size // channels), 16)
    return min(ample, max(least, FIT_SAMPLES // samples))


def _sample_patches(recordings: Iterable[Sequence[Floats]], wanted: int) -> list[Floats]:
    """At most `wanted` patches of each channel, drawn from all the recordings in one pass."""
    random = np.random.default_rng(0)
    held: list[Sequence[Floats]] = []  # each: a random key for every patch, then the channels
    count = 0

    def lowest_keys(parts: Sequence[Sequence[Floats]]) -> list[Floats]:
        keys = np.concatenate([part[0] for part in parts])
        kept = np.sort(np.argsort(keys)[:wanted])
        return [np.concatenate(column)[kept] for column in zip(*parts, strict=True)]

    for channels in recordings:
        held.append(lowest_keys([[random.random(len(channels[0])), *channels]]))
        count += len(held[-1][0])
        if count > 2 * wanted:
            held, count = [lowest_keys(held)], wanted
    return [patches.astype(np.float64) for patches in lowest_keys(held)[1:]]


def _chunks(patches: Floats) -> Iterable[Floats]:
    """Contiguous float64 copies, small enough that the features' temporaries stay small."""
    step = max(1, min(1024, _CHUNK_SAMPLES // patches.shape[1]))
    return (
        np.array(patches[i : i + step], np.float64, order="C") for i in range(0, len(patches), step)
    )


def _like(given: Any, channels: Sequence[Floats]) -> Any:
    """(batch, patches, channels, width): a torch tensor on the same device if `given` is one."""
    result = np.stack(channels, axis=1, dtype=np.float32)
    result = result.reshape(*np.shape(given)[:2], *result.shape[1:])
    torch = sys.modules.get("torch")
    return torch.from_numpy(result).to(given.device) if torch and torch.is_tensor(given) else result
