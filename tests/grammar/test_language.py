import re
from dataclasses import replace
from pathlib import Path

import pytest

from archc import blocks as b
from archc.blocks.model import Layer, Model
from archc.grammar import SourceError, apply_overrides, parse, read

SKETCH = """\
model qwen3_6 {
  vocab = 248320
  width = 2048
  context = 256K

  rope quarter = partial(fraction = 0.25, theta = 1e7)

  mixer linear = gdn(key_heads = 16, value_heads = 32, head_dim = 128)
  mixer global = gqa(heads = 16, kv_heads = 2, head_dim = 256, qk_norm = true, gate = sigmoid, rope = quarter)
  ffn experts = moe(experts = 256, active = 8, width = 512, shared = 1)

  stack 40 {
    mixer = linear : global = 3 : 1
    ffn = experts
  }
}
"""
QUARTER = b.PartialRope(fraction=0.25, theta=1e7)
LINEAR = b.GatedDeltaNet(key_heads=16, value_heads=32, head_dim=128)
GLOBAL = b.Gqa(heads=16, kv_heads=2, head_dim=256, qk_norm=True, gate="sigmoid", rope=QUARTER)
EXPERTS = b.Moe(experts=256, active=8, width=512, shared=1)


def qwen(linear=LINEAR, global_=GLOBAL, experts=EXPERTS, depth=40, **options):
    layers = tuple(Layer(global_ if index % 4 == 3 else linear, experts) for index in range(depth))
    return Model(**{"vocab": 248320, "width": 2048, "context": 262144, "layers": layers} | options)


def layout(stack, *overrides):
    """The names in each layer, for mixers a, b, c and feed-forward blocks x, y."""
    mixers = "".join(f"mixer {name} = mha(heads = {n}, head_dim = 8);" for n, name in enumerate("abc", 1))
    ffns = "".join(f"ffn {name} = mlp(width = {n});" for n, name in enumerate("xy", 1))
    model = parse(f"model m {{ vocab = 9; width = 8; context = 9; {mixers} {ffns} {stack} }}", overrides=overrides)
    return " ".join("".join(block.label for block in layer.sublayers()) for layer in model.layers)


def test_a_model_has_what_its_text_says_and_knows_where():
    model = parse(SKETCH, "qwen.arch")
    assert model == qwen()
    assert (model.label, model.origin) == ("qwen3_6", "qwen.arch:1")
    assert [(it.label, it.origin) for it in model.layers[3].sublayers()] == [
        ("global", "qwen.arch:9"),
        ("experts", "qwen.arch:10"),
    ]


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        ("stack 6 { mixer = a : b = 3 : 1 }", "a a a b a a"),
        ("stack 5 { mixer = a : b : c = 1 : 2 : 1; ffn = x }", "ax bx bx cx ax"),
        ("stack 6 { mixer = c * 2, then a : b = 1 : 1 }", "c c a b a b"),
        ("stack 6 { mixer = a : b = 2 : 1, then c * 1 }", "a a b a a c"),
        ("stack 5 { mixer = c * 1 then a then b * 2 }", "c a a b b"),
        ("stack 7 { mixer = [a * 2, [b, c] * 2] }", "a a b c b c a"),
        ("stack 5 { mixer = (a, b) : c = 2 : 1 }", "a b a b c"),
        ("stack 4 { mixer = a, b, then c }", "a b c c"),
        ("stack { mixer = a, b * 2, c; ffn = x : y = 1 : 1 }", "ax by bx cy"),
        ("stack 3 { mixer = [a, none, b]; ffn = none * 1, then x }", "a x bx"),
        ("stack 5 { layers = [a, x, b + y] }", "a x by a x"),
        ("stack 3 {\n mixer = a * 1,\n then\n b\n ffn = x, y,\n x\n }", "ax by bx"),
        ("stack 2 { ffn = x }", "x x"),
    ],
)
def test_patterns(stack, expected):
    assert layout(stack) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["depth=7"], "cx cx ax bx ax bx ax"),
        (["depth=1"], "cx"),
        (["stack.mixer=b", "stack=2"], "bx bx"),
        (["ffn=none"], "c c a b"),
        (["layers=[a, y]"], "a y a y"),
        (["mixer d = a(heads = 7)", "mixer=d"], "dx dx dx dx"),
    ],
)
def test_overriding_the_stack(overrides, expected):
    assert layout("stack 4 { mixer = c * 2, then a : b = 1 : 1; ffn = x }", *overrides) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["linear.head_dim=64"], qwen(linear=replace(LINEAR, head_dim=64))),
        (["tied=true", "width=512"], qwen(width=512, tied=True)),
        (["width=512, depth=6"], qwen(width=512, depth=6)),
        (["global.kv_heads=3", "global.heads=6"], qwen(global_=replace(GLOBAL, heads=6, kv_heads=3))),
        (["global.rope=none", "global.gate=none"], qwen(global_=replace(GLOBAL, rope=None, gate=None))),
        (["quarter.theta=5"], qwen(global_=replace(GLOBAL, rope=replace(QUARTER, theta=5.0)))),
        (["global.rope.theta=5"], qwen(global_=replace(GLOBAL, rope=replace(QUARTER, theta=5.0)))),
        (["experts.activation.limit=7"], qwen(experts=replace(EXPERTS, activation=b.SwiGlu(limit=7.0)))),
        (["linear=kda(heads=2, head_dim=8)"], qwen(linear=b.Kda(heads=2, head_dim=8))),
        (["residual=hyper", "residual.streams=2"], qwen(residual=b.HyperConnections(streams=2))),
    ],
)
def test_overrides(overrides, expected):
    assert parse(SKETCH, overrides=overrides) == expected


