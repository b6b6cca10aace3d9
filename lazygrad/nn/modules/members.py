"""How a module keeps its parameters, buffers and submodules, and how they are listed.

Subclasses are free to use any private name that PyTorch's `Module` leaves free. So the helpers of `Module` are
functions, and the few attributes that it adds start with `_lazygrad_`.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

from lazygrad.core.tracer import Watched, report_member, tracing
from lazygrad.nn.modules import quantized
from lazygrad.nn.modules.tables import OWN_FORM, REGISTRIES, complete_tables, mark_as_state, new_tables
from lazygrad.nn.parameter import Buffer, Parameter
from lazygrad.tensors.tensor import Tensor

if TYPE_CHECKING:
    from lazygrad.nn.modules.module import Module

# The hooks that see each new member of any module, by the member's registry.
registration_hooks: dict[str, dict[Any, Callable[..., Any]]] = {name: OrderedDict() for name in REGISTRIES}
# Each rewrites the attributes of a module that was unpickled in another form. `serialization` adds its own.
converters: list[Callable[[Any], None]] = []


class Members(Watched):
    """The part of `Module` that registers members and walks them."""

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]
    _is_guarded_whole = False
    _lazygrad_registries = REGISTRIES

    def __init__(self) -> None:
        vars(self).update(new_tables())

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__setstate__" in vars(cls):
            cls.__setstate__ = _restoring(cls.__setstate__)  # type: ignore[method-assign]

    def __getattr__(self, name: str) -> Any:
        """A member, or a quantized weight. It runs for every weight in every step, so it has no loop."""
        own = report_member(self, name) if tracing else self.__dict__
        try:
            if name in (table := own["_parameters"]):
                return table[name]
            if name in (table := own["_buffers"]):
                if type(x := table[name]) is Tensor and not tracing and not x._storage.is_state:
                    x._storage.is_state = True  # libraries put buffers straight into the table
                return x
            if name in (table := own["_modules"]):
                return table[name]
        except KeyError:  # before `__init__`
            pass
        if name in own.get(quantized.FORMATS, ()):
            return quantized.read(self, name)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __dir__(self) -> Iterable[str]:
        own = vars(self)
        members = [name for table in (*REGISTRIES, quantized.FORMATS) for name in own.get(table, ())]
        return [name for name in (*super().__dir__(), *members) if not name[:1].isdigit()]

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if name in REGISTRIES:
            mark_as_state(*value.values())
            object.__setattr__(self, name, value)
        elif name in own.get(quantized.FORMATS, ()):
            quantized.check_assignment(self, name, value)
        elif isinstance(value, Parameter) or name in own.get("_parameters", ()):
            _make_room(self, name, value, Parameter, "_parameters")
            self.register_parameter(name, value)
        elif isinstance(value, Members) or name in own.get("_modules", ()):
            _make_room(self, name, value, Members, "_modules")
            _store(self, "_modules", name, value)
        elif isinstance(value, Buffer) or name in own.get("_buffers", ()):
            _make_room(self, name, value, Tensor, "_buffers")
            persistent = value.persistent if isinstance(value, Buffer) else name not in self._non_persistent_buffers_set
            self.register_buffer(name, value, persistent)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if not _remove_member(self, name):
            object.__delattr__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), OWN_FORM: True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _restore(self, state)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if isinstance(param, Parameter) and param._result_of is not None:
            raise ValueError(f"parameter '{name}' must be a leaf tensor, but it has a gradient history")
        _register(self, "_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        _register(self, "_buffers", name, tensor, Tensor)
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Module | None) -> None:
        _register(self, "_modules", name, module, Members)

    def register_module(self, name: str, module: Module | None) -> None:
        self.add_module(name, module)

    def get_submodule(self, target: str) -> Module:
        module = cast("Module", self)
        for name in target.split(".") if target else ():
            module = getattr(module, name)
            if not isinstance(module, Members):
                raise AttributeError(f"'{name}' in '{target}' is not a Module")
        return module

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        if not target or not isinstance(module, Members):
            raise ValueError(f"set_submodule needs a name and a Module, but got '{target}' and {type(module).__name__}")
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            parent.get_submodule(name)
        setattr(parent, name, module)

    def get_parameter(self, target: str) -> Parameter:
        path, _, name = target.rpartition(".")
        found = getattr(owner := self.get_submodule(path), name)
        if not isinstance(found, Parameter) and name not in vars(owner).get(quantized.FORMATS, ()):
            raise AttributeError(f"'{target}' is not among the parameters of {type(self).__name__}")
        return found

    def get_buffer(self, target: str) -> Tensor:
        path, _, name = target.rpartition(".")
        if name not in (owner := self.get_submodule(path))._buffers:
            raise AttributeError(f"'{target}' is not among the buffers of {type(self).__name__}")
        return getattr(owner, name)

    def named_modules(
        self, memo: set[Any] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, cast("Module", self)
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(memo, _join(prefix, name), remove_duplicate)

    def _named_members(
        self, get_members_fn: Any, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        seen = {id(None)}
        modules = self.named_modules(prefix=prefix, remove_duplicate=remove_duplicate) if recurse else [(prefix, self)]
        for path, module in modules:
            for name, member in get_members_fn(module):
                if id(member) not in seen:
                    if remove_duplicate:
                        seen.add(id(member))
                    yield _join(path, name), member

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named_members(lambda x: x._parameters.items(), prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named_members(lambda x: x._buffers.items(), prefix, recurse, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        seen: set[Any] = {None}  # as in PyTorch, a child that equals an earlier one is left out
        for name, child in self._modules.items():
            if child not in seen:
                seen.add(child)
                yield name, child

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (x for _, x in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (x for _, x in self.named_buffers(recurse=recurse))

    def children(self) -> Iterator[Module]:
        return (x for _, x in self.named_children())

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        named = self.named_modules() if remove_duplicate else self.named_modules(remove_duplicate=False)
        return (x for _, x in named)


def weight_and_bias(layer: Module) -> tuple[Any, Any]:
    """`layer.weight, layer.bias`, in a quarter of the time: `__getattr__` runs only after Python has made an error."""
    if layer._lazygrad_is_built_in and not tracing:  # a subclass may have a property, or its own `__getattr__`
        table = (own := layer.__dict__)["_parameters"]
        if "weight" in table and "bias" in table and "weight" not in own and "bias" not in own:
            return table["weight"], table["bias"]
    return layer.weight, layer.bias


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _restore(module: Members, state: Any) -> None:
    vars(module).pop(OWN_FORM, None)
    complete_tables(module)
    for convert in () if isinstance(state, dict) and OWN_FORM in state else converters:
        convert(module)


def _restoring(set_state: Callable[..., Any]) -> Callable[..., None]:
    """Wrap a subclass's `__setstate__`, which may fill `__dict__` without calling that of `Module`."""

    @functools.wraps(set_state)
    def set_and_restore(self: Members, state: Any) -> None:
        set_state(self, state)
        if "_parameters" in vars(self):
            _restore(self, state)

    return set_and_restore


