"""Finds the model, the corpus or the dataset that the flags leave open, in a nanoGPT checkout."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

from rewardcli.corpus.layout import Corpus, TextCorpus, corpora_at, is_reward_dataset
from rewardcli.corpus.load import ModelToFit, detect_tokenizer
from rewardcli.errors import (
    ConfigurationError,
    ModelError,
    RewardDataPrepError,
    TokenizationMismatchError,
)
from rewardcli.files import WORK, StrPath
from rewardcli.flags import Options
from rewardcli.hub import HubError
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.loading import evidence_of
from rewardcli.options import CorpusOptions, SamplingOptions, ServerOptions
from rewardcli.progress import Progress, silent
from rewardcli.services.inputs import given_corpus, open_model, reading_of, text_options_of

_CHECKPOINTS = "out*/ckpt.pt"
_PREFERRED_FOLDER = "shakespeare"  # prepare_reward_data.py reads this folder by default


@dataclass(frozen=True)
class Candidate:
    """A model and a corpus that a run might use together."""

    model: LanguageModel
    corpus: Corpus

    @property
    def folder(self) -> Path:
        return self.corpus.train[0].parent


def find_pair(
    model: StrPath | LanguageModel | None,
    data: StrPath | None,
    options: CorpusOptions,
    *,
    output_dir: StrPath | None = None,
    revision: str | None = None,
    progress: Progress = silent,
) -> Candidate:
    """Each is opened if it is named, and else looked for. A model in `output_dir` is skipped."""
    rejected: list[str] = []
    given = given_corpus(data, options)
    corpora = [given] if given else _corpora(options)
    models = _models(model, options, rejected, output_dir, revision, progress)
    candidates = [Candidate(one, corpus) for one in models for corpus in corpora]
    if not candidates:
        raise _nothing_found(bool(models), bool(corpora), options.input_mode, rejected)
    if len(candidates) == 1:  # if it is wrong, the checks that follow say so more exactly
        return candidates[0]

    fitting = []
    for candidate in candidates:
        try:
            _check_candidate(options, candidate, is_given=given is not None)
            fitting.append(candidate)
        except (ConfigurationError, HubError):
            raise
        except RewardDataPrepError as error:
            rejected.append(f"{candidate.model.name} with {candidate.folder}: {error.message}")
    if not fitting:
        raise TokenizationMismatchError(
            _listing("No model and corpus here fit each other and the flags:", rejected),
            "Name a pair with --model and --data to see more about it.",
        )

    if any(candidate.model.dataset == candidate.folder.absolute().name for candidate in fitting):
        fitting = _narrowed(fitting, lambda p: p.model.dataset in (None, p.folder.absolute().name))
    fitting = _narrowed(fitting, lambda candidate: candidate.folder.name == _PREFERRED_FOLDER)
    if len(fitting) > 1:
        choices = [
            f"--model {candidate.model.name} --data {candidate.folder}" for candidate in fitting
        ]
        raise ConfigurationError(
            _listing("Several pairs of a model and a corpus fit:", choices),
            "Add the flags of the one that you mean.",
        )
    return fitting[0]


def chosen(*found: object) -> list[str]:
    """A note on what was found, as opposed to named. Those that were named are given as None."""
    names = " and ".join(str(one) for one in found if one)
    return [f"Using {names}, found in this folder."] if names else []


def find_model(model: StrPath | None, options: Options, progress: Progress) -> LanguageModel:
    rejected: list[str] = []
    models = _models(model, options, rejected, progress=progress)
    if not models:
        raise _nothing_found(False, True, None, rejected)
    _refuse_several("models", [f"--model {one.name}" for one in models])
    return models[0]


def find_corpus(model: StrPath | None, options: Options, mode: str | None = None) -> Path:
    """The folder of the corpus that `prepare` would find. Models are read only to settle a tie."""
    shared = {one.name for one in fields(CorpusOptions)} & vars(options).keys()
    reading = CorpusOptions(input_mode=mode, **{name: getattr(options, name) for name in shared})
    folders = [corpus.train[0].parent for corpus in _corpora(reading)]
    if not folders:
        raise _nothing_found(True, False, mode, [], "Give its path.")
    if len(folders) > 1 and (model or any(Path().glob(_CHECKPOINTS))):
        with suppress(RewardDataPrepError):
            return find_pair(model, None, reading).folder
    _refuse_several("corpora", folders)
    return folders[0]


def find_dataset(given: StrPath | None) -> tuple[Path, list[str]]:
    """Also returns a note, if it was not given."""
    if given is not None:
        return Path(given), []
    for pattern in ("data/*/", "*/"):
        folders = sorted(Path().glob(pattern))
        if found := [path for path in folders if is_reward_dataset(path) or (path / WORK).is_dir()]:
            _refuse_several("datasets", found)
            return found[0], chosen(found[0])
    raise ConfigurationError(
        "Found no reward dataset in data/*/ or */.",
        "Give its folder, or make one with: rewardcli prepare",
    )


def _refuse_several(what: str, candidates: Sequence[object]) -> None:
    if len(candidates) > 1:
        raise ConfigurationError(
            _listing(f"Several {what} are here:", list(map(str, candidates))),
            "Name the one that you mean.",
        )


def _narrowed(candidates: list[Candidate], keep: Callable[[Candidate], bool]) -> list[Candidate]:
    return list(filter(keep, candidates)) or candidates


def _listing(title: str, lines: list[str]) -> str:
    return "\n".join([title, *(f"  {line}" for line in lines)])


def _models(
    model: StrPath | LanguageModel | None,
    options: Options,
    rejected: list[str],
    output_dir: StrPath | None = None,
    revision: str | None = None,
    progress: Progress = silent,
) -> list[LanguageModel]:
    served = options if isinstance(options, ServerOptions) else None
    bos = options.bos if isinstance(options, SamplingOptions) else None
    if isinstance(model, LanguageModel):
        return [model]
    if model:
        return [open_model(model, bos=bos, served=served, revision=revision, progress=progress)]
    if served and served.server:
        raise ConfigurationError(
            "--server is given without --model.",
            "Add --model with the served model's folder or hub name. Only its tokenizer is read.",
        )
    own = output_dir and Path(output_dir).resolve()
    paths = sorted(path for path in Path().glob(_CHECKPOINTS) if path.parent.resolve() != own)
    models = []
    for path in paths:
        try:
            models.append(open_model(path, bos=bos))
        except (ModelError, ConfigurationError) as error:
            if len(paths) == 1:
                raise
            rejected.append(error.message)
    return models


def _corpora(options: CorpusOptions) -> list[Corpus]:
    found, mode = [], options.input_mode
    for folder in sorted(path for path in Path("data").glob("*") if path.is_dir()):
        offered = corpora_at(folder, options=text_options_of(options))
        found += [
            c for c in offered if mode is None or isinstance(c, TextCorpus) == (mode == "text")
        ][:1]
    return found


def _check_candidate(options: CorpusOptions, candidate: Candidate, is_given: bool) -> None:
    """Raises if the model does not fit the corpus, or the folder's metadata contradicts a flag."""
    model = ModelToFit(candidate.model.name, evidence_of(candidate.model))
    detection = detect_tokenizer(candidate.corpus, reading_of(options), model)
    if detection.contradictions and not is_given and options.tokenization != "auto":
        raise TokenizationMismatchError(f"{detection.contradictions[0]}.")


def _nothing_found(
    has_model: bool,
    has_corpus: bool,
    mode: str | None,
    rejected: list[str],
    how: str = "Give text or token files with --data.",
) -> ConfigurationError:
    lacking, hints = [], []
    if not has_model:
        lacking.append(f"no usable checkpoint at {_CHECKPOINTS}")
        hints.append("Give a checkpoint, a model folder or a hub name with --model.")
    if not has_corpus:
        kind = {"text": "text", "binary": "token files"}.get(mode or "", "corpus")
        lacking.append(f"no {kind} in data/*/")
        hints.append(how)
    hints.append("To try it on a small example: rewardcli demo")
    return ConfigurationError(_listing(f"Found {' and '.join(lacking)}.", rejected), *hints)
