"""Ctrl-C while FFmpeg reads. PyAV drops a KeyboardInterrupt in its callbacks, and the recording would end there."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class _Woken(BaseException):
    """Ends a read that is waiting on a pipe."""


class InterruptGuard:
    def __init__(self) -> None:
        self._raised: BaseException | None = None
        self._waiting = False

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Whatever the signal's handler raises in this block is raised at its end."""
        usual = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(usual):
            yield
            return

        def hold(number: int, frame: FrameType | None) -> None:
            try:
                usual(number, frame)
            except BaseException as error:
                self._raised = error
                if self._waiting:
                    self._waiting = False
                    raise _Woken from None

        signal.signal(signal.SIGINT, hold)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) is hold:
                signal.signal(signal.SIGINT, usual)
            if self._raised:
                raise self._raised from None

    def read(self, read: Callable[[int], bytes], count: int) -> bytes:
        """After an interrupt there is no more to read, so that FFmpeg returns at once."""
        try:
            try:
                self._waiting = True
                return b"" if self._raised else read(count)
            finally:
                self._waiting = False
        except _Woken:
            return b""
