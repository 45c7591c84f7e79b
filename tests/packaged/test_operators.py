"""A package that brings an operator, with no kernel: the one in examples/operator, and variations of it."""

import json
import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

import archc
from archc import grammar
from archc.backends.row_copies import copy_rows
from archc.backends.tensorrt import limits
from archc.bundle import Bundle
from archc.graph.lower import lower
from archc.graph.serialize import from_json, to_json
from archc.options import Options
from archc.runtime.model import Model
from archc.testing import assert_verified
from tests.backends.onnx_graphs import job_for
from tests.building import EXAMPLES, cli
from tests.gpu import stand_in, test_cuda_runner, test_library
from tests.gpu.harness import GPU
from tests.packages import installed
from tests.zoo import eager, logits, prompts

EXAMPLE = EXAMPLES / "operator"
SOURCE = """model own {
  vocab = 97
  width = 32
  context = 256
  mixer memory = wkv(heads = 2, head_dim = 8)
  mixer local = gqa(heads = 2, kv_heads = 1, head_dim = 16, window = 8, rope = full)
  stack 3 { mixer = [memory, local, memory] }
}
"""
sweep = pytest.mark.sweep
without_gpu = pytest.mark.skipif(GPU, reason="the real driver would be loaded in the stand-in's place")


@contextmanager
def package(folder, *edits, name="wkv_mixer", files=()):
    """The example, with each (file, old, new) replaced and more `files`. Gives a source that uses it."""
    code = shutil.copytree(EXAMPLE / "wkv_mixer", folder / name / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file, old, new in edits:
        text = (code / file).read_text()
        assert old in text
        (code / file).write_text(text.replace(old, new))
    for file, text in dict(files).items():
        (code / file).unlink() if text is None else (code / file).write_text(text)
    (source := folder / "own.arch").write_text(SOURCE)
    with installed(folder / name, name, {"wkv": f"{name}:Wkv"}):
        yield source


def built(source, **flags):
    return archc.build(source, source.with_name("bundle"), size="full", **{"verify": False} | flags)


def assert_state_works(model, spec, folder):
    """Ragged calls on scattered rows, a rewind, and a saved state."""
    ids = prompts(length=45)
    expected = logits(eager(spec), ids)
    np.testing.assert_allclose(logits(model, ids, "ragged"), expected, atol=1e-4)
    state, rows = model.new_state(4), [3, 1]
    model([ids[0, :20], ids[1, :9]], state, rows=rows)
    model([[*ids[0, 20:22], 5, 6], [7]], state, rows=rows, rewindable=True)
    state.rewind([2, 1], rows)
    state.save(folder / "saved")
    for resumed in (state, model.load_state(folder / "saved")):
        got = model([ids[0, 22:23], ids[1, 9:12]], resumed, rows=rows)
        np.testing.assert_allclose(got, expected[[0, 1], [22, 11]], atol=1e-4)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "torch"])
def test_it_runs_rewinds_and_saves(target, tmp_path, capsys):
    with package(tmp_path) as source:
        flags = "--target", target, "--size", "full", "--no-verify"
        status, out, err = cli(capsys, "build", source, "-o", tmp_path / "bundle", *flags)
        assert status == 0, err
        assert ("`wkv7` of the package `wkv_mixer` has no kernel" in " ".join((out + err).split())) == (
            target != "onnx"
        )
        assert_state_works(archc.load(tmp_path / "bundle", device="cpu"), grammar.read(source), tmp_path)
    if target == "onnxruntime":
        onnx.checker.check_model(tmp_path / "bundle/model.onnx")
        kinds = [node.op_type for node in onnx.load(tmp_path / "bundle/model.onnx").graph.node]
        assert [kind for kind in kinds if kind in ("Run", "Loop")] == ["Run", "Loop", "Run", "Loop", "Run"]


@sweep
@pytest.mark.parametrize(
    "flags",
    [
        {"target": "onnx"},
        {"dtype": "bfloat16", "quantize": "int8"},
        {"stages": 2},
        {"target": "onnx", "tensor_parallel": 2},
        {"target": "torch", "dtype": "bfloat16", "device": "cpu"},
    ],
    ids=str,
)
def test_the_example_builds_and_verifies(flags, tmp_path):
    with package(tmp_path):
        assert_verified(archc.build(EXAMPLE / "wkv.arch", tmp_path / "bundle", **flags), device="cpu")


