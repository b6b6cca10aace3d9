"""Turns a sketch into a program."""

import itertools
import math
import random
import re

import torch

from differential import arrays, bad_values, derivatives, loops, transforms
from differential.checking import plain_pytorch
from differential.formulas import FAMILIES, POLES, THEMES, WORDS
from differential.inputs import MAX_ELEMENTS, dtype_name
from differential.program import Line, Program
from differential.sketches import LABELS, Step
from differential.trials import REFUSALS, Trials, Unfit, Unrepeatable, named_in, overlaps_itself, share_elements

ATTEMPTS = 6  # to fill a step
MAX_PRODUCT = 1 << 26  # multiplications
# In the third run alone. The same calls then meet other held values, and so other buffers that they may overwrite.
_ONCE = "if c2: "
_FRESH = re.compile("`(.*?)`")
_MAY_ALIAS = ("view", "reshape", "layout", "storage")
# The features of lines whose gradient may read their tensors.
_MAY_SAVE = {*FAMILIES, "gradient", "second gradient", "transform", "loop", "attempt"} - {*_MAY_ALIAS}
_HIDES_WRITES = re.compile(r"\.data\b|exportable|\ba\d+\b")  # from the version counter of another tensor
_STEPS = {
    "import": arrays.add_import,
    "export": arrays.add_export,
    "array_write": arrays.add_array_write,
    "bad_value": bad_values.add_bad_value,
    "bad_write": bad_values.add_bad_write,
    "gradient": derivatives.add_gradient,
    "second_gradient": derivatives.add_second_gradient,
    "backward": derivatives.add_backward,
    "transform": transforms.add_transform,
    "loop": loops.add_loop,
}


def write(sketch):
    try:
        with plain_pytorch():
            return Writer(sketch).program()
    except Unrepeatable:
        return write(sketch._replace(details=sketch.details + 1, steps=sketch.steps[:-1]))


