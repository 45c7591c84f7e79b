"""Running an operator that has no GPU kernel by its definition, between those that have."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from archc.codegen.gpu.nodes import result_types
from archc.graph.external import call_form
from archc.graph.memory import torch_dtype


def by_definition(node: fx.Node, values: Mapping[fx.Node, Tensor]) -> list[Tensor]:
    """Its results as kernels read them: in their stored types, and each in memory of its own."""

    def meant(operand: fx.Node) -> Any:
        type = operand.meta["type"]
        return values[operand][:, 0] if type.is_row_copy else values[operand].to(torch_dtype(type.dtype))

    with torch.no_grad():
        made = call_form(node, "definition", Tensor, fx.map_arg(node.kwargs, meant))
    return [
        (x[:, None] if type.is_row_copy else x).to(torch_dtype(type.dtype)).clone(memory_format=torch.contiguous_format)
        for x, type in zip(made, result_types(node), strict=True)
    ]
