"""How the flags of a run win over saved ones, from a `--config` file or a dataset's manifest.

Flags are named here as they are typed, such as "--top-k", whichever command has them.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rewardcli.errors import RewardDataPrepError


@dataclass(frozen=True)
class _Rivals:
    """`flag` cannot be used with any of `others`, if the two values pass these tests."""

    flag: str
    others: tuple[str, ...]
    flag_is: Callable[[Any], bool] = bool
    other_is: Callable[[Any], bool] = bool

    def clash(self, first: tuple[str, Any], second: tuple[str, Any]) -> bool:
        (flag, value), (other, other_value) = first, second
        is_named = flag == self.flag and other in self.others
        return is_named and self.flag_is(value) and self.other_is(other_value)


def _among(*words: str) -> Callable[[Any], bool]:
    return lambda value: str(value).lower().partition(":")[0] in words


_RIVALS = (
    _Rivals("--data", ("--train-bin", "--val-bin")),
    _Rivals("--prompt", ("--prompts",)),
    _Rivals("--per-document", ("--prompt-field", "--answer-field", "--chat-template")),
    _Rivals("--layout", ("--max-prompt-tokens",), lambda word: word.lower() != "prompts"),
    _Rivals("--recipe", ("--judge", "--judge-tokens", "--minutes"), _among("classic")),
    _Rivals("--tokenization", ("--tokenizer-path",), _among("char", "ids")),
    _Rivals("--kernel", ("--device",), _among("compiled"), _among("cuda", "mps")),
    _Rivals("--kernel", ("--precision",), _among("compiled"), _among("bfloat16", "float16")),
)


def excluded(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, str]:
    """Each saved flag that cannot be used with the given ones, and the flag that excludes it."""
    return {
        old[0]: new[0]
        for old in saved.items()
        for new in given.items()
        if old[0] not in given and any(r.clash(old, new) or r.clash(new, old) for r in _RIVALS)
    }


@contextmanager
def naming_source(source: object, flags: Collection[str]) -> Iterator[None]:
    """If an error is about a flag that the user did not type, say that `source` set it."""
    try:
        yield
    except RewardDataPrepError as error:
        mentioned = dict.fromkeys(re.findall(r"--[a-z-]*[a-z]", error.message))
        if named := [flag for flag in mentioned if flag in flags]:
            error.add_note(
                f"{source} sets {' and '.join(named)}. A flag wins over it, and "
                f"--unset {named[0][2:]} goes back to the default."
            )
        raise
