"""`tokenize`: from text or recordings to a nanoGPT data folder."""

import filecmp
import json
import pickle
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rewardcli.corpus.encode import encode_corpus
from rewardcli.corpus.layout import TextCorpus, corpus_at, expand, split_given, text_files
from rewardcli.corpus.load import claims_beside
from rewardcli.corpus.recordings.options import SUFFIXES, RecordingOptions
from rewardcli.corpus.records.outline import outline_of
from rewardcli.corpus.records.reader import Container
from rewardcli.corpus.records.record import TextOptions
from rewardcli.corpus.text import read_pieces
from rewardcli.errors import InputError, OutputError
from rewardcli.files import StrPath, kind_of, read_json_object
from rewardcli.publish import check_names, files_in, staged, swap
from rewardcli.services.arguments import TokenizeOptions
from rewardcli.services.inputs import check, choice_of, text_options_of
from rewardcli.tokenization import gpt2
from rewardcli.tokenization.base import BaseTokenizer, id_dtype
from rewardcli.tokenization.detection import Evidence, TokenizerChoice, unfitted, weigh
from rewardcli.tokenization.meta import META_NAMES, is_meta, read_meta
from rewardcli.tokenization.registry import restore

_BINS = {"train": "train.bin", "val": "val.bin"}
_RECORD = "meta.json"
_FOR_RECORDINGS = "For sensor streams, add --tokenization processor_based, phase_space or conv."


@dataclass(frozen=True, kw_only=True)
class Tokenized:
    output_dir: Path
    tokenization: str
    vocab_size: int
    evidence: tuple[str, ...]
    dtype: str
    tokens: dict[str, int]
    recordings: str | None
    """What was read, where the input is sensor streams."""
    written: tuple[str, ...]
    """File names."""
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def tokenize(given: TokenizeOptions) -> Tokenized:
    summary, warnings, progress = None, check(given), given.progress
    inputs, output_dir, overwrite = given.inputs, Path(given.output_dir), given.overwrite
    choice, options, train_split = choice_of(given), text_options_of(given), given.train_split
    recordings = RecordingOptions(
        encoding=given.encoding,
        channels=tuple(given.channels.split(",")) if given.channels else (),
        decimal_mark=given.decimal_mark,
        ignore_time=given.ignore_time,
    )
    with staged(output_dir) as stage:
        _check_bins(output_dir, overwrite)
        tokenizer, evidence = _tokenizer(choice, inputs[0])
        with ExitStack() as stack:
            files = {s: stack.enter_context((stage / n).open("wb")) for s, n in _BINS.items()}
            if tokenizer.input_kind == "signal":
                from rewardcli.corpus.recordings.encode import encode_recordings
                from rewardcli.tokenization.signal.store import JSON_NAME, TENSORS_NAME

                if tokenizer.needs_fit:  # its files exist only after the work, so check the names
                    names = [*META_NAMES, JSON_NAME, TENSORS_NAME]
                    check_names(output_dir, names, _owned(output_dir))
                read = encode_recordings(
                    inputs, tokenizer, files, train_split, recordings, progress
                )
                tokens, notes = read.tokens, read.notes
                summary, warnings = read.summary, [*warnings, *read.warnings]
                written, owned = _stage_tokenizer(tokenizer, stage, overwrite)
            else:
                corpus = _text_corpus(inputs, options)
                warnings += corpus.warnings
                if tokenizer.needs_fit:
                    progress("Learning the vocabulary", 0, 0)
                    tokenizer.fit(piece.text for piece in read_pieces(corpus.files, options))
                written, owned = _stage_tokenizer(tokenizer, stage, overwrite)
                encoded = encode_corpus(corpus, tokenizer, files, train_split, options, progress)
                tokens, notes = encoded.tokens, encoded.notes
                warnings += encoded.warnings
        removed = [name for name in owned if name not in written]
        # The ids leave first and arrive last, so they never stand beside the wrong vocabulary.
        swap(stage, owned, last=list(_BINS.values()))
    warnings += [
        f"Removed {output_dir / name}, which described another tokenizer." for name in removed
    ]

    dtype = id_dtype(tokenizer.vocab_size).name
    warnings += [f"The {split} split is empty." for split, n in tokens.items() if not n]
    if dtype != "uint16":
        warnings.append(
            f"{tokenizer.vocab_size:,} ids need {dtype}, and nanoGPT's train.py reads uint16: "
            f"change its np.memmap calls to np.{dtype}."
        )
    elif tokenizer.vocab_size > gpt2.PADDED_SIZE and "meta.pkl" not in written:
        warnings.append(
            f"nanoGPT's train.py takes a vocabulary of {gpt2.PADDED_SIZE:,} for data without a "
            f"meta.pkl, which is too small: set its vocab_size to {tokenizer.vocab_size:,}."
        )
    return Tokenized(
        output_dir=output_dir,
        tokenization=tokenizer.name,
        vocab_size=tokenizer.vocab_size,
        evidence=(evidence,),
        dtype=dtype,
        tokens=tokens,
        recordings=summary,
        written=tuple(written),
        warnings=tuple(warnings),
        notes=notes,
    )


