"""What `pickle`, `deepcopy`, `map_location` and `vars` keep of a tensor."""

import copy
import io
import pickle

import pytest
from oracle import compare, noise

VIEWS = {"column": lambda x: x[:, 1], "expanded": lambda x: x[1].expand(2, 4), "corner": lambda x: x.T[1:, :2]}


@pytest.mark.parametrize("as_parameter", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_a_pickled_view_keeps_its_gaps_and_repeats(view, as_parameter):
    def program(T, device):
        x = VIEWS[view](noise(T, device, 3, 4))
        y = pickle.loads(pickle.dumps(T.nn.Parameter(x) if as_parameter else x))
        return y, y.stride(), y.storage_offset(), y.requires_grad, type(y).__name__

    compare(program)


def test_the_deep_copy_of_a_conjugate_stands_alone():
    def program(T, device):
        x = noise(T, device, 3, dtype="complex64")
        base, *others = copy.deepcopy([x, x.conj(), x.conj().imag, x.real])
        base.zero_()
        return others, [(y.is_conj(), y.is_neg()) for y in others]

    compare(program)


def test_load_uses_the_storage_that_map_location_returns():
    def program(T, device):
        T.save(noise(T, device, 2, 3).T, file := io.BytesIO())
        file.seek(0)
        x = T.load(file, map_location=lambda storage, location: T.arange(6.0).untyped_storage())
        return x, x.stride()

    compare(program)


@pytest.mark.parametrize("as_parameter", [False, True])
def test_vars_shows_only_own_attributes_after_a_mixin(as_parameter):
    def program(T, device):
        kind = type("Mixed", (type("Mixin", (), {}), T.nn.Parameter if as_parameter else T.Tensor), {})
        x = type("Further", (kind,), {})(T.ones(2))
        x.label = 1
        vars(x)["other"] = 2
        return sorted(vars(x)), x.other, (x + 1).tolist()

    compare(program)
