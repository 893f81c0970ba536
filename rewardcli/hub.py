"""Files of a model or tokenizer, from a local folder or the Hugging Face hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rewardcli.errors import InputError, RewardDataPrepError, TokenizationError, first_line
from rewardcli.files import read_json_object

_CONNECT_SECONDS = 10
_FILE_SUFFIXES = {".pt", ".pth", ".ckpt", ".bin", ".json", ".safetensors", ".gguf"}
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_NO_CONNECTION = {"ConnectError", "ConnectTimeout", "ProxyError", "OfflineModeIsEnabled"}

_was_reached: dict[str, bool] = {}  # by a repository's URL, once this process has asked for it


class HubError(InputError):
    """The hub was reached and failed, so nothing is known about the file that was asked for."""


@contextmanager
def if_at_hand() -> Iterator[None]:
    """Skip a step whose files are missing or unusable, but never because the hub has failed."""
    try:
        yield
    except HubError:
        raise
    except RewardDataPrepError:
        pass


def repo_id(name: str) -> str:
    """On Windows, `owner/repo` has a backslash once it has been through a Path."""
    return name.replace(os.sep, "/")


def is_hub_name(name: str) -> bool:
    """Whether `name` reads as `owner/repo`, and not as a mistyped local path."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repo_id(name)):
        return False
    path = Path(repo_id(name))
    return not (path.suffix.lower() in _FILE_SUFFIXES or Path(path.parts[0]).exists())


def recorded(source: str) -> str:
    """A path or hub name as it was given. A relative path gets "./", which no hub name has."""
    path = Path(source)
    if not path.exists():
        return repo_id(source)
    is_plain = path.is_absolute() or path.parts[:1] in ((), ("..",))
    return path.as_posix() if is_plain else f"./{path.as_posix()}"


def fetch(
    source: str, filename: str, revision: str | None = None, *, optional: bool = False
) -> Path | None:
    """`filename` from a folder or hub repository, or None if it has no such file.

    Only the hub's "not found" means absent, and any other answer is an error. With no connection
    at all, an `optional` file that a cached model lacks is absent too, as it is for transformers.
    """
    if Path(source).is_dir():
        path = Path(source) / filename
        return path if path.is_file() else None
    if not is_hub_name(source):
        raise InputError(f"{source} is neither a folder nor a hub name.")

    import huggingface_hub as client

    source = repo_id(source)

    # The hub is never asked again for a cached file, so a blocked host costs nothing and a resumed
    # run keeps the revision that it started with.
    cached = client.try_to_load_from_cache(source, filename, revision=revision)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    home = client.hf_hub_url(source, "config.json")
    cache_decides = optional and _is_cached(source, revision)
    if cache_decides and _was_reached.get(home) is False:
        return None
    try:
        # The download would retry a dead host for half a minute, so ask once first. A missing file
        # still goes on to the download, which records its absence in the cache.
        url = client.hf_hub_url(source, filename, revision=revision)
        with suppress(client.errors.EntryNotFoundError):
            client.get_hf_file_metadata(url, timeout=_CONNECT_SECONDS)
        _was_reached[home] = True
        return Path(client.hf_hub_download(source, filename, revision=revision))
    except Exception as error:  # the client passes on its HTTP library's own classes
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == 404:
            return None
        is_offline = type(error).__name__ in _NO_CONNECTION and not _was_reached.get(home)
        _was_reached[home] = not is_offline
        if is_offline and cache_decides:
            return None
        hints = ["Or give a local folder in place of the name."]
        if cache_decides:
            hints.append(f"If all of {source} is in the cache, HF_HUB_OFFLINE=1 uses it as it is.")
        if status in (401, 403):
            is_gated = isinstance(error, client.errors.GatedRepoError)
            raise InputError(
                f"The Hugging Face hub refused access to {source} ({status}, for {filename}): it "
                f"is {'a gated model' if is_gated else 'gated, private or not there'}.",
                "Check the name. For a gated model, accept its terms on its hub page, then set "
                "HF_TOKEN to an access token of that account.",
                *hints,
            ) from error
        raise (InputError if is_offline else HubError)(
            f"{source} is not a local folder, and the Hugging Face hub did not give its "
            f"{filename}: {first_line(error)}",
            "Check the name and the network, then try again.",
            *hints,
        ) from error


def settings_of(source: str, name: str) -> dict[str, Any]:
    """The content of a JSON file such as tokenizer_config.json; empty if there is none."""
    path = fetch(source, name, optional=True)
    return read_json_object(path, TokenizationError) if path else {}


def _is_cached(source: str, revision: str | None) -> bool:
    """Whether the cache holds enough of a repository to say which files it lacks.

    A download that broke off must not pass for a model with no tokenizer settings. Every load of
    a tokenizer leaves that file in the cache, or a record of its absence.
    """
    import huggingface_hub as client

    def holds(name: str) -> bool:
        return client.try_to_load_from_cache(source, name, revision=revision) is not None

    is_offline = client.constants.HF_HUB_OFFLINE
    return holds("tokenizer_config.json") or (is_offline and any(map(holds, _WEIGHTS)))


def has_weights(source: str, revision: str | None) -> bool:
    """Whether this machine's cache holds a hub model's weights, or the index of their shards."""
    from huggingface_hub import try_to_load_from_cache as find

    return any(isinstance(find(source, name, revision=revision), str) for name in _WEIGHTS)


def revision_of(source: str, fetched: Path) -> str | None:
    """The commit that a fetched top-level file belongs to; None for a local folder."""
    return None if Path(source).is_dir() else fetched.parent.name
