"""`/v1/audio/transcriptions` and `/v1/audio/translations`.

They are plain ASGI, because a request holds its place from before its body is read until its last byte is sent.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import IO, Any, cast

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from whisperjet.results import Result
from whisperjet.serve.orders import Order, read_order
from whisperjet.serve.refusals import DamagedError, Refusal, refusal_for
from whisperjet.serve.replies import Events, event, whole_reply
from whisperjet.serve.service import Service
from whisperjet.serve.uploads import NamedUpload, received_form

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class Recordings:
    def __init__(self, service: Service, task: str) -> None:
        self._service, self._task, self._door = service, task, asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(self._service, Request(scope, receive), send)
        try:
            with self._service.admit("http"):
                async with self._door:  # One starts in each turn of the loop, so a burst holds up nothing else.
                    await asyncio.sleep(0)
                await exchange.answer(self._task)
        except ConnectionError:
            pass
        except Exception as error:
            with suppress(TimeoutError):
                await exchange.refuse(refusal_for(error))


class _Exchange:
    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service, self._request, self._raw_send = service, request, send
        self._streaming = False

    async def answer(self, task: str) -> None:
        async with received_form(self._request, self._service.limits) as form:
            order = read_order(form, task, self._service)
            events = Events(order) if order.stream else None
            result = await self._while_connected(self._transcribe(order, events))
        if result.damage and not order.allow_damage:
            raise DamagedError(result.damage, result.text)
        # Hours of words take too long to write out on the event loop.
        if events:
            await self._emit(await asyncio.to_thread(events.finish, result), last=True)
        else:
            reply = await asyncio.to_thread(whole_reply, order, result)
            await reply(self._request.scope, self._request.receive, self._send)

    async def refuse(self, refusal: Refusal) -> None:
        if self._streaming:
            await self._emit(event(refusal.payload), last=True)
        else:
            await refusal(self._request.scope, self._request.receive, self._send)

    async def _transcribe(self, order: Order, events: Events | None) -> Result:
        async with self._service.stream(cast(IO[bytes], NamedUpload(order.upload)), order.options) as job:
            if events:
                async for segment in job:
                    await self._emit(events.add(segment, job.transcription))
            return await job.result()

    async def _while_connected(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Once the body has been read, all that can arrive is word that the client has left."""
        working, leaving = asyncio.create_task(work), asyncio.ensure_future(self._request.receive())
        leaving.add_done_callback(lambda _: working.cancel())
        try:
            return await working
        except asyncio.CancelledError:
            if leaving.done():
                raise ConnectionResetError from None
            raise
        finally:
            leaving.cancel()

    async def _emit(self, data: bytes, last: bool = False) -> None:
        """The status waits for the first event, so that a file that can't be read still gets its own."""
        if not self._streaming:
            self._streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _send(self, message: Message) -> None:
        async with asyncio.timeout(self._service.limits.client_timeout):
            await self._raw_send(message)
