"""Where strides are unknown, a program gets the values of PyTorch, or an error if they depend on them."""

import copy
import ctypes
import functools
import io
import pickle

import numpy as np
import pytest
import torch
from oracle import compare, noise

import lazygrad


def gradient(T, device):
    """PyTorch's has gaps, since it is the real part of a complex tensor."""
    x = noise(T, device, 3, 4, grad=True)
    return T.autograd.grad(T.polar(x, noise(T, device, 3, 4, seed=1)).imag.sum(), x)[0]


def mapped(T, device):
    """PyTorch's has its batch innermost."""
    a, b, vectors = noise(T, device, 4), noise(T, device, 4, 5, seed=1), noise(T, device, 3, 5, seed=2)
    return T.vmap(lambda v: T.addmv(a, b, v))(vectors)


SOURCES = pytest.mark.parametrize("source", [gradient, mapped])


def reloaded(T, g):
    T.save(g, file := io.BytesIO())
    return T.load(io.BytesIO(file.getvalue()))


USES = {
    "contiguous": lambda T, g: (h := g.contiguous(), h.stride(), h.is_contiguous(), g),
    "reshape": lambda T, g: (g.reshape(2, 6), g.flatten(), g.ravel(), g),
    "view": lambda T, g: (g.view(3, 2, 2).mul_(2), g),
    "reshape that never copies": lambda T, g: (g.reshape(3, 1, 2, 2).mul_(2), g),
    "cat": lambda T, g: (h := T.cat([g.flatten(), g[0]]), h.stride()),
    "update": lambda T, g: (h := T.ones_like(g, memory_format=T.contiguous_format) - 0.1 * g, h.stride()),
    "in place": lambda T, g: (g.mul_(2).add_(1), g[0].zero_(), g),
    "write to the copy alone": lambda T, g: g.contiguous().mul_(2).view(-1),
    "write to the source alone": lambda T, g: (g.reshape(-1).sum(), g.mul_(2)),
    "numpy": lambda T, g: (g.numpy().tolist(), g.flatten().numpy().tolist()),
    "saved": lambda T, g: (reloaded(T, g), reloaded(T, g.flatten()), pickle.loads(pickle.dumps(g)), copy.deepcopy(g)),
    "mapped": lambda T, g: T.vmap(lambda row: row.reshape(2, 2).contiguous().sin())(g),
    "written under vmap": lambda T, g: T.vmap(lambda row: (row.view(2, 2) * 2).flatten().relu_())(g),
    "item written under vmap": lambda T, g: T.vmap(lambda row: row.contiguous().mul_(2))(g),
    "grown": lambda T, g: g.contiguous().resize_(20)[:12],
    "differentiated": lambda T, g: T.func.grad(lambda x: x.flatten().square().sum())(g),
}


@SOURCES
@pytest.mark.parametrize("use", USES)
def test_what_does_not_depend_on_strides_works(source, use):
    compare(lambda T, device: USES[use](T, source(T, device)), rtol=1e-4, atol=1e-5)


@SOURCES
@pytest.mark.parametrize(
    "question",
    ["g.stride()", "g.is_contiguous()", "g[1].storage_offset()", "g.as_strided((2,), (1,))", "g.resize_(2)"]
    + ["(g * 2).stride()", "g.clone().stride()", "T.zeros_like(g.T).stride()", "g.flatten().stride()"]
    + ["g.contiguous().storage_offset()", "T.vmap(T.sin)(g).stride()", "T.autograd.grad(x.sin(), x, g)[0].stride()"],
)
def test_a_question_about_them_raises(source, question):
    names = {"T": lazygrad, "g": source(lazygrad, "cpu"), "x": noise(lazygrad, "cpu", 3, 4, grad=True)}
    with pytest.raises(NotImplementedError, match="does not know the strides"):
        eval(question, names)


@SOURCES
@pytest.mark.parametrize(
    "second", ["g.contiguous()", "g.reshape(-1)", "g.ravel()", "g.flatten().contiguous()", "g.T.view(-1)"]
)
@pytest.mark.parametrize("written", [0, 1])
def test_a_read_raises_if_a_write_may_have_reached_it(source, second, written):
    g = source(lazygrad, "cpu")
    pair = g, eval(second)
    total = pair[written].sum().item()
    assert pair[written].data.mul_(2).sum().item() == pytest.approx(2 * total, abs=1e-4)
    with pytest.raises(NotImplementedError, match="may share memory"):
        pair[1 - written].sum()


