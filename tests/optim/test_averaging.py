"""Running averages of a model's weights."""

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


@slow
@pytest.mark.parametrize("exponential", [False, True])
def test_averaged_model(exponential):
    def program(T, device):
        swa, model = T.optim.swa_utils, T.nn.BatchNorm1d(2)
        averaged = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.7) if exponential else None)
        for step in range(3):
            model.weight.data += noise(T, device, 2, seed=step)
            averaged.update_parameters(model)
        swa.update_bn([noise(T, device, 4, 2, seed=seed) for seed in range(2)], averaged)
        return averaged.state_dict()

    compare(program)


def test_a_moving_average_in_half_precision():
    def program(T, device):
        mean, new = T.linspace(1, 2, 6).bfloat16(), T.linspace(1.1, 2.9, 6).bfloat16()
        T.optim.swa_utils.get_ema_multi_avg_fn(0.99)([mean], [new], 1)
        return mean.tolist()

    compare(program, rtol=0, atol=0)


def test_a_function_for_lists_gets_one_dtype_at_a_time():
    def program(T, device):
        model, lengths = T.nn.BatchNorm1d(2), []
        averaged = T.optim.swa_utils.AveragedModel(model, None, None, lambda x, *_: lengths.append(len(x)), True)
        for _ in range(2):
            averaged.update_parameters(model)
        return sorted(lengths)

    compare(program)


def test_update_bn_leaves_a_model_without_batch_norms_alone():
    def program(T, device):
        model = T.nn.Sequential(T.nn.Dropout().eval())
        T.optim.swa_utils.update_bn([], model)
        return model.training, model[0].training

    compare(program)
