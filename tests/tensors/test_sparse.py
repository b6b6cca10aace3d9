"""Sparse tensors, their products and the sparse gradients of embeddings, beside PyTorch's."""

import copy
import gc
import pickle

import pytest
from oracle import compare, noise, raised

import lazygrad

pytestmark = pytest.mark.filterwarnings("ignore")
PLACES = [[2, 0, 2, 1, 0], [1, 3, 1, 0, 0]]


def coo(T, values=None, **options):
    return T.sparse_coo_tensor(PLACES, noise(T, None, 5) if values is None else values, (4, 5), **options)


def shown(x):
    return [shown(y) for y in x] if isinstance(x, list | tuple) else (str(x.layout).split(".")[1], x.to_dense())


def test_layouts_and_their_indices():
    def program(T, device):
        x = coo(T)
        tidy, csr, csc, rows = x.coalesce(), x.to_sparse_csr(), x.to_sparse_csc(), x.to_dense().to_sparse(1)
        parts = csr.crow_indices(), csr.col_indices(), csr.values(), csc.ccol_indices(), csc.row_indices()
        again = T.sparse_csr_tensor(parts[0].int(), parts[1].int(), parts[2])
        facts = x.is_sparse, csr.is_sparse, x.is_coalesced(), x._nnz(), tuple(x.shape), rows.dense_dim(), x.dtype
        copies = copy.deepcopy(x), pickle.loads(pickle.dumps(x)), csr.to_sparse_coo(), csr.t(), x.t(), again, x.double()
        errors = raised(x.indices), raised(x.crow_indices), raised(x.to_dense().coalesce)
        return tidy.indices(), tidy.values(), parts, again.col_indices(), rows.values(), facts, shown(copies), errors

    compare(program)


def test_arithmetic():
    def program(T, device):
        x, dense = coo(T), noise(T, device, 4, 5, seed=1)
        y, changed = dense.relu().to_sparse(), x.clone()
        changed.mul_(2).add_(y, alpha=3)
        results = x + y, x - y, x * y, x * dense, dense + x, 2 * x / 3, -x, x.abs(), x**2, dense.sparse_mask(y), changed
        sums = T.sparse.sum(x), T.sparse.sum(x, 0), x.sum(), T.sparse.softmax(x, 1), dense.clone().sub_(x)
        return shown(results), shown(sums)

    compare(program)


def test_products_and_their_gradients(device):
    def program(T, device):
        values, dense = noise(T, device, 5, grad=True), noise(T, device, 5, 3, grad=True, seed=1)
        y = T.sparse.mm(coo(T, values), dense)
        return y, T.autograd.grad(y.square().sum(), [values, dense])

    compare(program, device)


def test_other_products():
    def program(T, device):
        x, leaf, dense = coo(T), coo(T, requires_grad=True), noise(T, device, 5, 4, seed=1)
        csr, square = x.to_sparse_csr(), noise(T, device, 4, 4)
        T.sparse.mm(leaf, dense).square().sum().backward()
        reduced = [T.sparse.mm(csr, dense, how) for how in ("mean", "amax")]
        results = x @ dense, dense @ x, csr @ dense[:, 0], x @ x.t(), T.addmm(square, x, dense, beta=2, alpha=3)
        return shown([*results, *reduced, leaf.grad, T.sparse.sampled_addmm(csr, square, dense.T, beta=2)])

    compare(program)


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.1}), ("SparseAdam", {})]
)
def test_training_embeddings(name, options):
    def program(T, device):
        table = T.nn.Embedding.from_pretrained(noise(T, device, 7, 3), freeze=False, padding_idx=1, sparse=True)
        optimizer = getattr(T.optim, name)(table.parameters(), 0.1, **options)
        for step, rows in enumerate([[[0, 4], [4, 1]], [[2, 4], [6, 2]], [[0, 0], [5, 1]]]):
            optimizer.zero_grad(set_to_none=step != 1)
            bags = T.nn.functional.embedding_bag(T.tensor(rows), table.weight, sparse=True)
            (table(T.tensor(rows)).sin().sum() + bags.square().sum()).backward()
            table(T.tensor([3])).sum().backward()
            optimizer.step()
        gradient = table.double().weight.grad.coalesce()
        return table.weight.float(), gradient.indices(), gradient.values().float()

    compare(program)


def test_gradients_of_tied_tables_and_refusals():
    def program(T, device):
        weight, rows = noise(T, device, 4, 2, grad=True), T.tensor([1, 1, 3])
        weight.register_hook(lambda g: g * 2)

        def loss():
            return T.nn.functional.embedding(rows, weight, sparse=True).square().sum()

        alone, tied = T.autograd.grad(loss(), weight), T.autograd.grad(loss() + weight.sin().sum(), weight)
        loss().backward()
        return shown([alone, tied]), raised(T.optim.Adam([weight]).step) in ("RuntimeError", "NotImplementedError")

    compare(program)


def test_what_has_no_rule_raises():
    x, T = coo(lazygrad), lazygrad
    for call in (x.exp, x.numpy, lambda: T.cat([x, x]), lambda: T.ones(4, 5).copy_(x), lambda: T.nn.ReLU6()(x)):
        with pytest.raises(NotImplementedError, match="sparse"):
            call()
    with pytest.raises(NotImplementedError, match="sparse leaf"):
        coo(T, requires_grad=True) @ T.ones(5, 1)
    with pytest.raises(RuntimeError, match="outside"):
        T.sparse_coo_tensor([[3]], [1.0], (3,)).to_dense().tolist()


def test_calls_take_their_fast_path_again_once_no_sparse_tensor_is_left():
    gc.collect()
    before = lazygrad.Tensor.add.__code__
    assert (coo(lazygrad) * 2).is_sparse
    assert lazygrad.Tensor.add.__code__ is before
