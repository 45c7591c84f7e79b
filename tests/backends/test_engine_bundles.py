"""What an engine's bundle needs to be deployed: real sizes, packed weights, stages and a server's repository."""

import json
import os
import re
import subprocess
import tarfile
from dataclasses import replace
from math import prod

import onnx
import pytest

import archc
from archc import blocks as b
from archc import grammar
from archc.backends.tensorrt import engine, limits
from archc.backends.tensorrt.triton_server import POOL_BYTES, write_repository
from archc.bundle import Bundle
from archc.errors import ArchcError, UnavailableError
from archc.graph.lower import lower, signature
from archc.options import BITS, Options
from tests.backends.test_tensorrt import CREATORS
from tests.building import EXAMPLES, ROOT, python, tiny
from tests.zoo import ZOO, model

pytest.importorskip("tensorrt_rtx")
FLAGS = {"target": "tensorrt", "dtype": "bfloat16", "sm": 89, "verify": False}


def built(spec, folder, **flags):
    (source := folder.with_suffix(".arch")).write_text(grammar.render(spec))
    return Bundle.read(archc.build(source, folder, size="full", **FLAGS | flags))


@pytest.mark.sweep
def test_a_published_model_builds_at_full_size_with_its_weights_as_inputs(tmp_path):
    spec = grammar.read(EXAMPLES / "llama4.arch")
    bundle = built(spec, tmp_path / "full", graph_only=True, max_context="256K")
    inputs = onnx.load(bundle.path / "model.onnx").graph.input
    assert any(prod(axis.dim_value for axis in value.type.tensor_type.shape.dim) > 2**31 for value in inputs)
    assert bundle.details["layers"]["plugin attend"] == len(spec.layers)
    assert bundle.details["settings"]["rows"] == 8 and 0 < bundle.details["scratch_bytes"] < 2**30


def test_packed_weights_and_a_tied_embedding_are_stored_once_and_never_widened(tmp_path):
    layer = b.Gqa(heads=8, kv_heads=4, head_dim=64), b.Mlp(width=4096)
    spec = replace(model(*[layer] * 3), width=512, vocab=8192, tied=True)
    wide, packed = (built(spec, tmp_path / str(format), quantize=format, max_tokens=64) for format in (None, "int4"))

    def beyond_weights(bundle):
        return bundle.files["model.engine"].bytes - bundle.files["weights-00000.bin"].bytes

    table = 2 * spec.vocab * spec.width
    assert packed.files["weights-00000.bin"].bytes < 0.35 * wide.files["weights-00000.bin"].bytes
    assert max(map(beyond_weights, (wide, packed))) < table
    assert "gemm" in wide.details["layers"] and "gemm" not in packed.details["layers"]
    assert packed.details["scratch_bytes"] <= wide.details["scratch_bytes"]


def test_each_stage_has_an_engine_with_the_limits_asked_for(tmp_path):
    bundle = Bundle.open(tiny(tmp_path, stages=2, max_rows=3, max_tokens=40, max_wanted=5, **FLAGS))
    stages = [bundle.stage(index) for index in range(2)]
    for stage in stages:
        settings = stage.details["settings"]
        assert (settings["rows"], settings["tokens"], settings["wanted"]) == (3, 40, 5)
        assert "model.engine" in stage.files
    assert stages[0].details["library"] != stages[1].details["library"]


