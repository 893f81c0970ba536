"""Finds a model's chat templates where transformers does, and has transformers render them.

Jinja's sandbox keeps a template from running code, but not from running away, so templates are
rendered in a `Worker`.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from rewardcli import hub, worker
from rewardcli.errors import TokenizationError, first_line, require
from rewardcli.files import read_small
from rewardcli.tokenization.info import TokenizationInfo

Messages = Sequence[Mapping[str, Any]]

DEFAULT_FILE, NAMED_FOLDER = "chat_template.jinja", "additional_chat_templates"
OTHER_TEMPLATE = "Give another template with --chat-template FILE."
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SECONDS = 2
_MESSAGES_A_SECOND = 50  # long conversations get more time, since some templates are quadratic
_OWN_TEXT, _GROWTH = 250_000, 16  # a template may write this much, plus this multiple of its input


class TemplateRefusalError(TokenizationError):
    """The template raised an error on a conversation."""


class _InvalidJinja(Exception):
    pass


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    origin: str
    """The file that it came from, for messages."""
    tokens: Mapping[str, str] = field(default_factory=dict)
    """The variables such as `eos_token` that it may read."""
    tool_use: str | None = None
    """The template that stands in for `source` when there are tools, if the model has one."""

    def render(self, tools: Any, *conversations: tuple[Messages, bool]) -> list[str]:
        """Each conversation comes with whether to add the generation prompt."""
        shared = {"tools": tools, **self.tokens}
        calls = [
            shared | {"messages": messages, "add_generation_prompt": add}
            for messages, add in conversations
        ]
        try:
            return render((tools is not None and self.tool_use) or self.source, calls)
        except OSError:  # the worker did not start
            require("transformers", "hf", "A chat template")
            raise
        except worker.Stopped as error:
            fault = f"was stopped: {error}"
        except _InvalidJinja as error:
            fault = f"is not valid Jinja: {error}"
        raise TokenizationError(f"The chat template in {self.origin} {fault}", OTHER_TEMPLATE)


def render(source: str, calls: Sequence[Mapping[str, Any]]) -> list[str]:
    """The template's text for each set of variables. The limits apply to the calls together."""
    try:
        data = pickle.dumps(calls)
    except Exception as error:  # each kind of value that cannot be pickled has its own error
        raise TemplateRefusalError(first_line(error)) from error
    seconds = _SECONDS + max(len(call.get("messages", ())) for call in calls) // _MESSAGES_A_SECOND
    reply: list[str] | Exception = _worker.call(seconds, source, data)
    if isinstance(reply, Exception):
        raise reply
    return reply


def reasoning_key(message: Mapping[str, Any]) -> str | None:
    return next((key for key in _REASONING_KEYS if message.get(key) is not None), None)


def template_for(
    info: TokenizationInfo, model_name: str | None, file: Path | None = None
) -> ChatTemplate | None:
    """The template in `file`, or else the one beside the tokenizer, or else the model's."""
    tokens: dict[str, str] = {}
    for source in filter(None, map(home_of, (info.options.get("path"), model_name))):
        config = hub.settings_of(source, "tokenizer_config.json")
        named = hub.settings_of(source, "special_tokens_map.json")
        tokens = _named_tokens(named | {k: v for k, v in config.items() if v}) | tokens
        if not file and (found := templates_in(source, ["tool_use"])).get("default"):
            is_file = hub.fetch(source, DEFAULT_FILE, optional=True)
            origin = f"{source}/{DEFAULT_FILE if is_file else 'tokenizer_config.json'}"
            return ChatTemplate(found["default"], origin, tokens, found.get("tool_use"))
    return ChatTemplate(_read(file), str(file), tokens) if file else None


def home_of(name: object) -> str | None:
    """The folder or hub repository that holds the side files of a model or a tokenizer."""
    source = str(Path(str(name)).parent if Path(str(name)).is_file() else name)
    return source if name and (Path(source).is_dir() or hub.is_hub_name(source)) else None


def templates_in(source: str, names: Sequence[str]) -> dict[str, str]:
    """The templates by name. Files overrule the config. Only the files in `names` are fetched."""
    if default := hub.fetch(source, DEFAULT_FILE, optional=True):
        paths = {n: hub.fetch(source, f"{NAMED_FOLDER}/{n}.jinja", optional=True) for n in names}
        return {"default": _read(default)} | {n: _read(path) for n, path in paths.items() if path}
    found = hub.settings_of(source, "tokenizer_config.json").get("chat_template")
    if isinstance(found, list):
        found = {t.get("name"): t.get("template") for t in found if isinstance(t, dict)}
    found = found if isinstance(found, dict) else {"default": found}
    return {str(name): text for name, text in found.items() if isinstance(text, str)}


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    values = {k: v.get("content") if isinstance(v, dict) else v for k, v in config.items()}
    return {k: v for k, v in values.items() if k.endswith("_token") and isinstance(v, str)}


def _read(path: Path) -> str:
    try:
        return read_small(path).decode("utf-8-sig")
    except UnicodeError as error:
        raise TokenizationError(f"{path} is not UTF-8 text: {first_line(error)}") from error


# What follows runs in the worker.


class _FixedDay(datetime):
    """Some templates write today's date. A fixed one lets a run continue on another day."""

    @classmethod
    def now(cls, tz: object = None) -> "_FixedDay":
        return cls(2024, 7, 26)  # Llama 3's templates write this one when they are given none.


def load_renderer() -> Callable[[str, bytes], list[str] | Exception]:
    from jinja2 import TemplateSyntaxError
    from transformers.utils import chat_template_utils

    vars(chat_template_utils)["datetime"] = _FixedDay
    apply = chat_template_utils.render_jinja_template

    def texts_or_error(source: str, calls: bytes) -> list[str] | Exception:
        try:
            texts = [
                apply([call.pop("messages", [])], chat_template=source, **call)[0][0]
                for call in pickle.loads(calls)
            ]
        except MemoryError:
            return worker.Stopped(f"it needed over {worker.MEMORY >> 30} GB of memory")
        except RecursionError:
            return worker.Stopped("it recursed too deeply")
        except TemplateSyntaxError as error:
            return _InvalidJinja(first_line(error))
        except Exception as error:  # a template's expressions can raise anything
            return TemplateRefusalError(first_line(error))
        if any(len(text) > _OWN_TEXT + _GROWTH * len(calls) for text in texts):
            return worker.Stopped(
                f"it wrote over {_OWN_TEXT:,} characters plus {_GROWTH} times its input"
            )
        return texts

    return texts_or_error


_worker = worker.Worker(f"import {__name__} as m; m.worker.serve(m.load_renderer)")
