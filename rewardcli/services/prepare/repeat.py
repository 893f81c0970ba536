"""`prepare --from`: make a dataset again from its manifest, with any flags as changes."""

import glob
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from rewardcli.dataset.manifest import (
    MANIFEST,
    Manifest,
    RunRecord,
    from_here,
    read_manifest,
    starting_points,
)
from rewardcli.dataset.reader import open_dataset
from rewardcli.dataset.work import Identity
from rewardcli.errors import DatasetError, InputError, ModelError, TokenizationMismatchError
from rewardcli.files import sha256
from rewardcli.options import MODEL_TEMPLATE, NO_TEMPLATE, SamplingOptions
from rewardcli.publish import settle
from rewardcli.services.prepare.config import RewardDataConfig
from rewardcli.services.prepare.recorded import PATH_FIELDS, Making
from rewardcli.services.saved_flags import excluded, naming_source

# The fields that say where things are. What they lead to is compared by its checksum.
_CORPUS = {"data_path", "train_bin", "val_bin", "input_mode"}
_TOKENIZER = {"tokenization", "meta_path", "tokenizer_path", "tokenizer_options"}
_PLACES = {"model_path", "chat_template", *_CORPUS, *_TOKENIZER}
_NO_CHANGE = {"output_dir", "overwrite", "dry_run", "threads"}
_NO_CHANGE |= {"server", "server_concurrency", "server_timeout"}  # The served model is compared.
_SAMPLING = {"samples_per_chunk", *(one.name for one in fields(SamplingOptions))}
_ARITHMETIC = {"device", "precision", "kernel"}
_MACHINE = {*_ARITHMETIC, "memory"}
flag_of = RewardDataConfig.flag_of


@dataclass(frozen=True)
class Repetition:
    """How a run compares with the dataset that it repeats."""

    dataset: Path
    changes: tuple[str, ...]
    same_bytes: bool | None = None
    """Whether every data file has the checksum on record. None in a dry run."""


@dataclass(frozen=True)
class Original:
    """The dataset that a run repeats."""

    path: Path
    making: Making
    recorded: RewardDataConfig
    config: RewardDataConfig
    """The recorded flags, with the user's in their place."""
    chosen: frozenset[str]
    """The fields of `config` that the user has decided."""

    @property
    def revision(self) -> str | None:
        """The commit of a hub model, unless the user names another model."""
        is_same = self.config.model_path == self.recorded.model_path
        return self.making.identity.model.revision if is_same else None

    def named_in_errors(self) -> AbstractContextManager[None]:
        inherited = self.config.changed().keys() - self.chosen
        return naming_source(f"The manifest of {self.path}", list(map(flag_of, inherited)))

    def compare(self, now: Identity, files: tuple[Path, ...]) -> tuple[Repetition, list[str]]:
        """Refuse an input that has changed though no flag names it. Also returns warnings."""
        flags = dict(self._changed_flags())
        inputs = list(self._changed_inputs(now, files, flags))
        warnings = [f"This is not an exact repeat of {self.path}: {text}." for text in inputs]
        if now.model.server and not inputs:
            warnings.append(
                f"{self.path} came from a server, whose samples cannot be repeated byte for byte."
            )
        if unknown := self.making.unknown_keys():
            warnings.append(
                f"The manifest of {self.path} records {', '.join(unknown)}, which this release "
                "does not know and cannot repeat."
            )
        return Repetition(self.path, (*flags.values(), *inputs)), warnings

    def config_for(self, repetition: Repetition) -> RewardDataConfig:
        """The recorded kernel keeps the rounding the same, but may be slow for another job."""
        if repetition.changes and "kernel" not in self.chosen:
            return replace(self.config, kernel="auto")
        return self.config

    def rounded_run(self, now: Identity) -> RunRecord | None:
        """The run whose 16-bit arithmetic to keep, if its trial holds for this one."""

        def tried(identity: Identity, config: RewardDataConfig) -> list[object]:
            text = identity.ids_sha256, identity.settings.block_size
            flags = [getattr(config, name) for name in ("effective_temperature", *_ARITHMETIC)]
            return [identity.model.sha256, text, flags]

        is_same = tried(self.making.identity, self.recorded) == tried(now, self.config)
        return self.making.run if self.making.run.rounding and is_same else None

    def batched(self, run: RunRecord) -> RunRecord:
        """With the torch kernel, rounding depends on which rows share a batch."""
        sizes = self.making.run.model_dump(include={"blocks_per_unit", "rows_per_batch"})
        return run.model_copy(update=sizes)

    def has_bytes_of(self, folder: Path) -> bool:
        made = read_manifest(folder)
        return made is not None and _checksums(made) == _checksums(self.making.manifest)

    def _changed_flags(self) -> Iterator[tuple[str, str]]:
        for name in (field.name for field in fields(RewardDataConfig)):
            was, now = getattr(self.recorded, name), getattr(self.config, name)
            if was != now and name not in _PLACES | _NO_CHANGE:
                yield name, f"{flag_of(name)} was {_shown(was)} and is now {_shown(now)}"

    def _changed_inputs(
        self, now: Identity, files: tuple[Path, ...], flags: Collection[str]
    ) -> Iterator[str]:
        old, chosen = self.making.identity, self.chosen
        if old.model.sha256 != now.model.sha256 and (old.model.server or now.model.server):
            yield f"the model was {old.model.origin}, and is now {now.model.origin}"
        elif old.model.sha256 != now.model.sha256:
            if "model_path" not in chosen:
                raise ModelError(
                    f"{now.model.name} has changed since it made {self.path}: its SHA-256 was "
                    f"{old.model.sha256[:12]}, and is now {now.model.sha256[:12]}.",
                    "Give the original with --model. To accept the change, give this one with it.",
                )
            yield f"{now.model.name} is another model"
        if difference := old.tokenization.difference(now.tokenization):
            if not chosen & _PLACES:
                raise TokenizationMismatchError(
                    f"The tokenizer has changed since {self.path} was made: {difference}.",
                    "Give the original with --meta-path or --tokenizer-path.",
                )
            yield f"the tokenizer is another ({difference})"
        if old.ids_sha256 == now.ids_sha256:
            return
        if fault := self._changed_file(files):
            if not chosen & _CORPUS:
                raise InputError(
                    f"The corpus has changed since {self.path} was made: {fault}.",
                    "Give the original with --data. To accept the change, give this one with it.",
                )
            yield f"the corpus is another ({fault})"
        elif not difference and not set(flags) - _SAMPLING - _MACHINE:
            if not chosen & _PLACES:
                raise InputError(
                    f"The corpus's files are those that made {self.path}, but they now give other "
                    "ids or rows. The chat template or the tokenizer's settings may have changed.",
                    "Give the original with --chat-template or --tokenizer-path, or name the "
                    "corpus with --data to accept the change.",
                )
            yield "the corpus's files are the same, but they give other ids or rows"

    def _changed_file(self, files: tuple[Path, ...]) -> str | None:
        sources = self.making.corpus.sources
        if len(files) != len(sources):
            return f"its number of files was {len(sources):,}, and is now {len(files):,}"
        for path, source in zip(files, sources, strict=True):
            if path.stat().st_size != source.bytes or sha256(path) != source.sha256:
                return f"{path} does not have the checksum on record"
        return None


