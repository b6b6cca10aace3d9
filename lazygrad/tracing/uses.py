"""The names that a piece of Python code may use, and how it uses them.

A code object lists its names, but not whether `step` is a global or the method in `optimizer.step()`. The source tells,
where there is one. Without it every name counts as read in both ways, which can cost replays but no results.
"""

from __future__ import annotations

import ast
import enum
import functools
import linecache
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable
from types import CodeType
from typing import NamedTuple

# Among the imports, these stand for `sys.modules[__name__]`, and for any other use of that table with no constant.
OWN_MODULE, ANY_MODULE = "<own>", "<any>"

_PROBES = frozenset({"getattr", "hasattr", "setattr", "delattr"})
_EVALUATORS = frozenset({"globals", "eval", "exec"})
_REFLECTION = _PROBES | _EVALUATORS | {"vars", "dir", "__dict__", "__getattribute__", "__reduce_ex__"}
_REFLECTION |= {"attrgetter", "methodcaller"}
_ANONYMOUS = {
    ast.Lambda: "<lambda>",
    ast.ListComp: "<listcomp>",
    ast.SetComp: "<setcomp>",
    ast.DictComp: "<dictcomp>",
    ast.GeneratorExp: "<genexpr>",
}


class Use(enum.Enum):
    READ = enum.auto()  # or written, or deleted
    CALL = enum.auto()  # only called, so an attribute of that name which is not callable is not meant
    TALLY = enum.auto()  # only advanced by a constant, as in `n += 1` or `log.append("ran")`, and perhaps asserted on
    ASSERT = enum.auto()


class Uses(NamedTuple):
    variables: dict[str, Use]  # globals, builtins and free variables
    attributes: dict[str, Use]
    probed: frozenset[str]  # attributes that it sets or tests for, so that their absence matters
    imports: frozenset[str]  # with a leading dot for each level of a relative one
    is_reflective: bool  # it may read attributes that it does not name
    reads_any_global: bool
    tallied: frozenset[str] = frozenset()  # the local variables that are tallies


class _Survey:
    """Collects the uses of names in some syntax trees."""

    def __init__(self, roots: Iterable[ast.AST]) -> None:
        self.variables: defaultdict[str, set[Use]] = defaultdict(set)
        self.attributes: defaultdict[str, set[Use]] = defaultdict(set)
        self.probed: set[str] = set()
        self.imports: set[str] = set()
        self.loop_variables: set[str] = set()  # of comprehensions, outside which the same name may be a global
        self.is_reflective = False
        self._roles: dict[ast.AST, Use] = {}  # which a node's parent gives it
        self._keyed: set[ast.AST] = set()  # the uses of `sys.modules` that name their module
        for root in roots:
            for node in ast.walk(root):  # parents first
                self._give_roles(node)
                self._note_lookup(node)
                self._note(node, self._roles.get(node, Use.READ))

    def _give_roles(self, node: ast.AST) -> None:
        match node:
            case ast.AugAssign(ast.Subscript(tally, ast.Constant()) | tally, _, ast.Constant()):
                self._roles[tally] = Use.TALLY
            case ast.Call(ast.Attribute(tally, "append") as callee, [ast.Constant()]):
                self._roles[tally], self._roles[callee] = Use.TALLY, Use.CALL
            case ast.Assert():
                self._roles |= dict.fromkeys(ast.walk(node), Use.ASSERT)
            case ast.Call(ast.Name(probe) as callee, [_, ast.Constant(str(name)), *_]) if probe in _PROBES:
                self._roles[callee] = Use.CALL
                self.attributes[name].add(Use.READ)
                self.probed.add(name)
            case ast.Call(ast.Attribute() as callee):
                self._roles[callee] = Use.CALL

    def _note_lookup(self, node: ast.AST) -> None:
        """A look into `sys.modules` counts as an import."""
        match node:
            case (
                ast.Subscript(table, key)
                | ast.Call(ast.Attribute(table, "get"), [key, *_])
                | ast.Compare(key, [ast.In() | ast.NotIn()], [table])
            ) if _is_module_table(table):
                match key:
                    case ast.Constant(str(name)):
                        self.imports.add(name)
                    case ast.Name("__name__"):
                        self.imports.add(OWN_MODULE)
                    case _:
                        self.imports.add(ANY_MODULE)
                self._keyed.add(table)
            case _ if _is_module_table(node) and node not in self._keyed:
                self.imports.add(ANY_MODULE)

    def _note(self, node: ast.AST, use: Use) -> None:
        match node:
            case ast.Name(name):
                self.variables[name].add(use)
                self.is_reflective |= name in _REFLECTION and use is not Use.CALL
            case ast.Attribute(_, name, context):
                self.attributes[name].add(use)
                self.probed.update(() if isinstance(context, ast.Load) else [name])
                self.is_reflective |= name in _REFLECTION
            case ast.Import(aliases):
                self.imports.update(name for x in aliases for name in (x.name, x.name.partition(".")[0]))
            case ast.ImportFrom(module, aliases, level):
                self.imports.add("." * level + (module or ""))
                for alias in aliases:
                    self.attributes[alias.name].add(Use.READ)
            case ast.comprehension(target):
                self.loop_variables.update(x.id for x in ast.walk(target) if isinstance(x, ast.Name))
            case ast.MatchClass():
                self.is_reflective = True


