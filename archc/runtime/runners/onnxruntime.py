"""Running `onnx` and `onnxruntime` bundles in ONNX Runtime.

Of a bundle's details it reads "library" (the custom operators' file), "machine" and "cpu_features" (what that
file needs), "device", "sm" and "cuda" (of a graph for the CUDA provider),
"steps" (the operators that each CPU node runs), "in_place" (the state whose input and output are one buffer),
and "collective_library" (the operator through which a tensor-parallel rank calls its `Exchange`).
"""

import platform
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from archc.bundle.manifest import graph_path
from archc.errors import ArchcError, UnavailableError
from archc.install import how_to_install
from archc.ir.onnx_types import ELEMENT_TYPES
from archc.ir.signature import AHEAD, EXCHANGE, HIDDEN, NEXT, SLOTS, Signature
from archc.runtime.cuda.memory import EVERYTHING, DeviceMemory, window_block
from archc.runtime.cuda.placement import HOST, Placement, PlacingRunner
from archc.runtime.runners.base import Arrays, Memory, Profile
from archc.runtime.runners.batching import in_windows, slots_of
from archc.runtime.runners.cpu_flags import present_flags
from archc.runtime.runners.exchange import Exchange
from archc.runtime.runners.onnx_format import MODEL_FILE, TAPS_FILE, TICKS_FILE, lead_sizes, sized
from archc.runtime.runners.ort_profile import by_step, read_profile
from archc.runtime.state.journal import JOURNAL, REPLAY, journal_of
from archc.runtime.state.memory import AddressedMemory, HostMemory

if TYPE_CHECKING:
    from archc.runtime.cuda.device import Gpu

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
FEW_BYTES = 2**18  # of outputs, which take less time to copy than new ones take to bind
HEAVY_OPERATORS = {"Gemm", "MatMul", "FusedMatMul", "Softmax", "ScatterND"}  # only shape arithmetic may miss the GPU
# Each optimiser walks the whole graph at least twice, which is most of a deep model's load. These look for operators or
# patterns that archc never writes, or for repeats that it has already merged. A name that a release lacks is ignored.
IDLE_OPTIMIZERS = {
    *("CommonSubexpressionElimination", "SliceConcatToSpaceToDepthFusion", "BiasDropoutFusion", "ReshapeFusion"),
    *("DoubleQDQPairsRemover", "QDQPropagationTransformer", "QDQS8ToU8Transformer", "QDQFinalCleanupTransformer"),
    *("WeightBiasQuantization", "WhereDummyDq", "MatMulIntegerToFloatFusion", "DynamicQuantizeMatMulFusion"),
    *("ConvActivationFusion", "ConvAddActivationFusion", "NchwcTransformer", "NhwcTransformer"),
    *("AttentionFusion", "GroupQueryAttentionFusion", "GroupQueryAttentionPreNormFusion", "EmbedLayerNormFusion"),
    *("LayerNormFusionL1", "LayerNormFusionL2", "SkipLayerNormFusion", "BiasSkipLayerNormFusion"),
    *("BiasGeluFusion", "BiasSoftmaxFusion", "MatMulActivationFusion", "FreeDimensionOverrideTransformer"),
    *("ConstantSharing", "MatMulAddFusion", "GemmActivationFusion", "MatMulNBitsFusion", "SimplifiedLayerNormFusion"),
    *("GeluFusionL1", "GeluFusionL2", "FastGeluFusion", "SwiGluFusion"),
    # These do change the graph, which must then be checked again, but a step is no faster for it.
    *("TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"),
    *("GatherSliceToSplitFusion", "GatherToSliceFusion"),
}
ORT_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(error for error in vars(ort_errors).values() if isinstance(error, type) and issubclass(error, Exception)),
)


@dataclass
class Bound:
    """An I/O binding of some rows of a state, with the inputs of their last call."""

    binding: ort.IOBinding
    rows: range
    inputs: Arrays = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # of the inputs' leading axes
    outputs: Arrays = field(default_factory=dict)  # that stay bound while the inputs keep their shapes

    def reach(self) -> list[int]:
        """How far each row is written, padding included."""
        return [past + self.sizes["tokens"] for past in self.inputs["past"].tolist()]


