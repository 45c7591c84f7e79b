"""Linear recurrences, running sums, and the short convolution. Their state is always float32."""

from archc.ir.op import Op, Traits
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


@Op
def accumulate(x: Value, state: Value, lengths: Value, wrap: bool = False) -> tuple[Type, Type]:
    """The running sum of x [n] over tokens, the current one included. Returns the sums [2, n] and the new state.

    A float32 near 1e5 is only good to 0.008, so each sum has two parts: the float32 nearest to it, and the rest. The
    state [2, n] is the last sum. With `wrap`, each result's first part loses its nearest whole number, as suits an
    angle that is measured in turns.
    """
    assert state.shape == (2, *x.shape) and len(x.shape) == 1
    return x.type.shaped(*state.shape), state.type
