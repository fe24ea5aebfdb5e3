import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families


class Server:
    """A real `whisperjet serve` on loopback."""

    def __init__(self, process, log, key, grpc_port):
        self.process, self.key, self.grpc_port, self._log = process, key, grpc_port, log
        self.wait_for(lambda: process.poll() is not None or "Serving" in self.log(), seconds=900)
        assert process.poll() is None, self.log()
        self.port = int(re.search(r"http://127\.0\.0\.1:(\d+)", self.log())[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def log(self):
        return self._log.read_text()

    def metric(self, name, **labels):
        """The sum of the samples of whisperjet_<name> that have these labels."""
        with urllib.request.urlopen(urllib.request.Request(f"{self.url}/metrics", headers=self.headers)) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = [sample for family in families for sample in family.samples if sample.name == f"whisperjet_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.02)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _running(log, flags, key, grpc):
    grpc_port = _free_port() if grpc else None
    command = [sys.executable, "-m", "whisperjet", "serve", "-m", "tiny", "--device", "cpu", "--port", "0", *flags]
    command += ["--grpc-port", grpc_port] if grpc else []
    environment = {name: value for name, value in os.environ.items() if name != "WHISPERJET_API_KEY"}
    environment |= {"WHISPERJET_API_KEY": key} if key else {}
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
    try:
        yield Server(process, log, key, grpc_port)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    """`start_server(*flags, key=None, grpc=False)` gives a `Server` of tiny, which lasts until the run ends."""
    with ExitStack() as servers:

        def start(*flags, key=None, grpc=False):
            return servers.enter_context(_running(tmp_path_factory.mktemp("server") / "log", flags, key, grpc))

        yield start


@pytest.fixture(scope="session")
def server(start_server):
    """One with gRPC and the default limits, for any test that leaves it as it found it."""
    return start_server(grpc=True)