def test_so_does_a_gradient_whose_history_the_write_may_have_changed():
    x = noise(lazygrad, "cpu", 3, 4, grad=True)
    y = gradient(lazygrad, "cpu") * x
    flat = y.flatten()
    y.mul_(2)
    with pytest.raises(NotImplementedError, match="may share memory"):
        lazygrad.autograd.grad(flat, x, lazygrad.ones(12, device="cpu"))


def test_so_it_does_after_a_reshaping_in_place():
    g = gradient(lazygrad, "cpu")
    maybe_the_same = g.contiguous()
    assert g.t_().sum(0).shape == (3,)
    with pytest.raises(NotImplementedError, match="may share memory"):
        maybe_the_same.sum()


@pytest.mark.parametrize(
    "write",
    [
        "T.vmap(lambda row: row.contiguous())(g).zero_()",
        "T.vmap(lambda row: row.contiguous().zero_())(g)",
        "T.func.jvp(T.flatten, (g,), (g + 1,))[0].zero_()",
        "T.vmap(lambda row: T.func.vjp(lambda x: x.contiguous(), row)[0])(g).zero_()",
        "g.contiguous().resize_(100)",
    ],
)
def test_so_it_does_after_a_transform_or_growth(write):
    eval(write, {"T": lazygrad, "g": (g := gradient(lazygrad, "cpu"))})
    with pytest.raises(NotImplementedError, match="may share memory"):
        g.sum()


def test_so_it_does_after_each_call_of_a_jitted_function():
    flatten = lazygrad.jit(lambda x: x.flatten())
    for _ in range(4):
        flatten(g := gradient(lazygrad, "cpu")).zero_()
        with pytest.raises(NotImplementedError, match="may share memory"):
            g.sum()


def test_a_write_raises_if_an_array_may_see_it():
    g = gradient(lazygrad, "cpu")
    flat, array = g.flatten(), g.numpy()
    with pytest.raises(NotImplementedError, match="may share memory"):
        flat.zero_()
    assert array.any()


EXPOSURES = {
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "dlpack": np.from_dlpack,
    "address": lambda x: np.ctypeslib.as_array((ctypes.c_float * 1).from_address(x.data_ptr())),
}


@pytest.mark.parametrize("expose", EXPOSURES)
@pytest.mark.parametrize(
    "steps",
    [
        "h = g.reshape(-1); expose(h)[0] = 7; result = g",
        "h = g.reshape(-1); expose(g)[0] = 7; result = h",
        "a = expose(g); h = g.reshape(-1); a[0] = 7; result = h",
        "h = g.reshape(-1); a = expose(h); g.sum(); a[0] = 7; h.sum(); result = g",
        "h = g.reshape(-1); expose(h)[0] = 7; h.sum(); del h; result = g",
        "a = expose(g); h, k = g.reshape(-1), g.reshape(2, 6); a[0] = 7; h = g.reshape(-1); result = k",
        "h = g.reshape(-1); expose(g); g.sum(); g.data.zero_(); result = h",
        "h = g.reshape(-1); a = expose(h); h.data.zero_(); result = g",
        "h = g.reshape(-1); a = expose(h); g.zero_(); result = a",
        "a = expose(g); g.reshape(-1).zero_(); result = a",
        "h = g.reshape(-1); a = expose(g); g.t_(); a[0] = 7; result = h",
    ],
)
def test_a_write_that_may_cross_between_an_array_and_a_twin_raises(steps, expose):
    with pytest.raises(NotImplementedError, match="may share memory"):
        exec(f"{steps}; result.sum()", {"g": gradient(lazygrad, "cpu"), "expose": EXPOSURES[expose]})


def test_so_does_one_through_the_array_of_a_twin_that_has_died():
    g = gradient(lazygrad, "cpu")
    array = g.reshape(-1).numpy()
    assert g.sum().item() == pytest.approx(array.sum(), abs=1e-4)
    array[0] = 7
    with pytest.raises(NotImplementedError, match="may share memory"):
        g.sum()


