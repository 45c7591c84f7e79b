"""A model repository for Triton Inference Server, which keeps each sequence's state between its requests."""

import json
from pathlib import Path

from archc.ir.signature import NEXT, Signature
from archc.ir.types import State, Type
from archc.runtime.runners.tensorrt.settings import DECODE, ENGINE_FILE, PREFILL

MODEL = Path("triton", "model")
TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16", "int32": "INT32", "float8": "INT8"}
IDLE_SECONDS = 60  # after which the server drops a sequence; its own default is 1


def write_repository(bundle: Path, signature: Signature, rows: int) -> None:
    (version := bundle / MODEL / "1").mkdir(parents=True, exist_ok=True)
    (plan := version / "model.plan").unlink(missing_ok=True)
    plan.hardlink_to(bundle / ENGINE_FILE)
    lines = [
        'platform: "tensorrt_plan"',
        f"max_batch_size: {rows}",
        f'instance_group {{ kind: KIND_GPU profile: ["{PREFILL}", "{DECODE}"] }}',
        *(_tensor("input", name, type) for name, type in signature.inputs.items()),
        *(_tensor("output", name, type) for name, type in signature.outputs.items()),
        "sequence_batching {",
        f"  oldest {{ max_candidate_sequences: {rows} }}",
        f"  max_sequence_idle_microseconds: {IDLE_SECONDS * 10**6}",
        *(_state(name, state) for name, state in signature.state.items()),
        "}",
    ]
    (bundle / MODEL / "config.pbtxt").write_text("\n".join(lines) + "\n")


def _tensor(side: str, name: str, type: Type) -> str:
    """The server leaves out the batch axis, and a request cannot have a tensor with no other."""
    dims = [-1] * (len(type.lead) - 1) + list(type.shape)
    shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
    return f"{side} {{ name: {json.dumps(name)} data_type: TYPE_{TYPES[type.dtype]} {shape} }}"


def _state(name: str, state: State) -> str:
    tensor = f"data_type: TYPE_{TYPES[state.dtype]} dims: {list(state.shape)}"
    return (
        f"  state {{\n    input_name: {json.dumps(name)} output_name: {json.dumps(name + NEXT)} {tensor}\n"
        f'    initial_state {{ name: "empty" {tensor} zero_data: true }}\n  }}'
    )
