"""Clients that cost too much or keep the server waiting, on a tiny hybrid. They must not hold up the others."""

import json
import signal
import socket
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from queue import LifoQueue
from threading import Event

import pytest

import archc
from archc.server import budget, connections, trial
from archc.server.completions import complete
from archc.server.service import Service
from tests.server.serving import CHAT, COMPLETE, HELLO, command, in_thread, schema, until
from tests.texts import TEMPLATE, chatting, user

CUBE = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
# llguidance compares each of these patterns with every other, which takes minutes.
COSTLY = {"type": "object", "patternProperties": {f"^a{number}b\\p{{L}}{{20}}$": {} for number in range(2000)}}
WIDE = {"type": "object", "properties": {f"p{number}": {} for number in range(3000)}}
ENDLESS_TEMPLATE = (
    "{% for a in range(10**5) if messages[0].content == 'costly' %}{% for b in range(10**5) %}{{ nothing }}"
    "{% endfor %}{% endfor %}" + TEMPLATE
)
# Its response is far larger than the sockets' buffers.
VERBOSE = {"prompt": [5], "max_tokens": 600, "ignore_eos": True, "logprobs": 20, "stream": True}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return chatting(tmp_path_factory.mktemp("loaded"), max_context=4096)


@pytest.fixture(scope="module")
def model(bundle):
    return archc.load(bundle, threads=1)


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(connections, "TICK_SECONDS", 0.05)


@pytest.fixture
def compilers(monkeypatch):
    """The processes that this test starts to try grammars."""
    started, start = [], trial._Compiler.__init__
    monkeypatch.setattr(trial, "_idle", LifoQueue(4))
    monkeypatch.setattr(trial._Compiler, "__init__", lambda self: (start(self), started.append(self.process))[0])
    yield started
    trial._close_idle()