class OrtRunner(PlacingRunner):
    reads_only_tokens = False  # whether a graph with no `slots` leaves alone the entries that a row has not reached

    def __init__(
        self,
        session: ort.InferenceSession,
        signature: Signature,
        in_place: set[str],
        reopen: Callable[..., "OrtRunner"],
        *,
        taps: bool,
        gpu: "Gpu | None",
        exchange: Exchange | None = None,
    ) -> None:
        self.session, self.signature, self.gpu = session, signature, gpu
        self.device = "cuda" if gpu else "cpu"
        self._exchange = exchange if any(value.name == EXCHANGE for value in session.get_inputs()) else None
        self.as_bytes = {value.name for value in session.get_inputs() if value.type == "tensor(uint8)"}  # float8's bits
        # Format 1 has no `slots`, nor has a graph for CUDA that archc 0.2.0 built.
        self.takes_slots = SLOTS in {
            value.name for value in (*session.get_inputs(), *session.get_overridable_initializers())
        }
        self.in_place = set(signature.state) if self.takes_slots else in_place
        self._dtypes = {name: type.dtype for name, type in signature.inputs.items()}
        self._dtypes |= {SLOTS: "int32"} if self.takes_slots else {}
        optional = {value.name: tuple(value.shape[1:]) for value in session.get_overridable_initializers()}
        self._journals = {name: journal_of(name, shape) for name, shape in optional.items() if name.startswith(JOURNAL)}
        self._defaults = {name: np.zeros(0, np.int32) for name in (REPLAY, AHEAD) if name in optional}
        self._dtypes |= dict.fromkeys(self._defaults, "int32")
        self._taps, self._reopen = signature.taps if taps else {}, reopen
        self._bindings: WeakKeyDictionary[Memory, Bound] = WeakKeyDictionary()
        self.steps_timed: dict[str, list[str]] = {}  # in a runner that is opened to profile, as "steps" has them
        self._ticks: list[Arrays] = []  # of those steps, in each call

    def allocate(self, batch: int) -> Memory:
        if not self.gpu:
            return HostMemory(self.signature.state | self._journals, batch)
        block = batch if self.takes_slots else window_block(self.signature.state, batch)
        return DeviceMemory(self.gpu, self.signature.state, batch, block)

    def step(self, inputs: Arrays, memory: Memory, placement: Placement = HOST) -> Arrays:
        assert isinstance(memory, AddressedMemory)
        if not self.takes_slots:
            return in_windows(
                inputs, partial(self._window, memory, placement), placement, block=getattr(memory, "block", 1)
            )
        bound = self._bound(memory, range(memory.batch), self._defaults | inputs | {SLOTS: slots_of(inputs)})
        memory.prepare(bound.inputs[SLOTS].tolist(), bound.reach())
        return self._run(bound, placement)

    def _window(self, memory: AddressedMemory, placement: Placement, inputs: Arrays, first: int) -> Arrays:
        rows = range(first, first + len(inputs["past"]))
        bound = self._bound(memory, rows, inputs)
        # A standard graph also reads entries that it then masks, which on a GPU must have memory.
        memory.prepare(rows, [EVERYTHING] * len(rows) if self.gpu and not self.reads_only_tokens else bound.reach())
        with memory.copying_back(first, len(rows)):
            return self._run(bound, placement)

    def _bound(self, memory: AddressedMemory, rows: range, inputs: Arrays) -> Bound:
        """The call, bound to the session. A decode step reuses the last one's binding and its input buffers."""
        if not (bound := self._bindings.get(memory)) or bound.rows != rows:
            bound = self._bindings[memory] = Bound(self._state_binding(memory, rows), rows)
        if not self.gpu and bound.inputs and all(inputs[name].shape == x.shape for name, x in bound.inputs.items()):
            for name, array in bound.inputs.items():
                array[...] = inputs[name]
            return bound
        bound.inputs, arrays = {}, {name: self.as_input(inputs[name], dtype) for name, dtype in self._dtypes.items()}
        with _reported("the step failed"):
            for name, array in arrays.items():
                if isinstance(array, np.ndarray):  # for a GPU, this copies it
                    place, address = ("cpu", 0), array.ctypes.data
                else:
                    place, address = ("cuda", self.gpu.ordinal if self.gpu else 0), array.data_ptr()
                bound.binding.bind_input(name, *place, ELEMENT_TYPES[self._dtypes[name]], tuple(array.shape), address)
        bound.inputs, bound.sizes, bound.outputs = arrays, lead_sizes(self.signature.inputs, arrays), {}
        return bound

    def _state_binding(self, memory: AddressedMemory, rows: range) -> ort.IOBinding:
        binding = self.session.io_binding()
        with _reported("cannot bind the state"):
            for name, state in self.signature.state.items():
                element = ELEMENT_TYPES["uint8" if name in self.as_bytes else state.dtype]
                described = self.device, self.gpu.ordinal if self.gpu else 0, element, (len(rows), *state.shape)
                binding.bind_input(name, *described, memory.address(name, rows.start))
                binding.bind_output(name + NEXT, *described, memory.next_address(name, rows.start, self.in_place))
            for name in memory.journals:
                shape = len(rows), *memory.tensors[name].shape
                binding.bind_input(name, "cpu", 0, np.float32, shape, memory.address(name, rows.start))
            if self._exchange:
                binding.bind_cpu_input(EXCHANGE, self._exchange.address)
        return binding

    def _run(self, bound: Bound, placement: Placement) -> Arrays:
        """ONNX Runtime waits for its stream before it returns."""
        if bound.outputs:
            with _reported("the step failed"):
                self.session.run_with_iobinding(bound.binding)
            return {name: array.copy() for name, array in bound.outputs.items()}
        binding, types = bound.binding, self.signature.outputs
        outputs = {name: placement.empty(sized(type, bound.sizes), type.dtype) for name, type in types.items()}
        device = placement.device, self.gpu.ordinal if self.gpu and placement is not HOST else 0
        with _reported("the step failed"):
            for name, array in outputs.items():
                element = ELEMENT_TYPES[types[name].dtype]
                binding.bind_output(name, *device, element, tuple(array.shape), placement.address(array))
            if self.steps_timed:
                self._ticks.append({name: np.empty(len(steps), np.int64) for name, steps in self.steps_timed.items()})
                for name, array in self._ticks[-1].items():
                    binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            for name in self._taps:
                binding.bind_output(name)
            self.session.run_with_iobinding(binding)
        if self._taps:
            for (name, type), value in zip(self._taps.items(), binding.get_outputs()[-len(self._taps) :], strict=True):
                outputs[name] = value.numpy().reshape(*value.shape()[: len(type.lead)], *type.shape).copy()
        elif not self.gpu and not self.steps_timed and sum(array.nbytes for array in outputs.values()) <= FEW_BYTES:
            bound.outputs, outputs = outputs, {name: array.copy() for name, array in outputs.items()}
        return outputs

    def profile(self, calls: Sequence[Arrays], memory: Memory, past: Sequence[int]) -> Profile:
        with TemporaryDirectory() as folder:
            twin = self._reopen(profile_to=Path(folder))
            for _ in ("to warm up", "to count"):
                deque(twin.steps(calls, memory.copy(past)), 0)
            profile = read_profile(Path(twin.session.end_profiling()), len(calls))
        return by_step(profile, twin.steps_timed, twin._ticks[len(calls) :]) if twin.steps_timed else profile


