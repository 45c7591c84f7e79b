"""Made-up states for rows that start far into the context, so that a few tokens check the last positions.

Such a state is zeros, which take no memory, but for a few entries. Attention over so many zeros would give next to
nothing, whatever a kernel did. So some entries are *beacons*: a key that points along one token's queries, just long
enough to draw about half of their attention, with a large value. They stand where faults show: at the ends of a cache,
at the oldest position of a window, and just outside it. A wrong angle, index or mask then changes the block's whole
output, in any precision.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from archc.graph.eager import torch_dtype
from archc.ir.onnx_types import numpy_dtype
from archc.ir.signature import Signature
from archc.passes.cache_scales import state_of
from archc.plugins.attend import attend
from archc.plugins.attend.rules import oldest_seen
from archc.plugins.cache import append
from archc.plugins.cache.definition import narrowed
from archc.runtime.model import feed
from archc.runtime.runners.base import Memory, Runner
from archc.verification.reference.eager import Reference
from archc.verification.tracks import Track

RECENT = 16  # ordinary entries at the end of a cache or a window
SCATTERED = 128  # and anywhere in a cache, over all its heads; an indexer has to choose among them
HEADS = 4  # of those that share a key, how many a beacon points along
BRIGHTNESS = 4.0  # a beacon's value, over an ordinary one


@dataclass
class Beacons:
    """One row's entries [heads, width], by state and then by position. A compressed cache counts its own entries."""

    start: int
    entries: dict[str, dict[int, Tensor]] = field(default_factory=lambda: defaultdict(dict))

    def fill(self, runner: Runner, memory: Memory, row: int) -> None:
        for name, state in runner.signature.state.items():
            for index, entry in self.entries[name].items():
                if state.kind == "cache" or index >= self.start - state.shape[1]:
                    stored = (entry / state.scale).numpy().astype(numpy_dtype(state.dtype))
                    memory.write(name, row, index % state.shape[1], stored[:, None])


def make_up(reference: Reference, tracks: Sequence[Track], held: Signature, seed: int) -> None:
    """Give each track its beacons, which are exact in the types of the state `held`.

    They are made during one run of the reference, each just before it is read, since the queries of a layer depend
    on the beacons of those before it.
    """
    maker = _Maker([Beacons(track.start) for track in tracks], held, seed)
    runner = copy(reference)
    runner.before = maker.before
    starts = np.array([track.start for track in tracks], np.int32)
    runner.step(feed([track.tokens for track in tracks], starts, all_logits=False), runner.allocate(len(tracks)))
    for track, beacons in zip(tracks, maker.rows, strict=True):
        track.made_up = beacons


