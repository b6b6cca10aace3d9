"""Follows a PyTorch run, and bounds how far any correct evaluation of each element may lie from it.

A bound of 0 asks for the same bits, and an infinite one allows anything. Bounds are kept beside each storage, so
views and writes need no rules.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from differential import rules

_ONLY_METADATA = {"_unsafe_view", "squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "_local_scalar_dense"}


class Bounds(TorchDispatchMode):
    def __init__(self, may_attend):
        """`may_attend` says that the program has attention, or a softmax around which products may become it."""
        super().__init__()
        self.may_attend, self.in_gradient, self.in_second_gradient = may_attend, False, False
        self.widened = set()  # the dtypes of composites' operands, which their formulas take as float32 or wider
        self.underflow = 0  # of the narrowest dtype that a composite has been free to round to
        self._errors = {}  # by storage, for those that have any
        self._unsigned = set()  # the storages whose zeros may have either sign

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or PyTorch imports its compiler, which takes seconds

    def error(self, x):
        """The bound for each element, or None if all are 0."""
        flat = self._errors.get(x.untyped_storage())
        if flat is None or not x.numel():
            return None
        error = flat.as_strided(x.shape, x.stride(), x.storage_offset())
        return error if error.any() else None

    def is_signed(self, x):
        return x.untyped_storage() not in self._unsigned

    def note(self, x, error, is_signed=True):
        storage = x.untyped_storage()
        if not is_signed:
            self._unsigned.add(storage)
        if error is not None and storage not in self._errors:
            self._errors[storage] = torch.zeros(storage.nbytes() // x.itemsize, dtype=torch.float64)
        if storage in self._errors and x.numel():
            self._errors[storage].as_strided(x.shape, x.stride(), x.storage_offset())[...] = (
                0 if error is None else error
            )
        return x

    def copy(self, x):
        return self.note(x.clone(), self.error(x), self.is_signed(x))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.is_view or name in _ONLY_METADATA:
            return op(*args, **kwargs)
        operands = args
        if name.endswith("_"):
            name, operands = name[:-1], (self.copy(args[0]), *args[1:])
        elif "out" in kwargs:  # which may be an operand too
            operands = [self.copy(x) if isinstance(x, torch.Tensor) else x for x in args]
        results = op(*args, **kwargs)
        call = rules.Call(self, name, operands, kwargs)
        for position, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            if isinstance(result, torch.Tensor) and result.numel() and not result.is_meta:
                self.note(result, *call.bound(result, position))
        return results
