"""A damaged cache of kernels mends itself."""

import shutil

import numpy as np
import pytest

import archc
from archc.backends.onnxruntime import library
from tests.building import tiny

DAMAGE = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "one bit of code": lambda content: content[:100] + bytes([content[100] ^ 1]) + content[101:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_only_the_damaged_native_kernel_is_compiled_again(damage, tmp_path, monkeypatch):
    used, real = {}, library.compiled
    monkeypatch.setattr(library, "compiled", lambda *given: used.update(real(*given)) or dict(used))
    expected = archc.load(tiny(tmp_path, "before", target="onnxruntime"))([[5, 6, 7]])
    originals = {path.name: path for path in used.values()}
    folder = tmp_path / "cache" / "kernels" / used[library.HOST].parent.name
    folder.mkdir(parents=True)
    for path in originals.values():
        shutil.copy(path, folder)
        shutil.copy(path.with_suffix(".sum"), folder)
    victim, asked = folder / used[library.HOST].name, []
    victim.write_bytes(DAMAGE[damage](victim.read_bytes()))

    def copy_instead_of_compiling(jobs, processor):
        asked.extend(job["path"] for job in jobs)
        shutil.copy(originals[victim.name], victim)

    monkeypatch.setattr(library, "_compile", copy_instead_of_compiling)
    monkeypatch.setenv("ARCHC_CACHE", str(tmp_path / "cache"))
    for name in ("after", "again"):
        np.testing.assert_array_equal(archc.load(tiny(tmp_path, name, target="onnxruntime"))([[5, 6, 7]]), expected)
    assert asked == [str(victim)]
