"""The WebSocket at /v1/realtime. Each session has a thread, so that the event loop only moves messages."""

import asyncio
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.status import WS_1000_NORMAL_CLOSURE, WS_1001_GOING_AWAY, WS_1005_NO_STATUS_RCVD

from whisperjet.errors import BusyError, ShuttingDownError
from whisperjet.serve.realtime_session import Event, Session
from whisperjet.serve.refusals import FieldError, refusal_for, unknown_model
from whisperjet.serve.service import Service
from whisperjet.transcribe.writers import to_json

READ_AHEAD_BYTES = 32 * 10**6
"""Of messages that wait their turn. A ping behind unread audio goes unanswered, and its client soon hangs up."""


def router(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.websocket("/v1/realtime")
    async def realtime(socket: WebSocket) -> None:
        try:
            with service.admit("realtime", live=True):
                _check_query(socket, service)
                await _Connection(socket, service).run()
        except (FieldError, BusyError, ShuttingDownError) as error:
            await socket.send_denial_response(refusal_for(error))
        except (ConnectionError, TimeoutError):
            pass

    return routes


def _check_query(socket: WebSocket, service: Service) -> None:
    for name, value in socket.query_params.items():
        if name == "model" and not service.serves(value):
            raise unknown_model(value, service.name)
        if name != "model" and (name, value) != ("intent", "transcription"):
            raise FieldError(name[:100], "the address may hold only model and intent=transcription")


class _Connection:
    def __init__(self, socket: WebSocket, service: Service) -> None:
        self._socket, self._service = socket, service
        self._thread = ThreadPoolExecutor(1, "whisperjet-realtime")
        self._inbox = asyncio.Queue[str | None]()
        """None means shutdown."""
        self._waiting_bytes, self._handled = 0, asyncio.Event()

    async def run(self) -> None:
        session = await asyncio.to_thread(Session, self._service)
        await self._socket.accept("realtime" if "realtime" in self._socket.scope["subprotocols"] else None)
        talking = [asyncio.create_task(self._read()), asyncio.create_task(self._answer(session))]
        tasks = [*talking, asyncio.create_task(self._end_at_shutdown())]
        try:
            done, _ = await asyncio.wait(talking, return_when="FIRST_COMPLETED")
            for task in done:
                task.result()
        finally:
            session.cancel()
            self._thread.shutdown(wait=False)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            self._inbox.put_nowait(text := message.get("text") or "")
            self._waiting_bytes += sys.getsizeof(text)
            while self._waiting_bytes > READ_AHEAD_BYTES:
                self._handled.clear()
                await self._handled.wait()
        if message.get("code") not in (WS_1000_NORMAL_CLOSURE, WS_1001_GOING_AWAY, WS_1005_NO_STATUS_RCVD):
            raise ConnectionError

    async def _answer(self, session: Session) -> None:
        await self._send(session.greet())
        while (text := await self._inbox.get()) is not None:
            await self._send(session.handle(text))
            self._waiting_bytes -= sys.getsizeof(text)
            self._handled.set()
            self._inbox.task_done()
            if self._inbox.empty() and session.guessing:
                await self._send(session.guess())
        await self._send(session.shut_down())
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.close(WS_1001_GOING_AWAY)

    async def _end_at_shutdown(self) -> None:
        """What a client sent before the shutdown may still be in the socket's buffers."""
        await self._service.closing.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._inbox.join(), self._service.limits.client_timeout)
        self._inbox.put_nowait(None)

    async def _send(self, events: Iterator[Event]) -> None:
        loop, texts = asyncio.get_running_loop(), map(to_json, events)
        while text := await loop.run_in_executor(self._thread, next, texts, ""):
            try:
                await asyncio.wait_for(self._socket.send_text(text), self._service.limits.client_timeout)
            except (WebSocketDisconnect, RuntimeError) as error:  # Starlette's, once it has seen the socket close
                raise ConnectionError from error
