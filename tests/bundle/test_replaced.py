"""A model whose folder is built again after it was loaded, or while it is."""

import json
import shutil

import numpy as np
import pytest

import archc
from archc.bundle import Bundle
from archc.errors import ArchcError
from archc.runtime.bench import Bench, Workload
from archc.runtime.loading import open_runner
from archc.runtime.text.tokenizer import Codec
from tests.building import tiny
from tests.texts import chatting, write


def build_again(folder, **flags):
    """With other weights, another template, and a tokenizer in which `a` and `b` have changed places."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    write(folder, tokenizer=tokenizer, tokenizer_config={"chat_template": "{{ messages[0].content }}"})
    return tiny(folder, weights=folder / "model.safetensors", quantize="int4", **flags)


@pytest.mark.parametrize("flags", [{"target": "onnx"}, {"target": "torch"}, {"target": "onnx", "stages": 2}])
def test_a_loaded_model_keeps_its_own_build(flags, tmp_path):
    bundle = chatting(tmp_path, **flags)
    original, untouched, orphan = (archc.load(bundle, device="cpu") for _ in range(3))
    ids = original.tokenize("a")
    logits = original([ids], original.new_state(1))
    assert archc.load(build_again(tmp_path, **flags), device="cpu").tokenize("a") == original.tokenize("b", raw=True)
    assert untouched.tokenize("a") == ids
    np.testing.assert_array_equal(untouched([ids], untouched.new_state(1)), logits)
    shutil.rmtree(bundle)
    assert orphan.tokenize("a") == ids


def test_what_must_read_the_folder_again_refuses_another_build(tmp_path):
    bundle = Bundle.open(chatting(tmp_path))
    bench = Bench(archc.load(bundle.path), Workload(depth=0, prefill=2, decode=1, batch=1, rounds=1))
    build_again(tmp_path)
    for read in (lambda: open_runner(bundle), lambda: Codec.of(bundle), lambda: bench.measure(profile=True)):
        with pytest.raises(ArchcError, match="was built again"):
            read()
