"""One recording on its way through the engine."""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, ExitStack, nullcontext
from time import monotonic, thread_time
from typing import Any, TypeVar

from whisperjet.audio.decode import Block, Recording
from whisperjet.audio.windows import Window, cut_windows, select_ranges
from whisperjet.dims import SAMPLE_RATE
from whisperjet.engine.engine import Engine
from whisperjet.errors import AudioError, TooLargeError
from whisperjet.results import Result, Segment, Timings
from whisperjet.transcribe.fallback import Detection
from whisperjet.transcribe.language import is_sure
from whisperjet.transcribe.plan import Plan
from whisperjet.transcribe.sequential import Seeker
from whisperjet.transcribe.speech import Speech
from whisperjet.transcribe.window import Outcome, WindowTask

T = TypeVar("T")
PROMPT_RESET_TEMPERATURE = 0.5
TURN_SECONDS = 0.05
"""How long a reader keeps its core before it lets another have a turn."""

Lend = Callable[[], AbstractContextManager[None]]


class Transcription:
    """Iterate for the segments as they become ready, or ask for the `result()`. Leaving early cancels it."""

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        room: threading.Semaphore,
        owner: object = None,
        on_progress: Callable[[], object] = lambda: None,
    ) -> None:
        """`on_progress` is called, from any thread, whenever `poll` may have something new."""
        self.position = 0.0
        """Seconds of the recording whose segments have been handed out."""
        self.expected_duration: float | None = None
        self._engine, self._plan, self._room, self._owner = engine, plan, room, owner
        self._changed = threading.Condition()
        self._pending: deque[Future[Outcome]] = deque()
        self._reading, self._cancelled = True, False
        self._error: BaseException | None = None
        self._segments: list[Segment] = []
        self._settled: Detection | None = None
        self._first_heard: Detection | None = None
        self._timings, self._duration = Timings(), 0.0
        self._damage: str | None = None
        self._lend: Lend = nullcontext
        self._lent, self._turn_ends = ExitStack(), 0.0
        self._on_progress, self._longest = on_progress, math.inf

    def __iter__(self) -> Iterator[Segment]:
        given = 0
        try:
            while given < len(self._segments) or self._collect():
                ready = self._segments[given:]
                given += len(ready)
                yield from ready
        except BaseException:
            self.cancel()
            raise

    def poll(self) -> tuple[list[Segment], bool]:
        """Never waits: the segments since the last call, and whether `result` is ready."""
        given, ended = len(self._segments), False
        while not ended and self._collectable():
            ended = not self._collect()
        return self._segments[given:], ended

    def result(self) -> Result:
        deque(self, maxlen=0)
        detection = (self._settled or self._first_heard) if self._segments else None
        language = self._plan.language or (
            detection.language if detection and self._settled else self._commonest_language()
        )
        probabilities = detection.probabilities if detection else {}
        return Result(tuple(self._segments), language, self._duration, probabilities, self._damage, self._timings)

    def cancel(self) -> None:
        """Stops the work. Whoever is waiting for it gets `concurrent.futures.CancelledError`."""
        with self._changed:
            self._cancelled, pending = self._reading or bool(self._pending), list(self._pending)
            self._changed.notify_all()
        for future in pending:
            future.cancel()

    def read(self, audio: Any, lend: Lend | None = None, longest: float = math.inf) -> None:
        """Feeds the engine until the recording ends, or passes `longest` seconds.

        It runs on a reader's thread, which is inside `lend` while it computes.
        """
        options, started = self._plan.options, thread_time()
        # Reading a file object may well be waiting for a pipe.
        self._lend = lend or (nullcontext if hasattr(audio, "read") else self._engine.scheduler.capacity.lend)
        self._longest = longest
        self._take_turn()
        try:
            with self._lent, self._engine.reading(), Recording(audio, options.track) as recording:
                self.expected_duration = recording.expected_duration
                self._check_length(recording.expected_duration or 0.0)
                feed = self._feed_in_turn if options.long_form == "sequential" else self._feed_together
                blocks = self._until_cancelled(recording)
                for stretch in select_ranges(blocks, options.ranges) if options.ranges else [blocks]:
                    feed(stretch)
                if options.ranges and recording.duration <= options.ranges[0][0]:
                    raise AudioError(f"the ranges start after the recording ends, at {recording.duration:.1f} s")
                self._duration = max(recording.duration, (options.ranges and recording.expected_duration) or 0.0)
                self._damage = recording.damage
        except BaseException as error:
            self._error = error
        self._timings.audio = max(thread_time() - started - self._timings.features, 0.0)
        with self._changed:
            self._reading = False
            self._changed.notify_all()
        self._on_progress()

    def _check_length(self, seconds: float) -> None:
        if seconds > self._longest:
            raise TooLargeError(f"the recording is longer than the limit of {self._longest:g} s")

    def _take_turn(self) -> None:
        self._lent.close()
        self._lent.enter_context(self._lend())
        self._turn_ends = monotonic() + TURN_SECONDS

    def _idle(self, wait: Callable[[], T]) -> T:
        """Gives the reader's core back while it waits."""
        self._lent.close()
        try:
            return wait()
        finally:
            self._take_turn()

    def _until_cancelled(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            self._check_length(block.end / SAMPLE_RATE)
            if monotonic() > self._turn_ends:
                self._take_turn()
            self._engine.check_open()
            if self._cancelled:
                raise CancelledError
            yield block

    def _feed_together(self, blocks: Iterable[Block]) -> None:
        detected = None
        for window in cut_windows(blocks, self._plan.options.vad):
            if detected and not self._plan.options.multilingual:
                self._idle(detected.wait)
            _, detected = self._submit(window)

    def _feed_in_turn(self, blocks: Iterable[Block]) -> None:
        seeker, start, previous = Seeker(blocks, self._plan.options.vad), 0, list[int]()
        while found := seeker.window(start):
            window, last = found
            start = window.start + len(window.samples)
            if window.speech:
                outcome = self._idle(self._submit(window, previous, exhaustive=last)[0].result)
                start, tokens = outcome.end, [token for segment in outcome.segments for token in segment.tokens]
                shaky = any(segment.temperature > PROMPT_RESET_TEMPERATURE for segment in outcome.segments)
                previous = [] if shaky else (previous + tokens)[-self._plan.checkpoint.dims.n_text_ctx :]

    def _submit(
        self, window: Window, previous: Iterable[int] = (), exhaustive: bool = True
    ) -> tuple[Future[Outcome], threading.Event | None]:
        """Also returns, if this window detects its language, an event for when it has."""
        language = self._plan.language or (self._settled.language if self._settled else None)
        detected, once = threading.Event(), threading.Lock()

        def on_loaded() -> None:
            if once.acquire(blocking=False):
                self._room.release()

        def on_detected(detection: Detection) -> None:
            if is_sure(detection, Speech(window.speech, len(window.samples))) and not self._plan.options.multilingual:
                self._settled = detection
            detected.set()

        def on_done(_: object) -> None:
            on_loaded()
            detected.set()
            self._on_progress()

        task = WindowTask(
            self._plan,
            self._engine.runner,
            self._timings,
            language,
            tuple(previous),
            exhaustive,
            on_loaded,
            on_detected,
        )
        script = task.script(window)
        if not self._room.acquire(blocking=False):
            self._idle(self._room.acquire)
        try:
            with self._changed:
                if self._cancelled:
                    raise CancelledError
                self._pending.append(future := self._engine.submit(script, self._timings, flow=self._plan))
                self._changed.notify_all()
        except BaseException:
            on_loaded()
            raise
        future.add_done_callback(on_done)
        return future, None if language else detected

    def _collectable(self) -> bool:
        with self._changed:
            return self._cancelled or (self._pending[0].done() if self._pending else not self._reading)

    def _collect(self) -> bool:
        """Waits for the next window's segments. False if there are no more windows."""
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._cancelled or not self._reading)
            if self._cancelled:
                raise CancelledError
            if not self._pending:
                if self._error:
                    raise self._error
                self.position = self._duration
                return False
            future = self._pending[0]
        outcome = future.result()
        with self._changed:
            if self._pending and self._pending[0] is future:
                self._pending.popleft()
                self._segments += outcome.segments
                self._first_heard = self._first_heard or (outcome.detection if outcome.segments else None)
                self.position = outcome.end / SAMPLE_RATE
        return True

    def _commonest_language(self) -> str | None:
        seconds: Counter[str] = Counter()
        for segment in self._segments:
            seconds.update({segment.language: segment.end - segment.start})
        return max(seconds, key=seconds.__getitem__, default=None)
