"""Products with plain 16-bit matrices, which PyTorch's cuBLAS does faster than archc's kernel beyond a few rows.

float32 matrices stay with the kernel, since a process may have allowed cuBLAS to round them to tf32.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any

import torch
from torch import Tensor, fx

from archc.codegen.gpu.nodes import storage
from archc.graph.memory import torch_dtype
from archc.plugins.linear import linear
from archc.plugins.linear.gpu import VECTORS

_WORKSPACES = Lock()  # held while one is used or dropped


@dataclass(frozen=True)
class LibraryProduct:
    dtype: torch.dtype  # of the result

    @classmethod
    def of(cls, node: fx.Node) -> "LibraryProduct | None":
        if node.target is not linear:
            return None
        weight: Any = node.kwargs["weight"]
        plain = (
            weight.op == "get_attr"
            and len(weight.meta["type"].shape) == 2
            and storage(weight) in ("bfloat16", "float16")
        )
        return cls(torch_dtype(storage(node))) if plain else None

    def serves(self, x: Tensor) -> bool:
        return x.shape[0] * x.shape[1] > VECTORS

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        """x [batch, tokens, inputs] by weight [outputs, inputs], rounded as the kernel rounds them."""
        rows = x.flatten(0, 1).to(weight.dtype)
        with _WORKSPACES:
            if self.dtype == weight.dtype:
                result = torch.mm(rows, weight.T)
            else:
                result = torch.mm(rows, weight.T, out_dtype=torch.float32).to(self.dtype)
        return result.unflatten(0, x.shape[:2])


def keep_sums_in_float32() -> None:
    """By default, cuBLAS may add up the parts of a split product in 16 bits. The setting is the whole process's."""
    matmul = torch.backends.cuda.matmul
    matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = False


@contextmanager
def own_workspace() -> Iterator[None]:
    """Around a capture, so that the CUDA graph's cuBLAS workspace lies in its own memory and nothing else uses it.

    PyTorch keeps a workspace for each stream, which would otherwise be shared by graphs that come and go.
    """

    def drop() -> None:
        with _WORKSPACES:
            torch._C._cuda_clearCublasWorkspaces()

    drop()
    try:
        yield
    finally:
        drop()
