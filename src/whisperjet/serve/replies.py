"""A transcript as OpenAI's API gives it, whole or as events. Both come from one writer, so they can't differ."""

import math
from collections.abc import Iterable
from typing import Any

from starlette.responses import Response

from whisperjet.checkpoint.languages import LANGUAGE_NAMES
from whisperjet.results import Result, Segment
from whisperjet.serve.orders import Order
from whisperjet.transcribe.transcription import Transcription
from whisperjet.transcribe.writers import Srt, Vtt, Writer, render, to_json

_FRAMES_PER_SECOND = 100


class _Prose(Writer):
    """`Result.text`, in pieces. Space at the end of one is held back until text follows it."""

    _held: str | None = None

    def add(self, segment: Segment) -> str:
        text = segment.text.lstrip() if self._held is None else self._held + segment.text
        piece = text.rstrip()
        if text:
            self._held = text[len(piece) :]
        return piece


class _Line(_Prose):
    def finish(self, result: Result) -> str:
        return "\n"


_WRITERS: dict[str, type[Writer]] = {"json": _Prose, "verbose_json": _Prose, "text": _Line, "srt": Srt, "vtt": Vtt}
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


def whole_reply(order: Order, result: Result) -> Response:
    headers = {"X-Content-Type-Options": "nosniff"} | ({"Whisperjet-Damage": result.damage} if result.damage else {})
    if order.format in _MEDIA_TYPES:
        writer = _WRITERS[order.format]()
        text = "".join([writer.header, *map(writer.add, result.segments), writer.finish(result)])
        return Response(text, headers=headers, media_type=_MEDIA_TYPES[order.format])
    usage = {"type": "duration", "seconds": math.ceil(result.duration)}
    body = {"text": result.text, **_details(order, result), "usage": usage}
    return Response(to_json(body), headers=headers, media_type="application/json")


class Events:
    """The server-sent events of one reply."""

    def __init__(self, order: Order) -> None:
        self._order, self._writer = order, _WRITERS[order.format]()
        self._pieces: list[str] = []

    def add(self, segment: Segment, transcription: Transcription) -> bytes:
        more = {}
        if self._order.format == "verbose_json":
            more = {"segment": _segment(len(self._pieces), segment), "duration": transcription.expected_duration}
        return self._delta(self._writer.add(segment), more)

    def finish(self, result: Result) -> bytes:
        last = self._delta(self._writer.finish(result), {})
        done = {"type": "transcript.text.done", "text": "".join(self._pieces), **_details(self._order, result)}
        return last + event(done) + b"data: [DONE]\n\n"

    def _delta(self, piece: str, more: dict[str, Any]) -> bytes:
        self._pieces.append(piece := piece if self._pieces else self._writer.header + piece)
        return event({"type": "transcript.text.delta", "delta": piece, **more}) if piece or more else b""


def event(payload: dict[str, Any]) -> bytes:
    return f"data: {to_json(payload)}\n".encode()


def render_all(result: Result, formats: Iterable[str]) -> dict[str, str]:
    return {format: render(result, format) for format in dict.fromkeys(formats)}


def _details(order: Order, result: Result) -> dict[str, Any]:
    details = _verbose(order, result) if order.format == "verbose_json" else {}
    if order.downloads:
        details["downloads"] = render_all(result, order.downloads)
    return details | ({"damage": result.damage} if result.damage else {})


def _verbose(order: Order, result: Result) -> dict[str, Any]:
    language = "en" if order.options.task == "translate" else result.language or ""
    verbose = {"task": order.options.task, "language": LANGUAGE_NAMES.get(language, language)}
    times: dict[str, Any] = {"duration": result.duration}
    if order.segments:
        times["segments"] = [_segment(index, segment) for index, segment in enumerate(result.segments)]
    if order.options.word_timestamps:
        times["words"] = [{"word": word.text.strip(), "start": word.start, "end": word.end} for word in result.words]
    return verbose | times


def _segment(index: int, segment: Segment) -> dict[str, Any]:
    words = [
        {"word": word.text, "start": word.start, "end": word.end, "probability": word.probability}
        for word in segment.words
    ]
    fields = {name: value for name, value in vars(segment).items() if name != "words"}
    return {"id": index, "seek": int(segment.start * _FRAMES_PER_SECOND), **fields} | (
        {"words": words} if words else {}
    )
