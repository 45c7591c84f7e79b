"""`archc build`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import archc
from archc.cli.common import ChatTemplateFile, Device, Overrides, SourceArgument, counted


def build(
    source: SourceArgument,
    output: Annotated[Path | None, Option("-o", "--output", help="The bundle's folder; by default build/NAME.")] = None,
    target: Annotated[str, Option(help="onnxruntime, onnx, tensorrt or torch.")] = "onnxruntime",
    weights: Annotated[str | None, Option(help="A checkpoint folder, a safetensors file or a hub id.")] = None,
    adapter: Annotated[str | None, Option(help="A PEFT LoRA to apply: a folder or a hub id.")] = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16; by default the checkpoint's.")] = None,
    cache_dtype: Annotated[
        str | None, Option(help="A dtype, or float8; by default --dtype, but onnx widens bfloat16.")
    ] = None,
    quantize: Annotated[str | None, Option(help="Store matrices as int8 or int4.")] = None,
    calibrate: Annotated[
        Path | None,
        Option(metavar="FILE", help="With --quantize int4, a text on which the rounding should lose least."),
    ] = None,
    activations: Annotated[
        str | None, Option(help="With --quantize, those matrices' inputs: int8 (the onnx target's default) or float32.")
    ] = None,
    size: Annotated[str | None, Option(help="mini or full; by default full with weights, and mini without.")] = None,
    max_context: Annotated[
        int | None, counted("Tokens that a row can hold; by default the model's, up to 32K or longrope's original.")
    ] = None,
    graph_only: Annotated[bool, Option("--graph-only", help="Write the graph with its weights as inputs.")] = False,
    stages: Annotated[int, Option(help="Cut the stack into this many pipeline stages.")] = 1,
    tensor_parallel: Annotated[int, Option(help="Split each stage's matrices and state among this many ranks.")] = 1,
    no_verify: Annotated[bool, Option("--no-verify", help="Do not check the bundle against eager.")] = False,
    no_plugins: Annotated[bool, Option("--no-plugins", help="Use only the target's own operators.")] = False,
    set: Overrides = None,
    seed: Annotated[int, Option(help="Of random weights.")] = 0,
    sm: Annotated[list[int] | None, Option(help="A CUDA compute capability to compile for, such as 90.")] = None,
    max_rows: Annotated[int | None, counted("Rows in one call of an engine; by default 8.")] = None,
    max_tokens: Annotated[int | None, counted("Tokens of a row in one call of an engine; by default 512.")] = None,
    max_wanted: Annotated[int | None, counted("Of those, how many can get logits; by default 16.")] = None,
    triton_server: Annotated[
        bool, Option("--triton-server", help="With an engine, write a model repository for Triton Inference Server.")
    ] = False,
    genai: Annotated[bool, Option("--genai", help="Also write the files that ONNX Runtime GenAI opens.")] = False,
    cpu: Annotated[
        str | None,
        Option(
            help="The processors to compile for: avx512-bf16, avx512-vnni, avx512, avx2, "
            "aarch64-bf16, aarch64-dotprod or aarch64."
        ),
    ] = None,
    device: Device = None,
    chat_template: ChatTemplateFile = None,
    dump_after: Annotated[str | None, Option(metavar="PASS", help="Print the graph after `lower` or a pass.")] = None,
) -> None:
    """Compile a model to a bundle, and verify it. Without weights, build its miniature."""
    flags: dict[str, Any] = locals() | {"set": set or (), "sm": sm or ()}
    from archc.cli.display import Display

    with Display() as progress:
        archc.build(**flags, progress=progress)
