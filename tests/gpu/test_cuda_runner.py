"""The `torch` target's runner for a GPU, without one: tensors are on the CPU, and the interpreter runs the plans."""

import gc
from contextlib import nullcontext
from functools import cache
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch

import archc
from archc.backends.torch.products import LibraryProduct
from archc.backends.torch.runner import GRAPH_FILE, read_graph
from archc.bundle import Bundle
from archc.errors import UnavailableError
from archc.options import Options
from archc.runtime.model import Model
from archc.runtime.runners.stages import Chain
from tests.gpu import stand_in
from tests.gpu.harness import GPU
from tests.gpu.test_torch_target import built


@pytest.mark.parametrize("result", [torch.bfloat16, torch.float32], ids=str)
def test_a_library_product_rounds_its_operand_as_the_kernel_does(result):
    device = "cuda" if GPU else "cpu"
    random = torch.Generator(device).manual_seed(0)
    x, weight = (torch.randn(shape, generator=random, device=device) for shape in ((2, 3, 40), (7, 40)))
    with nullcontext() if GPU else patch.object(torch, "mm", _mm):
        actual = LibraryProduct(result)(x, weight.bfloat16())
    torch.testing.assert_close(actual, (x.bfloat16().float() @ weight.bfloat16().float().T).to(result))
    assert actual.is_contiguous()


def _mm(a, b, mm=torch.mm, **options):
    """Only CUDA has `out_dtype`. PyTorch still checks the call, and gives the result's type."""
    return mm(a.float(), b.float()).to(mm(a.to("meta"), b.to("meta"), **options).dtype)


class Graph:
    """A capture runs nothing, and each replay writes to the same outputs."""

    capturing = None

    def capture_begin(self, **_):
        assert torch.cuda.empty_cache.called and not gc.isenabled()
        torch.cuda.empty_cache.reset_mock()
        Graph.capturing = self

    def capture_end(self):
        Graph.capturing = None

    def replay(self):
        for name, result in self.run().items():
            self.outputs[name].copy_(result)


@cache
def _runner_type():
    """Runs in a process of its own, in which it replaces PyTorch's CUDA."""
    from archc.backends.torch import cuda

    class Runner(cuda.CudaRunner):
        device = property(lambda _: torch.device("cpu"), lambda *_: None)

        def run(self, inputs, sizes):
            if not (graph := Graph.capturing):
                return super().run(inputs, sizes)
            graph.run = lambda: self.run(inputs, sizes)
            types = self.signature.outputs
            graph.outputs = {name: torch.empty(sizes["batch"], 1, *type.shape) for name, type in types.items()}
            return graph.outputs

    empty, to = torch.empty, torch.Tensor.to
    torch.empty, torch.mm = lambda *shape, pin_memory=False, **more: empty(*shape, **more), Mock(wraps=_mm)
    torch.Tensor.pin_memory, torch._C._cuda_clearCublasWorkspaces = lambda tensor: tensor, Mock()
    torch.Tensor.to = lambda tensor, where, **more: to(tensor, where, copy=where == "cpu", **more)
    vars(torch.cuda).update(
        current_device=lambda: 0,
        current_stream=Mock(return_value=Mock(cuda_stream=0)),
        empty_cache=Mock(),
        **dict.fromkeys(["device", "stream"], nullcontext),
        **dict.fromkeys(["Event", "Stream"], Mock),
        CUDAGraph=Graph,
    )
    return Runner


@cache
def _opened(bundle):
    folders = sorted(bundle.glob("stage-*")) or [bundle]
    stages = [_runner_type()(read_graph(folder / GRAPH_FILE), Options(dtype="float16")) for folder in folders]
    return Model(Chain(stages) if len(stages) > 1 else stages[0], 256, chunk=3)


def _answers(bundle):
    return _conversation(_opened(bundle)), torch.mm.call_count


def _running_out(bundle):
    model, driver = _opened(bundle), stand_in.driver
    driver.most_pages = 0
    with pytest.raises(UnavailableError, match="out of memory for the state"):
        model([[1]])
    torch.cuda.empty_cache.side_effect = lambda: setattr(driver, "most_pages", 2**30)  # PyTorch held the rest
    state, waited = model.new_state(), torch.cuda.current_stream().synchronize
    model([[1, 2]], state)

    waited.reset_mock()
    with patch.object(state.memory, "prepare", side_effect=[None, KeyboardInterrupt]), pytest.raises(KeyboardInterrupt):
        model([[1, 2, 3, 4]], state)
    assert waited.called  # for the first chunk, which was still running


def _conversation(model):
    """A prompt of two chunks, and steps of three rows and of one. Each result must outlast the later ones."""
    state = model.new_state(3)
    logits = [model([[1, 2, 3, 4]], state, rows=[1])]
    logits += [model([[id], [6], [7]], state) for id in (5, 8)]
    kept = [model.advance([[id]], state, rows=[1]) for id in (9, 10)]
    return np.concatenate([*logits, [np.asarray(row) for ((row,),) in kept]])


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return built("dense", tmp_path_factory.mktemp("runner"), dtype="float16", set=["depth=1"])


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    if GPU:
        pytest.skip("the real runner is tested")
    with stand_in.process(tmp_path_factory.mktemp("cuda")) as process:
        yield process


def test_pages_are_taken_from_pytorchs_cache_and_a_failed_call_leaves_nothing_running(process, bundle):
    process.submit(_running_out, bundle).result()


def test_replays_chunks_and_library_products_give_the_definitions_logits(process, bundle):
    logits, library_products = process.submit(_answers, bundle).result()
    expected = _conversation(archc.load(bundle, device="cpu"))
    assert library_products and np.linalg.norm(logits - expected, axis=1).max() < 0.01 * np.linalg.norm(expected[0])


@pytest.mark.sweep
def test_a_stage_takes_the_tensors_of_the_one_before(process, tmp_path):
    bundle = built("dense", tmp_path, dtype="float16", set=["depth=2"], stages=2)
    logits, expected = process.submit(_answers, bundle).result()[0], _conversation(archc.load(bundle, device="cpu"))
    assert np.linalg.norm(logits - expected, axis=1).max() < 0.01 * np.linalg.norm(expected[0])


def _long_prompt(bundle):
    model = _opened(bundle)
    model.runner.reach = Bundle.read(bundle).details["reach"]
    model.outputs([[1, 2, 3]], state := model.new_state(), last=0, following=[12])
    written = [state.memory.read(f"layers.{layer}.mixer.keys", 0, slice(3)).any() for layer in (1, 2)]
    return written, model([list(range(12))], state)


@pytest.mark.sweep
def test_the_early_chunks_of_a_prompt_leave_out_what_is_beyond_its_reach(process, tmp_path):
    bundle = built("dense", tmp_path, dtype="float16")
    written, logits = process.submit(_long_prompt, bundle).result()
    expected = archc.load(bundle, device="cpu")([[1, 2, 3, *range(12)]])
    assert written == [True, False] and np.linalg.norm(logits - expected) < 0.01 * np.linalg.norm(expected)
