"""Makes the public functions, methods and properties that `__torch_function__` can take over.

Each public name gets an *entry*, a function of its own, since a handler tells `torch.add` from `Tensor.add` by
identity. An entry runs its implementation's very code until `redirection` sends it to its route. The implementation is
redirected too, so a layer or a distribution that imports it directly reports the call as the entry's.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from lazygrad.core.aliasing.hidden_bases import with_hidden_bases
from lazygrad.core.base import TensorBase
from lazygrad.core.overriding import conventions, redirection
from lazygrad.core.overriding.protocol import PLAIN_TYPES, has_handler, overriders, state
from lazygrad.core.overriding.routes import Hidden, Opaque, Route, route_for

_OPERAND_NAMES = frozenset({"other", "exponent", "src", "source", "mask", "condition", "values", "weight"})
_OPERAND_TYPES = frozenset({"Tensor", "Tensor | None", "Tensor | float", "Operand", "Operand | None"})

_routes: dict[Any, Route] = {}  # of the entries, and of their implementations
_shared: dict[tuple[Any, str], FunctionType] = {}  # the entries that `torch` and `nn.functional` have in common


def _guarded(route: Route) -> Any:
    """An entry that also finds handlers on operands that are not tensors, for which no `__init_subclass__` ran.

    It checks the first operand. Such an operand elsewhere makes the implementation fail, and is looked for only then.
    The extra frame costs a tenth of a call, so operators, and methods that take no other tensor, do without it.
    """
    run, sequences = route.run, (list, tuple)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if args and (type(args[0]) in PLAIN_TYPES or type(args[0]) in sequences):
            try:
                return run(*args, **kwargs) if kwargs else run(*args)
            except Exception:
                if not overriders((*args, *kwargs.values())):
                    raise
        return route.take(args, kwargs)

    return guarded


def foreign_operand(operator: Any, x: TensorBase, other: Any) -> Any:
    """What a binary operator's implementation returns for an operand that it cannot take."""
    if state.subclasses_enabled and has_handler(type(other)) and not isinstance(other, TensorBase):
        return _routes[operator].take((x, other), {})
    return NotImplemented


def entry_for(function: Any, name: str, *, guard: bool = False, package: str = "lazygrad") -> Any:
    """A public function that does what `function` does. `name` is its path from the package, as in `linalg.inv`."""
    run = _routes[function].run if function in _routes else redirection.copy_of(function)
    route = route_for(name)(name, with_hidden_bases(name.rpartition(".")[2], run))
    entry = _guarded(route) if guard and not isinstance(route, Opaque | Hidden) else redirection.copy_of(route.run)
    module, _, entry.__name__ = name.rpartition(".")
    is_method = module.startswith("Tensor")
    entry.__module__ = f"{package}.{module}" if module and not is_method else package
    entry.__qualname__ = name if is_method else entry.__name__
    entry.__doc__, entry.__annotations__ = function.__doc__, function.__annotations__
    entry.__dict__ = {"__wrapped__": route.run} | vars(function)
    route.entry = route.func = entry
    is_entry = function in _routes and _routes[function].entry is function
    for x in (entry,) if is_entry else (entry, function):
        _routes[x] = route
        redirection.register(x, route.take)
    return entry


def register_in_place(function: Any, kind: type[Route]) -> None:
    """Make a function its own entry."""
    route = _routes[function] = kind(function.__qualname__, redirection.copy_of(function))
    route.entry = route.func = function
    redirection.register(function, route.take)


def publish_functions(
    namespace: dict[str, Any], module: str, names: Iterable[str] | None = None, package: str = "lazygrad"
) -> None:
    """Replace the named functions, or those of `__all__`, by their entries. `module` is empty for the package's top."""
    for name in namespace["__all__"] if names is None else list(names):
        function, path = namespace[name], f"{module}.{name}".lstrip(".")
        if not isinstance(function, FunctionType) or path in conventions.IGNORED:
            continue
        if not module and (function, name) in _shared:
            namespace[name] = _shared[function, name]
            continue
        entry = namespace[name] = entry_for(function, path, guard=True, package=package)
        if path in conventions.BUILT_IN_FUNCTIONALS:
            _shared[function, name] = entry
        if path in conventions.AS_METHOD:
            _routes[entry].func = getattr(TensorBase.tensor_type, conventions.AS_METHOD[path])


def publish_package(top: dict[str, Any]) -> None:
    """Publish the operations of the package, given its namespace. `nn.functional` has published its own."""
    publish_functions(vars(top["nn"].init), "nn.init", ["constant_", "kaiming_uniform_", "normal_", "uniform_"])
    publish_functions(vars(top["autograd"]), "autograd", ["backward", "grad"])
    for module in ("fft", "linalg", "special"):
        publish_functions(vars(top[module]), module)
    # These come last, so that an implementation with several names reports itself by the shortest.
    operations = [name for name, x in top.items() if getattr(x, "__module__", "").startswith(conventions.PACKAGES)]
    publish_functions(top, "", [name for name in operations if not name.startswith("_")])


def publish_members(cls: type) -> None:
    """Give `Tensor` an entry for each public method and property that it has or inherits."""
    PLAIN_TYPES.add(cls)
    members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    for name, member in members.items():
        path = f"Tensor.{name}"
        is_private = name.startswith("_") and not name.endswith("__") and path not in conventions.UNDERSCORED
        if is_private or path in conventions.IGNORED:
            continue
        if isinstance(member, FunctionType):
            setattr(cls, name, entry_for(member, path, guard=not name.startswith("_") and _takes_operand(member)))
        elif isinstance(member, staticmethod):
            setattr(cls, name, staticmethod(entry_for(member.__func__, path)))
        elif isinstance(member, property):
            setattr(cls, name, _property_for(member, path))
    for path, method in conventions.AS_METHOD.items():
        if path.startswith("Tensor."):
            _routes[getattr(cls, path.removeprefix("Tensor."))].func = getattr(cls, method)


def _takes_operand(method: FunctionType) -> bool:
    """Whether a method takes a tensor other than `self`."""
    code = inspect.unwrap(method).__code__
    names, kinds = code.co_varnames[1 : code.co_argcount], method.__annotations__
    return any(name in _OPERAND_NAMES or kinds.get(name) in _OPERAND_TYPES for name in names)


def _property_for(original: property, path: str) -> property:
    accessors = {"__get__": original.fget, "__set__": original.fset, "__delete__": original.fdel}
    entries: dict[str, Any] = {name: x and entry_for(x, f"{path}.{name}") for name, x in accessors.items()}
    published = property(entries["__get__"], entries["__set__"], entries["__delete__"], original.__doc__)
    for name, entry in entries.items():
        if entry:
            _routes[entry].func = getattr(published, name)
    return published


def path_of(func: Any) -> str | None:
    """The path from the package of what a handler was given as `func`."""
    if isinstance(owner := getattr(func, "__self__", None), property):
        func = {"__get__": owner.fget, "__set__": owner.fset, "__delete__": owner.fdel}.get(func.__name__)
    return _routes[func].name if func in _routes else None
