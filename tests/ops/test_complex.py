"""Complex tensors: numbers, promotion, views, sharing, gradients, files and training."""

import copy
import io
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from oracle import assert_same, compare, noise, raised

import lazygrad

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex")


def waves(T, device, *shape, dtype="complex64", **options):
    return noise(T, device, *shape, dtype=dtype, **options)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_arithmetic_and_its_gradient(device, dtype):
    def program(T, device):
        z, w = waves(T, device, 5, 19, dtype=dtype, grad=True), waves(T, device, 19, 3, dtype=dtype, grad=True, seed=1)
        x = noise(T, device, 19, grad=True, seed=2)
        y = ((z * x + 2j).exp() / (z.conj() - 3)) @ w
        results = y, *T.autograd.grad(y.abs().sum(), [z, w, x])
        return results if T is torch else T.realize(*results)

    compare(program, device, rtol=1e-4, atol=1e-4)


def test_a_chain_is_one_kernel():
    z, x = lazygrad.realize(waves(lazygrad, "cpu", 8, 32), noise(lazygrad, "cpu", 8, 64))
    turned = lazygrad.view_as_real(lazygrad.view_as_complex(x.view(8, 32, 2)) * z).flatten(1)
    assert len(lazygrad.kernels(turned)) == len(lazygrad.kernels((z * z.conj() + 1j).sqrt())) == 1


def test_promotion():
    def program(T, device):
        dtypes = [T.bool, T.int64, T.float32, T.float64, T.complex64, T.complex128]
        operands = [T.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (2,))]
        pairs = [*itertools.product(operands, [*operands, 2, 2.5, 1j, np.complex128(1j)])]
        return [(a * b).dtype for a, b in pairs], [T.result_type(a, b) for a, b in pairs if type(b) is complex]

    compare(program)


def test_creation_and_reading():
    def program(T, device):
        z = T.tensor([[1 + 2j, 3], [0.5, -1j]])
        made = [z, T.tensor(np.array([1j])), T.tensor([z[0, 0], 2.0]), T.full((2,), 2j), T.ones(2, dtype=complex)]
        numbers = [z[0, 0].item(), complex(z[1, 1]), float(z[0, 1]), bool(z[1, 1]), z.tolist()]
        return made, numbers, repr(z), repr(z / 3), T.finfo(z.dtype).eps, z.float(), z.bool(), z.is_complex()

    compare(program)


def test_what_is_refused():
    def program(T, device):
        z, x = T.ones(3, 2, dtype=T.cfloat), T.ones(3, 2)
        actions = [
            lambda: x.add_(z), lambda: x.fill_(1j), lambda: x.imag, lambda: T.view_as_complex(x.T),
            lambda: T.view_as_real(z.conj()), lambda: z.clone().requires_grad_().sum().backward(),
            lambda: T.tensor([1j], dtype=T.float32), lambda: T.addcmul(x, x, x, value=1j),
            lambda: T.complex(x, x.double()), lambda: T.func.jacrev(T.abs)(z), lambda: T.func.jacfwd(T.abs)(z),
            lambda: T.func.grad(T.sum)(z),
        ]  # fmt: skip
        return [*map(raised, actions)]

    compare(program)
    z = lazygrad.ones(3, dtype=lazygrad.cfloat)
    for action in z.floor, z.relu, z.max, z.sort, z.sign, z.erf, lambda: z < z, lambda: z.softmax(0), z.conj().numpy:
        with pytest.raises(NotImplementedError, match=r"complex|conjugate"):
            action()
    with pytest.raises(NotImplementedError, match="complex"):
        lazygrad.div(z, z, rounding_mode="trunc")


