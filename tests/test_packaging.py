"""The install of the runtime alone, which packaging/runtime builds from the same files as the whole."""

import json
import shutil
import subprocess
import sys
import tarfile
import tomllib
import urllib.request
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import archc
from tests.building import ROOT, tiny
from tests.texts import chatting

WHOLE, RUNTIME = (tomllib.loads((ROOT / path / "pyproject.toml").read_text()) for path in (".", "packaging/runtime"))
LISTED = RUNTIME["tool"]["hatch"]["build"]["hooks"]["custom"]
FILES = {path.relative_to(ROOT) for pattern in LISTED["files"] for path in (ROOT / "archc").glob(pattern)}
FILES -= {Path("archc", name) for name in LISTED["without"]}
MODULES = {".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in FILES}
# Loading imports these only if PyTorch is there, or under its torchrun.
WITH_TORCH = {"archc.runtime.cuda.choosing", "archc.runtime.cuda.torch_placement"}
WITH_TORCH |= {module for module in MODULES if module.startswith("archc.runtime.distributed")}
HEAVY = ("torch", "numba", "llvmlite", "onnx", "triton", "lark", "matplotlib")


def by_name(requirements):
    return {
        canonicalize_name(requirement.name): requirement.specifier for requirement in map(Requirement, requirements)
    }


@pytest.fixture(scope="module")
def imports():
    """What each of the runtime's modules imports, at any depth of its code."""
    graph = grimp.build_graph(
        "archc", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    return {module: graph.find_modules_directly_imported_by(module) for module in MODULES}


def test_its_files_are_whole(imports):
    assert all(any((ROOT / "archc").glob(pattern)) for pattern in LISTED["files"] + LISTED["without"])
    own = {name for names in imports.values() for name in names if name.partition(".")[0] == "archc"}
    assert own | {module.rpartition(".")[0] or "archc" for module in MODULES} <= MODULES
    data = {path for folder in ("runtime", "server") for path in (ROOT / "archc" / folder).rglob("*.*")}
    assert {path.relative_to(ROOT) for path in data if "__pycache__" not in path.parts} <= FILES


def test_its_dependencies_are_what_it_imports(imports):
    owners = {name: canonicalize_name(names[0]) for name, names in packages_distributions().items()}
    owners |= {"cuda": "cuda-bindings", "onnxruntime": "onnxruntime"}
    owners |= {"pydantic_core": "pydantic", "starlette": "fastapi"}  # these come with them

    def needs(modules):
        packages = {name.partition(".")[0] for module in modules for name in imports[module]}
        return {owners.get(name, name) for name in packages - sys.stdlib_module_names - {"archc"}}

    server = {module for module in MODULES if module.startswith("archc.server")}
    always, extras = by_name(RUNTIME["project"]["dependencies"]).keys(), RUNTIME["project"]["optional-dependencies"]
    assert needs(MODULES - server - WITH_TORCH) == always | by_name(extras["gpu"]).keys()
    assert needs(server) - always == by_name(extras["serve"]).keys()
    assert needs(WITH_TORCH) - always == {"torch"}


def test_its_versions_are_those_of_the_whole():
    whole, runtime = WHOLE["project"], RUNTIME["project"]
    assert by_name(runtime["dependencies"]).items() <= by_name(whole["dependencies"]).items()
    for extra in whole["optional-dependencies"].keys() - {"test"}:
        wanted = by_name(whole["optional-dependencies"][extra])
        assert by_name(runtime["optional-dependencies"][extra]) == {
            name: wanted[name] for name in wanted.keys() - HEAVY
        }
    for key in ("name", "license", "requires-python", "scripts"):
        assert runtime[key] == whole[key]


def run(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=600, **options)


def succeeds(*command, **options):
    process = run(*command, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def check_commands(python, folder, **options):
    """`python` has the runtime alone. It runs a bundle as the whole does, and says what it cannot do."""
    bundle, command = tiny(folder, target="onnxruntime"), (*python, "-m", "archc")
    answer = succeeds(*command, "run", bundle, "--ids", "5,6,7", "--max-tokens", 4, "--json", **options)
    assert json.loads(answer)["ids"] == list(archc.load(bundle).generate_ids([5, 6, 7], 4))
    assert "decode" in succeeds(*command, "bench", bundle, "--prefill", 4, "--decode", 2, **options)
    for arguments in (
        ["build", "any.arch", "--dtype", "float16"],
        ["run", tiny(folder, "graph", target="torch"), "--ids", 1],
    ):
        process = run(*command, *arguments, **options)
        assert process.returncode == 3 and "needs the compiler" in process.stderr, process.stderr
        assert "Traceback" not in process.stderr
    code = f"""
import archc
model = archc.load({str(bundle)!r})
model([[1, 2]], state := model.new_state())
state.save("state")
print(model.load_state("state").past)
try:
    archc.verify("any")
except archc.UnavailableError as error:
    print(error)
"""
    assert succeeds(*python, "-c", code, **options).startswith("[2]\n`archc.verify` needs the compiler")


@pytest.fixture
def alone(tmp_path):
    """A folder in which Python finds only the runtime's files, and none of the compiler's packages."""
    for path in FILES:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, tmp_path / path)
    for name in HEAVY:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    return tmp_path


def test_its_files_alone_run_a_bundle(alone):
    check_commands([sys.executable], alone, cwd=alone)


@pytest.mark.parametrize(("release", "outcome"), [("format1", "needs the compiler"), ("format2", "loads model.engine")])
def test_it_opens_an_engine_unless_that_must_be_built_again(alone, release, outcome):
    with tarfile.open(ROOT / f"tests/data/{release}.tar.xz") as archive:
        archive.extractall(alone, [file for file in archive if file.name.startswith("tensorrt")], filter="data")
    code = """
from pathlib import Path
from archc.bundle import Bundle
from archc.runtime.loading import open_runner
from archc.runtime.runners.tensorrt import runner
runner.gpu_for = lambda *_: None
runner.load_engine = lambda path, *_, **__: exit(f"loads {path.name}")
open_runner(Bundle.read(Path("tensorrt")))
"""
    assert outcome in run(sys.executable, "-c", code, cwd=alone).stderr.splitlines()[-1]


@pytest.mark.sweep
def test_it_installs_from_a_folder_an_sdist_a_wheel_and_git(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    clone, venv = tmp_path / "clone", tmp_path / "venv"
    for name in ("archc", "packaging"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "LICENSE", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
        succeeds("git", *arguments, cwd=clone)
    succeeds(sys.executable, "-m", "venv", venv)
    python, pip, folder = venv / "bin/python", venv / "bin/pip", clone / "packaging/runtime"

    def installed():
        (package,) = venv.glob("lib/*/site-packages/archc")
        assert len(list(package.parent.glob("archc-*.dist-info"))) == 1
        return {path.relative_to(package.parent) for path in package.rglob("*.py")}

    succeeds(pip, "install", folder)
    check_commands([python], tmp_path)
    assert "./packaging/runtime[serve]" in run(venv / "bin/archc", "serve", tmp_path / "out").stderr
    succeeds(pip, "install", f"archc[serve] @ git+file://localhost{clone}#subdirectory=packaging/runtime")
    assert installed() == FILES
    assert not {package["name"].lower() for package in json.loads(succeeds(pip, "list", "--format=json"))} & {*HEAVY}
    assert int(succeeds("du", "-s", "--block-size=1MB", venv).split()[0]) < 300
    check_serving(venv / "bin/archc", tmp_path)

    succeeds(pip, "install", "build")
    succeeds(python, "-m", "build", folder, "--outdir", "dist")  # the sdist, and then the wheel from it
    for archive in (*tmp_path.glob("dist/*.tar.gz"), *tmp_path.glob("dist/*.whl")):
        succeeds(pip, "install", "--no-deps", clone)  # each install takes the other's place
        assert installed() > FILES
        succeeds(pip, "install", archive)
        assert installed() == FILES
    check_commands([python], tmp_path)


def check_serving(command, folder):
    (folder / "chat").mkdir()
    arguments = [command, "serve", chatting(folder / "chat"), "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("serving")).split()[-1]
            body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}).encode()
            request = urllib.request.Request(f"{url}/chat/completions", body, {"Content-Type": "application/json"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                assert json.load(response)["usage"]["completion_tokens"] > 0
        finally:
            server.terminate()
