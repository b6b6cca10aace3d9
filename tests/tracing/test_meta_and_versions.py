"""`jit` with tensors that have no data, and with version counters that a replay does not see."""

import pytest

import lazygrad


def test_a_function_of_meta_tensors_runs_as_plain_python():
    layer, x = lazygrad.nn.Linear(2, 3, device="meta"), lazygrad.ones(2, device="meta")
    calls = [(layer, [x]), (lambda: layer(x), []), (lambda: lazygrad.ones(3, device="meta") * 2, [])]
    for function, arguments in calls:
        jitted = lazygrad.jit(function)
        assert [(y.shape, y.is_meta) for y in (jitted(*arguments) for _ in range(3))] == [((3,), True)] * 3


def test_the_version_of_data_that_a_replay_writes_to_is_refused():
    data = lazygrad.zeros(2).data
    step = lazygrad.jit(lambda: data.add_(1).sum())
    assert [step().item() for _ in range(3)] == [2, 4, 6]
    with pytest.raises(NotImplementedError, match="_version"):
        _ = data._version
