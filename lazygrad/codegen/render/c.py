"""Kernel IR as CUDA C or OpenCL C. A value that is used once is printed where it is used."""

from __future__ import annotations

import math
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from lazygrad.codegen import ir
from lazygrad.codegen.ir import Array, Reg
from lazygrad.codegen.render.dialects import Dialect
from lazygrad.codegen.render.text import half_bits
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op

STATIC_SHARED_BYTES = 48 << 10  # CUDA gives more only as one block whose size the launch states
REGISTERS = 1 << 16  # of one of NVIDIA's multiprocessors
MAX_INLINED = 56  # characters

_ATOM, _UNARY, _TERNARY = 9, 8, 0  # precedences. Those of the binary operators lie between.
_BINARY: dict[str, tuple[str, int]] = {
    **{op: (sign, 7) for op, sign in ((Op.MUL, "*"), (Op.DIV, "/"), (Op.REM, "%"))},
    **{op: (op, 7) for op in (ir.INDEX_MUL, ir.INDEX_DIV, ir.INDEX_REM)},
    **{op: (sign, 6) for op, sign in ((Op.ADD, "+"), (Op.SUB, "-"), (ir.INDEX_ADD, "+"))},
    **{op: (sign, 4) for op, sign in ((Op.LT, "<"), (Op.LE, "<="), (Op.EQ, "=="), (Op.NE, "!="))},
    **{op: (sign, 3) for op, sign in ((Op.AND, "&"), (Op.OR, "|"), (Op.XOR, "^"), (Op.SHL, "<<"), (Op.SHR, ">>"))},
}
_PREFIXES = frozenset({Op.NEG, Op.NOT})
_OPERATORS = frozenset({*_BINARY, *_PREFIXES})
_WRAPPING = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.SHL, Op.NEG})
_CONSTRAINTS = {dtypes.int32: "r", dtypes.int64: "l", dtypes.float32: "f", dtypes.float64: "d"}


@dataclass(slots=True)
class _Text:
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def dynamic_shared_bytes(kernel: ir.KernelIR) -> int:
    return kernel.nbytes("shared") if kernel.nbytes("shared") > STATIC_SHARED_BYTES else 0


def render(kernel: ir.KernelIR, dialect: Dialect) -> str:
    return _Printer(kernel, dialect).kernel(kernel)


def _movable(body: Sequence[ir.Statement], uses: Counter[Reg]) -> set[Reg]:
    """The values whose one use follows with no side effect between."""
    movable: set[Reg] = set()
    waiting: set[Reg] = set()
    for statement in body:
        if waiting and type(statement) is not ir.For:  # its bound is evaluated on every turn
            movable |= waiting.intersection(ir.operands(statement))
        if isinstance(statement, (ir.Let, ir.Load)):
            if uses[statement.result] == 1 and getattr(statement, "op", None) not in (ir.EXCHANGE, ir.UNIFORM):
                waiting.add(statement.result)
            continue
        waiting.clear()
        for block in ir.blocks_of(statement):
            movable |= _movable(block, uses)
    return movable


@lru_cache(maxsize=512)
def _wrapped(text: str, drop_whitespace: bool) -> list[str]:
    return textwrap.wrap(text, 110, drop_whitespace=drop_whitespace)


def _has_word(code: str, word: str) -> bool:
    return word in code and re.search(rf"{word}\b(?<!\w{word})", code) is not None


def _definition(instruction: ir.Instruction, dialect: Dialect) -> str:
    """The function for an instruction, from its parameters on."""
    parameters, outputs, inputs = [], [], []
    for mark, span in (("=", instruction.results), ("+", instruction.updated)):
        if span:
            parameters.append(f"{dialect.types[span.first.array.dtype]} *r")
            outputs += [f'"{mark}{_CONSTRAINTS[span.first.array.dtype]}"(r[{n}])' for n in range(span.length)]
    for name, x in zip("abcdefgh", instruction.args, strict=False):
        kind = f"{dialect.types[x.dtype]} " if isinstance(x, Reg) else f"{dialect.spaces['global']}const void *"
        parameters.append(kind + name)
        inputs.append(f'"{_CONSTRAINTS[x.dtype] if isinstance(x, Reg) else "l"}"({name})')
    text = [f'"{piece}"' for piece in _wrapped(instruction.text, False) or [""]]
    operands = f': {", ".join(outputs)} : {", ".join(inputs)} : "memory");'.replace("  ", " ").replace(": :", "::")
    lines = [*text, *_wrapped(operands, True)]
    body = (" " if sum(map(len, lines)) < 100 else "\n    ").join(lines)
    return f"({', '.join(parameters)}) {{\n  asm volatile({body}\n}}"


