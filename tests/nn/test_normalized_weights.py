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
