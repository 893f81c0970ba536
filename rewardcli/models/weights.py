"""Checks on weights as they were stored, whatever the format."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rewardcli.errors import ModelError
from rewardcli.models.architecture import EMBEDDING, HEAD


def own_names(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the prefixes of compiling and DDP, and without buffers that are not weights."""
    renamed = {}
    for key, tensor in state.items():
        words = [w for w in str(key).split(".") if w not in ("_orig_mod", "module", "transformer")]
        is_mask = words[-2:] in (["attn", "bias"], ["attn", "masked_bias"])
        if not (is_mask or words[-1:] == ["inv_freq"]):
            renamed[".".join(words)] = tensor
    return renamed


def check_shapes(
    weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], source: object
) -> None:
    faults = [f"{name} is missing" for name in shapes if name not in weights]
    faults += [f"{name} is unknown" for name in weights if name not in shapes]
    faults += [
        f"{name} is {list(weights[name].shape)}, not {list(shape)}"
        for name, shape in shapes.items()
        if name in weights and tuple(weights[name].shape) != shape
    ]
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise ModelError(
            f"The weights in {source} do not match its settings: {'; '.join(faults[:5])}{more}.",
            "It may come from a fork with another architecture; export it to Hugging Face format.",
        )


def copy_of(weights: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    """In float32, and no longer backed by the file. A head equal to the embedding is tied to it."""
    copies = {}
    for name, tensor in weights.items():
        if not tensor.is_floating_point():
            raise ModelError(
                f"{source}: the weight {name} is stored as {tensor.dtype}, so it is quantised.",
                "Use the model as it was before it was quantised.",
            )
        copies[name] = tensor.detach().to(torch.float32, copy=True).contiguous()
    check_finite(copies, source)
    if HEAD in copies and torch.equal(copies[HEAD], copies[EMBEDDING]):
        copies[HEAD] = copies[EMBEDDING]
    return copies


def check_finite(weights: Mapping[str, Tensor], source: object) -> None:
    for name, tensor in weights.items():
        if tensor.numel() and not all(bound.isfinite() for bound in tensor.aminmax()):
            raise ModelError(
                f"{source}: the weight {name} holds NaN or infinity.",
                "Training probably diverged; use an earlier checkpoint.",
            )
