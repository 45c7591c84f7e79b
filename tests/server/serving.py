"""Servers for tests, on a free port of loopback."""

import json
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import Thread
from urllib.parse import urlsplit

from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

from archc.server import listen
from archc.server.app import Limits, create_app
from tests.texts import user

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [user("hello")], "max_tokens": 4, "temperature": 0}


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": definition}}}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    def __init__(self, url, process=None, log=None, connections=None):
        self.port, self.process, self.log, self.connections = urlsplit(url).port, process, log, connections
        self.openai = OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key="key", max_retries=0, timeout=120)

    def send(self, path, body=None, **headers):
        """Returns the connection, without waiting for the response."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        """The status and the JSON of the response."""
        connection = self.send(path, body, **headers)
        response = connection.getresponse()
        result = response.status, json.loads(response.read())
        connection.close()
        return result

    def wait_for(self, running, waiting=0):
        until(lambda: self.ask("/health")[1] == {"status": "ok", "running": running, "waiting": waiting})

    def metrics(self):
        """Each sample's value, by its name and its labels' values."""
        with closing(self.send("/metrics", Authorization="Bearer key")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = [sample for family in families for sample in family.samples]
        return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


@contextmanager
def in_thread(model, rows=4, **limits):
    """In this process, so that a test can reach into the model."""
    app = create_app(model, model.new_session(rows=rows), Limits(**{"requests": 16, "body_bytes": 2**16} | limits))
    with listen.bind("127.0.0.1", 0) as listener:
        listener.listen()
        server = listen.server_for(app)
        (thread := Thread(target=server.run, args=[[listener]])).start()
        try:
            yield Server(listen.url_of(listener), connections=lambda: len(server.server_state.connections))
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def command(bundle, *flags):
    """`archc serve`, in a process that cannot import the compiler's dependencies."""
    code = (
        "import sys; sys.modules.update(torch=None, numba=None, transformers=None); import archc.cli; archc.cli.main()"
    )
    arguments = [sys.executable, "-c", code, "serve", bundle, "--port=0", "--threads=1", *flags]
    with (
        NamedTemporaryFile() as log,
        subprocess.Popen(arguments, stdout=log, stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            lines = []
            while not (line := process.stderr.readline()).startswith("serving"):
                assert line, lines
                lines.append(line)
            yield Server(line.split()[-1], process, Path(log.name))
            process.terminate()
            assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
        finally:
            process.kill()