def _remove_member(module: Members, name: str) -> bool:
    own = vars(module)
    for registry in REGISTRIES:
        if name in own.get(registry, ()):
            del own[registry][name]
            module._non_persistent_buffers_set.discard(name)
            return True
    return False


def _make_room(module: Members, name: str, value: Any, kind: type, registry: str) -> None:
    """Remove whatever else has the name of a new member."""
    _check_member(module, name, value, kind)
    vars(module).pop(name, None)
    if name not in vars(module)[registry]:
        _remove_member(module, name)


def _check_member(module: Members, name: str, value: Any, kind: type) -> None:
    if "_parameters" not in vars(module):
        raise AttributeError(f"cannot assign '{name}' before Module.__init__() has been called")
    if value is not None and not isinstance(value, kind):
        expected = "Module" if kind is Members else kind.__name__
        raise TypeError(f"cannot assign {type(value).__name__} to '{name}', which takes a {expected} or None")


def _register(module: Members, registry: str, name: str, value: Any, kind: type) -> None:
    _check_member(module, name, value, kind)
    if not isinstance(name, str):
        raise TypeError(f"a member's name must be a string, not {type(name).__name__}")
    if not name or "." in name:
        raise KeyError(f"a member's name cannot be empty or contain a dot, but got '{name}'")
    if name not in vars(module)[registry] and hasattr(module, name):
        raise KeyError(f"attribute '{name}' already exists")
    _store(module, registry, name, value)


def _store(module: Members, registry: str, name: str, value: Any) -> None:
    if value is not None or registry != "_parameters":
        for hook in list(registration_hooks[registry].values()):
            value = value if (other := hook(module, name, value)) is None else other
    mark_as_state(value)
    vars(module)[registry][name] = value