class Writer(Trials):
    def __init__(self, sketch):
        self.sketch, self.theme, self.is_odd = sketch, THEMES[sketch.theme], sketch.is_odd
        self.has_loop, self.all_runs = any(step.kind == "loop" for step in sketch.steps), sketch.runs
        if self.has_loop:
            turns = loops.TURNS[sketch.details % len(loops.TURNS)]
            self.all_runs = [run | {"c4": count} for run, count in zip(sketch.runs, turns, strict=False)]
        super().__init__(self.all_runs, sketch.details, MAX_ELEMENTS if self.theme.layer else MAX_ELEMENTS // 4)
        self.operands, self.arrays, self.doubtful = [], [], []  # the tensors, arrays and attempts that steps may use
        self.labels, self.unread, self.is_in_function = {}, [], False

    def program(self):
        sketch, steps = self.sketch, list(self.sketch.steps)
        self.add(Step("input", 0, 0, sketch.details))
        if self.operands and self.random.random() < 0.4:
            self.lines.append(Line(f"{_ONCE}keep({self.operands[0]})", ("keep midway",)))
        if self.theme.layer:
            steps.insert(0, Step("transform" if sketch.details % 5 == 4 else self.theme.layer, 1, 0, sketch.details))
        if self.theme.layer or sketch.tracks:
            steps.append(Step("second_gradient" if sketch.details % 4 == 3 else "gradient", 0, LABELS, sketch.details))
        start, end = (sketch.jitted[0], len(steps) - sketch.jitted[1]) if sketch.jitted else (0, 0)
        for place, step in enumerate(steps):
            if self.is_jitted != (start <= place < end):
                self.cross_border()
            self.add(step)
        self.is_jitted, self.random = False, random.Random(sketch.details)
        others = [x for x in self.operands + self.arrays if x not in self.unread and self.random.random() < 0.15]
        last, together = self.unread + others, self.random.choice((0, 0, 1))
        self.lines += [Line(f"read({', '.join(names)})", ()) for names in (last[:together], last[together:]) if names]
        held = frozenset(x for x in self.operands + self.arrays if self.random.random() < 0.15)
        are_bad = self.random.choice(((0, 0, 1, 0), (1, 0, 0, 1), (0, 1, 0, 1), (0, 0, 0, 1), (1, 1, 1, 0)))
        runs = [run | {"c2": int(n == 2), "c3": are_bad[n], "c5": 0} for n, run in enumerate(self.all_runs)]
        if self.random.random() < (0.85 if self.has_loop else 0.3):
            self.lines.insert(0, Line("lower_thresholds()", ("low thresholds",)))
        if self.random.random() < 0.25:
            self.lines.insert(0, Line("if c5: forget_plans()", ("restart",)))
            runs += [runs[0] | {"c5": 1}, *runs[1:2]]
        return Program(tuple(self.lines), tuple(runs), held)

    def cross_border(self):
        """Gradients do not pass into or out of a jitted function."""
        inside = " ".join(line.text.rpartition(" = ")[0] for line in self.lines if line.is_jitted)
        tracked = [x for x in self.operands if self.is_tracked(x)]
        gone = [x for x in tracked if x in re.findall(r"v\d+", inside) or not self.is_leaf(x)]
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
            if self.try_step(kind, x):
                tensors = [name for name in self.defined if name.startswith("v")]
                self.labels[step.label] = result = tensors[-1] if tensors else x
                if kind in ("layout", "storage", "resize"):
                    self.show_aliases(x, result)
                elif kind in ("import", "export") and self.random.random() < 0.4:
                    self.try_step("write", result)
                return

    def try_step(self, kind, x):
        self.defined, self.has_written, unread = [], False, list(self.unread)
        try:
            if kind in FAMILIES:
                self.add_formula(kind, x)
            else:
                _STEPS[kind](self, x) if kind in _STEPS else getattr(self, f"add_{kind}")(x)
        except REFUSALS:
            self.draft, self.unread = [], unread
            if self.has_written:
                self.restart()
            return False
        self.lines, self.draft = self.lines + self.draft, []
        for letter, names in (("v", self.operands), ("a", self.arrays), ("d", self.doubtful)):
            names += [name for name in self.defined if name.startswith(letter)]
        return True

    def show_aliases(self, source, result):
        """Write to one of the two, and read both."""
        self.try_step("strides", result)
        if any(self.try_step("write", self.random.choice((source, result))) for _ in range(2)):
            self.read_later(source, result)

    def read_later(self, *names):
        self.unread += [name for name in dict.fromkeys(names) if name not in self.unread]

    def dtype(self, x):
        return dtype_name(self.values(x)[0].dtype)

    def tracking(self, dtype):
        """What follows the expression of a new tensor. A transform does not let its function make a leaf."""
        tracks = (self.sketch.tracks or self.theme.layer) and "float" in dtype and self.random.random() < 0.8
        return ".requires_grad_()" * bool(tracks and not self.is_in_function)

    def fresh(self, sizes, dtype, maker="new"):
        is_odd = self.sketch.is_odd and self.random.random() < 0.6
        text = f"{maker}({self.seed()}, [{sizes}], '{dtype}'{', odd=True' * is_odd}){self.tracking(dtype)}"
        return self.define(text, *["odd values"] * is_odd, *["state across runs"] * (maker != "new"))[0]

    def add_input(self, x):
        dtypes = [name for name in self.theme.dtypes if "float" in name or self.lines or not self.sketch.tracks]
        sizes, dtype = self.random.choice(self.theme.shapes), self.random.choice(dtypes)
        if self.random.random() < 0.15:
            return arrays.add_import(self, x, sizes, dtype)
        name = self.fresh(sizes, dtype, "lasting" if not self.lines and self.random.random() < 0.25 else "new")
        self.unread += [name] * (not self.lines)

    def fill(self, formula, of=None, **given):
        """The text of a formula. Its axes are those of the tensor `of`, which is {x} unless that is a stand-in."""
        of = of or given.get("x")
        rank = self.values(of)[0].ndim if of else 0
        axes = self.random.sample(range(rank), rank) or [0]
        words = {name: self.random.choice(choices) for name, choices in WORDS.items()}
        words |= {"d": axes[0], "e": axes[-1], "s": self.seed()}
        words["axes"] = sorted(axes[: self.random.randint(1, len(axes))])
        words["n"] = self.random.choice(("n0", "n1") if self.sketch.theme == "long" else ("n0", "n1", "n2", "n2"))
        return _FRESH.sub(lambda match: self.fresh(match[1], self.dtype(of)), formula.format(**words | given))

    def add_formula(self, kind, x):
        formula = self.random.choice(FAMILIES[kind] + POLES * (kind == "rounding" and self.sketch.is_odd))
        y = self.partner(x, kind, formula) if "{y}" in formula else x
        if kind in ("product", "attention") and "{y}" in formula:
            self.check_cost(x, y)
        if kind == "storage" and "view(" in formula:
            self.check_reinterpretable(x)
        text = self.fill(formula, x=x, y=y)
        if kind in ("write", "resize"):
            return self.write(text, x, kind)
        if "scaled_dot_product" in formula:
            self.check_scores(x, named_in(text)[1] if "{y}" not in formula else y)
            if not all(query.numel() and 1 not in query.shape for query in self.values(x)):
                text = f"row_major({text})"  # the strides that address nothing depend on PyTorch's formula
        features = ["view of a view"] * (kind in ("view", "reshape") and self.values(x)[0]._is_view())
        features += [name for name in ("as_strided", "memory_format") if name in formula]
        features += ["view(dtype)"] * (kind == "storage" and "view(" in formula)
        (name,) = self.define(text, kind, *features)
        self.is_odd |= "view(dtype)" in features and "float" in self.dtype(name)
        used = named_in(text) if kind not in _MAY_ALIAS else []
        self.unread = [x for x in self.unread if x not in used] + [name]

    def check_reinterpretable(self, x):
        """A write could give a bool other bits than 0 or 1. Any bits may be a NaN, which second gradients lack."""
        if any(value.dtype is torch.bool for value in self.values(x)) or derivatives.has_graph(self):
            raise Unfit

    def check_cost(self, x, y):
        """A product can pair a long axis with itself, which takes gigabytes."""
        for a, b in zip(self.values(x), self.values(y), strict=True):
            rows, longest = math.prod(a.shape[:-1]), max((1, *a.shape[-2:], *b.shape[-2:]))
            if rows * longest * self.batch > 4 * MAX_ELEMENTS or a.numel() * longest * self.batch > MAX_PRODUCT:
                raise Unfit

    def check_scores(self, query, key):
        """A query can have many rows and few elements. The bounds on millions of scores take minutes."""
        for q, k in zip(self.values(query), self.values(key), strict=True):
            if math.prod(q.shape[:-1]) * k.shape[-2] * self.batch > 4 * MAX_ELEMENTS:
                raise Unfit

    def partner(self, x, kind, formula):
        """A variable that broadcasts with `x`, if the product of the two is not huge."""
        others = self.random.sample(self.operands, len(self.operands))
        for y in (y for y in others if y != x or self.random.random() < 0.3):
            pairs = [(a.shape[::-1], b.shape[::-1]) for a, b in zip(self.values(x), self.values(y), strict=True)]
            sizes = [list(itertools.zip_longest(a, b, fillvalue=1)) for a, b in pairs]
            fits = all(a == b or 1 in (a, b) for run in sizes for a, b in run) or kind == "product"
            if fits and all(math.prod(map(max, run)) <= self.most for run in sizes):
                # PyTorch leaves a write undefined if it overlaps a part of what it reads. Its tangent of `x.mul_(x)`
                # reads `x` after the write.
                may_overlap = kind == "write" and (y != x or (self.is_in_function and "mul_" in formula))
                overlaps = may_overlap and any(map(share_elements, self.values(x), self.values(y)))
                return self.define(f"{y}.clone()")[0] if overlaps else y
        return self.fresh(f"*{x}.shape", self.dtype(x))

    def check_unseen_write(self, aliases):
        """After a write that no version counter sees, PyTorch's gradient reads the new values of what it saved.

        lazygrad's reads the old ones after `.data`, and for most operations raises after an array.
        """
        for line in self.lines + self.draft:
            names = named_in(line.text) if _MAY_SAVE.intersection(line.features) else []
            if any(map(self.is_tracked, names)) and not set(names).isdisjoint(aliases):
                raise Unfit

    def check_writable(self, x):
        """It gives the tensors and arrays that may see the write."""
        aliases = self.sharing(x)
        if any(map(overlaps_itself, self.values(x))):
            raise Unfit  # PyTorch leaves such a write undefined
        if any(_HIDES_WRITES.search(line.text) and line.target in aliases for line in self.lines + self.draft):
            self.check_unseen_write(aliases)
        return aliases

    def write(self, text, x, feature):
        aliases = self.check_writable(x)
        tensors = [value for name in aliases if name.startswith("v") for value in self.values(name)]
        is_parameter = any(y.requires_grad and y.is_leaf for y in tensors)
        is_used = sum(x in named_in(line.text) for line in self.lines + self.draft) > 1
        is_leaf = any(y.requires_grad and y.is_leaf for y in self.values(x))
        if is_leaf and is_used and re.search("transpose_|unsqueeze_", text):
            raise Unfit  # PyTorch goes on giving it a `grad` of its old shape
        self.has_written = True
        features = ["write through an alias"] * (len(aliases) > 1)
        features += ["write that an array sees"] * any(name.startswith("a") for name in aliases)
        self.emit("with T.no_grad(): " * is_parameter + text, feature, *features)
        if any(value.numel() > self.most or value.ndim > 5 for value in self.values(x)):
            raise Unfit
        for y in tensors:
            _ = y.grad_fn  # PyTorch raises here if the write has spoiled a result of `chunk`
        self.read_later(self.random.choice(aliases))

    def add_strides(self, x):
        if self.is_jitted:  # a replay runs no Python
            raise Unfit
        self.draft.append(Line(f"layout({x})", ("stride()",)))

    def add_read(self, x, function="read"):
        if self.is_jitted:
            raise Unfit
        names = dict.fromkeys([x, self.random.choice([x, *self.operands, *self.arrays, *self.doubtful])])
        sometimes = self.random.choice(("", "if c0 > 1: ", _ONCE))
        self.draft.append(Line(f"{sometimes}{function}({', '.join(names)})", (f"{function} midway",)))

    def add_realize(self, x):
        self.add_read(x, "realize")

    def add_keep(self, x):
        self.add_read(x, "keep")
