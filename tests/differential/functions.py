"""Writes a few lines of a program as a function, for a transform or a loop to call."""

import re
import textwrap

from differential.trials import REFUSALS, Unfit, named_in

_KINDS = ("pointwise", "pointwise", "rounding", "rounding", "view", "reshape", "write", "write", "reduction", "copy")
_KINDS += ("reduction", "indexing", "product", "convolution", "attention")


def as_function(writer, start, defined, parameters, result):
    """The name, text and lines of a function of the draft from `start` on, and the outer variables that it names.

    That part of the draft begins with an example of each parameter. `defined` lists the variables from before it.
    """
    body, inner = writer.draft[start + len(parameters) :], writer.defined[len(defined) :]
    captured = [name for name in named_in(" ".join(line.text for line in body)) if name not in inner]
    function, text = writer.name("f"), "\n".join([*(line.text for line in body), f"return {result}"])
    text = f"def {function}({', '.join(parameters)}):\n{textwrap.indent(text, '    ')}\n"
    text = re.sub(r"\bv(\d+)\b", lambda match: f"u{match[1]}" if match[0] in inner else match[0], text)
    return function, text, body, captured


def write_body(writer, parameters, batch):
    """Its lines are tried on an example first. It gives the variable to return."""
    outer, writer.is_in_function, writer.batch = writer.operands, True, batch
    latest, known = parameters[0], list(parameters)
    try:
        for _ in range(writer.random.randint(1, 3)):
            writer.operands = known + writer.random.sample(outer, min(len(outer), 1))
            kind = writer.random.choice(_KINDS + (writer.theme.layer,) * 15 * bool(writer.theme.layer))
            start, count = len(writer.draft), len(writer.defined)
            try:
                writer.add_formula(kind, latest)
            except REFUSALS:
                if kind == "write":
                    raise
                del writer.draft[start:], writer.defined[count:]
                continue
            known += writer.defined[count:]
            latest = writer.random.choice(writer.sharing(latest)) if kind == "write" else writer.defined[-1]
    finally:
        writer.operands, writer.is_in_function, writer.batch = outer, False, 1
    if latest == parameters[0] and not writes(writer.draft):
        raise Unfit
    return latest


def writes(lines):
    return any("write" in line.features for line in lines)


def written_outside(writer, body, arguments, captured):
    """The variables outside the function that it writes to. The example has hidden what the arguments share."""
    targets = {y for line in body if "write" in line.features for y in writer.sharing(named_in(line.text)[0])}
    written = [name for parameter, name in arguments.items() if parameter in targets]
    others = [name for name in captured if name in targets]
    for names, read in ((written, captured), (others, arguments.values())):
        if any(not set(writer.check_writable(name)).isdisjoint(read) for name in names):
            raise Unfit  # the write may overlap what it reads
    return written + others
