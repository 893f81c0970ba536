"""Finds the tokenizer of a dataset from its record, the flags and its surroundings."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path, PureWindowsPath

from rewardcli import hub
from rewardcli.dataset.manifest import from_here, starting_points
from rewardcli.dataset.reader import Dataset
from rewardcli.errors import RewardDataPrepError, TokenizationMismatchError
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.debug import for_display
from rewardcli.tokenization.detection import NO_CHOICE, Evidence, IdSpread, TokenizerChoice, weigh
from rewardcli.tokenization.ids import IdsTokenizer
from rewardcli.tokenization.info import TokenizationInfo
from rewardcli.tokenization.meta import Claim, claim_of, find_meta, read_meta
from rewardcli.tokenization.registry import restore

_UNKNOWN = (
    "The tokenizer is not known. Give its meta.pkl with --meta-path, its folder with "
    "--tokenizer-path, or --tokenization bpe for GPT-2."
)
_PROOF_TOKENS = 16  # this many ids in a row do not occur in two places by chance
_CORPUS_HEAD_BYTES = 1 << 20
_MOST_NEIGHBOURS = 200


@dataclass(frozen=True)
class Identified:
    info: TokenizationInfo | None
    evidence: str | None = None
    """Where the tokenizer was found, if the dataset's own record was not enough."""
    missing: str | None = None
    """What is still not known, and which flag supplies it."""
    moved_to: Path | None = None
    """The path from the working folder to the tokenizer's files, if they are local."""

    def for_display(self) -> tuple[BaseTokenizer, str | None]:
        """A tokenizer that can always decode and, if it only shows numbers, the reason."""
        if self.info is None:
            return IdsTokenizer(1 << 32), self.missing
        options = {"path": str(self.moved_to)} if self.moved_to else None
        tokenizer, reason = for_display(self.info, options)
        shows_numbers = tokenizer.display_kind == "numbers"
        return tokenizer, (self.missing or reason) if shows_numbers else None


def identify(dataset: Dataset, choice: TokenizerChoice, ids: IdSpread | None) -> Identified:
    """The result is never a guess, and never contradicts the record or the largest id."""
    recorded = dataset.tokenization
    if choice.method or choice.meta_path or choice.path or choice.options:
        return _from_flags(dataset, choice, ids)
    if recorded and recorded.fingerprint:
        return Identified(recorded, moved_to=_moved(recorded, dataset))
    for claim in _claims(dataset, ids):
        with hub.if_at_hand():
            if not _objection(dataset, info := claim.info(), ids):
                kept = recorded.meta_path if recorded else None
                return _found(replace(info, meta_path=kept or info.meta_path), claim.evidence)
    if recorded is None:
        return Identified(None, missing=_UNKNOWN)
    return _found(recorded, None)


def _found(info: TokenizationInfo, evidence: str | None) -> Identified:
    if info.fingerprint:
        return Identified(info, evidence)
    where = f": no {info.meta_path} that fits was found near the dataset" if info.meta_path else ""
    missing = (
        f"The tokens of the vocabulary ({info}) are not known{where}. Give them with --meta-path "
        "or --tokenizer-path."
    )
    return Identified(info, evidence, missing)


def _from_flags(dataset: Dataset, choice: TokenizerChoice, ids: IdSpread | None) -> Identified:
    recorded = dataset.tokenization
    if choice.meta_path:
        claims = [read_meta(choice.meta_path)]
    elif recorded and recorded.options:
        options = {**recorded.options}
        if not choice.path and (path := _moved(recorded, dataset)):
            options["path"] = str(path)
        claims = [claim_of(replace(recorded, options=options), "the manifest records it")]
        if choice.method is None:  # the flags only say where its files are now
            choice = replace(choice, name=recorded.method)
    else:
        claims = list(_claims(dataset, ids))
    detection = weigh(choice, Evidence(claims=claims))
    info = detection.info
    if objection := _objection(dataset, info, ids):
        raise TokenizationMismatchError(
            f"The given tokenizer is not that of {dataset.folder}: {objection}.",
            "Give the one that the dataset was made with, or drop the flag.",
        )
    if recorded and recorded.fingerprint:
        if info.method != recorded.method:
            return Identified(recorded)
        info = replace(info, meta_path=recorded.meta_path)
        if not choice.path and not choice.meta_path and not choice.options:
            return Identified(recorded, detection.evidence[0], moved_to=_moved(recorded, dataset))
    return _found(info, detection.evidence[0])


