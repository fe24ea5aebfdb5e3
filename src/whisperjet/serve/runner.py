"""Listening, and stopping cleanly."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Collection, Iterator
from contextlib import AsyncExitStack, contextmanager

import uvicorn

from whisperjet.audio.sample import SAMPLE_PATH
from whisperjet.errors import WhisperjetError
from whisperjet.progress import Progress
from whisperjet.serve.app import make_app
from whisperjet.serve.service import Service

_LAST_BYTES_SECONDS = 5
"""How long replies that are already written get to leave."""
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so that none sends on one that is closing."""
_MESSAGE_BYTES = 21 << 20
"""OpenAI's realtime clients may send 15 MiB of audio at once, as base64."""


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's own handlers would cut WebSockets off at once, and know nothing of gRPC."""
        yield


def run(
    service: Service, listener: socket.socket, grpc_port: int | None, hosts: Collection[str], progress: Progress
) -> None:
    """Warms the model, then serves until SIGINT or SIGTERM. Connections that come sooner wait."""
    service.model.transcribe(SAMPLE_PATH, **vars(service.defaults))
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # It quotes a malformed body.
    config = uvicorn.Config(
        make_app(service, hosts),
        lifespan="off",
        log_level="warning",
        access_log=False,
        server_header=False,
        ws_max_size=_MESSAGE_BYTES,
        ws_ping_timeout=None,  # A pong waits behind any audio that has not been read yet.
        ws_per_message_deflate=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_BYTES_SECONDS,
    )
    config.load()
    gc.freeze()  # A full collection holds up every thread for as long as it takes to visit all that is loaded.
    asyncio.run(_serve(service, _Server(config), listener, grpc_port, progress))


async def _serve(
    service: Service, server: _Server, listener: socket.socket, grpc_port: int | None, progress: Progress
) -> None:
    host, port = listener.getsockname()[:2]
    shown, signals = f"[{host}]" if ":" in host else host, _signals()
    async with AsyncExitStack() as running:
        if grpc_port:
            from whisperjet.serve.triton.grpc import start

            running.push_async_callback((await start(service, host, grpc_port)).stop, _LAST_BYTES_SECONDS)
            progress.note(f"Triton's gRPC protocol is at {shown}:{grpc_port}")
        serving = asyncio.create_task(server.serve([listener]))
        running.push_async_callback(_stop, server, serving)
        progress.note(f"Serving {service.name} at http://{shown}:{port} on {service.model.description}")
        await signals.get()
        progress.note("Finishing accepted work; signal again to stop at once")
        await _drain(service, signals)


async def _drain(service: Service, signals: asyncio.Queue[None]) -> None:
    drained, impatient = asyncio.create_task(service.drain()), asyncio.create_task(signals.get())
    await asyncio.wait([drained, impatient], timeout=service.limits.shutdown_timeout, return_when="FIRST_COMPLETED")
    if not drained.done():
        raise WhisperjetError("stopped before the accepted work was finished")


async def _stop(server: _Server, serving: asyncio.Task[None]) -> None:
    """Whatever is still open is cut off."""
    if server.server_state.tasks:
        await asyncio.wait(server.server_state.tasks, timeout=0.5)
    for connection in list(server.server_state.connections) if server.server_state.tasks else ():
        connection.transport.abort()
    server.should_exit = True
    await serving


def _signals() -> asyncio.Queue[None]:
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[None]()

    def on_signal(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(signals.put_nowait, None)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    return signals
