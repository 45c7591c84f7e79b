"""A model repository for Triton Inference Server, which keeps each sequence's state between its requests."""

import json
from pathlib import Path

from archc.ir.signature import NEXT, SLOTS, Signature
from archc.ir.types import State, Type
from archc.runtime.runners.tensorrt.settings import DECODE, ENGINE_FILE, PREFILL
from archc.runtime.state.memory import Layout, round_up

MODEL, SCRIPT = Path("triton", "model"), "serve.sh"
TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16", "int32": "INT32", "float8": "INT8"}
IDLE_SECONDS = 60  # after which the server drops a sequence; its own default is 1
POOL_BYTES, POOL_ALIGNMENT = 2**26, 256  # the server's default pool of GPU memory, and the unit that it gives out
# The server gathers the sequences' states into a batch itself, so row i of the batch is row i of the state. This has it
# count the requests' `past`, one number each, which gives 0, 1, 2... Clients send no `slots`.
SLOTS_INPUT = (
    f'batch_input {{ kind: BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO target_name: "{SLOTS}" '
    'data_type: TYPE_INT32 source_input: "past" }'
)


def write_repository(bundle: Path, signature: Signature, rows: int) -> None:
    """Also `serve.sh`, which starts the server on it with the flags that it needs."""
    (version := bundle / MODEL / "1").mkdir(parents=True, exist_ok=True)
    (plan := version / "model.plan").unlink(missing_ok=True)
    plan.hardlink_to(bundle / ENGINE_FILE)
    lines = [
        'platform: "tensorrt_plan"',
        f"max_batch_size: {rows}",
        f'instance_group {{ kind: KIND_GPU gpus: [0] profile: ["{PREFILL}", "{DECODE}"] }}',
        *(_tensor("input", name, type) for name, type in signature.inputs.items()),
        *(_tensor("output", name, type) for name, type in signature.outputs.items()),
        *([SLOTS_INPUT] if signature.state else []),
        "sequence_batching {",
        f"  oldest {{ max_candidate_sequences: {rows} }}",
        f"  max_sequence_idle_microseconds: {IDLE_SECONDS * 10**6}",
        *(_state(name, state) for name, state in signature.state.items()),
        "}",
    ]
    (bundle / MODEL / "config.pbtxt").write_text("\n".join(lines) + "\n")
    (bundle / SCRIPT).write_text(
        '#!/bin/sh\nexec tritonserver --model-repository="$(dirname "$0")/triton" --disable-auto-complete-config \\\n'
        "    --backend-config=tensorrt,version-compatible=true \\\n"
        f'    --cuda-memory-pool-byte-size=0:{_pool_bytes(signature, rows)} "$@"\n'
    )


def _pool_bytes(signature: Signature, rows: int) -> int:
    """The server keeps each sequence's old state and its new one in a pool, and on the host what does not fit."""
    sequence = sum(round_up(Layout.of(state).row_bytes, POOL_ALIGNMENT) for state in signature.state.values())
    return POOL_BYTES + 2 * rows * sequence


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
