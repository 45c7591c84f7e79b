"""Linear recurrences, and the short convolution in front of them. Their state is always float32."""

from archc.ir.op import Traits
from archc.ir.types import Type
from archc.ir.value import Value


@Traits(sums_products=True)
def convolve(
    new: Value,
    ring: Value,
    weight: Value,
    past: Value,
    lengths: Value,
    bias: Value | None = None,
    silu: bool = True,
    dilation: int = 1,
) -> Type:
    """A causal depthwise convolution, and then SiLU if `silu`: new [1, channels] gives [channels].

    `weight` is [taps, channels], the last tap being the current token's. Taps lie `dilation` tokens apart.
    `ring` [1, (taps - 1) * dilation, channels] holds the earlier tokens; positions below 0 are zero.
    """
    return new.type.shaped(new.shape[1])


@Traits(multiplies=("q", "k", "v"), narrows_in=("bfloat16",), sums_products=True)
def recur(
    q: Value, k: Value, v: Value, state: Value, lengths: Value, *, decay: Value | None = None, beta: Value | None = None
) -> tuple[Type, Type]:
    """A matrix-valued recurrence on state S [heads, key width, value width]. Returns outputs and the new state.

    For each token, S <- exp(decay) * S; then S <- S + k v', or with `beta` the delta rule
    S <- S + k (beta * (v - S'k))'; and the output is S'q. q and k are [key heads, key width], each serving
    consecutive heads; v is [heads, value width]; `decay` is [heads, 1] or [heads, key width], never positive;
    `beta` is [heads].
    """
    return v.type, state.type


@Traits(multiplies=("q", "k", "v"))
def scan(q: Value, k: Value, v: Value, step: Value, rates: Value, state: Value, lengths: Value) -> tuple[Type, Type]:
    """A recurrence whose every element decays at its own rate, on state S [size, channels].

    For each token, S <- exp(rates * step) * S + k (step * v)', and the output is S'q. q and k are [size], v and
    `step` are [channels], and `rates` is a negative weight [size, channels].
    """
    return v.type, state.type
