"""The comparison is sharp: it notices the least change to an exact result, and a small one to a rounded result."""

import pytest

from differential.bounding import BoundingRunner
from differential.checking import Refused, check

NORM_GRADIENT = "gradients(0, F.layer_norm(x, [32], y[0, 0], z[0, 0], eps=1.0), [x], create_graph=True)[0]"


def program(expression, dtype="float32"):
    """`wrong` is true in lazygrad alone."""
    return f"""
        wrong = T.__name__ == "lazygrad"

        def program():
            x, y, z = (new(seed, [2, 40, 32], "{dtype}").requires_grad_() for seed in range(3))
            read({expression})

        RUNS = [{{}}]
    """


@pytest.mark.parametrize(
    "expression, dtype",
    [
        ("(x @ y.mT) * (1 + wrong * 2**-23)", "float32"),
        ("(x @ y.mT) * (1 + wrong * 2**-52)", "float64"),
        ("x * (0.0 if wrong else -0.0)", "float32"),
        ("x if wrong else (x + 2048) - 2048", "float16"),
        ("(x * T.inf).nan_to_num(0 if wrong else T.nan, T.inf, -T.inf).sum(0)", "float32"),
        ("x.long() * 2**60 + wrong", "float32"),
        ("x.softmax(-1) * (1 + wrong * 1e-4)", "float32"),
        ("(x.float() if wrong else x).exp().double()", "float64"),
        ("gradients(0, F.layer_norm(x, [32], y[0, 0], z[0, 0], eps=1.0), [x])[0] * (1 + wrong * 3e-4)", "float32"),
        ("T.mul(x.detach().exp(), 3, out=y.detach()) * (1 + wrong * 1e-4)", "float32"),
        (f"gradients(1, {NORM_GRADIENT}, [x], second=True)[0] * (1 + wrong * 0.02)", "float16"),
        ("F.scaled_dot_product_attention(x, y, z) * (1 + wrong * 0.02)", "float16"),
        ("gradients(0, F.scaled_dot_product_attention(x, y, z), [x])[0] * (1 + wrong * 0.1)", "float16"),
    ],
)
def test_a_small_difference_is_noticed(expression, dtype):
    with pytest.raises(AssertionError, match="elements differ"):
        check(program(expression, dtype))


def test_a_decision_that_rounding_could_turn_is_left_open_and_no_other():
    logarithms = "x.detach().abs().exp().log()"
    counts = check(program(f"({logarithms} > (1.5 if wrong else 2)).clone()[0].T"))
    assert counts["left open"] > 0
    with pytest.raises(AssertionError, match="elements differ"):
        check(program(f"({logarithms} > (1.5 if wrong else 2.5)).clone()[0].T"))


def test_a_bound_follows_a_value_into_out():
    counts = check(program("T.mul(x.detach().abs().exp().log(), 3, out=y.detach()) > (5.5 if wrong else 6)"))
    assert counts["left open"] > 0


def test_an_overflow_inside_the_gradient_of_attention_is_left_open():
    source = """
        def program():
            q, k, v = (new(seed, [1, 1, 130, 64], 'float16').requires_grad_() for seed in (11, 71, 32))
            y = F.scaled_dot_product_attention(q, k, v)
            y = y + y.sum(2, keepdim=True)
            [first] = gradients(10, y * y, [q], create_graph=True)
            read(*gradients(92, first, [q, k, v], second=True))

        RUNS = [{}] * 2
    """
    assert check(source)["left open"] > 0


def test_the_gradient_of_softmax_may_magnify_the_rounding_of_a_subnormal_probability():
    """The last one is 4.52 of float16's least steps, which PyTorch rounds to 4 along this axis."""
    source = """
        def program():
            x = T.tensor([[14.0] * 2, [12.0] * 2, [-1.0] * 2], dtype=T.float16, requires_grad=True)
            read(*gradients(0, x.softmax(0)[2] * 100, [x]))

        RUNS = [{}]
    """
    assert check(source)["left open"] == 0


