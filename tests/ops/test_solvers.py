"""Solvers and determinants on matrices that are singular, nearly so, or not finite."""

import math

import pytest
from oracle import compare, noise, raised

import lazygrad
from lazygrad.cache import BoundedCache
from lazygrad.codegen import generate
from lazygrad.codegen.matrices import schur, spectra

DRIVERS = ["gels", "gelsy", "gelsd", "gelss"]


def error_of(action):
    """PyTorch's class for these errors has a leading underscore."""
    return (raised(action) or "").strip("_")


def test_the_call_raises_so_that_a_program_can_retry(device):
    def program(T, device):
        flat, broken, L = T.ones(2, 2), T.full((3, 3), math.nan), T.linalg
        on_flat = [L.inv, L.cholesky, lambda a: L.solve(a, a), lambda a: L.matrix_power(a, -1), L.det, L.qr]
        on_broken = [L.cholesky, L.eigh, L.svdvals, L.pinv, L.matrix_rank, L.inv]
        errors = [error_of(lambda f=f: f(flat)) for f in on_flat] + [error_of(lambda f=f: f(broken)) for f in on_broken]
        return errors, L.cholesky(flat + 0.01 * T.eye(2))

    compare(program, device)


@pytest.mark.parametrize("name", ["eig", "eigvals", "eigh", "svd", "pinv"])
def test_an_iteration_that_does_not_converge_raises(name, monkeypatch):
    monkeypatch.setattr(generate, "_written", BoundedCache(100))  # so that no other test shares these kernels
    monkeypatch.setattr(spectra, "SWEEPS", 0)
    monkeypatch.setattr(schur, "SWEEPS", 0)
    a = lazygrad.stack([lazygrad.eye(6, device="cpu"), noise(lazygrad, "cpu", 6, 6)])
    with pytest.raises(lazygrad.linalg.LinAlgError, match="failed to converge"):
        getattr(lazygrad.linalg, name)(a)


@pytest.mark.parametrize("name", ["eigvalsh", "svdvals"])
def test_the_second_gradient_of_a_complex_spectrum(name):
    """The real form of a complex matrix has each value twice, and their gap must not be divided by."""

    def program(T, device):
        z, weights = (T.view_as_complex(noise(T, device, 3, 3, 2, seed=seed).double()) for seed in (0, 1))
        z.requires_grad_()
        values = getattr(T.linalg, name)(z + z.mH if name == "eigvalsh" else z)
        (first,) = T.autograd.grad(values.pow(3).sum(), z, create_graph=True)
        return T.view_as_real(T.autograd.grad(first, z, weights)[0])

    compare(program)


def test_an_infinity_gives_singular_values_of_nan():
    compare(lambda T, device: T.linalg.svdvals(T.tensor([[1, math.inf], [2, 3]])))


@pytest.mark.parametrize("size", [3, 20])
def test_info_is_the_first_failure(size):
    def program(T, device):
        L, a = T.linalg, T.eye(size).double().repeat(5, 1, 1)
        a[:, 1, 1] = T.tensor([4, 0, -1, math.nan, math.inf])
        factor, info = L.cholesky_ex(a)
        return info, factor[::4], L.inv_ex(a).info, L.lu_factor_ex(a)[1:], a.det(), error_of(lambda: L.lu_factor(a))

    compare(program)


def test_eigenvalues_of_what_is_not_finite_are_refused():
    compare(lambda T, _: [error_of(lambda x=x: T.linalg.eig(T.full((2, 2), x))) for x in (math.nan, math.inf)])


def test_a_repeated_row_or_column_is_singular_whatever_the_rounding():
    x = noise(lazygrad, "cpu", 50, 4, 4)
    x[:, 3] = x[:, 1]
    assert not x.det().any() and not x.mT.det().any()


@pytest.mark.parametrize("recorded", [False, True])
def test_the_gradient_of_a_singular_determinant(recorded):
    def program(T, device):
        pair = T.tensor([[[1.0, 2], [2, 4]], [[1, 1], [0, 2]], [[0, 1], [0, 2]]], requires_grad=True)
        single = T.zeros(1, 1, requires_grad=True)
        return [T.autograd.grad(x.det().sum(), x, create_graph=recorded) for x in (pair, single)]

    compare(program)


