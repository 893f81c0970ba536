"""The files beside a written model's weights: its tokenizer, its templates and its end ids."""

import json
from pathlib import Path
from typing import Any

from rewardcli import hub
from rewardcli.files import write_atomically
from rewardcli.hub import settings_of
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.chat_template import (
    DEFAULT_FILE,
    NAMED_FOLDER,
    ChatTemplate,
    home_of,
    templates_in,
)
from rewardcli.tokenization.detection import claim_of_folder
from rewardcli.tokenization.meta import META_NAMES

_GENERATION = "generation_config.json"
_SETTINGS = "tokenizer_config.json"
_TOKENIZER_FILES = (
    *("tokenizer.json", _SETTINGS, "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model"),
)
_USUAL_TEMPLATES = ("tool_use", "rag")  # a hub repository is asked for files only by name


def copy_side_files(source: str, revision: str | None, folder: Path) -> None:
    """Copy what a changed copy of a model needs beside its weights and its config.json."""
    names = [*_TOKENIZER_FILES, _GENERATION, DEFAULT_FILE, *(() if revision else META_NAMES)]
    if default := hub.fetch(source, DEFAULT_FILE, revision, optional=True):
        named = {*_USUAL_TEMPLATES, *_named_templates(default.parent)}
        names += [f"{NAMED_FOLDER}/{name}.jinja" for name in sorted(named)]
    for name in names:
        if path := hub.fetch(source, name, revision, optional=True):
            _write(folder / name, path.read_bytes())


def write_what_was_taught(
    folder: Path, tokenizer: BaseTokenizer, template: ChatTemplate | None, stops: tuple[int, ...]
) -> None:
    """Make a saved model's folder ask it, and stop it, as it was taught. What agrees is kept."""
    is_pretrained = (folder / "config.json").is_file()
    own = claim_of_folder(str(folder))
    if tokenizer.fingerprint and (own is None or own.info().difference(tokenizer.info())):
        _write_tokenizer(folder, tokenizer, is_pretrained)
    if template:
        _write_template(folder, template)
        end = tokenizer.end_of_text
        eos = {} if end is None else {"eos_token": tokenizer.decode([end])}
        _name_tokens(folder, eos | dict(template.tokens))
    if is_pretrained:
        _add_end_ids(folder, stops)


def _write_tokenizer(folder: Path, tokenizer: BaseTokenizer, is_pretrained: bool) -> None:
    templates = _templates_of(folder)
    for name in (*_TOKENIZER_FILES, *META_NAMES):
        (folder / name).unlink(missing_ok=True)
    tokenizer.save(folder)
    if not is_pretrained:
        return
    home = home_of(tokenizer.options().get("path"))
    settings = settings_of(home, _SETTINGS) if home else {}
    if (folder / "tokenizer.json").is_file():
        # Otherwise transformers would rebuild the tokenizer in the way of the model's family.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    elif (folder / "merges.txt").is_file():
        settings["tokenizer_class"] = "GPT2Tokenizer"
    else:
        return  # transformers has no such tokenizer
    if tokenizer.end_of_text is not None:
        settings.setdefault("eos_token", tokenizer.decode([tokenizer.end_of_text]))
    settings.pop("chat_template", None)
    _write_json(folder / _SETTINGS, settings)
    _write_templates(folder, templates)


def _write_template(folder: Path, template: ChatTemplate) -> None:
    """A `tool_use` template that was not the one taught would be taken whenever there are tools."""
    old = _templates_of(folder)
    taught = {"default": template.source, "tool_use": template.tool_use}
    new = {name: text for name, text in (old | taught).items() if text is not None}
    if new != old:
        (folder / NAMED_FOLDER / "tool_use.jinja").unlink(missing_ok=True)
        _write_templates(folder, new)
        if (settings := settings_of(str(folder), _SETTINGS)).pop("chat_template", None):
            _write_json(folder / _SETTINGS, settings)


def _write_templates(folder: Path, templates: dict[str, str]) -> None:
    for name, text in templates.items():
        if Path(name).name == name:  # a name comes from the model's files, and must not be a path
            file = DEFAULT_FILE if name == "default" else f"{NAMED_FOLDER}/{name}.jinja"
            _write(folder / file, text.encode())


def _templates_of(folder: Path) -> dict[str, str]:
    return templates_in(str(folder), _named_templates(folder))


def _named_templates(folder: Path) -> list[str]:
    return [path.stem for path in (folder / NAMED_FOLDER).glob("*.jinja")]


def _name_tokens(folder: Path, tokens: dict[str, str]) -> None:
    """The template reads these, so it writes the same text only if they are named."""
    settings = settings_of(str(folder), _SETTINGS)
    named = settings_of(str(folder), "special_tokens_map.json") | settings
    if missing := {name: token for name, token in tokens.items() if not named.get(name)}:
        _write_json(folder / _SETTINGS, settings | missing)


def _add_end_ids(folder: Path, stops: tuple[int, ...]) -> None:
    settings = settings_of(str(folder), _GENERATION)
    if not (folder / _GENERATION).is_file():
        config = settings_of(str(folder), "config.json")
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        settings = {key: config[key] for key in keys if config.get(key) is not None}
    listed = settings.get("eos_token_id")
    old = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if not set(stops) <= set(old):
        settings.pop("_from_model_config", None)  # it lets config.json overrule this file
        settings["eos_token_id"] = list(dict.fromkeys([*stops, *old]))
        _write_json(folder / _GENERATION, settings)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    _write(path, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, content)
