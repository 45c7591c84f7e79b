"""`archc.module`: the eager model as a torch.nn.Module."""

from collections.abc import Sequence
from functools import reduce
from keyword import iskeyword
from math import prod
from os import sysconf
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from archc.arguments import wrong
from archc.blocks.base import LARGEST
from archc.blocks.model import Model
from archc.compiler.subject import choose, context_for
from archc.errors import ArchcError, UnavailableError
from archc.graph.lower import lower, signature
from archc.graph.module import graph_module
from archc.ir.builder import Recorder
from archc.options import Options
from archc.sources import Name
from archc.weights.recipes import Original
from archc.weights.source import Source

IDS = "whole numbers of shape [batch, tokens], with rows of one length and at least one token"


class EagerModule(nn.Module):
    """A model whose `state_dict` has archc's own tensor names. It starts frozen, in float32 and on the CPU.

    `graph` is the lowered graph as a GraphModule. It is handed the weights at each call, so it sees whatever
    moves, casts, wraps or replaces them.
    """

    def __init__(self, spec: Model, source: Source, max_context: int | None = None) -> None:
        super().__init__()
        self.spec, self.max_context = spec, max_context
        options = Options(max_context=max_context or LARGEST)  # costs nothing: state is only as long as a call
        weights = spec.lower(Recorder(), options)[0].weights
        needed = 4 * sum(prod(weight.shape) for weight in weights)
        if needed > sysconf("SC_PHYS_PAGES") * sysconf("SC_PAGE_SIZE"):
            raise UnavailableError(
                f"the module needs {needed / 1e9:,.0f} GB, which is more memory than this machine has"
            )
        for weight in weights:
            tensor = Original(weight.name, weight.shape, weight.role, weight).whole(source).clone()
            owner, name = self._owner(weight.name)
            if weight.buffer or weight.role == "ids":
                owner.register_buffer(name, tensor)
            else:
                owner.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self._escaped = {
            weight.name: path for weight in weights if (path := ".".join(_attributes(weight.name))) != weight.name
        }
        self.register_state_dict_post_hook(_save_own_names)
        self.register_load_state_dict_pre_hook(_load_own_names)

        lowered = lower(spec, options)
        self.graph = graph_module(lowered, None, ["logits"])
        self._state = {name: (state.shape, state.kind) for name, state in signature(lowered).state.items()}
        self._paths: dict[str, list[str]] = {}  # of the tensor that each weight's node stands for
        for node in lowered.find_nodes(op="get_attr"):
            recipe = node.meta["recipe"]
            name = recipe.name if isinstance(recipe, Original) else node.name
            if not isinstance(recipe, Original):  # a constant of the architecture
                self.register_buffer(name, recipe.whole(source), persistent=False)
            self._paths[node.name] = _attributes(name)

    def forward(self, input_ids: Any) -> Tensor:
        """The logits [batch, tokens, vocab] of token ids [batch, tokens], from an empty state."""
        inputs: dict[str, Any] = {node: reduce(getattr, path, self) for node, path in self._paths.items()}
        table = inputs["embedding"]
        ids = _token_ids(input_ids).to(table.device)
        batch, tokens = ids.shape
        if self.max_context and tokens > self.max_context:
            notes = dict.fromkeys(note for block in self.spec.blocks() for note in block.notes(self.max_context))
            problem = f"{tokens:,} tokens are more than the module's `max_context` of {self.max_context:,}"
            raise ArchcError("\nnote: ".join([problem, *notes]))
        zero = table.new_zeros((), dtype=torch.promote_types(table.dtype, torch.float32))
        for name, (shape, kind) in self._state.items():
            inputs[name] = zero.expand(batch, *(shape if kind == "recurrent" else (shape[0], tokens, shape[2])))
        past = torch.zeros(batch, dtype=torch.int32, device=ids.device)
        wanted = torch.arange(tokens, device=ids.device).expand(batch, tokens)
        return self.graph(inputs | {"input_ids": ids, "lengths": past + tokens, "past": past, "wanted": wanted})[
            "logits"
        ]

    def _owner(self, path: str) -> tuple[nn.Module, str]:
        """The submodule that holds the tensor of this name, made if need be, and the tensor's name in it."""
        *scopes, name = _attributes(path)
        owner: nn.Module = self
        for scope in scopes:
            if not hasattr(owner, scope):
                owner.add_module(scope, nn.Module())
            owner = owner.get_submodule(scope)
        return owner, name


def _attributes(name: str) -> list[str]:
    """Mamba's weight `in` is the attribute `in_`, because torch.export writes attributes into Python code."""
    return [f"{part}_" if iskeyword(part) else part for part in name.split(".")]


def _save_own_names(module: EagerModule, tensors: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, path in module._escaped.items():
        if prefix + path in tensors:
            tensors[prefix + name] = tensors.pop(prefix + path)


def _load_own_names(module: EagerModule, tensors: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, path in module._escaped.items():
        if prefix + name in tensors:
            tensors[prefix + path] = tensors.pop(prefix + name)


def _token_ids(given: Any) -> Tensor:
    if isinstance(given, Tensor):
        ids = given
    elif isinstance(given, list | tuple) and given and all(isinstance(row, Tensor | np.ndarray) for row in given):
        return _token_ids([row.tolist() for row in given])
    else:
        try:
            ids = torch.tensor(given)
        except (TypeError, ValueError, RuntimeError):
            raise wrong("input_ids", IDS, given) from None
    if ids.ndim != 2 or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool or not ids.numel():
        raise wrong("input_ids", IDS, given)
    return ids.long()


def module(
    source: Name,
    *,
    weights: Name | None = None,
    adapter: Name | None = None,
    size: str | None = None,
    set: Sequence[str] = (),
    seed: int = 0,
    max_context: int | str | None = None,
) -> EagerModule:
    """The model that `archc.build` makes of the same arguments: without weights, the seeded miniature.

    It takes any length, unless `max_context` is given or a longer context would change the model, as LongRoPE's may.
    """
    subject = choose(source, set, weights, size, seed, adapter=adapter)
    unlimited = max_context is None and subject.model.unchanged_up_to() == LARGEST
    return EagerModule(subject.model, subject.source, None if unlimited else context_for(subject.model, max_context))
