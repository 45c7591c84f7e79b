"""The recurrences on the CPU.

Columns of the state are independent, so a task takes one strip of them through all its tokens. The strip stays in
the first-level cache and is read and written once a token, which costs less than the chunked form's extra products.
"""

from archc.codegen.cpu.calls import allocate, parallel, release
from archc.codegen.cpu.dialect import Call, Ptr, Tile, inlined, routine
from archc.codegen.cpu.launch import Absent, Field, Launch, Machine, Result
from archc.codegen.cpu.memory import address, cast, cdiv, fetch, load, load_tile, on_stack, round_up, store, store_tile
from archc.codegen.cpu.panels import PANEL, VECTORS
from archc.codegen.cpu.processors import LANES
from archc.codegen.cpu.vectors import exp, full, rounded, sigmoid, zeros
from archc.ir.value import Value
from archc.plugins.cache.cpu import AHEAD, state_row, token_at
from archc.plugins.recur import rules
from archc.plugins.recur.cpu_journal import journal_fits, operand, record, replayed, rewindable

TOKENS_FOR_TASK = 16


def convolve(on: Machine, ring: Value, weight: Value, bias: Value | None, **operands: Field) -> Launch:
    fields: dict[str, Field] = {**operands, "ring": ring, "weight": weight, "bias": bias or Absent(), "out": Result()}
    return Launch(
        convolve_kernel, fields | {"ring_size": ring.shape[1], "taps": weight.shape[0], "width": weight.shape[1]}
    )


@routine
def convolve_kernel(c: Call) -> None:
    parallel(_convolve_tokens, c.batch * cdiv(c.tokens, TOKENS_FOR_TASK), True, (c,))


@routine
def _convolve_tokens(task: int, c: Call) -> None:
    tasks, inputs = cdiv(c.tokens, TOKENS_FOR_TASK), on_stack(c.taps)
    row, first = task // tasks, task % tasks * TOKENS_FOR_TASK
    for t in range(first, min(first + TOKENS_FOR_TASK, c.tokens)):
        out, oldest = c.out + (row * c.tokens + t) * c.width, c.past[row] + t - (c.taps - 1) * c.dilation
        first_tap = cdiv(max(0, -oldest), c.dilation)  # earlier ones lie before the sequence
        for tap in range(first_tap, c.taps):
            inputs[tap] = address(token_at(c, row, oldest + tap * c.dilation, c.ring_size, c.width))
        for i in range(0, c.width, PANEL):
            n, total = c.width - i, zeros(1, VECTORS)
            if t + 1 < c.tokens:
                fetch(cast(inputs[c.taps - 1], "float32") + c.width + i, PANEL)
                fetch(out + c.width + i, PANEL)
            if address(c.bias):
                total = load_tile(total, c.bias + i, 0, n)
            for tap in range(first_tap, c.taps):
                x = load_tile(total, cast(inputs[tap], "float32") + i, 0, n)
                total += x * load_tile(total, c.weight + tap * c.width + i, 0, n)
            store_tile(total * sigmoid(total) if c.silu else total, out + i, 0, n)


def recur(
    on: Machine, q: Value, state: Value, decay: Value | None, beta: Value | None, erase: Value | None, **operands: Field
) -> Launch:
    fields: dict[str, Field] = {**operands, "q": q, "out": Result(0), "state": Result(1, updates=state)}
    fields |= {"decay": decay or Absent(), "beta": beta or Absent(), "erase": erase or Absent()}
    fields |= dict(zip(("heads", "depth", "width"), state.shape, strict=True))
    return Launch(recur_kernel, fields | {"key_heads": q.shape[0], "decays": decay.shape[1] if decay else 0})


@routine
def recur_kernel(c: Call) -> None:
    if not journal_fits(c):
        return
    parallel(_recur_strip, c.batch * c.heads * cdiv(c.width, PANEL), True, (c,))
    if rewindable(c):
        record(c, c.k, c.k_column, c.steps * c.key_heads * c.depth)
        record(c, c.v, c.v_column, c.steps * c.heads * c.width)
        record(c, c.decay, c.decay_column, c.heads * c.decays)
        record(c, c.beta, c.beta_column, c.steps * c.heads if address(c.beta) else 0)
        record(c, c.erase, c.erase_column, c.steps * c.key_heads * c.depth if address(c.erase) else 0)


