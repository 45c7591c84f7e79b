"""`--target torch`: on the CPU everywhere, and through the kernels where there is a GPU."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import archc
from archc import grammar
from archc.graph.lower import lower
from archc.graph.serialize import from_json, to_json
from archc.options import Options
from archc.testing import assert_verified
from tests.gpu.harness import GPU, needs_gpu
from tests.zoo import ZOO, eager, logits, prompts

EXAMPLES = Path(__file__).parents[2] / "examples"
FLAGSHIPS = ("deepseek_v4", "gemma4", "glm_5_2", "kimi_k3", "llama4", "minimax_m3", "nemotron3", "qwen3_6")


def built(name, folder, **options):
    (source := folder / "model.arch").write_text(grammar.render(ZOO[name]))
    return archc.build(source, folder / "bundle", target="torch", size="full", max_context=256, verify=False, **options)


@pytest.mark.parametrize(("name", "stages", "quantize"), [("compressed", 2, None), ("delta", 1, "int4")])
def test_a_bundle_on_the_cpu_matches_eager(name, stages, quantize, tmp_path):
    model, ids = archc.load(built(name, tmp_path, stages=stages, quantize=quantize), device="cpu"), prompts(length=45)
    np.testing.assert_allclose(
        logits(model, ids, "ragged"), logits(eager(ZOO[name], quantize=quantize), ids), atol=1e-4
    )


def test_taps_let_a_16_bit_bundle_verify_on_the_cpu(tmp_path):
    assert_verified(built("sparse", tmp_path, dtype="bfloat16"), quick=True, device="cpu")


def test_a_graph_can_name_only_operators():
    text = json.dumps(to_json(lower(ZOO["dense"], Options())))
    with pytest.raises(archc.ArchcError, match="unknown operator `Value`"):
        from_json(json.loads(text.replace('"operator": "linear"', '"operator": "Value"')))


@pytest.mark.skipif(GPU, reason="needs a machine with no GPU")
def test_cuda_never_falls_back_to_the_cpu(tmp_path):
    with pytest.raises(archc.UnavailableError, match="no GPU"):
        archc.load(built("dense", tmp_path), device="cuda")


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FLAGSHIPS)
def test_flagship_miniatures_verify(name, dtype, tmp_path):
    bundle = archc.build(EXAMPLES / f"{name}.arch", tmp_path / name, target="torch", dtype=dtype, verify=False)
    assert_verified(bundle, device="cuda")


@needs_gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dense", {"dtype": "bfloat16", "cache_dtype": "float8"}),
        ("shared", {"dtype": "float16", "quantize": "int8"}),
        ("compressed", {"stages": 2}),
        ("sparse", {"dtype": "bfloat16", "quantize": "int4"}),
        ("delta", {"dtype": "float16"}),
        ("state_space", {}),
    ],
)
def test_odd_sizes_and_build_options_verify(name, options, tmp_path):
    assert_verified(built(name, tmp_path, **options), device="cuda")


@needs_gpu
def test_threads_decode_copies_of_a_state_in_their_own_cuda_graphs(tmp_path):
    model, ids = archc.load(built("state_space", tmp_path), device="cuda"), prompts(length=30)
    model(ids[:, :20], state := model.new_state(2))

    def decode(state):
        return [model(ids[:, [at]], state) for at in range(20, 30)], model.runner.replays[state.memory][2]

    with ThreadPoolExecutor(2) as pool:
        (one, first), (other, second) = pool.map(decode, [state.copy(), state])
    assert first is not second
    np.testing.assert_array_equal(one, other)
    np.testing.assert_allclose(np.stack(one, 1), logits(eager(ZOO["state_space"]), ids)[:, 20:], atol=1e-3)


@needs_gpu
def test_a_prompt_of_several_chunks_matches_eager_and_has_a_profile(tmp_path):
    model, ids = archc.load(built("state_space", tmp_path), device="cuda"), prompts()
    model.chunk = 16
    np.testing.assert_allclose(logits(model, ids), logits(eager(ZOO["state_space"]), ids), atol=1e-3)
    state = model.new_state(2)
    profile = model.runner.profile(model.calls(list(ids), state.past), state.memory, [0, 0])
    assert profile["recur", "carry"] > 0 and profile["linear", "multiply"] > 0