def open_original(path: Path, given: RewardDataConfig, flags: Collection[str]) -> Original:
    """`path` is a dataset or its manifest. `flags` are those whose values in `given` win."""
    making = _making_at(path)
    recorded = making.config()
    paths = {
        name: value for name in ("model_path", *PATH_FIELDS) if (value := getattr(recorded, name))
    }
    if paths.get("chat_template") in (MODEL_TEMPLATE, NO_TEMPLATE):
        del paths["chat_template"]
    roots = starting_points(path if path.is_dir() else path.parent, making.manifest)
    recorded = replace(recorded, **{name: _located(value, roots) for name, value in paths.items()})

    names = {flag_of(field.name): field.name for field in fields(RewardDataConfig)}
    chosen = {names[flag] for flag in flags if flag in names}
    values: dict[str, Any] = {name: getattr(given, name) for name in chosen}
    if options := given.tokenizer_options:
        values["tokenizer_options"] = {**(recorded.tokenizer_options or {}), **options}
    if recorded.minutes and values.get("minutes", recorded.minutes) != recorded.minutes:
        values.setdefault("samples_per_chunk", given.samples_per_chunk)  # the old budget chose it
    saved, typed = ({flag_of(k): v for k, v in d.items()} for d in (recorded.changed(), values))
    values |= {names[flag]: getattr(given, names[flag]) for flag in excluded(saved, typed)}

    model = making.identity.model
    if model.server and not (given.server or "model_path" in chosen):
        raise ModelError(
            f"{path} was sampled from {model.origin}, and a manifest records no URL.",
            "Give the server with --server, or give --model to run a model here.",
        )
    if not ("model_path" in chosen or model.revision or Path(str(recorded.model_path)).exists()):
        raise ModelError(  # Otherwise, a lost path might be taken for a name on the hub.
            f"{model.name}, the model that made {path}, does not exist.",
            "Run this in the folder where the dataset was made, or give the model with --model.",
        )
    return Original(path, making, recorded, replace(recorded, **values), frozenset(chosen))


def _making_at(path: Path) -> Making:
    if path.is_file() and path.suffix == ".json":
        manifest = Manifest.read(path, DatasetError)
    else:
        settle(path)
        # Only the manifest is needed, so a dataset whose data files are lost can be made again.
        found = read_manifest(path) if (path / MANIFEST).is_file() else None
        if found is None:
            version = open_dataset(path).version
            raise _no_record(path, f"it has format version {version}, which does not record")
        manifest = found
    if making := Making.of(manifest):
        return making
    if (first := manifest.migrated_from) is not None:
        raise _no_record(path, f"it was migrated from version {first}, which did not record")
    raise _no_record(path, "`prepare` did not write it, so its manifest does not record")


def _no_record(path: Path, reason: str) -> DatasetError:
    return DatasetError(
        f"{path} cannot be repeated: {reason} the model, the corpus or the seed.",
        "To make a dataset like it, drop --from, and give --model and --data.",
    )


def _located(recorded: Any, roots: list[Path]) -> Any:
    """A relative path that leads nowhere from here is looked for from the dataset's `roots`."""
    for folder in (Path(), *roots):
        if (folder / recorded).exists() or glob.glob(recorded, root_dir=folder):  # noqa: PTH207
            return recorded if folder == Path() else str(from_here(folder / recorded))
    return recorded


def _checksums(manifest: Manifest) -> dict[str, dict[str, str]]:
    return {name: split.sha256 for name, split in manifest.splits.items()}


def _shown(value: object) -> object:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not set" if value is None else value
