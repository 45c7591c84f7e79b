"""Holds a node's launch plan to its definition, in the interpreter or on a GPU."""

from functools import partial

import pytest
import torch

from archc.codegen.gpu.nodes import operands, result_types
from archc.codegen.gpu.plan import compile_plans, draft_plan
from archc.graph.eager import torch_dtype
from archc.weights.packing import pack
from archc.weights.quantize import Quantized
from tests.gpu import evaluator
from tests.gpu.interpreter import interpret
from tests.operators.case import TOLERANCE, compare, gather, node_of, poison, scatter, scattered_slots

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


def run_plan(node, options, inputs, shapes):
    """The node's results, which start as NaN or -1. State is updated on a copy.

    In float16 the plan has no `slots`. Otherwise the rows are scattered among others.
    """
    plan = draft_plan(node, options, 90, slots=options.dtype != "float16")
    if scattered := len(plan.inputs) > len(inputs):
        slots = scattered_slots(len(inputs[plan.sized_by]))
        inputs = [scatter(x, operand, slots) for x, (_, operand) in zip(inputs, operands(node), strict=True)] + [slots]
    inputs = [tensor.to("cuda" if GPU else "cpu", copy=True).contiguous() for tensor in inputs]
    outputs = [
        poison(shape, torch_dtype(type.dtype), inputs[0].device) if port.alias is None else inputs[port.alias]
        for port, type, shape in zip(plan.outputs, result_types(node), shapes, strict=True)
    ]
    batch, tokens = inputs[plan.sized_by].shape[:2]
    sizes = {"batch": batch, "tokens": tokens, "wanted": shapes[0][1]}
    if GPU:
        from archc.codegen.gpu.library import launchers
        from archc.runtime.cuda.device import current_sm

        (launcher,) = launchers(compile_plans([node], options, [current_sm()], slots=scattered))
        workspace = poison((launcher.workspace(**sizes),), torch.uint8, "cuda")
        addresses = ([tensor.data_ptr() for tensor in side] for side in (inputs, outputs))
        rows = next((len(x) for x, port in zip(inputs, plan.inputs, strict=True) if port.row_bytes), batch)
        launcher(*addresses, workspace.data_ptr(), torch.cuda.current_stream().cuda_stream, **sizes, rows=rows)
    else:
        interpret(plan, inputs, outputs, **sizes)
    return [
        gather(tensor.cpu(), slots) if scattered and port.alias is not None else tensor.cpu()
        for port, tensor in zip(plan.outputs, outputs, strict=True)
    ]


def run_stored(node, options, values, shapes):
    """As `run_plan`, where `values` has each operand as it is stored."""
    stored = (values[operand] for _, operand in operands(node))
    return run_plan(node, options, [pack(x) if isinstance(x, Quantized) else x for x in stored], shapes)


def check_node(node, options, values, lengths=None):
    """Hold a node's plan to its definition, and return what that gives."""
    return compare(node, values, partial(run_stored, node, options, values), TOLERANCE[options.dtype], lengths)


def kernels_of(case, result):
    """The names of those that the case launches."""
    schedule = draft_plan(node_of(result), case.options, 90).schedules[90]
    calls = evaluator.calls(schedule, batch=case.batch, tokens=case.tokens)
    return tuple(launch.kernel.function.__name__ for launch, _, _ in calls)
