"""`archc serve` beside llama.cpp's server, speculation, and a soak test.

`compare` runs both servers in turn, on two threads and the same random ids, streaming and without speculation.
`python -m benchmarks.convert.to_gguf CHECKPOINT FILE` writes its GGUF, with llama.cpp's source and its `gguf-py` on
`PYTHONPATH`.
"""
