"""The Python state that a checkpointed function can read, which may have changed by the backward pass.

PyTorch runs the function again, with the later state. After `for layer in layers: checkpoint(lambda x: layer(x), x)`
each recomputation there uses the last layer. lazygrad repeats the recorded calls. So if any of that state has
changed, it runs the function again too, and raises unless that run does the same work.

`jit` learns what a function reads by watching it run, which costs several times the call. A checkpoint would pay that
in every step, so it goes by the source, and runs none of the program's code:

    syntax.py      the names that one function reads, and how it uses what they hold
    scopes.py      those of all the code that a function can reach, with its globals and classes. This is cached.
    search.py      follows the names from a function and its arguments to objects, in each call
    watching.py    which functions run, where a scope has met too many to read them all
    layers.py      what lazygrad's own layers read, which needs no search
    snapshots.py   what those objects held
    state.py       runs the function, collects its snapshots, and judges the changes
    second_run.py  the modes of a second run, and how its writes are undone
"""