@pytest.mark.parametrize("name", "sqrt log log1p asin acos acosh asinh atan atanh tanh reciprocal".split())  # noqa: SIM905
def test_branch_cuts_and_extremes(name):
    parts = [-1e30, -2.0, -0.5, -1e-20, -0.0, 0.0, 1e-20, 0.5, 2.0, 1e30]
    is_kept = (lambda a, b: abs(b) < 100) if name == "tanh" else lambda a, b: a or b
    z = np.array([complex(a, b) for a in parts for b in parts if is_kept(a, b)], np.complex64)
    exact = getattr(np, name.replace("a", "arc", 1) if name[0] == "a" else name)
    wide = z.astype(np.complex128)
    want = torch.tensor(wide).log1p().numpy() if name == "log1p" else exact(wide)  # NumPy's log1p adds 1 first
    np.testing.assert_allclose(getattr(lazygrad.tensor(z, device="cpu"), name)().numpy(), want, 1e-5, 1e-30)


def test_special_values():
    def program(T, device):
        z = T.tensor([0, 1, complex(math.inf, 0), complex(1, math.nan), complex(0, -math.inf)], dtype=T.cfloat)
        origin = T.zeros(2, dtype=T.cfloat, requires_grad=True)
        slopes = [T.autograd.grad(f(origin).real.sum(), origin) for f in (T.abs, T.angle, T.sgn)]
        return z.isnan(), z.isinf(), z.isfinite(), z.abs(), z.nan_to_num(), z[:3].exp().real, z[:2] ** 0, slopes

    compare(program)


