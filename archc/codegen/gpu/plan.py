"""From a node of the fused graph to its launch plan."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from typing import Any

from torch import fx

from archc.codegen.gpu.cubins import FRONT_END, start_compiling
from archc.codegen.gpu.launch_plan import Cubin, Plan, Port, Schedule
from archc.codegen.gpu.nodes import operands, result_types, storage, takes_state
from archc.codegen.gpu.planner import Buffer, Kernel, Planner
from archc.errors import ArchcError
from archc.ir.faults import blaming_form
from archc.ir.signature import SLOTS
from archc.ir.types import ROWS, Type
from archc.options import BITS, Options

# KiB of shared memory that one block may have, by compute capability.
SHARED = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
SHARES = (1.0, 0.7, 0.45, 0.25)  # of it that tiles aim for, tried in turn, since Triton adds buffers of its own
# Columns of tensor memory that one block may have on SM 100 to 110. A kernel that needs more compiles, and then traps.
TENSOR_COLUMNS = 512


def shared_memory(sm: int) -> int:
    if sm not in SHARED:
        raise ArchcError(f"the GPU kernels do not support SM {sm}; they support {', '.join(map(str, SHARED))}")
    return SHARED[sm] * 1024


def draft_plan(node: fx.Node, options: Options, sm: int, share: float = 1.0, *, slots: bool = False) -> Plan[Kernel]:
    """The plan before compilation, with Triton functions in place of cubins."""
    names, nodes = zip(*operands(node), strict=True)
    types = [replace(operand.meta["type"], dtype=storage(operand)) for operand in nodes]
    results = result_types(node)
    if slots := slots and takes_state(node):
        names, types = (*names, SLOTS), [*types, Type((), ROWS, "int32")]
    buffers = [Buffer(index, type.dtype, type.shape, type.lead) for index, type in enumerate(types + results)]
    options = node.meta["place"].within(options)
    slots_buffer, order = buffers[len(nodes)] if slots else None, count()
    planner = Planner(options, int(shared_memory(sm) * share), buffers[len(types) :], slots_buffer)
    op: Any = node.target
    with FRONT_END, blaming_form(node):  # some forms define Triton functions
        op.form("gpu")(planner, **fx.map_arg(node.kwargs, lambda _: buffers[next(order)]))  # type: ignore[arg-type, return-value]

    sized_by = next(index for index, type in enumerate(types) if len(type.lead) == 2)

    def port(name: str, type: Type) -> Port:
        # To a plan, `tokens` is the length of its first activation, whatever the graph calls that axis.
        axes = {"batch": ("batch", 1), "wanted": ("wanted", 1), types[sized_by].lead[1]: ("tokens", 1)}
        lead = tuple(axes.get(axis, ("tokens", type.rate)) for axis in type.lead)
        return Port(name, type.dtype, lead, type.shape, _row_bytes(type) if slots and type.is_state else 0)

    def output(index: int, type: Type) -> Port:
        made = port(f"output{index}", type)
        if type.lead != ROWS:
            return made
        alike = [place for place, operand in enumerate(types) if operand == type]  # which results update in order
        return replace(made, row_bytes=_row_bytes(type), alias=alike[results[:index].count(type)])

    return Plan(
        inputs=list(map(port, names, types)),
        outputs=[output(index, type) for index, type in enumerate(results)],
        sized_by=sized_by,
        schedules={sm: planner.schedule()},
    )


def _row_bytes(state: Type) -> int:
    return state.size * BITS[state.dtype] // 8


def compile_plan(node: fx.Node, options: Options, sm: int | Sequence[int]) -> Plan[Cubin]:
    """The node's plan for one GPU or several.

    Activations are float32 or int32, state has its own dtype, and a weight its "storage". A result that is state
    updates the input of the same type in place.
    """
    return compile_plans([node], options, [sm] if isinstance(sm, int) else sm)[0]


def compile_plans(
    nodes: Iterable[fx.Node], options: Options, sms: Sequence[int], *, slots: bool = False
) -> list[Plan[Cubin]]:
    """As `compile_plan`, on every core.

    With `slots`, a node that has state takes one more input, its last: the state's row for each row of the batch.
    """
    drafts = {node: {sm: draft_plan(node, options, sm, slots=slots) for sm in sms} for node in nodes}
    for by_sm in drafts.values():  # start them all before waiting for any
        for sm, draft in by_sm.items():
            _cubins(draft.schedules[sm], sm)
    plans = []
    for node, by_sm in drafts.items():
        draft, schedules = by_sm[sms[0]], {sm: _fitted(node, options, sm, slots) for sm in sms}
        plans.append(Plan(draft.inputs, draft.outputs, draft.sized_by, schedules))
    return plans


def _cubins(schedule: Schedule[Kernel], sm: int) -> list[Future[Cubin]]:
    return start_compiling((launch.kernel for launch in schedule.launches), sm)


def _fitted(node: fx.Node, options: Options, sm: int, slots: bool) -> Schedule[Cubin]:
    """The schedule with the largest tiles that the GPU has room for."""
    for share in SHARES:
        schedule: Any = draft_plan(node, options, sm, share, slots=slots).schedules[sm]
        cubins = [future.result() for future in _cubins(schedule, sm)]
        if any(cubin.shared > shared_memory(sm) for cubin in cubins):
            exceeded = f"{SHARED[sm]} KiB of shared memory"
        elif any(cubin.tensor_columns > TENSOR_COLUMNS for cubin in cubins):
            exceeded = f"{TENSOR_COLUMNS} columns of tensor memory"
        else:
            launches = [replace(launch, kernel=cubin) for launch, cubin in zip(schedule.launches, cubins, strict=True)]
            return replace(schedule, launches=launches)
    raise ArchcError(
        f"`{node.target}` in layer {node.meta['place'].layer} is too wide for the {exceeded} of SM {sm}; "
        "use a 16-bit dtype, narrower heads, or a build without plugins"
    )
