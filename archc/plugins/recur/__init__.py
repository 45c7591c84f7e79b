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
    assert new.shape == (1, weight.shape[1]) and ring.shape[::2] == new.shape, (
        "`new` and `ring` must have the weight's channels"
    )
    assert not bias or bias.shape == weight.shape[1:], "`bias` must be [channels]"
    return new.type.shaped(new.shape[1])


@Traits(multiplies=("q", "k", "v", "erase"), narrows_in=("bfloat16",), sums_products=True)
def recur(
    q: Value,
    k: Value,
    v: Value,
    state: Value,
    lengths: Value,
    *,
    decay: Value | None = None,
    beta: Value | None = None,
    erase: Value | None = None,
    erase_first: bool = False,
    steps: int = 1,
) -> tuple[Type, Type]:
    """A matrix-valued recurrence on state S [heads, key width, value width]. Returns outputs and the new state.

    A token decays the state, S <- exp(decay) * S, then takes `steps` steps, and its output is S'q. A step is
    S <- S + k v', or with `beta` or `erase` the delta rule S <- S + k (beta * (v - S'erase))'. There `beta` is 1 and
    `erase` is k, unless given. With `erase_first`, a token's first step reads S'erase before the decay.

    q is [key heads, key width], each serving consecutive heads. `decay` is [heads, 1] or [heads, key width], and never
    positive. For one step, k and `erase` are like q, v is [heads, value width] and `beta` is [heads]. Further steps
    follow along the first axis of those four.
    """
    heads, key_width, value_width = state.shape
    assert q.shape[1:] == (key_width,) and heads % q.shape[0] == 0, f"`q` {q.shape} does not fit {heads} heads of keys"
    keys = steps * q.shape[0], key_width
    for name, operand, shapes in (
        ("k", k, [keys]),
        ("erase", erase, [keys]),
        ("v", v, [(steps * heads, value_width)]),
        ("beta", beta, [(steps * heads,)]),
        ("decay", decay, [(heads, 1), (heads, key_width)]),
    ):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        assert operand is None or operand.shape in shapes, f"`{name}` must be {wanted}, but is {list(operand.shape)}"
    assert not (erase_first and beta is None and erase is None), "`erase_first` needs `beta` or `erase`"
    return v.type.shaped(heads, value_width), state.type


@Traits(multiplies=("q", "k", "v"))
def scan(q: Value, k: Value, v: Value, step: Value, rates: Value, state: Value, lengths: Value) -> tuple[Type, Type]:
    """A recurrence whose every element decays at its own rate, on state S [size, channels].

    For each token, S <- exp(rates * step) * S + k (step * v)', and the output is S'q. q and k are [size], v and
    `step` are [channels], and `rates` is a negative weight [size, channels].
    """
    assert q.shape == k.shape and v.shape == step.shape, "`q` must be like `k`, and `step` like `v`"
    assert rates.shape == state.shape == (*k.shape, *v.shape), "`rates` and the state must be [size, channels]"
    return v.type, state.type


@Op
def accumulate(x: Value, state: Value, lengths: Value, wrap: bool = False) -> tuple[Type, Type]:
    """The running sum of x [n] over tokens, the current one included. Returns the sums [2, n] and the new state.

    A float32 near 1e5 is only good to 0.008, so each sum has two parts: the float32 nearest to it, and the rest. The
    state [2, n] is the last sum. With `wrap`, each result's first part loses its nearest whole number, as suits an
    angle that is measured in turns.
    """
    assert state.shape == (2, *x.shape) and len(x.shape) == 1, "it takes x [n] and a state [2, n]"
    return x.type.shaped(*state.shape), state.type
