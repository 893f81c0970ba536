"""Tab completion for the spellings that Typer's own misses: `--mode=t` and `--input_mode t`.

The shell's script hands the words over in environment variables, which are rewritten here.
"""

import os
import re
from typing import Any

_BASH_WORDS, _BASH_CURSOR, _LINE = "COMP_WORDS", "COMP_CWORD", "_TYPER_COMPLETE_ARGS"


def tidy_words() -> None:
    """Does nothing unless a shell is asking for completions."""
    if "_REWARDCLI_COMPLETE" not in os.environ:
        return
    for name in {_BASH_WORDS, _LINE} & os.environ.keys():
        os.environ[name] = re.sub(
            r"(?<=\s)--[\w-]+", lambda flag: flag[0].replace("_", "-"), os.environ[name]
        )
    if _BASH_WORDS in os.environ:
        # Bash makes a word of the equals sign, which Typer would take for the flag's value.
        words, cursor = os.environ[_BASH_WORDS].split("\n"), int(os.environ[_BASH_CURSOR])
        signs = [i for i in range(1, cursor) if words[i] == "=" and words[i - 1].startswith("--")]
        os.environ[_BASH_WORDS] = "\n".join(w for i, w in enumerate(words) if i not in signs)
        os.environ[_BASH_CURSOR] = str(cursor - len(signs))


def keep_flag_in_completions(param: Any) -> None:
    """Other shells replace the whole of `--mode=t`, so each value must bring the flag with it."""
    if not (flag := re.search(r"\s(--[\w-]+=)\S*$", os.environ.get(_LINE, ""))):
        return
    values_of = param.shell_complete

    def complete(ctx: Any, incomplete: str) -> Any:
        items = values_of(ctx, incomplete)
        for item in items:
            item.value = flag[1] + item.value
        return items

    param.shell_complete = complete
