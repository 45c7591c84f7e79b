"""What a block's author is told when `recur`'s operands do not fit."""

import pytest

from archc.ir.builder import Recorder
from archc.ir.types import ROWS, Type
from archc.ir.value import Mask
from archc.plugins.recur import recur


def declared(steps=2, erase_first=False, **shapes):
    recorder = Recorder()
    given = {
        name: recorder.input(name, Type(shape))
        for name, shape in ({"q": (2, 8), "k": (4, 8), "v": (8, 6)} | shapes).items()
    }
    if "beta" in given:  # it may be a comparison, which has no truth value
        given["beta"] = Mask.of(given["beta"])
    state, lengths = recorder.input("state", Type((4, 8, 6), ROWS)), recorder.input("lengths", Type((), ROWS, "int32"))
    return recur(**given, state=state, lengths=lengths, steps=steps, erase_first=erase_first)


def test_the_output_has_no_steps():
    assert declared(beta=(8,), erase_first=True)[0].shape == (4, 6)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"steps": 1}, "`k` must be [2, 8], but is [4, 8]"),
        ({"erase": (2, 8)}, "`erase` must be [4, 8], but is [2, 8]"),
        ({"beta": (4,)}, "`beta` must be [8], but is [4]"),
        ({"decay": (4,)}, "`decay` must be [4, 1] or [4, 8], but is [4]"),
        ({"erase_first": True}, "`erase_first` needs `beta` or `erase`"),
    ],
)
def test_a_misfit_is_named(wrong, message):
    with pytest.raises(Exception) as raised:
        declared(**wrong)
    assert message in str(raised.value)
