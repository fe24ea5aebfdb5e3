"""`whisperjet serve`."""

import ipaddress
import math
import os
import re
import socket
import sys
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from whisperjet.cli.flags import Group
from whisperjet.cli.models import ModelFlags, check_before_download
from whisperjet.cli.terminal import Terminal
from whisperjet.errors import MissingExtraError, OptionError, WhisperjetError
from whisperjet.options import Options
from whisperjet.serve.limits import Limits

KEY_VARIABLE = "WHISPERJET_API_KEY"
_EXTRA_MODULES = ("fastapi", "prometheus_client", "python_multipart", "uvicorn", "websockets")


def _flag(help: str, default: Any = None, metavar: str | None = None) -> Any:
    return field(default=default, metadata={"help": help, "metavar": metavar})


@dataclass(frozen=True)
class Access:
    host: str = _flag("The address to listen on. 0.0.0.0 is every one.", "127.0.0.1", "ADDRESS")
    port: int = _flag("The port for HTTP and WebSocket. 0 picks a free one.", 8000, "PORT")
    grpc_port: int | None = _flag("Also speak Triton's gRPC protocol, on this port.", metavar="PORT")
    api_key: str | None = _flag(f"The key that clients must show. ${KEY_VARIABLE} keeps it out of ps.", metavar="KEY")
    api_key_file: Path | None = _flag("A file that holds the key.", metavar="FILE")  # noqa: RUF009
    allow_no_key: bool = _flag("Listen beyond loopback without a key.", False)
    allow_host: list[str] | None = _flag("A name that clients or a proxy reach the server by.", metavar="NAME")  # noqa: RUF009

    def __post_init__(self) -> None:
        if not 0 <= self.port < 65536 or not (self.grpc_port is None or 0 < self.grpc_port < 65536):
            raise OptionError("a port must be from 1 to 65535")
        if self.api_key is not None and self.api_key_file:
            raise OptionError("give --api-key or --api-key-file, not both")
        if self.key is None and not self.allow_no_key and not ipaddress.ip_address(self.address).is_loopback:
            choices = f"set ${KEY_VARIABLE} or --api-key-file, or pass --allow-no-key"
            raise OptionError(f"anyone who can reach {self.host} could use this server: {choices}")

    @cached_property
    def key(self) -> str | None:
        key = os.environ.get(KEY_VARIABLE) if self.api_key is None else self.api_key
        if self.api_key_file:
            try:
                key = self.api_key_file.read_text("utf-8-sig", errors="replace")
            except OSError as error:
                raise OptionError(f"{self.api_key_file}: {error.strerror}") from None
        if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
            raise OptionError("the API key must be printable ASCII, without spaces, and not empty")
        return key

    @cached_property
    def address(self) -> str:
        try:
            found = socket.getaddrinfo(self.host.strip("[]"), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise OptionError(f"--host {self.host!r} is not an address, or a name that resolves") from None
        return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def serve(
    *,
    access: Annotated[Access, Group("Access")],
    limits: Annotated[Limits, Group("Limits")],
    choice: ModelFlags,
    options: Annotated[Options, Group("Defaults for requests", omit=("task", "prefix", "ranges", "track"))],
    terminal: Terminal,
) -> None:
    """Serve OpenAI's audio API, live transcription and Triton's protocol."""
    if not all(map(find_spec, _EXTRA_MODULES + ("grpc", "tritonclient") * bool(access.grpc_port))):
        raise MissingExtraError("whisperjet serve", "serve")
    with _listen(access.address, access.port) as listener:
        _tune(listener, limits)
        if access.grpc_port:
            _listen(access.address, access.grpc_port).close()
        check_before_download(choice.model, options)

        from whisperjet.serve.runner import run
        from whisperjet.serve.service import Service

        with choice.load(terminal) as model:
            service = Service(model, _served_name(choice.model), limits, access.key, options)
            run(service, listener, access.grpc_port, access.allow_host or (), terminal)


def _listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise WhisperjetError(f"can't listen on port {port} of {address}: {os.strerror(error.errno or 0)}") from None


def _tune(listener: socket.socket, limits: Limits) -> None:
    """Connections inherit these."""
    # Without it, a reply's body waits some 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":
        # Uvicorn keeps a connection, and its reply, for as long as the client leaves that unread.
        milliseconds = min(math.ceil(1000 * limits.client_timeout), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def _served_name(model: str) -> str:
    """A size name or Hugging Face id as it was given, and only the last part of a path."""
    path = os.path.expanduser(model)
    return os.path.basename(os.path.abspath(path)) if os.path.exists(path) else model
