"""Takes TensorRT's place: calls a plugin library through the virtual tables that TensorRT would use."""

import ctypes
import mmap
import weakref
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from math import prod

import ml_dtypes
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tests.runtime.fake_driver import STREAM, _map, libc

TYPES = {0: np.float32, 1: np.float16, 2: np.int8, 3: np.int32, 7: ml_dtypes.bfloat16}
BUILD, RUNTIME, CEIL_DIV = 1, 2, 8
GUARD = 2**38  # bytes without memory on each side of a buffer


class Dims(ctypes.Structure):
    """Also DimsExprs: here an expression is its value."""

    _fields_ = ("count", c_int32), ("lengths", c_int64 * 8)


class Described(ctypes.Structure):
    _fields_ = ("dims", Dims), ("type", c_int32), ("format", c_int32), ("scale", c_float)


class Ranged(ctypes.Structure):
    _fields_ = ("described", Described), ("min", Dims), ("max", Dims), ("usual", Dims)


def _virtual(instance, slot, result, *arguments):
    """`slot` counts from the first function that follows IVersionedInterface's four."""
    table = ctypes.cast(instance, POINTER(POINTER(c_void_p)))[0]
    return CFUNCTYPE(result, *[c_void_p] * (1 + len(arguments)))(table[4 + slot])(instance, *arguments)


_constant = CFUNCTYPE(c_int64, c_void_p, c_int64)(lambda _, value: value)
_operation = CFUNCTYPE(c_int64, c_void_p, c_int32, c_int64, c_int64)(lambda _, op, a, b: -(-a // b) * (op == CEIL_DIV))
_table = (c_void_p * 4)(None, None, *(ctypes.cast(function, c_void_p) for function in (_constant, _operation)))
_implementation = c_void_p(ctypes.addressof(_table))
EXPRESSIONS = (c_void_p * 2)(None, ctypes.addressof(_implementation))


def at(address, shape, dtype):
    size = prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def guarded(shape, dtype, *, at_start=False):
    """An array of junk whose end, or else whose start, touches addresses that have no memory."""
    size = -(-prod(shape) * np.dtype(dtype).itemsize // 16) * 16
    pages, reserved = size + mmap.PAGESIZE - size % mmap.PAGESIZE, _map(0, 2 * GUARD + size, 0)
    first = _map(reserved + GUARD, pages, mmap.PROT_READ | mmap.PROT_WRITE)
    memory = (ctypes.c_char * size).from_address(first if at_start else first + pages - size)
    ctypes.memset(memory, 0xFF, size)
    weakref.finalize(memory, libc.munmap, reserved, 2 * GUARD + size)
    return np.frombuffer(memory, dtype, prod(shape)).reshape(shape)


class Plugin:
    """One that has been through an engine: made, serialised, made again, and attached to an execution context."""

    def __init__(self, creator):
        first = _virtual(creator, 0, c_void_p, None, _virtual(creator, 1, c_void_p), 0)
        self._build = _virtual(_virtual(first, 1, c_void_p), 0, c_void_p, BUILD)
        fields = _virtual(_virtual(first, 0, c_void_p, RUNTIME), 4, c_void_p)
        loaded = _virtual(creator, 0, c_void_p, None, fields, 1)
        attached = _virtual(_virtual(loaded, 0, c_void_p, RUNTIME), 3, c_void_p, None)
        self._runtime = _virtual(attached, 0, c_void_p, RUNTIME)

    def __call__(self, inputs, places=(), allocate=guarded):
        """Its outputs, or None if it fails. `places` may give the address of each."""
        count, dims = _virtual(self._build, 4, c_int32), [Dims(x.ndim, x.shape) for x in inputs]
        types, shapes = (c_int32 * count)(), (Dims * count)()
        assert _virtual(self._build, 1, c_int32, types, count, None, len(inputs)) == 0
        given = (Dims * len(dims))(*dims)
        assert _virtual(self._build, 2, c_int32, given, len(dims), None, 0, shapes, count, EXPRESSIONS) == 0
        outputs = [
            at(place, shape.lengths[: shape.count], TYPES[type])
            if place
            else allocate(shape.lengths[: shape.count], TYPES[type])
            for place, shape, type in zip(places or [None] * count, shapes, types, strict=True)
        ]
        ranges = (Ranged * len(dims))(*(Ranged(max=shape) for shape in dims))
        workspace = allocate([_virtual(self._build, 5, c_size_t, ranges, len(dims), None, count)], np.uint8)
        described = (Described * len(dims))(*map(Described, dims))
        sources, targets = ((c_void_p * len(side))(*(x.ctypes.data for x in side)) for side in (inputs, outputs))
        failed = _virtual(self._runtime, 2, c_int32, described, None, sources, targets, workspace.ctypes.data, STREAM)
        return None if failed else outputs


def plugins(library):
    """By name."""
    get_creators, count = ctypes.CDLL(library).getCreators, c_int32()
    get_creators.restype = POINTER(c_void_p)
    creators = get_creators(byref(count))[: count.value]
    return {_virtual(creator, 2, c_char_p).decode(): Plugin(creator) for creator in creators}


class Engine:
    """A bundle's graph, with the library for its plugin nodes and ONNX's reference implementation for the others."""

    def __init__(self, folder, library):
        model, self._addresses = onnx.load(folder / "model.onnx"), {}
        del model.functions[:]
        self._types = {
            value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in model.graph.input
        }
        operators = [self._operator(*item) for item in plugins(library).items()]
        model.opset_import.append(onnx.helper.make_opsetid("archc", 1))
        self._graph = ReferenceEvaluator(model, new_ops=operators)

    def __call__(self, shapes, addresses):
        self._addresses = addresses
        inputs = {name: at(addresses[name], shapes[name], dtype) for name, dtype in self._types.items()}
        with np.errstate(all="ignore"):
            outputs = self._graph.run(None, inputs)
        for name, array in zip(self._graph.output_names, outputs, strict=True):
            if array.ctypes.data != addresses[name]:
                at(addresses[name], array.shape, array.dtype)[...] = array

    def _operator(self, name, plugin):
        def run(node, *inputs, **attributes):
            state = {address for name, address in self._addresses.items() if name.startswith("layers.")}
            given = [x if x.ctypes.data in state else _copied(x) for x in inputs]
            return tuple(plugin(given, [self._addresses.get(name) for name in node.onnx_node.output]))

        return type(name, (OpRun,), {"op_domain": "archc", "_run": run})


def _copied(array):
    copy = guarded(array.shape, array.dtype)
    copy[...] = array
    return copy
