"""What TensorRT cannot do, refused before any work, and the settings that keep an engine within what it can."""

from math import prod

from torch import fx

from archc.errors import ArchcError, UnavailableError
from archc.graph.lower import signature
from archc.ir import ops
from archc.options import Options
from archc.plugins.experts import experts
from archc.plugins.select import select
from archc.plugins.tokenwise import positions
from archc.runtime.tensorrt.package import FULL, RTX, installed, missing
from archc.runtime.tensorrt.settings import Settings

ROWS, TOKENS = 8, 512  # in one call of an engine, at most
TOP_K = 3840
ELEMENTS = 2**31 - 1  # of one tensor
RTX_SMS = (75, 80, 86, 89, 120, 121)
DEFAULT_SM = 89  # where there is no GPU to ask


def check_options(options: Options) -> None:
    if options.cache_dtype == "float8":
        raise ArchcError("TensorRT cannot hold a float8 cache; use a 16-bit --cache-dtype, or --target torch")
    if options.quantize == "int4":
        raise ArchcError("TensorRT cannot hold int4's signed scales; use --quantize int8, or --target torch")
    package, sms = _package_and_gpus(options)
    if options.plugins:
        for module, name in (("triton", "triton"), ("cuda", "cuda-bindings")):
            if not installed(module):
                raise missing(f"{name}, which the plugins need,", package)
        from archc.codegen.gpu.plan import shared_memory

        for sm in sms:
            shared_memory(sm)
    if 75 in sms and "bfloat16" in (options.dtype, options.cache_dtype):
        raise ArchcError("SM 75 has no bfloat16; use --dtype float16")


def settings_for(graph: fx.Graph, options: Options) -> Settings:
    for node in graph.nodes:
        _check_node(node, options)
    interface, tokens = signature(graph), min(TOKENS, options.max_context)
    largest = max(
        [tokens * it.size for it in interface.outputs.values()] + [prod(it.shape) for it in interface.state.values()]
    )
    if largest > ELEMENTS:
        raise ArchcError(f"a cache would pass TensorRT's {ELEMENTS:,} elements a tensor; use a smaller --max-context")
    inputs = graph.find_nodes(op="placeholder")
    unread = [
        it.target for it in inputs if all(user.target is positions and user.kwargs["ids"] is it for user in it.users)
    ]
    return Settings(*_package_and_gpus(options), min(ROWS, ELEMENTS // largest), tokens, unread)


def _check_node(node: fx.Node, options: Options) -> None:
    if node.op == "get_attr" and prod(node.meta["type"].shape) > ELEMENTS:
        raise ArchcError(f"`{node.target}` passes TensorRT's {ELEMENTS:,} elements a tensor; use --target torch")
    if node.target is experts and options.quantize and not options.plugins:
        raise ArchcError("TensorRT's own layers cannot look up int8 experts; build with plugins, or without --quantize")
    if node.target is ops.choose or (node.target is select and not options.plugins):
        top, remedy = (
            node.meta["type"].shape[-1],
            "build with plugins" if node.target is select else "use --target torch",
        )
        if top > TOP_K:
            raise ArchcError(
                f"layer {node.meta['place'].layer} keeps the top {top:,}, and TensorRT's limit is {TOP_K:,}; {remedy}"
            )


def _package_and_gpus(options: Options) -> tuple[str, list[int]]:
    """`tensorrt` builds only for the GPU that it runs on, and `tensorrt-rtx` for any of its own with no GPU at all."""
    here = _local_sm()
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


def _local_sm() -> int | None:
    try:
        from archc.runtime.device import Gpu

        return Gpu().sm
    except (ImportError, UnavailableError):
        return None
