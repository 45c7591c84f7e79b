"""Drives ONNX Runtime GenAI in a process without archc.

Standard input has a JSON list of [bundle, search options, steps], and each step is [method, *arguments] of a generator.
For each step, standard output gets the logits after it, or GenAI's message.
"""

import json
import sys
from functools import cache

import numpy as np
import onnxruntime_genai as og

opened = cache(og.Model)


def take(generator, method, *arguments):
    try:
        if method == "append_tokens":
            generator.append_tokens(np.array(*arguments, np.int32))
        else:
            getattr(generator, method)(*arguments)
        return None if method in ("rewind_to", "snapshot_state") else generator.get_logits()[:, -1].tolist()
    except RuntimeError as error:
        return str(error)


def run(bundle, options, steps):
    params = og.GeneratorParams(opened(bundle))
    params.set_search_options(**options)
    try:
        generator = og.Generator(opened(bundle), params)
    except RuntimeError as error:
        return [str(error)]
    return [take(generator, *step) for step in steps]


if __name__ == "__main__":
    json.dump([run(*job) for job in json.load(sys.stdin)], sys.stdout)
    assert "archc" not in sys.modules