class _Maker:
    def __init__(self, rows: list[Beacons], held: Signature, seed: int) -> None:
        self.rows, self.held, self.random = rows, held, np.random.default_rng(seed)
        self._lit: set[str] = set()  # keys that have their beacons; a later layer that shares them leaves them be

    def before(self, node: Any, given: dict[str, Any]) -> None:
        for row, beacons in enumerate(self.rows):
            if node.target is append and (old := beacons.start // given["rate"]):
                anywhere = self.random.integers(old, size=SCATTERED // given["cache"].shape[1]).tolist()
                indices = {*range(max(old - RECENT, 0), old), *anywhere}
                self._scatter(node, given, "cache", row, sorted(indices), given["new"][row])
            elif node.target is attend:
                if self._unlit(node, "keys"):
                    self._light_cache(node, given, row)
                if self._unlit(node, "ring_keys"):
                    self._light_window(node, given, row)
        if node.target is attend:
            self._lit |= {_name(node, role) for role in ("keys", "ring_keys") if given[role] is not None}

    def _unlit(self, node: fx.Node, keys: str) -> bool:
        return node.kwargs[keys] is not None and _name(node, keys) not in self._lit

    def _light_cache(self, node: fx.Node, given: dict[str, Any], row: int) -> None:
        start, tokens = self.rows[row].start, given["q"].shape[1]
        old, end = start // given["rate"], (start + tokens) // given["rate"]
        if given["selection"] is not None:
            firsts = (given["selection"][row, :, 0] * given["block"]).tolist()
            places = [[at for at in chosen if 0 <= at < old] for chosen in firsts]
            places = [[int(self.random.choice(candidates))] if candidates else [] for candidates in places]
        else:
            anywhere = self.random.integers(old or 1, size=tokens).tolist()
            places = [[at] if old else [] for at in (old - 1, 0, *anywhere)][:tokens]
        rivals = given["keys"][row][:, [*self.rows[row].entries[_name(node, "keys")], *range(old, end)]]
        self._aim(node, given, "keys", row, places, rivals, seen=old)
        if given["values"] is not None and end > old:
            like = given["values"][row, :, old:end].transpose(0, 1) * BRIGHTNESS
            self._scatter(node, given, "values", row, [at for candidates in places for at in candidates], like)

    def _light_window(self, node: fx.Node, given: dict[str, Any], row: int) -> None:
        start, window = self.rows[row].start, given["window"]
        kept = range(max(start - window, 0), start)
        positions = range(start, start + given["q"].shape[1])
        oldest = [max(oldest_seen(at, window, given["chunked"]), 0) for at in positions]
        places = [[at for at in (edge - 1, edge) if at in kept] for edge in oldest]
        self._scatter(node, given, "ring_keys", row, kept[-RECENT:], given["new_keys"][row])
        recent = list(self.rows[row].entries[_name(node, "ring_keys")].values())
        rivals = torch.stack([*recent, *given["new_keys"][row]], 1)
        self._aim(node, given, "ring_keys", row, places, rivals, seen=len(kept))
        if given["ring_values"] is not None:
            like = given["new_values"][row]
            self._scatter(node, given, "ring_values", row, kept[-RECENT:], like)
            self._scatter(
                node, given, "ring_values", row, [at for candidates in places for at in candidates], like * BRIGHTNESS
            )

    def _aim(
        self,
        node: fx.Node,
        given: dict[str, Any],
        keys: str,
        row: int,
        places: list[list[int]],
        rivals: Tensor,
        seen: int,
    ) -> None:
        """Put keys at each token's `places` that score as much as `rivals` [key heads, n, width] and `seen` zeros."""
        q = (given["q"][row] * given["scale"]).unflatten(1, (len(rivals), -1))[:, :, :HEADS]
        scores = torch.einsum("tghw,gnw->tghn", q, rivals)
        wanted = scores.logsumexp(-1).logaddexp(torch.tensor(seen + 2.0).log())
        aimed = defaultdict(list)
        for token, indices in enumerate(places):
            for index in indices:
                aimed[index].append(token)
        for index, tokens in aimed.items():
            along = q[tokens].sum((0, 2))
            length = wanted[tokens].sum((0, 2)) / along.square().sum(-1).clamp_min(1e-6)
            self._put(node, given, keys, row, index, along * length[:, None])

    def _scatter(
        self, node: fx.Node, given: dict[str, Any], state: str, row: int, indices: Sequence[int], like: Tensor
    ) -> None:
        """Entries with the sizes of some of `like` [n, heads, width], and random signs."""
        for index in indices:
            signs = torch.from_numpy(self.random.choice(np.array([-1, 1], np.float32), like.shape[1:]))
            self._put(node, given, state, row, index, like[self.random.integers(len(like))] * signs)

    def _put(self, node: fx.Node, given: dict[str, Any], state: str, row: int, index: int, entry: Tensor) -> None:
        name = _name(node, state)
        if held := self.held.state.get(name):
            entry = narrowed(entry / held.scale, torch_dtype(held.dtype)).float() * held.scale
        given[state][row, :, index % given[state].shape[2]] = self.rows[row].entries[name][index] = entry


def _name(node: Any, argument: str) -> str:
    return str(state_of(node.kwargs[argument]).target)
