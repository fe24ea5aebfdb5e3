"""A real `whisperjet serve` on loopback, and the lightest client for it."""

import http.client
import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from prometheus_client.parser import text_string_to_metric_families

PATH = "/v1/audio/transcriptions"
FORM = {"Content-Type": "multipart/form-data; boundary=edge-of-part"}


def form(audio: bytes, **fields: object) -> bytes:
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts.append(b'name="file"; filename="recording"\r\n\r\n' + audio)
    start = b"--edge-of-part\r\nContent-Disposition: form-data; "
    return b"".join(start + part + b"\r\n" for part in parts) + b"--edge-of-part--\r\n"


class Server:
    def __init__(self, pid: int, port: int) -> None:
        self.pid, self.port = pid, port

    def send(self, method: str, path: str, body: bytes | None, length: int | None = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        connection.request(method, path, body, FORM | ({"Content-Length": str(length)} if length else {}))
        return connection

    def ask(self, method: str, path: str, body: bytes | None = None, length: int | None = None) -> tuple[int, bytes]:
        with closing(self.send(method, path, body, length)) as connection, connection.getresponse() as reply:
            return reply.status, reply.read()

    def transcribe(self, body: bytes) -> str:
        return str(json.loads(self.ask("POST", PATH, body)[1])["text"])

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.ask("GET", "/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def running(model: str, *flags: str, environment: dict[str, str] | None = None) -> Iterator[Server]:
    command = [sys.executable, "-m", "whisperjet", "serve", "-m", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        log = process.stderr or iter(())
        try:
            for line in log:
                if found := re.search(r"http://127.0.0.1:(\d+)", line):
                    break
                sys.stderr.write(line)
            else:
                sys.exit("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=(log,), daemon=True).start()
            yield Server(process.pid, int(found[1]))
        finally:
            process.terminate()
            process.wait()
