"""The public operations, one family to a package. Each is written once, over the primitives.

A file publishes its own operations. The functions in its `__all__` become those of `lazygrad` (of `nn.functional`, for
a file in `neural/`), and the class at its end holds their methods. That class is in `__all__` too, so that the family's
`__init__` can join it into `_Methods`, a base of `Tensor`. Nothing is registered at run time that a type checker could
not follow. CONTRIBUTING.md has an example.
"""
