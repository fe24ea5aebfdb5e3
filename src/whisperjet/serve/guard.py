"""Who may come in, over HTTP or WebSocket: the key, the page's origin, and the name that the server was reached by."""

import ipaddress
import re
from collections.abc import Collection
from urllib.parse import unquote

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from whisperjet.serve.refusals import Refusal
from whisperjet.serve.service import Service

_OPEN = re.compile(r"/|/health|/static/.*")
"""These need no key. The page has to load before it can ask for one."""
_KEY_PROTOCOL = "openai-insecure-api-key."
"""A browser can't set a WebSocket's headers, so OpenAI's clients offer the key as a subprotocol."""
_QUOTED_KEY_PROTOCOL = "whisperjet-key."
"""The page percent-encodes it, since a subprotocol can't hold characters such as / and =."""


class Guard:
    def __init__(self, app: ASGIApp, service: Service, hosts: Collection[str] = ()) -> None:
        self._app, self._service = app, service
        self._hosts = {host.lower() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (refusal := self._refusal(HTTPConnection(scope))) is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocket(scope, receive, send).send_denial_response(refusal)
        else:
            await refusal(scope, receive, send)

    def _refusal(self, connection: HTTPConnection) -> Refusal | None:
        host, origin = connection.headers.get("host", "").lower(), connection.headers.get("origin")
        if origin is not None and origin.lower().partition("://")[2] not in {host, *self._hosts} - {""}:
            return Refusal(403, "forbidden_origin", "pages from other origins may not use this server")
        if self._service.accepts(None) and not self._is_ours(host):
            return Refusal(403, "forbidden_host", "to reach this server by that name, start it with --allow-host NAME")
        if not _OPEN.fullmatch(connection.scope["path"]) and not self._service.accepts(_key_of(connection)):
            return Refusal(401, "invalid_api_key", "the API key is missing or wrong; send Authorization: Bearer KEY")
        return None

    def _is_ours(self, host: str) -> bool:
        """Any site can point its own name at this address, and its pages are then of the same origin.

        Where there is a key, that gains them nothing.
        """
        name = re.sub(r":\d*$", "", host)
        if name in ("", "localhost") or self._hosts & {name, host}:
            return True
        try:
            ipaddress.ip_address(name.strip("[]"))
        except ValueError:
            return False
        return True


def _key_of(connection: HTTPConnection) -> str | None:
    for name in connection.scope.get("subprotocols", ()):
        if name.startswith(_KEY_PROTOCOL):
            return str(name.removeprefix(_KEY_PROTOCOL))
        if name.startswith(_QUOTED_KEY_PROTOCOL):
            return unquote(name.removeprefix(_QUOTED_KEY_PROTOCOL))
    return connection.headers.get("authorization")
