"""`torch.library`: operators that are written in Python, and are opaque to autograd."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import lazygrad
from lazygrad.autograd import Function
from lazygrad.compat.extensions import REPLACED, Compiled, Namespace, caller_lacks_extension, caller_package, compiled
from lazygrad.compat.inert import hint
from lazygrad.compat.lacking import lacks
from lazygrad.core.overriding import protocol
from lazygrad.tensors.tensor import Tensor
from lazygrad.trees import tree_flatten, tree_leaves, tree_map_only

namespaces = Namespace("torch.ops")  # which `torch.ops` shows
DeviceTypes = str | Sequence[str] | None


class CustomOpDef:
    """An operator with a kernel for each type of device. Its only gradient is the one that is registered."""

    def __init__(self, name: str, function: Any, mutates_args: Iterable[str] | str, device_types: DeviceTypes) -> None:
        namespace, separator, operator = name.partition("::")
        if not (namespace and separator and operator):
            raise ValueError(f"an operator's name must have the form namespace::name, but it is {name!r}")
        functools.update_wrapper(self, function, updated=())
        self._name, self._signature, self.default = name, inspect.signature(function), self
        self._mutated = set(self._signature.parameters if mutates_args == "unknown" else mutates_args)
        if unknown := self._mutated - set(self._signature.parameters):
            raise ValueError(f"{name}: mutates_args names {sorted(unknown)}, which are not among its arguments")
        self._kernels: dict[str | None, Callable[..., Any]] = {}  # None stands for any other type of device
        self._disabled: set[str] = set()
        self._casts: dict[str, lazygrad.dtype] = {}
        self._backward: Callable[..., Any] | None = None
        self._setup_context: Callable[..., Any] | None = None
        self._vmap: Callable[..., Any] | None = None
        self.register_kernel(device_types, function)
        setattr(vars(namespaces).setdefault(namespace, Namespace(f"torch.ops.{namespace}")), operator, self)

    def __repr__(self) -> str:
        return f"<CustomOpDef({self._name})>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if protocol.state.tracer is not None:
            return protocol.state.tracer.record(self, args, kwargs)
        if (operands := protocol.overriders((*args, *kwargs.values()))) or protocol.active_modes():
            return protocol.handle(self, operands, args, kwargs)
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise RuntimeError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        for name, parameter in self._signature.parameters.items():
            if parameter.annotation in (float, "float"):
                bound.arguments[name] = float(bound.arguments[name])
        for x in tree_leaves([bound.arguments[name] for name in self._mutated]):
            if isinstance(x, Tensor):
                x._storage.version += x._counts_writes  # the kernel may write through NumPy, which counts nothing
        device = _device_type(bound.arguments)
        if device not in self._casts or not lazygrad.is_autocast_enabled(device):
            return _Call(self, device, bound.args, bound.kwargs).run()
        with lazygrad.autocast(device, enabled=False):
            cast = tree_map_only(Tensor, functools.partial(_cast, device, self._casts[device]), bound.args)
            return _Call(self, device, cast, bound.kwargs).run()

    def _kernel_for(self, device: str) -> Callable[..., Any]:
        if device in self._kernels and device not in self._disabled:
            return self._kernels[device]
        if device == "meta":
            raise RuntimeError(f"{self._name} cannot run on the meta device: give it a formula with register_fake")
        if None not in self._kernels:
            raise NotImplementedError(f"{self._name} has no kernel for {device}: give it one with register_kernel")
        return self._kernels[None]

    def register_kernel(self, device_types: DeviceTypes, fn: Any = None, /) -> Any:
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        for device in [device_types] if isinstance(device_types, str | None) else device_types:
            self._kernels[device] = fn
        return fn

    @contextlib.contextmanager
    def set_kernel_enabled(self, device_type: str, enabled: bool = True) -> Iterator[None]:
        before = self._disabled
        self._disabled = before - {device_type} if enabled else before | {device_type}
        try:
            yield
        finally:
            self._disabled = before

    def register_fake(self, fn: Callable[..., Any], /) -> Callable[..., Any]:
        return self.register_kernel("meta", fn)

    def register_autograd(self, backward: Callable[..., Any], /, *, setup_context: Any = None) -> None:
        if self._mutated:
            raise RuntimeError(f"{self._name} changes its arguments, so it cannot have a gradient formula")
        self._backward, self._setup_context = backward, setup_context

    def register_vmap(self, func: Any = None) -> Any:
        if func is None:
            return self.register_vmap
        self._vmap = func
        return func

    def register_autocast(self, device_type: str, cast_inputs: lazygrad.dtype) -> None:
        self._casts[device_type] = cast_inputs


def _device_type(arguments: dict[str, Any]) -> str:
    """The device type that picks the kernel: that of the first tensor that is not on the CPU, if there is one."""
    types = [x.device.type for x in tree_leaves(arguments) if isinstance(x, Tensor)]
    if not types and arguments.get("device") is not None:
        return lazygrad.device(arguments["device"]).type
    return next((kind for kind in types if kind != "cpu"), "cpu")


def _cast(device: str, dtype: lazygrad.dtype, x: Tensor) -> Tensor:
    return x.to(dtype) if x.is_floating_point() and x.dtype is not lazygrad.float64 and x.device.type == device else x


class _Call:
    """One call of an operator. Autograd sees its arguments and results with their lists flattened."""

    def __init__(self, operator: CustomOpDef, device: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.kernel, self.kwargs = operator, operator._kernel_for(device), kwargs
        self.flat, self.inputs = tree_flatten(args, _is_one_argument)
        self.is_recorded = lazygrad.is_grad_enabled()

    def run(self) -> Any:
        flat = vars(self).pop("flat")  # the history keeps this object, and must not keep the operands
        results = _Opaque.apply(self, *flat)
        return self.outputs.unflatten(results)

    def forward(self, flat: Sequence[Any]) -> tuple[Any, ...]:
        results, self.outputs = tree_flatten(self.kernel(*self.inputs.unflatten(flat), **self.kwargs))
        storages = [x._storage for x in flat if isinstance(x, Tensor)]
        for x in results:
            if isinstance(x, Tensor):
                if x._storage in storages:
                    name = self.operator._name
                    raise RuntimeError(f"{name}: a result shares memory with an argument or another result: clone it")
                storages.append(x._storage)
        return tuple(results)

    def set_up(self, ctx: Any, flat: Sequence[Any], results: Sequence[Any]) -> None:
        if self.operator._setup_context is not None and self.is_recorded and any(ctx.needs_input_grad):
            inputs, output = self.inputs.unflatten(flat), self.outputs.unflatten(results)
            with self._as_given(ctx):
                if self.kwargs:
                    self.operator._setup_context(ctx=ctx, inputs=inputs, keyword_only_inputs=self.kwargs, output=output)
                else:
                    self.operator._setup_context(ctx, inputs, output)

    def backward(self, ctx: Any, gradients: Sequence[Any]) -> list[Any]:
        if self.operator._backward is None:
            raise RuntimeError(f"{self.operator._name} has no gradient formula: give it one with register_autograd")
        given = self.outputs.unflatten(gradients)
        with self._as_given(ctx):
            pulled = self.operator._backward(ctx, *given if isinstance(given, tuple) else (given,))
        return tree_leaves(pulled)

    def batched(self, info: Any, dims: Sequence[Any], flat: Sequence[Any]) -> tuple[Any, Any]:
        """The results for a batch and their axes: by the registered rule, or else by one call for each item."""
        if (rule := self.operator._vmap) is not None:
            output, axes = rule(info, self.inputs.unflatten(dims), *self.inputs.unflatten(flat), **self.kwargs)
            results, self.outputs = tree_flatten(output)
            return tuple(results), tuple(tree_leaves(axes)) if isinstance(axes, list | tuple) else axes
        if self.operator._mutated:
            raise RuntimeError(f"{self.operator._name} changes its arguments, so vmap needs a rule from register_vmap")
        rows = []
        for n in range(info.batch_size):
            items = [x.select(dim, n) if isinstance(dim, int) else x for x, dim in zip(flat, dims, strict=True)]
            results, self.outputs = tree_flatten(self.operator(*self.inputs.unflatten(items), **self.kwargs))
            rows.append(results)
        return tuple(map(lazygrad.stack, zip(*rows, strict=True))), 0

    @contextlib.contextmanager
    def _as_given(self, ctx: Any) -> Iterator[None]:
        """For the block, nest `needs_input_grad` like the operator's own arguments."""
        flat = ctx.needs_input_grad
        ctx.needs_input_grad = self.inputs.unflatten(flat[1:])
        try:
            yield
        finally:
            ctx.needs_input_grad = flat


