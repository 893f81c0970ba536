"""Files of a model or tokenizer, from a local folder or the Hugging Face hub."""

import os
import re
from contextlib import suppress
from pathlib import Path

from rewardcli.errors import InputError, first_line

_CONNECT_SECONDS = 10
_FILE_SUFFIXES = {".pt", ".pth", ".ckpt", ".bin", ".json", ".safetensors", ".gguf"}


def repo_id(name: str) -> str:
    """On Windows, `owner/repo` has a backslash once it has been through a Path."""
    return name.replace(os.sep, "/")


def is_hub_name(name: str) -> bool:
    """Whether `name` reads as `owner/repo`, and not as a mistyped local path."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repo_id(name)):
        return False
    path = Path(repo_id(name))
    return not (path.suffix.lower() in _FILE_SUFFIXES or Path(path.parts[0]).exists())


def anchored(source: str) -> str:
    """A local path made absolute, so that a record of it holds from any folder."""
    return str(Path(source).resolve()) if Path(source).exists() else repo_id(source)


def fetch(
    source: str, filename: str, revision: str | None = None, *, optional: bool = False
) -> Path | None:
    """`filename` from a folder or hub repository, or None if it has no such file.

    An `optional` file also counts as absent when the hub is out of reach, so that a model that
    is in the cache works offline.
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
    try:
        # The download would retry a dead host for half a minute, so ask once first. A missing file
        # still goes on to the download, which records its absence in the cache.
        url = client.hf_hub_url(source, filename, revision=revision)
        with suppress(client.errors.EntryNotFoundError):
            client.get_hf_file_metadata(url, timeout=_CONNECT_SECONDS)
        return Path(client.hf_hub_download(source, filename, revision=revision))
    except Exception as error:  # the client passes on its HTTP library's own classes
        status = getattr(getattr(error, "response", None), "status_code", None)
        if optional or status == 404:
            return None
        if status in (401, 403):
            is_gated = isinstance(error, client.errors.GatedRepoError)
            raise InputError(
                f"The Hugging Face hub refused access to {source} ({status}): it is "
                f"{'a gated model' if is_gated else 'gated, private or not there'}.",
                "Check the name. For a gated model, accept its terms on its hub page, then set "
                "HF_TOKEN to an access token of that account.",
                "Or give a local folder with --model or --tokenizer-path.",
            ) from error
        raise InputError(
            f"{source} is not a local folder, and the Hugging Face hub did not give its "
            f"{filename}: {first_line(error)}",
            "Check the name and the network, or give a local folder with --model or "
            "--tokenizer-path.",
        ) from error


def revision_of(source: str, fetched: Path) -> str | None:
    """The commit that a fetched top-level file belongs to; None for a local folder."""
    return None if Path(source).is_dir() else fetched.parent.name
