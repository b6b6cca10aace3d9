"""Modules that hold other modules, or parameters, by position or by key."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from lazygrad.nn.modules.module import Module
from lazygrad.nn.parameter import Parameter
from lazygrad.tensors.tensor import Tensor

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _OfModules(Module):
    @property
    def _items(self) -> dict[str, Any]:
        return self._modules

    def _put(self, name: str, item: Any) -> None:
        self.add_module(name, item)

    def _take(self, name: str) -> Any:
        return self._modules.pop(name)


class _OfParameters(Module):
    _others: frozenset[str] = frozenset()  # parameters set as plain attributes, which are not items

    @property
    def _items(self) -> dict[str, Any]:
        others = self._others
        return {k: x for k, x in self._parameters.items() if k not in others} if others else self._parameters

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        is_new = name not in self._parameters
        super().register_parameter(name, param)
        if is_new:
            self._others |= {name}

    def _put(self, name: str, item: Any) -> None:
        plain = isinstance(item, Tensor) and not isinstance(item, Parameter)
        super().register_parameter(name, Parameter(item) if plain else item)
        if name in self._others:
            self._others -= {name}

    def _take(self, name: str) -> Any:
        item = self._items[name]
        del self._parameters[name]
        return item

    def extra_repr(self) -> str:
        described = {k: x if x is None else f"Parameter of shape {tuple(x.shape)}" for k, x in self._items.items()}
        return "\n".join(f"({name}): {text}" for name, text in described.items())


class _List(Module):
    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items.values())

    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for a {type(self).__name__} of length {len(self)}")
        return list(self._items)[index]

    def _slice(self, index: slice) -> Any:
        return self.__class__(list(self)[index])  # type: ignore[call-arg]

    def _renumber(self, items: list[Any]) -> None:
        for name in list(self._items):
            self._take(name)
        self.extend(items)

    def __getitem__(self, index: int | slice) -> Any:
        return self._slice(index) if isinstance(index, slice) else self._items[self._name_at(index)]

    def __setitem__(self, index: int, item: Any) -> None:
        self._put(self._name_at(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __iadd__(self, items: Iterable[Any]) -> Self:
        return self.extend(items)

    def append(self, item: Any) -> Self:
        self._put(str(len(self)), item)
        return self

    def extend(self, items: Iterable[Any]) -> Self:
        for item in list(items):
            self.append(item)
        return self

    def insert(self, index: int, module: Any) -> Self:
        items = list(self)
        self._renumber([*items[:index], module, *items[index:]])
        return self

    def pop(self, key: int | slice) -> Any:
        item = self[key]
        del self[key]
        return item


class Sequential(_OfModules, _List):
    """Calls its modules in order, each on the result of the one before. One ordered dictionary may name them."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, module in args[0].items() if named else enumerate(args):
            self.add_module(str(name), module)

    def _slice(self, index: slice) -> Any:
        return self.__class__(dict(list(self._modules.items())[index]))

    def __add__(self, other: Sequential) -> Sequential:
        if not isinstance(other, Sequential):
            raise ValueError(f"only a Sequential can be added to a Sequential, not {type(other).__name__}")
        return Sequential(*self, *other)

    def __mul__(self, count: int) -> Sequential:
        if operator.index(count) <= 0:
            raise ValueError(f"a Sequential can only be repeated a positive number of times, not {count}")
        return Sequential(*list(self) * count)

    __rmul__ = __mul__

    def __imul__(self, count: int) -> Self:
        return self.extend(list(self * count)[len(self) :])

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            input = module(input)
        return input


class ModuleList(_OfModules, _List):
    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])


class ParameterList(_OfParameters, _List):
    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class _Dict(Module):
    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        self._take(key)

    def keys(self) -> KeysView[str]:
        return self._items.keys()

    def values(self) -> ValuesView[Any]:
        return self._items.values()

    def items(self) -> ItemsView[str, Any]:
        return self._items.items()

    def pop(self, key: str) -> Any:
        return self._take(key)

    def clear(self) -> None:
        for name in list(self._items):
            self._take(name)

    def update(self, items: Any) -> None:
        for key, item in dict(items).items():
            self[key] = item


class ModuleDict(_OfModules, _Dict):
    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterDict(_OfParameters, _Dict):
    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)

    def update(self, items: Any) -> None:
        # PyTorch sorts the keys of other mappings, and the order of parameters decides an optimizer's state dict.
        super().update(
            sorted(items.items()) if isinstance(items, Mapping) and not isinstance(items, OrderedDict) else items
        )

    def get(self, key: str, default: Any = None) -> Any:
        return self._items.get(key, default)
