"""The base class of all layers and models."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from typing import Any, Self

from lazygrad.backends import _apply_compile_mode
from lazygrad.core.aliasing.views import share
from lazygrad.core.aliasing.writes import keep_as_state
from lazygrad.core.base import mode
from lazygrad.core.gradients.shards import local_part
from lazygrad.core.tracer import Watched
from lazygrad.cpython import collector
from lazygrad.engine.record.sites import here
from lazygrad.engine.recorder import limit_growth, thread
from lazygrad.graph import dtypes
from lazygrad.nn.modules.hooks import (  # noqa: F401
    Hooked,
    call_with_hooks,
    every_module,
    register_module_backward_hook,
    register_module_buffer_registration_hook,
    register_module_forward_hook,
    register_module_forward_pre_hook,
    register_module_full_backward_hook,
    register_module_full_backward_pre_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from lazygrad.nn.modules.listeners import announce_forward, call_listeners
from lazygrad.nn.modules.quantized import FORMATS
from lazygrad.nn.modules.state_dict import Stateful
from lazygrad.nn.modules.tables import mark_as_state
from lazygrad.nn.parameter import Parameter, is_lazy
from lazygrad.ops import creation
from lazygrad.tensors.state import clear_gradients
from lazygrad.tensors.tensor import Tensor

__all__ = ["Module"]

# PyTorch's names for the tables of the hooks for all modules.
_global_forward_pre_hooks, _global_forward_hooks = every_module._forward_pre_hooks, every_module._forward_hooks
_global_backward_pre_hooks, _global_backward_hooks = every_module._backward_pre_hooks, every_module._backward_hooks


def _no_forward(self: Module, *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f'Module [{type(self).__name__}] is missing the required "forward" function')


def _call_through_override(self: Module, *args: Any, **kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)


def _floats_to(dtype: dtypes.DType) -> Callable[[Tensor], Tensor]:
    return lambda x: x.to(dtype) if x.dtype.is_floating_point else x


def _converted(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`fn(x)` without gradients. `x` is not detached, since its class may have a `to` of its own."""
    enabled, mode.grad = mode.grad, False
    try:
        return fn(x)
    finally:
        mode.grad = enabled


def _convert_parameter(fn: Callable[[Tensor], Tensor], parameter: Tensor) -> Tensor:
    x = local_part(parameter)
    converted, gradient = _converted(fn, x), x._grad
    if converted.is_meta != x.is_meta and x is parameter and not is_lazy(x):
        x = Parameter(converted, x.requires_grad)
        x._grad = None if gradient is None else _converted(fn, gradient)
        keep_as_state(x)
        return x
    if _take_data(x, converted):
        keep_as_state(x)
    if gradient is not None and gradient._entries is not None:
        x._grad = fn(gradient)
    elif gradient is not None:
        _take_data(gradient, _converted(fn, gradient))
    return parameter


def _take_data(x: Tensor, converted: Tensor) -> bool:
    """Point `x` at the converted storage. Returns whether that is another."""
    if converted._storage is x._storage:
        return False
    if converted._storage.version == 0 < x._storage.version:
        converted._storage.version = x._storage.version  # so its `_version` goes on
    share(x, converted)
    x._storage.is_state = False
    return True