@inlined
def _keys_at(c: Call, keys: Ptr, token: int, head: int) -> Ptr:
    return keys + (token * c.key_heads + head // (c.heads // c.key_heads)) * c.depth


@inlined
def _key(c: Call, keys: Ptr, column: int, row: int, t: int, step: int, head: int) -> Ptr:
    return _keys_at(c, operand(c, row, t, keys, column, c.steps * c.key_heads * c.depth), step, head)


@routine
def _prepare(c: Call, row: int, t: int, step: int, head: int, factors: Ptr, probe: Ptr) -> None:
    """Each row's decay factor in a step, and the `probe` that reads from the undecayed state what the step erases."""
    logs = operand(c, row, t, c.decay, c.decay_column, c.heads * c.decays) + head * c.decays
    keys, column = (c.erase, c.erase_column) if address(c.erase) else (c.k, c.k_column)
    key, decays = _key(c, keys, column, row, t, step, head), 0 if step else c.decays
    factor = exp(full(logs[0])) if decays == 1 else full(1.0)
    for i in range(0, c.depth, LANES):
        if decays > 1:
            factor = exp(load(logs + i, c.depth - i))
        store(factors + i, factor)
        store(probe + i, (full(1.0) if c.erase_first else factor) * load(key + i, c.depth - i))


@inlined
def _fetch_token(c: Call, token: int, head: int, start: int) -> None:
    fetch(c.out + (token * c.heads + head) * c.width + start, PANEL)
    fetch(_keys_at(c, c.q, token, head), c.depth)
    fetch(c.decay + (token * c.heads + head) * c.decays, c.decays)


@inlined
def _fetch_step(c: Call, step: int, head: int, start: int) -> None:
    """`step` counts from the batch's first."""
    fetch(c.v + (step * c.heads + head) * c.width + start, PANEL)
    fetch(_keys_at(c, c.k, step, head), c.depth)
    if address(c.erase):
        fetch(_keys_at(c, c.erase, step, head), c.depth)


@inlined
def _advance(
    strip: Ptr, stride: int, depth: int, factors: Ptr, key: Ptr, write: Tile, q: Ptr, probe: Ptr
) -> tuple[Tile, Tile]:
    """Decay and write to the state, and in the same pass read it with this token's query and with `probe`."""
    out = found = zeros(1, VECTORS)
    for i in range(depth):
        line = load_tile(out, strip + i * stride, 0) * factors[i] + write * key[i]
        store_tile(line, strip + i * stride, 0)
        out, found = out + line * q[i], found + line * probe[i]
    return out, found


@inlined
def _copy_strip(to: Ptr, to_stride: int, source: Ptr, stride: int, depth: int, columns: int) -> None:
    for i in range(depth):
        store_tile(load_tile(zeros(1, VECTORS), source + i * stride, 0, columns), to + i * to_stride, 0, columns)


@routine
def _recur_strip(task: int, c: Call) -> None:
    strips, padded = cdiv(c.width, PANEL), round_up(c.depth, LANES)
    row, head, start = task // strips // c.heads, task // strips % c.heads, task % strips * PANEL
    memory = allocate(c, 4 * padded * (PANEL + 3))
    if not address(memory):
        return
    strip, columns, length = cast(memory, "float32"), c.width - start, c.lengths[row]
    factors, next_factors, probe = strip + padded * PANEL, strip + padded * (PANEL + 1), strip + padded * (PANEL + 2)
    state = c.state + (state_row(c, row) * c.heads + head) * c.depth * c.width + start
    first = -replayed(c, row)
    copied = c.tokens - first > 1 or columns < PANEL or rewindable(c)  # one token works on the state where it is
    strip, stride = (strip, PANEL) if copied else (state, c.width)
    next_head = state + (c.depth * (c.width + start) - start)  # this task's share of it, to fetch in order

    delta = address(c.beta) != 0 or address(c.erase) != 0
    found = zeros(1, VECTORS)  # what the coming step erases
    _prepare(c, row, first, 0, head, factors, probe)
    for i in range(c.depth):
        fetch(next_head + i * PANEL, PANEL)
        line = load_tile(found, state + i * c.width, 0, columns)
        if copied:
            store_tile(line, strip + i * PANEL, 0)
        found += line * probe[i]
    for t in range(first, c.tokens):
        if t == 0 and first < 0 and rewindable(c):
            _copy_strip(state, c.width, strip, PANEL, c.depth, columns)
        token, out = row * c.tokens + max(t, 0), zeros(1, VECTORS)  # a replayed token's output is dropped
        if t < length:
            _fetch_token(c, token + AHEAD, head, start)
            q = _keys_at(c, c.q, token, head)
            values = operand(c, row, t, c.v, c.v_column, c.steps * c.heads * c.width) + start
            for step in range(c.steps):
                _fetch_step(c, (token + AHEAD) * c.steps + step, head, start)
                write = load_tile(out, values + (step * c.heads + head) * c.width, 0, columns)
                if step + 1 < c.steps:
                    _prepare(c, row, t, step + 1, head, next_factors, probe)
                elif t + 1 < length:
                    _prepare(c, row, t + 1, 0, head, next_factors, probe)
                if delta:
                    write -= found
                if address(c.beta):
                    write *= operand(c, row, t, c.beta, c.beta_column, c.steps * c.heads)[step * c.heads + head]
                # Each call becomes a copy of the loop, without the work for the result that it drops.
                key = _key(c, c.k, c.k_column, row, t, step, head)
                if not delta:
                    out = _advance(strip, stride, c.depth, factors, key, write, q, probe)[0]
                elif step + 1 < c.steps:
                    found = _advance(strip, stride, c.depth, factors, key, write, q, probe)[1]
                else:
                    out, found = _advance(strip, stride, c.depth, factors, key, write, q, probe)
                factors, next_factors = next_factors, factors
        store_tile(out, c.out + (token * c.heads + head) * c.width + start, 0, columns)
    if copied and not rewindable(c):
        _copy_strip(state, c.width, strip, PANEL, c.depth, columns)
    release(memory)


def scan(on: Machine, state: Value, **operands: Value) -> Launch:
    fields: dict[str, Field] = {**operands, "out": Result(0), "state": Result(1, updates=state)}
    return Launch(scan_kernel, fields | {"depth": state.shape[0], "width": state.shape[1]})


@routine
def scan_kernel(c: Call) -> None:
    if not journal_fits(c):
        return
    parallel(_scan_strip, c.batch * cdiv(c.width, PANEL), True, (c,))
    if rewindable(c):
        record(c, c.k, c.k_column, c.depth)
        record(c, c.v, c.v_column, c.width)
        record(c, c.step, c.step_column, c.width)


@routine
def _scan_strip(task: int, c: Call) -> None:
    row, start = task // cdiv(c.width, PANEL), task % cdiv(c.width, PANEL) * PANEL
    memory = allocate(c, 4 * c.depth * PANEL)
    if not address(memory):
        return
    strip, stride, columns = c.state + state_row(c, row) * c.depth * c.width + start, c.width, c.width - start
    for t in range(-replayed(c, row), c.tokens):
        if t == 0 and rewindable(c):  # the new tokens work on a copy
            _copy_strip(cast(memory, "float32"), PANEL, strip, stride, c.depth, columns)
            strip, stride = cast(memory, "float32"), PANEL
        token, out = row * c.tokens + max(t, 0), zeros(1, VECTORS)  # a replayed token's output is dropped
        step = load_tile(out, operand(c, row, t, c.step, c.step_column, c.width) + start, 0, columns)
        write = load_tile(out, operand(c, row, t, c.v, c.v_column, c.width) + start, 0, columns) * step
        key = operand(c, row, t, c.k, c.k_column, c.depth)
        for i in range(c.depth if t < c.lengths[row] else 0):
            factor = exp(load_tile(out, c.rates + i * c.width + start, 0, columns) * step)
            line = load_tile(out, strip + i * stride, 0, columns) * factor + write * key[i]
            store_tile(line, strip + i * stride, 0, columns)
            out += line * c.q[token * c.depth + i]
        store_tile(out, c.out + token * c.width + start, 0, columns)
    release(memory)


def accumulate(on: Machine, state: Value, **operands: Field) -> Launch:
    fields: dict[str, Field] = {**operands, "out": Result(0), "state": Result(1, updates=state)}
    return Launch(accumulate_kernel, fields | {"width": state.shape[1]})


@routine
def accumulate_kernel(c: Call) -> None:
    if not journal_fits(c):
        return
    parallel(_accumulate_strip, c.batch * cdiv(c.width, PANEL), c.tokens > TOKENS_FOR_TASK, (c,))
    if rewindable(c):
        record(c, c.x, c.x_column, c.width)


two_sum = inlined(rules.two_sum)


@routine
def _accumulate_strip(task: int, c: Call) -> None:
    row, start = task // cdiv(c.width, PANEL), task % cdiv(c.width, PANEL) * PANEL
    state, columns, like = c.state + state_row(c, row) * 2 * c.width + start, c.width - start, zeros(1, VECTORS)
    high, low = load_tile(like, state, 0, columns), load_tile(like, state + c.width, 0, columns)
    for t in range(-replayed(c, row), c.tokens):
        if t < c.lengths[row]:
            term = load_tile(like, operand(c, row, t, c.x, c.x_column, c.width) + start, 0, columns)
            high, lost = two_sum(high, term)
            high, low = two_sum(high, lost + low)
        if t == (-1 if rewindable(c) else c.tokens - 1):  # a rewindable call keeps only the replayed tokens
            store_tile(high, state, 0, columns)
            store_tile(low, state + c.width, 0, columns)
        if t >= 0:
            out = c.out + (row * c.tokens + t) * 2 * c.width + start
            store_tile(high - rounded(high) if c.wrap else high, out, 0, columns)
            store_tile(low, out + c.width, 0, columns)
