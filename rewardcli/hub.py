"""Files of a model or tokenizer, from a local folder or the Hugging Face hub."""

import re
from pathlib import Path

from rewardcli.errors import InputError, first_line


def is_hub_name(name: str) -> bool:
    """Whether `name` reads as `owner/repo`, and not as a mistyped local path."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return False
    path = Path(name)
    is_file_name = path.suffix.lower() in {".pt", ".pth", ".ckpt", ".bin", ".json", ".safetensors"}
    return not (is_file_name or Path(path.parts[0]).exists())


def fetch(
    source: str, filename: str, revision: str | None = None, *, optional: bool = False
) -> Path | None:
    """`filename` from a folder or hub repository; None where that has no such file.

    An `optional` file also counts as absent when the hub is out of reach, so that a model that
    is in the cache works offline.
    """
    if Path(source).is_dir():
        path = Path(source) / filename
        return path if path.is_file() else None
    if not is_hub_name(source):
        raise InputError(f"{source} is neither a folder nor a hub name.")

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    # A file that is already here is never asked for again, so a blocked host costs nothing and
    # a resumed run keeps the revision that it started with.
    cached = try_to_load_from_cache(source, filename, revision=revision)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(source, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, errors.HFValidationError) as error:
        # Mirrors answer a bare 404, which the client reports as a failed connection.
        response = getattr(error.__cause__, "response", None)
        if optional or getattr(response, "status_code", None) == 404:
            return None
        raise InputError(
            f"{source} is no local folder, and the Hugging Face hub did not give its "
            f"{filename}: {first_line(error)}",
            "Check the name and the network, or give a local folder with --model or "
            "--tokenizer-path.",
        ) from error


def revision_of(source: str, fetched: Path) -> str | None:
    """The commit that a fetched top-level file belongs to; None for a local folder."""
    return None if Path(source).is_dir() else fetched.parent.name
