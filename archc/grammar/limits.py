"""Bounds on a source, past which reading or lowering it would take absurd time or memory."""

from collections.abc import Iterator

from archc.blocks.base import Block, Problem
from archc.blocks.model import Model
from archc.blocks.residual import AttentionResiduals

LARGEST_FILE = 256 * 1024  # bytes
DEEPEST_NESTING = 16  # of brackets
LONGEST_DERIVATION = 16  # of files from files, or of blocks from blocks
MOST_RESIDUAL_BLOCKS = 128  # each sublayer reads them all

# Options, in whichever block, for whose every unit the graph holds a node, a constant or a step.
CEILINGS = {"streams": 16, "rounds": 100, "pool": 256, "heads": 4096, "head_dim": 16384, "rope_dim": 16384}


def excesses(block: Block) -> Iterator[Problem]:
    """Which options of a block that has no `problems` are past a limit."""
    for name, value in block.options().items():
        if name in CEILINGS and (value or 0) > CEILINGS[name]:
            yield Problem(name, f"must be at most {CEILINGS[name]:,}")
    match block:
        case Model(residual=AttentionResiduals(block=size)) if len(block.layers) > size * MOST_RESIDUAL_BLOCKS:
            yield Problem("residual", f"must divide the layers into at most {MOST_RESIDUAL_BLOCKS} blocks")
