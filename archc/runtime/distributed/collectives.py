"""The collectives of one stage's ranks: gloo's for values on the host, and NCCL's for those on a GPU."""

import ctypes
from functools import cached_property
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from archc.runtime.distributed.groups import FOREVER, Grid, Group, Groups, own_gpu
from archc.runtime.distributed.transfers import Inbox, send
from archc.runtime.distributed.watch import Watch
from archc.runtime.runners.exchange import ALL_REDUCE, Exchange, combine

FEW = 2**16  # floats that a rank sends to all the others together, up to which latency costs more than bandwidth
SWAP = 1  # the tag of those messages

_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class GroupExchange(Exchange):
    def __init__(self, groups: Groups, grid: Grid, watch: Watch) -> None:
        stage, lane = divmod(groups.rank, grid.lanes)
        super().__init__(lane, grid.lanes)
        self._groups, self._watch = groups, watch
        self._name, self._members = f"stage/{stage}", range(stage * grid.lanes, (stage + 1) * grid.lanes)
        self._gloo = groups.gloo(self._name, self._members)
        self._reducing, self._gathering = dist.AllreduceOptions(), dist.distributed_c10d.AllgatherOptions()
        self._reducing.timeout = self._gathering.timeout = FOREVER
        self._peers = [peer for peer in range(grid.lanes) if peer != lane]
        self._room = FEW // len(self._peers)
        self._inboxes = cycle([Inbox(self._gloo, peer, SWAP, 4 * self._room) for peer in self._peers] for _ in range(2))
        self._awaited = self._await_parts()

    @cached_property
    def _nccl(self) -> Group:
        return self._groups.nccl(f"{self._name}/nccl", self._members)

    def communicator(self) -> Any:
        return _capsule(self._nccl._comm_ptr(), None, None)

    def on_host(self, kind: int, x: np.ndarray, result: np.ndarray) -> None:
        if x.size > self._room:
            return self._run(self._gloo, kind, torch.from_numpy(x), torch.from_numpy(result))
        try:
            combine(kind, self._swap(x), result)
        except RuntimeError:
            self._watch.blame(None)

    def _swap(self, x: np.ndarray) -> list[np.ndarray]:
        """Every rank's `x`, by gloo's sends and receives, which are quicker than its all-reduce.

        That one hands over to a worker thread, and makes several round trips. Here the receives were posted during the
        last collective, so each part crosses once, and the rank that comes last does not wait at all.
        """
        own = torch.from_numpy(x)
        sends = send(self._gloo, [(own, peer) for peer in self._peers], SWAP)
        inboxes, self._awaited = self._awaited, self._await_parts()
        parts = [inbox.wait(awake=True).view(np.float32)[: x.size] for inbox in inboxes]
        for transfer in sends:
            transfer.wait(FOREVER)
        parts.insert(self.rank, x)
        return parts

    def _await_parts(self) -> list[Inbox]:
        for inbox in (inboxes := next(self._inboxes)):
            inbox.post()
        return inboxes

    def on_gpu(self, kind: int, x: int, result: int, count: int, stream: int) -> None:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream, own_gpu())):
            self._run(self._nccl, kind, _tensor_at(x, count), _tensor_at(result, self.result_size(kind, count)))

    def __call__(self, kind: int, x: Any, result: Any) -> None:
        if x.is_cuda:
            self._run(self._nccl, kind, x.view(-1), result.view(-1))
        else:
            super().__call__(kind, x, result)

    def _run(self, group: Group, kind: int, x: torch.Tensor, result: torch.Tensor) -> None:
        """On a GPU, `wait` only makes the current stream wait."""
        try:
            if kind == ALL_REDUCE:
                group.allreduce([result.copy_(x)], self._reducing).wait()
            else:
                group._allgather_base(result, x, self._gathering).wait()
        except RuntimeError:
            self._watch.blame(None)


def _tensor_at(address: int, count: int) -> torch.Tensor:
    interface = {"shape": (count,), "typestr": "<f4", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=own_gpu())
