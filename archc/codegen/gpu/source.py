"""Triton functions written as text. Only numbers and names of our own making go into it."""

import linecache
from collections.abc import Sequence
from functools import cache
from hashlib import blake2b
from math import isfinite
from typing import Any

import triton
import triton.language as tl
from torch import fx

from archc.codegen.gpu import numerics

FORMULAS = {
    **{name: f"tl.{name}({{}})" for name in ("exp", "log", "sqrt", "sin", "cos", "abs", "floor", "sigmoid")},
    "reciprocal": "1.0 / {}",
    "float": "{}.to(tl.float32)",
    **{name: f"numerics.{name}({{}})" for name in ("tanh", "silu", "softplus", "gelu", "gelu_tanh")},
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "min": "tl.minimum({}, {})",
    "max": "tl.maximum({}, {})",
    "less": "({} < {}).to(tl.float32)",
    "less_equal": "({} <= {}).to(tl.float32)",
    "greater": "({} > {}).to(tl.float32)",
    "greater_equal": "({} >= {}).to(tl.float32)",
    "equal": "({} == {}).to(tl.float32)",
    "then": "tl.where({} == 0, 0.0, {})",
    "otherwise": "tl.where({} == 0, {}, 0.0)",
}


def literal(number: float) -> str:
    return repr(float(number)) if isfinite(number) else f"float('{float(number)}')"


def function(stem: str, parameters: Sequence[str], lines: Sequence[str]) -> Any:
    """A `triton.jit` function. The same text gives the same object, so it is compiled once."""
    return _defined(stem, f"({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines))


@cache
def _defined(stem: str, rest: str) -> Any:
    name = f"{stem}_{blake2b(rest.encode(), digest_size=8).hexdigest()}"  # Triton's cache knows a callee by its name
    text, file = f"def {name}{rest}", f"<{name}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)  # where Triton reads the source
    scope: dict[str, Any] = {"tl": tl, "numerics": numerics, "__name__": __name__}
    exec(compile(text, file, "exec"), scope)
    return triton.jit(scope[name])


def elementwise(graph: fx.Graph) -> Any:
    """A graph of `unary` and `binary` nodes with one result, as a function that kernels can call."""
    names = {node: f"v{index}" for index, node in enumerate(graph.nodes)}
    lines = []
    for node in graph.nodes:
        if node.op == "call_function":
            operands = (names.get(value) or literal(value) for name, value in node.kwargs.items() if name != "fn")
            lines.append(f"{names[node]} = {FORMULAS[node.kwargs['fn']].format(*operands)}")
    (result,) = graph.output_node().all_input_nodes
    parameters = [names[node] for node in graph.find_nodes(op="placeholder")]
    return function("activation", parameters, [*lines, f"return {names[result]}"])
