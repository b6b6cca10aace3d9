"""Turns a sketch into a program. It grows by trial: a line stays if PyTorch accepts it in every run."""

import itertools
import math
import random
import re

import torch

from differential.checking import plain_pytorch
from differential.formulas import FAMILIES, POLES, THEMES, WORDS
from differential.program import Line, Program
from differential.running import MAX_ELEMENTS, Runner, dtype_name
from differential.sketches import LABELS, Step

ATTEMPTS = 6  # to fill a step
MAX_PRODUCT = 1 << 26  # multiplications
_FOR_FLOATS = re.compile("softmax|attention|_norm|entropy|gelu|silu|var|mean")
# In the third run alone. The same calls then meet other held values, and so other buffers that they may overwrite.
_ONCE = "if c2: "
_FRESH = re.compile("`(.*?)`")


def write(sketch):
    with plain_pytorch():
        return _Writer(sketch).program()


class _Unfit(Exception):
    """The lines of an attempt are not to be kept."""


_REFUSALS = (_Unfit, RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError, AssertionError, AttributeError)


def _overlaps_itself(x):
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


class _Writer:
    def __init__(self, sketch):
        self.sketch, self.theme, self.random = sketch, THEMES[sketch.theme], random.Random(sketch.details)
        self.lines, self.numbers, self.is_jitted = [], itertools.count(), False
        self.operands, self.labels, self.unread = [], {}, []
        self.attended = []  # PyTorch's fused attention, like ours, needs these unchanged. Its fallback does not.
        self.most = MAX_ELEMENTS if self.theme.layer else MAX_ELEMENTS // 4
        self.restart()

    def program(self):
        sketch, steps = self.sketch, list(self.sketch.steps)
        self.add(Step("input", 0, 0, sketch.details))
        if self.operands and self.random.random() < 0.4:
            self.lines.append(Line(f"{_ONCE}keep({self.operands[0]})", ("keep midway",)))
        if self.theme.layer:
            steps.insert(0, Step(self.theme.layer, 1, 0, sketch.details))
        if self.theme.layer or sketch.tracks:
            steps.append(Step("second_gradient" if sketch.details % 4 == 3 else "gradient", 0, LABELS, sketch.details))
        start, end = (sketch.jitted[0], len(steps) - sketch.jitted[1]) if sketch.jitted else (0, 0)
        for place, step in enumerate(steps):
            if self.is_jitted != (start <= place < end):
                self.cross_border()
            self.add(step)
        self.is_jitted, self.random = False, random.Random(sketch.details)
        last = self.unread + [x for x in self.operands if x not in self.unread and self.random.random() < 0.15]
        together = self.random.choice((0, 0, 1))
        self.lines += [Line(f"read({', '.join(names)})", ()) for names in (last[:together], last[together:]) if names]
        held = frozenset(x for x in self.operands if self.random.random() < 0.15)
        return Program(tuple(self.lines), tuple(run | {"c2": int(n == 2)} for n, run in enumerate(sketch.runs)), held)

    def restart(self):
        runs = [run for place, run in enumerate(self.sketch.runs) if run not in self.sketch.runs[:place]]
        self.trials = [Runner(torch).names | run | {"c2": 0} for run in runs]
        for line in self.lines:
            self.execute(line.text)

    def execute(self, text):
        code = compile(text, "<trial>", "exec")
        for names in self.trials:
            exec(code, names)

    def values(self, name):
        return [names[name] for names in self.trials]

    def sharing(self, name):
        """The variables with the same storage in some run, the oldest first."""
        storages = [x.untyped_storage() for x in self.values(name)]
        defined = dict.fromkeys(re.findall(r"\bv\d+\b", " ".join(line.text for line in self.lines)))
        return [
            y for y in defined if any(a.untyped_storage() is b for a, b in zip(self.values(y), storages, strict=True))
        ]

    def cross_border(self):
        """Gradients do not pass into or out of a jitted function."""
        inside = " ".join(line.text.partition(" = ")[0] for line in self.lines if line.is_jitted)
        tracked = [x for x in self.operands if any(y.requires_grad for y in self.values(x))]
        gone = [x for x in tracked if x in re.findall(r"v\d+", inside) or not all(y.is_leaf for y in self.values(x))]
        self.operands, self.is_jitted = [x for x in self.operands if x not in gone], not self.is_jitted

    def add(self, step):
        self.random = random.Random(step.details)
        kind = step.kind if self.operands else "input"
        for attempt in range(ATTEMPTS):
            x = self.labels.get(step.operand)
            if x not in self.operands:
                x = self.operands[-1] if self.operands else None
            if attempt >= ATTEMPTS // 2 and self.operands:
                x = self.random.choice(self.operands)
            self.draft, self.defined, self.has_written, unread = [], [], False, list(self.unread)
            try:
                self.add_formula(kind, x) if kind in FAMILIES else getattr(self, f"add_{kind}")(x)
            except _REFUSALS:
                self.unread = unread
                if self.has_written:
                    self.restart()
                continue
            self.lines += self.draft
            self.operands += self.defined
            self.labels[step.label] = self.defined[-1] if self.defined else x
            return

    def emit(self, text, *features):
        self.execute(text)
        self.draft.append(Line(text, features, self.is_jitted))

    def define(self, expression, *features, count=None):
        names = [f"v{next(self.numbers)}" for _ in range(count or 1)]
        self.emit(f"{names[0] if count is None else '[' + ', '.join(names) + ']'} = {expression}", *features)
        if any(x.numel() > self.most or x.ndim > 5 for name in names for x in self.values(name)):
            raise _Unfit
        self.draft[-1] = self.draft[-1]._replace(features=(*features, dtype_name(self.values(names[0])[0].dtype)))
        self.defined += names
        return names

    def seed(self):
        return self.random.randrange(100)

    def fresh(self, sizes, dtype, maker="new"):
        is_odd = self.sketch.is_odd and self.random.random() < 0.6
        tracks = (self.sketch.tracks or self.theme.layer) and "float" in dtype and self.random.random() < 0.8
        text = (
            f"{maker}({self.seed()}, [{sizes}], '{dtype}'{', odd=True' * is_odd}){'.requires_grad_()' * bool(tracks)}"
        )
        return self.define(text, *["odd values"] * is_odd, *["state across runs"] * (maker != "new"))[0]

    def add_input(self, x):
        dtypes = [name for name in self.theme.dtypes if "float" in name or self.lines or not self.sketch.tracks]
        maker = "lasting" if not self.lines and self.random.random() < 0.25 else "new"
        name = self.fresh(self.random.choice(self.theme.shapes), self.random.choice(dtypes), maker)
        self.unread += [name] * (not self.lines)

    def add_formula(self, kind, x):
        formulas = FAMILIES[kind] + POLES * (kind == "rounding" and self.sketch.is_odd)
        formula, value = self.random.choice(formulas), self.values(x)[0]
        if _FOR_FLOATS.search(formula) and not all(a.is_floating_point() for a in self.values(x)):
            raise _Unfit  # PyTorch lets integers through if there are none
        y = self.partner(x, kind) if "{y}" in formula else x
        if kind in ("product", "attention") and "{y}" in formula:
            self.check_cost(x, y)
        if "scaled_dot_product" in formula:
            self.check_batch(x, y, "enable_gqa" in formula)
        axes = self.random.sample(range(value.ndim), value.ndim) or [0]
        words = {name: self.random.choice(choices) for name, choices in WORDS.items()}
        words |= {"x": x, "y": y, "d": axes[0], "e": axes[-1], "s": self.seed()}
        words["axes"] = sorted(axes[: self.random.randint(1, len(axes))])
        words["n"] = self.random.choice(("n0", "n1") if self.sketch.theme == "long" else ("n0", "n1", "n2", "n2"))
        text = _FRESH.sub(lambda match: self.fresh(match[1], dtype_name(value.dtype)), formula.format(**words))
        if "scaled_dot_product" in formula and "{y}" not in formula:
            self.check_scores(x, self.defined[0])
        if "@" in formula and value.dtype is torch.bool:
            raise _Unfit  # PyTorch has no product of bools either, but lets an empty one through
        if kind == "write":
            return self.add_write(text, x)
        features = ["view of a view"] * (kind in ("view", "reshape") and value._is_view())
        # PyTorch keeps an operand's layout for a computed tensor, which we call contiguous.
        is_unsure = kind == "reshape" and not all(root.is_contiguous() for root in self.values(self.sharing(x)[0]))
        (name,) = self.define(text + ".clone()" * is_unsure, kind, *features)
        if kind in ("product", "attention", "convolution"):
            self.check_not_degenerate(x, name, kind)
        if "scaled_dot_product" in text:
            self.attended += re.findall(r"\bv\d+\b", text)
        used = [x for x in re.findall(r"\bv\d+\b", text) if kind not in ("view", "reshape")]
        self.unread = [x for x in self.unread if x not in used] + [name]

    def check_cost(self, x, y):
        """A product can pair a long axis with itself, which takes gigabytes."""
        for a, b in zip(self.values(x), self.values(y), strict=True):
            rows, longest = math.prod(a.shape[:-1]), max((1, *a.shape[-2:], *b.shape[-2:]))
            if rows * longest > 4 * MAX_ELEMENTS or a.numel() * longest > MAX_PRODUCT:
                raise _Unfit

    def check_scores(self, query, key):
        """A query can have many rows and few elements. The bounds on millions of scores take minutes."""
        for q, k in zip(self.values(query), self.values(key), strict=True):
            if math.prod(q.shape[:-1]) * k.shape[-2] > 4 * MAX_ELEMENTS:
                raise _Unfit

    def check_batch(self, query, key, needs_heads):
        """Where an operand of attention is empty, PyTorch neither broadcasts the query's batch nor looks for heads."""
        for q, k in zip(self.values(query), self.values(key), strict=True):
            if needs_heads and q.ndim < 3:
                raise _Unfit
            if not (q.numel() and k.numel()) and torch.broadcast_shapes(q.shape[:-2], k.shape[:-2]) != q.shape[:-2]:
                raise _Unfit

    def check_not_degenerate(self, x, result, kind):
        """PyTorch skips its checks where there are no elements, and drops the channels of an image that has none."""
        pairs = list(zip(self.values(x), self.values(result), strict=True))
        if not any(a.numel() and b.numel() for a, b in pairs):
            raise _Unfit
        if kind == "convolution" and any(0 in a.shape[-3:] + b.shape[-3:] for a, b in pairs):
            raise _Unfit

    def partner(self, x, kind):
        """A variable that broadcasts with `x`, if the product of the two is not huge."""
        others = self.random.sample(self.operands, len(self.operands))
        if kind in ("product", "attention"):  # PyTorch forgets to check the dtypes of some trivial products
            others = [
                y for y in others if all(a.dtype is b.dtype for a, b in zip(*map(self.values, (x, y)), strict=True))
            ]
        for y in (y for y in others if y != x or self.random.random() < 0.3):
            pairs = [(a.shape[::-1], b.shape[::-1]) for a, b in zip(self.values(x), self.values(y), strict=True)]
            sizes = [list(itertools.zip_longest(a, b, fillvalue=1)) for a, b in pairs]
            fits = all(a == b or 1 in (a, b) for run in sizes for a, b in run) or kind == "product"
            if fits and all(math.prod(map(max, run)) <= self.most for run in sizes):
                # PyTorch leaves a write undefined if it overlaps what it reads.
                return self.define(f"{y}.clone()")[0] if kind == "write" and y in self.sharing(x) else y
        return self.fresh(f"*{x}.shape", dtype_name(self.values(x)[0].dtype))

    def add_write(self, text, x):
        aliases = self.sharing(x)
        if any(map(_overlaps_itself, self.values(x))) or not set(aliases).isdisjoint(self.attended):
            raise _Unfit
        is_parameter = any(y.requires_grad and y.is_leaf for y in self.values(aliases[0]))
        if is_parameter and re.search("transpose_|unsqueeze_", text):
            raise _Unfit  # PyTorch goes on giving it gradients of its old shape
        self.has_written = True
        self.emit("with T.no_grad(): " * is_parameter + text, "write", *["write through an alias"] * (len(aliases) > 1))
        for y in itertools.chain(*map(self.values, aliases)):
            _ = y.grad_fn  # PyTorch raises here if the write has spoiled a result of `chunk`
        seen_through = self.random.choice(aliases)
        self.unread += [seen_through] * (seen_through not in self.unread)

    def tracked(self, x):
        """`x`, or else the latest value that has a history."""
        for name in [x, *reversed(self.operands)]:
            if all(y.grad_fn for y in self.values(name)):
                return name
        raise _Unfit

    def add_gradient(self, x):
        self.differentiate(self.tracked(x), "gradient")

    def add_second_gradient(self, x):
        if self.sketch.is_odd:  # whether an infinite term meets a zero then depends on how a gradient is written
            return self.add_gradient(x)
        (y,) = self.define("{0} * {0}".format(self.tracked(x))) if self.random.random() < 0.5 else [self.tracked(x)]
        first = self.differentiate(y, "gradient", ", create_graph=True")
        curved = [x for x in first if all(y.grad_fn for y in self.values(x))]
        for x in (x for x in first if x not in curved):
            self.emit(f"{x} = {x}.detach()")  # it is not defined whether a gradient that is flat has a history
        if curved:
            self.differentiate(self.random.choice(curved), "second gradient")

    def has_gradient_graph(self):
        return any("create_graph" in line.text for line in self.lines + self.draft)

    def differentiate(self, y, feature, options=""):
        candidates = [x for x in self.operands if x != y and self.is_ancestor(x, y)]
        if self.has_gradient_graph():
            options += ", second=True"
            # It is not defined whether a gradient is a function of an operation's result, or only of its operands.
            candidates = [x for x in candidates if self.values(x)[0].is_leaf]
        inputs = [x for x in candidates if self.random.random() < (0.85 if self.values(x)[0].is_leaf else 0.15)][:4]
        if not inputs:
            raise _Unfit
        names = self.define(
            f"gradients({self.seed()}, {y}, [{', '.join(inputs)}]{options})", feature, count=len(inputs)
        )
        self.unread = [x for x in self.unread if x != y or self.random.random() < 0.5] + names
        return names

    def is_ancestor(self, x, y):
        x, y = self.values(x)[0], self.values(y)[0]
        nodes, seen = [y.grad_fn], set()
        for node in nodes:
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [source for source, _ in node.next_functions]
        return x.grad_fn in seen or any(getattr(node, "variable", None) is x for node in seen)

    def add_backward(self, x):
        if self.has_gradient_graph():
            raise _Unfit
        y = self.tracked(x)
        leaves = [x for x in self.operands if self.values(x)[0].is_leaf and self.is_ancestor(x, y)]
        self.has_written = True
        self.emit(f"backward({self.seed()}, {y})", "backward")
        self.unread += self.define(f"{self.random.choice(leaves)}.grad.clone()")

    def add_read(self, x, function="read"):
        if self.is_jitted:
            raise _Unfit
        names = dict.fromkeys([x, self.random.choice([x, *self.operands])])
        sometimes = self.random.choice(("", "if c0 > 1: ", _ONCE))
        self.draft.append(Line(f"{sometimes}{function}({', '.join(names)})", (f"{function} midway",)))

    def add_realize(self, x):
        self.add_read(x, "realize")

    def add_keep(self, x):
        self.add_read(x, "keep")
