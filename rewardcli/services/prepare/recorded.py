"""The flags that made a dataset: how its manifest records them, and how they are read back."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from types import NoneType
from typing import Any

from rewardcli.corpus.layout import by_split
from rewardcli.dataset.manifest import CorpusRecord, InputsRecord, Manifest, RunRecord, Settings
from rewardcli.dataset.work import Identity
from rewardcli.errors import RewardDataPrepError, command
from rewardcli.options import NO_TEMPLATE, DrawOptions
from rewardcli.services.inputs import as_text, given_corpus, tokenizer_flags
from rewardcli.services.prepare.config import RewardDataConfig
from rewardcli.tokenization.offsets import common_length

PATH_FIELDS = "data_path", "train_bin", "val_bin", "meta_path", "tokenizer_path", "chat_template"
# A manifest may come from anyone, so only these of its keys ever become flags.
_SETTINGS = {*Settings.model_fields, "minutes", *DrawOptions().drawing()}
_READING: dict[str, tuple[type, ...]] = {
    "encoding": (str,),
    "text_field": (str,),
    "allow_special": (bool,),
    **dict.fromkeys(("dtype", "prompt_field", "answer_field"), (str, NoneType)),
}


@dataclass(frozen=True)
class Making:
    """The record of a dataset that `prepare` made."""

    manifest: Manifest
    identity: Identity
    corpus: CorpusRecord
    run: RunRecord

    @classmethod
    def of(cls, made: Manifest | None) -> "Making | None":
        if not (
            made and made.model and made.corpus and made.settings and made.run and made.tokenization
        ):
            return None
        identity = Identity(
            model=made.model,
            tokenization=made.tokenization,
            ids_sha256=made.corpus.ids_sha256,
            settings=made.settings,
            rows=made.rows,
        )
        return cls(made, identity, made.corpus, made.run)

    def config(self) -> RewardDataConfig:
        """The configuration that makes the dataset again, from the folder where it was made."""
        identity, corpus, rows = self.identity, self.corpus, self.identity.rows
        inputs = self.manifest.inputs or self._inferred_inputs()
        flags = {name: getattr(inputs, name) for name in InputsRecord.model_fields}
        flags |= {k: v for k, v in identity.settings.flags().items() if k in _SETTINGS}
        flags |= self._reading()
        if rows and rows.kind != "documents":
            # Long answers are cut as they are encoded, so a given N and a found one can differ.
            flags["block_size"] = inputs.block_size
        if corpus.train_split is not None:
            flags["train_split"] = corpus.train_split
        if not identity.model.server:
            flags |= self.run.model_dump(include={"device", "precision", "kernel"})
        if self.run.rounding:
            flags["precision"] = "auto"
        config = RewardDataConfig(
            identity.model.name, per_document=bool(rows and rows.kind == "documents"), **flags
        )
        return config if config.data_path or config.train_bin else _with_sources(config, corpus)

    def command(self, folder: Path) -> str:
        urls = ["URL"] if self.identity.model.server else []  # The manifest records none.
        return command("prepare", *replace(self.config(), output_dir=folder, server=urls).words())

    def unknown_keys(self) -> list[str]:
        """What a later release may have recorded, and this one cannot follow."""
        made = self.manifest
        records = {"settings": made.settings, "inputs": made.inputs, "run": made.run}
        keys = [f"{name}.{key}" for name, r in records.items() if r for key in r.model_extra or ()]
        keys = [key for key in keys if key.removeprefix("settings.") not in _SETTINGS]
        unread = sorted(self.corpus.reading.keys() - self._reading().keys())
        return keys + [f"corpus.reading.{key}" for key in unread]

    def _reading(self) -> dict[str, Any]:
        return {k: v for k, v in self.corpus.reading.items() if type(v) in _READING.get(k, ())}

    def _inferred_inputs(self) -> InputsRecord:
        """Release 0.1.0 recorded what the flags led to, and not the flags themselves."""
        identity, has_bos = self.identity, self.run.bos_id is not None
        is_plain = identity.rows is not None and identity.rows.kind == "answers"
        is_checkpoint = identity.model.name.endswith(".pt")  # which never names a BOS token
        return InputsRecord(
            **tokenizer_flags(identity.tokenization, [Path(s.path) for s in self.corpus.sources]),
            chat_template=NO_TEMPLATE if is_plain else None,
            block_size=identity.settings.block_size,
            bos=None if is_checkpoint and not has_bos else has_bos,
        )


def inputs_of(config: RewardDataConfig, run: RunRecord, bos_id: int | None) -> InputsRecord:
    """What the manifest keeps of `config`. `bos_id` is the BOS token that its flags lead to."""
    flags = {name: getattr(config, name) for name in InputsRecord.model_fields}
    for name in PATH_FIELDS:
        flags[name] = str(flags[name]) if flags[name] else None
    flags["tokenizer_options"] = {k: as_text(v) for k, v in flags["tokenizer_options"].items()}
    if bos_id != run.bos_id:  # A resumed run has gone on as it began.
        flags["bos"] = run.bos_id is not None
    return InputsRecord(**flags)


def _with_sources(config: RewardDataConfig, corpus: CorpusRecord) -> RewardDataConfig:
    """Add the flags that name the corpus's files. Where the files are at hand, they decide."""
    files = tuple(Path(source.path) for source in corpus.sources)
    if not files:
        return config
    cut = len(files) if corpus.train_split is not None else _count_train_files(corpus)
    train, val = files[:cut], files[cut:]
    config = replace(config, input_mode="text" if corpus.mode == "text" else None)
    candidates = [replace(config, **flags) for flags in _ways_to_name(train, val, corpus.mode)]
    if all(path.is_file() for path in files):
        for candidate in candidates:
            with suppress(RewardDataPrepError, OSError):
                found = given_corpus(candidate.data_path, candidate)
                if found and (found.train, found.val) == (train, val):
                    return candidate
    return candidates[0]


