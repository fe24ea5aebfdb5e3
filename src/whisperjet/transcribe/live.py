"""Live transcription as an iterator."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Self

import numpy as np

from whisperjet.audio.turns import Ended, Event, Pacing, Started, TurnCutter
from whisperjet.dims import SAMPLE_RATE
from whisperjet.results import Timings
from whisperjet.transcribe.listener import Lane, Listener, Update
from whisperjet.transcribe.plan import Plan

READ_AHEAD = 60 * SAMPLE_RATE
"""Samples that may wait while a window is decoded, so that a microphone's own small buffer never overflows."""


class Live:
    """An iterator of `Update`s. The audio is read from another thread, which starts with the iteration."""

    def __init__(
        self, lane: Lane, plan: Plan, blocks: Iterable[np.ndarray], pacing: Pacing, partials: bool, owner: object = None
    ) -> None:
        self._listener, self._cutter = Listener(lane, plan), TurnCutter(pacing, plan.options.vad)
        self._backlog = _Backlog()
        self._updates = _updates(self._listener, self._cutter, self._backlog, blocks, partials, owner)

    @property
    def language(self) -> str | None:
        """None until it is sure."""
        return self._listener.language

    @property
    def duration(self) -> float:
        """Seconds of audio so far."""
        return self._cutter.end / SAMPLE_RATE

    @property
    def timings(self) -> Timings:
        return self._listener.timings

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Update:
        return next(self._updates)

    def stop(self) -> None:
        """Reads no more. The iterator goes on to the last words already read. For any thread, or a signal handler."""
        self._backlog.end()

    def close(self) -> None:
        """Abandons what is left, as dropping the iterator does."""
        self._updates.close()


class _Backlog:
    """Blocks on their way from the reader's thread, and then its error if it had one."""

    def __init__(self) -> None:
        self.samples = 0
        self.error: BaseException | None = None
        self._blocks: deque[np.ndarray] = deque()
        self._changed, self._ended = threading.Condition(), False

    def fill(self, blocks: Iterable[np.ndarray]) -> None:
        try:
            for block in blocks:
                with self._changed:
                    self._changed.wait_for(lambda: self.samples < READ_AHEAD or self._ended)
                    if self._ended:
                        return
                    self._blocks.append(block)
                    self.samples += len(block)
                    self._changed.notify_all()
        except BaseException as error:
            self.error = error
        self.end()

    def take(self) -> np.ndarray | None:
        with self._changed:
            while not (self._blocks or self._ended):
                self._changed.wait(0.5)  # A signal handler on this thread may end it just before the wait.
            if not self._blocks:
                return None
            self.samples -= len(block := self._blocks.popleft())
            self._changed.notify_all()
            return block

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()


def _updates(
    listener: Listener, cutter: TurnCutter, backlog: _Backlog, blocks: Iterable[np.ndarray], partials: bool, _: object
) -> Generator[Update, None, None]:
    """Not a method, so that a dropped `Live` is in no cycle and closes at once. The last argument is kept alive."""
    threading.Thread(target=backlog.fill, args=[blocks], name="whisperjet-live", daemon=True).start()
    try:
        while (block := backlog.take()) is not None:
            yield from _finals(listener, cutter.push(block))
            if partials and not backlog.samples and (update := listener.partial(cutter)):
                yield update
        yield from _finals(listener, cutter.flush())
        if backlog.error:
            raise backlog.error
    finally:
        backlog.end()
        listener.cancel()


def _finals(listener: Listener, events: Iterable[Event]) -> Iterator[Update]:
    for event in events:
        if not isinstance(event, Started):
            yield listener.final(event.window if isinstance(event, Ended) else event)
