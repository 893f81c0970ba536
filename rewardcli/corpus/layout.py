"""Which files make up a corpus, and which split each belongs to."""

import glob
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rewardcli.corpus.formats import looks_like_text, read_head
from rewardcli.errors import InputError
from rewardcli.files import StrPath

JSONL_SUFFIXES = {".jsonl", ".ndjson"}
_TEXT_SUFFIXES = {".txt", *JSONL_SUFFIXES}
_TOKEN_SUFFIXES = {".bin", ".npy", ".ds"}
_NOT_CORPUS = {"readme.txt", "license.txt", "requirements.txt", "merges.txt"}
_SPLIT_WORDS = {"train": {"train", "training"}, "val": {"val", "valid", "validation"}}
_DATASET_FILE = r"\..*|(train|val)_((x|y|natural|offsets)\.bin|metadata\.txt)"


@dataclass(frozen=True)
class Corpus:
    """Files in reading order. With no `val` files, `train` is cut in two."""

    train: tuple[Path, ...]
    val: tuple[Path, ...] = ()
    unused: tuple[Path, ...] = ()
    """Beside them, but named for neither split."""

    @property
    def files(self) -> tuple[Path, ...]:
        return self.train + self.val

    @property
    def warnings(self) -> list[str]:
        left_out = f"Left out, as named for neither train nor val: {Corpus(self.unused)}."
        return [left_out] if self.unused else []

    def __str__(self) -> str:
        def name(files: Sequence[Path]) -> str:
            return str(files[0]) + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")

        return ", ".join(name(files) for files in (self.train, self.val) if files)


class TextCorpus(Corpus):
    pass


class TokenCorpus(Corpus):
    pass


def natural_order(paths: Iterable[Path]) -> list[Path]:
    """shard_2 before shard_10."""

    def key(path: Path) -> list[str | int]:
        parts = re.split("([0-9]+)", str(path))
        return [int(part) if i % 2 else part for i, part in enumerate(parts)]

    return sorted(paths, key=lambda path: (key(path), path))


def expand(pattern: StrPath) -> list[Path]:
    """The path itself if it exists, else what it matches as a glob, less side files."""
    if Path(pattern).exists():
        return [Path(pattern)]
    root = next(folder for folder in Path(pattern).parents if folder.exists())  # may hold brackets
    names = glob.glob(str(Path(pattern).relative_to(root)), root_dir=root)  # noqa: PTH207
    matches = (root / name for name in names)
    return natural_order(p for p in matches if p.suffix not in {".idx", ".index", ".metadata"})


def _listed(folder: Path, suffixes: set[str]) -> list[Path]:
    files = (p for p in folder.iterdir() if p.suffix.lower() in suffixes and p.is_file())
    skipped = _DATASET_FILE if is_reward_dataset(folder) else r"\..*"
    return natural_order(p for p in files if not re.fullmatch(skipped, p.name))


def is_reward_dataset(folder: Path) -> bool:
    return any((folder / f"{split}_x.bin").is_file() for split in _SPLIT_WORDS)


def token_files(folder: Path) -> list[Path]:
    return _listed(folder, _TOKEN_SUFFIXES)


def text_files(folder: Path) -> list[Path]:
    files = _listed(folder, _TEXT_SUFFIXES)
    alone = [path for path in files if path.name.lower() == "input.txt"]
    return alone or [path for path in files if path.name.lower() not in _NOT_CORPUS]


def shards_of(pattern: StrPath) -> tuple[Path, ...]:
    """The token files that one flag names: a file, a folder or a glob."""
    found = [
        file
        for path in expand(pattern)
        for file in (token_files(path) if path.is_dir() else [path])
    ]
    return tuple(found)


def by_split(files: Sequence[Path]) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """(train, val) by the words in the names. With both, other files are left out."""

    def called(split: str) -> tuple[Path, ...]:
        words = _SPLIT_WORDS[split]
        return tuple(p for p in files if words & set(re.findall("[a-z]+", p.name.lower())))

    val = called("val")
    is_val = set(val)
    others = tuple(path for path in files if path not in is_val)
    train = tuple(path for path in called("train") if val and path not in is_val) or others
    if not val and len(train) > 1:
        train = tuple(path for path in train if path.stem.lower() != "test")
    return (train, val) if train else (val, ())


def is_text_file(path: Path, prefer_text: bool = False) -> bool:
    """A damaged file stays what its name says, so that its reader can name the damage."""
    suffix = path.suffix.lower()
    if suffix in _TEXT_SUFFIXES:
        return True
    head = read_head(path)
    if suffix in _TOKEN_SUFFIXES:
        return prefer_text and looks_like_text(head)
    return prefer_text or looks_like_text(head)


def corpora_at(pattern: StrPath, prefer_text: bool = False) -> list[Corpus]:
    """What a file, folder or glob offers: token files, text, both (the preferred first) or none."""
    text, tokens = [], []
    for path in expand(pattern):
        if path.is_dir():
            text += text_files(path)
            tokens += token_files(path)
        elif is_text_file(path, prefer_text):
            text.append(path)
        else:
            tokens.append(path)
    found: list[Corpus] = []
    for kind, files in ((TokenCorpus, tokens), (TextCorpus, text)):
        if files:
            train, val = by_split(files)
            found.append(kind(train, val, tuple(natural_order({*files} - {*train, *val}))))
    return found[::-1] if prefer_text else found


def corpus_at(pattern: StrPath, prefer_text: bool = False) -> Corpus:
    if found := corpora_at(pattern, prefer_text):
        return found[0]
    if not expand(pattern):
        raise InputError(f"{pattern} does not exist.")
    if is_reward_dataset(Path(pattern)):
        raise InputError(
            f"{pattern} is a reward dataset, not a corpus.", "Check it with `rewardcli inspect`."
        )
    raise InputError(
        f"{pattern} holds no text (*.txt, *.jsonl) and no token files (*.bin, *.npy, *.ds)."
    )
