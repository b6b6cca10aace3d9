"""How a module keeps its parameters, buffers and submodules, and how they are listed."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from lazygrad.core.aliasing.writes import keep_as_state
from lazygrad.core.tracer import Watched
from lazygrad.nn.parameter import Buffer, Parameter
from lazygrad.tensors.tensor import Tensor

if TYPE_CHECKING:
    from lazygrad.nn.modules.module import Module

_REGISTRIES = ("_parameters", "_buffers", "_modules")


class Registry(dict[str, Any]):
    """Members by name. Each is also a plain attribute of the owner, so that reading it runs no Python.

    Programs edit `module._modules` and its like directly, so every change here is mirrored there.
    """

    def __init__(self, owner: Members, members: Any = ()) -> None:
        self._owner = weakref.ref(owner)  # a cycle would keep a dropped model's memory until the next collection
        self.update(members)

    def __setitem__(self, name: str, member: Any) -> None:
        if isinstance(member, Tensor):
            keep_as_state(member)
        self.show(name, member)

    def show(self, name: str, member: Any) -> None:
        """Set a member without marking its storage as state. FSDP does so for its temporary whole weights."""
        super().__setitem__(name, member)
        if (owner := self._owner()) is not None and not hasattr(type(owner), name):
            vars(owner)[name] = member

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        if (owner := self._owner()) is not None:
            vars(owner).pop(name, None)

    def update(self, *members: Any, **named: Any) -> None:
        for name, member in dict(*members, **named).items():
            self[name] = member

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def pop(self, name: str, *default: Any) -> Any:
        if name not in self:
            return super().pop(name, *default)
        member = self[name]
        del self[name]
        return member

    def popitem(self) -> tuple[str, Any]:
        name = list(self)[-1]
        return name, self.pop(name)

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Members(Watched):
    """The part of `Module` that registers members and walks them."""

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _is_guarded_whole = False

    def __init__(self) -> None:
        self._parameters, self._buffers, self._modules = {}, {}, {}
        self._non_persistent_buffers_set: set[str] = set()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if name in _REGISTRIES:
            for old in own.get(name, ()):
                own.pop(old, None)
            own[name] = Registry(self, value)
        elif isinstance(value, Parameter) or name in own.get("_parameters", ()):
            self._make_room(name, value, Parameter, "_parameters")
            self.register_parameter(name, value)
        elif isinstance(value, Members) or name in own.get("_modules", ()):
            self._make_room(name, value, Members, "_modules")
            self._modules[name] = value
        elif isinstance(value, Buffer) or name in own.get("_buffers", ()):
            persistent = value.persistent if isinstance(value, Buffer) else name not in self._non_persistent_buffers_set
            self._make_room(name, value, Tensor, "_buffers")
            self.register_buffer(name, value, persistent)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        for registry in _REGISTRIES:
            if name in vars(self).get(registry, ()):
                del vars(self)[registry][name]
                self._non_persistent_buffers_set.discard(name)
                return
        object.__delattr__(self, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for registry in _REGISTRIES:
            setattr(self, registry, state[registry])

    def _make_room(self, name: str, value: Any, kind: type, registry: str) -> None:
        self._check_member(name, value, kind)
        if name in vars(self) and name not in vars(self)[registry]:
            delattr(self, name)

    def _check_member(self, name: str, value: Any, kind: type) -> None:
        if "_parameters" not in vars(self):
            raise AttributeError(f"cannot assign '{name}' before Module.__init__() has been called")
        if value is not None and not isinstance(value, kind):
            expected = "Module" if kind is Members else kind.__name__
            raise TypeError(f"cannot assign {type(value).__name__} to '{name}', which takes a {expected} or None")

    def _register(self, registry: str, name: str, value: Any, kind: type) -> None:
        self._check_member(name, value, kind)
        if not isinstance(name, str):
            raise TypeError(f"a member's name must be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"a member's name cannot be empty or contain a dot, but got '{name}'")
        if name not in vars(self)[registry] and hasattr(self, name):
            raise KeyError(f"attribute '{name}' already exists")
        vars(self)[registry][name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if isinstance(param, Parameter) and param._result_of is not None:
            raise ValueError(f"parameter '{name}' must be a leaf tensor, but it has a gradient history")
        self._register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._register("_buffers", name, tensor, Tensor)
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Module | None) -> None:
        self._register("_modules", name, module, Members)

    register_module = add_module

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
        return self._find(target, "_parameters")

    def get_buffer(self, target: str) -> Tensor:
        return self._find(target, "_buffers")

    def _find(self, target: str, registry: str) -> Any:
        path, _, name = target.rpartition(".")
        members = getattr(self.get_submodule(path), registry)
        if name not in members:
            raise AttributeError(f"'{target}' is not among the {registry[1:]} of {type(self).__name__}")
        return members[name]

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

    def _named(self, registry: str, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
        return self._named_members(lambda module: getattr(module, registry).items(), prefix, recurse, remove_duplicate)

    def _named_members(
        self, get_members_fn: Any, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        seen = {id(None)}
        for path, module in self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]:
            for name, member in get_members_fn(module):
                if id(member) not in seen:
                    if remove_duplicate:
                        seen.add(id(member))
                    yield _join(path, name), member

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named("_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named("_buffers", prefix, recurse, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return self._named("_modules", "", False, True)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (x for _, x in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (x for _, x in self.named_buffers(recurse=recurse))

    def children(self) -> Iterator[Module]:
        return (x for _, x in self.named_children())

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        return (x for _, x in self.named_modules(remove_duplicate=remove_duplicate))
