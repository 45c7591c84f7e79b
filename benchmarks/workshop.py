"""The work folder: each model's files in every runtime's format, written once, and the contenders that load them."""

import hashlib
import json
import math
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from tokenizers import Tokenizer

from benchmarks.engines.base import Workload
from benchmarks.worker import ROOT, BenchmarkError, Contender, environment, failure

HERE = Path(__file__).parent
# The peers' checkpoints come from transformers, which lacks DeepSeek-V4.1. `benchmarks.reach` times that slice.
SLICES = {path.stem: str(path) for path in sorted((HERE / "slices").glob("*.json")) if path.stem != "deepseek_v41"}
WIDE = {path.stem: str(path) for path in sorted((HERE / "wide").glob("*.json"))}
SMOL = "smollm2_360m"
SOURCES = SLICES | WIDE | {SMOL: "HuggingFaceTB/SmolLM2-360M-Instruct"}

GGUF_TYPES = {"bfloat16": "bf16", "int8": "q8_0", "int4": "q4_0"}
GENAI_TYPES = {"float32": "fp32", "bfloat16": "fp32", "int8": "int8", "int4": "int4"}  # it has no 16-bit type on a CPU
GENAI_FAMILIES = {"qwen3_5_moe_text", "gemma4_text", "llama"}
OPENVINO_TYPES = {"bfloat16": "fp16", "int8": "int8", "int4": "int4"}  # it multiplies fp16 weights in bfloat16
OPENVINO_FAMILIES = {"qwen3_5_moe_text", "nemotron_h", "llama"}
IK_FAMILIES = {"qwen3_5_moe_text", "gemma4_text", "llama4_text", "deepseek_v4", "llama"}
# GLM's graph asks for 14 GB at 2,600 tokens, and the others' crash or do not export.
EXPORTED_FAMILIES = {"minimax_m3_vl_text", "gemma4_text", "nemotron_h"}


@dataclass(frozen=True)
class Tools:
    """Where the peers are installed, and how archc's bundles are kept."""

    work: Path
    llama_cpp: Path | None
    ik_llama_cpp: Path | None
    peer_python: str | None
    genai_python: str | None
    openvino_python: str | None
    reuse_bundles: bool

    @cached_property
    def revision(self) -> str:
        """A digest of archc's source."""
        files = sorted(path for path in (ROOT / "archc").rglob("*") if path.suffix in (".py", ".lark"))
        return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


