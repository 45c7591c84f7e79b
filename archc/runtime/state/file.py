"""A state as a safetensors file, which holds only the tokens seen.

Its metadata:

    archc_state_format  1
    bundle              The `checksum` of the bundle's manifest. Any other bundle refuses the file.
    xxh128              The XXH3-128 hash of `past`, and then of each row's tokens and tensors in the manifest's order.

Its tensors:

    past        int32 [rows]
    ROW.tokens  int32 [past], for each row that is not empty
    ROW.NAME    The entries in use of a cache or ring, [heads, entries, width], or a whole recurrent tensor.
                bfloat16 and float8 are stored as their bits, in unsigned integers.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from xxhash import xxh3_128

from archc.errors import ArchcError, describe
from archc.ir.onnx_types import numpy_dtype
from archc.runtime.state.memory import span_shape

if TYPE_CHECKING:
    from archc.runtime.model import Model
    from archc.runtime.state.rows import State

FORMAT = "1"
VERSION_KEY = "archc_state_format"


def save_state(state: "State", path: str) -> None:
    """The file appears whole or not at all."""
    tensors = {"past": np.array(state.past)}
    for row, past in enumerate(tensors["past"].tolist()):
        if past:
            tensors[f"{row}.tokens"] = state.tokens(row)
        for name, _, stop in state.memory.held(past):
            values = state.memory.read(name, row, slice(stop))
            tensors[f"{row}.{name}"] = values.view(_stored(values.dtype))
    metadata = {VERSION_KEY: FORMAT, "bundle": state.model.identity, "xxh128": _digest(tensors)}
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ArchcError(f"cannot save the state: {path} is not a file")
    try:
        with TemporaryDirectory(prefix=".state-", dir=target.parent) as folder:
            save_file(tensors, partial := Path(folder, "partial"), metadata)
            partial.chmod(0o600)  # it holds a conversation
            partial.replace(target)
    except (OSError, SafetensorError) as error:
        reason = (error.strerror or str(error)).lower() if isinstance(error, OSError) else error
        raise ArchcError(f"cannot save the state to {path}: {reason}") from None


def load_state(model: "Model", path: str) -> "State":
    if not Path(path).is_file():
        raise ArchcError(f"{path}: no such file")
    try:
        with safe_open(path, "numpy") as file:
            _check_origin(metadata := file.metadata() or {}, model, path)
            return _filled(model, file, metadata.get("xxh128"))
    except OSError as error:
        raise ArchcError(f"cannot read the state {path}: {describe(error)}") from None
    except (SafetensorError, ValueError, TypeError) as error:
        raise ArchcError(f"{path} is damaged, or is not a saved state: {error}") from None


def _check_origin(metadata: Mapping[str, str], model: "Model", path: str) -> None:
    if VERSION_KEY not in metadata:
        raise ArchcError(f"{path} is not a saved state; `state.save` writes one")
    if metadata[VERSION_KEY] != FORMAT:
        raise ArchcError(
            f"{path} has state format {metadata[VERSION_KEY]}, but this archc reads format {FORMAT}; use a newer archc"
        )
    if metadata.get("bundle") != model.identity:
        raise ArchcError(f"{path} was saved with another bundle, and means nothing to this one")


def _filled(model: "Model", file: Any, digest: str | None) -> "State":
    """Read the tensors one at a time, in the order in which they were hashed."""
    hasher = xxh3_128()

    def tensor(name: str, dtype: Any, shape: tuple[int, ...] | None) -> np.ndarray:
        values = file.get_tensor(name)
        if values.dtype != dtype or values.shape != (shape or (values.size,)):
            raise ValueError(f"`{name}` has the wrong shape or type")
        hasher.update(values)
        return values

    counts = tensor("past", np.int32, None).tolist()
    if not counts or not 0 <= min(counts) <= max(counts) <= model.max_context:
        raise ValueError("`past` is out of range")
    state = model.new_state(len(counts))
    for row, past in enumerate(counts):
        if past:
            state.assume(row, past, tensor(f"{row}.tokens", np.int32, (past,)))
        for name, _, stop in state.memory.held(past):
            declared = state.memory.tensors[name]
            dtype = numpy_dtype(declared.dtype)
            values = tensor(f"{row}.{name}", _stored(dtype), span_shape(declared, stop))
            state.memory.write(name, row, 0, values.view(dtype))
    if hasher.hexdigest() != digest:
        raise ValueError("its checksum is wrong")
    return state


def _digest(tensors: Mapping[str, np.ndarray]) -> str:
    hasher = xxh3_128()
    for values in tensors.values():
        hasher.update(values.data)
    return hasher.hexdigest()


def _stored(dtype: np.dtype) -> np.dtype:
    """NumPy has no bfloat16 or float8 of its own, so the file holds their bits."""
    return dtype if dtype in (np.float32, np.float16) else np.dtype(f"u{dtype.itemsize}")
