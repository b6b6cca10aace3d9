"""Products of tensors, beside PyTorch."""

import math

import pytest
from oracle import compare, noise, raised

import lazygrad
from lazygrad.graph.ops import Op
from lazygrad.ops.products import matrices
from lazygrad.ops.products.einsum import _einsum

MATMULS = [
    ((4,), (4,)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((2, 1, 3, 4), (5, 4, 2)),
    ((3, 0), (0, 2)),
]
PRODUCTS = {
    "addmm": (lambda T, x, a, b: x.addmm(a, b, beta=0.5, alpha=-2), [(5,), (3, 4), (4, 5)]),
    "addmv": (lambda T, x, a, b: T.addmv(x + math.nan, a, b, beta=0) + x, [(3,), (3, 4), (4,)]),
    "baddbmm": (lambda T, x, a, b: x.clone().baddbmm_(a, b), [(2, 3, 5), (2, 3, 4), (2, 4, 5)]),
    "inner": (lambda T, a, b: T.inner(a, b), [(2, 3, 4), (5, 4)]),
    "outer and kron": (lambda T, a, b: T.kron(a.outer(b), b), [(2,), (3,)]),
    "cross": (lambda T, a, b: a.cross(b, dim=0), [(3, 2), (3, 1)]),
    "tensordot": (lambda T, a, b: T.tensordot(a, b, ([2, 0], [0, -1])), [(2, 3, 4), (4, 5, 2)]),
    "einsum of sublists": (lambda T, a, b: T.einsum(a, [..., 30, 1], b, [1, 2], [2, ..., 30]), [(2, 3, 4), (4, 5)]),
}
EQUATIONS = {
    "ii": [(3, 3)],
    "iji->j": [(3, 2, 3)],
    "b,A": [(2,), (3,)],
    "ij,ij->i": [(3, 1), (3, 4)],
    "...qd, ...kd -> ...qk": [(2, 1, 3, 4), (5, 2, 4)],
    "...i,ij->j": [(2, 3, 4), (4, 5)],
    "bi,oij,bj->bo": [(2, 3), (5, 3, 4), (2, 4)],
}
ERRORS = [
    lambda T, x: x @ x.double().T,
    lambda T, x: x @ T.tensor(1.0),
    lambda T, x: x @ 2,
    lambda T, x: x.expand(2, 3, 4) @ T.ones(3, 4, 1),
    lambda T, x: x.mm(x[0]),
    lambda T, x: x[None].bmm(T.ones(2, 4, 3)),
    lambda T, x: x[0].dot(x[0, :1]),
    lambda T, x: x.addmm(x, x.T),
    lambda T, x: x.cross(x, dim=1),
    lambda T, x: T.tensordot(x, x, 1),
    lambda T, x: T.cdist(x, x.T),
    lambda T, x: T.einsum("ij,jk", x, x),
    lambda T, x: T.einsum("ij->k", x),
    lambda T, x: T.einsum("i", x),
    lambda T, x: T.einsum("ii", x),
    lambda T, x: T.einsum("i..j", x),
]


def with_gradients(function, shapes):
    def program(T, device):
        operands = [noise(T, device, *shape, grad=True, seed=seed) for seed, shape in enumerate(shapes)]
        y = function(T, *operands)
        return y, T.autograd.grad(y, operands, noise(T, device, *y.shape, seed=9))

    return program


def only_signature(operation, call):
    operation.traced_ops.clear()
    call()
    (traced_op,) = operation.traced_ops.values()
    return traced_op


@pytest.mark.parametrize("shapes", MATMULS, ids=str)
def test_matmul(shapes, device):
    compare(with_gradients(lambda T, a, b: a @ b, shapes), device)


@pytest.mark.parametrize("name", PRODUCTS)
def test_other_products(name):
    compare(with_gradients(*PRODUCTS[name]))


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(equation):
    compare(with_gradients(lambda T, *operands: T.einsum(equation, *operands), EQUATIONS[equation]))


@pytest.mark.parametrize("dtypes", [("bool", "bool"), ("int8", "int8"), ("float32", "float64")])
@pytest.mark.parametrize("lengths", [(1, 1), (2, 1), (0, 0), (2, 2)])
def test_the_dtype_of_einsum_depends_on_the_lengths_that_it_sums(dtypes, lengths):
    def program(T, device):
        operands = [T.ones(3, n, dtype=getattr(T, dtype)) for n, dtype in zip(lengths, dtypes, strict=True)]
        return raised(lambda: T.einsum("ij,kj->ik", *operands)) or T.einsum("ij,kj->ik", *operands)

    compare(program)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf])
