"""Other tools' graphs, here small ones of transformers' Llama that are traced with each tool's interface."""

import json
import shutil
from copy import deepcopy

import onnx
import pytest
import torch

import archc
from archc import blocks as b
from archc.runtime.model import Model
from archc.verification.foreign.host import ForeignRunner
from tests import zoo
from tests.building import cli
from tests.oracle import tiny, write_checkpoint, write_config

LAYERS = 2
NAMES = [(layer, kind) for layer in range(LAYERS) for kind in ("key", "value")]


class Traceable(torch.nn.Module):
    def __init__(self, model, fault, last_only):
        super().__init__()
        self.model, self.fault, self.last_only = model, fault, last_only

    def forward(self, input_ids, position_ids, attention_mask, *past):
        present = []

        class Cache:
            def update(_, keys, values, layer, *args, **kwargs):
                present.extend(torch.cat([past[2 * layer + i], new], 2) for i, new in enumerate((keys, values)))
                return present[-2:]

        seen = attention_mask.cumsum(-1) - 1
        visible = seen[:, None, None] <= position_ids[:, None, :, None]
        if self.fault == "a window that the model lacks":
            visible = visible & (seen[:, None, None] > position_ids[:, None, :, None] - 40)
        elif self.fault == "positions that start again at each call":
            position_ids = position_ids - position_ids[:, :1]
        elif self.fault == "a table too short":
            position_ids = torch.arange(50)[position_ids]
        elif self.fault == "positions that stop at 511":
            position_ids = position_ids.clamp(max=511)
        body = self.model.model
        x = body.embed_tokens(input_ids)
        given = {
            "attention_mask": (1 - visible.float()) * -1e9,
            "position_embeddings": body.rotary_emb(x, position_ids),
        }
        for layer in body.layers:
            x = layer(x, past_key_values=Cache(), **given)
        return self.model.lm_head(body.norm(x[:, -1:] if self.last_only else x)), *present


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    config = tiny("llama3", without=["rope_scaling"], num_hidden_layers=LAYERS, max_position_embeddings=64)
    return folder, write_checkpoint(folder, config)


def export(path, model, fault=None, *, last_only=False, names=("past_key_values.{}.{}", "present.{}.{}"), tokens=3):
    """With `tokens=1` the graph takes no other number."""
    old, new = ([pattern.format(*name) for name in NAMES] for pattern in names)
    past = torch.zeros(1, model.config.num_key_value_heads, 2, model.model.layers[0].self_attn.head_dim)
    ids = torch.arange(2, 2 + tokens)[None]
    axes = {"attention_mask": {1: "total"}} | {name: {0: "batch", 2: "past"} for name in old}
    torch.onnx.export(
        Traceable(model, fault, last_only),
        (ids, ids.clone(), torch.ones(1, 2 + tokens, dtype=torch.int64), *(past.clone() for _ in old)),
        path,
        input_names=["input_ids", "position_ids", "attention_mask", *old],
        output_names=["logits", *new],
        dynamic_axes=axes | {name: {1: "tokens"} for name in ("input_ids", "position_ids") if tokens > 1},
        dynamo=False,
    )
    if last_only:
        graph = onnx.load(path)
        graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
        onnx.save(graph, path)
    return path


pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


@pytest.mark.parametrize("last_only", [False, True])
def test_a_right_graph_passes(llama, last_only, tmp_path, capsys):
    path = export(tmp_path / "model.onnx", llama[1], last_only=last_only)
    status, out, _ = cli(capsys, "verify", path, "--source", llama[0])
    assert status == 0, out
    assert "only its logits are compared" in out


def test_a_graph_for_the_prompt_and_one_for_each_later_token(llama, tmp_path):
    names = "input.cache.layers.{}.{}s", "output.cache.layers.{}.{}s"
    export(tmp_path / "prefill.onnx", llama[1], names=names)
    decode = export(tmp_path / "decode.onnx", llama[1], names=names, tokens=1)
    assert archc.verify(decode, source=llama[0], cases=["split"]).passed
    export(decode, llama[1], "a window that the model lacks", names=names, tokens=1)
    assert not archc.verify(tmp_path / "prefill.onnx", source=llama[0], cases=["split"]).passed


@pytest.mark.parametrize(
    ("fault", "position", "note"),
    [
        ("a window that the model lacks", 40, "only its logits"),
        ("positions that start again at each call", 1, "only its logits"),
        ("a table too short", 0, "the graph failed on 64 tokens after 0"),
    ],
)
def test_a_wrong_graph_fails_at_its_first_wrong_position(llama, fault, position, note, tmp_path):
    report = archc.verify(export(tmp_path / "model.onnx", llama[1], fault), source=llama[0])
    assert report.mismatches[0].position == position
    assert note in report.summary()


