from random import Random

from hypothesis import given

from archc.blocks import BLOCKS
from archc.blocks.base import Block
from archc.grammar.schema import options_of
from archc.ir.builder import Recorder
from archc.options import Options
from tests.stacks import problems, random_model, seeded, stacks


def parts(block):
    yield block
    for value in block.options().values():
        if isinstance(value, Block):
            yield from parts(value)


def test_random_stacks_are_legal_and_change_every_option_of_every_block():
    unseen = {(kind, name) for kind in BLOCKS for name in (None, *options_of(kind))}
    for seed in range(3000):
        model = random_model(Random(seed))
        assert not problems(model)
        wholes = filter(None, (model.residual, model.prediction_head, *model.blocks()))
        for block in (part for whole in wholes for part in parts(whole)):
            options = options_of(type(block)).items()
            changed = [name for name, option in options if getattr(block, name) != option.default]
            unseen -= {(type(block), name) for name in (None, *changed)}
        if not unseen:
            break
    assert not unseen


@seeded(100)
@given(stacks() | stacks(large=True))
def test_the_miniature_of_a_legal_model_is_legal_and_lowers(model):
    small = model.miniature()
    assert problems(small) == []
    assert {type(block) for block in small.blocks()} == {type(block) for block in model.blocks()}
    assert all(boundary.tokens <= 300 for boundary in small.boundaries())
    _, logits = small.lower(Recorder(), Options())
    assert logits.shape == (small.vocab,)
