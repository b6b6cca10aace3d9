"""The steps of a program that have a bad index or an integer zero divisor, in the runs in which `c3` is set."""

import re

from differential.formulas import BAD_ARGUMENTS, BAD_READS, BAD_WRITES, FROM_DOUBTFUL, WITH_DOUBTFUL
from differential.trials import Unfit


def _operand(writer, x, table):
    """A formula over `x` and `p`, the variable that `p` stands for, and whether the host knows its values."""
    maker, formula = writer.fill(" # ".join(writer.random.choice(table)), x="x", p="p", of=x).split(" # ")
    is_known = writer.random.random() < 0.35
    # PyTorch checks for some operations, and not for others, an index that picks from nothing.
    maker = re.sub(r"\bx\b", x, f"{maker[:-1]}, c3 and {x}.numel())")
    kind = "bad index" if maker.startswith("misplaced") else "zero divisor"
    (p,) = writer.define(maker if is_known else f"computed({maker})", f"{'known' if is_known else 'computed'} {kind}")
    writer.defined.remove(p)
    return formula, p, is_known


def _applied(formula, x, p):
    return re.sub(r"\b[xp]\b", lambda match: x if match[0] == "x" else p, formula)


def _attempt(writer, text, *features):
    if writer.is_jitted:  # where nothing can be caught, since a replay runs no Python
        raise Unfit
    name = writer.name("d")
    writer.emit(f"{name} = {text}", "attempt", *features)
    if any(made.value.numel() > writer.most for made in writer.values(name)):
        raise Unfit
    writer.defined.append(name)
    writer.unread += [name] * (writer.random.random() < 0.85)  # the others are for the exit to report
    return name


def add_bad_value(writer, x):
    if writer.doubtful and writer.random.random() < 0.3:
        text = writer.fill(writer.random.choice(FROM_DOUBTFUL), x=x, p=writer.random.choice(writer.doubtful))
        return _attempt(writer, f"attempt(lambda: {text})", "result of a bad value")
    if writer.random.random() < 0.15:
        text = writer.fill(writer.random.choice(BAD_ARGUMENTS), x=x)
        return _attempt(writer, f"at_once(lambda: {text})", "bad Python argument")
    formula, p, is_known = _operand(writer, x, BAD_READS)
    if "vmap" in formula and not all(value.shape[1] for value in writer.values(x)):
        raise Unfit  # an index into no elements, which PyTorch lets through only because there are no items either
    if writer.random.random() < 0.2:
        call = f"jit(lambda x, p: {formula})({x}.detach(), {p})"
        name = _attempt(writer, f"attempt(lambda: {call})", "bad value under jit")
    else:
        name = _attempt(writer, f"{'at_once' if is_known else 'attempt'}(lambda: {_applied(formula, x, p)})")
    if writer.random.random() < 0.4:
        text = writer.fill(writer.random.choice(FROM_DOUBTFUL), x=x, p=name)
        _attempt(writer, f"attempt(lambda: {text})", "result of a bad value")
    return name


def add_bad_write(writer, x):
    if writer.is_jitted:
        raise Unfit
    formula, p, is_known = _operand(writer, x, BAD_WRITES + WITH_DOUBTFUL)
    call, is_jitted = _applied(formula, x, p), writer.random.random() < 0.2
    if is_jitted:
        call = f"jit(lambda x, p: {formula})({x}.detach(), {p})"
    attempt = "at_once" if is_known and not is_jitted else "attempt"
    writer.write(f"all_or_nothing({attempt}, {x}, lambda: {call})", x, "write with a bad value")
