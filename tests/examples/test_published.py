from dataclasses import replace
from pathlib import Path

import pytest

from archc.blocks.base import Mixer
from archc.checkpoints.config.importer import import_config
from archc.cost import Ledger
from archc.grammar import parse, read, render
from archc.grammar.registry import kinds_of
from archc.options import Options

EXAMPLES = Path(__file__).parents[2] / "examples"

# The text parameters of the released models, and the billions of them that are active, less the input embedding.
PUBLISHED = {
    "deepseek_v4": (1_572_997_179_491, 48.85),
    "kimi_k3": (2_779_484_393_568, 104.19),
    "glm_5_2": (743_377_000_704, 40.30),
    "minimax_m3": (426_174_565_632, 24.73),
    "llama4": (400_711_848_960, 16.15),
    "qwen3_6": (34_660_610_688, 2.95),
    "gemma4": (30_697_345_280, 30.70),
    "nemotron3": (31_577_937_344, 3.23),
    "deepseek_v32": (671_877_929_216, 37.48),
    "llama3": (8_030_261_248, 7.50),
}
# The same, for those whose configs are not in models/published. The totals are transformers' counts.
COUNTED = {
    "qwen3_8_flash_next": (176_943_899_520, 6.67),
    "glm_5_3_flash": (313_326_799_870, 16.74),
    "hunyuan_v4": (769_907_389_085, 48.32),
    "ling3_flash": (124_414_191_072, 5.10),
}


@pytest.mark.parametrize("name", PUBLISHED | COUNTED)
def test_an_example_has_the_released_parameters(name):
    total = Ledger(read(EXAMPLES / f"{name}.arch"), Options()).total()
    assert (total.parameters, round(total.active_parameters / 1e9, 2)) == (PUBLISHED | COUNTED)[name]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_released_config_imports_to_its_example(name, shared):
    imported = import_config(shared / "models/published" / f"{name}.json").model
    example = read(EXAMPLES / f"{name}.arch")  # most leave the prediction head out
    assert example == (imported if example.prediction_head else replace(imported, prediction_head=None))
    assert parse(render(imported)) == imported


def test_frankenstein_has_every_mixer():
    assert {type(layer.mixer) for layer in read(EXAMPLES / "frankenstein.arch").layers} == set(kinds_of(Mixer).values())
