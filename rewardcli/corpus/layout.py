"""Finds the files of a corpus, and the split that each belongs to."""

import glob
import re
from collections.abc import Iterable, Sequence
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


def _entries(folder: Path) -> list[Path]:
    """What a folder holds that might be data. The splits of a `DatasetDict` count as its own."""
    entries = [path for path in folder.iterdir() if not _SIDE_FILE.fullmatch(path.name)]
    if is_reward_dataset(folder):
        entries = [path for path in entries if not re.fullmatch(_DATASET_FILE, path.name)]
    if (folder / "dataset_dict.json").is_file():
        entries = [e for path in entries for e in (_entries(path) if path.is_dir() else [path])]
    return natural_order(path for path in entries if not is_reward_dataset(path))


def token_files(folder: Path) -> list[Path]:
    """MDS shards are listed so that their reader can refuse them by name."""
    files = (path for path in _entries(folder) if path.is_file())
    return [p for p in files if p.suffix.lower() in _TOKEN_SUFFIXES or inner_suffix(p) == ".mds"]


def text_files(folder: Path) -> list[Path]:
    files = [p for p in _entries(folder) if inner_suffix(p) in SUFFIXES and p.is_file()]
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
    """Tables and JSON files often lie beside a corpus and are about something else."""
    if path.suffix.lower() not in (".csv", ".tsv", ".json"):
        return False
    try:
        outline = outline_of(path, options)
    except InputError:
        return False  # the fault is named when the file is read
    if options.prompt_field:
        return not all(record.key(options.prompt_field) for record in outline.first[:1])
    return outline.container is Container.TEXT or not (outline.has_text_field or outline.chat_shape)


def shards_of(pattern: StrPath) -> tuple[Path, ...]:
    """The token files that one flag names: a file, a folder or a glob."""
    found = [
        file
        for path in expand(pattern)
        for file in (token_files(path) if path.is_dir() else [path])
    ]
    return tuple(found)


def _split_name(path: Path) -> str:
    """The name that tells a file's split. `save_to_disk` gives each split a folder."""
    is_saved = path.suffix == ".arrow" and (path.parent.parent / "dataset_dict.json").is_file()
    return (path.parent.name if is_saved else path.name).lower()


def by_split(files: Sequence[Path]) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """(train, val) by the words in the names. Test files are in neither.

    Where files are named for both splits, the others are in neither.
    """

    def called(words: set[str]) -> list[Path]:
        return [p for p in files if words & set(re.findall("[a-z]+", _split_name(p)))]

    val = called(_SPLIT_WORDS["val"])
    is_val = set(val)
    train = [path for path in called(_SPLIT_WORDS["train"]) if path not in is_val]
    if not (train and val):
        # "turing_test.txt" is a test split only if another file is called train.
        tests = set(called({"test"})) - set(train) if train else set()
        tests |= {p for p in files if re.match(r"test($|\.|[-_]\d)", _split_name(p))}
        others = [path for path in files if path not in is_val]
        train = [path for path in others if path not in tests] or others
    return (tuple(train), tuple(val)) if train else (tuple(val), ())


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
            entries += _entries(path)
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
            left_out = {
                "they are named for neither train nor val": {*files} - {*train, *val},
                no_field: set(lacking if kind is TextCorpus else ()),
                reason: {path for path in others if path.name not in _NANOGPT_FILES},
                "they are not among the files that are read from a folder": unknown,
            }
            warnings = (_left_out(paths, why) for why, paths in left_out.items() if paths)
            found.append(kind(train, val, tuple(warnings)))
    return found[::-1] if prefer_text else found


def _left_out(paths: Iterable[Path], reason: str) -> str:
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
    inner = [path for folder in folders for path in _entries(folder) if path.is_dir()]
    raise InputError(
        f"{pattern} holds no text or records ({', '.join('*' + s for s in SUFFIXES)}) and no "
        "token files (*.bin, *.npy, *.ds).",
        *(f"Folders inside it are not searched. Give one, such as {path}." for path in inner[:1]),
    )
