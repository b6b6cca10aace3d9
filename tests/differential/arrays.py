"""The steps of a program that share memory with NumPy. None stands in a jitted function, which takes no arrays."""

import numpy as np

from differential.formulas import ARRAY_LAYOUTS, ARRAY_WRITES, EXPORTS, IMPORTS
from differential.trials import Unfit


def _define(writer, expression, *features):
    name = writer.name("a")
    writer.emit(f"{name} = {expression}", *features)
    if writer.is_jitted or not all(isinstance(x, np.ndarray) for x in writer.values(name)):
        raise Unfit
    writer.defined.append(name)
    return name


def _choose(writer, table, **words):
    """A formula with its words filled in, and its feature."""
    formula = writer.random.choice(list(table))
    return writer.fill(formula, **words), table[formula]


def _new_array(writer, sizes, dtype):
    maker = "lasting_array" if writer.random.random() < 0.2 else "array"
    is_odd = writer.sketch.is_odd and writer.random.random() < 0.6
    text = f"{maker}({writer.seed()}, {{}}, '{dtype}'{', odd=True' * is_odd})"
    layout = writer.random.choice(list(ARRAY_LAYOUTS))
    whole, view = (part.format(shape=f"[{sizes}]") for part in ARRAY_LAYOUTS[layout])
    features = [f"{layout} array", *["state across runs"] * (maker != "array")]
    return _define(writer, text.format(whole) + view, *features)


def add_import(writer, x, sizes=None, dtype=None):
    """A tensor over an array, which may be an old one or a view of it."""
    if writer.arrays and sizes is None and writer.random.random() < 0.6:
        a = writer.random.choice(writer.arrays)
    else:
        sizes = writer.random.choice(writer.theme.shapes) if sizes is None else sizes
        a = _new_array(writer, sizes, dtype or writer.random.choice(writer.theme.dtypes))
    if writer.is_jitted:
        raise Unfit
    text, feature = _choose(writer, IMPORTS, a=a)
    (name,) = writer.define(text + writer.tracking(writer.values(a)[0].dtype.name), feature, "tensor over an array")
    writer.unread += [name] * (not writer.lines or writer.random.random() < 0.5)
    return name


def add_export(writer, x):
    text, feature = _choose(writer, EXPORTS, x=x)
    if writer.is_jitted:
        raise Unfit
    name = (
        writer.define(text, feature)[0] if text.startswith(("T.", "dlpack_tensor")) else _define(writer, text, feature)
    )
    writer.unread += [name] * (writer.random.random() < 0.7)
    return name


def add_array_write(writer, x):
    """It prefers an array that shares with `x`, and then one of which `x` could wrongly be a view."""
    own = [a for a in writer.sharing(x) if a in writer.arrays]
    a = writer.random.choice(own or writer.arrays) if writer.arrays else add_export(writer, x)
    if writer.is_jitted or not a.startswith("a"):
        raise Unfit
    aliases = writer.sharing(a) or [a]
    writer.check_unseen_write(aliases)
    writer.has_written = True
    writer.emit(writer.fill(writer.random.choice(ARRAY_WRITES), a=a), "write to an array")
    writer.read_later(writer.random.choice(aliases))
