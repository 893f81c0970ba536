"""Patches described by named features: ours, or those of a user's own objects."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rewardcli.errors import ConfigurationError, TokenizationError
from rewardcli.progress import Progress
from rewardcli.tokenization.signal.features import Floats, frequency, statistical
from rewardcli.tokenization.signal.layout import PatchSize
from rewardcli.tokenization.signal.patch import PatchTokenizer
from rewardcli.tokenization.signal.recording import as_array
from rewardcli.tokenization.signal.store import Tensors

Processor = Callable[[Floats], Any]
"""Patches (n, samples) -> a dict of named columns (n,), or an array (n, features)."""

_BUILT_IN: dict[str, Processor] = {"statistical": statistical, "frequency": frequency}
_OWN = "own:"  # begins the stored label of a user's object. Only ever shown, never imported


class ProcessorTokenizer(PatchTokenizer):
    """`processors` is a name, names with commas between, a callable, or a list of those."""

    name = "processor_based"

    def __init__(
        self,
        patch_size: PatchSize | None = None,
        feature_dim: int | None = None,
        codebook_size: int | None = None,
        processors: Any = None,
        path: Path | None = None,
    ) -> None:
        given = _listed(list(_BUILT_IN) if processors is None and path is None else processors)
        labels = [_label(processor) for processor in given]
        super().__init__(
            path,
            patch_size=patch_size,
            feature_dim=feature_dim,
            codebook_size=codebook_size,
            processors=labels or None,
        )
        self._processors: list[Processor | None] = [
            processor if callable(processor) else _BUILT_IN.get(processor)
            for processor in given or self.settings["processors"] or []
        ]
        if path is None and not (self._processors and all(self._processors)):
            raise ConfigurationError(
                f"Tokenizer option processors is {processors!r}.",
                f"Choose among {', '.join(_BUILT_IN)}; in Python, a callable works too.",
            )
        if self._fitted and any(map(callable, given)):
            self._check_same_processors()

    def _columns(self, patches: Floats) -> list[tuple[str, Floats]]:
        columns = []
        for label, processor in zip(self.settings["processors"], self._processors, strict=True):
            name = label.removeprefix(_OWN)
            if processor is None:
                raise TokenizationError(
                    f"The tokenizer in {self._path} was fitted with your own processor, {name}, "
                    "which is not stored.",
                    "Pass it again in Python: "
                    'build_tokenizer("processor_based", path=FOLDER, processors=[...]).',
                )
            columns += _checked(processor(patches.copy()), len(patches), name)
        return columns

    def _features(self, patches: Floats, channel: int | None) -> Floats:
        return np.column_stack([column for _, column in self._columns(patches)])

    def _learn(self, channels: Sequence[Floats], progress: Progress) -> Tensors:
        """A few patches and their features, by which a processor is known again."""
        probe = channels[0][:: max(1, len(channels[0]) // 4)]
        return {"probe": probe, "probe_features": self._features(probe, None)}

    def _check_same_processors(self) -> None:
        now, then = self._features(self._learnt["probe"], None), self._learnt["probe_features"]
        if now.shape != then.shape or (np.abs(now - then) > 1e-4 * np.abs(then).max(0)).any():
            raise TokenizationError(
                f"The processors give other features than when {self._path} was fitted.",
                "Pass the same ones, with the same settings, or fit a new tokenizer.",
            )

    def _feature_names(self) -> list[str]:
        return [name for name, _ in self._columns(self._learnt["probe"])]

    def details(self) -> dict[str, str]:
        return {"processors": ", ".join(self.settings["processors"])} | super().details()


def _listed(processors: Any) -> list[Any]:
    if isinstance(processors, str):  # brackets and quotes too: a list typed on the command line
        processors = re.findall(r"""[^\s,\[\]"']+""", processors)
    if not isinstance(processors, list | tuple):
        processors = [] if processors is None else [processors]
    return [p if callable(p) or str(p).startswith(_OWN) else str(p).lower() for p in processors]


def _label(processor: Any) -> str:
    if callable(processor):
        return _OWN + getattr(processor, "__name__", type(processor).__name__)
    return str(processor)


def _checked(result: Any, count: int, name: str) -> list[tuple[str, Floats]]:
    if isinstance(result, Mapping):
        columns = [(str(key), as_array(column)) for key, column in result.items()]
    else:
        table = np.atleast_2d(as_array(result).T)
        columns = [(f"{name} {i + 1}", column) for i, column in enumerate(table)]
    if not columns or any(c.shape != (count,) or c.dtype.kind not in "biuf" for _, c in columns):
        raise TokenizationError(
            f"The processor {name} must give numbers for each of its {count:,} patches: an array "
            "(patches, features), or a dict of arrays (patches,)."
        )
    if bad := [key for key, column in columns if not np.isfinite(column).all()]:
        raise TokenizationError(f"The processor {name} gave NaN or infinity for {bad[0]!r}.")
    return [(key, column.astype(np.float64)) for key, column in columns]
