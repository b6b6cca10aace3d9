"""Runs a program's text in lazygrad or in PyTorch, and notes what it reads."""

import contextlib
import functools
import re
from typing import NamedTuple

import numpy as np
import torch
from torch._C import _functorch

import lazygrad
from differential.composites import PlainNorms
from differential.inputs import HELPERS, Inputs, dtype_name, helper
from lazygrad.core import deferred_checks
from lazygrad.core.aliasing.twins import Twin
from lazygrad.core.layout.unknown import is_unknown
from lazygrad.engine import overlap, recorder
from lazygrad.engine.flush import segments
from lazygrad.engine.flush.executor import Executor
from lazygrad.engine.plans import layout
from lazygrad.schedule.fusion import activations
from lazygrad.schedule.rewrites import chunks, projections

_ABOUT_VALUES = re.compile(
    "out of (range|bounds|DATA bounds)|ZeroDivisionError|Class values|one_hot: a class", re.IGNORECASE
)
UNKNOWN = "unknown"  # stands for the strides that lazygrad refuses to tell
_NO_VALUES = np.zeros(0)
LOW_THRESHOLDS = (
    (overlap, "MIN_FORWARD_BYTES", 0),
    (segments, "MIN_CALLS", 4),
    (segments, "MIN_LOOP_CALLS", 4),
    (segments, "MIN_ITERATIONS", 3),
    (segments, "MIN_WEIGHT_READS", 3),
    (segments, "MIN_RAGGED_SIZES", 2),
    (segments, "CHANGING_COUNTS", 2),
    (segments, "MIN_SEGMENT_CALLS", 4),
    (layout, "SMALL_BYTES", 256),
    (chunks, "MIN_BYTES", 0),
    (chunks, "MIN_WIDENING", 0),
    (projections, "MIN_ROWS", 2),
    (activations, "MIN_BYTES", 0),
)


class Reading(NamedTuple):
    where: str
    facts: str  # which must be the same, such as a dtype and a shape
    values: np.ndarray = _NO_VALUES
    error: type | None = None  # lazygrad's may be a subclass of PyTorch's


class Attempt:
    """The result of a call that may have met a bad value, or else the error that it raised."""

    value = error = None

    def __call__(self):
        if self.error is not None:
            raise self.error
        return self.value


