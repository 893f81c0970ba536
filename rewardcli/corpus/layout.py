"""Finds the files of a corpus, and the split that each belongs to."""

import glob
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rewardcli.corpus.formats import looks_like_text, read_head
from rewardcli.corpus.records.outline import outline_of
from rewardcli.corpus.records.reader import SUFFIXES, Container, columnar_container
from rewardcli.corpus.records.record import TextOptions
from rewardcli.corpus.records.source import compression_of, inner_suffix, refuse_pipe
from rewardcli.errors import InputError
from rewardcli.files import StrPath, read_json_object
from rewardcli.publish import settle

_TOKEN_SUFFIXES = {".bin", ".npy", ".ds", ".mds"}
_INDEX_SUFFIXES = {".idx", ".index", ".metadata"}
_SPLIT_WORDS = {"train": {"train", "training"}, "val": {"val", "valid", "validation"}}
_DEV_WORDS = {"dev", "eval"}  # ordinary words too, so they name a split only beside a train file
_ANY_SPLIT = {*_SPLIT_WORDS["train"], *_SPLIT_WORDS["val"], *_DEV_WORDS, "test"}
_DATASET_FILE = (
    r"(train|val)_((x|y|natural|offsets|spans|natural_spans)\.bin|natural_messages\.jsonl"
    r"|metadata\.txt)|manifest\.json"
)
# These describe a corpus, its tokenizer or its model. They hold no data, so no warning names them.
_SIDE_FILE = re.compile(
    r"\..*|__pycache__|.*\.(py|idx|index|metadata)|(readme|license)(\.md|\.txt)?"
    r"|(requirements|merges)\.txt|meta\.pkl|ckpt\.pt|(model|signal_tokenizer)\.safetensors"
    r"|(meta|vocab|(signal_)?tokenizer(_config)?|special_tokens_map|added_tokens)\.json"
    r"|(index|state|dataset_info|dataset_infos|dataset_dict)\.json",
    re.IGNORECASE,
)
_NANOGPT_FILES = {"input.txt", "train.bin", "val.bin"}  # the same corpus, as text and as ids
NOT_READ = "they are not among the files that are read from a folder"
_MOST_NAMED = 40
_DEFAULT_OPTIONS = TextOptions()


@dataclass(frozen=True)
class Corpus:
    """Files in reading order. With no `val` files, `train` is cut in two."""

    train: tuple[Path, ...]
    val: tuple[Path, ...] = ()
    warnings: tuple[str, ...] = ()
    """They name the files that were left out."""

    @property
    def files(self) -> tuple[Path, ...]:
        return self.train + self.val

    def __str__(self) -> str:
        def name(files: Sequence[Path]) -> str:
            return str(files[0]) + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")

        return ", ".join(name(files) for files in (self.train, self.val) if files)


class TextCorpus(Corpus):
    pass


class TokenCorpus(Corpus):
    pass


def natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sorts numbers in names by their value, so that shard_2 comes before shard_10."""

    def key(path: Path) -> list[str | int]:
        parts = re.split("([0-9]+)", str(path))
        return [int(part) if i % 2 else part for i, part in enumerate(parts)]

    return sorted(paths, key=lambda path: (key(path), path))


def expand(pattern: StrPath) -> list[Path]:
    """The path itself if it exists, or else what it matches as a glob, without index files."""
    # A `tokenize` that was killed may have moved in only one of the splits.
    settle(Path(pattern) if Path(pattern).is_dir() else Path(pattern).parent)
    if Path(pattern).exists():
        return [Path(pattern)]
    root = next(folder for folder in Path(pattern).parents if folder.exists())  # not a glob
    names = glob.glob(str(Path(pattern).relative_to(root)), root_dir=root)  # noqa: PTH207
    matches = (root / name for name in names)
    return natural_order(p for p in matches if p.suffix not in _INDEX_SUFFIXES)


def is_reward_dataset(folder: Path) -> bool:
    return any((folder / f"{split}_x.bin").is_file() for split in _SPLIT_WORDS)


def entries_of(folder: Path) -> list[Path]:
    """What a folder holds that might be data. The splits of a `DatasetDict` count as its own."""
    entries = [path for path in folder.iterdir() if not _SIDE_FILE.fullmatch(path.name)]
    if is_reward_dataset(folder):
        entries = [path for path in entries if not re.fullmatch(_DATASET_FILE, path.name)]
    if (folder / "dataset_dict.json").is_file():
        entries = [e for path in entries for e in (entries_of(path) if path.is_dir() else [path])]
    return natural_order(path for path in entries if not is_reward_dataset(path))


def token_files(folder: Path) -> list[Path]:
    """MDS shards are listed so that their reader can refuse them by name."""
    files = (path for path in entries_of(folder) if path.is_file())
    return [p for p in files if p.suffix.lower() in _TOKEN_SUFFIXES or inner_suffix(p) == ".mds"]


def text_files(folder: Path) -> list[Path]:
    files = [p for p in entries_of(folder) if inner_suffix(p) in SUFFIXES and p.is_file()]
    if alone := [path for path in files if path.name.lower() == "input.txt"]:
        return alone
    # `datasets` keeps the results of `map` beside the shards, and lists the shards in state.json.
    saved = {parent: _saved_shards(parent) for parent in {path.parent for path in files}}
    for parent, shards in saved.items():
        if missing := [name for name in shards if not (parent / name).is_file()]:
            raise InputError(
                f"{parent / 'state.json'} lists {missing[0]}, which is not there.",
                "Copy or save the dataset again.",
            )
    return [p for p in files if not saved[p.parent] or p.name in saved[p.parent]]


def _saved_shards(folder: Path) -> set[str]:
    if not ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        return set()
    listed = read_json_object(folder / "state.json", InputError).get("_data_files")
    entries = listed if isinstance(listed, list) else []
    return {str(entry.get("filename")) for entry in entries if isinstance(entry, dict)}


def _lacks_text(path: Path, options: TextOptions) -> bool:
    """Whether a table or JSON file lacks the field to read. Such files often lie beside data."""
    if path.suffix.lower() not in (".csv", ".tsv", ".json"):
        return False
    try:
        outline = outline_of(path, options)
    except InputError:
        return False  # the fault is named when the file is read
    if options.prompt_field:
        return not all(record.has(options.prompt_field) for record in outline.first[:1])
    return outline.container is Container.TEXT or not (outline.has_text_field or outline.chat_shape)


def shards_of(pattern: StrPath) -> tuple[Path, ...]:
    """The token files that one flag names: a file, a folder or a glob."""
    found = [
        file
        for path in expand(pattern)
        for file in (token_files(path) if path.is_dir() else [path])
    ]
    return tuple(found)


def _split_names(files: Sequence[Path]) -> dict[Path, str]:
    """The name that tells each file's split: its own, or that of a folder such as `val/`."""
    folders = {path.parent for path in files}
    has_split_folders = len({folder.name.lower() for folder in folders} & _ANY_SPLIT) > 1

    def name(path: Path) -> str:
        own, folder = path.name.lower(), path.parent.name.lower()
        if path.suffix == ".arrow" and (path.parent.parent / "dataset_dict.json").is_file():
            return folder  # `save_to_disk` gives each split a folder, under any name
        if len(folders) == 1 or folder not in _ANY_SPLIT:
            return own
        is_silent = _ANY_SPLIT.isdisjoint(re.findall("[a-z]+", own))
        return folder if has_split_folders or is_silent else own

    return {path: name(path) for path in files}


def _called(names: Mapping[Path, str], words: set[str]) -> set[Path]:
    return {path for path, name in names.items() if words & set(re.findall("[a-z]+", name))}


def _named_splits(names: Mapping[Path, str]) -> tuple[set[Path], set[Path], set[Path]]:
    """The files that are named for training, for validation, and to be kept out of both."""
    val = _called(names, _SPLIT_WORDS["val"])
    train = _called(names, _SPLIT_WORDS["train"]) - val
    # "turing_test.txt" is a test split only if another file is called train.
    dev, test = (_called(names, w) - train if train else set() for w in (_DEV_WORDS, {"test"}))
    test |= {path for path, name in names.items() if name.partition(".")[0] == "test"}
    val = val or dev - test
    return train, val, (dev | test) - val


def by_split(files: Sequence[Path]) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """(train, val) by the words in the names. Test files are in neither.

    Where files are named for both splits, the others are in neither.
    """
    names = _split_names(files)
    train, val, tests = _named_splits(names)
    if not (train and val):
        tests |= {path for path, name in names.items() if re.match(r"test[-_]\d", name)}
        train = {*files} - val - tests or {*files} - val
    if not train:
        train, val = val, train
    return tuple(p for p in files if p in train), tuple(p for p in files if p in val)


