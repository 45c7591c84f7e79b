"""The operator in standard ONNX."""

from archc.codegen.onnx.control import by_tokens
from archc.codegen.onnx.tensor import Tensor


def wkv7(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor, lengths: Tensor
) -> list[Tensor]:
    def step(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> list[Tensor]:
        new = w[..., None] * state + b[..., None] * (a[:, :, None] @ state) + k[..., None] * v[:, :, None]
        return [r[:, :, None] @ new, new]

    return by_tokens(step, lengths, (r, w, k, v, a, b), state)
