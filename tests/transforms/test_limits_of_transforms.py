"""Where a transform cannot give PyTorch's result it raises, and only there."""

import copy

import pytest
from oracle import compare

import lazygrad
from lazygrad.func import grad, jvp, vmap


def _slope(function):
    return lambda x: jvp(function, (x,), (lazygrad.ones_like(x),))[1]


def _by_backward(function):
    return lambda x: function(x.requires_grad_()).backward()


@pytest.mark.parametrize("outer", [grad, _slope, _by_backward])
@pytest.mark.parametrize("inner", [grad, _slope])
def test_a_second_derivative_through_data_raises(outer, inner):
    with pytest.raises(NotImplementedError, match="`.data` stops only the innermost"):
        outer(inner(lambda x: x * x.data))(lazygrad.tensor(3.0))


def test_a_first_derivative_through_data_works_for_tensors_that_require_grad():
    def program(T, device):
        x, w = T.tensor(3.0, requires_grad=True), T.tensor(2.0, requires_grad=True)
        first = T.func.grad(lambda x: x * x.data)(x), T.func.jvp(lambda x: x * x.data, (x,), (T.ones(()),))
        return first, T.func.grad(T.func.grad(lambda x: x**3 * w.data))(x)

    compare(program)


def test_a_view_without_history_requires_grad_only_for_the_innermost_gradient():
    def program(T, device):
        w, x, seen = T.ones(2, requires_grad=True), T.ones(2), []

        def function(x):
            with T.no_grad():
                seen.append([x[:1].requires_grad, w[:1].requires_grad])
            return x.sum()

        T.func.grad(function)(x), T.func.jvp(function, (w,), (x,))
        T.vmap(function)(w[None]), T.vmap(T.func.grad(function))(x[None])
        return seen

    compare(program)


def test_reshaping_an_item_in_place_raises_unless_pytorch_leaves_the_batch_alone():
    with pytest.raises(NotImplementedError, match="reshaped an argument in place"):
        vmap(lambda u: u.unsqueeze_(0))(lazygrad.ones(2, 3))

    def program(T, device):
        x = T.ones(2, 3)
        return T.vmap(lambda u: u.squeeze_())(x), T.vmap(lambda u: u.unsqueeze_(0), chunk_size=1)(x), x

    compare(program)


class _First(lazygrad.autograd.Function):
    forward = staticmethod(lambda x: x[0])
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    vmap = staticmethod(lambda info, in_dims, x: (x[:, 0], 0))


@pytest.mark.parametrize("view", [_First.apply, lambda u: u.view(lazygrad.int32)], ids=["Function", "dtype"])
def test_a_view_that_a_batch_cannot_follow_raises_after_a_write(view):
    x = lazygrad.ones(2, 3)
    y = vmap(view)(x)
    assert y.tolist() == [view(u).tolist() for u in x]
    with pytest.raises(NotImplementedError, match="cannot follow a write"):
        y.zero_()
    x.zero_()
    with pytest.raises(NotImplementedError, match="cannot follow a write"):
        y.tolist()


def test_an_array_taken_inside_a_transform_shares_memory():
    def program(T, device):
        scale = T.ones(2)

        def function(u):
            scale.numpy()[:] = 5
            return u * scale

        return T.vmap(function)(T.ones(3, 2)), scale

    compare(program)


def test_detaching_in_place_stops_a_tangent_and_refuses_a_second_derivative():
    def function(x):
        return ((x * 2).detach_() * x * x).sum()

    compare(lambda T, device: T.func.jvp(function, (T.ones(3),), (T.ones(3),)))
    with pytest.raises(NotImplementedError, match="innermost"):
        lazygrad.func.hessian(function)(lazygrad.ones(3))


def test_a_copy_of_a_dual_tensor_has_no_tangent():
    def program(T, device):
        with (A := T.autograd.forward_ad).dual_level():
            x = A.make_dual(T.ones(3), T.ones(3))
            return [A.unpack_dual(make(x) * 2).tangent for make in (copy.copy, copy.deepcopy, T.nn.Parameter)]

    compare(program)


def test_anomaly_mode_looks_at_all_items():
    slopes = lazygrad.vmap(lazygrad.func.grad(lambda x: x.sqrt()))
    with lazygrad.autograd.detect_anomaly():
        assert slopes(lazygrad.tensor([1.0, 4.0])).tolist() == [0.5, 0.25]
        with pytest.raises(RuntimeError, match="returned nan"):
            slopes(lazygrad.tensor([1.0, -1.0]))