def open_runner(
    folder: Path,
    signature: Signature,
    details: dict[str, Any],
    *,
    taps: bool = False,
    threads: int | None = None,
    device: str | None = None,
    exchange: Exchange | None = None,
    profile_to: Path | None = None,
) -> OrtRunner:
    built_for = details.get("device", "cpu")
    device = device or built_for
    if device not in PROVIDERS:
        raise ArchcError(f"unknown device `{device}`; use cpu or cuda")
    options = ort.SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    options.intra_op_num_threads = threads or 0
    # Packing copies the mapped weights. Integer products are fused and packed, and so round, as in a stock session.
    fused = details.get("integer_products", False)
    options.add_session_config_entry("session.disable_prepacking", "0" if fused else "1")
    # Nodes with steps plan their own memory. ONNX Runtime's plan would take as much again at a shape's second call.
    options.enable_mem_pattern = "steps" not in details
    if HIDDEN in signature.outputs:  # a model and its head take turns, and idle threads would spin on the other's cores
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile_to:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_to / "profile")
    if device != built_for and (built_for == "cuda" or "library" in details):
        raise ArchcError(f"this bundle was built for --device {built_for}; build it again with --device {device}")
    gpu = _gpu(details) if device == "cuda" else None
    if gpu and exchange:
        exchange.communicator()
    for library in filter(None, map(details.get, ("library", "collective_library"))):
        _check_processor(details)
        with _reported("cannot load the bundle's kernels", UnavailableError):
            options.register_custom_ops_library(str(folder.resolve() / library))
    file = graph_path(folder, details, MODEL_FILE)
    model: Path | bytes = file
    steps_timed = details.get("steps", {}) if profile_to else {}
    if taps or steps_timed:
        model = file.read_bytes() + (folder / (TAPS_FILE if taps else TICKS_FILE)).read_bytes()
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(file.parent.resolve())
        )
    idle = IDLE_OPTIMIZERS if fused else IDLE_OPTIMIZERS | {"QDQSelectorActionTransformer"}
    session = _cuda_session(model, options, gpu) if gpu else _session(model, options, device, idle)
    reopen = partial(open_runner, folder, signature, details, threads=threads, device=device, exchange=exchange)
    in_place = set(details.get("in_place", ()))
    runner = OrtRunner(session, signature, in_place, reopen, taps=taps, gpu=gpu, exchange=exchange)
    runner.reads_only_tokens, runner.pads_past = "library" in details, "library" not in details
    runner.steps_timed = steps_timed
    return runner


