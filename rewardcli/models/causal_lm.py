"""Loads a model through transformers, strictly, and makes copies that share its weights."""

import copy
import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from rewardcli.errors import ModelError, RewardDataPrepError, first_line, require
from rewardcli.models.runtime import is_out_of_memory
from rewardcli.models.weights import check_finite, is_unused, mismatch_error


def transformers_module(purpose: str = "A model outside the GPT-2 and Llama families") -> Any:
    return require("transformers", "hf", purpose)


def load_causal_lm(name: str, folder: Path, precision: str) -> Any:
    try:
        with quiet_transformers():
            model, report = transformers_module().AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=getattr(torch, precision),
                trust_remote_code=False,
                use_safetensors=True,
                ignore_mismatched_sizes=True,  # so that they are reported, and named below
                output_loading_info=True,
            )
    except Exception as error:  # each architecture and quantiser raises errors of its own
        if is_out_of_memory(error) or isinstance(error, RewardDataPrepError):
            raise
        raise ModelError(
            f"transformers cannot load {name} as a causal language model: {first_line(error)}",
            "Code that comes with a model is never run; a newer transformers may know it.",
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    faults = [f"{key} has another shape" for key, *_ in sorted(report["mismatched_keys"])]
    faults += [
        f"{key} is unknown" for key in sorted(report["unexpected_keys"]) if not is_unused(key)
    ]
    if faults:
        raise mismatch_error(name, faults)
    check_finite(dict(model.named_parameters()), name)
    return model.eval().requires_grad_(False)


def save_causal_lm(model: Any, folder: Path) -> None:
    try:
        with quiet_transformers():
            model.save_pretrained(folder)
    except SafetensorError as error:  # its name for a full disk, and for any other failed write
        raise OSError(errno.EIO, first_line(error), str(folder)) from error


def detach_from_files(model: nn.Module) -> None:
    """Loaded weights may still map their file, and would change if it were written again."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()


def shallow_copy(model: nn.Module, device: torch.device | str) -> Any:
    """New modules on `device`. On the CPU they share the weights, which must not be written to."""
    moved = {
        id(w): nn.Parameter(w.data.to(device), requires_grad=False) for w in model.parameters()
    }
    return copy.deepcopy(model, moved).to(device)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its reports and progress bars would be printed past the caller; we raise errors instead."""
    logging = transformers_module().utils.logging
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
