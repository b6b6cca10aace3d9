"""The steps of a program that take first and second gradients."""

from differential.trials import Unfit


def has_graph(writer):
    """Whether a derivative has a history, so that a gradient may be a second one."""
    lines = writer.lines + writer.draft
    return any("create_graph" in line.text or "derivative with a history" in line.features for line in lines)


def is_curved(writer, x):
    """Whether a derivative has a history. If not, it is detached: lazygrad may give zeros where PyTorch refuses."""
    if all(y.grad_fn for y in writer.values(x)):
        return True
    writer.emit(f"{x} = {x}.detach()")
    return False


def _tracked(writer, x):
    """`x`, or else the latest value that has a history."""
    for name in [x, *reversed(writer.operands)]:
        if all(y.grad_fn for y in writer.values(name)):
            return name
    raise Unfit


def add_gradient(writer, x):
    _differentiate(writer, _tracked(writer, x), "gradient")


def add_second_gradient(writer, x):
    if writer.is_odd:  # whether an infinite term meets a zero then depends on how a gradient is written
        return add_gradient(writer, x)
    y = _tracked(writer, x)
    (y,) = writer.define(f"{y} * {y}", "pointwise") if writer.random.random() < 0.5 else [y]
    first = _differentiate(writer, y, "gradient", ", create_graph=True")
    curved = [x for x in first if is_curved(writer, x)]
    if curved:
        _differentiate(writer, writer.random.choice(curved), "second gradient")


def _differentiate(writer, y, feature, options=""):
    candidates = [x for x in writer.operands if x != y and _is_ancestor(writer, x, y)]
    if has_graph(writer):
        options += ", second=True"
        # It is not defined whether a gradient is a function of an operation's result, or only of its operands.
        candidates = [x for x in candidates if writer.values(x)[0].is_leaf]
    inputs = [x for x in candidates if writer.random.random() < (0.85 if writer.values(x)[0].is_leaf else 0.15)][:4]
    if not inputs:
        raise Unfit
    call = f"gradients({writer.seed()}, {y}, [{', '.join(inputs)}]{options})"
    names = writer.define(call, feature, count=len(inputs))
    writer.unread = [x for x in writer.unread if x != y or writer.random.random() < 0.5] + names
    return names


def _is_ancestor(writer, x, y):
    x, y = writer.values(x)[0], writer.values(y)[0]
    nodes, seen = [y.grad_fn], set()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
    return x.grad_fn in seen or any(getattr(node, "variable", None) is x for node in seen)


def add_backward(writer, x):
    y = _tracked(writer, x)
    leaves = [x for x in writer.operands if writer.values(x)[0].is_leaf and _is_ancestor(writer, x, y)]
    writer.has_written = True
    writer.emit(f"backward({writer.seed()}, {y}{', second=True' * has_graph(writer)})", "backward")
    writer.unread += writer.define(f"copied_if_thin({writer.random.choice(leaves)}.grad.clone())")