def test_verification_finds_a_portable_form_that_lets_padding_into_the_state(tmp_path):
    with package(tmp_path, ("portable.py", "step, lengths,", "step, lengths + 1000,")) as source:
        report = archc.verify(built(source, target="onnx"), quick=True)
    assert not report.passed and "layer 0" in report.summary()


def test_it_trains_by_its_definition(tmp_path):
    ids = torch.tensor(prompts(length=9))
    with package(tmp_path) as source:
        module = archc.module(source, size="full").double().requires_grad_()
        np.testing.assert_allclose(module(ids).detach(), logits(eager(grammar.read(source)), ids.numpy()), atol=1e-4)
        weight = module.get_parameter("layers.0.mixer.erase")
        direction = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)).double() * 1e-4

        def loss():
            return module(ids).square().mean()

        (gradient,) = torch.autograd.grad(before := loss(), weight)
        weight.data += direction
        assert (loss() - before).item() == pytest.approx((gradient * direction).sum().item(), rel=0.02)


@sweep
@pytest.mark.parametrize("plugins", [True, False])
def test_an_engine_builds_and_only_plugins_touch_its_state(plugins, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(limits, "local_sm", lambda: None)
    with package(tmp_path) as source:
        details = Bundle.read(built(source, target="tensorrt", dtype="bfloat16", sm=89, plugins=plugins)).details
    copies = [details["layers"].get(f"plugin {name}", 0) for name in ("read_rows", "write_rows")]
    assert copies == [2 * plugins] * 2 and details["replays"] is False


# Each token's result gains the mean of the keys so far, which a second operator reads from a cache.
MEAN = """
@Op
def mean_so_far(like: Value, cache: Value, past: Value) -> Type:
    return like.type


@dataclass(frozen"""
WITH_CACHE = [
    ("__init__.py", "\n@dataclass(frozen", MEAN),
    ("__init__.py", "import project", "import cached, project"),
    ("__init__.py", 'g.norm("norm", y)', 'g.norm("norm", y) + mean_so_far(k, cached(g, "keys", k), g.past)'),
    (
        "definition.py",
        "def wkv7(",
        """def mean_so_far(like, cache, past):
    seen = (torch.arange(cache.shape[2]) <= (past[:, None] + torch.arange(like.shape[1]))[..., None]).to(like.dtype)
    return torch.einsum("btn,bhnd->bthd", seen / seen.sum(-1, keepdim=True), cache.to(like.dtype))


def wkv7(""",
    ),
    (
        "portable.py",
        "def wkv7(",
        """def mean_so_far(like, cache, past):
    from archc.plugins.cache.portable import entries

    places = cache.scope.arange(cache.shape[1])
    seen = (places <= (past[:, None] + like.scope.arange(like.dim(1)))[..., None]).to("float32")
    keys = entries(cache, places + 0 * past[:, None, None], cache.shape[0]).to("float32")
    return ((seen / seen.reduce("Sum", -1))[:, None] @ keys).transpose(0, 2, 1, 3)


def wkv7(""",
    ),
]


@sweep
def test_an_operator_may_read_a_cache(tmp_path):
    with package(tmp_path, *WITH_CACHE) as source:
        assert_state_works(archc.load(built(source)), grammar.read(source), tmp_path)


def _on_stand_in(host, dtype, folder):
    """Runs in a process in which a GPU seems to be."""
    with package(folder, *WITH_CACHE) as source:
        spec, options = grammar.read(source), Options(max_context=test_library.CONTEXT, dtype=dtype, cache_dtype=dtype)
        if host == "tensorrt":
            job = job_for(spec, replace(options, target=host), folder)
            copy_rows(job.graph)  # as the backend does, which this host stands in for
            test_library.job_for = lambda *_: job
            model = Model(
                test_library.tensorrt_host(spec, replace(options, target=host), folder)[1], options.max_context
            )
        else:
            model = test_cuda_runner._opened(built(source, target="torch", dtype=dtype, max_context=256))
        test_library.assert_matches_eager(model, spec, options, [1, 4])


def _placed(folder):
    """The stand-in cannot run the provider's own kernels, so this only loads the graph."""
    with package(folder) as source:
        session = archc.load(test_library.built(grammar.read(source), folder, dtype="float16")).runner.session
    parts = session.get_provider_graph_assignment_info()
    return {node.op_type for part in parts if part.ep_name == "CUDAExecutionProvider" for node in part.get_nodes()}


@sweep
@without_gpu
@test_library.needs_provider
def test_the_cuda_provider_takes_it_between_the_kernels(tmp_path):
    with stand_in.process(tmp_path) as process:
        placed = process.submit(_placed, tmp_path).result()
    assert {"Loop", "read_rows", "write_rows", "attend"} <= {kind.rstrip("_0123456789") for kind in placed}


@sweep
@without_gpu
@pytest.mark.parametrize(("host", "dtype"), [("tensorrt", "float32"), ("torch", "float16")])
def test_the_gpu_targets_match_eager(host, dtype, tmp_path):
    with stand_in.process(tmp_path) as process:
        process.submit(_on_stand_in, host, dtype, tmp_path).result()


def test_on_a_gpu_it_gets_copies_of_its_rows(tmp_path):
    with package(tmp_path, *WITH_CACHE) as source:
        copy_rows(graph := lower(grammar.read(source), Options(max_context=64)))
    touching = {
        str(user.target) for node in graph.find_nodes(op="placeholder") if "state" in node.meta for user in node.users
    }
    assert touching == {"append", "attend", "read_rows", "write_ring", "write_rows"}


CPU_KERNEL = """
from archc.codegen.cpu.dialect import routine
from archc.codegen.cpu.launch import Launch, Result
from archc.plugins.cache.cpu import state_row


def wkv7(on, state, **operands):
    sizes = {"heads": state.shape[0], "n": state.shape[1]}
    return Launch(kernel, operands | sizes | {"y": Result(0), "state": Result(1, updates=state)})


@routine
def kernel(c):
    for row in range(c.batch):
        for t in range(c.tokens):
            for head in range(c.heads):
                at = ((row * c.tokens + t) * c.heads + head) * c.n
                s = c.state + (state_row(c, row) * c.heads + head) * c.n**2
                for j in range(c.n):
                    erased = read = 0.0
                    for i in range(c.n):
                        erased += c.a[at + i] * s[i * c.n + j]
                    for i in range(c.n if t < c.lengths[row] else 0):
                        s[i * c.n + j] = c.w[at + i] * s[i * c.n + j] + c.b[at + i] * erased + c.k[at + i] * c.v[at + j]
                        read += c.r[at + i] * s[i * c.n + j]
                    c.y[at + j] = read
"""


@sweep
def test_a_cpu_kernel_is_used_and_compiled_again_when_it_changes(tmp_path):
    with package(tmp_path / "right", files={"cpu.py": CPU_KERNEL}) as source:
        model = archc.load(built(source))
        assert "wkv7" in model.bundle.details["plugins"]
        assert_state_works(model, grammar.read(source), tmp_path)
    with package(tmp_path / "wrong", files={"cpu.py": CPU_KERNEL.replace("= read\n", "= -read\n")}) as source:
        assert not archc.verify(built(source), quick=True).passed


def test_a_bundle_whose_package_is_gone(tmp_path, capsys):
    with package(tmp_path) as source:
        for target in ("onnx", "torch"):
            archc.build(source, tmp_path / target, target=target, size="full", verify=False)
    assert archc.load(tmp_path / "onnx")([[1, 2]]).shape == (1, 97)
    status, _, err = cli(capsys, "verify", tmp_path / "onnx")
    assert status == 3 and "needs the package wkv_mixer" in " ".join(err.split())
    with pytest.raises(archc.UnavailableError, match="needs the operator `wkv7` of the Python package `wkv_mixer`"):
        archc.load(tmp_path / "torch", device="cpu")


def test_a_graph_cannot_make_archc_import_a_module(tmp_path, monkeypatch):
    with package(tmp_path) as source:
        text = json.dumps(to_json(lower(grammar.read(source), Options())))
    monkeypatch.syspath_prepend(tmp_path / "wkv_mixer")
    shutil.rmtree(tmp_path / "wkv_mixer/wkv_mixer-1.0.dist-info")
    with pytest.raises(archc.UnavailableError):
        from_json(json.loads(text))


def test_two_packages_with_one_operator_name(tmp_path, capsys):
    with ExitStack() as stack:
        source = stack.enter_context(package(tmp_path))
        stack.enter_context(package(tmp_path, ("__init__.py", '"wkv"', '"other"'), name="rival"))
        status, _, err = cli(capsys, "check", source)
    assert status == 2 and "`wkv7` is declared by both `wkv_mixer` and `rival`" in err


BLOCK, CALL = "__init__.py", "wkv7(r, w, k, v, -unit"
FAULTS = {  # the edit, a part of the message, and a part of the line that is shown
    "unknown function": ((BLOCK, '"exp"', '"expp"'), "unknown function `expp`; did you mean `exp`?", "expp"),
    "unknown method": ((BLOCK, '.apply("exp")', ".exp()"), "AttributeError: 'Value' object has no attribute", "exp()"),
    "broadcast": (
        (BLOCK, "-unit,", "unit * x,"),
        "x = float32[batch, tokens, 2, 8], y = float32[batch, tokens, 32]",
        CALL[:9],
    ),
    "declaration": ((BLOCK, CALL, "wkv7(x, w, k, v, -unit"), "all but `v` must have one shape", "wkv7(x"),
    "bare assertion": (
        (BLOCK, ', "all but `v` must have one shape"', " == ()"),
        "it fails `assert r.shape == w.shape",
        CALL,
    ),
    "missing operand": ((BLOCK, "state, g.lengths)", "state)"), "`wkv7` needs `lengths`", CALL),
    "number": ((BLOCK, "g.lengths)", "3)"), "takes a value for `lengths`, and got a Python int", CALL),
    "matrix": (
        (BLOCK, CALL, 'wkv7(g.matrix("m", *r.shape), w, k, v, -unit'),
        "cannot take a matrix for `r`",
        "g.matrix",
    ),
    "split": ((BLOCK, "(erase, 1e-12)", "(erase.split(3, 4)[0], 1e-12)"), "cannot be split into [3, 4]", "split"),
    "reshape": (
        (BLOCK, "(erase, 1e-12)", "(erase.reshape(5, -1), 1e-12)"),
        "16 elements do not make [5, 3]",
        "reshape",
    ),
    "state as a value": ((BLOCK, "state, g.lengths", "state * 0.5, g.lengths"), "pass them to an operator", CALL),
    "two weights": ((BLOCK, '"out"', '"decay"'), "already another weight named `layers.0.mixer.decay`", "return"),
    "exception": ((BLOCK, "**-0.5", " ** (1 / 0)"), "ZeroDivisionError: division by zero", "unit ="),
    "result": ((BLOCK, "*x.shape)", "1)"), "`lower` must return float32[batch, tokens, 32]", "def lower"),
    "no result": ((BLOCK, "return project", "project"), "returned a Python NoneType", "def lower"),
    "no update": (
        (BLOCK, "g.updates[key]", "_"),
        "for the state `layers.0.mixer.memory`, and left nothing",
        "def lower",
    ),
    "annotation": ((BLOCK, "lengths: Value", "lengths"), "`lengths` of the operator `wkv7` must be annotated", "@Op"),
    "conflicts": (
        (BLOCK, "    def lower", "    def conflicts(self):\n        yield 1 / 0\n\n    def lower"),
        "Zero",
        "1 / 0",
    ),
    "no definition": (("definition.py", "def wkv7", "def wkv"), "`wkv7` in wkv_mixer/definition.py", CALL),
    "no portable form": (("portable.py", "def wkv7", "def wkv"), "lacks its form in standard ONNX", CALL),
    "import": (("portable.py", "import by_tokens", "import by_token"), "ImportError: cannot import name", "by_token"),
    "definition raises": (("definition.py", "reads, 1", "reads, 7"), "IndexError", "reads, 7"),
    "definition's shape": (("definition.py", "[:, :, 0])", "[:, :, 0, :1])"), "but its definition gave", "def wkv7"),
    "portable raises": (("portable.py", "@ new", "@ new.mT"), "no attribute 'mT'", "new.mT"),
    "portable's results": (("portable.py", "b), state)", "b), state)[0]"), "but this form gave Tensor", "def wkv7"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("command", ["check", "build"])
def test_a_fault_names_its_line_in_python_and_in_the_source(command, fault, tmp_path, capsys):
    edit, message, shown = FAULTS[fault]
    flags = ("--target", "onnx", "--size", "full", "-o", tmp_path / "bundle") if command == "build" else ()
    with package(tmp_path, edit) as source:
        status, _, err = cli(capsys, command, source, *flags)
    *_, place, line, use = err.splitlines()
    file, number = place.partition("--> ")[2].rsplit(":", 1)
    assert status == 2 and message in err and "Traceback" not in err
    with open(file) as code:
        assert file.startswith(str(tmp_path)) and shown in line and shown in code.readlines()[int(number) - 1]
    assert use.endswith(f"in `memory`, declared at {source}:5")
