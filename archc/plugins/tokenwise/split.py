"""How the primitives and look-ups split among ranks. See `archc.ir.split`."""

from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from archc.ir import ops
from archc.ir.split import Plan, Split, rule
from archc.ir.types import Shape, Type
from archc.ir.value import Value
from archc.plugins import tokenwise
from archc.weights.formats import FORMATS


def unit_of(matrix: Value | None) -> int:
    """The inputs of a matrix that share a scale, and so must stay on one rank."""
    format = matrix and FORMATS.get(matrix.node.meta.get("storage"))
    return format.group if format else 1


def owned(split: Split, rank: int, like: Value, *shape: int) -> Value:
    """A constant for each index of the whole axis: 1 if this is the first rank that has it, and else 0."""
    return like.builder.static(tuple((split.owners() == rank).astype(float).tolist()), Type((split.size, *shape), ()))


def renumbered(ids: Value, split: Split, rank: int) -> Value:
    """Indices of the whole axis as indices [..., 1] of a rank's part. One that the rank lacks becomes 0."""
    local = np.zeros(split.size, int)
    local[split.indices[rank]] = np.arange(split.count)
    return tokenwise.embed(ids, ids.builder.static(tuple(local.tolist()), Type((split.size, 1), (), "int32")))


@rule("fn")
def unary(wanted: Split | None, x: Value) -> Plan | None:
    return Plan(wanted, {"x": wanted}) if wanted else None


@rule("fn")
def binary(wanted: Split | None, x: Value, y: Any) -> Plan | None:
    return Plan(wanted, {"x": wanted.of(x), "y": wanted.of(y)}) if wanted else None


@rule("wanted")
def pick(needed: Split | None, x: Value) -> Plan | None:
    return Plan(needed, {"x": needed}) if needed else None


@rule("rank")
def reshape(wanted: Split | None, x: Value, shape: Shape) -> Plan | None:
    if not wanted:
        return None
    for axis in range(-len(x.shape), 0):
        operand = _carried_over(wanted, shape, x.shape, axis)
        result = operand and _carried_over(operand, x.shape, shape, wanted.axis)
        if operand and result and prod(operand.shape(x.shape)) == prod(local := result.shape(shape)):
            return Plan(result, {"x": operand}, record=lambda _, /, x, **__: x.reshape(*local))
    return None


def _carried_over(split: Split, shape: Shape, other: Shape, axis: int) -> Split | None:
    """The least split of an axis of `other` that has the elements that `split` has of `shape`."""
    elements = np.indices(other, sparse=True)[axis]
    along = np.broadcast_to(elements, other).reshape(shape)
    return Split.covering(axis, other[axis], (np.asarray(along.take(indices, split.axis)) for indices in split.indices))


@rule()
def narrow(wanted: Split | None, ranks: int, x: Value, axis: int, start: int, size: int) -> Plan | None:
    """Even a whole slice needs only its own part of x, so the rest of x can still be split."""
    if wanted and wanted.axis != axis:
        return Plan(wanted, {"x": wanted})
    if size == x.shape[axis]:
        return Plan(wanted, {"x": wanted}, record=lambda _, /, x, **__: x) if wanted else None
    indices = wanted.indices if wanted else np.tile(np.arange(size), (ranks, 1))
    return Plan(wanted, {"x": Split(axis, x.shape[axis], start + indices)}, record=lambda _, /, x, **__: x)


@rule()
def concat(wanted: Split | None, parts: tuple[Value, ...], axis: int) -> Plan | None:
    if not wanted or wanted.axis != axis:
        return Plan(wanted, {"parts": (wanted,) * len(parts)}) if wanted else None
    splits, kept = [], []
    for part, end in zip(parts, accumulate(part.shape[axis] for part in parts), strict=True):
        start, size = end - part.shape[axis], part.shape[axis]
        split = Split.covering(axis, size, (row[(start <= row) & (row < end)] - start for row in wanted.indices))
        split = split if split and split.count else None
        splits.append(split)
        kept.append(start + (split.indices if split else np.tile(np.arange(size), (wanted.ranks, 1))))
    return Plan(Split.covering(axis, wanted.size, np.hstack(kept)), {"parts": tuple(splits)})


def _row_by_row(wanted: Split | None) -> Plan | None:
    return Plan(wanted, {"x": wanted}) if wanted and wanted.axis != -1 else None


@rule("x")
def total(wanted: Split | None) -> Plan | None:
    return _row_by_row(wanted)


softmax = total


@rule("x", "eps")
def rms(wanted: Split | None) -> Plan | None:
    """A norm across heads needs them all. Gathering them costs a collective, but keeps their matrices split."""
    return _row_by_row(wanted) or (Plan(gathered={"x": wanted}) if wanted and wanted.is_complete else None)


@rule("x", "phases", "start", "stride", "gap", "inverse")
def rotate(wanted: Split | None) -> Plan | None:
    return _row_by_row(wanted)


@rule()
def embed(wanted: Split | None, ranks: int, ids: Value, table: Value) -> Plan | None:
    """The token embedding is split by rows, like a head that is tied to it, and other large tables by columns."""
    role = table.node.meta["recipe"].role
    if role in ("head", "tied") and not ids.shape and (rows := Split.evenly(-2, table.shape[0], ranks)):

        def record(rank: int, /, ids: Value, table: Value) -> Value:
            found = tokenwise.embed(renumbered(ids, rows, rank), table).flatten()
            return ops.binary(found, tokenwise.embed(ids, owned(rows, rank, ids, 1)), "mul")

        return Plan(operands={"table": rows}, partial=True, record=record)
    if role == "dense" and not wanted:
        wanted = Split.evenly(-1, table.shape[-1], ranks)
    if wanted and wanted.axis == -1 and len(table.shape) > 1 and wanted.is_aligned(unit_of(table)):
        return Plan(wanted, {"table": wanted})
    return None
