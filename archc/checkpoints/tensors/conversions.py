"""Checkpoints that another runtime has rewritten, whose tensors keep their names but change their meaning."""

from safetensors import safe_open

from archc.blocks.model import Model
from archc.checkpoints.families.family import Family
from archc.checkpoints.tensors.shards import Entry
from archc.checkpoints.tensors.stored import FLOATS, Stored
from archc.errors import ArchcError

MLX_PREFIX = "language_model.model."  # where Qwen's own files have `model.language_model.`


def refuse_shifted_norms(entries: dict[str, Entry], model: Model, family: Family) -> None:
    """mlx-lm adds 1 to the norms of most families whose weight w means 1 + w, and its config does not say so."""
    if model.norm_offset and family.mlx_shifts_norms and (sign := _sign_of_mlx(entries)):
        raise ArchcError(
            f"this checkpoint was converted for MLX: {sign}. That conversion adds 1 to the norms' weights, "
            "and archc does not undo it; build from the checkpoint that it was converted from"
        )


def _sign_of_mlx(entries: dict[str, Entry]) -> str | None:
    for path in dict.fromkeys(entry.path for entry in entries.values()):
        with safe_open(path, "numpy") as file:
            if (file.metadata() or {}).get("format") == "mlx":
                return f"the metadata of {path} says so"
    for name, entry in entries.items():
        if name.endswith("conv1d.weight") and len(entry.shape) == 3 and entry.shape[1] > entry.shape[2] == 1:
            return f"`{name}` has shape {list(entry.shape)}, with its taps in the middle"
    # Values alone prove nothing, since a norm may have learned any weights.
    norms = [
        entry for name, entry in entries.items() if name.startswith(MLX_PREFIX) and "input_layernorm.weight" in name
    ]
    if norms and all(norm.dtype in FLOATS and norm.size and Stored(norm).flat().float().mean() > 0.5 for norm in norms):
        return f"its names start with `{MLX_PREFIX}`, and every layer's norm is centred near 1"
    return None
