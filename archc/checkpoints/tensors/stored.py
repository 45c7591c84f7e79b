"""Reading rows of one stored tensor."""

from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from archc.checkpoints.tensors.shards import Entry
from archc.errors import ArchcError
from archc.ir.types import Shape

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
INTEGERS = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16}


def read_rows(
    entry: Entry, dtype: torch.dtype, width: int, start: int, stop: int, columns: range | None = None
) -> Tensor:
    """A copy of these rows. Nothing stays open or mapped, so memory holds only what the caller keeps."""
    size, columns = dtype.itemsize, columns or range(width)
    offset, rows = entry.start + start * width * size, stop - start
    out = torch.empty(rows, len(columns) * size, dtype=torch.uint8)
    try:
        with entry.path.open("rb") as file:
            if len(columns) < width:
                mapped = np.memmap(file, f"u{size}", "r", offset, (rows, width))
                out.numpy().view(mapped.dtype)[:] = mapped[:, columns.start : columns.stop : columns.step]
            else:
                file.seek(offset)
                if file.readinto(out.numpy().data) < out.numel():
                    raise ValueError("the file has been truncated")
    except (OSError, ValueError) as error:
        raise ArchcError(f"cannot read `{entry.name}` from {entry.path}: {error}") from None
    return out.view(dtype)


def some_columns(rows: Tensor, columns: range | None) -> Tensor:
    return rows[:, columns.start : columns.stop : columns.step] if columns else rows


@dataclass(frozen=True)
class Stored:
    """A tensor of floats or integers."""

    entry: Entry

    @property
    def shape(self) -> Shape:
        return self.entry.shape

    def rows(self, width: int, start: int, stop: int, columns: range | None = None) -> Tensor:
        """Rows of the tensor, seen as a matrix `width` wide."""
        return read_rows(self.entry, (FLOATS | INTEGERS)[self.entry.dtype], width, start, stop, columns)

    def flat(self) -> Tensor:
        return self.rows(prod(self.shape), 0, 1)[0]
