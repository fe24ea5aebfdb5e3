"""The one thread that owns the device."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

from whisperjet.engine.jobs import Job, Script
from whisperjet.engine.runner import Runner
from whisperjet.engine.scheduler import Scheduler
from whisperjet.errors import WhisperjetError
from whisperjet.results import Timings

T = TypeVar("T")
READER_PATIENCE = 2.0
"""Seconds. A reader may be waiting on a pipe that never ends."""


class Engine:
    """Any thread may submit. Cancelling a future frees its window's cache within a step."""

    def __init__(self, runner: Runner, n_text_ctx: int, batch_size: int | None = None, static: bool = False) -> None:
        self.runner, self.static = runner, static
        self.scheduler = Scheduler(runner, n_text_ctx, batch_size, static)
        self._inbox: SimpleQueue[tuple[Job, bool] | None] = SimpleQueue()
        self._calls: deque[Job] = deque()
        self._lock, self._pid = threading.Condition(), os.getpid()
        self._closed, self._readers = False, 0
        self._thread = threading.Thread(target=self._serve, name="whisperjet-engine", daemon=True)
        self._thread.start()

    def submit(
        self, script: Script[T], timings: Timings | None = None, urgent: bool = False, flow: object = None
    ) -> Future[T]:
        return self._post(Job(script, timings or Timings(), urgent, flow or object()), exclusive=False)

    def call(self, function: Callable[[], T]) -> T:
        """Runs `function` on the engine's thread, between encodes."""

        def script() -> Script[T]:
            yield from ()
            return function()

        return self._post(Job(script(), Timings()), exclusive=True).result()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closed = True
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
            with self._lock:
                self._lock.wait_for(lambda: not self._readers, READER_PATIENCE)

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise WhisperjetError("this model was loaded before the process forked; load it in each process instead")
        if self._closed:
            raise WhisperjetError("this model is closed")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Closing waits for this, since a thread that is inside a decoder when Python exits aborts the process."""
        self.check_open()
        with self._lock:
            self._readers += 1
        try:
            yield
        finally:
            with self._lock:
                self._readers -= 1
                self._lock.notify_all()

    def _post(self, job: Job, exclusive: bool) -> Future[Any]:
        job.future.add_done_callback(self._notice)
        with self._lock:
            self.check_open()
            self._inbox.put((job, exclusive))
        return job.future

    def _notice(self, future: Future[Any]) -> None:
        if future.cancelled():
            self.scheduler.cancellations = True

    def _serve(self) -> None:
        while self._receive():
            try:
                while self._calls and not self.scheduler.encoding:
                    self.scheduler.add(self._calls.popleft())
                self.scheduler.tick()
            except Exception as error:  # a fault of ours must reach the callers, who would otherwise wait for ever
                self.scheduler.abandon(error)
        closed = WhisperjetError("this model was closed")
        self.scheduler.abandon(closed)
        for job in self._calls:
            job.settle(error=closed)
        self.runner.close()

    def _receive(self) -> bool:
        """Takes in what has arrived, waiting if there is nothing to do. False means that it is time to stop."""
        while not (self._inbox.empty() and (self.scheduler.busy or self._calls)):
            if (message := self._inbox.get()) is None:
                return False
            job, exclusive = message
            (self._calls.append if exclusive else self.scheduler.add)(job)
        return True