class _Printer:
    def __init__(self, kernel: ir.KernelIR, dialect: Dialect) -> None:
        self.dialect, self.lines, self.count = dialect, list[str](), 0
        self.texts: dict[Reg, _Text] = {}
        self.functions: dict[str, list[str]] = {}
        statements = list(ir.statements(kernel.body))
        self.uses = Counter(chain.from_iterable(map(ir.operands, statements)))
        self.movable = _movable(kernel.body, self.uses)
        # Told that nothing else writes through a pointer, the compiler could move its loads before a wait.
        waits = kernel.starts_early or any(type(x) is ir.Barrier and x.scope == "global" for x in statements)
        self.restrict = "" if waits else f"{dialect.restrict} "

    def kernel(self, kernel: ir.KernelIR) -> str:
        d, dynamic = self.dialect, self.dialect.has_dynamic_shared and dynamic_shared_bytes(kernel) > 0
        if dynamic:
            self.lines.append("  extern __shared__ __align__(1024) char shared[];")
        self.lines += [f"  {self.declare(array, dynamic)}" for array in kernel.arrays]
        for x, source in ((kernel.block, d.block), (kernel.thread, d.thread)):
            self.lines += [f"  const int {x.name} = {source};"] * (x in self.uses)
        self.block(kernel.body, "  ")
        resident = f", {kernel.resident}" * (kernel.resident > 0)
        cluster = f"__cluster_dims__({kernel.cluster}, 1, 1) " * (kernel.cluster > 1)
        entry = d.entry.format(name=kernel.name, threads=kernel.threads, resident=resident, cluster=cluster)
        registers = min(REGISTERS // (max(kernel.resident, 1) * kernel.threads) // 8 * 8, 255)
        entry = d.register_limit.format(registers) * (kernel.resident > 0) + entry
        parameters = ",\n    ".join(map(self.parameter, kernel.parameters.values()))
        code = "\n".join([f"{entry}(\n    {parameters}) {{", *self.lines, "}", ""])
        helpers = [text for word, text in d.helpers.items() if _has_word(code, word)]
        for name, definitions in self.functions.items():
            helpers += [f"{d.function} void {name}{n or ''}{x}" for n, x in enumerate(definitions)]
        return "\n".join([*(f"// {line}" for line in kernel.heading), *helpers, "", code])

    def parameter(self, x: Reg | Array) -> str:
        d = self.dialect
        if isinstance(x, Reg):
            return f"const {d.types[x.dtype]} {x.name}"
        if x.space == "map":
            return f"const __grid_constant__ TensorMap {x.name}"
        return f"{d.spaces['global']}{'const ' * (not x.written)}{d.types[x.dtype]} *{self.restrict}{x.name}"

    def declare(self, array: Array, dynamic: bool) -> str:
        element = self.dialect.types[array.dtype]
        declaration = f"{element} {array.name}[{array.length}]"
        if array.space == "private":
            return f"{declaration};"
        if dynamic:
            return f"{element} *const {array.name} = ({element} *)(shared + {array.start});"
        return self.dialect.shared.format(declaration=declaration, alignment=array.alignment)

    def type(self, x: Reg) -> str:
        element = self.dialect.types[x.dtype]
        return element if x.lanes == 1 else self.dialect.vector.format(element=element, lanes=x.lanes)

    def of(self, x: Reg) -> _Text:
        if (known := self.texts.get(x)) is None:
            text = x.name if x.constant is None else self.literal(x.constant, x.dtype)
            self.texts[x] = known = _Text(text, _UNARY if text.startswith(("-", "(")) else _ATOM)
        return known

    def literal(self, number: Any, dtype: DType) -> str:
        if dtype.is_half:
            return f"(ushort){half_bits(number, dtype):#x}"
        if dtype.is_floating_point and not math.isfinite(number):
            word = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
            return word if dtype is dtypes.float32 else f"(double){word}"
        if dtype.is_floating_point:
            return f"{np.float32(number)!s}f" if dtype is dtypes.float32 else repr(number)
        if dtype.itemsize < 4:
            return str(number).lower() if dtype is dtypes.bool else f"({self.dialect.types[dtype]}){number}"
        suffix = self.dialect.long_suffix if dtype.itemsize == 8 else "u" * (not dtype.is_signed)
        return f"({number + 1}{suffix} - 1)" if number == dtype.lowest != 0 else f"{number}{suffix}"

    def block(self, body: Sequence[ir.Statement], indent: str) -> None:
        for statement in body:
            if isinstance(statement, (ir.Let, ir.Load)):
                self.define(statement, indent)
            elif isinstance(statement, (ir.For, ir.If)):
                self.compound(statement, indent)
            else:
                self.lines.append(indent + self.simple(statement).replace("\n", f"\n{indent}"))

    def define(self, statement: ir.Let | ir.Load, indent: str) -> None:
        result = statement.result
        text, op = (self.let(statement), statement.op) if isinstance(statement, ir.Let) else (self.load(statement), "")
        if op == ir.EXTRACT or (result in self.movable and (op == ir.PACK or len(text.text) <= MAX_INLINED)):
            self.texts[result] = text
            return
        self.texts[result] = _Text(f"v{self.count}")
        self.lines.append(f"{indent}const {self.type(result)} v{self.count} = {text.text};")
        self.count += 1

    def compound(self, statement: ir.For | ir.If, indent: str) -> None:
        if isinstance(statement, ir.For):
            i = statement.result
            self.lines += [f"{indent}#pragma unroll"] * statement.unrolled
            self.lines += [f"{indent}#pragma unroll 1"] * statement.rolled
            head = f"for ({self.type(i)} {i.name} = 0; {i.name} < {self.of(statement.stop).within(5)}; {i.name}++)"
        else:
            head = f"if ({self.of(statement.condition).text})"
        self.lines.append(f"{indent}{head} {{")
        self.block(statement.body, indent + "  ")
        if isinstance(statement, ir.If) and statement.otherwise:
            self.lines.append(f"{indent}}} else {{")
            self.block(statement.otherwise, indent + "  ")
        self.lines.append(f"{indent}}}")

    def simple(self, statement: ir.Statement) -> str:
        match statement:
            case ir.Store(array, place, value, atomic=Op() as combine):
                return f"{combine}_{array.dtype.name}(&{self.element(array, place, value)}, {self.of(value).text});"
            case ir.Store(array, place, value):
                return f"{self.element(array, place, value)} = {self.of(value).text};"
            case ir.Declare(target, value):
                return f"{self.type(target)} {target.name} = {self.of(value).text};"
            case ir.Assign(target, value):
                return f"{target.name} = {self.of(value).text};"
            case ir.Barrier(scope):
                return self.dialect.barriers[scope]
            case ir.Instruction():
                return self.instruction(statement)
        assert isinstance(statement, ir.Comment)
        return f"// {statement.text}"

    def instruction(self, instruction: ir.Instruction) -> str:
        definition = _definition(instruction, self.dialect)
        namesakes = self.functions.setdefault(instruction.name, [])
        namesakes += [definition] * (definition not in namesakes)
        name = f"{instruction.name}{namesakes.index(definition) or ''}"
        return f"{name}({', '.join(map(self.argument, instruction.arguments))});"

    def argument(self, x: Reg | Array | ir.Element) -> str:
        if isinstance(x, Reg):
            return self.of(x).text
        return f"&{x.name}" if isinstance(x, Array) else f"&{x.array.name}[{self.of(x.place).text}]"

    def element(self, array: Array, place: Reg, value: Reg) -> str:
        element = f"{array.name}[{self.of(place).text}]"
        if value.lanes == 1:
            return element
        return f"*({self.dialect.spaces[array.space]}{'const ' * (not array.written)}{self.type(value)} *)&{element}"

    def load(self, load: ir.Load) -> _Text:
        result = load.result
        element = self.element(load.array, load.index, result)
        if load.mask is None:
            return _Text(element, _UNARY if result.lanes > 1 else _ATOM)
        zero = self.literal(result.dtype.convert(0), result.dtype)
        zero = self.dialect.pack.format(vector=self.type(result), parts=zero) if result.lanes > 1 else zero
        return _Text(f"{self.of(load.mask).within(4)} ? {element} : {zero}", _TERNARY)

    def converted(self, x: _Text, dtype: DType) -> _Text:
        return _Text(f"({self.dialect.types[dtype]}){x.within(_UNARY)}", _UNARY)

    def let(self, let: ir.Let) -> _Text:
        d, op, dtype, args = self.dialect, let.op, let.result.dtype, list(map(self.of, let.args))
        if op in _OPERATORS and not (dtype.is_floating_point and op is Op.REM):
            return self.operator(let, args)
        if op == ir.EXTRACT:
            return _Text(d.lane.format(vector=args[0].within(_ATOM), lane=let.attr))
        listed = ", ".join([x.text for x in args])
        match op:
            case ir.READ:
                return args[0]
            case Op.WHERE:
                return _Text("{} ? {} : {}".format(args[0].within(4), *(x.within(1) for x in args[1:])), _TERNARY)
            case Op.CAST if dtype is dtypes.bfloat16:
                return self.converted(_Text(f"to_bfloat16({listed})"), dtype)
            case Op.CAST if dtype.is_half or let.args[0].dtype.is_half:
                return _Text(f"to_{dtype.name}({listed})" if dtype.is_half else f"from_float16({listed})")
            case Op.CAST if (let.args[0].dtype, dtype) in d.truncations:
                return _Text(f"{d.truncations[let.args[0].dtype, dtype]}({listed})")
            case Op.BITCAST if dtype.itemsize > 2:
                return _Text(d.bitcast.format(type=self.type(let.result), value=listed))
            case Op.CAST | Op.BITCAST:
                return self.converted(args[0], dtype)
            case ir.PACK:
                parts = (
                    x
                    if dtype.itemsize > 2 or y.definition is None or y.definition.op is Op.CAST
                    else self.converted(x, dtype)
                    for x, y in zip(args, let.args, strict=True)
                )
                return _Text(d.pack.format(vector=self.type(let.result), parts=", ".join(x.text for x in parts)))
            case ir.ADDRESS:
                return _Text(d.address.format(array=let.attr.name), _UNARY)
            case ir.UNIFORM:
                return _Text(f"__shfl_sync(0xffffffff, {listed}, 0)")
            case ir.OPAQUE:
                return self.converted(_Text(f"{args[0].within(_UNARY)} | {d.unknown_zero}", 3), dtype)
            case ir.PAIR:
                return _Text(f"pair_of_{let.attr.name}({listed})")
            case ir.TF32:
                return _Text(d.bitcast.format(type="float", value=f"to_tf32({listed})"))
            case Op.MAX | Op.MIN:
                return _Text(f"nan_{op}({listed})")
            case Op.FAST_EXP2 | Op.FAST_RECIPROCAL | ir.FAST_TANH:
                return _Text(f"{op}({listed})")
            case ir.EXCHANGE:
                return _Text(d.exchange.format(value=listed, mask=let.attr))
        name = {Op.ABS: "fabs", Op.REM: "fmod"}.get(Op(op), op)
        return _Text(f"{name}{d.float_suffix * (dtype is dtypes.float32)}({listed})")

    def operator(self, let: ir.Let, args: list[_Text]) -> _Text:
        """Signed overflow is undefined in C, so arithmetic that must wrap is done unsigned."""
        op, dtype = let.op, let.result.dtype
        wraps = op in _WRAPPING and dtype.rank == 1 and dtype.is_signed
        if wraps:
            args = [self.converted(x, dtypes.uint64 if dtype.itemsize == 8 else dtypes.uint32) for x in args]
        number = let.args[-1].constant
        if op in _PREFIXES:
            sign = "-" if op is Op.NEG else "!" if dtype is dtypes.bool else "~"
            text = _Text(sign + args[0].within(_ATOM), _UNARY)
        elif op in (ir.INDEX_DIV, ir.INDEX_REM) and number and number & (number - 1) == 0:
            rest = f">> {number.bit_length() - 1}" if op == ir.INDEX_DIV else f"& {number - 1}"
            text = _Text(f"{args[0].within(_UNARY)} {rest}", 3)
        elif op == ir.INDEX_ADD and number and number < 0:
            text = _Text(f"{args[0].within(6)} - {args[1].text[1:]}", 6)
        else:
            sign, level = _BINARY[op]
            left, right = (level, level + 1) if level > 4 else (5, 5) if level == 4 else (_UNARY, _UNARY)
            text = _Text(f"{args[0].within(left)} {sign} {args[1].within(right)}", level)
        return self.converted(text, dtype) if wraps or (dtype.rank == 1 and dtype.itemsize < 4) else text