def test_a_product_may_lose_every_small_term_that_follows_a_large_one():
    source = "def program(): read(T.tensor([[1.0] * 1000 + [2.0**24]] * 2) @ T.ones(1001, 2))\nRUNS = [{}]"
    center, error, _ = BoundingRunner().execute(source)[0].values
    assert (center - error <= 2**24).all() and (error < 2100).all()


def test_the_bounds_of_large_temporaries_are_dropped_and_no_others():
    runner = BoundingRunner()
    source = "def program():\n x = y = new(0, [1 << 17]).exp()\n for _ in range(20): x = x.sin()\n read(y)\nRUNS = [{}]"
    _, error, _ = runner.execute(source)[0].values
    assert (error > 0).all() and len(runner.bounds._memories) < 10


@pytest.mark.parametrize("shape", [[0], [2, 0]])
def test_the_bounds_follow_a_composite_over_an_empty_batch(shape):
    source = f"def program(): read(jvp(1, vmap(lambda u: u.var(0, correction=0), -1))(new(0, {shape})))\nRUNS = [{{}}]"
    assert BoundingRunner().execute(source)[0].values[0].shape == (2, 0)


def lines(*body):
    return "wrong = T.__name__ == 'lazygrad'\ndef program():\n    x = new(0, [4, 6])\n    {}\nRUNS = [{{}}]".format(
        "\n    ".join(body)
    )


BAD = "computed(misplaced(1, [2], 4, True))"
DIFFERENCES = {
    "a copy of an array": (
        "a = array(1, [5], 'int8')",
        "x = (T.tensor if wrong else T.from_numpy)(a)",
        "a += 1",
        "read(x)",
    ),
    "strides": ("read(x.T.contiguous() if wrong else x.T)",),
    "an offset": ("layout(x[1:].clone() if wrong else x[1:])",),
    "a bit of another dtype": ("y = x.exp()", "y[0] = 2", "read(y.view(T.int16)[0] + wrong)"),
    "a rounded value in an array": ("a = exportable(x.exp()).numpy()", "read(T.from_numpy(a) * (1 + wrong * 1e-4))"),
    "an array that was refilled": ("a = exportable(x.exp()).numpy()", "refill(1, a)", "read(a * (1 + wrong * 2**-22))"),
    "a late error": (f"at_once(lambda: x[{BAD}])",),
    "a lost error": (f"read(attempt(lambda: x[{BAD}.clamp(0, 3) if wrong else {BAD}]))",),
    "a lost error that nothing reads": (f"attempt(lambda: x[{BAD}.clamp(0, 3) if wrong else {BAD}])",),
    "a write that lands": (
        f"all_or_nothing(attempt, x, lambda: (x[0].fill_(9) if wrong else 0, x.index_fill_(0, {BAD}, 1)))",
        "read(x)",
    ),
    "a tangent": ("read(jvp(1, lambda u: (u + wrong * 1e-3 * (u - u.detach())).softmax(1))(x))",),
    "a batched gradient": ("read(vmap(vjp(1, lambda u: u.tanh() * (1 + wrong * 1e-3)), 1)(x))",),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_difference_in_sharing_strides_errors_or_transforms_is_noticed(name):
    with pytest.raises(AssertionError, match="PyTorch gives"):
        check(lines(*DIFFERENCES[name]))


def test_bounds_follow_memory_into_arrays_and_other_dtypes():
    nudged = "y = (x * 0.1).exp() * (1 + wrong * 2**-21)"
    counts = check(lines(nudged, "a = exportable(y).numpy()", "read(a.T, T.from_dlpack(a)[1:], y.view(T.int32))"))
    assert counts["within their bounds"] == 24 + 18 and counts["left open"] == 24


def test_only_an_empty_operand_excuses_a_refusal():
    with pytest.raises(Refused, match="floating point"):
        check(lines("x[:0].long().softmax(0)"))
    with pytest.raises(RuntimeError, match="floating point"):
        check(lines("(x.long() if wrong else x).softmax(0)"))