def test_cdist_has_a_finite_gradient_where_rows_are_equal(p):
    compare(with_gradients(lambda T, x: T.cdist(x, x[0, :2], p), [(2, 3, 4)]))


def test_cdist_of_many_rows():
    compare(with_gradients(lambda T, a, b: T.cdist(a, b), [(2, 30, 4), (3, 4)]), atol=1e-4)


def test_second_gradient_of_a_product():
    def program(T, device):
        a, b = noise(T, device, 2, 3, 4, grad=True), noise(T, device, 4, 3, grad=True, seed=1)
        (first,) = T.autograd.grad((a @ b).square().sum(), a, create_graph=True)
        return T.autograd.grad(first.square().sum(), (a, b))

    compare(program, rtol=1e-3)


def test_integer_products_are_exact():
    compare(lambda T, _: T.tensor([[3_000_000_001, -7]]) @ T.tensor([[3_000_000_001], [5]]))


def test_a_half_precision_product_and_its_bias_round_once(device):
    a, b = (lazygrad.ones(shape, dtype=lazygrad.bfloat16, device=device) for shape in ((1, 257), (257, 1)))
    assert lazygrad.addmm(a[0, 0] * -256, a, b).item() == 1


def test_autocast_narrows_products():
    def program(T, device):
        x = T.ones(2, 2)
        with T.autocast("cpu", dtype=T.bfloat16):
            return [y.dtype for y in (x @ x, x.addmm(x, x), T.einsum("ij,jk", x, x), x[0].outer(x[0]), T.cdist(x, x))]

    compare(program)


def test_a_shared_matrix_is_not_broadcast():
    traced_op = only_signature(matrices._matmul, lambda: lazygrad.ones(2, 3, 4) @ lazygrad.ones(4, 5))
    assert [x.op for x in traced_op.body.nodes] == [Op.INPUT, Op.INPUT, Op.CONTRACT]


def test_einsum_takes_the_cheap_order():
    big, vector = lazygrad.ones(50, 50), lazygrad.ones(50)
    traced_op = only_signature(_einsum, lambda: lazygrad.einsum("ij,jk,k->i", big, big, vector))
    assert [x.shape for x in traced_op.body.nodes if x.op is Op.CONTRACT] == [(50,), (50,)]


@pytest.mark.parametrize("case", range(len(ERRORS)))
def test_errors_have_pytorchs_class(case):
    def program(T, device):
        error = raised(lambda: ERRORS[case](T, T.ones(3, 4)))
        assert error
        return error

    compare(program)


def test_an_error_names_both_shapes():
    with pytest.raises(RuntimeError, match=r"^matmul: shapes \(32, 784\) and \(256, 10\) do not fit: 784 != 256$"):
        lazygrad.ones(32, 784) @ lazygrad.ones(256, 10)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [2, 8])
def test_an_alpha_of_zero_hides_the_nans_of_a_product_that_pytorch_skips(size, dtype):
    def program(T, device):
        x = T.ones(size, size, dtype=getattr(T, dtype))
        batched = x[None].baddbmm(x[None] * math.nan, x[None], alpha=0)
        return x.addmm(x * math.nan, x, alpha=0, beta=2), x[0].addmv(x * math.nan, x[0], alpha=0.0), batched

    compare(program)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, math.inf])
def test_pairwise_distances_at_ties_and_zeros(p):
    def program(T, device):
        x = T.tensor([[0.0, 0], [1, 1], [1, 1], [1, 3]], requires_grad=True)
        y = T.nn.functional.pdist(x, p)
        return y, T.autograd.grad(y.sum(), x)

    compare(program)


@pytest.mark.parametrize("rows", [0, 1, 2, 7, 2100])
def test_pdist_lists_pairs_in_order(rows):
    """From 2,049 rows on, float32 rounds the number whose root gives a pair's first row."""
    compare(lambda T, _: T.nn.functional.pdist(T.arange(float(rows))[:, None].square(), 1).numpy(), rtol=0, atol=0)


def test_addr_and_distances_keep_narrow_integers():
    def program(T, device):
        flags, pixels = T.tensor([True, False]), T.tensor([[1, 200], [3, 4]], dtype=T.uint8)
        distances = T.nn.functional.pairwise_distance(pixels, pixels.flip(0).short()), T.pairwise_distance(*pixels)
        return flags.addr(flags, flags, beta=2), flags.repeat(2, 1).addr_(flags, ~flags, beta=3), distances

    compare(program)
