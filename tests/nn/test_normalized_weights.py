"""Weight norm and spectral norm have PyTorch's state, results and gradients."""

import copy

import pytest
from oracle import compare, noise, raised
from weights import with_gradients


@pytest.mark.parametrize("name, settings", [("weight_norm", {}), ("weight_norm", {"dim": None}), ("spectral_norm", {})])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_applying_training_and_removing(name, settings):
    def program(T, device):
        apply, remove = getattr(T.nn.utils, name), getattr(T.nn.utils, f"remove_{name}")
        layer, x = apply(T.nn.ConvTranspose1d(2, 3, 2), **settings), noise(T, device, 1, 2, 4)
        layer.load_state_dict({key: noise(T, device, *p.shape, seed=1) for key, p in layer.state_dict().items()})
        trained = (
            copy.deepcopy(with_gradients(T, layer, layer(x) - layer(x * x))[1:]),
            copy.deepcopy(layer.state_dict()),
        )
        twice, evaluated = raised(lambda: apply(layer)), layer.eval()(x)
        return trained, twice, evaluated, remove(layer)(x), layer.state_dict(), raised(lambda: remove(layer))

    compare(program)


@pytest.mark.parametrize("is_parametrization", [False, True])
def test_the_spectral_norm_of_a_complex_weight(is_parametrization):
    def program(T, device):
        def numbers(*shape):
            return T.view_as_complex(noise(T, device, *shape, 2))

        apply = (T.nn.utils.parametrizations if is_parametrization else T.nn.utils).spectral_norm
        layer = apply(T.nn.Linear(3, 4, bias=False, dtype=T.complex64))
        layer.load_state_dict({key: numbers(*x.shape) for key, x in layer.state_dict().items()})
        y = T.view_as_real(layer(numbers(2, 3)))
        return y, T.view_as_real(*T.autograd.grad(y.sum(), [*layer.parameters()]))

    compare(program)
