import numpy as np
import pytest

import archc
from archc.checkpoints.config.importer import import_config
from archc.compiler.subject import context_for
from archc.graph.lower import lower
from archc.ir import ops
from archc.options import Options
from archc.progress import Progress
from tests.oracle import DATA, NEXT, opened, reference_logits, tiny, write_checkpoint, write_config
from tests.zoo import eager, logits, prompts

YARN = {"rope_type": "yarn", "factor": 8.0}
ORIGINAL = {"original_max_position_embeddings": 64}
SCALINGS = {
    "none": None,
    "linear": {"type": "linear", "factor": 3},
    "llama3 with no original": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 2, "high_freq_factor": 9},
    "yarn alone": YARN,
    "yarn with no factor": YARN | ORIGINAL | {"factor": None},
    "yarn untruncated": YARN | ORIGINAL | {"truncate": False, "beta_fast": 6},
    "yarn with an amplitude": YARN | ORIGINAL | {"attention_factor": 0.8, "mscale_all_dim": 0.5},
    "yarn with mscale": YARN | ORIGINAL | {"mscale": 0.7},
    "yarn with mscale_all_dim": YARN | ORIGINAL | {"mscale_all_dim": 0.7},
    "yarn with both": YARN | ORIGINAL | {"mscale": 1.4, "mscale_all_dim": 0.6},
}


@pytest.mark.parametrize("family", ["llama3", "deepseek_v3"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_scalings_match_transformers(family, scaling, tmp_path):
    config = tiny(family, num_hidden_layers=1, rope_scaling=SCALINGS[scaling])
    reference, ids = write_checkpoint(tmp_path, config), prompts(vocab=256)
    write_config(tmp_path, config)
    np.testing.assert_allclose(logits(eager(*opened(tmp_path)), ids), reference_logits(reference, ids), atol=2e-4)


@pytest.mark.parametrize("scaling", ["none", "linear", "llama3 with no original", "yarn alone"])
def test_is_as_accurate_near_a_million_as_near_zero(scaling, tmp_path):
    """Scores depend only on distances, so a window of tokens gives the same logits wherever it lies."""
    config = tiny("llama3", model_type="mistral", num_hidden_layers=1, sliding_window=8, rope_scaling=SCALINGS[scaling])
    reference, ids = write_checkpoint(tmp_path, config), prompts(vocab=256, length=40)
    running = eager(*opened(tmp_path), Options(max_context=2**20))
    state = running.new_state(2)
    for row in range(2):
        state.assume(row, 2**20 - 40)
    far = np.stack(running(list(ids), state, all_logits=True))
    np.testing.assert_allclose(far[:, 7:], reference_logits(reference, ids)[:, 7:], atol=2e-4)


def test_glm_follows_its_interleave_keys(tmp_path):
    config = tiny("glm_5_2", rope_interleave=False, indexer_rope_interleave=False)
    imported = import_config(write_config(tmp_path, config))
    mixer = imported.model.layers[0].mixer
    assert (mixer.rope.pairs, mixer.index.rope.pairs, mixer.latent_eps) == ("halves", "halves", 1e-5)
    assert "`rms_norm_eps`" in imported.notes[0]
    assert "archc follows `rope_interleave`, `indexer_rope_interleave`" in imported.notes[1]


@pytest.mark.parametrize(("context", "tokens", "factors"), [(None, 48, "short"), (49, 49, "long")])
def test_longrope_follows_the_bundles_context_and_says_so(context, tokens, factors, tmp_path):
    scaling = {"type": "longrope", "short_factor": [1, 1.2, 1.5, 2, 2, 3], "long_factor": [1.5, 2, 4, 6, 9, 11]}
    config = tiny("phi3", partial_rotary_factor=0.75, rope_scaling=scaling, num_key_value_heads=2, sliding_window=20)
    reference, ids, said = write_checkpoint(tmp_path, config), prompts(vocab=192, length=tokens), []
    (progress := Progress()).say = said.append
    bundle = archc.build(tmp_path, tmp_path / "bundle", target="onnx", max_context=context, progress=progress)
    np.testing.assert_allclose(logits(archc.load(bundle), ids, "split"), reference_logits(reference, ids), atol=2e-4)
    assert any(f"longrope uses its {factors} factors" in line for line in said)
    module = archc.module(tmp_path, max_context=context)
    np.testing.assert_allclose(module(ids), reference_logits(reference, ids), atol=2e-4)
    with pytest.raises(archc.ArchcError, match=f"longrope uses its {factors} factors"):
        module(prompts(vocab=192, length=tokens + 1))


@pytest.mark.parametrize("name", NEXT)
def test_the_default_context_has_the_frequencies_of_the_shortest(name):
    model = import_config(DATA / "next" / f"{name}.json").model

    def frequencies(context):
        graph = lower(model, Options(max_context=context))
        return [node.kwargs["frequencies"] for node in graph.find_nodes(op="call_function", target=ops.phases)]

    assert frequencies(context_for(model, None)) == frequencies(16)
    assert (frequencies(model.context) != frequencies(16)) == (name == "phi3")
