"""SOURCE GGUF OUT KIND: the GGUF as q8_0 or q4_0, by the llama.cpp that is built in SOURCE."""

import ctypes
import sys
from pathlib import Path

from benchmarks.engines.llama_library import Library

FILE_TYPES = {"q4_0": 2, "q8_0": 7}  # enum llama_ftype

if __name__ == "__main__":
    source, gguf, out, kind = sys.argv[1:]
    llama = Library(Path(source))
    params = llama.params("model_quantize", ftype=FILE_TYPES[kind])
    sys.exit(llama.call("model_quantize", gguf.encode(), out.encode(), ctypes.pointer(params)))
