"""Errors as OpenAI's API gives them."""

import logging
from typing import Any

from starlette.responses import Response

from whisperjet.errors import AudioError, BusyError, OptionError, ShuttingDownError, TooLargeError, WhisperjetError
from whisperjet.transcribe.writers import to_json

_KINDS: dict[type[Exception], tuple[int, str]] = {
    OptionError: (400, "invalid_value"),
    AudioError: (400, "invalid_audio"),
    TooLargeError: (413, "too_large"),
    BusyError: (429, "rate_limit_exceeded"),
    ShuttingDownError: (503, "shutting_down"),
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Connection": "close"},
}


class FieldError(OptionError):
    """A field of the request is at fault."""

    def __init__(self, param: str, message: str, code: str = "invalid_value", status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


class DamagedError(AudioError):
    """Only part of a recording could be read. The error carries that part's text."""

    def __init__(self, damage: str, text: str) -> None:
        super().__init__(f"{damage}; send allow_damage=true to accept the transcript of what can be read")
        self.text = text


class Refusal(Response):
    media_type = "application/json"

    def __init__(self, status: int, code: str, message: str, param: str | None = None, **more: Any) -> None:
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.payload = {"error": {"message": message, "type": kind, "param": param, "code": code, **more}}
        super().__init__(to_json(self.payload), status, _HEADERS.get(status))


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, FieldError):
        return Refusal(error.status, error.code, str(error), error.param)
    if isinstance(error, DamagedError):
        return Refusal(422, "damaged_audio", str(error), "file", text=error.text)
    if isinstance(error, TimeoutError):
        return Refusal(408, "timeout", "the client stalled, or was too slow")
    for kind, (status, code) in _KINDS.items():
        if isinstance(error, kind):
            return Refusal(status, code, str(error), "file" if kind in (AudioError, TooLargeError) else None)
    logging.getLogger("whisperjet").error("a request failed", exc_info=error)
    cause = str(error) if isinstance(error, WhisperjetError) else "the server failed; its log has the cause"
    return Refusal(500, "server_error", cause)


def unknown_model(name: str, served: str) -> FieldError:
    message = f"there is no model {name[:100]!r} here; ask for 'whisper-1' or {served!r}"
    return FieldError("model", message, "model_not_found", 404)
