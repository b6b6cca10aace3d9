"""The names that a function reads, found in its source.

A *name* is a variable, an attribute or a constant key, and stands for whatever is held under it anywhere. In
`self.options["k"] * x`, "k" is a *member* of "options", which is a member of "self". If "options" has no other use,
the rest of that dictionary may change. Once it *escapes*, as in `f(self.options)`, any name may be read from it.
"""

from __future__ import annotations

import ast
import functools
import re
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from lazygrad.tracing.uses import definitions_of

Name: TypeAlias = Any  # a string, an integer key, an `ItemOf`, a class, or a marker

# How the object under a name is used. They are bits, since `enum.Flag` is slow.
CALLED, KEYED, INDEXED, ESCAPES = 1, 2, 4, 8
REFLECTED, DISPATCHED = 16, 32  # any of its own attributes may be read; and, as by `getattr`, any of its class's

GROWING = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "setdefault"})
_CHANGING = GROWING | {"pop", "popleft", "popitem", "remove", "discard", "clear", "__setitem__"}
_LOGGING = frozenset(
    {"print", "debug", "info", "warn", "warning", "warning_once", "error", "log", "log_dict"}
    | {f"add_{kind}" for kind in ("scalar", "scalars", "histogram", "image", "images", "text")}
    | {"set_description", "set_postfix"}
)
_REFLECTING = frozenset({"getattr", "hasattr", "vars", "asdict", "astuple"})
_FORWARDING = frozenset({"__getattr__", "__getattribute__"})  # they look up a name that other code has spelled out


class ItemOf(NamedTuple):
    """The name for `x[i]`, where `i` is a variable from outside."""

    container: Name


class Flow(NamedTuple):
    """What a statement reads, with the tests that it is under."""

    target: Name | None  # None if it may change the result. Otherwise it does only if this name is read.
    sources: frozenset[Name]


class Reads:
    """The reads of one code object, with those of the functions that are defined in it."""

    def __init__(self, code: types.CodeType) -> None:
        self.uses: defaultdict[Name, int] = defaultdict(int)
        self.members: defaultdict[Name, set[Name]] = defaultdict(set)  # under None, those of any object
        self.name = code.co_name
        self.variables: set[str] = set()
        self.attributes: set[Name] = set()  # and constant keys, of whatever owner
        self.imports: set[tuple[str, str]] = set()  # a module, and the name that holds it
        self.probed: set[Name] = set()  # those whose absence matters
        self.written: set[Name] = set()
        self.overwritten: set[Name] = set()  # the attributes of `first` that each call sets
        self.always_called: set[Name] = set()  # by statements that are under no test
        self.indices: set[Name] = set()
        self.returned: set[Name] = set()  # by a `forward`, to code whose reads are not among these
        self.flows: list[Flow] = []
        self.reflects = False  # whether it computes names, and looks them up on objects that have no name here
        self.has_effect = False  # whether it returns something new, or writes to a tensor
        self.sets_attributes = False
        self.parameters = code.co_varnames[: code.co_argcount]
        self.first = self.parameters[0] if self.parameters else None
        self.outer_names = frozenset(name for inner in codes_in(code) for name in inner.co_names)  # with the globals
        spelled: set[Any] = {*self.outer_names, *code.co_freevars} - {"__class__"}
        self.evaluates = not spelled.isdisjoint(["globals", "eval", "exec"])
        if nodes := definitions_of(code):
            spelled -= _Reader(self, code, nodes).spelled
        else:
            self.has_effect, self.reflects = True, not spelled.isdisjoint(_REFLECTING)
            spelled |= {x for inner in codes_in(code) for x in inner.co_consts if type(x) is str}
            spelled |= {*self.parameters}
            self.imports |= {(name, name) for name in code.co_names}
            self.probed |= spelled
        if nodes and code.co_name in _FORWARDING:
            self.uses[self.first] &= ~ESCAPES
        self._assume_read(spelled)

    def _assume_read(self, names: set[str]) -> None:
        """For names that the source does not explain, such as `_Class__private`, or all if there is no source."""
        self.uses.update(dict.fromkeys(names, ESCAPES))
        self.members[None] |= names
        self.variables |= names
        self.flows.append(Flow(None, frozenset(names)))


reads_of = functools.lru_cache(maxsize=4096)(Reads)


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            yield from codes_in(inner)


def _last_name(node: ast.AST) -> str | None:
    while isinstance(node, ast.Subscript):
        node = node.value
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _constant(node: ast.AST) -> Name | None:
    match node:
        case ast.Constant(str(key) | int(key)):
            return key
        case ast.UnaryOp(ast.USub(), ast.Constant(int(key))):
            return -key
    return None


def _writes_in_place(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, name) | ast.Name(name), _, keywords):
            return (name[-1] == "_" and name[0] != "_") or any(x.arg in ("out", "inplace") for x in keywords)
    return False