class Module(Hooked, Stateful):
    """Holds parameters, buffers and other modules as attributes. Subclasses define `forward`."""

    training: bool
    forward: Callable[..., Any] = _no_forward
    _version = 1  # of the format of its state dict
    _shown: tuple[str, ...] = ()  # the attributes that `repr` lists
    _lazygrad_is_built_in = False
    _compiled_call_impl = None
    call_super_init = dump_patches = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._lazygrad_is_built_in = cls.__module__.startswith(__package__)
        if "_call_impl" in vars(cls) and cls.__call__ is Module.__call__:  # other classes are spared this step
            cls.__call__ = _call_through_override  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """It bypasses a subclass's `__setattr__`. With `call_super_init`, the arguments go to the next base class."""
        if (args or kwargs) and not self.call_super_init:
            raise TypeError(f"{type(self).__name__}.__init__() got arguments, but Module.__init__() takes none")
        object.__setattr__(self, "training", True)
        super().__init__()
        if self.call_super_init:
            super(Watched, self).__init__(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tape = thread.tape
        outer, depth = tape.site, tape.module_depth
        if not depth:
            collector.pause()
            tape.expects_backward |= mode.grad
        tape.module_depth = depth + 1
        try:
            if (  # `_lazygrad_has_hooks` of both, without the cost of two calls
                self._forward_pre_hooks or self._forward_hooks or self._backward_pre_hooks or self._backward_hooks
                or every_module._forward_pre_hooks or every_module._forward_hooks
                or every_module._backward_pre_hooks or every_module._backward_hooks
            ):  # fmt: skip
                tape.site = None
                output = call_with_hooks(self, args, kwargs)
            else:
                tape.site = (outer or here(2)) if self._lazygrad_is_built_in else None
                if call_listeners:
                    announce_forward(self, args, kwargs)
                output = self.forward(*args, **kwargs)
        finally:
            tape.site, tape.module_depth = outer, depth
            if not depth:
                collector.resume()
        if not depth:
            for note in tape.after_module:
                note(output)
            limit_growth(is_inference=not mode.grad)
        return output

    _call_impl = _wrapped_call_impl = __call__  # PyTorch's names for it, which wrappers call

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"the training mode must be a bool, not {type(mode).__name__}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for x in self.parameters():
            x.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Accepted for PyTorch scripts: every module is compiled anyway. `mode` is as for `lazygrad.compile`."""
        _apply_compile_mode(kwargs.get("mode"))

    def share_memory(self) -> Self:
        return self._apply(Tensor.share_memory_)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert every tensor. Parameters keep their identity, so ties and optimizers stay valid.

        As in PyTorch, a move to or from the meta device makes new parameters, and leaves the old ones as they are.
        """
        for child in self.children() if recurse else ():
            child._apply(fn)
        for name, parameter in self._parameters.items():
            if parameter is not None:
                self._parameters[name] = _convert_parameter(fn, parameter)
        for name, buffer in self._buffers.items():
            if buffer is not None:
                self._buffers[name] = fn(buffer)
                mark_as_state(self._buffers[name])
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Takes the arguments of `Tensor.to`. A dtype applies to floating-point tensors only."""
        for x in (*args, *kwargs.values()):
            dtype = x.dtype if isinstance(x, Tensor) else x
            if dtype is int or dtype is bool or (isinstance(dtype, dtypes.DType) and not dtype.is_inexact):
                raise TypeError(f"Module.to takes only floating-point dtypes, but got {dtype}")

        def convert(x: Tensor) -> Tensor:
            options = kwargs if x.ndim in (4, 5) else {**kwargs, "memory_format": None}
            moved = x.to(*args, **options)
            if x.dtype.is_inexact or moved.dtype is x.dtype:
                return moved
            return x.to(moved.device, memory_format=options.get("memory_format"))

        return self._apply(convert)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        return self._apply(lambda x: creation.empty_like(x, device=device), recurse=recurse)

    def cpu(self) -> Self:
        return self._apply(lambda x: x.cpu())

    def cuda(self, device: Any = None) -> Self:
        return self._apply(lambda x: x.cuda(device))

    def type(self, dst_type: Any) -> Self:
        return self._apply(lambda x: x.type(dst_type))

    def float(self) -> Self:
        return self._apply(_floats_to(dtypes.float32))

    def double(self) -> Self:
        return self._apply(_floats_to(dtypes.float64))

    def half(self) -> Self:
        return self._apply(_floats_to(dtypes.float16))

    def bfloat16(self) -> Self:
        return self._apply(_floats_to(dtypes.bfloat16))

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in type(self)._shown}
        if "bias" in values:
            values["bias"] = values["bias"] is not None and values["bias"] is not False
        return ", ".join(f"{name}={value!r}" for name, value in values.items())

    def __repr__(self) -> str:
        packed = [f"{name}=int{form['bits']}" for name, form in vars(self).get(FORMATS, {}).items()]
        own = ", ".join(filter(None, [self.extra_repr(), *packed]))
        lines = [*own.splitlines(), *(f"({name}): {x!r}" for name, x in self._modules.items())]
        if len(lines) <= 1 and not self._modules:
            return f"{self._get_name()}({''.join(lines)})"
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{self._get_name()}(\n{body}\n)"
