"""What TensorRT cannot do, refused before any work, and the settings that keep an engine within what it can."""

import sys
from pathlib import Path

import psutil
from torch import fx

from archc.backends.gpu_plugins import DEFAULT_SM, check_tools, local_sm
from archc.errors import ArchcError, UnavailableError
from archc.graph.lower import signature
from archc.ir import ops
from archc.ir.signature import CARRY
from archc.options import Options
from archc.plugins.experts import expert_linear, experts
from archc.plugins.select import select
from archc.plugins.tokenwise import positions
from archc.runtime.runners.tensorrt.package import FULL, RTX, installed, missing
from archc.runtime.runners.tensorrt.settings import Settings
from archc.runtime.state.journal import MOST_REWOUND

ROWS, TOKENS, WANTED = 8, 512, MOST_REWOUND  # the default limits of one call
STATE_ROWS = 64  # that a call may choose its own among, unless it may have more itself
TOP_K = 3840
RTX_SMS = (75, 80, 86, 89, 120, 121)
BUILDER_BYTES, BUILDER_COPIES = 2**29, 2  # of the builder's memory: a fixed part, and copies of the weights


def check_options(options: Options) -> None:
    if not options.plugins and options.cache_dtype == "float8":
        raise ArchcError("TensorRT's own layers cannot hold a float8 cache; build with plugins, or a 16-bit one")
    if not options.plugins and options.quantize == "int4":
        raise ArchcError("TensorRT's own layers cannot hold int4's signed scales; build with plugins, or int8")
    if options.triton_server and not options.plugins:
        raise ArchcError("--triton-server needs plugins: the server gives a cache's input and output two buffers")
    if options.triton_server and options.graph_only:
        raise ArchcError("--triton-server needs an engine with its weights, and cannot go with --graph-only")
    package, sms = _package_and_gpus(options)
    if options.triton_server and package != FULL:
        raise UnavailableError(
            'Triton Inference Server cannot load engines of tensorrt-rtx; run `pip install ".[tensorrt]"` in a clone '
            "of archc, and build on the server's kind of GPU"
        )
    if options.plugins:
        if not installed("triton"):
            raise missing("triton, which the plugins need,", package)
        check_tools(sms)
    if 75 in sms and "bfloat16" in (options.dtype, options.cache_dtype):
        raise ArchcError("SM 75 has no bfloat16; use --dtype float16")


def check_memory(weight_bytes: int) -> None:
    """Of the largest stage or rank. The builder holds all of an engine's weights, and the system would kill it."""
    needed, available = BUILDER_BYTES + BUILDER_COPIES * weight_bytes, _available_memory()
    if needed > available:
        raise UnavailableError(
            f"TensorRT needs about {needed / 1e9:,.1f} GB of memory to build an engine with {weight_bytes / 1e9:,.1f} "
            f"GB of weights, and {available / 1e9:,.1f} GB is available; use more --stages, "
            "--tensor-parallel, --quantize or --graph-only"
        )


def _available_memory() -> int:
    """Bytes, within a container's limit too."""
    limit = Path("/sys/fs/cgroup/memory.max")
    most = limit.read_text().strip() if limit.exists() else "max"
    return min(psutil.virtual_memory().available, sys.maxsize if most == "max" else int(most))


def settings_for(graph: fx.Graph, options: Options) -> Settings:
    interface = signature(graph)
    if options.triton_server and any(name.startswith(CARRY) for name in interface.inputs | interface.outputs):
        raise ArchcError("--triton-server needs one engine, and cannot go with --stages")
    for node in graph.nodes:
        _check_node(node, options)
    inputs = graph.find_nodes(op="placeholder")
    unread = [
        node.target
        for node in inputs
        if all(user.target is positions and user.kwargs["ids"] is node for user in node.users)
    ]
    tokens = min(options.max_tokens or TOKENS, options.max_context)
    wanted = min(options.max_wanted or WANTED, tokens)
    rows = options.max_rows or ROWS
    state_rows = max(rows, STATE_ROWS) if options.plugins and interface.state else 0
    return Settings(*_package_and_gpus(options), rows, tokens, unread, wanted, state_rows)


def _check_node(node: fx.Node, options: Options) -> None:
    if options.plugins:
        return
    if node.target in (experts, expert_linear) and options.quantize:
        raise ArchcError("TensorRT's own layers cannot look up int8 experts; build with plugins, or without --quantize")
    if node.target in (ops.choose, select) and (top := node.meta["type"].shape[-1]) > TOP_K:
        layer = node.meta["place"].layer
        raise ArchcError(f"layer {layer} keeps the top {top:,}, and TensorRT's limit is {TOP_K:,}; build with plugins")


def _package_and_gpus(options: Options) -> tuple[str, list[int]]:
    """`tensorrt` builds only for the GPU that it runs on, and `tensorrt-rtx` for any of its own with no GPU at all."""
    here = local_sm()
    sms = sorted(set(options.sm)) or [here or DEFAULT_SM]
    if installed(FULL) and sms == [here]:
        return FULL, sms
    if foreign := [sm for sm in sms if sm not in RTX_SMS]:
        raise UnavailableError(
            f'an engine for SM {foreign[0]} must be built on such a GPU, after `pip install ".[tensorrt]"` in a clone '
            f"of archc; tensorrt-rtx builds for SM {', '.join(map(str, RTX_SMS))}"
        )
    if not installed(RTX):
        raise missing("tensorrt-rtx, which builds engines without their GPU,", RTX)
    return RTX, sms
