"""Why programs keep clear of some things. Each test runs PyTorch alone, and shows two of its answers that disagree.

When one fails, PyTorch has made up its mind, and the exclusion that it names can go.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.filterwarnings("ignore")


def ramp(*shape):
    return torch.arange(1.0, 1 + np.prod(shape)).reshape(shape)


# Strides


def test_grad_has_the_strides_of_its_leaf_only_where_they_address_something():
    """`copied_if_thin`, in `add_backward`."""
    x = ramp(1, 5).requires_grad_()
    x.T.backward(ramp(5, 1))
    assert x.grad.stride() != x.stride()


def test_the_strides_of_attention_depend_on_the_kernel():
    """`checking` has both frameworks use the plain formula."""
    q, found = ramp(2, 3, 4, 8).transpose(1, 2), set()
    for kernel in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(kernel):
            found.add(F.scaled_dot_product_attention(q, q, q).stride())
    assert len(found) == 2


@pytest.mark.parametrize("rows", [0, 1])
def test_a_tangent_has_the_strides_of_its_tensor_only_where_they_address_something(rows):
    """`copied_if_thin`."""
    x, direction = torch.empty_strided((rows, 2), (7, 1)).zero_(), torch.ones(rows, 2)
    y, tangent = jvp(lambda u: u, (x,), (direction,))
    assert y.stride() != tangent.stride()


def test_the_stride_of_an_axis_of_one_element_differs_between_a_batch_and_its_items():
    """`copied_if_thin`."""
    x = ramp(1, 2)
    assert vmap(lambda u: u * x, 1)(x).stride() != torch.stack([u * x for u in x.unbind(1)]).stride()


# Values


def test_half_precision_floor_divide_rounds_by_how_the_divisor_is_given():
    """The bound in `rules.jumping`."""
    x = torch.tensor([1000.0, 1000.0], dtype=torch.bfloat16)
    assert not torch.equal(x // 3, x // torch.full_like(x, 3))


def test_a_scalar_is_rounded_on_one_side_of_a_product_and_not_on_the_other():
    """`rules._loses_digits`."""
    x, scalar = torch.tensor([380.0], dtype=torch.bfloat16), torch.tensor(259.0)
    assert scalar * x != x * scalar


def test_vmap_rounds_a_number_that_a_loop_does_not():
    """The bound in `rules.Call.bound`."""
    x = torch.tensor([380.0, 380.0], dtype=torch.bfloat16)
    assert vmap(lambda u: u * 259)(x)[0] != x[0] * 259


def test_only_some_products_make_a_nan_of_an_infinity_and_a_missing_tangent():
    """`rules.Call.meets_missing_tangent`."""
    x, ones = torch.tensor([1.0, torch.inf]), torch.ones(2)

    def tangent(function, u):
        return jvp(function, (u,), (torch.ones_like(u),))[1]

    assert tangent(lambda u: u @ ones, x).isfinite() and tangent(lambda u: u[None] @ ones[:, None], x).isnan()
    assert tangent(lambda u: u * 2, x[1]).isfinite() and vmap(lambda u: tangent(lambda u: u * 2, u))(x)[1].isnan()


def test_a_second_gradient_for_a_result_depends_on_how_its_operation_is_spelled():
    """`derivatives._differentiate`. A gradient may be written in terms of the result or of the operand."""
    found = []
    for reciprocal in (torch.reciprocal, lambda x: x**-1):
        y = reciprocal(x := torch.tensor(2.0, requires_grad=True))
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        found += torch.autograd.grad(slope, y, allow_unused=True, materialize_grads=True)
    assert found[0] != found[1]


def test_data_stops_a_second_derivative_in_autograd_and_not_in_func():
    """`.data` becomes `detach()` under two derivatives, in `add_transform`."""

    def function(x):
        return x * x.data * x

    x = torch.tensor(3.0, requires_grad=True)
    (slope,) = torch.autograd.grad(function(x), x, create_graph=True)
    assert torch.autograd.grad(slope, x)[0] == 6 != grad(grad(function))(x)


def test_the_tangent_of_a_square_is_wrong_in_place():
    """`Writer.partner`."""
    point = (torch.tensor(3.0),), (torch.tensor(1.0),)
    assert jvp(lambda x: x * x, *point)[1] == 6 != jvp(lambda x: (y := x.clone()).mul_(y), *point)[1]


@pytest.mark.parametrize("name", ["layer_norm", "batch_norm"])
def test_finite_differences_refute_the_gradient_of_the_tangent_of_a_norm(name):
    """`PlainNorms`."""
    x, direction = ramp(3, 3).double().sin().requires_grad_(), ramp(3, 3).double().cos()
    options = ([3],) if name == "layer_norm" else (None, None, None, None, True)

    def tangent(x):
        return jvp(lambda u: getattr(F, name)(u, *options), (x,), (direction,))[1]

    assert not torch.autograd.gradcheck(tangent, x, raise_exception=False)


def test_a_number_widens_a_tangent_only_if_it_has_no_dimensions():
    """`Runner._pair`."""
    found = [jvp(lambda x: x * 2.5, (x,), (x,))[1].dtype for x in (torch.ones(1), torch.ones(()))]
    assert found == [torch.float32, torch.float64]


# Shapes


def test_reshaping_an_item_in_place_reshapes_the_batch_unless_it_is_in_chunks():
    """`Runner.vmap` passes views."""
    whole, chunked = ramp(2, 3), ramp(2, 3)
    for x, chunk_size in ((whole, None), (chunked, 2)):
        vmap(lambda u: u.unsqueeze_(0), chunk_size=chunk_size)(x)
    assert chunked.shape == (2, 3) != whole.shape


def test_a_result_that_is_the_same_for_all_items_is_misplaced():
    """`Runner.vmap` moves it to `out_dims`."""
    x = ramp(3)
    assert not torch.equal(vmap(lambda u: x, out_dims=1)(x), vmap(lambda u: x + 0 * u, out_dims=1)(x))


@pytest.mark.parametrize("item", [(3, 5), (4, 3, 5)])
def test_the_items_of_a_convolution_change_shape_if_there_are_none(item):
    """`add_transform`."""
    none, one = (vmap(lambda u: F.conv1d(u, ramp(2, 3, 2)))(ramp(count, *item)) for count in (0, 1))
    assert none.shape[1:] != one.shape[1:]


def test_the_items_of_an_embedding_change_shape_if_there_are_none():
    """`add_transform`."""
    none, one = (vmap(lambda u: F.embedding(torch.tensor([0, 1]), u))(ramp(count, 3, 4)) for count in (0, 1))
    assert none.shape[1:] != one.shape[1:]


def test_a_leaf_that_is_reshaped_after_its_use_gets_a_gradient_of_its_old_shape():
    """`Writer.write`. Assigning such a gradient is refused."""
    x = ramp(3).requires_grad_()
    earlier = x * 2
    with torch.no_grad():
        x.unsqueeze_(0)
    assert torch.autograd.grad((x * 3).sum(), x)[0].shape == earlier.shape != x.shape


# Errors


def test_an_index_into_no_elements_is_checked_by_some_operations():
    """`bad_values._operand`."""
    x, index = torch.ones(2, 0), torch.tensor([5])
    x.index_fill(0, index, 1)
    with pytest.raises((IndexError, RuntimeError)):
        x.T.index_select(1, index)


def test_an_invalid_call_passes_if_there_is_nothing_to_compute():
    """`checking._INVALID`, and the `vmap` in `add_bad_value`."""
    for function in (lambda x: x.long().softmax(1), vmap(lambda row: row[:0][row.long()])):
        function(torch.ones(0, 2))
        with pytest.raises((IndexError, RuntimeError)):
            function(torch.ones(1, 2))
