"""What the targets that ship a GPU plugin library share: a plugin for each kind of node, and weights packed for it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import onnx_graphsurgeon as gs
from torch import fx

from archc.backends.base import Job
from archc.backends.onnx_file import OnnxWriter
from archc.codegen.gpu.library import PluginLibrary, compiler, link
from archc.codegen.gpu.nodes import result_types, storage
from archc.errors import UnavailableError
from archc.graph.listing import listing
from archc.weights.packing import RowLayout, pack

DEFAULT_SM = 89  # where there is no GPU to ask


def check_tools(sms: Sequence[int]) -> None:
    """Refuse if this machine cannot compile a library for these GPUs."""
    from archc.codegen.gpu.plan import shared_memory

    compiler()
    for sm in sms:
        shared_memory(sm)


def local_sm() -> int | None:
    try:
        from archc.runtime.cuda.device import Gpu

        return Gpu().sm
    except (ImportError, UnavailableError):
        return None


def plugin_names(nodes: Iterable[Any]) -> dict[fx.Node, str]:
    """Nodes that do the same to operands of the same types share a plugin, such as `attend_3`."""
    numbers: dict[Hashable, int] = {}
    return {node: f"{node.target}_{numbers.setdefault(_kind(node), len(numbers))}" for node in nodes}


def write_library(job: Job, names: Mapping[fx.Node, str], sms: Sequence[int]) -> PluginLibrary:
    from archc.codegen.gpu.plan import compile_plans

    job.status("compiling the GPU kernels")
    examples = {name: node for node, name in names.items()}
    plans = compile_plans(examples.values(), job.options, sms, slots=True)
    return link(dict(zip(examples, plans, strict=True)), job.folder)


def packed_weight(writer: OnnxWriter, node: fx.Node) -> gs.Variable:
    """A quantised weight as rows of bytes. They are int8, since TensorRT widens a uint8 constant."""
    recipe, storage = node.meta["recipe"], node.meta["storage"]
    shape = (*recipe.shape[:-1], RowLayout(storage, recipe.shape[-1]).bytes)
    return writer.weight(recipe.name, "int8", shape, lambda: map(pack, recipe.pieces(writer.job.source, storage)))


def _kind(node: fx.Node) -> Hashable:
    def described(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return argument.meta["type"], storage(argument)
        if isinstance(argument, tuple):
            return tuple(map(described, argument))
        return listing(argument) if isinstance(argument, fx.Graph) else argument

    return node.target, node.meta["place"].wide, *result_types(node), *map(described, node.kwargs.values())