def _count_train_files(corpus: CorpusRecord) -> int:
    """The training files are listed first. Their names or their sizes show where they end."""
    files = tuple(Path(source.path) for source in corpus.sources)
    train, val = by_split(files)
    if val and train + val == files:
        return len(train)
    sizes = list(accumulate(source.bytes for source in corpus.sources))
    wanted = sizes[-1] * corpus.tokens.get("train", 0) / max(1, sum(corpus.tokens.values()))
    return min(range(1, len(files)), key=lambda count: abs(sizes[count - 1] - wanted), default=1)


def _ways_to_name(
    train: Sequence[Path], val: Sequence[Path], mode: str
) -> Iterator[dict[str, Any]]:
    files = (*train, *val)
    is_one_flag = mode == "text" or not val or by_split(files) == (train, val)
    if is_one_flag and len(files) > 1:
        folders = {path.parent for path in files}
        # `save_to_disk` gives each split a folder of its own.
        for parents in (folders, {folder.parent for folder in folders}):
            if len(parents) == 1:
                yield {"data_path": str(min(parents))}
                break
    if is_one_flag:
        yield {"data_path": _pattern_of(files)}
    if mode == "binary" and val:
        yield {"train_bin": _pattern_of(train), "val_bin": _pattern_of(val)}


def _pattern_of(files: Sequence[Path]) -> str:
    """A glob that matches these files, with a star wherever their paths differ."""
    parts = []
    for names in map(list, zip(*(path.parts for path in files), strict=False)):
        start = _common_start(names)
        end = _common_start([name[len(start) :][::-1] for name in names])[::-1]
        parts.append(start if len(set(names)) == 1 else f"{glob.escape(start)}*{glob.escape(end)}")
    return str(Path(*parts))


def _common_start(names: list[str]) -> str:
    return min(names)[: common_length(min(names), max(names))]
