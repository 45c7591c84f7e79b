"""Writes tests/data/formatN.tar.xz: a bundle for each target, with the logits and the saved state of its own release.

Run it as a file, with that release first on PYTHONPATH: 0.1.0 (commit 7856598) for format 1, which saved no states, and
0.2.0 (commit 5cfdaa2) for format 2. An archive never needs to change.
"""

import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import archc
from archc.bundle.manifest import FORMAT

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
SAVED_LENGTHS = (21, 0, 3)  # of the rows of a saved state: past the end of every ring, empty, and short of a group


def anonymous(file):
    return file.replace(mtime=0, uname="", gname="", deep=False)


def main(data):
    ids = np.random.default_rng(0).integers(40, size=(3, 30))
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "released.arch").write_text(SOURCE)
        logits = {"ids": ids}
        for build, flags in BUILDS.items():
            common = {"size": "full", "dtype": "float32", "max_context": 64, "verify": False}
            out = archc.build(folder / "released.arch", folder / build, **common | flags)
            if build == "tensorrt":  # no test can run the engine, and its 15 MB are mostly TensorRT's own code
                (out / "model.engine").unlink()
                continue
            model = archc.load(out, device="cpu")
            logits[build] = np.stack(model(ids, all_logits=True))
            if FORMAT > 1:
                state = model.new_state(len(ids))
                model([row[:length] for row, length in zip(ids, SAVED_LENGTHS, strict=True)], state)
                state.save(folder / f"{build}.safetensors")
        np.savez(folder / "logits.npz", **logits)
        with tarfile.open(Path(data, f"format{FORMAT}.tar.xz"), "w:xz") as archive:
            for path in (*BUILDS, "logits.npz", *sorted(state.name for state in folder.glob("*.safetensors"))):
                archive.add(folder / path, path, filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
