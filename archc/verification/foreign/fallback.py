"""transformers as the reference, for a model that archc does not import."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from archc.ir.signature import CALL_INPUTS, IDS, Signature
from archc.ir.types import WANTED, Type
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.verification.foreign.host import EMBEDS, Held, RowMemory
from archc.verification.foreign.insides import TRACED, Inside, Mark, values_name
from archc.verification.judge.findings import LOGITS
from archc.verification.reference.oracle import Transformers
from archc.verification.report.report import Block
from archc.verification.tracks import Track


class Fallback(Runner, Inside):
    """It reads each row whole and unpadded, so it relies on neither transformers' caches nor its masks."""

    def __init__(self, transformers: Transformers) -> None:
        self.transformers, self.config = transformers, transformers.config.get_text_config()
        vocab = len(transformers.logits(np.zeros(1, int), [0])[0])
        self.signature = Signature(CALL_INPUTS, {LOGITS: Type((vocab,), WANTED)}, {}, {})
        self.marks = []

    def embed(self, ids: np.ndarray) -> Arrays:
        with torch.no_grad():
            return {EMBEDS: self.transformers.model.get_input_embeddings()(torch.tensor(ids)).numpy()}

    def expect(self, track: Track) -> None:
        """Fill in what the track's logits should be, and how narrowly each token's experts won."""
        with _Gaps(len(track.tokens)) as gaps:
            track.expected = self.transformers.logits(track.tokens, sorted(track.logits), **_positions(track))
        track.gaps = dict(enumerate(gaps.narrowest.tolist()))

    def allocate(self, batch: int) -> RowMemory:
        return RowMemory(batch)

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        """Of a single row."""
        assert isinstance(memory, RowMemory)
        held = (memory.rows.get(0) or Held.empty(1)).followed_by(inputs[IDS], np.ones_like(inputs[IDS], bool), 0)
        memory.rows[0], wanted = held, inputs["past"][0] + inputs["wanted"][0]
        return {LOGITS: self.transformers.forward(held.ids[0], wanted.tolist()).logits.float().numpy()}

    def trace(self, tracks: list[Track], lengths: Sequence[int]) -> list[Arrays]:
        return [self._trace(track, length) if length else {} for track, length in zip(tracks, lengths, strict=True)]

    @cached_property
    def _layers(self) -> list[tuple[str, nn.Module]]:
        """The modules of the list that is as long as the model is deep."""
        model, depth = self.transformers.model, getattr(self.config, "num_hidden_layers", None)
        lists = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.ModuleList)]
        stacks = [(name, part) for name, part in lists if len(part) == depth]
        if not stacks:
            return []
        name, stack = max(stacks, key=lambda named: sum(weight.numel() for weight in named[1].parameters()))
        return [(f"{name}.{index}", layer) for index, layer in enumerate(stack)]

    def _trace(self, track: Track, length: int) -> Arrays:
        residuals = _Residuals(length)
        with ExitStack() as hooks:
            for index, (path, layer) in enumerate(self._layers):
                hooks.enter_context(layer.register_forward_pre_hook(residuals.enter_layer, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(partial(residuals.leave_layer, index)))
                for name, part in layer.named_children():
                    ran = partial(residuals.ran, index, Block(name, f"{path}.{name}"))
                    hooks.enter_context(part.register_forward_hook(ran, with_kwargs=True))
            positions = {name: values[:, :length] for name, values in _positions(track).items()}
            outputs = self.transformers.forward(track.tokens[:length], [length - 1], use_cache=True, **positions)
        self.marks = self.marks or [*residuals.marks, Mark(LOGITS, len(self._layers), (Block("head", ""),))]
        trace = residuals.values | {LOGITS: outputs.logits[0].numpy()}
        for index, cache in enumerate(next((part.layers for part in outputs.values() if hasattr(part, "layers")), ())):
            if isinstance(values := getattr(cache, "values", None), Tensor) and values.ndim == 4:
                trace[values_name(index)] = values[0].transpose(0, 1).flatten(1)[-TRACED:].numpy()
        return trace


class _Residuals:
    """Hooks that find the residuals of one call. Within a layer, one is an input that none of its parts has given."""

    def __init__(self, tokens: int) -> None:
        self.tokens, self.marks, self.values = tokens, list[Mark](), dict[str, np.ndarray]()
        self._blocks: list[Block] = []  # with matrices, that have run since the last residual
        self._known: list[Tensor] = []

    def enter_layer(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._known = [_first_tensor([*args, *kwargs.values()])]
        if not self.marks:
            self._blocks = [Block("embedding", "")]
            self._mark(0, self._known[0])

    def ran(self, layer: int, block: Block, part: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        given = _first_tensor([*args, *kwargs.values()])
        fits = given.numel() == self._known[0].numel() and given.is_floating_point()
        if fits and self._blocks and not any(torch.equal(given.flatten(), known.flatten()) for known in self._known):
            self._mark(layer, given)
        self._known += [given, _first_tensor(output)]
        if any(weight.ndim > 1 for weight in part.parameters()):
            self._blocks.append(block)

    def leave_layer(self, layer: int, module: nn.Module, args: Any, output: Any) -> None:
        if self._blocks:
            self._mark(layer, _first_tensor(output))

    def _mark(self, layer: int, residual: Tensor) -> None:
        self.marks.append(mark := Mark(f"residual.{len(self.marks)}", layer, tuple(self._blocks)))
        self.values[mark.name], self._blocks = residual.reshape(self.tokens, -1)[-TRACED:].numpy().copy(), []


class _Gaps(TorchFunctionMode):
    """For each token, the least by which any top-k won, over the range of its scores."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.narrowest = torch.full((tokens,), torch.inf)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.topk, Tensor.topk) and args and args[0].shape[:-1] == result.values.shape[:-1]:
            scores, top = args[0].float().sort(descending=True).values, result.values.shape[-1]
            if 0 < top < scores.shape[-1] and scores[..., 0].numel() == len(self.narrowest):
                finite = scores.where(scores.isfinite(), scores[..., :1])
                gaps = (scores[..., top - 1] - scores[..., top]) / (finite.amax(-1) - finite.amin(-1))
                self.narrowest = self.narrowest.minimum(gaps.flatten().nan_to_num(torch.inf, torch.inf))
        return result


def _first_tensor(values: Any) -> Tensor:
    values = values if isinstance(values, tuple | list) else [values]
    return next((value for value in values if isinstance(value, Tensor)), torch.empty(0))


def _positions(track: Track) -> dict[str, Tensor]:
    """Without a mask, transformers would take a jump in positions for the start of another sequence."""
    if not track.case.skip:
        return {}
    places = torch.arange(len(track.tokens))[None]
    positions = places + track.case.skip * (places >= track.case.calls[0].lengths[0])
    return {"position_ids": positions, "attention_mask": torch.ones_like(positions)}
