"""The `whisperjet` command: how it starts and ends. Nothing slow is imported until Ctrl-C is in hand."""

import io
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

INTERRUPTED = 130


def __getattr__(name: str) -> Any:
    if name != "app":
        raise AttributeError(f"module 'whisperjet.cli' has no attribute {name!r}")
    from whisperjet.cli.commands import app

    return app


def main() -> None:
    interrupted = threading.Event()
    try:
        _watch_for_interrupts(interrupted)
        _prepare_streams()
        from whisperjet.cli.commands import app

        app(prog_name="whisperjet")
    except BaseException as ending:
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Nothing is left to clean up.
        # An extension module that is interrupted while it loads raises an error of its own.
        if interrupted.is_set():
            _leave_now(INTERRUPTED)
        if isinstance(ending, SystemExit) and ending.code and isinstance(ending.code, int):
            _leave_now(ending.code)
        raise


def _watch_for_interrupts(interrupted: threading.Event) -> None:
    def on_signal(*_: object) -> None:
        interrupted.set()
        raise KeyboardInterrupt

    def on_unraisable(report: Any) -> None:
        """Python drops an exception that is raised in a finaliser or a callback, so the signal is sent again."""
        if report.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            sys.__unraisablehook__(report)

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, on_signal)
        sys.unraisablehook = on_unraisable


def _prepare_streams() -> None:
    if sys.stderr is None:  # It is closed, and `print` would put messages among the results.
        sys.stderr = open(os.devnull, "w", errors="replace")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")


def _leave_now(status: int) -> NoReturn:
    """After an early end a reader's thread may be in native code or blocked on a pipe, where shutdown would abort."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
