"""How a graph with a journal lets tokens be taken back at no cost.

A rewindable call leaves a row's rings and recurrent state as they were. For each token, it writes the few values that
would have changed them to an entry of the row's *journal*. The row's next call first applies the entries of the tokens
that were kept, while it has that state in its cache anyway. So a rewind only lowers their number.

Such a graph has two more inputs. Both are empty by default, and a call then writes its state as any graph does.
"""

from archc.ir.types import Shape, State

MOST_REWOUND = 16  # new tokens of a row in a rewindable call, and so the entries of a journal
JOURNAL = "journal."  # begins the name of float32 [rows, 1, MOST_REWOUND, width], which the graph writes in place
REPLAY = "replay"  # int32 [1 + batch]: whether the call is rewindable, and then the entries that each row applies first


def journal_of(name: str, shape: Shape) -> State:
    return State(name, shape, "journal", "float32")
