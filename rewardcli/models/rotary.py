"""Rotary positions: how fast each pair of a head's dimensions turns, and the turning itself."""

import math

import torch
from torch import Tensor

from rewardcli.models.architecture import TransformerSpec


def rotary_speeds(spec: TransformerSpec) -> Tensor:
    """[head width / 2]: the angle by which each pair of dimensions turns for each position."""
    assert spec.rotary_base is not None
    speeds = spec.rotary_base ** -(torch.arange(0, spec.head_width, 2) / spec.head_width)
    scaling = spec.rotary_scaling
    if scaling is None:
        return speeds
    if scaling.kind == "linear":
        return speeds / scaling.factor
    # Slow pairs are slowed by the whole factor, fast ones not at all, and a ramp joins the two.
    slow, fast = scaling.slow_turns, scaling.fast_turns
    if scaling.kind == "llama3":
        turns = speeds * (scaling.original_context / math.tau)
        slowed = (fast - turns) / (fast - slow)
    else:  # YaRN's ramp is linear in the pair's index, and begins and ends at whole indices
        per_index = 2 * math.log(spec.rotary_base) / spec.head_width
        first, last = (
            math.log(scaling.original_context / (math.tau * n)) / per_index for n in (fast, slow)
        )
        first, last = max(math.floor(first), 0), min(math.ceil(last), spec.head_width - 1)
        slowed = (torch.arange(len(speeds)) - first) / (last - first or 1e-3)
    return torch.lerp(speeds, speeds / scaling.factor, slowed.clamp(0, 1))


class Rotation:
    """Computes the angles of the positions in use, so a long context costs no memory."""

    def __init__(self, spec: TransformerSpec, device: torch.device | str = "cpu") -> None:
        self._speeds = rotary_speeds(spec).to(device)
        self._gain = spec.rotary_scaling.gain if spec.rotary_scaling else 1.0

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each [*positions.shape, head width / 2]."""
        angles = positions[..., None] * self._speeds
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self._gain == 1 else (cos * self._gain, sin * self._gain)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Dimension i is paired with dimension i + width / 2."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
