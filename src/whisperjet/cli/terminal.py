"""Results on standard output; messages and progress bars on standard error."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

from whisperjet.transcribe.subtitles import one_line

LOG_SECONDS = 30


class _Detail(TimeRemainingColumn):
    def render(self, task: Task) -> Text:
        return Text(str(task.fields["detail"])) if "detail" in task.fields else super().render(task)


class Terminal:
    """A `Progress`, for any thread. Bars are drawn only on a real terminal, and vanish when their work ends."""

    def __init__(self) -> None:
        self.failed = False
        console = Console(stderr=True)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            _Detail(table_column=Column(no_wrap=True)),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._drawing = console.is_interactive
        self._tasks: dict[str, TaskID] = {}
        self._lock = threading.RLock()
        self._logged = time.monotonic()

    def update(self, task: str, done: float, total: float | None) -> None:
        with self._lock:
            if total is not None and done >= total:
                self._end(task)
            elif task in self._tasks:
                self._bars.update(self._tasks[task], completed=done, total=total)
            elif self._drawing:
                self._tasks[task] = self._bars.add_task(one_line(task), completed=int(done), total=total)
                self._bars.start()

    def status(self, task: str, share: float, detail: object) -> None:
        """A bar with `detail` beside it or, where there is no terminal, a line for the log now and then."""
        with self._lock:
            self.update(task, share, 1)
            if task in self._tasks:
                self._bars.update(self._tasks[task], detail=detail)
            elif not self._drawing and time.monotonic() - self._logged >= LOG_SECONDS:
                self._logged = time.monotonic()
                self.note(f"{task}: {detail}")

    def note(self, message: str) -> None:
        """The work goes on if nobody is listening."""
        with self._clear_of_bars():
            try:
                print(one_line(message), file=sys.stderr, flush=True)
            except OSError:
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), sys.stderr.fileno())

    def fail(self, problem: object) -> None:
        """Says what went wrong. The command goes on, and will exit with status 1."""
        if isinstance(problem, OSError) and problem.filename and problem.strerror:
            problem = f"{problem.filename}: {problem.strerror}"
        self.failed = True
        self.note(f"error: {problem}")

    def write(self, text: str) -> None:
        if text:
            with self._clear_of_bars():
                print(text, end="", flush=True)

    def close(self) -> None:
        with self._lock:
            self._drawing = False
            for task in list(self._tasks):
                self._end(task)

    def _end(self, task: str) -> None:
        if task in self._tasks:
            if len(self._tasks) == 1:
                self._bars.stop()
            self._bars.remove_task(self._tasks.pop(task))

    @contextmanager
    def _clear_of_bars(self) -> Iterator[None]:
        with self._lock:
            if not self._tasks:
                yield
                return
            # With no bar visible, the display is a blank line with the cursor at its start.
            self._show(False)
            yield
            self._show(True)

    def _show(self, visible: bool) -> None:
        for task in self._tasks.values():
            self._bars.update(task, visible=visible)
        self._bars.refresh()
