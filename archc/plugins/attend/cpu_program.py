"""A score function as a program for the interpreter in `cpu_score.py`, so that a new one needs no new kernel.

For each of a few queries, a *register* holds one number, or a row with a number for each key of a span. An
instruction is a pass over all of those. A bias is mostly sums and products with single numbers, so one instruction,
AFFINE, does several at once, and two of them in a row can share a pass. ALiBi and forgetting attention are one pass.
"""

from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

from torch import fx

from archc.codegen.cpu.launch import float_bits
from archc.plugins.attend import score as inputs
from archc.plugins.tokenwise.cpu_program import OPCODES

# A program: these two words, the bits of each register's first value, and the instructions.
INSTRUCTIONS, REGISTERS, VALUES = range(3)
# An instruction: what to do, three registers, their kinds, and the further operands of AFFINE.
OPCODE, OUT, X, Y, OUT_KIND, X_KIND, Y_KIND, SHIFT, SHIFT_SIGN, FACTOR, FACTOR_SIGN, WIDTH = range(12)
AFFINE = len(OPCODES)
# The first of these also does the next instruction, which adds to its result and is marked as the second.
AFFINE_TWICE, DONE = AFFINE + 1, AFFINE + 2
NUMBER, ROW, KEY_TERM = range(3)  # the kinds
# The first registers. A distance is the key's AGE at the tile's first token, plus the query's TOKEN in the tile.
ZERO, ONE, SCORE, POSITION, HEAD, AGE, TOKEN, TERMS = range(8)


@dataclass(frozen=True)
class Affine:
    """base + factor * (row + shift), of those registers. The shift and the factor are single numbers with a sign."""

    row: int
    shift: int = ZERO
    shift_sign: int = 1
    factor: int = ONE
    factor_sign: int = 1
    base: int = ZERO


def assemble(function: fx.Graph, query_terms: int) -> list[int]:
    return _Assembler(function, query_terms).words()


class _Assembler:
    """A node's value is the register of a single number, or an `Affine` that is computed only when it has to be."""

    def __init__(self, function: fx.Graph, query_terms: int) -> None:
        given = function.find_nodes(op="placeholder")
        terms = range(TERMS, TERMS + len(given) - inputs.TERMS)
        self.first_values, self.code = [float(register == ONE) for register in range(terms.stop)], list[list[int]]()
        self.rows = {SCORE: ROW, AGE: ROW} | dict.fromkeys(terms[query_terms:], KEY_TERM)  # with their kinds
        pair: list[Affine | int] = [Affine(SCORE), Affine(AGE, shift=TOKEN), POSITION, HEAD]
        pair += [Affine(term) if term in self.rows else term for term in terms]
        values = dict(zip(given, pair, strict=True))
        for node in function.nodes:
            if node.op == "call_function":
                operands: Any = [operand for name, operand in node.kwargs.items() if name != "fn"]
                known = [values[x] if isinstance(x, fx.Node) else self._fresh(x) for x in operands]
                values[node] = self._translate(node.kwargs["fn"], known[0], known[-1])
        result = values[function.output_node().all_input_nodes[0]]
        if isinstance(result, Affine):
            self._compute(result, SCORE)
        else:
            self._emit(OPCODES.index("copy"), SCORE, result, result)
        self._write_in_place()
        self._share_passes()

    def words(self) -> list[int]:
        code = (word for instruction in self.code for word in instruction)
        return [len(self.code), len(self.first_values), *map(float_bits, self.first_values), *code]

    def _write_in_place(self) -> None:
        """A row goes over an operand that nothing reads later, so that few of them compete for the cache."""
        for index, instruction in enumerate(self.code[:-1]):
            later, out = self.code[index + 1 :], instruction[OUT]
            operands = {instruction[place] for place in (X, Y) if self.rows.get(instruction[place]) == ROW}
            if spent := operands - {AGE, *(other[place] for other in later for place in (X, Y))}:
                instruction[OUT] = min(spent)
                for other, place in product(later, (X, Y)):
                    other[place] = instruction[OUT] if other[place] == out else other[place]

    def _share_passes(self) -> None:
        for first, second in pairwise(self.code):
            adds_in_place = first[OUT] == second[X] == second[OUT] != second[Y]
            if first[OPCODE] == second[OPCODE] == AFFINE and first[X_KIND] == ROW and adds_in_place:
                first[OPCODE], second[OPCODE] = AFFINE_TWICE, DONE

    def _translate(self, name: str, x: Affine | int, y: Affine | int) -> Affine | int:
        sign = -1 if name == "sub" else 1
        match name, x, y:
            case "add" | "sub", Affine() as left, Affine() as right:
                right = right if right.base == ZERO else Affine(self._register(right))
                return replace(right, base=self._register(left), factor_sign=sign * right.factor_sign)
            case "add" | "sub", Affine() as row, int(number):
                return Affine(self._register(row), shift=number, shift_sign=sign)
            case "add" | "sub", int(number), Affine() as row:
                return Affine(self._register(row), shift=number, shift_sign=sign, factor_sign=sign)
            case ("mul", Affine() as row, int(number)) | ("mul", int(number), Affine() as row):
                row = row if (row.base, row.factor) == (ZERO, ONE) else Affine(self._register(row))
                return replace(row, factor=number)
        first = self._register(x)
        second, out = first if y == x else self._register(y), self._fresh()
        if first in self.rows or second in self.rows:
            self.rows[out] = ROW
        self._emit(OPCODES.index(name), out, first, second)
        return Affine(out) if out in self.rows else out

    def _register(self, value: Affine | int) -> int:
        if isinstance(value, int):
            return value
        return value.row if value == Affine(value.row) else self._compute(value, self._fresh())

    def _compute(self, value: Affine, out: int) -> int:
        self.rows[out] = ROW
        further = value.shift, float_bits(value.shift_sign), value.factor, float_bits(value.factor_sign)
        self._emit(AFFINE, out, value.base, value.row, *further)
        return out

    def _fresh(self, value: float = 0.0) -> int:
        self.first_values.append(value)
        return len(self.first_values) - 1

    def _emit(self, opcode: int, out: int, x: int, y: int, *further: int) -> None:
        words = [opcode, out, x, y, *(self.rows.get(register, NUMBER) for register in (out, x, y)), *further]
        self.code.append(words + [0] * (WIDTH - len(words)))
