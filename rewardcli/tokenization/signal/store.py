"""A fitted signal tokenizer on disk: one JSON file and one safetensors file. Neither names code."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from rewardcli.errors import TokenizationError, first_line
from rewardcli.files import read_small
from rewardcli.tokenization.signal.codebook import Codebook, Projection
from rewardcli.tokenization.signal.layout import Layout, StreamLayout

FORMAT_VERSION = 1
JSON_NAME = "signal_tokenizer.json"
TENSORS_NAME = "signal_tokenizer.safetensors"

# safetensors raises the last for a type of tensor that NumPy lacks.
_DAMAGE = (SafetensorError, ValueError, KeyError, TypeError, RecursionError, AttributeError)

Tensors = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """The fields of `StreamLayout`, `Projection` and `Codebook` are stored under their names."""

    tokenizer: str
    settings: dict[str, Any]
    layout: Layout
    feature_names: list[str]
    ranges: NDArray[Any]
    """(2, features): the least and the greatest of each raw feature in training."""
    learnt: Tensors
    """What is particular to the kind of tokenizer."""
    projection: Projection
    codebook: Codebook

    @cached_property
    def prototypes(self) -> list[NDArray[Any]]:
        """(ids, samples) for each channel."""
        edges = list(accumulate(channel.patch_size for channel in self.layout.channels))
        return np.hsplit(self.codebook.prototypes, edges[:-1])

    def _description(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "tokenizer": self.tokenizer,
            "settings": self.settings,
            "streams": [asdict(stream) for stream in self.layout.streams],
            "time_step": self.layout.time_step,
            "feature_names": self.feature_names,
        }

    def _tensors(self) -> dict[str, NDArray[Any]]:
        groups = {
            "features": {"ranges": self.ranges},
            "learnt": self.learnt,
            "projection": vars(self.projection),
            "codebook": vars(self.codebook),
        }
        return {
            f"{group}.{name}": np.ascontiguousarray(tensor)
            for group, tensors in groups.items()
            for name, tensor in tensors.items()
        }

    @cached_property
    def fingerprint(self) -> str:
        """Of everything that shapes an id or its prototype, so it is also the files' checksum."""
        digest = hashlib.sha256(json.dumps(self._description(), sort_keys=True).encode())
        for name, tensor in sorted(self._tensors().items()):
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode() + tensor.tobytes())
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        (folder / TENSORS_NAME).write_bytes(safetensors.save(self._tensors()))
        description = self._description() | {"fingerprint": self.fingerprint}
        (folder / JSON_NAME).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        for name in (JSON_NAME, TENSORS_NAME):
            if not (folder / name).is_file():
                raise TokenizationError(
                    f"{folder} holds no fitted signal tokenizer: {name} is not there.",
                    "Give the folder that `rewardcli tokenize` wrote with --tokenizer-path.",
                )
        again = "Copy both of its signal_tokenizer files again."
        try:
            description = json.loads(read_small(folder / JSON_NAME))
            if (version := description["format_version"]) != FORMAT_VERSION:
                raise TokenizationError(
                    f"{folder / JSON_NAME} has format version {version!r:.20}; this rewardcli "
                    f"reads version {FORMAT_VERSION}.",
                    "Upgrade rewardcli.",
                )
            fitted = cls._from(description, safetensors.load_file(folder / TENSORS_NAME))
            is_intact = fitted.fingerprint == description["fingerprint"]
        except TokenizationError:
            raise
        except _DAMAGE as error:
            raise TokenizationError(
                f"The tokenizer in {folder} is damaged ({type(error).__name__}: "
                f"{first_line(error)}).",
                again,
            ) from error
        if not is_intact:
            raise TokenizationError(
                f"The tokenizer in {folder} has changed since it was fitted: its files do not "
                "match their fingerprint.",
                again,
            )
        return fitted

    @classmethod
    def _from(cls, description: dict[str, Any], tensors: Tensors) -> Self:
        def group(prefix: str) -> dict[str, NDArray[Any]]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        streams = (
            StreamLayout(**stream | {"channels": tuple(stream["channels"])})
            for stream in description["streams"]
        )
        return cls(
            tokenizer=description["tokenizer"],
            settings=description["settings"],
            layout=Layout(tuple(streams), description["time_step"]),
            feature_names=description["feature_names"],
            ranges=tensors["features.ranges"],
            learnt=group("learnt."),
            projection=Projection(**group("projection.")),
            codebook=Codebook(**group("codebook.")),
        )
