"""Stages and tensor-parallel ranks under torchrun, with gloo on loopback."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import archc
from tests import zoo
from tests.building import EXAMPLES, tiny
from tests.runtime.torchrun import torchrun

PROGRAM = """
import sys, numpy, archc
from pathlib import Path
from tests import zoo
from tests.runtime.state_walk import Walk
from tests.runtime.test_busy_stages import check_a_crowd
model = archc.load(sys.argv[1], threads=1)
model.chunk = 8
numpy.save(sys.argv[2], zoo.logits(model, zoo.prompts(512), "ragged"))
Walk(model, Path(sys.argv[2]).parent, seed=0).run(13)
check_a_crowd(model, jobs=5)
assert archc.verify(sys.argv[1], quick=True).passed
"""
# With taps, every rank replies to each step, and rank 0 begins later steps before it reads those replies.
WITH_TAPS = """
import sys, numpy
from archc.bundle import Bundle
from archc.runtime.loading import open_runner
from archc.runtime.model import Model
runner, ids = open_runner(Bundle.open(sys.argv[1]), taps=True, threads=1), [list(range(40))]
numpy.testing.assert_allclose(Model(runner, 256, chunk=4)(ids), Model(runner, 256)(ids), atol=1e-4)
"""


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("halves"), stages=2)


def test_three_ranks_give_the_unstaged_logits_and_verify(tmp_path):
    source = EXAMPLES / "glm_5_2.arch"
    out = archc.build(source, tmp_path / "out", target="onnx", stages=3, max_context=256, verify=False)
    (tmp_path / "program.py").write_text(PROGRAM)
    job = torchrun(3, tmp_path / "program.py", out, tmp_path / "logits.npy")
    assert job.returncode == 0, job.stderr
    assert_allclose(np.load(tmp_path / "logits.npy"), archc.module(source)(zoo.prompts(512)), atol=2e-4)


@pytest.mark.sweep
def test_each_rank_keeps_its_own_journal(tmp_path):
    out = archc.build(EXAMPLES / "qwen3_6.arch", tmp_path / "out", stages=2, max_context=256, verify=False)
    (tmp_path / "program.py").write_text(f"{PROGRAM}assert len(model.new_state().memory.journals) == 2")
    job = torchrun(2, tmp_path / "program.py", out, tmp_path / "logits.npy")
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param("qwen3_6", {"tensor_parallel": 2}, marks=pytest.mark.sweep),  # with journals and a head
        pytest.param("gemma4", {"tensor_parallel": 2, "target": "torch"}, marks=pytest.mark.sweep),
        pytest.param("deepseek_v4", {"tensor_parallel": 2, "stages": 2, "target": "onnx"}, marks=pytest.mark.sweep),
        pytest.param("llama3", {"tensor_parallel": 4, "target": "onnx"}, marks=pytest.mark.sweep),
    ],
)
def test_tensor_parallel_ranks_give_the_whole_models_logits_and_verify(tmp_path, name, flags):
    out = archc.build(source := EXAMPLES / f"{name}.arch", tmp_path / "out", max_context=256, verify=False, **flags)
    (tmp_path / "program.py").write_text(PROGRAM)
    job = torchrun(
        flags["tensor_parallel"] * flags.get("stages", 1), tmp_path / "program.py", out, tmp_path / "logits.npy"
    )
    assert job.returncode == 0, job.stderr
    assert_allclose(np.load(tmp_path / "logits.npy"), archc.module(source)(zoo.prompts(512)), atol=2e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("stages", [1, 2])
def test_ranks_with_taps_take_a_prompt_of_many_calls(tmp_path, stages):
    (tmp_path / "program.py").write_text(WITH_TAPS)
    job = torchrun(2 * stages, tmp_path / "program.py", tiny(tmp_path, tensor_parallel=2, stages=stages))
    assert job.returncode == 0, job.stderr


def test_only_the_first_rank_prints(tmp_path):
    job = torchrun(
        2,
        "-m",
        "archc",
        "bench",
        tiny(tmp_path, tensor_parallel=2),
        "--prefill",
        16,
        "--decode",
        2,
        "--threads",
        1,
        "--json",
    )
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout)["decode_tokens_per_second"] > 0


def test_ranks_must_match_stages(halves, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(archc.ArchcError, match="has 2 stages, but torchrun started 3 ranks"):
        archc.load(halves)
