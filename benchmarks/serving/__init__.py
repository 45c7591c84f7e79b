"""`archc serve` beside llama.cpp's server, speculation, and a soak test. See docs/serving.md."""