def test_the_second_gradient_of_a_singular_determinant():
    compare(lambda T, device: T.autograd.functional.hessian(T.det, T.tensor([[1.0, 2], [2, 4]])))


def test_a_zero_on_the_diagonal_or_a_nan_spoils_only_what_depends_on_it(device):
    def program(T, device):
        a = T.tensor([[[0.0, 2], [9, 1]], [[1, 2], [9, 0]], [[1, 2], [9, 4]]])
        b = T.tensor([[1, 2, math.nan], [1.0, 1, 1]])
        return T.linalg.solve_triangular(a, b, upper=True), T.linalg.solve_triangular(
            a.mT, b.T, upper=False, left=False
        )

    compare(program, device)


@pytest.mark.parametrize("upper", [False, True])
def test_two_derivatives_of_triangular_solves(upper):
    def program(T, device):
        a = noise(T, device, 3, 3, dtype="float64") + 3 * T.eye(3)
        a, b = (a.triu() if upper else a.tril()).requires_grad_(), noise(T, device, 2, 3, 2, dtype="float64", grad=True)
        x = T.linalg.solve_triangular(a, b, upper=upper)
        first = T.autograd.grad(x.square().sum(), (a, b), create_graph=True)
        second = T.autograd.grad(sum(g.square().sum() for g in first), (a, b))
        return x, first, second, T.autograd.grad(T.cholesky_solve(b, a, upper).square().sum(), (a, b))

    compare(program)


@pytest.mark.parametrize("driver", DRIVERS)
def test_only_gels_keeps_a_tiny_singular_value(driver, device):
    def program(T, device):
        a, b = T.tensor([[1.0, 0], [0, 1e-8]]), T.ones(2, 1)
        return T.linalg.lstsq(a, b, driver=driver), T.linalg.lstsq(a.sqrt() / 1e3, b, rcond=-1, driver=driver)

    compare(program, device)


def test_gels_refuses_a_deficient_rank_unless_the_matrix_is_zero():
    def program(T, device):
        b = T.arange(3.0)[:, None]
        refused = [error_of(lambda a=a: T.linalg.lstsq(a, b, driver="gels")) for a in (T.ones(3, 2), b * T.eye(1, 2))]
        return refused, T.linalg.lstsq(T.zeros(3, 2), b, driver="GELS").solution

    compare(program)


def test_the_default_driver_takes_a_deficient_rank_on_every_device(device):
    compare(lambda T, device: T.linalg.lstsq(T.ones(3, 2), T.arange(3.0)).solution, device)


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("shape", [(4, 2), (2, 4)])
def test_all_results_of_least_squares_and_their_gradients(driver, shape):
    def program(T, device):
        a, b = noise(T, device, 1, *shape, grad=True), noise(T, device, 2, shape[0], 3, grad=True, seed=1)
        fit = T.linalg.lstsq(a, b, driver=driver)
        return fit, T.autograd.grad(fit.solution.square().sum() + fit.residuals.sum(), (a, b))

    compare(program)


def test_results_have_pytorchs_strides():
    def program(T, device):
        L, a, b = T.linalg, T.eye(3).repeat(2, 1, 1) + 1, T.ones(2, 3, 2)
        solved = [L.solve(a, b), L.solve(a, b.mT, left=False), L.solve(a, b[..., 0]), b.cholesky_solve(a)]
        solved += [L.solve_triangular(a, b, upper=True), L.lstsq(a, b).solution, L.pinv(a), L.inv(a)]
        powers = [L.matrix_power(a.mT, n) for n in (-2, -1, 0, 1, 2)]
        factors = [L.cholesky(a), L.cholesky(a, upper=True), *L.qr(b), *L.eigh(a), *L.svd(b), *L.svd(b.mT)]
        return [x.stride() for x in (*solved, *powers, *factors)]

    compare(program)


def test_operands_may_change_before_backward():
    def program(T, device):
        gradients = []
        for solver in (T.linalg.solve, lambda a, b: T.linalg.qr(T.cat([a, b], 1)).R):
            leaves = [noise(T, device, 2, 2, grad=True, seed=seed) for seed in (0, 1)]
            a, b = (x * 1 for x in leaves)
            y = solver(a, b)
            b.zero_()
            gradients.append(T.autograd.grad(y.square().sum(), leaves))
        return gradients

    compare(program)
