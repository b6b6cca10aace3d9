"""The step of a program that runs a few of its lines in a Python loop. `c4` is the number of turns."""

from differential.functions import as_function, write_body, written_outside
from differential.trials import Unfit

TURNS = ((5, 9, 6, 11), (9, 12, 10, 9), (4, 5, 7, 13), (10, 10, 10, 10), (12, 1, 9, 17))  # in each run
MAX_ELEMENTS = 4096  # of the state


def add_loop(writer, x):
    random, values = writer.random, writer.values(x)
    if writer.dtype(x) == "bool" or any(value.numel() > MAX_ELEMENTS for value in values):
        raise Unfit
    options, features = [], ["loop"]
    if all(value.ndim > 0 and value.shape[-1] <= 64 for value in values) and random.random() < 0.5:
        options.append(f"weight={writer.fresh(f'{x}.shape[-1], {x}.shape[-1]', writer.dtype(x))}")
        features.append("loop that reads a weight")
    if random.random() < 0.25:
        options.append("is_ragged=True")
        features.append("loop whose sizes change")
    if random.random() < 0.25 and not writer.is_jitted:
        options.append(f"reads={random.choice((3, 7))}")
        features.append("read in a loop")
    start, defined, unread = len(writer.draft), list(writer.defined), list(writer.unread)
    parameters = writer.define(f"{x}.detach().clone()")
    result = write_body(writer, parameters, max(run["c4"] for run in writer.runs))
    function, text, body, captured = as_function(writer, start, defined, parameters, result)
    if written_outside(writer, body, {}, captured):
        raise Unfit
    del writer.draft[start:]
    writer.defined, writer.unread = defined, unread
    join = random.choice(("stack", "cat", "write"))
    features += [f"loop joined by {join}", *["loop with a history"] * any(map(writer.is_tracked, [x, *captured]))]
    call = f"loop({', '.join([function, x, 'c4', repr(join), *options])})"
    writer.read_later(*writer.define(call, *features, count=2, after=text))