def _is_one_argument(x: Any) -> bool:
    """Whether `x` is a list without tensors. It is not flattened, and has None as its one gradient."""
    return isinstance(x, list | tuple) and not any(isinstance(leaf, Tensor) for leaf in tree_leaves(x))


class _Opaque(Function):
    @staticmethod
    def forward(call: _Call, *flat: Any) -> Any:
        return call.forward(flat)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx._call = inputs[0]
        ctx._call.set_up(ctx, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, *ctx._call.backward(ctx, gradients)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], call: _Call, *flat: Any) -> Any:
        return call.batched(info, in_dims[1:], flat)


def custom_op(
    name: str,
    fn: Any = None,
    /,
    *,
    mutates_args: Iterable[str] | str,
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Any = None,
) -> Any:
    """`schema` and `tags` describe the operator to PyTorch's compilers."""
    define = functools.partial(CustomOpDef, name, mutates_args=mutates_args, device_types=device_types)
    return define if fn is None else define(fn)


def _find(op: CustomOpDef | str) -> CustomOpDef | None:
    if not isinstance(op, str):
        return op if isinstance(op, CustomOpDef) else None
    namespace, _, name = op.partition("::")
    found = vars(vars(namespaces)[namespace]).get(name) if namespace in vars(namespaces) else None
    return found if isinstance(found, CustomOpDef) else None