@SOURCES
@pytest.mark.parametrize(
    "steps",
    [
        "all = g.numpy(), g.reshape(-1).numpy(), g.contiguous().numpy(); result = [a.tolist() for a in all], g",
        "a = g.reshape(-1).numpy(); a -= a.min(); result = a.tolist()",
        "a = g.numpy(); a /= g.reshape(-1).numpy().max(); result = g, g.reshape(-1)",
        "h = g.reshape(-1); g.numpy().sum(); result = h.mul_(2)",
        "h = g.reshape(-1); g.numpy().sum(); h.numpy()[0] = 7; result = h",
        "g.reshape(-1).numpy().sum(); result = g.mul_(2)",
    ],
)
def test_arrays_work_if_no_write_may_cross(source, steps):
    def program(T, device):
        exec(steps, names := {"g": source(T, device)})
        return names["result"]

    compare(program, rtol=1e-4, atol=1e-5)


def test_the_array_of_a_second_twin_is_read_only_and_warns_if_it_has_missed_a_write():
    g = gradient(lazygrad, "cpu")
    first, second = g.numpy(), g.reshape(-1).numpy()
    assert not second.flags.writeable
    first[0] = 7
    with pytest.raises(NotImplementedError, match="may share memory"):
        g.zero_()
    with pytest.warns(UserWarning, match="has missed a write"):
        del second


def test_two_twins_cannot_show_whether_they_share_memory():
    g = gradient(lazygrad, "cpu")
    with pytest.raises(NotImplementedError, match="whether it is a view"):
        assert g.data_ptr() == g.reshape(-1).data_ptr()
    with pytest.raises(NotImplementedError, match="whether it is a view"):
        g.contiguous().is_set_to(g)
    with pytest.raises(NotImplementedError, match="cannot both lend"):
        g.share_memory_().reshape(-1).share_memory_()


def of_a_sum(T, device):
    x, part = noise(T, device, 2, 3, 4), noise(T, device, 3, 4, grad=True)
    return T.autograd.grad(x.select_scatter(part, 0, 1).sum(), part)[0]


def for_each_item(function, *shape):
    """A gradient that is the same for all items."""

    def gradient(T, x):
        y, pull = T.func.vjp(functools.partial(function, T), x)
        return pull(T.ones(y.shape))[0]

    return lambda T, device: T.vmap(functools.partial(gradient, T))(noise(T, device, 3, *shape))


MAYBE_EXPANDED = {
    "sum": of_a_sum,
    "reshaped": lambda T, device: of_a_sum(T, device).reshape(2, 6),
    "one repeat": lambda T, device: T.func.grad(lambda x: x.repeat_interleave(1, 0).sum())(noise(T, device, 3, 4)),
    "for each item": lambda T, device: T.vmap(T.func.grad(lambda x: x.repeat_interleave(1, 0).sum()))(
        noise(T, device, 2, 3, 4)
    ),
    "no items": for_each_item(lambda T, x: x.repeat(2, 1), 2, 2),
    "zeros": for_each_item(lambda T, x: T.ones(4).copysign(x), 4),
}
PARTIAL_WRITES = {
    "row": lambda T, g: g.__setitem__((0, 0), 7),
    "from a tensor": lambda T, g: g.__setitem__(0, T.full_like(g[0], 7)),
    "mask": lambda T, g: g.masked_fill_(T.arange(g.numel()).view(g.shape) == 0, 7),
    "indices": lambda T, g: g.__setitem__([0], 7),
}


@pytest.mark.parametrize("source", MAYBE_EXPANDED)
@pytest.mark.parametrize("write", PARTIAL_WRITES)
def test_a_write_to_a_part_raises_if_it_may_be_expanded(source, write):
    with lazygrad.device("cpu"):
        g = MAYBE_EXPANDED[source](lazygrad, "cpu")
        with pytest.raises(NotImplementedError, match="whether it is expanded"):
            PARTIAL_WRITES[write](lazygrad, g)


@pytest.mark.parametrize("source", MAYBE_EXPANDED)
def test_its_array_is_read_only_and_other_uses_work(source):
    def program(T, device):
        g = MAYBE_EXPANDED[source](T, device)
        assert 0 in g.stride() if T is torch else not g.numpy().flags.writeable
        copies = g.clone(), g * 2, T.zeros_like(g), g.contiguous()
        for x in copies:
            x[0] = 7
        return copies

    compare(program)


@SOURCES
@pytest.mark.parametrize("write", PARTIAL_WRITES)
def test_a_write_to_a_part_works_if_the_values_do_not_repeat(source, write):
    compare(lambda T, device: (g := source(T, device), PARTIAL_WRITES[write](T, g))[0], rtol=1e-4, atol=1e-5)


