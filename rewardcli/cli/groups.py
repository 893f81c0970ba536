"""Turns a class of options into Typer's parameters, and their values back into that class."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, Field
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from rewardcli.errors import ConfigurationError
from rewardcli.flags import Flag, Options, flags_of

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
HtmlPage = Annotated[
    Path | None,
    typer.Option(
        "--html", metavar="FILE", help="Also write the report as a self-contained web page."
    ),
]
ReplacePage = Annotated[
    bool, typer.Option("--overwrite", help="Let --html replace a file other than its own report.")
]


def with_flags(function: Callable[..., None]) -> Callable[..., None]:
    """A command's parameter called `options` becomes one for each field of its class."""
    own = dict(inspect.signature(function).parameters)
    if "options" not in own:
        return function
    kind: type[Options] = own.pop("options").annotation
    declared = flags_of(kind)
    # A field with no flag and no default is one that the command fills in for each call.
    unfilled = {
        name: None
        for name, parameter in inspect.signature(kind).parameters.items()
        if parameter.default is parameter.empty
    }

    @wraps(function)
    def command(**values: Any) -> None:
        given = {one.name: _value(values.pop(one.name), flag) for one, flag in declared}
        function(options=kind(**unfilled | given), **values)

    parameters = [_parameter(kind.flag_of(one.name), one) for one, _ in declared]
    parameters += (parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own.values())
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.flags = {one.name: flag for one, flag in declared}  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in parameters}
    return command


def choice(*flags: str, among: Iterable[str], help: str, **settings: Any) -> Any:
    """Make an option that takes one of a few words in any letter case, with tab completion."""
    words = list(among)

    def parse(value: str) -> str:
        if value.lower() not in words:
            raise typer.BadParameter(f"{value!r} is not one of {', '.join(words)}.")
        return value.lower()

    return typer.Option(
        *flags,
        parser=parse,
        metavar="WORD",
        autocompletion=lambda: words,
        help=f"{help} One of: {', '.join(words)}.",
        **settings,
    )


@cache  # commands share most of their fields
def _parameter(name: str, one: Field[Any]) -> inspect.Parameter:
    flag: Flag = one.metadata["flag"]
    annotation, names = _typed_as(one, flag), flag.names or (name,)
    settings: dict[str, Any] = {"help": flag.help, "rich_help_panel": flag.panel}
    if flag.is_argument:
        declared = typer.Argument(metavar=flag.metavar, **settings)
    elif flag.among:
        declared = choice(*names, among=flag.among, **settings)
    elif annotation is bool:
        is_switch = one.default is False
        declared = typer.Option(
            *names if is_switch else [f"{names[0]}/--no-{one.name}"], **settings
        )
    else:
        completion = _COMPLETIONS.get(one.name)
        declared = typer.Option(*names, metavar=flag.metavar, autocompletion=completion, **settings)
    default = None if one.default == () else one.default
    return inspect.Parameter(
        one.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is MISSING else default,
        annotation=Annotated[annotation | None if default is None else annotation, declared],
    )


def _typed_as(one: Field[Any], flag: Flag) -> Any:
    """What the command line gives, of all that the field takes in Python."""
    kinds = [one.type] if get_origin(one.type) is Sequence else get_args(one.type) or [one.type]
    lists = [kind for kind in kinds if get_origin(kind) in (Sequence, Iterable)]
    if Mapping in map(get_origin, kinds):
        return list[str]
    is_list = bool(lists) and (flag.is_argument or get_args(lists[0])[0] is kinds[0])
    kinds = get_args(get_args(lists[0])[0]) or get_args(lists[0]) if is_list else kinds
    item = Path if os.PathLike in map(get_origin, kinds) and not flag.as_typed else kinds[0]
    return list[item] if is_list else item  # type: ignore[valid-type]


def _value(given: Any, flag: Flag) -> Any:
    if flag.metavar != "KEY=VALUE":
        return given
    options = {}
    for pair in given or []:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise ConfigurationError(f"{flag.names[0]} takes KEY=VALUE, not {pair!r}.")
        options[key.strip().replace("-", "_")] = value
    return options


def _tokenizer_names() -> list[str]:
    from rewardcli.tokenization.registry import tokenizer_names

    return ["auto", *tokenizer_names()]


_COMPLETIONS = {"tokenization": _tokenizer_names, "device": lambda: ["auto", "cpu", "cuda", "mps"]}