def test_a_case_has_the_same_verdict_beside_far_as_alone(llama, tmp_path):
    """At the end of a long context, float32 angles cause more error than this graph's wrong epsilon."""
    folder, model = shutil.copytree(llama[0], tmp_path / "long"), deepcopy(llama[1])
    write_config(folder, json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 131072})
    for norm in (module for module in model.modules() if hasattr(module, "variance_epsilon")):
        norm.variance_epsilon += 1e-3 * float(model.model.embed_tokens.weight.detach().square().mean())
    path = export(tmp_path / "model.onnx", model)
    alone, both = (archc.verify(path, source=folder, tokens=40, cases=["split", *far]) for far in ([], ["far"]))
    assert both.widened["logits"] > alone.worst["logits"] > alone.tolerance.logits
    assert [mismatch for mismatch in both.mismatches if mismatch.case == "split"] == alone.mismatches != []


@pytest.mark.parametrize("quick", [False, True])
def test_a_graph_is_checked_at_its_last_positions(llama, quick, tmp_path):
    folder = shutil.copytree(llama[0], tmp_path / "long")
    write_config(folder, json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 131072})
    right = archc.verify(export(tmp_path / "right.onnx", llama[1]), source=folder, quick=quick, tokens=40)
    assert (right.passed, right.jumps) == (True, [131064]), right.summary()
    stuck = export(tmp_path / "stuck.onnx", llama[1], "positions that stop at 511")
    report = archc.verify(stuck, source=folder, quick=quick, tokens=40)
    assert {(it.case, it.position) for it in report.mismatches} == {("far", 131064)}


def test_a_window_keeps_its_place_in_a_made_up_past(tmp_path):
    config = tiny("llama3", without=["rope_scaling"], num_hidden_layers=LAYERS, max_position_embeddings=1000)
    model = write_checkpoint(tmp_path, config | {"model_type": "mistral", "sliding_window": 40})
    report = archc.verify(export(tmp_path / "model.onnx", model, "a window that the model lacks"), source=tmp_path)
    assert (report.passed, report.jumps) == (True, [992]), report.summary()


WINDOWED = b.Gqa(**zoo.GQA, value_dim=10, window=9)


@pytest.mark.parametrize(
    ("mixer", "shapes"),
    [
        (WINDOWED, {"key": (521, 12), "value": (521, 10)}),
        (b.Parallel(first=b.Mamba2(**zoo.SSM), second=WINDOWED), {"key": (521, 12), "value": (521, 10)}),
        (b.Mla(**zoo.MLA, value_dim=14), {"key": (0, 16), "value": (0, 14)}),
        (b.GatedDeltaNet(key_heads=2, value_heads=2, head_dim=12, value_dim=20), {"recurrent_state": (0, 20)}),
    ],
    ids=["value_dim", "parallel", "mla", "recurrent"],
)
def test_a_width_that_the_graph_leaves_open_is_its_mixers(mixer, shapes, tmp_path):
    axes = f"[batch, 2, {'past_sliding_length' if WINDOWED in mixer.parts() else 'past'}, width]"
    old, new = (", ".join(f'float{axes} "{side}.0.{name}"' for name in shapes) for side in ("past", "present"))
    copies = "\n".join(f'"present.0.{name}" = Identity("past.0.{name}")' for name in shapes)
    text = f"""<ir_version: 10, opset_import: ["": 20]>
        echo (int64[1, n] input_ids, {old}) => (float[1, 97] logits, {new}) {{
            size = Constant<value = int64[2] {{1, 97}}>()
            logits = ConstantOfShape(size)
            {copies}
        }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    model = Model(ForeignRunner(tmp_path / "model.onnx", zoo.model((mixer,))), 64)
    model([[5]], state := model.new_state())
    assert {name: state.memory.rows[0][f"0.{name}"].shape[2:] for name in shapes} == shapes


def test_what_cannot_be_checked_is_refused(llama, tmp_path):
    path = export(tmp_path / "model.onnx", llama[1], names=("memory.{}.{}", "next.{}.{}"))
    text = shutil.copy(llama[0] / "config.json", tmp_path / "text.onnx")
    for file, source, message in [
        (path, llama[0], "takes `memory.0.key`, which is neither a cache"),
        (path, None, "takes --source CHECKPOINT"),
        (path, llama[0] / "config.json", "has no weights"),
        (text, llama[0], "cannot load"),
        (tmp_path / "absent.onnx", llama[0], "no such file"),
    ]:
        with pytest.raises(archc.ArchcError, match=message):
            archc.verify(file, source=source)
