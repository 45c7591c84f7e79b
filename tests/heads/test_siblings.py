"""The heads of families that have no golden checkpoint, against a model of one such layer in transformers."""

import json

import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from archc.compiler.subject import choose
from archc.graph.eager import Eager
from archc.graph.lower import lower
from archc.ir.signature import PREVIOUS
from archc.options import Options
from archc.runtime.model import Model
from tests.oracle import tiny, write_checkpoint

DEEPSEEK = "model.layers.#.", "enorm", "hnorm", "eh_proj", "shared_head.norm"
QWEN = "mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
FAMILIES = {"deepseek_v3": DEEPSEEK, "deepseek_v32": DEEPSEEK, "glm4_moe": DEEPSEEK, "qwen3_next": QWEN}


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
def test_a_siblings_head_is_one_more_of_its_layers(name, tmp_path):
    config, is_qwen = tiny(name), FAMILIES[name] is QWEN
    model = write_checkpoint(tmp_path / "model", config)
    alone = tiny(name, ["layer_types", "mlp_layer_types"], num_hidden_layers=1)
    alone |= {"full_attention_interval": 1} if is_qwen else {"first_k_dense_replace": 0}
    layer = write_checkpoint(tmp_path / "layer", alone, seed=1)
    generator, width = torch.Generator().manual_seed(0), config["hidden_size"]
    embedding_norm, hidden_norm, join, hidden = (
        torch.randn(*shape, generator=generator) for shape in ([width], [width], [width, 2 * width], [1, 40, width])
    )
    ids = torch.randint(config["vocab_size"], (1, 40), generator=generator)

    def normed(x, weight):
        return torch.nn.functional.rms_norm(x, [width], weight + is_qwen, model.config.rms_norm_eps)

    with torch.no_grad():
        joined = torch.cat([normed(model.model.embed_tokens(ids), embedding_norm), normed(hidden, hidden_norm)], -1)
        expected = model.lm_head(layer.model(inputs_embeds=joined @ join.T, use_cache=False).last_hidden_state)

    scope, *own = FAMILIES[name]
    scope, stored = (
        scope.replace("#", str(config["num_hidden_layers"])),
        load_file(tmp_path / "layer/model.safetensors"),
    )
    values = embedding_norm, hidden_norm, join, stored["model.norm.weight"]
    head = {f"{scope}{part}.weight": value for part, value in zip(own, values, strict=True)}
    inner = scope + "layers.0." * is_qwen
    head |= {key.replace("model.layers.0.", inner): value for key, value in stored.items() if "layers.0." in key}
    save_file(load_file(file := tmp_path / "model/model.safetensors") | head, file)
    (tmp_path / "model/config.json").write_text(
        json.dumps(config | ({} if is_qwen else {"num_nextn_predict_layers": 1}))
    )

    subject = choose(tmp_path / "model", [], None, None, 0)
    ours = Model(Eager(lower(subject.model.predictor, Options(max_context=64)), subject.source), 64)
    logits = ours.advance(ids.numpy(), ours.new_state(), given={PREVIOUS: hidden.numpy()}, last=40)
    assert_allclose(logits, expected.numpy(), atol=2e-4)
