"""The hashes on the CPU."""

from archc.codegen.cpu.dialect import Call, inlined, routine
from archc.codegen.cpu.launch import Absent, Field, Launch, Machine, Result, Words
from archc.codegen.cpu.memory import address
from archc.ir.value import Value
from archc.plugins.cache.cpu import token_at
from archc.plugins.ngrams import DIGIT_BITS, DIGITS


def hash_ngrams(
    on: Machine, ring: Value, multipliers: Value, sizes: tuple[int, ...], pad: Value | None, **operands: Value
) -> Launch:
    fields: dict[str, Field] = {**operands, "ring": ring, "multipliers": multipliers, "sizes": Words(list(sizes))}
    fields |= {"out": Result(), "ring_size": ring.shape[1], "order": multipliers.shape[0], "heads": len(sizes)}
    return Launch(hash_ngrams_kernel, fields | {"pad": pad or Absent()})


@inlined
def _factor(c: Call, back: int) -> int:
    factor = 0
    for digit in range(DIGITS):
        factor |= c.multipliers[back * DIGITS + digit] << digit * DIGIT_BITS
    return factor


@routine
def hash_ngrams_kernel(c: Call) -> None:
    each, missing = c.heads // (c.order - 1), int(c.pad[0]) if address(c.pad) else c.stop
    for token in range(c.batch * c.tokens):
        row = token // c.tokens
        position, live = c.past[row] + token % c.tokens, token % c.tokens < c.lengths[row]
        hashed, earlier, first = int(c.new[token]) * _factor(c, 0), 0, 0
        for back in range(1, c.order):
            if back == 1 or earlier != c.stop:
                earlier = int(token_at(c, row, position - back, c.ring_size, 1)[0]) if position >= back else missing
            hashed ^= earlier * _factor(c, back)
            for head in range((back - 1) * each, back * each):
                c.out[token * c.heads + head] = first + hashed % c.sizes[head] if live else 0
                first += c.sizes[head]