def _defined(op: CustomOpDef | str) -> CustomOpDef:
    if (found := _find(op)) is not None:
        return found
    if not caller_lacks_extension():
        raise NotImplementedError(f"lazygrad can register only for operators that custom_op made, and {op} is none")
    namespace, name = repr(op).split(".")[2:4] if isinstance(op, Compiled) else str(op).split("::")
    kernel = compiled(f"torch.ops.{namespace}", name)
    namespace = f"{namespace}_unused" if name in REPLACED.get(namespace, ()) else namespace  # ours must stay
    return _find(f"{namespace}::{name}") or CustomOpDef(f"{namespace}::{name}", lambda *a, **k: kernel(a, k), (), None)


def register_autograd(
    op: CustomOpDef | str, backward: Callable[..., Any], /, *, setup_context: Any = None, lib: Any = None
) -> None:
    _defined(op).register_autograd(backward, setup_context=setup_context)


def register_kernel(op: CustomOpDef | str, device_types: DeviceTypes, func: Any = None, /, *, lib: Any = None) -> Any:
    return _defined(op).register_kernel(device_types, func)


def register_autocast(op: CustomOpDef | str, device_type: str, cast_inputs: Any, /, *, lib: Any = None) -> None:
    _defined(op).register_autocast(device_type, cast_inputs)


def register_vmap(op: CustomOpDef | str, func: Any = None, /, *, lib: Any = None) -> Any:
    return _defined(op).register_vmap(func)


def register_fake(op: CustomOpDef | str, func: Any = None, /, **options: Any) -> Any:
    """Register a kernel for the meta device. One for a compiled operator, which cannot be called here, is ignored."""
    if func is None:
        return functools.partial(register_fake, op)
    return func if (found := _find(op)) is None else found.register_fake(func)


impl_abstract = register_fake


class _BuiltIn:
    """An operator of `REPLACED`. It has its own gradient, so what a package registers for it is not used."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.default = function, self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


class _FurtherKernels:
    """`Library`, for a package whose extension is left out. No kernel that it adds to a compiled operator can run."""

    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        if kind != "IMPL" or ns not in REPLACED:
            raise NotImplementedError(lacks("torch.library.Library"))

    impl = hint


def __getattr__(name: str) -> Any:
    if name == "Library" and caller_package() in REPLACED:
        return _FurtherKernels
    raise AttributeError(name)


for _package, _operators in REPLACED.items():
    vars(namespaces)[_package] = Namespace(f"torch.ops.{_package}")
    vars(vars(namespaces)[_package]).update({name: _BuiltIn(x) for name, x in _operators.items()})
