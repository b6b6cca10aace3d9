"""The hooks on classes are there only while a function is traced."""

import pytest

import lazygrad
from lazygrad.core.base import TensorBase
from lazygrad.core.tracer import Watched, current_tracer, is_tracing


def classes():
    return dict(vars(TensorBase)), dict(vars(Watched))


def test_a_trace_leaves_the_classes_as_they_were_even_if_it_raises():
    before, x = classes(), lazygrad.ones(2, device="cpu")
    assert lazygrad.jit(lambda x: (x + 1, is_tracing()))(x)[1]
    assert classes() == before
    with pytest.raises(RuntimeError, match="cannot be read"):
        lazygrad.jit(lambda x: x.tolist())(x)
    assert classes() == before and not is_tracing()


def test_without_a_trace_actions_just_run():
    seen = []
    current_tracer().repeat(seen.append, 3)
    current_tracer().give_up("nothing")
    assert seen == [3] and current_tracer().draw(lambda: [4]) == [4]
