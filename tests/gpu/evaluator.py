"""What `plugin.cpp` makes of a plan at some sizes, for the tests that run or count launches without it."""

import operator
from itertools import accumulate

ALIGNMENT = 256  # of each scratch buffer in the workspace
OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "<=": operator.le,
    "min": min,
    "max": max,
}


def evaluate(formula, sizes):
    if isinstance(formula, list):
        operation, left, right = formula
        return int(OPERATIONS[operation](evaluate(left, sizes), evaluate(right, sizes)))
    return sizes[formula] if isinstance(formula, str) else formula


def offsets(schedule, **sizes):
    """Where each scratch buffer starts in the workspace, and then the workspace's size."""
    rounded = (-(-evaluate(size, sizes) // ALIGNMENT) * ALIGNMENT for size in schedule.scratch)
    return list(accumulate(rounded, initial=0))


def calls(schedule, **sizes):
    """Each launch that happens at these sizes, with its grid and its integers."""
    for turn in range(evaluate(schedule.turns, sizes)):
        known = {**sizes, "turn": turn}
        for launch in schedule.launches:
            if evaluate(launch.when, known):
                grid = [evaluate(size, known) for size in launch.grid]
                yield launch, grid, [evaluate(integer, known) for integer in launch.integers]