VIEWS = {
    "real": lambda T, z: z.real,
    "imag of a slice": lambda T, z: z.T[1:].imag[:, ::2],
    "conj": lambda T, z: z.conj()[1],
    "imag of conj": lambda T, z: z.mH.imag,
    "as real": lambda T, z: T.view_as_real(z)[..., 1:, 0],
    "there and back": lambda T, z: T.view_as_complex(T.view_as_real(z)[1:]).diagonal(),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("is_shared", [False, True])
def test_views_share_their_storage(name, is_shared):
    def program(T, device):
        z = waves(T, device, 3, 4)
        array, view = z.numpy() if is_shared else None, VIEWS[name](T, z)
        z.mul_(1 + 2j)
        seen = view.clone()
        view.add_(3j if view.is_complex() else 3)
        return z, seen, view, array, view.stride(), view.storage_offset(), view.is_conj(), view.is_neg()

    compare(program)


@pytest.mark.parametrize("name", VIEWS)
def test_gradients_pass_through_writes_to_views(name):
    def program(T, device):
        leaf = waves(T, device, 3, 4, grad=True)
        z = leaf * 2
        VIEWS[name](T, z).mul_(3)
        return z, T.autograd.grad(z, leaf, waves(T, device, 3, 4, seed=1))

    compare(program)


def test_writes_to_parts_and_to_other_dtypes():
    def program(T, device):
        x, z = noise(T, device, 3, 4), waves(T, device, 2, 2)
        T.view_as_complex(x.view(3, 2, 2))[1] *= 1j
        x.view(T.complex64)[2, 0] = 5 - 1j
        z.imag = T.tensor([7.0, 8.0])
        z.view(T.float32)[0, 2] = 9
        z[[1], [0]] += 1j
        return x, z, z.view(T.int64), z.view(T.complex128).view(T.int16), z.real.as_strided((3,), (1,), 1)

    compare(program)


def test_second_gradients_and_tangents():
    def program(T, device):
        z, v = waves(T, device, 6, grad=True), waves(T, device, 6, seed=1)

        def loss(z):
            return (T.fft.irfft(z.sin() * z.conj()).square().sum() + z.abs().pow(3).sum() + z.angle().sum()).log()

        (slope,) = T.autograd.grad(loss(z), z, create_graph=True)
        mapped = T.vmap(T.func.grad(loss))(T.stack([z.detach(), v]))
        return T.autograd.grad(slope, z, v), T.func.jvp(loss, (z.detach(),), (v,)), mapped

    compare(program, rtol=1e-3, atol=1e-4)


def test_gradcheck_looks_at_both_parts():
    def program(T, device):
        z = waves(T, device, 2, dtype="complex128", grad=True)
        functions = [lambda z: z * z.conj() + z, lambda z: z.real + z.detach().imag, lambda z: z + 1j * z.detach().real]
        return [T.autograd.gradcheck(f, z, raise_exception=False) for f in functions]

    compare(program)


def test_autocast_widens_on_the_cpu():
    def program(T, device):
        with T.autocast("cpu"):
            x = T.ones(2, 2) @ T.ones(2, 2)
            return x.dtype, T.fft.rfft(x), T.polar(x, x), T.view_as_complex(x)

    compare(program)


def test_changing_numbers_and_sizes():
    def program(T, device):
        return [(waves(T, device, n, 3) * complex(n, 1 / n)).prod(0).cdouble().cfloat().tolist() for n in (2, 3, 5, 9)]

    compare(program)


def test_jit_and_checkpoint():
    def step(z):
        return (z.conj() * 2j).sin().abs().sum()

    z = waves(lazygrad, "cpu", 5, grad=True)
    want = lazygrad.autograd.grad(step(z), z)[0]
    kept = lazygrad.utils.checkpoint.checkpoint(step, z, use_reentrant=False)
    lazygrad.testing.assert_close(lazygrad.autograd.grad(kept, z)[0], want)
    traced = lazygrad.jit(step)
    for shift in range(3):
        lazygrad.testing.assert_close(traced(z.detach() + shift), step(z.detach() + shift))


@pytest.mark.parametrize(("writer", "reader"), [(lazygrad, lazygrad), (torch, lazygrad), (lazygrad, torch)])
def test_files(writer, reader):
    def state(T):
        z = waves(T, "cpu", 3, 4)
        return [z, z.T[1:], z.conj(), waves(T, "cpu", 2, dtype="complex128"), waves(T, "cpu", 5).imag]

    writer.save(state(writer), file := io.BytesIO())
    loaded = reader.load(io.BytesIO(file.getvalue()))
    assert_same(*((loaded, state(torch)) if reader is lazygrad else (state(lazygrad), loaded)), 0, 0)


def test_copies(tmp_path):
    z, want = (waves(T, "cpu", 3).conj() for T in (lazygrad, torch))
    lazygrad.save({"z": z}, tmp_path / "z.safetensors")
    for got in copy.deepcopy(z), pickle.loads(pickle.dumps(z)), lazygrad.load(tmp_path / "z.safetensors")["z"]:
        assert_same(got, want, 0, 0)
    assert_same(z.numpy(force=True), want.numpy(force=True), 0, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.9}), ("AdamW", {"amsgrad": True}), ("Adagrad", {"initial_accumulator_value": 0.5})]
    + [(name, {}) for name in ("RMSprop", "Adamax", "LBFGS")],
)
def test_optimizers(name, options):
    def program(T, device):
        z = T.nn.Parameter(waves(T, device, 7))
        optimizer = getattr(T.optim, name)([z], lr=0.05, **options, **({"max_iter": 3} if name == "LBFGS" else {}))

        def closure():
            optimizer.zero_grad()
            loss = (z * z - 1j).abs().square().sum()
            loss.backward()
            T.nn.utils.clip_grad_norm_([z], 20.0)
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return z

    compare(program, rtol=1e-3, atol=1e-4)


def test_random_parts_are_independent():
    lazygrad.manual_seed(0)
    for draw, mean, variance in (lazygrad.randn, 0, 1 / 2), (lazygrad.rand, 0.5, 1 / 12):
        parts = lazygrad.view_as_real(draw(40000, dtype=lazygrad.cfloat, device="cpu")).numpy()
        np.testing.assert_allclose(parts.mean(0), mean, atol=0.02)
        np.testing.assert_allclose(np.cov(parts.T), variance * np.eye(2), atol=0.03 * variance)


def test_joining_many_slices():
    def program(T, device):
        z = waves(T, device, 5, 3, grad=True)
        results = T.stack([z[i % 5] for i in range(12)]), T.cat([z[i % 4 :] for i in range(12)])
        return results, T.autograd.grad(sum(y.abs().sum() for y in results), z)

    compare(program)