def test_overrides_reach_a_model_that_has_no_text():
    changed = apply_overrides(qwen(), ["gdn.head_dim=64", "depth=9"])
    assert changed == qwen(linear=replace(LINEAR, head_dim=64), depth=9)


def test_blocks_derive_in_any_order_and_can_be_inline():
    model = parse("""
        model m {
          stack 3 { mixer = wide, local, local(window = 5); ffn = mlp(width = 3, activation = geglu) }
          mixer wide = local(window = none, rope.theta = 9)
          mixer local = mqa(heads = 2, head_dim = 8, window = 4, rope = full(scaling = linear(factor = 2)))
          mixer linear = linear_attention(heads = 1, head_dim = 2)  # hides no scaling
          vocab = 9, width = 8, context = 9
        }""")
    local = b.Mqa(heads=2, head_dim=8, window=4, rope=b.Rope(scaling=b.LinearScaling(factor=2.0)))
    wide = replace(local, window=None, rope=replace(local.rope, theta=9.0))
    assert [layer.mixer for layer in model.layers] == [wide, local, replace(local, window=5)]
    assert model.layers[0].ffn == b.Mlp(width=3, activation=b.GeGlu())


def test_a_derived_file_changes_blocks_inside_the_inherited_stack(tmp_path):
    (tmp_path / "my models").mkdir()
    (tmp_path / "base model.arch").write_text(SKETCH)
    middle = 'model middle from "../base model.arch" { width = 64; mixer global = global(window = 9) }'
    (tmp_path / "my models/middle.arch").write_text(middle)
    last = tmp_path / "last.arch"
    last.write_text('model last from "my models/middle.arch" {\n rope quarter = full\n linear.conv = 3\n stack 5\n}')
    model = read(last)
    assert model == qwen(replace(LINEAR, conv=3), replace(GLOBAL, window=9, rope=b.Rope()), depth=5, width=64)
    assert model.label == "last"
    assert Path(model.layers[3].mixer.origin).name == "middle.arch:1"


SPELLINGS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "upper case": str.upper,
    "lower-case counts": lambda text: text.replace("256K", "256k"),
    "fractional counts": lambda text: text.replace("256K", "0.25M").replace("1e7", "1.0E+7"),
    "grouped digits": lambda text: text.replace("248320", "248_320"),
    "comments": lambda text: "// 模型\n" + text.replace("\n", " # größe { (\n"),
    "blank lines": lambda text: "\n\n" + text.replace("\n", " \n\n"),
    "no last newline": str.strip,
    "trailing commas": lambda text: re.sub(r"([\w)])\n", r"\1,\n", text.replace(")", ",)")),
    "semicolons": lambda text: re.sub(r"([\w)}])\n", r"\1;\n", text),
    "one line": lambda text: text.replace("\n", ";"),
    "an option a line": lambda text: re.sub(r"([(,])", r"\1\n", text).replace(")", "\n)"),
    "braces below": lambda text: text.replace("{", "\n{"),
    "no spaces": lambda text: re.sub(r" *([=:,{]) *", r"\1", text),
    "names like keywords": lambda text: text.replace("linear", "model_1").replace("global", "stack-2"),
    "a hub name": lambda text: text.replace("qwen3_6", "Qwen3.6-35B-A3B"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_people_save_it(spelling, tmp_path):
    path = tmp_path / "a model.arch"
    path.write_bytes(SPELLINGS[spelling](SKETCH).encode())
    assert read(path) == qwen()


def test_a_file_in_another_encoding_is_refused(tmp_path):
    (tmp_path / "wide.arch").write_text(SKETCH, encoding="utf-16")
    with pytest.raises(SourceError, match="is not UTF-8 text"):
        read(tmp_path / "wide.arch")