def start_sending(server, data):
    """A client with little room for what it has not read."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", server.port))
    client.sendall(data)
    return client


def post(body):
    data = json.dumps(body).encode()
    return f"POST {COMPLETE} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


def test_a_pattern_that_forces_a_long_text_is_followed_a_token_at_a_time(model):
    with in_thread(model) as server:
        status, body = server.ask(CHAT, HELLO | schema(CUBE))
    assert (status, body["choices"][0]["message"]["content"]) == (200, '"aaa')


def test_costly_schemas_hold_up_nobody_and_end_with_their_clients(model, compilers, monkeypatch):
    # Time spent on the prompt, as on a garbage collection, must not send a request to the slow lane untried.
    monkeypatch.setattr(budget, "QUICK", budget.Lane(threads=2, prompt_seconds=100, grammar_seconds=0.05))
    monkeypatch.setattr(budget, "SLOW", replace(budget.SLOW, grammar_seconds=600))
    with in_thread(model, body_bytes=2**20) as server:
        with ExitStack() as clients:
            for _ in range(4):
                clients.enter_context(closing(server.send(CHAT, HELLO | schema(COSTLY))))
            until(lambda: len(compilers) == 4 + budget.SLOW.threads)
            assert server.ask(CHAT, HELLO)[0] == server.ask(CHAT, HELLO | schema({"enum": [1, 2]}))[0] == 200
            server.wait_for(running=0, waiting=4)
        server.wait_for(running=0)
        until(lambda: all(process.poll() is not None for process in compilers[:6]))
    assert len(compilers) == 7  # the two that waited for the slow lane never began there


def test_a_schema_is_refused_once_its_time_is_spent(model, monkeypatch):
    monkeypatch.setattr(budget, "SLOW", replace(budget.SLOW, grammar_seconds=0.3))
    with in_thread(model, body_bytes=2**20) as server:
        status, body = server.ask(CHAT, HELLO | schema(COSTLY))
    assert (status, body["error"]["param"]) == (400, "response_format") and "0.3 seconds" in body["error"]["message"]


def test_a_wide_schema_is_compiled_in_the_slow_lane_if_it_fits_in_memory(model, compilers, monkeypatch):
    with in_thread(model, body_bytes=2**20) as server:
        with monkeypatch.context() as patch:
            patch.setattr(trial, "HEAP", 2**25)
            status, body = server.ask(CHAT, HELLO | schema(WIDE))
        assert status == 400 and "32 MiB of memory" in body["error"]["message"]
        assert server.ask(CHAT, HELLO | schema(WIDE))[0] == 200


def test_a_costly_rendering_is_refused_or_ends_with_its_client(model, monkeypatch):
    monkeypatch.setattr(model, "codec", model.codec.with_template(ENDLESS_TEMPLATE))
    costly = HELLO | {"messages": [user("costly")]}
    monkeypatch.setattr(budget, "SLOW", replace(budget.SLOW, prompt_seconds=0.3))
    with in_thread(model) as server:
        status, body = server.ask(CHAT, costly)
    assert status == 400 and "over 0.3 seconds to prepare" in body["error"]["message"]

    ended, run = Event(), budget.Budget.run
    monkeypatch.setattr(budget, "QUICK", replace(budget.QUICK, prompt_seconds=100))
    monkeypatch.setattr(budget.Budget, "run", lambda self: (run(self), ended.set())[0])
    with in_thread(model) as server:
        with closing(server.send(CHAT, costly)):
            server.wait_for(running=0, waiting=1)
        assert ended.wait(30)


def test_the_choices_of_a_request_share_its_logit_bias(model):
    body = {"prompt": [[1], [2]], "n": 2, "seed": 7, "logit_bias": dict.fromkeys(range(260), 1)}
    samplers = [job.sampler for job in complete(Service(model, 4), json.dumps(body).encode()).jobs]
    assert len({(id(sampler.settings.logit_bias), id(sampler.biases()[1])) for sampler in samplers}) == 1
    assert [sampler.settings.seed for sampler in samplers] == [7, 8, 7, 8]


def test_clients_that_stop_reading_are_counted_and_then_give_way(model, hurried, monkeypatch):
    monkeypatch.setattr(connections, "STALL_TICKS", 10**6)
    with in_thread(model, requests=2) as server, start_sending(server, post(VERBOSE)):
        until(lambda: server.metrics()["archc_requests_in_progress", "sending"] == 1)
        server.wait_for(running=0, waiting=1)
        with start_sending(server, post(VERBOSE)[:-1]):  # the server is now full
            until(lambda: server.metrics().get(("archc_requests_total", COMPLETE, "499")))
            assert server.ask(CHAT, HELLO)[0] == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_is_dropped_though_there_is_room(model, hurried, monkeypatch, stream):
    monkeypatch.setattr(connections, "STALL_TICKS", 5)
    with in_thread(model) as server, start_sending(server, post(VERBOSE | {"stream": stream})) as client:
        client.recv(1)
        until(lambda: not server.connections())


def test_a_client_that_pauses_gets_all_of_its_answer(model, hurried, monkeypatch):
    monkeypatch.setattr(connections, "STALL_TICKS", 10**6)
    with in_thread(model) as server, start_sending(server, post(VERBOSE)) as client:
        until(lambda: server.metrics()["archc_requests_in_progress", "sending"] == 1)
        Event().wait(2 * connections.HEADER_TICKS * connections.TICK_SECONDS)
        with client.makefile("rb") as response:
            assert response.read().count(b"data: ") == VERBOSE["max_tokens"] + 1


@pytest.mark.parametrize("data", [b"", b"POST /v1/comp", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /he"])
def test_half_a_header_is_not_waited_for(model, hurried, data):
    with in_thread(model) as server, start_sending(server, data) as client:
        until(server.connections)

        def is_dropped():
            with suppress(ConnectionError):
                client.send(data[-1:])  # a byte now and then buys no time
            return not server.connections()

        until(is_dropped)


def test_sigterm_does_not_wait_for_stalled_clients(bundle):
    with command(bundle) as server, ExitStack() as clients:
        for data in (post(VERBOSE), post(VERBOSE | {"stream": False}), post(VERBOSE)[:-1], b"POST /v1/comp"):
            clients.enter_context(start_sending(server, data))
        until(lambda: server.metrics()["archc_requests_in_progress", "sending"] == 1)
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(25)  # before the body's own limit, or the one for stalling