class Runner(Inputs):
    def __init__(self, T, device="cpu"):
        super().__init__(T, device)
        self.results, self.kept, self.has_raised, self.replayed = [], [], False, {}
        self.names = {"T": T, "F": T.nn.functional, "np": np}
        self.names |= {name: getattr(self, name) for name in HELPERS}

    def execute(self, source):
        """What the program read."""
        exec(compile(source, "<program>", "exec"), self.names)
        for run, arguments in enumerate(self.names["RUNS"]):
            self.run = run
            self.names["program"](**arguments)
        self.run = "after the last"
        self.read(*self.kept, *self.state.values())
        if not self.is_oracle:
            self.attempt(deferred_checks.raise_unseen)  # as its exit would
        self._note("an error in a value" if self.has_raised else "no error in a value")
        self.names.clear()
        return self.results

    # Errors in values

    @helper
    def attempt(self, function):
        """If it meets a bad value, the call or a read of its result must raise."""
        made = Attempt()
        try:
            made.value = function()
        except (IndexError, RuntimeError) as error:
            if not _ABOUT_VALUES.search(str(error)):
                raise
            made.error, self.has_raised = error.with_traceback(None), True
        return made

    @helper
    def at_once(self, function):
        """As `attempt`, where the host knows the values, so the call must raise."""
        made = self.attempt(function)
        self._note_error("a call", made)
        return made

    @helper
    def all_or_nothing(self, attempt, x, write):
        """A write that may meet a bad value. PyTorch stops part of the way, which is undone here."""
        with self.T.no_grad():
            before = x.clone() if self.is_oracle else None
            made = attempt(write)
            if made.error is not None and self.is_oracle:
                (x.data if attempt == self.at_once else x).copy_(before)  # only a deferred write counts in `_version`
        if made.error is None and not self.is_oracle:
            made = self.attempt(x.tolist)
            if made.error is None and (x._storage.is_state or x.requires_grad):
                return self._note(None)  # a parameter may stay readable, and the error then waits for the exit
        return self._note_error("a write", made)

    # Derivatives and transforms

    def _derivative(self, order, is_forward=False):
        """A block that computes a derivative of so many more orders."""
        return PlainNorms() if is_forward and self.is_oracle else contextlib.nullcontext()

    @helper
    def gradients(self, seed, y, inputs, create_graph=False, second=False):
        """`second` tells the bounds that `y` may have come from a derivative."""
        with self._derivative(1 + second):
            found = self.T.autograd.grad(y, inputs, self.new(seed, y.shape, y.dtype), True, create_graph)
            return [*map(self.copied_if_thin, found)]

    @helper
    def backward(self, seed, y, second=False):
        with self._derivative(1 + second):
            y.backward(self.new(seed, y.shape, y.dtype), retain_graph=True)

    @helper
    def vmap(self, function, in_dim=0, out_dim=0, chunk_size=None):
        """PyTorch expands a result that does not depend on the batch along the wrong axis, unless that is the first.

        And if the function reshapes an item in place, it reshapes the caller's tensor, batch axis and all.
        lazygrad refuses that, so both get views.
        """
        if not self.is_oracle:
            return self.T.func.vmap(
                lambda *items: function(*(x[...] for x in items)), in_dim, out_dim, chunk_size=chunk_size
            )
        placed = [out_dim]  # which PyTorch reads once the function has returned

        def call(*items):
            y = function(*(x[...] for x in items))
            placed[0] = out_dim if _functorch.maybe_get_level(y) == _functorch.current_level() else 0
            return [y]

        def mapped(*args):
            (y,) = self.T.func.vmap(call, in_dim, placed, chunk_size=chunk_size)(*args)
            if placed[0] == out_dim:
                return y
            return y.movedim(0, out_dim) if chunk_size is None else torch.cat([y.movedim(0, out_dim)], out_dim)

        return mapped

    def _directions(self, seed, tensors):
        return tuple(self.new(seed + place, x.shape, x.dtype) for place, x in enumerate(tensors))

    def _pair(self, y, tangent, apart):
        """PyTorch lets a Python number widen the tangent of a tensor with no dimensions, and not the tensor.

        It gives a tangent the strides of its tensor, except those that address nothing.
        """
        tangent = self.copied_if_thin(tangent)
        pair = [y, tangent.to(y.dtype) if self.is_oracle else tangent]
        return pair if apart else self.T.stack(pair)

    @helper
    def jvp(self, seed, function, apart=False):
        """A function that gives the result and its tangent, stacked unless they are wanted `apart`."""

        def call(*args):
            with self._derivative(1, is_forward=True):
                return self._pair(*self.T.func.jvp(function, args, self._directions(seed, args)), apart)

        return call

    @helper
    def dual(self, seed, function, apart=False):
        """As `jvp`, with dual tensors."""
        forward_ad = self.T.autograd.forward_ad

        def call(*args):
            with self._derivative(1, is_forward=True), forward_ad.dual_level():
                duals = map(forward_ad.make_dual, args, self._directions(seed, args))
                y, tangent = forward_ad.unpack_dual(function(*duals))
                return self._pair(y, self.T.zeros_like(y) if tangent is None else tangent, apart)

        return call

    @helper
    def vjp(self, seed, function):
        """A function that gives the gradient for the first argument."""

        def call(*args):
            with self._derivative(1):
                y, pull_back = self.T.func.vjp(function, *args)
                return self.copied_if_thin(pull_back(*self._directions(seed, [y]))[0])

        return call

    # Loops

    @helper
    def loop(self, function, x, turns, join, weight=None, is_ragged=False, reads=0):
        """The last state, and the results of all turns. Each turn clamps the state, so most values stay exact."""
        T, state, results = self.T, x.clone(), []
        for turn in range(turns):
            y = function(state[turn % len(state) :] if is_ragged else state)
            results.append(y)
            if reads and turn % reads == reads - 1:
                self.read(y)
            state = y.to(x.dtype) + turn if y.shape == x.shape else state + y.sum().clamp(-1, 1).to(x.dtype)
            state = (state if weight is None else state @ weight).clamp(0 if x.dtype is T.uint8 else -3, 3)
        if is_ragged:
            return state, T.cat([y.flatten() for y in results])
        if join != "write":
            return state, (T.stack if join == "stack" else T.cat)(results, -1)
        whole = y.new_zeros(turns, *y.shape)
        for turn, y in enumerate(results):
            whole[turn] = y
        return state, whole

    # The engine. `checking` undoes both.

    @helper
    def lower_thresholds(self):
        """So that a small program's loops and products are cut, and its temporaries are packed tightly."""
        for module, name, value in () if self.is_oracle else LOW_THRESHOLDS:
            setattr(module, name, value)

    @helper
    def forget_plans(self):
        """As in a new process, which finds them on disk."""
        if not self.is_oracle:
            recorder.executor = Executor(recorder.executor.plans.on_disk)

    # Running and reading

    @helper
    def jit(self, function):
        """A replay keeps the data that its trace made, so inside it every run makes that of the first."""
        if function.__code__ not in self.replayed:
            self.replayed[function.__code__] = function if self.is_oracle else lazygrad.jit(function)
        return functools.partial(self._as_first_run, self.replayed[function.__code__])

    def _as_first_run(self, function, *args):
        run, self.run = self.run, 0
        try:
            return function(*args)
        finally:
            self.run = run

    @helper
    def realize(self, *things):
        if not self.is_oracle:
            values = [x.value if isinstance(x, Attempt) else x for x in things]
            lazygrad.realize(*(x for x in values if isinstance(x, lazygrad.Tensor)))

    @helper
    def read(self, *things):
        """They are tensors, arrays or attempts."""
        self.realize(*things)
        for x in things:
            if not isinstance(x, Attempt):
                self._read(x)
            elif (made := self.attempt(lambda x=x: self._read(x()))).error is not None:
                self._note_error("a read", made)

    @helper
    def keep(self, *things):
        """They are read when all runs have ended."""
        self.kept += things

    @helper
    def layout(self, x):
        """A read compares strides too. This compares all that a program can ask."""
        if self._is_unknown(x) or (not self.is_oracle and type(x._storage) is Twin):
            return self._note(None)
        formats = {4: self.T.channels_last, 5: self.T.channels_last_3d}
        is_packed = x.ndim in formats and x.is_contiguous(memory_format=formats[x.ndim])
        place = f"strides {x.stride()} from {x.storage_offset()}"
        self._note(f"{place}, contiguous {x.is_contiguous()}, channels last {is_packed}")

    def _is_unknown(self, x):
        """Whether lazygrad raises at a question about its strides, or has only one element to give them for."""
        return not self.is_oracle and is_unknown(x)

    def _read(self, x):
        is_array = isinstance(x, np.ndarray)
        name, steps = dtype_name(x.dtype), x.strides if is_array else UNKNOWN if self._is_unknown(x) else x.stride()
        values = np.array(x if is_array else self._values(x), "float64" if "float" in name else "int64")
        facts = f"{name}{list(x.shape)} with strides {steps}"
        self._note(facts, self._observed(x, values.reshape(tuple(x.shape))))

    def _values(self, x):
        """A copy, since `numpy()` would share the memory from now on. Lists read a bfloat16 with no further kernel."""
        if self.is_oracle:
            return x.detach().to(torch.float64 if x.is_floating_point() else x.dtype, copy=True).numpy()
        with lazygrad.no_grad():
            return x.tolist() if x.dtype is lazygrad.bfloat16 else np.array(x, copy=True)

    def _observed(self, x, values):
        return values

    def _note(self, facts, values=_NO_VALUES, error=None):
        """Facts of None stand for any."""
        self.results.append(Reading(f"reading {len(self.results)}, in run {self.run}", facts, values, error))

    def _note_error(self, what, made):
        if made.error is None:
            return self._note(f"{what} that passes")
        return self._note(f"{what} that raises", error=type(made.error))
