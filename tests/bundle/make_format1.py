"""Writes tests/data/format1.tar.xz: a bundle for each target, and the logits that its own release gave.

Run it as a file, with archc 0.1.0 (commit 7856598) first on PYTHONPATH. The archive never needs to change.
"""

import json
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import archc

SOURCE = """
model released {
  vocab = 40
  width = 16
  context = 64
  mixer full = gqa(heads = 2, kv_heads = 1, head_dim = 8, rope = full)
  mixer delta = gdn(key_heads = 1, value_heads = 1, head_dim = 8)
  mixer pooled = compressed(heads = 2, head_dim = 8, q_rank = 8, out_groups = 1, out_rank = 8,
                            rate = 4, window = 5, rope = partial(channels = 4))
  ffn dense = mlp(width = 16)
  ffn routed = moe(experts = 3, active = 2, width = 8)
  stack 3 {
    mixer = [full, delta, pooled]
    ffn = [dense, routed, dense]
  }
}
"""
BUILDS = {
    "onnxruntime": {"target": "onnxruntime", "cpu": "avx2"},
    "onnx": {"target": "onnx"},
    "torch": {"target": "torch"},
    "staged": {"target": "onnx", "stages": 2, "cache_dtype": "bfloat16", "quantize": "int8"},
    "tensorrt": {"target": "tensorrt", "sm": [89]},
}


def main(archive):
    ids = np.random.default_rng(0).integers(40, size=(3, 30))
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "released.arch").write_text(SOURCE)
        logits = {"ids": ids}
        for build, flags in BUILDS.items():
            common = {"size": "full", "dtype": "float32", "max_context": 64, "verify": False}
            out = archc.build(folder / "released.arch", folder / build, **common | flags)
            assert json.loads((out / "manifest.json").read_text())["format"] == 1
            if build == "tensorrt":  # no test can run the engine, and its 15 MB are mostly TensorRT's own code
                (out / "model.engine").unlink()
            else:
                logits[build] = np.stack(archc.load(out, device="cpu")(ids, all_logits=True))
        np.savez(folder / "logits.npz", **logits)
        with tarfile.open(archive, "w:xz") as file:
            for path in (*BUILDS, "logits.npz"):
                file.add(folder / path, path, filter=lambda it: it.replace(mtime=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    main(sys.argv[1])
