"""llama.cpp or ik_llama.cpp, with the settings of `llama-bench`."""

import ctypes
from pathlib import Path

import numpy as np

from benchmarks.engines.base import Engine, Logits, Tokens, Workload
from benchmarks.engines.llama_library import Library

BATCH = 2048
NO_FLAGS = 0  # only ik_llama.cpp reads this last argument of the functions on a sequence's state


class Runtime(Engine):
    """`state` is a file that keeps one filled row between runs, since a fill can take a quarter of an hour."""

    def __init__(
        self, workload: Workload, path: str, threads: int, state: str, source: str, flash: bool, repack: bool
    ) -> None:
        super().__init__(workload)
        self.llama = llama = Library(Path(source))
        rows = workload.batch
        shared = {"flash_attn": flash, "n_seq_max": rows, "n_ubatch": 512}
        params = llama.params("model", repack_tensors=repack, use_mmap=not repack, n_gpu_layers=0, **shared)
        model = llama.handle("model_load_from_file", path.encode(), params)
        shared |= {"n_ctx": rows * -(-workload.context // 256) * 256, "n_batch": BATCH, "swa_full": False}
        params = llama.params("context", n_threads=threads, n_threads_batch=threads, flash_attn_type=flash, **shared)
        self.context = model and llama.handle("init_from_model", model, params)
        if not self.context:
            raise RuntimeError(f"the library cannot load {path}")
        self.batch_type = llama.structure("batch")
        self.saved, self.marked, self.position = Path(state), b"", 0

    def feed(self, tokens: Tokens) -> Logits:
        """The first rows take the tokens."""
        rows, count = tokens.shape
        sequences = np.arange(rows, dtype=np.int32)
        arrays = {
            "token": np.ascontiguousarray(tokens),
            "pos": np.tile(np.arange(self.position, self.position + count, dtype=np.int32), rows),
            "n_seq_id": np.ones(tokens.size, np.int32),
            "seq_id": np.repeat(sequences.ctypes.data + sequences.itemsize * np.arange(rows), count),
            "logits": np.tile(np.arange(count) == count - 1, rows),
        }
        batch = self.batch_type(n_tokens=tokens.size, **{name: array.ctypes.data for name, array in arrays.items()})
        if status := self.llama.call("decode", self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self.position += count
        logits = self.llama.call("get_logits", self.context, result=ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(logits, (rows, self.workload.vocab))

    def mark(self) -> None:
        size = self.llama.call("state_seq_get_size", self.context, 0, NO_FLAGS, result=ctypes.c_size_t)
        buffer = ctypes.create_string_buffer(size)
        size = self.llama.call("state_seq_get_data", self.context, buffer, size, 0, NO_FLAGS, result=ctypes.c_size_t)
        self.marked = buffer.raw[:size] if self.position else b""

    def rewind(self) -> None:
        """Each row becomes a copy of the marked one."""
        if self.llama.has("memory_clear"):
            self.llama.call("memory_clear", self.llama.handle("get_memory", self.context), 0)
        else:
            self.llama.call("kv_cache_clear", self.context)
        for row in range(self.workload.batch if self.marked else 0):
            arguments = self.context, self.marked, len(self.marked), row, NO_FLAGS
            if not self.llama.call("state_seq_set_data", *arguments, result=ctypes.c_size_t):
                raise RuntimeError(f"the library refuses the state in {self.saved}")
        self.position = self.workload.depth

    def fill(self) -> None:
        if self.saved.exists():
            self.marked = self.saved.read_bytes()
        elif self.workload.depth:
            super().fill()
            self.saved.with_suffix(".scratch").write_bytes(self.marked)
            self.saved.with_suffix(".scratch").replace(self.saved)
