"""Messages from one rank to another: plain JSON and named arrays. Nothing that crosses the network is unpickled."""

import json
from functools import cached_property
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load, save

from archc.errors import LostRankError
from archc.runtime.distributed.groups import FOREVER, Group, Groups, own_gpu
from archc.runtime.distributed.watch import Watch

Request = dict[str, Any]
Values = dict[str, Any]  # NumPy's arrays, or PyTorch's tensors on a GPU
Message = tuple[Request, Values]

FRAME = 2048  # bytes that every message begins with. They hold its size, and the whole of a step of a few rows.
PACKED = 2**16  # bytes of an array, above which it travels by itself and is not copied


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
        packed, apart = {}, {}
        for name, value in values.items():
            if not isinstance(value, np.ndarray):
                apart[name] = value.contiguous()
            elif value.nbytes > PACKED:
                apart[name] = torch.from_numpy(np.require(value, requirements=("C", "W")))
            else:
                packed[name] = np.ascontiguousarray(value)
        forms = [(name, _dtype_name(x), x.shape, not isinstance(values[name], np.ndarray)) for name, x in apart.items()]
        body = save(packed | {"request": np.frombuffer(json.dumps([request, forms]).encode(), np.uint8)})
        content = torch.frombuffer(bytearray((len(body).to_bytes(8) + body).ljust(FRAME)), dtype=torch.uint8)
        parts = [content] if len(content) == FRAME else [content[:FRAME], content[FRAME:]]
        parts += [apart[name] for name, *_, on_gpu in forms if not on_gpu]
        try:
            while self._under_way:
                self._under_way.pop().wait(FOREVER)
            self._under_way = [self._network.group.send([part], self._peer, 0) for part in parts]
            for name in (name for name, *_, on_gpu in forms if on_gpu):
                self._nccl.send([apart[name]], 1, 0)  # it keeps the tensor until it has gone
        except RuntimeError:
            self._network.watch.blame(self._peer)


class Receiver(_Link):
    """With `ahead`, a thread takes each message as it comes, so that its sender never waits for this rank's work."""

    def __init__(self, network: Network, peer: int, *, ahead: bool) -> None:
        super().__init__(network, peer, (peer, network.groups.rank))
        self._arrived = SimpleQueue[Message | None]()
        self._ahead = ahead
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
            (frame,) = self._from_host([np.empty(FRAME, np.uint8)])
            content = frame.tobytes()
            if (end := 8 + int.from_bytes(content[:8])) > FRAME:
                content += self._from_host([np.empty(end - FRAME, np.uint8)])[0].tobytes()
            values: Values = load(content[8:end])
            request, forms = json.loads(values.pop("request").tobytes())
            on_host = {name: np.empty(shape, dtype) for name, dtype, shape, on_gpu in forms if not on_gpu}
            self._from_host(list(on_host.values()))
            resident = {name: self._from_gpu(dtype, shape) for name, dtype, shape, on_gpu in forms if on_gpu}
        except RuntimeError:
            self._network.watch.blame(self._peer)
        return request, values | on_host | resident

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


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