def _gpu(details: dict[str, Any]) -> "Gpu":
    try:
        from archc.runtime.cuda.device import gpu_among
    except ModuleNotFoundError:
        raise UnavailableError(f"state on a GPU needs cuda-bindings; {how_to_install('gpu')}") from None
    gpu = gpu_among(details.get("sm"), "the kernels are")
    gpu.require_driver(details.get("cuda", {}))
    return gpu


def _session(
    model: Path | bytes, options: ort.SessionOptions, device: str, disabled: set[str], **settings: str
) -> ort.InferenceSession:
    with _reported("cannot load the graph", ArchcError if device == "cpu" else UnavailableError):
        providers = [(PROVIDERS[device], settings)]
        return ort.InferenceSession(model, options, providers, enable_fallback=False, disabled_optimizers=disabled)


def _cuda_session(model: Path | bytes, options: ort.SessionOptions, gpu: "Gpu") -> ort.InferenceSession:
    missing = UnavailableError(
        "ONNX Runtime cannot use a GPU here: --device cuda needs onnxruntime-gpu, CUDA, cuDNN and an NVIDIA driver"
    )
    if PROVIDERS["cuda"] not in ort.get_available_providers():
        raise missing
    ort.preload_dlls()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # Folding would turn each 16-bit matrix into a float32 one, which the CPU needs and a GPU has no room for.
    session = _session(model, options, "cuda", {"ConstantFolding"}, use_tf32="0", device_id=str(gpu.ordinal))
    if PROVIDERS["cuda"] not in session.get_providers():
        raise missing
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != PROVIDERS["cuda"]]
    if left := sorted({node.op_type for part in parts for node in part.get_nodes()} & HEAVY_OPERATORS):
        raise UnavailableError(
            f"ONNX Runtime's CUDA provider would leave {', '.join(left)} to the CPU; "
            "build with a --dtype and --cache-dtype that it supports, such as float16"
        )
    return session


def _check_processor(details: dict[str, Any]) -> None:
    """A library with instructions that this processor lacks would kill the process."""
    remedy = "build it again on this machine, or with --cpu naming this processor"
    if (machine := details.get("machine", platform.machine())) != platform.machine():
        raise UnavailableError(f"this bundle was built for {machine} and this is {platform.machine()}; {remedy}")
    if lacking := sorted(set(details.get("cpu_features", ())) - present_flags()):
        raise UnavailableError(f"this processor lacks {', '.join(lacking)}, which the bundle needs; {remedy}")


@contextmanager
def _reported(doing: str, error: type[ArchcError] = ArchcError) -> Iterator[None]:
    try:
        yield
    except ORT_ERRORS as cause:
        if complaint := re.search(r"Name:'[^']* \[(.*?)\]'", str(cause)):  # a check in a portable graph
            raise error(complaint[1]) from None
        raise error(f"{doing}: {str(cause).rpartition('Status Message: ')[2].strip()}") from None
