"""What Hypothesis draws and shrinks: a program's choices, as plain data. Every sketch gives a program."""

from typing import NamedTuple

from hypothesis import strategies as st

from differential.formulas import NUMBERS, THEMES

LABELS = 6

# How often each kind of step is drawn, the simplest first. Most are where views, writes, fusion and caching meet.
_WEIGHTS = {"pointwise": 6, "view": 6, "reshape": 2, "write": 7, "reduction": 5, "copy": 2, "indexing": 2, "product": 2}
_WEIGHTS |= {
    "rounding": 3,
    "convolution": 1,
    "attention": 1,
    "input": 1,
    "gradient": 3,
    "second_gradient": 2,
    "backward": 2,
}
_WEIGHTS |= {"read": 2, "realize": 2, "keep": 2}
_WEIGHTS |= {"layout": 4, "storage": 2, "resize": 1, "import": 1, "export": 2, "array_write": 3}
_WEIGHTS |= {"bad_value": 3, "bad_write": 2, "transform": 5, "loop": 3}
_THEMES = ("small",) * 24 + ("long",) * 3 + ("matrices", "images", "heads")


class Step(NamedTuple):
    """It names operands by label and not by position, so it keeps its meaning when other steps are removed."""

    kind: str
    label: int  # of its result
    operand: int  # a label, or past them for the latest result
    details: int  # seeds the choice of a formula, and of what fills it


class Sketch(NamedTuple):
    theme: str
    details: int  # seeds the first tensor, and the choice of variables to hold
    is_odd: bool  # its data has NaNs, infinities, negative zeros and extreme integers
    tracks: bool  # its inputs may require gradients
    steps: list
    jitted: tuple | None  # how many steps come before the jitted function, and how many after it
    runs: list


def _repeated(weights):
    return st.sampled_from([name for name, weight in weights.items() for _ in range(weight)])


_DETAILS = st.binary(min_size=3, max_size=3).map(int.from_bytes)  # unlike integers, these are drawn evenly
_STEPS = st.builds(Step, _repeated(_WEIGHTS), st.integers(0, LABELS - 1), st.integers(0, 2 * LABELS), _DETAILS)


@st.composite
def _runs(draw, theme):
    """The second run makes plans general, the third meets those plans, and the last is a plain hit or a replay."""
    choices = dict(zip(("n0", "n1", "n2"), THEMES[theme].sizes, strict=True)) | dict.fromkeys(("c0", "c1"), NUMBERS)
    first = draw(st.fixed_dictionaries({name: st.sampled_from(values) for name, values in choices.items()}))
    changes = st.fixed_dictionaries({name: st.sampled_from(choices[name]) for name in first if draw(st.booleans())})
    second, third = first | draw(changes), first | draw(changes)
    return [first, second, third, draw(st.sampled_from((first, second, third)))]


@st.composite
def sketches(draw):
    theme = draw(st.sampled_from(_THEMES))
    least = draw(st.sampled_from((0, 0, 1) if THEMES[theme].layer else (0, 3, 4, 5, 6, 6, 9)))
    return Sketch(
        theme,
        draw(_DETAILS),
        draw(_repeated({False: 3, True: 1})),
        draw(_repeated({False: 3, True: 2})),
        draw(st.lists(_STEPS, min_size=least, max_size=least + 2)),
        draw(st.tuples(st.integers(0, 3), st.integers(0, 2))) if draw(_repeated({False: 2, True: 1})) else None,
        draw(_runs(theme)),
    )
