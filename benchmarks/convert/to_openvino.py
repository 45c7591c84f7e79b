"""CHECKPOINT OUT FORMAT: a model for OpenVINO, by optimum-intel's exporter. int4 has groups of 32, as archc's does."""

import subprocess
import sys

if __name__ == "__main__":
    checkpoint, out, weights = sys.argv[1:]
    exporter = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino", "--model", checkpoint]
    flags = ["--task=text-generation-with-past", f"--weight-format={weights}", "--disable-convert-tokenizer"]
    subprocess.run([*exporter, *flags, *["--group-size=32"] * (weights == "int4"), out], check=True)
