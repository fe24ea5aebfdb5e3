"""OpenAI's realtime transcription protocol: from a client's events to the server's. It blocks, and knows no socket."""

import base64
import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from whisperjet.audio.raw import RawDecoder
from whisperjet.audio.turns import Ended, Started, TurnCutter
from whisperjet.audio.turns import Event as TurnEvent
from whisperjet.audio.windows import Window
from whisperjet.dims import SAMPLE_RATE
from whisperjet.errors import ShuttingDownError, TooLargeError
from whisperjet.results import Result, Segment
from whisperjet.serve.realtime_settings import Settings
from whisperjet.serve.refusals import FieldError, refusal_for
from whisperjet.serve.replies import render_all
from whisperjet.serve.service import Service
from whisperjet.transcribe.listener import Listener
from whisperjet.transcribe.plan import Plan

Event = dict[str, Any]
_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_MOST_COMMAS = 1000
"""In one event. Base64 has none, and millions of JSON values would hold up every thread while they are read."""


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


@dataclass
class _Item:
    """The audio between two commits. Its deltas are final text, so none is ever taken back."""

    start: int
    id: str = field(default_factory=lambda: _new_id("item"))
    transcript: str = ""
    segments: list[Segment] = field(default_factory=list)
    """Kept only for downloads."""
    error: Exception | None = None


