"""Messages from one rank to another: plain JSON and named arrays. Nothing that crosses the network is unpickled."""

import json
from functools import cached_property
from math import prod
from queue import SimpleQueue
from struct import Struct
from typing import Any

import numpy as np
import torch

from archc.errors import LostRankError
from archc.runtime.distributed.groups import FOREVER, Group, Groups, own_gpu
from archc.runtime.distributed.transfers import Inbox, send
from archc.runtime.distributed.watch import Watch

Request = dict[str, Any]
Values = dict[str, Any]  # NumPy's arrays, or PyTorch's tensors on a GPU
Message = tuple[Request, Values]

# A message begins with its body: its size and its JSON's, that JSON, and the bytes of its small arrays.
SIZES = Struct("<QQ")
FRAME = 2**19  # bytes of a body that cross at once. The rest has to be asked for.
PACKED = 2**18  # bytes of an array, above which it travels by itself and is not copied
IN_BODY, APART, ON_GPU = range(3)  # how an array travels


class Network:
    """This rank's ends of its links."""

    def __init__(self, groups: Groups, watch: Watch) -> None:
        self.groups, self.watch = groups, watch
        self.group = groups.gloo("messages", range(groups.size))


class _Link:
    def __init__(self, network: Network, peer: int, ends: tuple[int, int]) -> None:
        self._network, self._peer, self._ends = network, peer, ends

    @cached_property
    def _nccl(self) -> Group:
        """NCCL runs a group's transfers in order, so two directions that shared one would wait for each other."""
        return self._network.groups.nccl(f"link/{self._ends[0]}/{self._ends[1]}", self._ends)


class Sender(_Link):
    def __init__(self, network: Network, peer: int) -> None:
        super().__init__(network, peer, (network.groups.rank, peer))
        self._under_way: list[Any] = []

    def send(self, request: Request, values: Values) -> None:
        """It returns while the message is under way, so the arrays must stay as they are."""
        forms, packed, apart, resident = [], [], [], []
        for name, x in values.items():
            if not isinstance(x, np.ndarray):
                forms.append((name, str(x.dtype).removeprefix("torch."), x.shape, ON_GPU))
                resident.append(x.contiguous())
            elif x.nbytes > PACKED:
                forms.append((name, x.dtype.str, x.shape, APART))
                apart.append(torch.from_numpy(np.require(x, requirements=("C", "W"))))
            else:
                forms.append((name, x.dtype.str, x.shape, IN_BODY))
                packed.append(x.tobytes())
        text = json.dumps([request, forms]).encode()
        size = SIZES.size + len(text) + sum(map(len, packed))
        body = torch.frombuffer(bytearray().join([SIZES.pack(size, len(text)), text, *packed]), dtype=torch.uint8)
        parts = [body, *apart] if size <= FRAME else [body[:FRAME], body[FRAME:], *apart]
        try:
            while self._under_way:
                self._under_way.pop().wait(FOREVER)
            self._under_way = send(self._network.group, [(part, self._peer) for part in parts], 0)
            for tensor in resident:
                self._nccl.send([tensor], 1, 0)  # it keeps the tensor until it has gone
        except RuntimeError:
            self._network.watch.blame(self._peer)


class Receiver(_Link):
    """With `ahead`, a thread takes each message as it comes, so that its sender never waits for this rank's work."""

    def __init__(self, network: Network, peer: int, *, ahead: bool) -> None:
        super().__init__(network, peer, (peer, network.groups.rank))
        self._arrived = SimpleQueue[Message | None]()
        self._ahead, self._inbox = ahead, Inbox(network.group, peer, 0, FRAME)
        if ahead:
            network.watch.start(self._fill)

    def receive(self) -> Message:
        if not self._ahead:
            return self._receive()
        if (message := self._arrived.get()) is None:
            self._arrived.put(None)
            self._network.watch.blame(self._peer)
        return message

    def _fill(self) -> None:
        try:
            while True:
                self._arrived.put(self._receive())
        except LostRankError:
            pass
        except Exception as error:
            self._network.watch.end(f"rank {self._ends[1]} failed to take a message: {error}")
        self._arrived.put(None)

    def _receive(self) -> Message:
        try:
            self._inbox.post()
            body = self._inbox.wait(awake=not self._ahead)
            size, text_size = SIZES.unpack_from(body.data)
            if size > FRAME:
                body = np.concatenate([body, *self._from_host([np.empty(size - FRAME, np.uint8)])])
            start, values = SIZES.size + text_size, Values()
            request, forms = json.loads(body[SIZES.size : start].tobytes())
            for name, dtype, shape, way in forms:
                if way == IN_BODY:
                    values[name] = np.frombuffer(body, dtype, prod(shape), start).reshape(shape).copy()
                    start += values[name].nbytes
            apart = {name: np.empty(shape, dtype) for name, dtype, shape, way in forms if way == APART}
            self._from_host(list(apart.values()))
            resident = {name: self._from_gpu(dtype, shape) for name, dtype, shape, way in forms if way == ON_GPU}
        except RuntimeError:
            self._network.watch.blame(self._peer)
        return request, values | apart | resident

    def _from_host(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        for transfer in [self._network.group.recv([torch.from_numpy(array)], self._peer, 0) for array in arrays]:
            transfer.wait(FOREVER)
        return arrays

    def _from_gpu(self, dtype: str, shape: list[int]) -> torch.Tensor:
        """On a stream of its own, so that the steps on the default one do not wait for it."""
        with torch.cuda.stream(self._stream):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=own_gpu())
            self._nccl.recv([tensor], 0, 0).wait()
        self._stream.synchronize()
        tensor.record_stream(torch.cuda.default_stream(own_gpu()))
        return tensor

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(own_gpu())
