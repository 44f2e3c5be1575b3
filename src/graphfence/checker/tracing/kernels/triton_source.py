"""Finds which parameters a Triton kernel writes through, by following pointers in its source."""

import ast
import inspect
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

Origins = frozenset[str]
_NONE: Origins = frozenset()


@dataclass(frozen=True, eq=False)
class Function:
    """A Triton function, and the names that its body can refer to."""

    definition: ast.FunctionDef
    scope: Mapping[str, Any]

    @property
    def parameters(self) -> list[str]:
        arguments = self.definition.args
        return [arg.arg for arg in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]

    @cached_property
    def written(self) -> Origins:
        flow = _Flow(self)
        flow.block(self.definition.body, certain=True)
        return frozenset(flow.written)


@cache
def jitted(function: Any) -> Function:
    """`function` is the Python function under a `@triton.jit`."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return Function(definition, function.__globals__)


def defined_in(source: str) -> dict[str, Function]:
    """For Inductor's copy of a kernel and its callees, which keeps no Python function."""
    scope: dict[str, Function] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            scope[node.name] = Function(node, scope)
    return scope


class _Flow:
    """Knows, for each variable, the parameters that it may point into."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._origins = {name: frozenset([name]) for name in function.parameters}
        self.written: set[str] = set()

    def block(self, statements: list[ast.stmt], certain: bool) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets, value=value):
                    for target in targets:
                        self._assign(target, value, certain)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._assign(target, value, certain)
                case ast.AugAssign(target=target, value=value):
                    self._assign(target, value, certain=False)
                case ast.If() | ast.For() | ast.While() | ast.With():
                    # Twice, for what one turn of a loop leaves to the next.
                    for _ in range(2):
                        self.block(statement.body + getattr(statement, "orelse", []), certain=False)
                    if isinstance(statement, ast.If | ast.While):
                        self._value(statement.test)
                case _:
                    self._value(statement)

    def _assign(self, target: ast.expr, value: ast.expr, certain: bool) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for part, element in zip(target.elts, value.elts, strict=False):
                self._assign(part, element, certain=False)
            return
        origins = self._value(value)
        for name in (node.id for node in ast.walk(target) if isinstance(node, ast.Name)):
            self._origins[name] = origins if certain else origins | self._origins.get(name, _NONE)

    def _value(self, node: ast.AST) -> Origins:
        match node:
            case ast.Name(id=name):
                return self._origins.get(name, _NONE)
            case ast.Attribute(attr="dtype" | "type" | "shape"):
                return _NONE
            case ast.Call():
                return self._call(node)
        return _NONE.union(*map(self._value, ast.iter_child_nodes(node)))

    def _call(self, call: ast.Call) -> Origins:
        receiver = self._value(call.func)
        args = [self._value(argument) for argument in call.args]
        keywords = {keyword.arg or "": self._value(keyword.value) for keyword in call.keywords}
        name = ast.unparse(call.func).rpartition(".")[2]
        if name in ("store", "scatter", "store_tensor_descriptor") or name.startswith("atomic_"):
            self.written |= receiver or (args[0] if args else keywords.get("pointer", _NONE))
            return _NONE
        if name in ("load", "load_tensor_descriptor"):
            return _NONE
        callee = self._resolve(call.func)
        if inspect.isfunction(getattr(callee, "fn", None)):
            callee = jitted(callee.fn)
        if isinstance(callee, Function) and callee is not self._function:
            given = dict(zip(callee.parameters, args, strict=False)) | keywords
            self.written.update(*(given.get(parameter, _NONE) for parameter in callee.written))
        return receiver.union(*args, *keywords.values())

    def _resolve(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._resolve(node.value), node.attr, None)
        return self._function.scope.get(node.id) if isinstance(node, ast.Name) else None
