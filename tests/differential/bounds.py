"""Follows a PyTorch run, and bounds how far any correct evaluation of each element may lie from it.

A bound of 0 asks for the same bits, and an infinite one allows anything. Bounds are kept beside each allocation, so
views, writes and tensors over arrays need no rules.
"""

import contextlib

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from differential import rules

_ONLY_METADATA = {"_unsafe_view", "squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "_local_scalar_dense"}
_ONLY_METADATA |= {"resize_", "set_"}
_LARGE = 1 << 18  # bytes


@contextlib.contextmanager
def unobserved():
    """Operations inside are no part of the program, or of its transforms."""
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


class Memory:
    """What is known of one allocation. Several storages may lie in it, once it has been exported."""

    def __init__(self, storage):
        self.storage, self.is_signed = storage, True  # its zeros have settled signs
        self.errors = {}  # by dtype, for those that have any
        # Once it has been viewed as another dtype, two numbers for each byte: the dtype that wrote it, and whether
        # its bits are open.
        self.bytes = None

    def contains(self, storage):
        return 0 <= storage.data_ptr() - self.storage.data_ptr() < self.storage.nbytes()

    def _grown(self, table, length):
        return table if len(table) >= length else torch.cat([table, table.new_zeros(length - len(table))])

    def _errors_of(self, x):
        flat = self.errors.get(x.dtype, torch.zeros(0, dtype=torch.float64))
        flat = self.errors[x.dtype] = self._grown(flat, self.storage.nbytes() // x.itemsize)
        return flat.as_strided(x.shape, x.stride(), (x.data_ptr() - self.storage.data_ptr()) // x.itemsize)

    def _bytes_of(self, x):
        self.bytes = [self._grown(table, self.storage.nbytes()) for table in self.bytes]
        steps, start = [step * x.itemsize for step in x.stride()], x.data_ptr() - self.storage.data_ptr()
        return [table.as_strided((*x.shape, x.itemsize), (*steps, 1), start) for table in self.bytes]

    def error(self, x):
        error = self._errors_of(x) if x.dtype in self.errors else None
        if self.bytes is None:
            return error
        writer, is_open = self._bytes_of(x)
        is_own = (writer == _code(x.dtype)).all(-1)
        return self._errors_of(x).where(is_own, rules.anything_where(is_open.any(-1)))

    def note(self, x, error, is_signed):
        self.is_signed &= is_signed
        if error is not None or x.dtype in self.errors:
            _once_each(self._errors_of(x), 0 if error is None else error)
        if self.bytes is not None:
            self._note_bytes(x, error, is_signed)

    def _note_bytes(self, x, error, is_signed):
        """The payload of a NaN is open, too."""
        is_open = x.isnan() | ((x == 0) & (x.is_floating_point() and not is_signed))
        writer, flags = self._bytes_of(x)
        _once_each(writer, _code(x.dtype))
        _once_each(flags, (is_open if error is None else is_open | (error > 0))[..., None])

    def follow_bytes(self, dtype):
        """It has had this one dtype so far."""
        if self.bytes is None:
            whole = torch.empty(0, dtype=dtype).set_(self.storage)
            error, self.bytes = self.error(whole), [torch.zeros(0, dtype=torch.uint8), torch.zeros(0, dtype=torch.bool)]
            self._note_bytes(whole, error, self.is_signed)


def _code(dtype):
    return 4 * dtype.itemsize + 2 * dtype.is_floating_point + (dtype in (torch.bfloat16, torch.uint8))


def _once_each(table, values):
    """PyTorch can fill an expanded tensor, but not copy into one."""
    for axis in (axis for axis, step in enumerate(table.stride()) if step == 0):
        values = torch.as_tensor(values).expand(table.shape).narrow(axis, 0, 1)
        table = table.narrow(axis, 0, 1)
    table[...] = values


class Bounds(TorchDispatchMode):
    def __init__(self, may_attend):
        """`may_attend` says that the program has attention, or a softmax around which products may become it."""
        super().__init__()
        self.may_attend, self.order = may_attend, 0  # of the derivative that is being computed
        self.in_forward_mode = False
        self.widened = set()  # the dtypes of composites' operands, which their formulas take as float32 or wider
        self.underflow = 0  # of the narrowest dtype that a composite has been free to round to
        self._memories, self._exported = {}, []  # the former by storage

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or PyTorch imports its compiler, which takes seconds

    @property
    def in_gradient(self):
        return self.order > 0

    @property
    def in_second_gradient(self):
        return self.order > 1

    def _memory(self, x, creates=True):
        storage = x.untyped_storage()
        if storage not in self._memories:
            found = next((memory for memory in self._exported if memory.contains(storage)), None)
            if found is None and not creates:
                return None
            if storage.nbytes() >= _LARGE:
                self._forget_unused()
            self._memories[storage] = found or Memory(storage)
        return self._memories[storage]

    def _forget_unused(self):
        """Or every temporary of a program would stay, with its bounds. A count of 1 is this table's own."""
        self._memories = {
            storage: memory
            for storage, memory in self._memories.items()
            if torch._C._storage_Use_Count(storage._cdata) > 1
        }

    def export(self, x):
        """Other storages may be made over its memory from now on."""
        self._exported.append(self._memory(x))

    def error(self, x):
        """The bound for each element, or None if all are 0."""
        memory = self._memory(x, creates=False) if _has_data(x) else None
        error = memory and memory.error(x)
        return error if error is not None and error.any() else None

    def is_signed(self, x):
        memory = self._memory(x, creates=False) if _has_data(x) else None
        return memory is None or memory.is_signed

    def note(self, x, error, is_signed=True):
        if _has_data(x) and (memory := self._memory(x, creates=error is not None or not is_signed)):
            memory.note(x, error, is_signed)
        return x

    def copy(self, x):
        return self.note(x.clone(), self.error(x), self.is_signed(x))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # A missing tangent is a tensor of zeros with no memory. Inside a mode, PyTorch would read it and crash.
        knows_zeros = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ZeroTensor, False)
        # To pick an overload PyTorch prints the arguments, and it cannot look for their tangents here.
        level, forward_ad._current_level = forward_ad._current_level, -1
        try:
            with knows_zeros:
                return self._follow(op, args, kwargs or {})
        finally:
            forward_ad._current_level = level

    def _follow(self, op, args, kwargs):
        name = op.overloadpacket.__name__
        if op is torch.ops.aten.view.dtype and _has_data(args[0]):
            self._memory(args[0]).follow_bytes(args[0].dtype)
        if op.is_view or name in _ONLY_METADATA:
            return op(*args, **kwargs)
        operands = args
        if name.endswith("_"):
            name, operands = name[:-1], [self.copy(x) if x is args[0] else x for x in args]
        elif "out" in kwargs:  # which may be an operand too
            operands = [self.copy(x) if isinstance(x, torch.Tensor) else x for x in args]
        results = op(*args, **kwargs)
        call = rules.Call(self, name, operands, kwargs)
        for position, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            if isinstance(result, torch.Tensor) and _has_data(result):
                self.note(result, *call.bound(result, position))
        call.release()
        return results


def _has_data(x):
    return bool(x.numel()) and not x.is_meta and not x._is_zerotensor()
