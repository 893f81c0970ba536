"""Gives any torch model the compiled matrix product."""

import numpy as np
import torch
from torch import Tensor, nn

from rewardcli.models.decoders.compiled.linear import Linear, aligned, padded
from rewardcli.models.decoders.compiled.operations import share_threads


class PackedLinear(nn.Module):
    def __init__(self, original: "nn.Linear | PackedLinear") -> None:
        super().__init__()
        self.weight: Tensor = original.weight  # some models read these directly
        self.bias: Tensor | None = original.bias
        bias = None if original.bias is None else original.bias.detach().numpy()
        self._linear = Linear(original.weight.detach().numpy(), bias)

    def forward(self, x: Tensor) -> Tensor:
        rows, outputs = x.reshape(-1, x.shape[-1]).contiguous(), self._linear.outputs
        out = rows.new_empty(len(rows), padded(outputs), dtype=torch.float32)
        self._linear(rows.numpy(), out.numpy())
        return out[:, :outputs].contiguous().view(*x.shape[:-1], outputs)


def pack_linears(model: nn.Module) -> None:
    """Pack every linear layer. Call it again after the weights have changed."""
    share_threads()
    one = np.ones((1, 1), np.float32)
    Linear(one, None)(one, aligned(1, padded(1)))  # if it cannot compile, nothing is replaced
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            # A subclass of nn.Linear may compute something else.
            if type(child) is nn.Linear or isinstance(child, PackedLinear):
                setattr(parent, name, PackedLinear(child))
