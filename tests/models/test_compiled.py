import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from rewardcli.models.decoders.compiled import linear
from rewardcli.models.decoders.compiled.linear import Linear, padded, paired, to_int16
from rewardcli.models.decoders.compiled.simd import HAS_INT16

FINISHES = {
    linear.SET: lambda y: y,
    linear.ADD: lambda y: y + 1,
    linear.GELU: F.gelu,
    linear.GELU_TANH: lambda y: F.gelu(y, approximate="tanh"),
}


needs_int16 = pytest.mark.skipif(not HAS_INT16, reason="this CPU has no fast int16 products")


def product(x, weight, bias, finish=linear.SET, is_int16=False):
    out = np.ones((len(x), padded(len(weight))), np.float32)
    Linear(weight.numpy(), bias if bias is None else bias.numpy(), is_int16)(x.numpy(), out, finish)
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


@needs_int16
@given(
    rows=st.integers(1, 30) | st.integers(190, 400),
    inputs=st.integers(1, 40) | st.sampled_from([8, 24, 64]),
    outputs=st.integers(1, 70),
    finish=st.sampled_from(list(FINISHES)),
)
def test_int16_is_close_to_torch_and_no_row_depends_on_its_batch(rows, inputs, outputs, finish):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    result = product(x, weight, bias, finish, is_int16=True)
    exact = FINISHES[finish](F.linear(x, weight, bias))
    torch.testing.assert_close(result, exact, atol=5e-3, rtol=0)
    assert torch.equal(result[-1:], product(x[-1:], weight, bias, finish, is_int16=True))


@st.composite
def extreme_rows(draw):
    """Rows of equal or random numbers, at any scale that float32 has, with a few outliers."""
    width = draw(st.sampled_from([8, 16, 768, 14_336, 65_536]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    rows = np.stack([np.ones(width), rng.choice([-1, 1], width), rng.normal(size=width) / 8])
    rows = np.concatenate([rows, 0 * rows[:1]])
    for place in draw(st.lists(st.integers(0, width - 1), max_size=3)):
        rows[:, place] = draw(st.sampled_from([-1e9, -300, -1, 1, 300, 1e9]))
    largest = draw(st.sampled_from([1e-45, 1e-38, 1e-20, 1, 1e19, 1e30, 3.4e38]))
    return (rows / np.abs(rows).max() * largest).astype(np.float32)


@needs_int16
@given(rows=extreme_rows())
def test_no_sum_of_int16_products_overflows(rows):
    pairs, steps = to_int16(rows, rows.shape[1])
    rounded, exact = pairs.view(np.int16).astype(np.int64), rows.astype(np.float64)
    assert (rounded**2).sum(1).max() < 2**31
    assert (np.abs(rounded * steps[:, None] - exact) <= 0.51 * steps[:, None]).all()

    # The largest sums are those of a row with itself and with its opposite.
    weight = exact / np.abs(exact).max() / 1e6
    weight = np.concatenate([weight, -weight]).astype(np.float32)
    result = product(torch.from_numpy(rows), torch.from_numpy(weight), None, is_int16=True).numpy()
    bound = np.outer(np.linalg.norm(exact, axis=1), np.linalg.norm(weight.astype(float), axis=1))
    assert (np.abs(result - exact @ weight.T) <= 0.01 * bound + 1e-30).all()


@needs_int16
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_int16_does_not_hide_a_number_that_is_not_finite(fault):
    x = torch.ones(3, 16)
    x[1, 5] = fault
    result = product(x, torch.ones(4, 16), None, is_int16=True)
    assert result.isnan().all(1).tolist() == [False, True, False]