def _is_module_table(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "modules" and getattr(node.value, "id", "").endswith("sys")


def _overall(uses: set[Use]) -> Use:
    if uses - {Use.ASSERT} == {Use.TALLY}:
        return Use.TALLY
    return Use.CALL if uses == {Use.CALL} else Use.READ


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    names, reads_any_global = {*code.co_names, *code.co_freevars}, not _EVALUATORS.isdisjoint(code.co_names)
    nodes = definitions_of(code)
    if not nodes:
        strings = [x for x in code.co_consts if isinstance(x, str) and x.isidentifier()]
        attributes, is_reflective = dict.fromkeys([*code.co_names, *strings], Use.READ), bool(_REFLECTION & names)
        imports = frozenset(sys.modules.keys() & names | ({ANY_MODULE} if {"sys", "modules"} <= names else set()))
        variables = dict.fromkeys(names, Use.READ)
        return Uses(variables, attributes, frozenset(attributes), imports, is_reflective, reads_any_global)
    survey = _Survey(nodes)
    unexplained = dict.fromkeys(names - survey.variables.keys() - survey.attributes.keys(), Use.READ)  # as `_C__x`
    outer = names - ({*code.co_varnames, *code.co_cellvars} - survey.loop_variables)
    return Uses(
        {name: _overall(uses) for name, uses in survey.variables.items() if name in outer} | unexplained,
        {name: _overall(uses) for name, uses in survey.attributes.items()} | unexplained,
        frozenset(survey.probed),
        frozenset(survey.imports),
        survey.is_reflective or "__reduce_ex__" in survey.probed,
        reads_any_global,
        frozenset(name for name, uses in survey.variables.items() if name not in outer and _overall(uses) is Use.TALLY),
    )


def definitions_of(code: CodeType) -> list[ast.AST]:
    """The statements of a function, or the lambdas on its line. It is empty if there is no source."""
    return _definitions(_source(code.co_filename)).get((code.co_name, code.co_firstlineno), [])


def _source(filename: str) -> str:
    if filename == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)]
    linecache.checkcache(filename)  # the module may have been reloaded
    return "".join(linecache.getlines(filename))


@functools.lru_cache(maxsize=16)
def _definitions(source: str) -> dict[tuple[str, int], list[ast.AST]]:
    """The syntax of each function, by the name and the first line of its code. Lambdas may share those."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they were given when it was imported
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    found: defaultdict[tuple[str, int], list[ast.AST]] = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found[node.name, min(x.lineno for x in (node, *node.decorator_list))] += node.body
        elif isinstance(node, ast.expr) and type(node) in _ANONYMOUS:
            found[_ANONYMOUS[type(node)], node.lineno].append(node)
    return found