LATER_USES = pytest.mark.parametrize("use", ["g.clone()", "g + 1", "g.sum()"])


def _used_for_each_item(T, device, function, use):
    def item(x):
        y, pull = T.func.vjp(function, x)
        return eval(use, {"g": pull(T.ones(y.shape))[0]})

    return T.vmap(item)(noise(T, device, 3, 4))


@LATER_USES
def test_what_comes_from_a_gradient_that_may_have_items_does_not_claim_to_be_expanded(use):
    def program(T, device):
        return _used_for_each_item(T, device, lambda x: T.combinations(x, 2), use)

    compare(lambda T, device: program(T, device).mul_(2))
    with lazygrad.device("cpu"), pytest.raises(NotImplementedError, match="does not know the strides"):
        program(lazygrad, "cpu").stride()


@LATER_USES
def test_the_zeros_for_a_target_have_items_and_known_strides(use):
    def program(T, device):
        loss = functools.partial(T.nn.functional.cosine_embedding_loss, T.ones(4, 2), T.ones(4, 2))
        return (found := _used_for_each_item(T, device, loss, use)).mul_(2), found.stride()

    compare(program)


def test_a_gradient_that_may_be_a_view_of_the_given_one_is_its_twin():
    x, part, given = (noise(lazygrad, "cpu", *shape, grad=len(shape) == 1) for shape in ((2, 3), (3,), (2, 3)))
    (g,) = lazygrad.autograd.grad(x.select_scatter(part, 0, 1), part, given)
    g.zero_()
    with pytest.raises(NotImplementedError, match="may share memory"):
        given.sum()


def test_so_may_that_of_a_real_operand_of_a_complex_difference():
    x, z = noise(lazygrad, "cpu", 3, grad=True), noise(lazygrad, "cpu", 3, dtype="complex64")
    lazygrad.autograd.grad(x - z, x, z)[0].zero_()
    with pytest.raises(NotImplementedError, match="may share memory"):
        z.sum()


def test_a_gradient_does_not_forget_that_the_given_one_has_gaps():
    def pulled(g, v):
        return lazygrad.func.vjp(lazygrad.sin, v)[1](g)[0]

    g = lazygrad.vmap(pulled)(noise(lazygrad, "cpu", 4, 3).T, noise(lazygrad, "cpu", 3, 4))
    with pytest.raises(NotImplementedError, match="does not know the strides"):
        g.stride()


def test_grad_has_the_strides_of_its_leaf_all_the_same():
    def program(T, device):
        x = noise(T, device, 3, 4, grad=True)
        x.register_hook(lambda g: g.contiguous())
        T.polar(x, x.detach()).imag.sum().backward()
        return x.grad, x.grad.stride()

    compare(program, rtol=1e-4, atol=1e-5)


def test_a_jitted_function_takes_and_gives_them():
    def step(x, g):
        return gradient(lazygrad, "cpu").flatten() + g.mul_(2).flatten() + x

    jitted, x = lazygrad.jit(step), lazygrad.ones(12, device="cpu")
    for _ in range(4):
        got, want = (f(x, gradient(lazygrad, "cpu").reshape(6, 2)) for f in (jitted, step))
        assert lazygrad.allclose(got, want)


def test_a_view_that_the_guess_does_not_allow_has_pytorchs_values():
    def program(T, device):
        a = noise(T, device, 4, 4)
        return T.func.jacrev(lambda x: a @ x)(noise(T, device, 4, seed=1)).T.view(-1)

    compare(program)


@pytest.mark.parametrize("equation", ["iij->ij", "iji->ji", "ijk->kij"])
def test_the_gradient_of_an_einsum_that_is_a_view(equation):
    def program(T, device):
        x = noise(T, device, 3, 3, 3, grad=True)
        return T.autograd.grad(T.einsum(equation, x).sin().sum(), x)

    compare(program)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.repeat_interleave(1, 0),
        lambda x: lazygrad.nn.functional.scaled_dot_product_attention(x.detach()[:, :0], x, x.detach()),
    ],
    ids=["one repeat", "no queries"],
)
def test_a_gradient_that_pytorch_expands_does_not_claim_to_be_row_major(function):
    x = noise(lazygrad, "cpu", 2, 3, 4, grad=True)
    (g,) = lazygrad.autograd.grad(function(x).sum(), x)
    with pytest.raises(NotImplementedError, match="stride"):
        g.stride()
