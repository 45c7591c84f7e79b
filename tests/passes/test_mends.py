"""Wide blocks and cache scales change how a model is computed, and not what."""

from dataclasses import replace

import numpy as np
import pytest

from archc import blocks as b
from archc.codegen.gpu.plan import storage
from archc.graph.eager import Eager
from archc.graph.lower import lower, signature
from archc.options import Options
from archc.passes import Context, optimize
from archc.passes.cache_scales import scalable
from archc.runtime.model import Model
from archc.weights.source import Seeded
from tests.zoo import V4, ZOO, eager, logits, model, prompts

SOURCE = b.Compressed(**V4, rate=2)
SPECS = ZOO | {"shared entries": model((SOURCE, None), (replace(SOURCE, shared_kv=True), None))}
CACHED = [name for name, spec in SPECS.items() if scalable(lower(spec, Options()))]


@pytest.mark.parametrize("name", CACHED)
def test_a_scaled_cache_gives_the_same_logits_from_other_entries(name):
    options, ids = Options(max_context=256), prompts()
    groups = scalable(lower(SPECS[name], options))
    scales = {state.target: 2.0 ** (3 - 2 * (index % 4)) for index, group in enumerate(groups) for state in group}
    options = replace(options, cache_scales=scales)
    graph = optimize(lower(SPECS[name], options), Context(options, Seeded(0)))
    plain, scaled = eager(SPECS[name]), Model(Eager(graph, Seeded(0)), 256)
    np.testing.assert_allclose(logits(scaled, ids, "split"), logits(plain, ids, "split"), atol=2e-4)

    states = plain.new_state(2), scaled.new_state(2)
    plain(ids, states[0]), scaled(ids, states[1])
    for key, scale in scales.items():
        assert signature(graph).state[key].scale == scale
        np.testing.assert_allclose(states[1].memory.read(key, 0) * scale, states[0].memory.read(key, 0), atol=2e-4)


@pytest.mark.parametrize("name", ZOO)
def test_on_a_gpu_nothing_that_a_wide_block_reads_or_makes_is_narrow(name):
    options = Options(dtype="bfloat16", cache_dtype="bfloat16", max_context=256, wide_blocks=("layers.0.mixer",))
    context = Context(options, Seeded(0), fuses_tokenwise=True, narrows_activations=True)
    nodes = [it for it in optimize(lower(ZOO[name], options), context).nodes if it.op == "call_function"]
    products = [it for it in nodes if str(it.target) in ("linear", "attend", "recur", "scan", "select")]
    wide = [it for it in products if it.meta["place"].wide]
    assert {it.meta["place"].block for it in wide} == {"layers.0.mixer"}
    assert {storage(operand) for it in wide for operand in it.all_input_nodes} <= {"float32", "int32"}
    assert "bfloat16" in {storage(operand) for it in products for operand in it.all_input_nodes}