def test_a_build_that_cannot_fit_memory_says_so_first(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_available_memory", lambda: 10**9)
    with pytest.raises(UnavailableError, match=r"needs about \d+\.\d GB .* 1\.0 GB is available; use more --stages"):
        archc.build(EXAMPLES / "llama3.arch", tmp_path / "out", size="full", **FLAGS)
    assert not list(tmp_path.rglob("*.bin"))


def test_a_format_1_engine_is_built_again_once_and_then_needs_no_python(tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/data/format1.tar.xz") as archive:
        archive.extractall(
            tmp_path, [member for member in archive if member.name.startswith("tensorrt")], filter="data"
        )
    monkeypatch.setattr(engine, "cache_folder", lambda _: tmp_path)
    bundle = Bundle.read(tmp_path / "tensorrt")
    rebuilt = engine.current_engine(bundle.path, bundle.details)
    found = python(CREATORS, rebuilt, without=("archc",))
    assert sorted(found.stdout.split()) == sorted(path.stem for path in bundle.path.glob("kernels/*"))
    monkeypatch.setattr(engine, "build_engine", None)
    assert engine.current_engine(bundle.path, bundle.details) == rebuilt


def test_the_servers_repository_declares_every_state(tmp_path):
    interface = signature(lower(ZOO["delta"], Options(dtype="bfloat16", cache_dtype="bfloat16", max_context=64)))
    (tmp_path / "model.engine").write_bytes(b"engine")
    write_repository(tmp_path, interface, 4)
    config = (tmp_path / "triton/model/config.pbtxt").read_text()
    declared = re.findall(r'input_name: "(.*?)" output_name: "\1\.next" data_type: TYPE_(\w+) dims: (.*)', config)
    types = {"BF16": "bfloat16", "FP32": "float32"}
    assert {name: (types[type], tuple(json.loads(dims))) for name, type, dims in declared} == {
        name: (state.dtype, state.shape) for name, state in interface.state.items()
    }
    assert 'input { name: "past" data_type: TYPE_INT32 dims: [1] reshape { shape: [] } }' in config
    assert 'output { name: "logits" data_type: TYPE_FP32 dims: [-1, 97] }' in config
    assert (tmp_path / "triton/model/1/model.plan").read_bytes() == b"engine"
    assert 'WITH_ZERO target_name: "slots"' in config and 'input { name: "slots"' not in config

    (tmp_path / "tritonserver").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "tritonserver").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["sh", tmp_path / "serve.sh", "--http-port=1"], env=environment, text=True)
    flags = dict(line.partition("=")[::2] for line in printed.splitlines())
    sequence = sum(prod(state.shape) * BITS[state.dtype] // 8 for state in interface.state.values())
    assert flags["--model-repository"] == str(tmp_path / "triton") and flags["--http-port"] == "1"
    assert int(flags["--cuda-memory-pool-byte-size"].removeprefix("0:")) >= POOL_BYTES + 2 * 4 * sequence


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"triton_server": True, "plugins": False}, "--triton-server needs plugins"),
        ({"triton_server": True, "graph_only": True}, "cannot go with --graph-only"),
        ({"triton_server": True}, "cannot load engines of tensorrt-rtx"),
        ({"max_rows": 0}, "--max-rows must be a whole number from 1"),
        ({"target": "onnx", "sm": (), "max_wanted": 4}, "--max-wanted is for --target tensorrt"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "local_sm", lambda: None)
    with pytest.raises(ArchcError, match=message):
        tiny(tmp_path, **FLAGS | flags)


@pytest.mark.sweep
def test_a_checkpoint_with_a_huge_tensor_builds_with_its_weights(tmp_path):
    """It takes up to 9 GB of memory, and as much disk. The checkpoint is zeros, in a sparse file."""
    vocab, width = 2**21 + 64, 1024
    config = {"model_type": "llama", "vocab_size": vocab, "hidden_size": width, "tie_word_embeddings": True}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 8, "intermediate_size": width, "dtype": "bfloat16"}
    matrices = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    shapes = {"embed_tokens": (vocab, width), "norm": (width,)} | {
        f"layers.0.{name}": (width, width) for name in matrices
    }
    shapes |= {f"layers.0.{part}_layernorm": (width,) for part in ("input", "post_attention")}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * prod(shape)
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    (checkpoint := tmp_path / "checkpoint").mkdir()
    (checkpoint / "config.json").write_text(json.dumps(config))
    with (checkpoint / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode().ljust(4088)
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    bundle = Bundle.read(archc.build(checkpoint, tmp_path / "bundle", max_context=256, **FLAGS))
    assert 2**32 < bundle.files["model.engine"].bytes < 1.02 * end
