"""Two mixers in one layer."""

from collections.abc import Iterator
from dataclasses import dataclass

from archc.blocks.base import Mixer, Problem
from archc.ir.builder import Builder
from archc.ir.value import Value


@dataclass(frozen=True, kw_only=True)
class Parallel(Mixer):
    """The sum of two mixers that read one normed input (arXiv:2507.22448)."""

    keyword = "parallel"

    first: Mixer
    second: Mixer
    first_input_gain: float = 1.0
    second_input_gain: float = 1.0

    def parts(self) -> tuple[Mixer, ...]:
        return self.first, self.second

    def conflicts(self) -> Iterator[Problem]:
        for name, part in (("first", self.first), ("second", self.second)):
            if isinstance(part, Parallel):
                yield Problem(name, "cannot be another `parallel`")
            elif part.skip_gain != 1 or part.norm_after or part.lookup:
                yield Problem(name, "cannot have a `skip_gain`, `norm_after` or `lookup` of its own")

    def unmet(self, earlier: list[Mixer]) -> Iterator[Problem]:
        for name, part, before in (("first", self.first, earlier), ("second", self.second, [*earlier, self.first])):
            yield from (Problem(f"{name}.{option}", message) for option, message in part.unmet(before))

    def lower(self, g: Builder, x: Value) -> Value:
        first = _part(g, "first", self.first, x * self.first_input_gain)
        return first + _part(g, "second", self.second, x * self.second_input_gain)


def _part(g: Builder, name: str, mixer: Mixer, x: Value) -> Value:
    """The verifier sees each part, since the error of a small one would be lost in the sum."""
    with g.scope(name):
        return g.tap("part", mixer.lower(g, x)) * mixer.branch_gain