class Session:
    """For one thread at a time, except for `cancel`."""

    def __init__(self, service: Service) -> None:
        self._service, self._id, self._settings = service, _new_id("sess"), Settings()
        self._listener = self._new_listener(self._settings)
        self._decoder = RawDecoder(self._settings.raw_format())
        self._cutter = TurnCutter(self._settings.pacing(), self._listener.plan.options.vad)
        self._item = _Item(0)
        self._previous_id: str | None = None
        self._segments: list[Segment] = []

    @property
    def guessing(self) -> bool:
        return self._settings.whisperjet.partials

    def greet(self) -> Iterator[Event]:
        yield self._describe("session.created")

    def handle(self, text: str) -> Iterator[Event]:
        """A bad event is answered with an error, and changes nothing."""
        event: Event = {}
        try:
            event = _parse(text)
            yield from self._handler(event.get("type"))(event)
        except CancelledError:
            raise
        except Exception as error:
            yield _error(error, event.get("event_id"))

    def guess(self) -> Iterator[Event]:
        if update := self._listener.partial(self._cutter):
            yield _event("whisperjet.partial", item_id=self._item.id, text=update.text)

    def shut_down(self) -> Iterator[Event]:
        yield from self._finish({}) if self._settings.whisperjet.downloads else self._commit_speech()
        yield _error(ShuttingDownError("the server is shutting down"))

    def cancel(self) -> None:
        self._listener.cancel()

    def _handler(self, kind: object) -> Callable[[Event], Iterator[Event]]:
        handlers = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": self._commit,
            "input_audio_buffer.clear": self._clear,
            "whisperjet.finish": self._finish,
        }
        if not isinstance(kind, str) or kind not in handlers:
            raise FieldError("type", f"in a transcription session, type must be one of {', '.join(handlers)}")
        return handlers[kind]

    def _update(self, event: Event) -> Iterator[Event]:
        settings = self._settings.updated(event.get("session"))
        format, listener = settings.raw_format(), self._new_listener(settings)
        if format != self._settings.raw_format():
            yield from self._hear(self._decoder.flush())
            self._decoder = RawDecoder(format)
        if listener.plan.options != self._listener.plan.options:
            self._listener.cancel()
            self._listener = listener
        self._settings, self._cutter.pacing = settings, settings.pacing()
        yield self._describe("session.updated")

    def _append(self, event: Event) -> Iterator[Event]:
        try:
            data = base64.b64decode(event["audio"], validate=True)
        except (KeyError, TypeError, ValueError):
            raise FieldError("audio", "audio must be base64 text") from None
        limit = self._service.limits.max_duration
        if self._settings.whisperjet.downloads and self._cutter.end > limit * SAMPLE_RATE:
            raise TooLargeError(f"a session with downloads may last {limit:g} s; finish it, and start another")
        yield from self._hear(self._decoder.push(data))

    def _commit(self, _: Event) -> Iterator[Event]:
        yield from self._hear(self._decoder.flush())
        if self._cutter.end == self._item.start:
            raise FieldError("audio", "there is no audio to commit", "input_audio_buffer_commit_empty")
        yield from self._flush(even_silence=True)

    def _clear(self, _: Event) -> Iterator[Event]:
        yield from self._hear(self._decoder.flush())
        self._cutter.clear()
        self._listener.drop_partial()
        self._item = _Item(self._cutter.end)
        yield _event("input_audio_buffer.cleared")

    def _finish(self, _: Event) -> Iterator[Event]:
        yield from self._commit_speech()
        result = Result(tuple(self._segments), self._listener.language, self._cutter.end / SAMPLE_RATE)
        downloads = render_all(result, self._settings.whisperjet.downloads)
        yield _event("whisperjet.finished", duration=result.duration, language=result.language, downloads=downloads)

    def _commit_speech(self) -> Iterator[Event]:
        """Unlike a client's commit, it makes no item of silence."""
        yield from self._hear(self._decoder.flush())
        yield from self._flush(even_silence=bool(self._item.transcript or self._item.error))

    def _hear(self, blocks: Iterable[np.ndarray]) -> Iterator[Event]:
        for block in blocks:
            self._service.metrics.audio_seconds.inc(len(block) / SAMPLE_RATE)
            yield from self._follow(self._cutter.push(block), committing=False)

    def _flush(self, even_silence: bool) -> Iterator[Event]:
        item = self._item
        yield from self._follow(self._cutter.flush(), committing=True)
        if self._item is item and even_silence:
            yield from self._close_item(Ended(self._cutter.end, None))

    def _follow(self, turns: Iterable[TurnEvent], committing: bool) -> Iterator[Event]:
        """Without turn detection, pauses still bring text, but only a commit ends the item."""
        detecting = self._settings.audio.input.turn_detection is not None
        for turn in turns:
            if isinstance(turn, Window):
                yield from self._transcribe(turn)
            elif isinstance(turn, Started):
                if detecting:
                    self._item.start = turn.start
                    yield self._buffer_event("speech_started", audio_start_ms=1000 * turn.start // SAMPLE_RATE)
            elif detecting:
                yield self._buffer_event("speech_stopped", audio_end_ms=1000 * turn.end // SAMPLE_RATE)
                yield from self._close_item(turn)
            else:
                yield from self._close_item(turn) if committing else self._transcribe(turn.window)

    def _close_item(self, turn: Ended) -> Iterator[Event]:
        item = self._item
        yield self._buffer_event("committed", previous_item_id=self._previous_id)
        yield self._item_event("added", None)
        yield from self._transcribe(turn.window)
        if item.error:
            yield self._text_event("failed", **refusal_for(item.error).payload)
        else:
            usage = {"type": "duration", "seconds": (turn.end - item.start) / SAMPLE_RATE}
            yield self._text_event("completed", transcript=item.transcript, usage=usage)
        yield self._item_event("done", item.transcript)
        self._segments += item.segments
        self._item, self._previous_id = _Item(turn.end), item.id

    def _transcribe(self, window: Window | None) -> Iterator[Event]:
        item, extras = self._item, self._settings.whisperjet
        try:
            update = self._listener.final(window)
        except CancelledError:
            raise
        except Exception as error:
            item.error = error
            return
        if delta := update.text if item.transcript else update.text.lstrip():
            item.transcript += delta
            item.segments += update.segments if extras.downloads else ()
            more = {"segments": [asdict(segment) for segment in update.segments]} if extras.segments else {}
            yield self._text_event("delta", delta=delta, **more)
        if extras.partials:
            yield _event("whisperjet.partial", item_id=item.id, text="")

    def _new_listener(self, settings: Settings) -> Listener:
        model = self._service.model
        return Listener(model.lane, Plan(model.checkpoint, settings.options(self._service)))

    def _describe(self, kind: str) -> Event:
        session = {"id": self._id, "object": "realtime.transcription_session"}
        return _event(kind, session=session | self._settings.describe(self._service.name))

    def _buffer_event(self, kind: str, **fields: Any) -> Event:
        return _event(f"input_audio_buffer.{kind}", item_id=self._item.id, **fields)

    def _text_event(self, kind: str, **fields: Any) -> Event:
        return _event(f"{_TRANSCRIPTION}.{kind}", item_id=self._item.id, content_index=0, **fields)

    def _item_event(self, kind: str, transcript: str | None) -> Event:
        item = {"id": self._item.id, "object": "realtime.item", "type": "message", "role": "user"}
        content = {"status": "completed", "content": [{"type": "input_audio", "transcript": transcript}]}
        return _event(f"conversation.item.{kind}", previous_item_id=self._previous_id, item=item | content)


def _error(error: Exception, event_id: object = None) -> Event:
    cause = {"event_id": event_id[:512] if isinstance(event_id, str) else None}
    return _event("error", error=refusal_for(error).payload["error"] | cause)


def _event(kind: str, **fields: Any) -> Event:
    return {"type": kind, "event_id": _new_id("event"), **fields}


def _parse(text: str) -> Event:
    if text.count(",") > _MOST_COMMAS:
        raise FieldError("type", f"an event may hold at most {_MOST_COMMAS} commas", "too_large")
    try:
        if isinstance(event := json.loads(text), dict):
            return event
    except (ValueError, RecursionError):
        pass
    raise FieldError("type", "an event must be a JSON object, in a text message", "invalid_json")