def split_given(files: Sequence[Path]) -> Corpus:
    """Like `by_split`, for files that are all wanted: one that names no split is for training."""
    _, val, tests = _named_splits(_split_names(files))
    if not (train := tuple(path for path in files if path not in val and path not in tests)):
        return Corpus(*by_split(files))
    warnings = (left_out(tests, "they are named for testing"),) if tests else ()
    return Corpus(train, tuple(path for path in files if path in val), warnings)


def is_text_file(path: Path, prefer_text: bool = False) -> bool:
    """A damaged file is taken for what its name says, so that its reader can name the damage."""
    refuse_pipe(path)
    if inner_suffix(path) in SUFFIXES:
        return True
    head = read_head(path)
    if inner_suffix(path) in _TOKEN_SUFFIXES:
        return prefer_text and looks_like_text(head)
    is_packed = compression_of(head) or columnar_container(head)
    return prefer_text or bool(is_packed) or looks_like_text(head)


def corpora_at(
    pattern: StrPath,
    prefer_text: bool = False,
    options: TextOptions = _DEFAULT_OPTIONS,
    has_splits: bool = True,
) -> list[Corpus]:
    """What a file, folder or glob offers: token files, text, both (the preferred first) or none.

    Without `has_splits`, every file is in `train`, whatever its name.
    """
    text: list[Path] = []
    lacking: list[Path] = []
    tokens, entries = [], []
    for path in expand(pattern):
        if path.is_dir():
            entries += entries_of(path)
            tokens += token_files(path)
            for file in text_files(path):
                (lacking if _lacks_text(file, options) else text).append(file)
        else:
            (text if is_text_file(path, prefer_text) else tokens).append(path)
    unknown = {*entries} - {*text, *tokens, *lacking}
    flag = "--prompt-field" if options.prompt_field else "--text-field"
    no_field = f"they have no field {options.prompt_field or options.text_field!r} (see {flag})"
    found: list[Corpus] = []
    for kind, files, others, reason in (
        (TokenCorpus, tokens, text + lacking, "token files are read (--mode text reads text)"),
        (TextCorpus, text, tokens, "text is read, and they are token files"),
    ):
        if files:
            train, val = by_split(files) if has_splits else (tuple(files), ())
            reasons = {
                "they are named for neither train nor val": {*files} - {*train, *val},
                no_field: set(lacking if kind is TextCorpus else ()),
                reason: {path for path in others if path.name not in _NANOGPT_FILES},
                NOT_READ: unknown,
            }
            warnings = (left_out(paths, why) for why, paths in reasons.items() if paths)
            found.append(kind(train, val, tuple(warnings)))
    return found[::-1] if prefer_text else found


def left_out(paths: Iterable[Path], reason: str) -> str:
    names = [f"{path}{'/' * path.is_dir()}" for path in natural_order(paths)]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"and {len(names) - _MOST_NAMED + 1:,} more up to {names[-1]}"]
    return f"These are left out, because {reason}: {', '.join(names)}."


def corpus_at(
    pattern: StrPath,
    prefer_text: bool = False,
    options: TextOptions = _DEFAULT_OPTIONS,
    has_splits: bool = True,
) -> Corpus:
    if found := corpora_at(pattern, prefer_text, options, has_splits):
        return found[0]
    if not (folders := expand(pattern)):
        raise InputError(f"{pattern} does not exist.")
    if is_reward_dataset(Path(pattern)):
        raise InputError(
            f"{pattern} is a reward dataset, not a corpus.", "Check it with `rewardcli inspect`."
        )
    if records := [file for folder in folders for file in text_files(folder)]:
        # None has the text field. Reading them lists the fields that they have.
        return TextCorpus(*by_split(records)) if has_splits else TextCorpus(tuple(records))
    inner = [path for folder in folders for path in entries_of(folder) if path.is_dir()]
    raise InputError(
        f"{pattern} holds no text or records ({', '.join('*' + s for s in SUFFIXES)}) and no "
        "token files (*.bin, *.npy, *.ds).",
        *(f"Folders inside it are not searched. Give one, such as {path}." for path in inner[:1]),
    )
