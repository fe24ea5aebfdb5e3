"""The HTTP routes."""

import time
from collections.abc import Collection
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from whisperjet.serve import page, realtime
from whisperjet.serve.guard import Guard
from whisperjet.serve.recordings import Recordings
from whisperjet.serve.refusals import Refusal, refusal_for, unknown_model
from whisperjet.serve.service import Service


def make_app(service: Service, hosts: Collection[str] = ()) -> FastAPI:
    """`hosts` are the names that the server may be reached by, besides localhost and addresses."""
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _refuse_route})
    app.add_middleware(Guard, service=service, hosts=hosts)
    for path, task in (("transcriptions", "transcribe"), ("translations", "translate")):
        app.add_route(f"/v1/audio/{path}", Recordings(service, task), methods=["POST"])  # type: ignore[arg-type]
    app.include_router(realtime.router(service))
    app.include_router(page.router(service))
    app.include_router(_models(service))
    app.include_router(_monitoring(service))
    return app


def _models(service: Service) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def describe(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "whisperjet"}

    @router.get("/v1/models")
    async def models() -> Response:
        names = dict.fromkeys([service.name, "whisper-1"])
        return JSONResponse({"object": "list", "data": [describe(name) for name in names]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(describe(name)) if service.serves(name) else refusal_for(unknown_model(name, service.name))

    return router


def _monitoring(service: Service) -> APIRouter:
    router = APIRouter()

    @router.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if service.closing.is_set():
            return Refusal(503, "shutting_down", "the server is shutting down")
        return JSONResponse({"status": "ok"})

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    refusal = Refusal(error.status_code, HTTPStatus(error.status_code).name.lower(), message)
    refusal.headers.update(error.headers or {})
    return refusal
