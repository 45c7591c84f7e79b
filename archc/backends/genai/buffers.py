"""Where each state tensor lives among the buffers that GenAI allocates.

GenAI binds one buffer to both the input and the output of each, and knows three kinds:

- Keys and values come in pairs of one shape, [batch, any, length, any], and all have one type. GenAI leaves them alone
  when it rewinds, so they hold the caches. Their length is declared as 1, which lets each pair have any size. A fixed
  length also makes GenAI refuse beam search, which would not reorder the state.
- Convolution buffers all have one shape and type, and so do recurrent ones, of which there are as many. GenAI zeroes
  both kinds when it rewinds to the start, restores them from a snapshot, and refuses any other rewind. So they hold
  the rings and the recurrent state.

A state tensor of the whole batch fills the start of its buffer. A buffer that only makes up the numbers holds nothing.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

from archc.errors import ArchcError
from archc.ir.types import Shape, State
from archc.options import BITS

KINDS = KEY, VALUE, CONVOLUTION, RECURRENT = "key", "value", "conv", "recurrent"
INPUT, OUTPUT = "past.%d.{}", "present.%d.{}"  # with a kind, these are GenAI's templates of names
COUNT = "count"  # the GenAI graph's own state: how many tokens each row has read
DIGITS, BASE = 4, 256  # of that number; every type of state holds such a digit exactly


@dataclass(frozen=True)
class Buffer:
    kind: str
    index: int
    shape: Shape  # after the batch
    dtype: str
    holds: str | None  # the name of a state tensor, or COUNT

    @property
    def input(self) -> str:
        return INPUT.format(self.kind) % self.index

    @property
    def output(self) -> str:
        return OUTPUT.format(self.kind) % self.index


def entry_size(state: State) -> int:
    """The elements that a graph writes at one index of the tensor."""
    return prod(state.shape) if state.kind == "recurrent" else state.shape[-1]


def assign(state: Mapping[str, State], *, as_bytes: bool) -> list[Buffer]:
    """Kernels take any tensor `as_bytes`. Standard operators need it in its own type."""
    held = [_held(replace(tensor, name=name), as_bytes) for name, tensor in state.items()]
    caches = [tensor for tensor in held if tensor.kind == "cache"]
    others = sorted((tensor for tensor in held if tensor.kind != "cache"), key=lambda tensor: -prod(tensor.shape))
    buffers = _pairs(caches, _one_type(caches), counted=not others)
    if not others:
        return buffers
    first = [tensor for tensor in others if tensor.dtype == others[0].dtype]
    if len(first) == len(others):  # a model mostly has one or two sizes, and then no buffer is larger than its tensor
        first = others[: -(-len(others) // 2)]
    second = [tensor for tensor in others if tensor not in first]
    count = max(len(first), len(second) + 1)
    return buffers + _alike(RECURRENT, first, count) + _alike(CONVOLUTION, second, count, COUNT)


def _held(state: State, as_bytes: bool) -> State:
    if not as_bytes and state.dtype != "float8":
        return state
    return replace(state, dtype="uint8", shape=(*state.shape[:-1], state.shape[-1] * BITS[state.dtype] // 8))


def _one_type(tensors: Sequence[State]) -> str:
    examples = {tensor.dtype: tensor.name for tensor in tensors}
    if len(examples) > 1:
        raise ArchcError(
            f"--genai with --target onnx needs `{'` and `'.join(examples.values())}` to have one type; "
            "use --cache-dtype float32, or --target onnxruntime"
        )
    return next(iter(examples), "float32")


def _pairs(caches: Sequence[State], dtype: str, *, counted: bool) -> list[Buffer]:
    by_shape = defaultdict[Shape, list[str | None]](list)
    for cache in caches:
        by_shape[prod(cache.shape[:-1]), 1, cache.shape[-1]].append(cache.name)
    if counted or not caches:  # there is always a pair, or GenAI would allow beams
        by_shape[1, 1, DIGITS].append(COUNT if counted else None)
    slots = [(shape, name) for shape, names in by_shape.items() for name in (*names, *[None] * (len(names) % 2))]
    return [Buffer(KINDS[at % 2], at // 2, shape, dtype, name) for at, (shape, name) in enumerate(slots)]


def _alike(kind: str, tensors: Sequence[State], count: int, *more: str) -> list[Buffer]:
    """`count` buffers of one shape, whose last axis divides every tensor's entries."""
    width = gcd(*map(entry_size, tensors)) or DIGITS
    height = max([-(-DIGITS // width), *(prod(tensor.shape) // width for tensor in tensors)])
    shape, dtype = (height, 1, width) if kind == RECURRENT else (height, width), _one_type(tensors)
    names = dict(enumerate([*(tensor.name for tensor in tensors), *more]))
    return [Buffer(kind, index, shape, dtype, names.get(index)) for index in range(count)]