class Model:
    def __init__(self, name: str, source: str, tools: Tools) -> None:
        self.name, self.source, self.tools = name, source, tools
        self.folder = tools.work / name

    def make(self, name: str, command: Callable[[Path], list[Any]], *paths: Path) -> Path:
        """Run `command(out)` unless `name` exists. The product takes that name only when the command succeeds."""
        product, scratch, log = self.folder / name, self.folder / "unfinished" / name, self.folder / f"{name}.log"
        if not product.exists():
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.parent.mkdir(parents=True, exist_ok=True)
            arguments = list(map(str, command(scratch)))
            print(f"writing {self.name}/{name}", flush=True)
            with log.open("w") as out:
                if subprocess.run(arguments, env=environment(*paths), stdout=out, stderr=out, check=False).returncode:
                    raise failure(log)
            scratch.rename(product)
        return product

    def convert(self, name: str, python: str, program: str, *arguments: str, paths: tuple[Path, ...] = ()) -> Path:
        module = f"benchmarks.convert.{program}"
        return self.make(name, lambda out: [python, "-m", module, self.checkpoint, out, *arguments], *paths)

    @property
    def checkpoint(self) -> Path:
        return self.make(
            "checkpoint", lambda out: [sys.executable, "-m", "benchmarks.convert.checkpoint", self.source, out]
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(json.loads((self.checkpoint / "config.json").read_text()))

    @property
    def reach(self) -> int:
        """The model's own context."""
        return int(self.config["max_position_embeddings"])

    def parameters(self) -> tuple[int, int]:
        """All the weights, and those that one token reads: no embedding table, and only its share of the experts."""
        with safe_open(self.checkpoint / "model.safetensors", "numpy") as file:
            sizes = {name: math.prod(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        tables = ("tid2eid",) if self.config.get("tie_word_embeddings") else ("tid2eid", "embed")
        read = sum(size for name, size in sizes.items() if not any(table in name for table in tables))
        if routed := sum(size for name, size in sizes.items() if ".experts." in name):
            experts = next(filter(None, map(self.config.get, ("n_routed_experts", "num_local_experts", "num_experts"))))
            active = self.config.get("num_experts_per_tok") or self.config["num_experts_per_token"]
            read -= routed * (experts - active) // experts
        return sum(sizes.values()), read

    def text_windows(self, count: int, length: int) -> list[list[int]]:
        """The start of Lewis Carroll's Alice's Adventures in Wonderland (1865, public domain), as token ids."""
        ids = Tokenizer.from_file(str(self.checkpoint / "tokenizer.json")).encode((HERE / "alice.txt").read_text()).ids
        return [ids[start : start + length] for start in range(0, count * length, length)]

    def bundle(self, precision: str, target: str, context: int, *, genai: bool = False) -> Path:
        """A precision such as `int4-int8` names the weights' and then the activations'."""
        stem = f"archc-{target}-{precision}-{context}{'-genai' * genai}"
        name = f"{stem}@{self.tools.revision}"
        older = [path for path in self.folder.glob(f"{stem}@*") if path.is_dir() and path.name != name]
        if older and self.tools.reuse_bundles:
            return older[0]
        weights, _, activations = precision.partition("-")
        quantize = weights if weights.startswith("int") else None
        options = {"target": target, "dtype": "bfloat16" if quantize else weights, "max_context": context}
        options |= {"quantize": quantize, "activations": activations or None, "genai": genai}
        bundle = self.convert(name, sys.executable, "to_bundle", json.dumps(options))
        for path in older:
            shutil.rmtree(path)
        return bundle

    def archc(self, precision: str, workload: Workload, target: str = "onnxruntime", name: str = "archc") -> Contender:
        # One bundle serves a model's empty and deep rows.
        context = max(8192 if target == "onnx" else min(40960, self.reach), workload.context)
        bundle = partial(self.bundle, precision, target, context)
        return Contender(name, "bundle", sys.executable, workload, self.folder, bundle)

    def gguf(self, kind: str) -> Path:
        if not (source := self.tools.llama_cpp):
            raise BenchmarkError("writing a GGUF file needs --llama-cpp")
        if kind == "bf16":
            return self.convert("bf16.gguf", sys.executable, "to_gguf", paths=(source, source / "gguf-py"))
        command = sys.executable, "-m", "benchmarks.convert.requantize", source
        return self.make(f"{kind}.gguf", lambda out: [*command, self.gguf("bf16"), out, kind])

    def llama_cpp(self, precision: str, workload: Workload) -> list[Contender]:
        modes = {"-fa on": {"flash": True, "repack": False}, "-fa off": {"flash": False, "repack": False}}
        return self._gguf_runtime("llama.cpp", self.tools.llama_cpp, modes, precision, workload)

    def ik_llama_cpp(self, precision: str, workload: Workload) -> list[Contender]:
        source = self.tools.ik_llama_cpp if self.config["model_type"] in IK_FAMILIES else None
        modes = {"-rtr 1": {"flash": True, "repack": True}, "-rtr 0": {"flash": True, "repack": False}}
        return self._gguf_runtime("ik_llama.cpp", source, modes, precision, workload)

    def _gguf_runtime(
        self, name: str, source: Path | None, modes: dict[str, dict[str, Any]], precision: str, workload: Workload
    ) -> list[Contender]:
        kind = GGUF_TYPES[precision]
        return [
            Contender(
                f"{name} {kind}",
                "llama_cpp",
                sys.executable,
                workload,
                self.folder,
                partial(self.gguf, kind),
                options=options | {"source": str(source)},
                mode=mode,
                state=self.folder / f"{name}-{kind}-flash-{options['flash']}-{workload.depth}x{workload.batch}.state",
            )
            for mode, options in modes.items()
            if source
        ]

    def genai(self, precision: str, workload: Workload) -> list[Contender]:
        python, kind = self.tools.genai_python, GENAI_TYPES[precision]
        if not python or self.config["model_type"] not in GENAI_FAMILIES or workload.batch > 1:
            return []
        export = partial(self.convert, f"genai-{kind}", python, "to_genai", kind)
        return [Contender(f"GenAI {kind}", "genai", python, workload, self.folder, export)]

    def openvino(self, precision: str, workload: Workload) -> list[Contender]:
        python, kind = self.tools.openvino_python, OPENVINO_TYPES[precision]
        if not python or self.config["model_type"] not in OPENVINO_FAMILIES:
            return []
        export = partial(self.convert, f"openvino-{kind}", python, "to_openvino", kind)
        return [Contender(f"OpenVINO {kind}", "openvino", python, workload, self.folder, export)]

    def archc_in_genai(self, precision: str, workload: Workload) -> Contender:
        """Call it only where `genai` has a contender."""
        bundle = partial(self.bundle, precision, "onnxruntime", workload.context, genai=True)
        return Contender("archc", "genai", str(self.tools.genai_python), workload, self.folder, bundle)

    def exported(self, workload: Workload) -> list[Contender]:
        python = self.tools.peer_python
        if not python or self.config["model_type"] not in EXPORTED_FAMILIES:
            return []
        export = partial(self.convert, "exported", python, "to_exported")
        return [Contender("transformers' export", "exported", python, workload, self.folder, export)]
