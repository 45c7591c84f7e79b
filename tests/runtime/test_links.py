"""Messages between two ranks, which here are two gloo groups of one process."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from archc.runtime.distributed.groups import CONNECTING, FOREVER
from archc.runtime.distributed.links import FRAME, PACKED, Receiver, Sender
from archc.runtime.distributed.transfers import UNWRITTEN, Inbox, send


@pytest.fixture
def groups(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2, CONNECTING), range(2)))


def test_arrays_of_any_size_and_layout_arrive_whole_and_stay_so(groups):
    first, second = (SimpleNamespace(group=group, groups=SimpleNamespace(rank=group.rank())) for group in groups)
    sender, receiver = Sender(first, 1), Receiver(second, 0, ahead=False)
    random = np.random.default_rng(0)
    small = {"odd": np.arange(3, dtype=np.uint8), "turned": random.random((3, 5)).T, "none": np.zeros((2, 0), np.int32)}
    many = {str(index): random.integers(256, size=PACKED, dtype=np.uint8) for index in range(FRAME // PACKED + 1)}
    large = {"large": random.random((2, PACKED), np.float32)[:, ::2], "scalar": np.array(7)}
    sent = [({"do": "ünïcode", "turn": turn}, values) for turn, values in enumerate([small, many | large, {}, small])]
    with ThreadPoolExecutor(1) as thread:
        arriving = thread.submit(lambda: [receiver.receive() for _ in sent])
        for message in sent:
            sender.send(*message)
    for (request, values), (got_request, got) in zip(sent, arriving.result(), strict=True):
        assert got_request == request and got.keys() == values.keys()
        for name, array in values.items():
            np.testing.assert_array_equal(got[name], array, strict=True)
            assert got[name].flags.aligned and got[name].flags.writeable


def test_a_message_that_looks_like_none_still_arrives(groups):
    inbox = Inbox(groups[1], 0, 0, 64)
    inbox.post()
    (transfer,) = send(groups[0], [(torch.tensor([UNWRITTEN, 5], dtype=torch.int32), 1)], 0)
    assert inbox.wait(awake=True).view(np.int32)[:2].tolist() == [UNWRITTEN, 5]
    transfer.wait(FOREVER)
