"""The layers over random options against PyTorch, and their gradients against its autograd."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.ops.running import interpreted

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def with_gradients(torch, function, *arrays):
    """The result, a gradient for it, and that gradient carried back to each array."""
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    try:
        result = function(*leaves)
    except RuntimeError:
        assume(False)
    assume(result.numel())
    gradient = normal(*result.shape)
    result.backward(torch.tensor(gradient))
    return result.detach().numpy(), gradient, [leaf.grad.numpy() for leaf in leaves]


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-11, strict=True)


def per_axis(data, rank, low, high):
    return data.draw(st.tuples(*[st.integers(low, high)] * rank))


@settings(max_examples=30)
@given(data=st.data(), rank=st.integers(1, 3), groups=st.integers(1, 3), transposed=st.booleans())
def test_convolution(torch, data, rank, groups, transposed):
    stride, dilation, kernel = (per_axis(data, rank, 1, 3) for _ in range(3))
    options = {"stride": stride, "padding": per_axis(data, rank, 0, 3), "dilation": dilation}
    theirs, ours = {**options, "groups": groups}, {**options, "groups": groups}
    if transposed:
        theirs["output_padding"] = ours["padding_out"] = [step - 1 for step in stride]
    name = f"conv{'_transpose' * transposed}{rank}d"
    x = normal(2, 2 * groups, *per_axis(data, rank, 1, 7))
    weight = normal(2 * groups, 3, *kernel) if transposed else normal(3 * groups, 2, *kernel)
    bias, function = normal(3 * groups), getattr(torch.nn.functional, name)
    want, gradient, back = with_gradients(torch, lambda *a: function(*a, **theirs), x, weight, bias)
    close(interpreted(name, x, weight, bias, **ours), want)
    close(interpreted(f"{name}_weight_backward", x, weight, gradient, **ours), back[1])
    close(interpreted(f"{name}_bias_backward", x, bias, gradient), back[2])
    if not transposed:
        close(interpreted(f"{name}_x_backward", x, weight, gradient, **ours), back[0])


@settings(max_examples=30)
@given(data=st.data(), rank=st.integers(1, 2), ceil_mode=st.booleans(), counted=st.booleans())
def test_pools(torch, data, rank, ceil_mode, counted):
    x = normal(2, 2, *per_axis(data, rank, 4, 9))
    window = per_axis(data, rank, 2, 4), per_axis(data, rank, 1, 3), per_axis(data, rank, 0, 1)
    options = {"ceil_mode": ceil_mode, "count_include_pad": counted}
    name = f"avg_pool{rank}d"
    function = getattr(torch.nn.functional, name)
    want, gradient, [back] = with_gradients(torch, lambda x: function(x, *window, **options), x)
    got = interpreted(name, x, *window, **options)
    assume(got.shape == want.shape)  # PyTorch drops a last window that holds no data.
    close(got, want)
    close(interpreted(f"{name}_backward", x, gradient, *window, **options), back)

    name, options = f"max_pool{rank}d_with_indices", {"ceil_mode": ceil_mode}
    function = getattr(torch.nn.functional, name)
    want, gradient, [back] = with_gradients(torch, lambda x: function(x, *window, **options)[0], x)
    got, indices = interpreted(name, x, *window, **options)
    close(got, want)
    close(indices, function(torch.tensor(x), *window, **options)[1].numpy())
    close(interpreted(f"{name}_backward", x, gradient, indices, *window, **options), back)


@settings(max_examples=30)
@given(data=st.data(), rank=st.integers(1, 3))
def test_adaptive_pools(torch, data, rank):
    x, size = normal(1, 2, *per_axis(data, rank, 1, 9)), per_axis(data, rank, 1, 11)
    name = f"adaptive_avg_pool{rank}d"
    function = getattr(torch.nn.functional, name)
    want, gradient, [back] = with_gradients(torch, lambda x: function(x, size), x)
    close(interpreted(name, x, size), want)
    close(interpreted(f"{name}_backward", x, gradient), back)


@settings(max_examples=30)
@given(data=st.data(), mode=st.sampled_from(["bilinear", "bicubic"]), aligned=st.booleans())
def test_interpolation(torch, data, mode, aligned):
    x, size = normal(1, 2, *per_axis(data, 2, 1, 9)), per_axis(data, 2, 1, 12)
    options, function = {"mode": mode, "align_corners": aligned}, torch.nn.functional.interpolate
    want, gradient, [back] = with_gradients(torch, lambda x: function(x, size, **options), x)
    close(interpreted("interpolate", x, size, **options), want)
    close(interpreted("interpolate_backward", x, gradient, size, **options), back)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [True, False])
def test_grid_sample(torch, mode, padding_mode, aligned):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": aligned}
    for x in (normal(2, 3, 4, 6), normal(2, 1, 1, 2)):
        grid = 2 * normal(2, 5, 7, 2)
        want = torch.nn.functional.grid_sample(torch.tensor(x), torch.tensor(grid), **options)
        close(interpreted("grid_sample2d", x, grid, **options), want.numpy())