def _objection(dataset: Dataset, info: TokenizationInfo, ids: IdSpread | None) -> str | None:
    if recorded := dataset.tokenization:
        # The integrity scan has already compared the ids with the recorded size.
        return recorded.difference(info)
    if ids and ids.largest >= info.vocab_size:
        return f"the data holds id {ids.largest:,}, outside its vocabulary ({info})"
    return None


def _claims(dataset: Dataset, ids: IdSpread | None) -> Iterator[Claim]:
    """What nearby files say, the most reliable first. A file that cannot be read is skipped."""
    recorded, folder = dataset.tokenization, dataset.folder.resolve()
    if recorded and recorded.meta_path:
        for path in filter(os.path.isfile, _places(recorded.meta_path, dataset)):
            with suppress(RewardDataPrepError, OSError):
                yield read_meta(from_here(path))
    with suppress(RewardDataPrepError, OSError):
        if own := find_meta(folder):
            yield read_meta(from_here(own))
    yield from _source_corpora(dataset, folder)
    if recorded:
        with hub.if_at_hand():
            yield claim_of(restore(recorded).info(), f"the metadata names it ({recorded})")
    elif ids:
        guess = weigh(NO_CHOICE, Evidence(ids=ids))
        if guess.confidence != "assumed":
            yield claim_of(guess.info, guess.evidence[0])


def _moved(info: TokenizationInfo, dataset: Dataset) -> Path | None:
    if not isinstance(recorded := info.options.get("path"), str):
        return None
    found = [Path(recorded), *map(from_here, _places(recorded, dataset))]
    paths = list(dict.fromkeys(filter(os.path.exists, found)))
    # Other projects may have a folder of the same name, and the fingerprint tells them apart.
    for path in paths if len(paths) > 1 else ():
        with hub.if_at_hand():
            restore(info, {"path": str(path)})
            return path
    return next(iter(paths), None)


def model_sources(dataset: Dataset) -> list[str]:
    """The hub name of the model that wrote a dataset, or each path at which it may be."""
    if dataset.manifest is None or (model := dataset.manifest.model) is None:
        return []
    if model.revision:
        return [model.name]
    roots = starting_points(dataset.folder, dataset.manifest)
    paths = [Path(model.name), *(from_here(root / model.name) for root in roots)]
    return [str(path) for path in dict.fromkeys(filter(os.path.exists, paths))]


def _places(recorded: str, dataset: Dataset) -> Iterator[Path]:
    """Where a path written in another folder, or on another machine, may be now."""
    written = PureWindowsPath(recorded)  # reads both kinds of separator
    parts = written.parts[bool(written.anchor) :]
    if Path(recorded).is_absolute() and not written.drive.startswith("\\\\"):  # no network shares
        yield Path(recorded)
    roots = starting_points(dataset.folder, dataset.manifest)
    # Try each ending of the path, but keep its last folder, since every corpus has a meta.pkl.
    for start in range(max(len(parts) - 1, 1)):
        for root in roots:
            yield root.joinpath(*parts[start:])
    if not written.anchor:
        yield Path(*parts).absolute()


def _source_corpora(dataset: Dataset, folder: Path) -> Iterator[Claim]:
    """The metadata of a neighbouring corpus whose train.bin holds the dataset's natural text."""
    if (passage := _first_passage(dataset)) is None:
        return
    for pattern in ("train.bin", "*/train.bin", "data/*/train.bin"):
        for corpus in sorted(islice(folder.parent.glob(pattern), _MOST_NEIGHBOURS)):
            with suppress(RewardDataPrepError, OSError), corpus.open("rb") as file:
                if passage in file.read(_CORPUS_HEAD_BYTES) and (meta := find_meta(corpus)):
                    claim = read_meta(from_here(meta))
                    proof = f"its natural text is in {from_here(corpus)}, and {claim.evidence}"
                    yield replace(claim, evidence=proof)


def _first_passage(dataset: Dataset) -> bytes | None:
    """The longest natural part among the first rows, as the bytes that a token file would hold."""
    train = dataset.splits.get("train")
    if not (train and train.samples) or any(table.size_fault() for table in train.tables):
        return None
    first = train.read(0, 32)
    row = int(first.k.argmax())
    ids = first.ids[row, : first.k[row]]
    return ids.tobytes() if len(ids) >= _PROOF_TOKENS and len(set(ids.tolist())) > 4 else None
