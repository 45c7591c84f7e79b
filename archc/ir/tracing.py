"""Functions of single numbers that an operator takes as arguments, such as a score or a pooling."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

from archc.ir import ops
from archc.ir.builder import Recorder
from archc.ir.types import Type
from archc.ir.value import Number, Value


def trace_elementwise(recorder: Recorder, function: Callable[..., Value], operands: int = 0, advice: str = "") -> Any:
    """The graph of a function of `operands` numbers, by default one for each of its parameters.

    `advice` ends the complaint about a function that reads any other value.
    """
    foreign = f"a traced function can read only its operands{advice}"

    def checked(*numbers: Value) -> Value:
        result = function(*map(Number.of, numbers))
        assert isinstance(result, Value) and result.builder is numbers[0].builder, foreign
        return result

    graph = recorder.trace(checked, *[Type(())] * (operands or len(signature(function).parameters)))
    for node in graph.nodes if graph else ():
        assert all(operand.graph is graph for operand in node.all_input_nodes), foreign
        assert node.op != "call_function" or node.target in (ops.unary, ops.binary), (
            f"a traced function works on single numbers, so it cannot use `{node.target}`"
        )
    return graph


def inlined(function: Any, operands: Sequence[Value]) -> Value:
    """Record a graph of element-wise primitives again, on these operands."""
    values = dict(zip(function.find_nodes(op="placeholder"), operands, strict=True))
    for node in function.nodes:
        if node.op == "call_function":
            values[node] = node.target(
                **{name: values.get(argument, argument) for name, argument in node.kwargs.items()}
            )
    return values[function.output_node().all_input_nodes[0]]
