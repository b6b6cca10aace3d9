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
_REFLECTING = frozenset({"getattr", "hasattr", "vars", "asdict", "astuple"})
_FORWARDING = frozenset({"__getattr__", "__getattribute__"})  # they look up a name that other code has spelled out


class ItemOf(NamedTuple):
    """The name for `x[i]`, where `i` is a variable from outside."""

    container: Name


class Reads:
    """The reads of one code object, with those of the functions that are defined in it."""

    def __init__(self, code: types.CodeType) -> None:
        self.uses: defaultdict[Name, int] = defaultdict(int)
        self.members: defaultdict[Name, set[Name]] = defaultdict(set)  # under None, those of any object
        self.variables: set[str] = set()
        self.attributes: set[Name] = set()  # and constant keys, of whatever owner
        self.imports: set[tuple[str, str]] = set()  # a module, and the name that holds it
        self.probed: set[Name] = set()  # those whose absence matters
        self.assigned: set[Name] = set()  # the attributes that it sets, perhaps through a property
        self.returned: set[Name] = set()  # by a `forward`, to code whose reads are not among these
        self.reflects = False  # whether it computes names, and looks them up on objects that have no name here
        self.first = code.co_varnames[0] if code.co_argcount else None
        self.outer_names = frozenset(name for inner in codes_in(code) for name in inner.co_names)  # with the globals
        spelled: set[Any] = {*self.outer_names, *code.co_freevars} - {"__class__"}
        self.evaluates = not spelled.isdisjoint(["globals", "eval", "exec"])
        if nodes := definitions_of(code):
            spelled -= _Reader(self, code, nodes).spelled
        else:
            self.reflects = not spelled.isdisjoint(_REFLECTING)
            spelled |= {x for inner in codes_in(code) for x in inner.co_consts if type(x) is str}
            spelled |= {*code.co_varnames[: code.co_argcount]}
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


class _Reader:
    """Fills in a `Reads` from syntax trees. Errors that nothing catches are left out, since they lead to much code."""

    def __init__(self, reads: Reads, code: types.CodeType, nodes: Sequence[ast.AST]) -> None:
        self._reads, self._code_name = reads, code.co_name
        self._locals = {*code.co_varnames, *code.co_cellvars}
        everything = [node for root in nodes for node in ast.walk(root)]
        self.spelled = {_last_name(node) for node in everything if isinstance(node, ast.Name | ast.Attribute)}
        self._catches = any(isinstance(node, ast.Try) for node in everything)
        self._assigned = {x.id for x in everything if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        self._read_all(nodes)

    def _statement(self, node: ast.stmt) -> None:
        reads = self._reads
        match node:
            case ast.Raise() if not self._catches:
                return
            case ast.Assert(test) if not self._catches:
                return self._read_all([test])
            case ast.FunctionDef(_, parameters, body, decorators):
                return self._read_all([*parameters.defaults, *filter(None, parameters.kw_defaults), *decorators, *body])
            case ast.AnnAssign(target, _, value):
                return self._read_all(filter(None, [target, value]))
            case ast.Try(body):
                reads.probed |= {x.attr for y in body for x in ast.walk(y) if isinstance(x, ast.Attribute)}
            case ast.Return(ast.expr() as value) if self._code_name == "forward":
                reads.returned |= {_last_name(x) for x in getattr(value, "elts", [value])} - self._locals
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
        self._read_all(ast.iter_child_nodes(node))

    def _name(self, name: Name, use: int) -> Name:
        self._reads.uses[name] |= use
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
            case ast.Attribute(owner, name, ast.Store()):  # what `+=` reads goes back to the same place
                self._read(owner, 0)
                self._reads.assigned |= set() if self._code_name == "__init__" else {name}
            case ast.Attribute(owner, name):
                return self._member(self._read(owner, 0), name, use)
            case ast.Subscript(owner, index, ast.Store()):
                self._read(index, ESCAPES)
                self._member(self._read(owner, 0), "__setitem__", CALLED)
            case ast.Subscript(owner, index) if (key := _constant(index)) is not None:
                return self._member(self._read(owner, KEYED), key, use)
            case ast.Subscript(owner, ast.Name() | ast.Attribute() as index) if _last_name(index) not in self._assigned:
                self._read(index, ESCAPES)
                return self._name(ItemOf(self._read(owner, INDEXED)), use)
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
                self._read(left, 0)
                self._read(right, 0)
            case ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [owner]):
                self._reads.probed.add(self._member(self._read(owner, KEYED), key, 0))
            case ast.Call():
                return self._call(node, use)
            case ast.stmt():
                self._statement(node)
            case ast.MatchClass():
                self._reads.reflects = True
                self._read_all(ast.iter_child_nodes(node))
            case ast.AST():
                self._read_all(ast.iter_child_nodes(node))
        return None

    def _read_all(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self._read(node, 0 if isinstance(getattr(node, "ctx", None), ast.Store) else ESCAPES)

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
                if isinstance(callee, ast.Attribute) and callee.attr == "get":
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
