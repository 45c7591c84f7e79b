"""Keeping state on a GPU away from the operators that have no kernel there.

Only archc's kernels may touch it: most of its addresses have no memory behind them, and TensorRT does not know that a
state's input and output are one buffer. So such an operator works on a copy of the batch's rows.
"""

from torch import fx

from archc.graph.external import is_recurrent, lacks_kernel, result_nodes, types_of, updates
from archc.graph.lower import GraphRecorder
from archc.ir.types import Type
from archc.plugins.cache import read_rows, write_rows


def copy_rows(graph: fx.Graph) -> None:
    """y, new = f(x, state) -> y, rows = f(x, read_rows(state)); new = write_rows(rows, state)."""
    recorder = GraphRecorder(graph)
    inputs = {node.target: recorder.value(node) for node in graph.find_nodes(op="placeholder")}
    for node in [node for node in graph.nodes if lacks_kernel(node, "gpu")]:
        replaced, operands = updates(node), node.all_input_nodes
        like = recorder.value(next(operand for operand in operands if len(operand.meta["type"].lead) == 2))
        for state in (operand for operand in operands if operand.meta["type"].is_state):
            rate = 0 if is_recurrent(state) else state.kwargs.get("rate", 1)
            with recorder.before(node):
                rows = read_rows(like, recorder.value(state), inputs["past"], inputs["lengths"], rate)
            node.replace_input_with(state, rows.node)
        types = tuple(Type.row_copy(type.shape) if type.is_state else type for type in types_of(node))
        node.meta["type"] = types if isinstance(node.meta["type"], tuple) else types[0]
        for index, state in replaced.items():
            for result in result_nodes(node, index):
                result.meta["type"], readers = types[index], list(result.users)
                with graph.inserting_after(result):
                    new = write_rows(recorder.value(result), recorder.value(state))
                for reader in readers:
                    reader.replace_input_with(result, new.node)
