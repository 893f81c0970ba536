"""`tokenize`: from text or recordings to a nanoGPT data folder."""

import json
import os
import pickle
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rewardcli.corpus.encode import encode_corpus
from rewardcli.corpus.layout import TextCorpus, by_split, corpus_at, expand, text_files
from rewardcli.corpus.recordings.options import SUFFIXES, RecordingOptions
from rewardcli.corpus.text import TextOptions, read_pieces
from rewardcli.errors import ConfigurationError, InputError, OutputError
from rewardcli.files import StrPath, locked, scratch, sync_folder
from rewardcli.progress import Progress, silent
from rewardcli.tokenization.base import BaseTokenizer, id_dtype
from rewardcli.tokenization.detection import Evidence, TokenizerChoice, unfitted, weigh
from rewardcli.tokenization.meta import META_NAMES, find_meta, is_meta, read_meta
from rewardcli.tokenization.registry import restore

_BINS = {"train": "train.bin", "val": "val.bin"}
_STAGE = ".rewardcli-tokenize"
_AS_FOUND = RecordingOptions()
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


def tokenize(
    inputs: Sequence[StrPath],
    output_dir: Path,
    choice: TokenizerChoice,
    options: TextOptions,
    train_split: float = 0.9,
    overwrite: bool = False,
    progress: Progress = silent,
    recordings: RecordingOptions = _AS_FOUND,
) -> Tokenized:
    if not 0 < train_split < 1:
        raise ConfigurationError(
            f"--train-split is {train_split}.", "Give a share between 0 and 1."
        )
    if not overwrite and (old := [n for n in _BINS.values() if (output_dir / n).exists()]):
        metadata = [name for name in META_NAMES if is_meta(output_dir / name)]
        raise OutputError(
            f"{output_dir} already holds {', '.join(old + metadata)}.",
            "Add --overwrite to replace them, or choose another --output-dir.",
        )
    tokenizer, evidence = _tokenizer(choice, inputs[0])

    summary, warnings = None, []
    with locked(output_dir), scratch(output_dir / _STAGE) as stage:
        with ExitStack() as stack:
            files = {s: stack.enter_context((stage / n).open("wb")) for s, n in _BINS.items()}
            if tokenizer.input_kind == "signal":
                from rewardcli.corpus.recordings.encode import encode_recordings

                read = encode_recordings(
                    inputs, tokenizer, files, train_split, recordings, progress
                )
                tokens, notes = read.tokens, read.notes
                summary, warnings = read.summary, list(read.warnings)
            else:
                corpus = _text_corpus(inputs)
                warnings += corpus.warnings
                if tokenizer.needs_fit:
                    progress("Learning the vocabulary", 0, 0)
                    tokenizer.fit(piece.text for piece in read_pieces(corpus.files, options))
                encoded = encode_corpus(corpus, tokenizer, files, train_split, options, progress)
                tokens, notes = encoded.tokens, encoded.notes
                if tables := [path for path in corpus.files if path.suffix.lower() in SUFFIXES]:
                    warnings.append(f"{tables[0]} was read as text. {_FOR_RECORDINGS}")
        _describe(tokenizer, stage)
        written, removed = _move_in(stage, output_dir, overwrite)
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
    return Tokenized(
        output_dir=output_dir,
        tokenization=tokenizer.name,
        vocab_size=tokenizer.vocab_size,
        evidence=(evidence,),
        dtype=dtype,
        tokens=tokens,
        recordings=summary,
        written=written,
        warnings=tuple(warnings),
        notes=notes,
    )


def _tokenizer(choice: TokenizerChoice, first_input: StrPath) -> tuple[BaseTokenizer, str]:
    """The tokenizer, which may yet have to be fitted, and why it is that one."""
    if not (found := expand(first_input)):
        raise InputError(f"{first_input} does not exist.")
    if tokenizer := unfitted(choice):
        return tokenizer, "learnt from the input"
    meta = choice.meta_path or (None if choice.method else find_meta(found[0]))
    detection = weigh(choice, Evidence(claims=[read_meta(meta)] if meta else []))
    return restore(detection.info), detection.evidence[0]


def _text_corpus(inputs: Sequence[StrPath]) -> TextCorpus:
    files: list[Path] = []
    unused: list[Path] = []
    for pattern in inputs:
        if _only_recordings(Path(pattern)):
            raise InputError(f"{pattern} holds arrays or tables, not text.", _FOR_RECORDINGS)
        corpus = corpus_at(pattern, prefer_text=True)
        if not isinstance(corpus, TextCorpus):
            raise InputError(f"{pattern} holds token files, not text.")
        files += corpus.files
        unused += corpus.unused
    _, val = by_split(files)
    # Whatever was named is used: what is not called val goes to train.
    is_val = set(val)
    return TextCorpus(tuple(f for f in files if f not in is_val), val, tuple(unused))


def _only_recordings(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in (".npy", ".npz")  # a table may be meant as text
    return not text_files(path) and any(p.suffix.lower() in SUFFIXES for p in path.iterdir())


def _describe(tokenizer: BaseTokenizer, folder: Path) -> None:
    """nanoGPT takes any meta.pkl for a character vocabulary, so most tokenizers get none."""
    meta = tokenizer.nanogpt_meta()
    if meta is not None:
        (folder / "meta.pkl").write_bytes(pickle.dumps(meta, protocol=4))
    if meta is None or "itos" not in meta or id_dtype(tokenizer.vocab_size).itemsize > 2:
        tokenizer.save(folder)
        path = folder / "meta.json"
        content = json.loads(path.read_bytes()) | {"dtype": id_dtype(tokenizer.vocab_size).name}
        path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _move_in(stage: Path, output_dir: Path, overwrite: bool) -> tuple[tuple[str, ...], list[str]]:
    """Old ids leave first and new ids arrive last, so ids never stand by the wrong vocabulary.

    Returns the names of the new files, and of the stale metadata that was removed.
    """
    names = sorted((p.name for p in stage.iterdir()), key=lambda n: (n in _BINS.values(), n))
    stale = [name for name in META_NAMES if name not in names and is_meta(output_dir / name)]
    for name in [] if overwrite else [*names, *stale]:
        old, new = output_dir / name, stage / name
        if old.exists() and not (new.exists() and _same(old, new)):
            raise OutputError(
                f"{old} exists, and does not describe this tokenizer.",
                "Add --overwrite to replace it, or choose another --output-dir.",
            )
    for name in [*_BINS.values(), *stale]:
        (output_dir / name).unlink(missing_ok=True)
    for name in names:
        with (stage / name).open("rb+") as file:
            os.fsync(file.fileno())
        (stage / name).replace(output_dir / name)
    stage.rmdir()
    sync_folder(output_dir)
    return tuple(sorted(names)), stale


def _same(old: Path, new: Path) -> bool:
    if old.name in META_NAMES:
        return read_meta(old).info().difference(read_meta(new).info()) is None
    return old.read_bytes() == new.read_bytes()
