"""The web page's files, and what it needs to know of the server. It transcribes through the public API."""

from importlib.resources import files
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import JSONResponse

from whisperjet.checkpoint.languages import LANGUAGE_NAMES
from whisperjet.serve.service import Service
from whisperjet.transcribe.plan import Plan

_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def router(service: Service) -> APIRouter:
    routes, folder = APIRouter(), files(__package__) / "static"
    assets = {file.name: file.read_bytes() for file in folder.iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES}
    html = (folder / "index.html").read_text("utf-8").replace("$access", "open" if service.accepts(None) else "key")

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return Response(html, headers=_HEADERS, media_type="text/html")

    @routes.get("/static/{name}")
    async def asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        return Response(assets[name], headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])

    @routes.get("/page.json")
    async def abilities() -> Response:
        return JSONResponse(_abilities(service), headers=_HEADERS)

    return routes


def _abilities(service: Service) -> dict[str, Any]:
    checkpoint = service.model.checkpoint
    vocabulary = checkpoint.vocabulary
    codes = vocabulary.languages if vocabulary.multilingual else ["en"]
    return {
        "model": service.name,
        "languages": {code: LANGUAGE_NAMES.get(code, code).title() for code in codes},
        "language": Plan(checkpoint, service.defaults).language,  # None where it is detected
        "translates": vocabulary.multilingual and checkpoint.settings.translates,
        "upload_bytes": service.limits.upload_bytes,
    }
