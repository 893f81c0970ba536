"""Every failure that is the fault of the input or the machine, and not a bug."""

import shlex
from importlib import import_module
from pathlib import Path
from types import ModuleType


class RewardDataPrepError(Exception):
    """`message` names the file and the cause; each hint is something to try."""

    def __init__(self, message: str, *hints: str) -> None:
        super().__init__(message, *hints)
        self.message = message
        self.hints = hints

    def __str__(self) -> str:
        return "\n".join([self.message, *(f"  hint: {hint}" for hint in self.hints)])


class ConfigurationError(RewardDataPrepError, ValueError):
    """The flags or arguments are wrong. The command line exits with 2."""


class InputError(RewardDataPrepError, ValueError):
    """A corpus or another input is missing or cannot be read."""


class BinaryFileError(InputError):
    """A token file is damaged, or is not one."""


class TokenizationError(RewardDataPrepError, ValueError):
    """A tokenizer cannot be loaded, or cannot encode its input."""


class TokenizationMismatchError(TokenizationError):
    """Two things that must share a tokenizer do not."""


class ModelError(RewardDataPrepError):
    """A model cannot be loaded or run."""


class DatasetError(RewardDataPrepError, ValueError):
    """A reward dataset is missing, damaged, unfinished or too new."""


class OutputError(RewardDataPrepError):
    """The result cannot be written where it was asked for."""


class MissingExtraError(RewardDataPrepError, ImportError):
    """An optional dependency is not installed."""


def public_type(error: RewardDataPrepError) -> str:
    """The nearest of the classes above; other modules' subclasses are internal."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == __name__)


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra: {error.name} is not installed.",
            f'In your rewardcli checkout, run: pip install ".[{extra}]"',
        ) from error


def command(*words: object) -> str:
    """A rewardcli command that is safe to paste into a shell, whatever its paths hold."""
    return shlex.join(["rewardcli", *map(_as_argument, words)])


def _as_argument(word: object) -> str:
    looks_like_flag = isinstance(word, Path) and str(word).startswith("-")
    return f"./{word}" if looks_like_flag else str(word)


def first_line(error: BaseException) -> str:
    """The gist of another library's exception, to quote in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