def _tokenizer(choice: TokenizerChoice, first_input: StrPath) -> tuple[BaseTokenizer, str]:
    """The tokenizer, which may yet have to be fitted, and why it is that one."""
    if not (found := expand(first_input)):
        raise InputError(f"{first_input} does not exist.")
    if tokenizer := unfitted(choice):
        return tokenizer, "learnt from the input"
    claims = claims_beside(None if choice.method else found[0], choice)
    detection = weigh(choice, Evidence(claims=claims))
    return restore(detection.info), detection.evidence[0]


def _text_corpus(inputs: Sequence[StrPath], options: TextOptions) -> TextCorpus:
    files: list[Path] = []
    warnings: list[str] = []
    for pattern in inputs:
        if _only_recordings(Path(pattern), options):
            raise InputError(
                f"{pattern} holds arrays or tables of numbers, not text.", _FOR_RECORDINGS
            )
        corpus = corpus_at(pattern, prefer_text=True, options=options)
        if not isinstance(corpus, TextCorpus):
            raise InputError(f"{pattern} holds token files, not text.")
        files += corpus.files
        warnings += corpus.warnings
    given = split_given(files)
    return TextCorpus(given.train, given.val, (*warnings, *given.warnings))


def _only_recordings(path: Path, options: TextOptions) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in (".npy", ".npz")  # a table may be meant as text
    return any(p.suffix.lower() in SUFFIXES for p in path.iterdir()) and all(
        file.suffix.lower() in SUFFIXES and outline_of(file, options).container is Container.TEXT
        for file in text_files(path)
    )


def _check_bins(folder: Path, overwrite: bool) -> None:
    check_names(folder, _BINS.values(), _BINS.values())
    if not overwrite and (old := [name for name in _BINS.values() if (folder / name).exists()]):
        metadata = [name for name in META_NAMES if is_meta(folder / name)]
        raise OutputError(
            f"{folder} already holds {', '.join(old + metadata)}.",
            "Add --overwrite to replace them, or choose another --output-dir.",
        )


def _stage_tokenizer(
    tokenizer: BaseTokenizer, stage: Path, overwrite: bool
) -> tuple[list[str], list[str]]:
    """Write the files that describe `tokenizer`, and check that they can be moved into place.

    Returns the names of the new result's files, and of the old files that they replace.
    """
    folder, dtype, meta = stage.parent, id_dtype(tokenizer.vocab_size), tokenizer.nanogpt_meta()
    # nanoGPT takes any meta.pkl for a character vocabulary, so most tokenizers get none.
    if meta is not None:
        (stage / "meta.pkl").write_bytes(pickle.dumps(meta, protocol=4))
    if meta is None or "itos" not in meta or dtype.itemsize > 2:
        tokenizer.save(stage)
    written = files_in(stage)
    owned = _owned(folder)

    # A file that already says the same stays as it is. It may be the one that the user gave us.
    for name in set(written) - {*_BINS.values(), _RECORD}:
        may_replace = name in owned and kind_of(folder / name) == "file"
        if not (may_replace and overwrite) and _is_same(folder / name, stage / name):
            (stage / name).unlink()
            owned = [other for other in owned if other != name]
    if (record := stage / _RECORD).exists():
        own = [name for name in files_in(stage) if name not in (*_BINS.values(), *META_NAMES)]
        content = json.loads(record.read_bytes()) | {"dtype": dtype.name, "files": own}
        record.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    check_names(folder, files_in(stage), owned)
    for name in [] if overwrite else owned:
        if not (name == _RECORD and _is_same(folder / name, record)):
            raise OutputError(
                f"{folder / name} exists, and does not describe this tokenizer.",
                "Add --overwrite to replace it, or choose another --output-dir.",
            )
    return written, owned


def _owned(folder: Path) -> list[str]:
    """The files that --overwrite may replace: ids, metadata, and what the metadata lists.

    Ids and metadata count whoever wrote them, since nanoGPT's own data folders have no record.
    """
    names = [*_BINS.values(), *(name for name in META_NAMES if is_meta(folder / name))]
    record = read_json_object(folder / _RECORD, OutputError) if _RECORD in names else {}
    if isinstance(record.get("options"), dict) and isinstance(listed := record.get("files"), list):
        names += map(str, listed)
    return [name for name in dict.fromkeys(names) if kind_of(folder / name)]


def _is_same(old: Path, new: Path) -> bool:
    if not (old.is_file() and new.is_file()):
        return False
    if filecmp.cmp(old, new, shallow=False):
        return True
    if old.name not in META_NAMES or not is_meta(old):
        return False
    fingerprint = read_meta(old).info().fingerprint
    return fingerprint is not None and fingerprint == read_meta(new).info().fingerprint
