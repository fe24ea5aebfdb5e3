"""What every protocol shares: the model, the key, the limits, admission and metrics.

Everything here is called on the event loop's thread, and nothing blocks it.
"""

import asyncio
import hmac
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from whisperjet.audio.decode import AudioSource
from whisperjet.errors import AudioError, BusyError, OptionError, ShuttingDownError, TooLargeError
from whisperjet.model import Model
from whisperjet.options import Options
from whisperjet.results import Result, Segment
from whisperjet.serve.limits import Limits
from whisperjet.serve.metrics import Metrics
from whisperjet.transcribe.plan import Plan
from whisperjet.transcribe.readers import SharedReaders
from whisperjet.transcribe.transcription import Transcription

_MOST = {"beam_size": 8, "best_of": 8, "patience": 2}
_LONGEST = {"temperature": 6, "ranges": 256, "suppress_tokens": 1024, "prefix": 8192}
_FEWEST_TOKENS = 32
"""With `_MOST` and `_LONGEST`, what a request may ask of a batch that others share. The server's own flags are free."""

_OUTCOMES: dict[Any, str] = {
    (asyncio.CancelledError, CancelledError, GeneratorExit, ConnectionError, TimeoutError): "cancelled",
    (OptionError, AudioError): "invalid",
    TooLargeError: "too_large",
}


class Job:
    """One recording in progress. `async for` gives its segments as they come, and `await job.result()` the whole."""

    def __init__(self, transcription: Transcription, progressed: asyncio.Event, metrics: Metrics) -> None:
        self.transcription = transcription
        """For its `position` and `expected_duration`."""
        self._progressed, self._metrics, self._ended = progressed, metrics, False

    async def __aiter__(self) -> AsyncIterator[Segment]:
        while not self._ended:
            await self._progressed.wait()
            self._progressed.clear()
            segments, self._ended = self.transcription.poll()
            if self._ended:
                self._metrics.audio_seconds.inc(self.transcription.position)
            for segment in segments:
                yield segment

    async def result(self) -> Result:
        """A damaged file is not an error here: the caller must pass `Result.damage` on."""
        async for _ in self:
            pass
        return self.transcription.result()


class Service:
    def __init__(
        self,
        model: Model,
        name: str,
        limits: Limits | None = None,
        api_key: str | None = None,
        defaults: Options | None = None,
    ) -> None:
        self.model, self.limits = model, limits or Limits()
        self.name = name
        """What clients call the model. It is never a path."""
        self.defaults = defaults or Options()
        self.metrics = Metrics(model.engine.scheduler)
        """Whoever transcribes other than through `stream` adds to its `audio_seconds`."""
        self.closing = asyncio.Event()
        """Set when shutdown begins. Health checks then fail, and a live stream should finish its text and end."""
        self._key = api_key
        self._readers = SharedReaders(model.engine, self.limits.max_duration)
        self._active: Counter[bool] = Counter()
        """By whether they are live."""
        self._left = asyncio.Event()

    def serves(self, name: str) -> bool:
        """Whether an OpenAI client means this model by `name`."""
        return name in ("whisper-1", self.name)

    def accepts(self, key: str | None) -> bool:
        """Whether a client that shows `key`, with or without `Bearer ` before it, may come in. In constant time."""
        if self._key is None:
            return True
        scheme, _, token = (key or "").partition(" ")
        shown = token.strip() if scheme.lower() == "bearer" else key or ""
        return hmac.compare_digest(shown.encode(errors="replace"), self._key.encode())

    def options(self, **overrides: Any) -> Options:
        """The server's defaults under a request's own options. Raises `OptionError`."""
        asked = Options.of({**vars(self._defaults_under(overrides)), **overrides})
        for name in overrides:
            value: Any = asked.temperatures if name == "temperature" else getattr(asked, name)
            if name in _MOST and value > (most := max(_MOST[name], getattr(self.defaults, name))):
                raise OptionError(f"{name} must be at most {most} on this server, not {value}")
            if name in _LONGEST and len(value or ()) > _LONGEST[name]:
                raise OptionError(f"{name} must have a length of at most {_LONGEST[name]} on this server")
        if (overrides.get("max_tokens") or _FEWEST_TOKENS) < _FEWEST_TOKENS:
            raise OptionError(f"max_tokens must be at least {_FEWEST_TOKENS} on this server")
        return asked

    @contextmanager
    def admit(self, protocol: str, live: bool = False) -> Iterator[None]:
        """Holds a place for one recording, or one `live` stream, or raises `BusyError` or `ShuttingDownError`.

        Shutdown waits for the block. Whatever exception leaves it is counted as the outcome, so turn errors into
        replies outside it. `protocol` is a label for the metrics: "http", "grpc" or "realtime".
        """
        self._check_room(protocol, live)
        outcome, started = "ok", perf_counter()
        self._active[live] += 1
        try:
            with self.metrics.active.labels(protocol).track_inprogress():
                yield
        except BaseException as error:
            outcome = next((name for kinds, name in _OUTCOMES.items() if isinstance(error, kinds)), "error")
            raise
        finally:
            self._active[live] -= 1
            self._left.set()
            self.metrics.requests.labels(protocol, outcome).inc()
            if outcome == "ok" and not live:
                self.metrics.latency.labels(protocol).observe(perf_counter() - started)

    @asynccontextmanager
    async def stream(self, audio: AudioSource, options: Options) -> AsyncIterator[Job]:
        """Starts on a recording. Leaving the block, as by cancellation, stops the work and lets go of `audio`.

        `audio` is bytes, a file on disk or in memory, or a 16 kHz array. Never pass a client's string: it is a path.
        """
        plan = await asyncio.to_thread(Plan, self.model.checkpoint, options)
        loop, progressed, read = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        transcription = self._readers.start(plan, audio, partial(_set, loop, progressed), partial(_set, loop, read))
        try:
            yield Job(transcription, progressed, self.metrics)
        finally:
            transcription.cancel()
            await read.wait()

    async def drain(self) -> None:
        """Admits nothing more, and returns once all that was admitted has ended."""
        self.closing.set()
        while self._active.total():
            self._left.clear()
            await self._left.wait()

    def _check_room(self, protocol: str, live: bool) -> None:
        if self.closing.is_set():
            self.metrics.requests.labels(protocol, "shutting_down").inc()
            raise ShuttingDownError("the server is shutting down")
        most, what = (self.limits.max_streams, "live streams") if live else (self.limits.max_requests, "requests")
        if self._active[live] >= most:
            self.metrics.requests.labels(protocol, "busy").inc()
            raise BusyError(f"the server is at its limit of {most} {what}; try again shortly")

    def _defaults_under(self, overrides: dict[str, Any]) -> Options:
        """A default gives way where it would contradict the request."""
        defaults = self.defaults
        if overrides.get("language") or overrides.get("multilingual"):
            defaults = replace(defaults, language=None, multilingual=False)
        if overrides.keys() & {"temperature", "beam_size", "best_of"}:
            defaults = replace(defaults, beam_size=1, best_of=1, patience=1.0, length_penalty=None)
        return defaults


def _set(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # the loop has closed, after a forced shutdown
        loop.call_soon_threadsafe(event.set)
