"""Gives any torch model the compiled matrix product."""

import numpy as np
import torch
from torch import Tensor, nn

from rewardcli.models.decoders.compiled.linear import Linear, aligned, padded
from rewardcli.models.decoders.compiled.operations import share_threads
from rewardcli.models.decoders.compiled.simd import HAS_INT16, LANES


class PackedLinear(nn.Module):
    def __init__(self, original: "nn.Linear | PackedLinear", is_int16: bool) -> None:
        super().__init__()
        self.weight: Tensor = original.weight  # some models read these directly
        self.bias: Tensor | None = original.bias
        bias = None if original.bias is None else original.bias.detach().numpy()
        self._linear = Linear(original.weight.detach().numpy(), bias, is_int16)

    def forward(self, x: Tensor) -> Tensor:
        rows, outputs = x.reshape(-1, x.shape[-1]).contiguous(), self._linear.outputs
        out = rows.new_empty(len(rows), padded(outputs), dtype=torch.float32)
        self._linear(rows.numpy(), out.numpy())
        return out[:, :outputs].contiguous().view(*x.shape[:-1], outputs)


def pack_linears(model: nn.Module, products: str | None) -> str | None:
    """Pack every linear layer, and again after new weights. Returns the products that they use."""
    share_threads()
    products = products if HAS_INT16 else None
    one = np.ones((1, LANES), np.float32)
    # If this cannot compile, nothing is replaced.
    Linear(one, None, bool(products))(one, aligned(1, padded(1)))
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            # A subclass of nn.Linear may compute something else.
            if type(child) is nn.Linear or isinstance(child, PackedLinear):
                setattr(parent, name, PackedLinear(child, bool(products)))
    return products
