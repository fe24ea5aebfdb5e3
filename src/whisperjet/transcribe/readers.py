"""The threads that read recordings ahead of the engine."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from whisperjet.cores import usable_cores
from whisperjet.dims import N_AUDIO_CTX
from whisperjet.engine.engine import Engine
from whisperjet.transcribe.plan import Plan
from whisperjet.transcribe.transcription import Transcription


def _room(engine: Engine) -> threading.Semaphore:
    """How many windows one request may have waiting. It bounds memory, and the wait of other requests."""
    capacity = engine.scheduler.capacity
    return threading.Semaphore(capacity.windows if engine.static else 3 + 4 * capacity.encode_positions // N_AUDIO_CTX)


def _reader_count(engine: Engine) -> int:
    return min(max(usable_cores() // (2 if engine.scheduler.capacity.concurrent else 4), 1), 8)


def start_one(engine: Engine, plan: Plan, audio: Any, owner: object) -> Transcription:
    transcription = Transcription(engine, plan, _room(engine), owner)
    threading.Thread(target=transcription.read, args=(audio,), name="whisperjet-reader", daemon=True).start()
    return transcription


class SharedReaders:
    """Reads any number of recordings at once, a thread for each, of which only a few compute at a time.

    They take short turns in order, so a long recording doesn't hold up a short one. A source must never block.
    """

    def __init__(self, engine: Engine, longest: float) -> None:
        self._engine, self._longest = engine, longest
        self._lock, self._free = threading.Lock(), _reader_count(engine)
        self._line: deque[threading.Event] = deque()
        self._starter = ThreadPoolExecutor(1, "whisperjet-starter")
        """Starting a thread waits for it to run, which on busy cores is too long for an event loop."""

    def start(
        self, plan: Plan, audio: Any, on_progress: Callable[[], object], on_read: Callable[[], object]
    ) -> Transcription:
        """`on_read` is called once `audio` is no longer in use."""
        transcription = Transcription(self._engine, plan, _room(self._engine), on_progress=on_progress)

        def read() -> None:
            transcription.read(audio, self._turn, self._longest)
            on_read()

        def launch() -> None:
            try:
                threading.Thread(target=read, name="whisperjet-reader", daemon=True).start()
            except RuntimeError:  # The system has no thread to spare, and nobody else will ever end this recording.
                read()

        self._starter.submit(launch)
        return transcription

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A semaphore won't do: the thread that releases one usually takes it straight back."""
        called = threading.Event()
        with self._lock:
            if self._free:
                self._free -= 1
                called.set()
            else:
                self._line.append(called)
        called.wait()
        try:
            with self._engine.scheduler.capacity.lend():
                yield
        finally:
            with self._lock:
                if self._line:
                    self._line.popleft().set()
                else:
                    self._free += 1


class Readers:
    """Takes recordings from an iterable no faster than the engine and the consumer use them."""

    def __init__(self, engine: Engine, plan: Plan, recordings: Iterable[Any], owner: object) -> None:
        self._engine, self._plan, self._owner, self._recordings = engine, plan, owner, iter(recordings)
        self._room, self._ahead = _room(engine), threading.Semaphore(4 * engine.scheduler.capacity.windows)
        self._started: SimpleQueue[Transcription | BaseException | None] = SimpleQueue()
        self._turn, self._state, self._stopped = threading.Lock(), threading.Lock(), False

    def __iter__(self) -> Iterator[Transcription]:
        count = _reader_count(self._engine)
        if self._plan.options.long_form == "sequential":
            count = 8  # each recording has one window in flight, so only several recordings make a batch
        for _ in range(count):
            threading.Thread(target=self._read, name="whisperjet-reader", daemon=True).start()
        current = None
        try:
            while isinstance(item := self._started.get(), Transcription):
                self._ahead.release()
                yield (current := item)
            current = None
            if item is not None:
                raise item
        finally:
            self._stop(current, count)

    def _stop(self, current: Transcription | None, count: int) -> None:
        with self._state:
            self._stopped = True
        self._ahead.release(count)
        if current:
            current.cancel()
        while not self._started.empty():
            if isinstance(item := self._started.get(), Transcription):
                item.cancel()

    def _read(self) -> None:
        while self._ahead.acquire():
            with self._turn:
                if (taken := self._take()) is None:
                    return
                transcription, audio = taken
                if not isinstance(audio, str | bytes | os.PathLike):
                    # The iterable may close this file or refill this array as soon as it is asked for the next.
                    transcription.read(audio)
                    continue
            transcription.read(audio)

    def _take(self) -> tuple[Transcription, Any] | None:
        if self._stopped:
            return None
        try:
            audio = next(self._recordings)
        except BaseException as error:
            self._started.put(None if isinstance(error, StopIteration) else error)
            self._stopped = True
            return None
        with self._state:
            if self._stopped:
                return None
            self._started.put(transcription := Transcription(self._engine, self._plan, self._room, self._owner))
        return transcription, audio
