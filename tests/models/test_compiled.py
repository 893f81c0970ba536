import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from rewardcli.models.decoders.compiled import linear
from rewardcli.models.decoders.compiled.linear import Linear, padded, paired

FINISHES = {
    linear.SET: lambda y: y,
    linear.ADD: lambda y: y + 1,
    linear.GELU: F.gelu,
    linear.GELU_TANH: lambda y: F.gelu(y, approximate="tanh"),
}


def product(x, weight, bias, finish=linear.SET):
    out = np.ones((len(x), padded(len(weight))), np.float32)
    Linear(weight.numpy(), bias if bias is None else bias.numpy())(x.numpy(), out, finish)
    return torch.from_numpy(out[:, : len(weight)])


@given(
    rows=st.integers(1, 30) | st.integers(190, 400),
    inputs=st.integers(1, 40),
    outputs=st.integers(1, 70),
    finish=st.sampled_from(list(FINISHES)),
)
def test_any_shape_matches_torch_and_no_row_depends_on_its_batch(rows, inputs, outputs, finish):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    result = product(x, weight, bias, finish)
    torch.testing.assert_close(
        result, FINISHES[finish](F.linear(x, weight, bias)), atol=2e-5, rtol=1e-5
    )
    assert torch.equal(result[-1:], product(x[-1:], weight, bias, finish))


@pytest.mark.parametrize("finish", [linear.GELU, linear.GELU_TANH])
def test_gelu_is_as_exact_as_float32(finish):
    x = torch.cat([torch.linspace(-12, 12, 20_001), torch.tensor([-1e6, 1e6, torch.nan])])[:, None]
    result = product(x, torch.ones(1, 1), None, finish).double()
    exact = FINISHES[finish](x.double())
    torch.testing.assert_close(result, exact, atol=5e-7, rtol=3e-7, equal_nan=True)


@given(rows=st.integers(1, 14), inputs=st.integers(1, 20), hidden=st.integers(1, 70))
def test_swiglu_of_any_width_matches_torch(rows, inputs, hidden):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs), torch.randn(2 * hidden, inputs)
    bias, out = torch.randn(2 * hidden), np.ones((rows, padded(hidden)), np.float32)
    Linear(paired(weight.numpy()), paired(bias.numpy()))(x.numpy(), out, linear.SWIGLU)
    gate, up = F.linear(x, weight, bias).chunk(2, -1)
    result = torch.from_numpy(out[:, :hidden])
    torch.testing.assert_close(result, F.silu(gate) * up, atol=2e-5, rtol=1e-5)
