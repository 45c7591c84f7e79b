"""Whole models on the AArch64 kernels, under QEMU. The table in `tests/operators` has each operator alone."""

import platform
import re
import subprocess

import numpy as np
import pytest
import torch

from archc.backends.onnxruntime import BACKEND
from archc.codegen.cpu.processors import processor
from archc.graph.eager import torch_dtype
from archc.graph.lower import signature
from archc.ir.signature import NEXT, SLOTS
from archc.options import Options
from archc.runtime.model import Model
from archc.runtime.runners import cpu_flags
from archc.runtime.runners.base import Runner
from archc.runtime.runners.batching import slots_of
from archc.runtime.runners.onnx_format import lead_sizes, sized
from tests.aarch64.emulator import MOST_THREADS, Refused, emulator, needs_emulator
from tests.backends.onnx_graphs import job_for
from tests.operators.case import TOLERANCE
from tests.zoo import ZOO, eager, logits, prompts

CONTEXT = 150
# Its attention multiplies bfloat16 and its matrices bytes, so it uses both of the instructions that a core may lack.
# Activations of 16 bits take the same instruction as those of 8, and stay close to eager's, which are not rounded.
MIXED = {"dtype": "bfloat16", "quantize": "int8", "activations": "int16"}


class EmulatedRunner(Runner):
    """State is updated in place, as `archc.load` has it."""

    def __init__(self, host, job):
        self.host, self.signature = host, signature(job.graph)

    def step(self, inputs, memory):
        given = {name: np.array(array, np.int32) for name, array in (inputs | {SLOTS: slots_of(inputs)}).items()}
        sizes = lead_sizes(self.signature.inputs, given)
        outputs = {name: torch.empty(sized(type, sizes)) for name, type in self.signature.outputs.items()}
        state = {
            name: torch.from_numpy(memory.array(name).view(np.uint8)).view(torch_dtype(type.dtype))
            for name, type in self.signature.state.items()
        }
        self.host.run(
            {name: torch.from_numpy(array) for name, array in given.items()} | state,
            outputs | {name + NEXT: tensor for name, tensor in state.items()},
        )
        return {name: tensor.numpy() for name, tensor in outputs.items()}


def written(name, folder, **options):
    job = job_for(ZOO[name], Options(max_context=CONTEXT, **options), folder, BACKEND.formats, fuses_tokenwise=True)
    return job, BACKEND.write(job)


def emulated(job, details, threads=MOST_THREADS):
    host = emulator(job.options.cpu)
    host.open(job.folder, details, threads)
    return Model(EmulatedRunner(host, job), CONTEXT)


def instructions(job, details):
    command = ["aarch64-linux-gnu-objdump", "--disassemble", "--no-show-raw-insn", job.folder / details["library"]]
    return set(re.findall(r":\t(\w+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout))


@pytest.fixture(scope="module")
def mixed(request, tmp_path_factory):
    return written("dense", tmp_path_factory.mktemp("bundle"), cpu=request.param, **MIXED)


EACH_CPU = ["aarch64-bf16", *(pytest.param(cpu, marks=pytest.mark.sweep) for cpu in ("aarch64-dotprod", "aarch64"))]
on_each_cpu = pytest.mark.parametrize("mixed", EACH_CPU, indirect=True)


@needs_emulator
@on_each_cpu
def test_a_quantised_model_matches_eager_on_the_least_core_that_has_its_instructions(mixed):
    ids = prompts(length=45)
    got, expected = logits(emulated(*mixed), ids, "ragged"), logits(eager(ZOO["dense"], quantize="int8"), ids)
    errors = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < TOLERANCE["bfloat16"]


@needs_emulator
@on_each_cpu
def test_the_library_has_the_instructions_of_its_processor_and_no_later_ones(mixed):
    job, details = mixed
    later = {"sdot": "asimddp", "casal": "atomics", "bfdot": "bf16", "bfcvtn": "bf16"}
    found = instructions(job, details)
    assert found & later.keys() == {name for name, flag in later.items() if flag in details["cpu_features"]}
    assert {"fmla", "ldar", "stlr"} <= found  # the last two order memory, which QEMU on x86 would do unasked


@needs_emulator
@pytest.mark.parametrize(
    ("mixed", "core", "lacking"),
    [
        ("aarch64-bf16", "aarch64-dotprod", "bf16"),
        pytest.param("aarch64-dotprod", "aarch64", "asimddp", marks=pytest.mark.sweep),
    ],
    indirect=["mixed"],
)
def test_a_host_on_a_lesser_core_gets_an_error_and_lives(mixed, core, lacking):
    job, details = mixed
    with pytest.raises(Refused, match=f"this processor lacks {lacking}, which a bundle for --cpu {job.options.cpu} "):
        emulator(core).open(job.folder, details)
    assert emulator(core).process.poll() is None


@needs_emulator
@pytest.mark.sweep
@pytest.mark.parametrize("name", ZOO)
def test_every_kind_of_model_matches_eager_on_any_number_of_threads(name, tmp_path):
    bundle, ids = written(name, tmp_path, cpu="aarch64-bf16"), prompts(length=CONTEXT)
    expected, alone = logits(eager(ZOO[name]), ids), logits(emulated(*bundle, threads=1), ids, "split")
    np.testing.assert_allclose(alone, expected, atol=1e-4)
    model = emulated(*bundle)
    np.testing.assert_array_equal(logits(model, ids, "split"), alone)
    np.testing.assert_allclose(logits(model, ids, "ragged"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("features", "best"),
    [
        ("fp asimd evtstrm crc32 cpuid", "aarch64"),
        ("fp asimd atomics fphp asimdhp asimdrdm", "aarch64"),
        ("fp asimd atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp", "aarch64-dotprod"),
        ("fp asimd atomics asimddp sve svei8mm svebf16 i8mm bf16 dgh rng", "aarch64-bf16"),
    ],
)
def test_a_build_on_arm_takes_the_best_that_linux_reports(features, best, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nBogoMIPS\t: 50.00\nFeatures\t: {features}\n")
    monkeypatch.setattr(cpu_flags, "CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert processor(None).name == best
