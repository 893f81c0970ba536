"""Reads the TOML file of `--config`, which has a table of flags for each command.

The keys and their types come from each command's own parameters, so a new flag needs nothing here.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import typer

from rewardcli.errors import ConfigurationError, InputError, RewardDataPrepError, first_line
from rewardcli.publish.one_file import also_reading
from rewardcli.services.saved_flags import excluded, naming_source

_MOST_BYTES = 10**6
_PATH_METAVARS = ("MODEL", "PATH", "FILE", "DIR")
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
_BACKSLASHES = "In double quotes, a backslash begins an escape. Put such a path in single quotes."


@dataclass(frozen=True)
class SavedFlags:
    """What --config and --unset add to the flags that were typed."""

    path: Path | None
    values: dict[Any, Any]
    """The file's values by parameter, without those that are unset or that a flag excludes."""
    typed: set[str]
    unset: set[str]
    warnings: list[str]
    notes: list[str]

    @property
    def chosen(self) -> set[str]:
        """The flags that the user has decided, by typing them, saving them or unsetting them."""
        return self.typed | self.unset | {param.opts[0] for param in self.values}

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        used = {p: value for p, value in self.values.items() if p.opts[0] not in self.typed}
        try:
            with also_reading(self.path), naming_source(self.path, [p.opts[0] for p in used]):
                yield
        except RewardDataPrepError as error:
            for path in (path for param in filter(takes_path, used) for path in _list(used[param])):
                beside = Path(self.path or "").parent / path
                if path in error.message and not os.path.lexists(path) and os.path.lexists(beside):
                    error.add_note(
                        f"Paths in {self.path} start from the current folder, as those in flags "
                        f"do. You may mean {beside}."
                    )
            raise


def saved_flags(ctx: Any, words: Mapping[str, Any]) -> SavedFlags:
    """Apply --config and --unset. `words` is the command line, parsed but not yet converted."""
    command, path = ctx.command, Path(words["config"]) if "config" in words else None
    typed = {
        p.opts[0]: words[p.name] for p in command.params if words.get(p.name) not in (None, ())
    }
    unset = {
        _parameter_named(key, command, f"--unset: {command.name}").opts[0]
        for key in words.get("unset", ())
    }
    tables = _read_tables(path, ctx.parent.command.commands, ctx) if path else {}
    warnings = []
    if path and command.name not in tables:
        warnings.append(f"{path} has no [{command.name}] table, so it sets nothing.")
    if unset and not (path or "--from" in typed):
        warnings.append("--unset has no effect, because no saved flags are read.")
    values = {p: v for p, v in tables.get(command.name, {}).items() if p.opts[0] not in unset}
    losers = excluded({param.opts[0]: value for param, value in values.items()}, typed)
    return SavedFlags(
        path,
        {param: value for param, value in values.items() if param.opts[0] not in losers},
        set(typed),
        unset,
        warnings,
        [
            f"{old[2:]} in {path} is not used, because {new} is given."
            for old, new in losers.items()
        ],
    )


def _read_tables(path: Path, commands: Mapping[str, Any], ctx: Any) -> dict[str, dict[Any, Any]]:
    """For each command that has a table, the values of its parameters. Every table is checked."""
    tables: dict[str, dict[Any, Any]] = {}
    for title, table in _parse(path).items():
        name = _spelling(title)
        if not isinstance(table, dict):
            raise _not_a_table(path, title, commands, ctx.command.name)
        if name not in commands:
            raise ConfigurationError(
                f"{path} has a table [{title}], but there is no such command.",
                _nearest(name, commands, "table"),
            )
        if name in tables:
            raise ConfigurationError(f"{path} has two tables for {name}.", "Join them.")
        tables[name] = _values(f"{path}: [{title}]", table, commands[name], ctx)
    return tables


def _parameter_named(key: str, command: Any, where: str) -> Any:
    """The command's parameter that `key` names, by any spelling of its flag."""
    known = _keys_of(command)
    if (name := _spelling(key)) not in known:
        raise ConfigurationError(f"{where} has no key {key!r}.", _nearest(name, known, "key"))
    return known[name]


def takes_path(param: Any) -> bool:
    """A model or a tokenizer is a string, because it may also be a name on the hub."""
    return _item_type(param) is Path or param.metavar in _PATH_METAVARS


