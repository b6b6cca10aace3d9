"""An operation traced once for many sizes, from which a new size gets its `TracedOp` without running the formula.

The formula runs on symbols (`graph/symbols.py`), so the guards say exactly for which sizes its graph holds. Sizes that
fail them, which include all for which the formula would raise, are traced as usual. A general operation is also
compared with usual traces before its first use.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import ref

from lazygrad.cache import BoundedCache
from lazygrad.engine.picking import Picker, picker
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.structure import Parts, split
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.graph import Graph, reachable
from lazygrad.graph.ops import Op
from lazygrad.graph.symbols import Arithmetic, NotGeneral, Replay
from lazygrad.graph.value import Value
from lazygrad.runtime.process import fork_safe_lock

MIN_EXAMPLES = 3  # traces of one structure, after which a formula is run on symbols
MAX_EXAMPLES, MAX_GENERAL_OPS = 16, 8  # of a generalizer
MAX_GENERALIZERS = 1024

Sizes: TypeAlias = list[int]  # of a call: the shapes of its tensors, and the integers among its static arguments

_lock = fork_safe_lock()  # held while symbols are in use, since a gradient adds to its operation's arithmetic
_without_graphs: set[ref[TracedOp]] = set()  # the instances whose graphs need a run of their formula


class Traced(NamedTuple):
    """What one run of a formula gives."""

    graph: Graph
    facts: Any  # whatever else its caller found, which has no sizes in it


class Example(NamedTuple):
    """A usual trace."""

    sizes: Sizes
    traced_op: TracedOp
    facts: Any


class _NodeForm(NamedTuple):
    node: Value  # with symbols
    operands: Picker  # from the nodes before it
    shape: Picker  # from the values
    constant: int | None  # the place of its number


class GeneralOp:
    """A graph with symbols for sizes and constants, and the arithmetic that gives those for a call."""

    def __init__(self, arithmetic: Arithmetic, traced: Traced, like: TracedOp) -> None:
        graph, self.facts = self.graph, _ = traced
        self.arithmetic = arithmetic
        self.name, self.device, self.changing, self.single = like.name, like.device, like.changing, like.single
        self.derived: dict[Hashable, GeneralOp | None] = {}  # such as its gradients

        def places(numbers: Sequence[Any]) -> Picker:
            return picker(list(map(arithmetic.place_of, numbers)))

        self._structure, sizes, constants = split(graph, (self.name, self.device, self.changing), self.single)
        self._sizes, self._constants = places(sizes), places(constants)
        self._results = [(places(x.shape), x.dtype) for x in graph.outputs]
        self._has_rules = any(x.op is Op.CUSTOM for x in graph.nodes)
        order = {x: n for n, x in enumerate(reachable([*graph.inputs, *graph.outputs]))}
        self._inputs, self._outputs = (picker([order[x] for x in ends]) for ends in (graph.inputs, graph.outputs))
        self._forms = [
            _NodeForm(
                x,
                picker([order[y] for y in x.inputs]),
                places(x.shape),
                arithmetic.place_of(x.attrs[0]) if x.op is Op.CONST else None,
            )
            for x in (() if self._has_rules else order)
        ]
        self._replay = Replay(arithmetic)

    @staticmethod
    def checked(arithmetic: Arithmetic, run: Callable[[], Traced], examples: Sequence[Example]) -> GeneralOp | None:
        """What `run` gives on symbols. None unless it covers an example, and agrees with all that it covers."""
        try:
            with _lock:
                general = GeneralOp(arithmetic, run(), examples[0].traced_op)
                verdicts = {general._agrees_with(x) for x in examples}
        except (NotGeneral, Exception):  # The usual trace has passed, so this only says that symbols do not suit it.
            return None
        return general if True in verdicts and False not in verdicts else None

    def _agrees_with(self, example: Example) -> bool | None:
        """None if the example fails the guards."""
        sizes, usual, facts = example
        if (own := self.instance(sizes, lambda: usual.graph)) is None:
            return None
        return self.facts == facts and _is_same(own.parts, usual.parts) and own.specs == usual.specs

    def instance(self, sizes: Sizes, retrace: Callable[[], Graph]) -> TracedOp | None:
        """The operation for these sizes, if they pass the guards. `retrace` runs the formula for them."""
        if (values := self._replay.values_for(sizes)) is None:
            return None
        parts = Parts(self._structure, self._sizes(values), tuple(self._constants(values)))
        specs = tuple([Spec.of(shape(values), dtype, self.device) for shape, dtype in self._results])
        instance = Instance(self, sizes, values, parts, specs, len(self.graph.inputs), retrace)
        traced_op = TracedOp(self.name, instance, self.device, self.changing, self.single)
        if self._has_rules:
            _without_graphs.add(ref(traced_op, _without_graphs.discard))
        return traced_op

    def graph_of(self, instance: Instance) -> Graph:
        if self._has_rules:  # which are closures over the symbols, and cannot be copied
            graph = instance.retrace()
            if not _is_same(split(graph, (self.name, self.device, self.changing), self.single), instance.parts):
                raise AssertionError(f"{self.name}: the formula reads something besides its arguments")
            return graph
        made: list[Value] = []
        for node, operands, shape, constant in self._forms:
            attrs = node.attrs if constant is None else (instance.values[constant],)
            made.append(Value(node.op, operands(made), attrs, tuple(shape(instance.values)), node.dtype, node.weak))
        return Graph(tuple(self._inputs(made)), tuple(self._outputs(made)))


class Instance(NamedTuple):
    """A general operation at some sizes: all that a `TracedOp` needs in place of a graph, and a way to get one."""

    general: GeneralOp
    sizes: Sizes
    values: list[Any]  # of the arithmetic
    parts: Parts
    specs: tuple[Spec, ...]
    input_count: int
    retrace: Callable[[], Graph]


def _is_same(a: Parts, b: Parts) -> bool:
    """Constants are compared as text, in which a NaN equals itself and the zeros differ."""
    return a.structure is b.structure and [*a.sizes] == [*b.sizes] and repr(a.constants) == repr(b.constants)


class Generalizer:
    """Collects the traces of one operation that differ only in their sizes, and makes general operations of them."""

    def __init__(self) -> None:
        self.general_ops: list[GeneralOp] = []  # newest first
        self._examples: deque[Example] = deque(maxlen=MAX_EXAMPLES)
        self._attempts = self._wait = 0  # Each attempt doubles the wait for the next, so futile ones cost little.

    def learn(self, example: Example, run: Callable[[Sequence[Any]], Traced]) -> None:
        """Note a usual trace. After several, call `run` with symbols for the sizes in which they differ."""
        alike = [x for x in self._examples.copy() if x.traced_op.structure is example.traced_op.structure]
        alike = [x for x in alike if x.sizes != example.sizes]
        self._examples.append(example)
        self._wait -= 1
        if self._wait > 0 or len(alike) + 1 < MIN_EXAMPLES:
            return
        self._attempts += 1
        self._wait = 1 << self._attempts
        arithmetic = Arithmetic(example.sizes)
        sizes = [
            arithmetic.symbol(place) if any(x.sizes[place] != size for x in alike) else arithmetic.guard(place)
            for place, size in enumerate(example.sizes)
        ]
        if (general := GeneralOp.checked(arithmetic, lambda: run(sizes), alike)) is not None:
            self.general_ops = [general, *self.general_ops[: MAX_GENERAL_OPS - 1]]


generalizers: BoundedCache[Hashable, Generalizer] = BoundedCache(MAX_GENERALIZERS)


def forget_general_ops() -> None:
    """Run the formulas that instances still need, and drop the rest. It comes before a change in what formulas read."""
    generalizers.clear()
    for reference in _without_graphs.copy():
        if (traced_op := reference()) is not None:
            _ = traced_op.graph
        _without_graphs.discard(reference)
