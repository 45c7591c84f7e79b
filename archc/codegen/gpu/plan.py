"""From a node of the fused graph to its launch plan. Compiling needs no GPU, and Triton caches it on disk."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import is_dataclass, replace
from functools import cache
from itertools import count
from os import cpu_count
from typing import Any

import triton
from torch import fx
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from archc.codegen.gpu.launch_plan import Cubin, Plan, Port, Schedule
from archc.codegen.gpu.nodes import operands, result_types, storage
from archc.codegen.gpu.planner import Buffer, Kernel, Planner
from archc.errors import ArchcError
from archc.ir.signature import SLOTS
from archc.ir.types import ROWS, Type
from archc.options import BITS, Options

# KiB of shared memory that one block may have, by compute capability.
SHARED = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
SHARES = (1.0, 0.7, 0.45, 0.25)  # of it that tiles aim for, tried in turn, since Triton adds buffers of its own

_COMPILERS = ThreadPoolExecutor(cpu_count())


def shared_memory(sm: int) -> int:
    if sm not in SHARED:
        raise ArchcError(f"the GPU kernels do not support SM {sm}; they support {', '.join(map(str, SHARED))}")
    return SHARED[sm] * 1024


def draft_plan(node: fx.Node, options: Options, sm: int, share: float = 1.0, *, slots: bool = False) -> Plan[Kernel]:
    """The plan before compilation, with Triton functions in place of cubins."""
    names, nodes = zip(*operands(node), strict=True)
    types = [replace(it.meta["type"], dtype=storage(it)) for it in nodes]
    results = result_types(node)
    if slots := slots and any(it.is_state for it in types):
        names, types = (*names, SLOTS), [*types, Type((), ROWS, "int32")]
    buffers = [Buffer(index, it.dtype, it.shape, it.lead) for index, it in enumerate(types + results)]
    options = node.meta["place"].within(options)
    state_rows, order = buffers[len(nodes)] if slots else None, count()
    planner = Planner(options, int(shared_memory(sm) * share), buffers[len(types) :], state_rows)
    op: Any = node.target
    op.form("gpu")(planner, **fx.map_arg(node.kwargs, lambda _: buffers[next(order)]))  # type: ignore[arg-type, return-value]

    sized_by = next(index for index, it in enumerate(types) if len(it.lead) == 2)

    def port(name: str, it: Type) -> Port:
        # To a plan, `tokens` is the length of its first activation, whatever the graph calls that axis.
        axes = {"batch": ("batch", 1), "wanted": ("wanted", 1), types[sized_by].lead[1]: ("tokens", 1)}
        return Port(name, it.dtype, tuple(axes.get(axis, ("tokens", it.rate)) for axis in it.lead), it.shape)

    def output(index: int, it: Type) -> Port:
        made = port(f"output{index}", it)
        if it.lead != ROWS:
            return made
        return replace(made, row_bytes=it.size * BITS[it.dtype] // 8, alias=types.index(it))

    return Plan(
        inputs=list(map(port, names, types)),
        outputs=[output(index, it) for index, it in enumerate(results)],
        sized_by=sized_by,
        schedules={sm: planner.schedule()},
    )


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
    drafts = {node: [draft_plan(node, options, sm, slots=slots) for sm in sms] for node in nodes}
    for draft in (draft for alike in drafts.values() for draft in alike):
        for sm, schedule in draft.schedules.items():
            for launch in schedule.launches:
                _cubin(launch.kernel, sm)
    return [
        Plan(first.inputs, first.outputs, first.sized_by, {sm: _fitted(node, options, sm, slots) for sm in sms})
        for node, (first, *_) in drafts.items()
    ]


def _fitted(node: fx.Node, options: Options, sm: int, slots: bool) -> Schedule[Cubin]:
    for share in SHARES:
        schedule: Any = draft_plan(node, options, sm, share, slots=slots).schedules[sm]
        launches = [replace(it, kernel=_cubin(it.kernel, sm).result()) for it in schedule.launches]
        if all(it.kernel.shared <= shared_memory(sm) for it in launches):
            return replace(schedule, launches=launches)
    raise ArchcError(
        f"`{node.target}` in layer {node.meta['place'].layer} is too wide for the {SHARED[sm]} KiB of shared memory "
        f"of SM {sm}; use a 16-bit dtype, narrower heads, or a build without plugins"
    )


@cache
def _cubin(kernel: Kernel, sm: int) -> Future[Cubin]:
    return _COMPILERS.submit(_compile, kernel, sm)


def _constant(value: Any) -> Any:
    """Kernels take their static sizes in dataclasses, whose fields Triton needs marked as constant too."""
    if is_dataclass(type(value)):
        return replace(value, **{name: triton.language.constexpr(it) for name, it in vars(value).items()})
    return value


def _compile(kernel: Kernel, sm: int) -> Cubin:
    names = kernel.function.arg_names
    types = {name: f"*{'u8' if it.is_uint8() else 'i32' if it.is_int32() else it}" for name, it in kernel.pointers}
    aligned = {(names.index(name),): [["tt.divisibility", 16]] for name in types}
    signature = dict.fromkeys(names, "constexpr") | types | dict.fromkeys(kernel.integers, "i32")
    compiled = triton.compile(
        ASTSource(kernel.function, signature, {name: _constant(it) for name, it in kernel.constants}, aligned),
        target=GPUTarget("cuda", sm, 32),
        options={"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True},
    )
    about = compiled.metadata
    assert not about.global_scratch_size and not about.profile_scratch_size
    return Cubin(about.name, compiled.asm["cubin"], 32 * about.num_warps, about.shared)