class _Reader:
    """Fills in a `Reads` from statements. Those that only log, assert or raise are left out."""

    def __init__(self, reads: Reads, code: types.CodeType, nodes: Sequence[ast.AST]) -> None:
        self._reads, self._code_name = reads, code.co_name
        self._locals = {*code.co_varnames, *code.co_cellvars}
        self._sources: set[Name] = set()  # of the expression that is being read
        self._statements: list[tuple[Name | None, Sequence[ast.AST]]] = []
        self._exits: list[ast.AST] = []  # the tests under which it leaves early, on which all else depends
        everything = [node for root in nodes for node in ast.walk(root)]
        self.spelled = {_last_name(node) for node in everything if isinstance(node, ast.Name | ast.Attribute)}
        self._catches = any(isinstance(node, ast.Try) for node in everything)
        self._assigned = {x.id for x in everything if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        # A constructor or a property's setter is reached by its name alone, so its writes are no sign of a cache.
        decorators = [_last_name(x) for node in nodes for x in getattr(node, "decorator_list", ())]
        self._keeps_up = code.co_name != "__init__" and "setter" not in decorators
        self._block(nodes, ())
        known: dict[ast.AST, set[Name]] = {}
        for target, parts in self._statements:
            for part in (parts := [*parts, *self._exits]):
                if part not in known:
                    self._sources = known[part] = set()
                    self._read(part, 0 if isinstance(getattr(part, "ctx", None), ast.Store) else ESCAPES)
            reads.flows.append(Flow(target, frozenset().union(*map(known.__getitem__, parts))))

    def _block(self, nodes: Iterable[ast.AST], tests: tuple[ast.AST, ...]) -> None:
        for node in nodes:
            match node:
                case ast.If(test, body, others) | ast.While(test, body, others):
                    self._block([*body, *others], (*tests, test))
                case ast.For(target, items, body, others):
                    self._assign(target, [items], tests)
                    self._block([*body, *others], (*tests, items))
                case ast.With(items, body):
                    self._statements.append((None, [*tests, *items]))
                    self._block(body, tests)
                case ast.Try(body, handlers, others, last):
                    self._reads.probed |= {x.attr for y in body for x in ast.walk(y) if isinstance(x, ast.Attribute)}
                    self._block([*body, *(x for handler in handlers for x in handler.body), *others, *last], tests)
                case ast.FunctionDef(_, parameters, body, decorators):
                    self._statements.append(
                        (None, [*parameters.defaults, *filter(None, parameters.kw_defaults), *decorators])
                    )
                    self._block(body, tests)
                case ast.Lambda(_, body):
                    is_void = isinstance(body, ast.Call) and _last_name(body.func) in _CHANGING - {"add"} | {"print"}
                    self._block([ast.Expr(body) if is_void else ast.Return(body)], tests)
                case ast.Return(None | ast.Constant(None)) | ast.Break() | ast.Continue():
                    self._exits += tests
                case ast.Raise() | ast.Assert():
                    self._exits += [*tests, node] if self._catches else []
                case _:
                    self._statement(node, tests)

    def _statement(self, node: ast.AST, tests: tuple[ast.AST, ...]) -> None:
        reads = self._reads
        if not (tests or self._exits):
            reads.always_called |= {_last_name(x.func) for x in ast.walk(node) if isinstance(x, ast.Call)}
        if any(map(_writes_in_place, ast.walk(node))):
            reads.has_effect = True
            self._statements.append((None, [*tests, node]))
        match node:
            case ast.Return(value):
                if self._code_name == "forward":
                    reads.returned |= {_last_name(x) for x in getattr(value, "elts", [value])} - self._locals
                name = getattr(value, "id", None)
                reads.has_effect |= name not in reads.parameters[-1:] or name in self._assigned
                self._statements.append((None, [*tests, node]))
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, [value], tests)
            case ast.AnnAssign(target, _, value):
                self._assign(target, [value] if value else [], tests)
            case ast.AugAssign(target, _, value):
                self._assign(target, [value, ast.Tuple([target], ast.Load())], (*tests, value), is_in_place=True)
            case ast.Expr(ast.Call(callee)) if _last_name(callee) in _LOGGING:
                pass
            case ast.Expr(ast.Call(ast.Attribute(container, method))) if method in _CHANGING:
                may_be_alias = _last_name(container) in self._locals
                self._statements.append((None if may_be_alias else _last_name(container), [*tests, node]))
            case ast.Import(aliases):
                for x in aliases:
                    module = x.name if x.asname else x.name.partition(".")[0]
                    reads.imports.add((module, x.asname or module))
                    self.spelled |= {x.name, *x.name.split(".")}
            case ast.ImportFrom(module, aliases, level):
                reads.imports.add((path := "." * level + (module or ""), path))
                reads.members[path] |= {x.name for x in aliases}
                reads.uses.update({x.name: ESCAPES for x in aliases if x.asname})
                self.spelled |= {module or "", *(x.name for x in aliases)}
            case ast.Pass() | ast.Global() | ast.Nonlocal() | ast.Expr(ast.Constant()):
                pass
            case _:
                reads.sets_attributes |= any(_last_name(x) == "setattr" for x in ast.walk(node))
                self._statements.append((None, [*tests, node]))

    def _assign(
        self, node: ast.AST, values: list[ast.AST], tests: Sequence[ast.AST], is_in_place: bool = False
    ) -> None:
        reads, name = self._reads, _last_name(node)
        if isinstance(node, ast.Tuple | ast.List | ast.Starred):
            for part in getattr(node, "elts", None) or [getattr(node, "value", ast.Pass())]:
                self._assign(part, values, tests)
            return
        base = node
        while isinstance(base, ast.Subscript):
            base = base.value
        is_local = isinstance(base, ast.Name) and name in self._locals
        may_be_tensor = name == "data" or (is_local and (is_in_place or base is not node))
        reads.has_effect |= may_be_tensor
        if not is_local and self._keeps_up:
            reads.written.add(name)
            if isinstance(node, ast.Attribute):
                reads.sets_attributes = True
                if isinstance(node.value, ast.Name) and node.value.id == reads.first and not tests:
                    reads.overwritten.add(name)
        self._statements.append((None if may_be_tensor else name, [*tests, *values, node]))

    def _name(self, name: Name, use: int) -> Name:
        self._reads.uses[name] |= use
        self._sources.add(name)
        return name

    def _member(self, owner: Name | None, name: Name, use: int) -> Name:
        self._reads.attributes.add(name)
        if owner is not None:
            self._reads.members[owner].add(name)
        return self._name(name, use)

    def _read(self, node: ast.AST | None, use: int) -> Name | None:
        """Note the reads of an expression whose value has that use. Returns the name of that value, if it has one."""
        match node:
            case ast.Name(name):
                self._reads.variables.add(name)
                return self._name(name, use)
            case ast.Attribute(ast.Constant(str(template)), "format"):
                self._reads.reflects |= re.search(r"\{\w*\.", template) is not None
            case ast.Attribute(owner, "__dict__"):
                self._reflect(owner, REFLECTED)
            case ast.Attribute(owner, name):
                return self._member(self._read(owner, 0), name, use)
            case ast.Subscript(owner, index, ast.Store()):
                self._read(index, ESCAPES)
                self._member(self._read(owner, 0), "__setitem__", CALLED)
            case ast.Subscript(owner, index) if (key := _constant(index)) is not None:
                return self._member(self._read(owner, KEYED), key, use)
            case ast.Subscript(owner, ast.Name() | ast.Attribute() as index) if _last_name(index) not in self._assigned:
                self._reads.indices.add(self._read(index, ESCAPES))
                return self._name(ItemOf(self._read(owner, INDEXED)), use)
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
                self._read(left, 0)
                self._read(right, 0)
            case ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [owner]):
                self._reads.probed.add(self._member(self._read(owner, KEYED), key, 0))
            case ast.Call():
                return self._call(node, use)
            case ast.MatchClass():
                self._reads.reflects = True
                self._read_all(ast.iter_child_nodes(node))
            case ast.AST():
                self._read_all(ast.iter_child_nodes(node))
        return None

    def _read_all(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self._read(node, ESCAPES)

    def _call(self, node: ast.Call, use: int) -> Name | None:
        match node.func, node.args:
            case ast.Name("super"), _ if self._reads.first is not None:
                return self._name(self._reads.first, use)
            case ast.Name("isinstance"), [x, _]:
                self._read(x, 0)
                return None
            case ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *rest]:
                holder = self._read(owner, 0)
            case ast.Attribute(owner, "__getattribute__"), [ast.Constant(str(name)), *rest] if name != "__dict__":
                holder = self._read(owner, 0)
            case ast.Attribute(owner, "get"), [ast.Constant(str(name)), *rest]:
                self._member(holder := self._read(owner, KEYED), "get", CALLED)
            case ast.Name(callee) | ast.Attribute(_, callee), [owner, *rest] if callee in _REFLECTING:
                self._reflect(owner, REFLECTED | (DISPATCHED if callee == "getattr" else 0))
                self._read_all(rest)
                return None
            case callee, arguments:
                self._read(callee, CALLED)
                if isinstance(callee, ast.Attribute) and callee.attr in _CHANGING:
                    self._reads.written.add(_last_name(callee.value))
                elif isinstance(callee, ast.Attribute) and callee.attr == "get":
                    self._read(callee.value, ESCAPES)
                self._read_all([*arguments, *node.keywords])
                return None
        self._read_all(rest)
        self._reads.probed.add(name)
        return self._member(holder, name, use)

    def _reflect(self, owner: ast.AST, use: int) -> None:
        if self._code_name in _FORWARDING:
            self._read(owner, ESCAPES)
            return
        name = self._read(owner, ESCAPES | use)
        self._reads.reflects |= name is None or (name in self._locals and name != "self")