def _parse(path: Path) -> dict[str, Any]:
    import tomllib

    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MB, which is the limit for --config.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError as error:
        raise ConfigurationError(
            f"{path} is not UTF-8 text, as a TOML file must be.", "Save it as UTF-8."
        ) from error
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = 'Write [prepare] on one line, then a flag on each: top-k = 5, or data = "a.txt"'
        raise ConfigurationError(
            f"{path} is not valid TOML: {first_line(error)}.",
            _BACKSLASHES if re.search("hex value|Unescaped", str(error)) else hint,
        ) from error


def _spelling(word: str) -> str:
    return word.lower().replace("_", "-").lstrip("-")


def _keys_of(command: Any) -> dict[str, Any]:
    # --config and --unset pass no value to the command, and cannot be set in a file.
    params = [param for param in command.params if param.expose_value]
    return {_spelling(flag): p for p in params for flag in (*p.opts, *p.secondary_opts)}


def _nearest(word: str, known: Iterable[str], what: str) -> str:
    names = [name for name in known if len(name) > 1]
    if close := get_close_matches(word, names, n=1):
        return f"The nearest known {what} is {close[0]}."
    return f"The known {what}s are: {', '.join(names)}."


def _not_a_table(
    path: Path, key: str, commands: Mapping[str, Any], running: str
) -> ConfigurationError:
    if _spelling(key) in commands:
        return ConfigurationError(
            f"{path}: {key} must be one table.", f"Begin it with the line [{key}]."
        )
    return ConfigurationError(
        f"{path}: the key {key!r} is in no command's table.", f"Put it below a line [{running}]."
    )


def _values(where: str, table: Mapping[str, Any], command: Any, ctx: Any) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    for key, written in table.items():
        param = _parameter_named(key, command, where)
        if param in values:
            raise ConfigurationError(f"{where} sets {param.opts[0]} twice.", f"Remove {key}.")
        value = _typed(f"{where} {key}", written, param)
        if f"--{_spelling(key)}" in param.secondary_opts:  # such as no-bos = true
            value = not value
        try:
            param.process_value(ctx, value)  # Typer knows the flag's choices.
        except typer.BadParameter as error:
            raise ConfigurationError(f"{where} {key}: {error.message}") from error
        # The running command checks its own values, after the typed flags have won over them.
        flag = getattr(command.callback, "flags", {}).get(param.name)
        if command is not ctx.command and flag and flag.check and not flag.check.holds(value):
            raise ConfigurationError(
                f"{where} {key}: {_shown(value)} is not allowed.", flag.check.fix
            )
        values[param] = value
    return values


def _item_type(param: Any) -> Any:
    annotation = param.type_descriptor.annotation
    return next(iter(get_args(annotation)), annotation)


def _typed(where: str, value: Any, param: Any) -> Any:
    """Check the TOML value's type, and give it the form that the flag has."""
    if param.metavar == "KEY=VALUE" and isinstance(value, dict):
        value = [f"{k}={v if isinstance(v, str) else _shown(v)}" for k, v in value.items()]
    if param.metavar == "A,B,..." and isinstance(value, list):
        value = ",".join(_item(where, item, param) for item in value)
    if not (param.multiple or param.nargs == -1):
        return _item(where, value, param)
    if value == [] and param.nargs == -1:
        raise ConfigurationError(f"{where} is an empty list.", "Give it a value, or remove it.")
    return [_item(where, item, param) for item in _list(value)]


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _item(where: str, value: Any, param: Any) -> Any:
    wanted = kind if (kind := _item_type(param)) in _WANTED else str
    if type(value) is not wanted and (wanted, type(value)) != (float, int):
        raise ConfigurationError(f"{where} must be {_WANTED[wanted]}, not {_shown(value)[:80]}.")
    if not (isinstance(value, str) and takes_path(param)):
        return value
    if not value:
        raise ConfigurationError(f"{where} is empty.", "Give it a path, or remove it.")
    if re.search("[\x00-\x1f]", value):
        raise ConfigurationError(f"{where} holds a control character: {value!r}.", _BACKSLASHES)
    return os.path.expanduser(value)  # noqa: PTH111 (Path would also tidy a hub name or a glob)


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
