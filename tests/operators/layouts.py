"""More of the table: the copies of a state's rows, and the primitives on more than two axes."""

from functools import partial

from archc.ir import ops
from archc.ir.types import WHOLE_CALL
from archc.plugins.cache import read_rows, write_rows
from tests.operators.operands import fused
from tests.operators.table import FEW, FLOAT32, PREFILL, Entry


def row_copies():
    def read(case, rate, dtype):
        return read_rows(case.activation(1), case.state(3, 100, 11, dtype=dtype), case.past, case.lengths, rate)

    def written(case):
        case.activation(1)  # a graph checks `lengths` against its tokens
        return write_rows(case.given(case.randn(case.batch, 1, 7, 301), rate=WHOLE_CALL), case.state(7, 301))

    for rate, dtype in (0, "float32"), (1, "bfloat16"), (3, "float8"):
        yield Entry(read_rows, f"rate {rate}", partial(read, rate=rate, dtype=dtype), PREFILL, dtypes=FLOAT32)
    yield Entry(write_rows, "recurrent", written, PREFILL, dtypes=FLOAT32)


def many_axes():
    def entry(operator, name, function, *shapes):
        return Entry(operator, name, partial(fused, function=function, operands=shapes), FEW, dtypes=FLOAT32)

    def swapped(x, axis):
        return ops.concat(tuple(x.split(1, 2, axis=axis)[::-1]), axis)

    operands = (2, 1, 5), (1, 3, 5), lambda case: case.weight(case.randn(3, 1))
    yield entry(ops.binary, "three axes", lambda x, y, z: ops.rms(x * y, 0.1) + z, *operands)
    for axis in -2, -3:
        yield entry(ops.concat, f"swapped on axis {axis} of 4", partial(swapped, axis=axis), (2, 3, 3, 5))


LAYOUTS = [*row_copies(), *many_axes()]
