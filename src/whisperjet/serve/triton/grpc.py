"""Triton's gRPC service.

Every method is served as a stream of undecoded messages, which on the wire is the same as a single one. So a caller
can be turned away before its upload is read, and a large message is decoded off the event loop.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext as Context
from tritonclient.grpc import service_pb2

from whisperjet.errors import AudioError, BusyError, OptionError, ShuttingDownError, TooLargeError, WhisperjetError
from whisperjet.serve.service import Service
from whisperjet.serve.triton import messages
from whisperjet.serve.triton.inference import PROTOCOL, Inference
from whisperjet.serve.triton.mapping import MODELS, VERSION

MAX_MESSAGE_BYTES = 256 * 10**6
"""Unlike an upload, a message is held in memory."""

_METHODS = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_OPEN = ("ServerLive", "ServerReady")
"""These need no key, as probes have none."""
_CODES: dict[Any, grpc.StatusCode] = {
    messages.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    (OptionError, AudioError): grpc.StatusCode.INVALID_ARGUMENT,
    (BusyError, TooLargeError): grpc.StatusCode.RESOURCE_EXHAUSTED,
    ShuttingDownError: grpc.StatusCode.UNAVAILABLE,
}


async def start(service: Service, host: str, port: int) -> grpc.aio.Server:
    """Listens until the server's `stop`. Raises `OptionError` if the address can't be had."""
    options = {
        "grpc.so_reuseport": 0,  # or a second server on this port would silently take half of the clients
        "grpc.max_receive_message_length": min(service.limits.upload_bytes, MAX_MESSAGE_BYTES),
    }
    server = grpc.aio.server(handlers=[_Handler(service)], options=list(options.items()))
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise OptionError(f"can't listen for gRPC on {address}: it is in use, or not this machine's") from None
    await server.start()
    return server


class _Handler(grpc.GenericRpcHandler):
    def __init__(self, service: Service) -> None:
        self._service, self._inference = service, Inference(service)
        self._streams = 0
        questions: dict[str, Callable[[Any], Any]] = {
            "ServerMetadata": _server_metadata,
            "RepositoryIndex": _repository_index,
            "ModelReady": self._model_ready,
            "ModelMetadata": lambda asked: messages.model_metadata(_model_name(asked)),
            "ModelConfig": lambda asked: messages.model_config(_model_name(asked)),
            "ModelStatistics": lambda asked: self._inference.statistics.report(asked.name and _model_name(asked)),
        }
        self._methods: dict[str, Callable[[Context], Awaitable[None]]] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ModelInfer": self._infer,
            "ModelStreamInfer": self._stream_infer,
            **{name: partial(self._look_up, name, answer) for name, answer in questions.items()},
        }

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        name = details.method.removeprefix(f"/{_METHODS.full_name}/")
        key = dict(details.invocation_metadata).get("authorization")

        async def call(_: object, context: Context) -> None:
            if name not in _OPEN and not self._service.accepts(key):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send the metadata 'authorization: Bearer KEY'")
            if name not in self._methods:
                await context.abort(grpc.StatusCode.UNIMPLEMENTED, f"this server has only {', '.join(self._methods)}")
            try:
                await self._methods[name](context)
            except WhisperjetError as error:
                await context.abort(_code(error), str(error))
            except TimeoutError:
                await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the client stalled")

        return grpc.stream_stream_rpc_method_handler(call)

    async def _live(self, context: Context) -> None:
        await self._write(context, service_pb2.ServerLiveResponse(live=True))

    async def _ready(self, context: Context) -> None:
        await self._write(context, service_pb2.ServerReadyResponse(ready=not self._service.closing.is_set()))

    def _model_ready(self, asked: Any) -> Any:
        ready = messages.is_served(asked.name, asked.version) and not self._service.closing.is_set()
        return service_pb2.ModelReadyResponse(ready=ready)

    async def _look_up(self, name: str, answer: Callable[[Any], Any], context: Context) -> None:
        kind = getattr(service_pb2, _METHODS.methods_by_name[name].input_type.name)
        await self._write(context, answer(await _decode(kind, await self._read(context))))

    async def _infer(self, context: Context) -> None:
        with self._service.admit(PROTOCOL):
            request = await _decode(service_pb2.ModelInferRequest, await self._read(context))
            await self._write(context, await self._inference.answer(request))

    async def _stream_infer(self, context: Context) -> None:
        """Open streams are limited as requests are, since each reads a whole message before it asks for a place."""
        if self._streams >= (most := self._service.limits.max_requests):
            raise BusyError(f"the server is at its limit of {most} gRPC streams; try again shortly")
        self._streams += 1
        try:
            while request := await self._next_request(context):
                await self._answer_on_stream(request, context)
                del request  # or an idle stream would keep its last audio
        finally:
            self._streams -= 1

    async def _answer_on_stream(self, request: Any, context: Context) -> None:
        """As in Triton, a request's error is a reply, and the stream goes on."""

        async def send(reply: Any, final: bool = False, error: str = "") -> None:
            await self._write(context, messages.streamed(reply, final, error))

        try:
            with self._service.admit(PROTOCOL):
                await send(await self._inference.answer(request, send), True)
        except WhisperjetError as error:
            await send(service_pb2.ModelInferResponse(id=request.id), True, f"{_code(error).name}: {error}")

    async def _next_request(self, context: Context) -> Any:
        """None at the stream's end. A stream may be idle for any time, but it doesn't hold up a shutdown."""
        reading, closing = asyncio.ensure_future(context.read()), asyncio.ensure_future(self._service.closing.wait())
        try:
            await asyncio.wait([reading, closing], return_when=asyncio.FIRST_COMPLETED)
            if not reading.done():
                raise ShuttingDownError("the server is shutting down")
        finally:
            reading.cancel()
            closing.cancel()
        return (
            None if reading.result() is grpc.aio.EOF else await _decode(service_pb2.ModelInferRequest, reading.result())
        )

    async def _read(self, context: Context) -> bytes:
        async with asyncio.timeout(self._service.limits.client_timeout):
            message = await context.read()
        if message is grpc.aio.EOF:
            raise OptionError("the call has no request")
        return message

    async def _write(self, context: Context, reply: Any) -> None:
        async with asyncio.timeout(self._service.limits.client_timeout):
            await context.write(reply.SerializeToString())


async def _decode(kind: Any, encoded: bytes) -> Any:
    try:
        return await asyncio.to_thread(kind.FromString, encoded)
    except DecodeError:
        raise OptionError(f"the message is not a {kind.__name__}") from None


def _code(error: WhisperjetError) -> grpc.StatusCode:
    return next((code for kinds, code in _CODES.items() if isinstance(error, kinds)), grpc.StatusCode.INTERNAL)


def _model_name(asked: Any) -> str:
    messages.check_model(asked.name, asked.version)
    return asked.name


def _server_metadata(_: object) -> Any:
    extensions = ["model_configuration", "statistics"]
    return service_pb2.ServerMetadataResponse(name="whisperjet", version=version("whisperjet"), extensions=extensions)


def _repository_index(_: object) -> Any:
    models = [{"name": name, "version": VERSION, "state": "READY"} for name in MODELS]
    return service_pb2.RepositoryIndexResponse(models=models)
