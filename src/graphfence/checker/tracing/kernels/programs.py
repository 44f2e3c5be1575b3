"""Reads a module that Inductor generated: its kernels, their buffers and their source lines."""

import ast
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from graphfence.checker.tracing.kernels.triton_source import Function, defined_in
from graphfence.compat.generated import noted_buffers

_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\((\[.*?\])", re.MULTILINE)
# An affine view in elements: its offset, sizes and strides.
View = tuple[int, Sequence[int], Sequence[int]]


@dataclass(frozen=True, slots=True)
class Operand:
    """How a kernel uses one argument. No `views`: it may touch all of it."""

    trace: str | None = None
    views: tuple[View, ...] = ()
    scratch: bool = False


class Program:
    def __init__(self, source: str, line_map: Sequence[tuple[int, str | None]]) -> None:
        self._source = source
        self._lines: list[int] = []
        self._traces: list[str] = []
        self._uses: dict[tuple[str, bool], list[tuple[set[str], str, View | None]]]
        self._uses = defaultdict(list)
        self._operands: dict[tuple[int, int, bool], Operand] = {}
        for line, trace in line_map:
            entries = noted_buffers(trace or "")
            if entries is None:
                self._lines.append(line)
                self._traces.append(trace or "")
            for outputs, buffer, writes, origin, view in entries or ():
                self._uses[buffer, writes].append((set(outputs), origin, view))

    def cpp_kernels(self) -> dict[str, list[str]]:
        """The C types of each kernel's parameters."""
        return {name: ast.literal_eval(types) for name, types in _CPP_KERNEL.findall(self._source)}

    def updates_in_place(self, kernel: str) -> int:
        """How many of a C++ kernel's parameters, which come first, are read and then written."""
        signature = re.search(
            rf"^{kernel} = .*?extern \"C\".*?\((.*?)\)", self._source, re.M | re.S
        )
        return signature[1].count("in_out_ptr") if signature else 0

    @cached_property
    def triton_kernels(self) -> dict[str, Function]:
        calls = self._calls.values()
        loads = (call for call in calls if ast.unparse(call.func) == "async_compile.triton")
        sources = (map(ast.literal_eval, call.args[:2]) for call in loads)
        return {name: defined_in(source)[name] for name, source in sources}

    def trace(self, line: int) -> str:
        index = bisect_right(self._lines, line)
        return self._traces[index - 1] if index else ""

    def writes_scratch(self, line: int) -> bool:
        """Whether the extern kernel on this line writes a buffer of the compiler's own."""
        return line in self._scratch_lines

    def operand(self, line: int, position: int, writes: bool) -> Operand:
        key = line, position, writes
        if key not in self._operands:
            self._operands[key] = self._operand(line, position, writes)
        return self._operands[key]

    def _operand(self, line: int, position: int, writes: bool) -> Operand:
        call = self._calls.get(line)
        if call is None or position >= len(call.args):
            return Operand()
        names = [_buffer(argument) for argument in call.args]
        name = names[position]
        uses = [use for use in self._uses[name, writes] if use[0].intersection(names)]
        scratch = _is_scratch(name)
        if not uses and not writes:
            # Updated in place: it was read under the name that it had before.
            before = self._renamed.get(name, "")
            uses = [use for use in self._uses[before, False] if use[0].intersection(names)]
            return Operand(uses[0][1] if uses else None, (), scratch)
        # Only for the graph's inputs is it certain that indices count from the argument's start.
        exact = not scratch and isinstance(call.args[position], ast.Name)
        views = tuple(view for _, _, view in uses if view is not None)
        return Operand(
            uses[0][1] if uses else None,
            views if exact and len(views) == len(uses) else (),
            scratch,
        )

    @cached_property
    def _statements(self) -> list[ast.Expr | ast.Assign]:
        nodes = ast.walk(ast.parse(self._source))
        return [node for node in nodes if isinstance(node, ast.Expr | ast.Assign)]

    @cached_property
    def _calls(self) -> dict[int, ast.Call]:
        return {s.lineno: s.value for s in self._statements if isinstance(s.value, ast.Call)}

    @cached_property
    def _renamed(self) -> dict[str, str]:
        assignments = (s for s in self._statements if isinstance(s, ast.Assign))
        return {_buffer(s.targets[0]): _buffer(s.value) for s in assignments}

    @cached_property
    def _scratch_lines(self) -> set[int]:
        lines = set()
        for line, call in self._calls.items():
            written = [keyword.value for keyword in call.keywords if keyword.arg == "out"]
            if any(_is_scratch(_buffer(value)) for value in written or call.args[:1]):
                lines.add(line)
        return lines


def _is_scratch(name: str) -> bool:
    """The buffers of a subgraph have its name in front."""
    return re.search(r"(^|_)buf\d+$", name) is not None


def _buffer(expression: ast.expr) -> str:
    """The variable behind `buf3` or `reinterpret_tensor(buf3, ...)`."""
    if isinstance(expression, ast.Call) and ast.unparse(expression.func) == "reinterpret_tensor":
        return _buffer(expression.args[0])
    return expression.id if isinstance(expression, ast.Name) else ""
