"""Reads a file that `torch.save` wrote, without running anything that it names, and writes one."""

import io
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rewardcli.errors import ModelError, first_line
from rewardcli.files import refuse_lfs_pointer, write_atomically
from rewardcli.models.formats.foreign import refuse_foreign_file
from rewardcli.models.runtime import is_out_of_memory


class Inert:
    """Stands in for a pickled object, such as a `GPTConfig`, and only holds its attributes."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _Dtype:
    """Stands in for `numpy.dtype`."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    """Stands in for NumPy's maker of scalars, and returns a Python number."""
    is_number = re.fullmatch(r"[<>|=][biuf][1248]", dtype.code)
    return np.frombuffer(data, dtype.code).item() if is_number else Inert()


# What training scripts save beside their weights. None of these is imported or called.
_STAND_INS: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray._reconstruct": Inert for core in ("core", "_core")},
    **{f"pathlib{m}.{kind}Path": Inert for m in ("", "._local") for kind in ("Posix", "Windows")},
    **dict.fromkeys(["numpy.ndarray", "argparse.Namespace", "types.SimpleNamespace"], Inert),
    **dict.fromkeys(["datetime.datetime", "datetime.date", "datetime.timedelta"], Inert),
    **dict.fromkeys(["model.GPTConfig", "__main__.GPTConfig"], Inert),
}
_SETTINGS_CLASS = re.compile(r".*\.(\w*Config|\w*Args|\w*Arguments|Hyperparameters|CfgNode)")


def load_torch_file(path: Path) -> Any:
    """The tensors map the file where they can, so copy those that are to be kept."""
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise ModelError(f"{path} is empty (0 bytes).", "Copy or save the checkpoint again.")
    refuse_lfs_pointer(path, head, "checkpoint", ModelError)
    refuse_foreign_file(path, head)
    is_zip = head.startswith(b"PK")
    if is_zip and not zipfile.is_zipfile(path):
        raise ModelError(
            f"{path} is cut short: its {path.stat().st_size:,} bytes lack the end of the archive.",
            "Training may still be writing it; otherwise copy it again.",
        )
    if not (is_zip or head.startswith(b"\x80")):
        raise ModelError(f"{path} is not a torch checkpoint: it begins {head[:24]!r}.")
    try:
        stand_ins = dict(_STAND_INS)
        if is_zip:  # a class of settings may have any name, in any module
            found = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            stand_ins |= dict.fromkeys(filter(_SETTINGS_CLASS.fullmatch, found), Inert)
        with (
            torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # a damaged archive raises nearly anything
        if is_out_of_memory(error):
            raise
        called = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and called:
            raise ModelError(
                f"{path} would run code when loaded ({called[1]}), so it is refused; nothing in "
                "it was run.",
                "If you trust it, load it yourself and save only 'model' and 'model_args'.",
            ) from error
        cause = "it is not plain data" if isinstance(error, pickle.UnpicklingError) else error
        raise ModelError(
            f"{path} is damaged, or is not a torch checkpoint: {first_line(Exception(cause))}"
        ) from error


def rewritable(content: Any) -> Any:
    """A copy of what `load_torch_file` gave that maps no file, and that can be saved again.

    An object of settings keeps its attributes, as a SimpleNamespace. Other objects become None.
    """
    match content:
        case torch.Tensor():
            return content.detach().clone()
        case Inert():
            return SimpleNamespace(**rewritable(vars(content))) if vars(content) else None
        case _Dtype():
            return None
        case dict():
            return {key: rewritable(value) for key, value in content.items()}
        case list():
            return list(map(rewritable, content))
        case tuple():
            return tuple(map(rewritable, content))
    return content


def save_torch_file(content: object, path: Path) -> None:
    data = io.BytesIO()  # on a full disk, torch's own writer hides the cause
    torch.save(content, data)
    write_atomically(path, data.getvalue())
