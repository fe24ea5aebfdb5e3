"""`whisperjet live`."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.control import Control
from rich.segment import ControlType

from whisperjet.cli.flags import Group, changed
from whisperjet.cli.models import ModelFlags, check_before_download
from whisperjet.cli.terminal import Terminal
from whisperjet.cli.transcribe import LayoutFlags, chosen_formats
from whisperjet.errors import OptionError
from whisperjet.options import Options
from whisperjet.results import Result, Segment
from whisperjet.transcribe.subtitles import one_line
from whisperjet.transcribe.writers import WRITERS


def live(
    *,
    rate: Annotated[int | None, typer.Option(metavar="HZ", help="The sample rate of raw input: 16000.")] = None,
    channels: Annotated[int | None, typer.Option(metavar="COUNT", help="The channels of raw input: 1.")] = None,
    pause: Annotated[float, typer.Option(metavar="SECONDS", help="The silence that makes text final.")] = 0.5,
    format: Annotated[Literal[*WRITERS], typer.Option("--format", "-f", help="json is written at the end.")] = "txt",  # type: ignore[valid-type]
    choice: ModelFlags,
    options: Annotated[Options, Group("Transcription", omit=("ranges", "track", "long_form"))],
    layout: LayoutFlags,
    terminal: Terminal,
) -> None:
    """Transcribe WAV or raw 16-bit PCM from standard input, as it arrives."""
    from whisperjet.audio.raw import given_format
    from whisperjet.audio.turns import Pacing

    chosen_formats([format], None, layout)
    try:
        given_format(rate, channels), Pacing(pause)
    except OptionError as error:
        raise typer.BadParameter(str(error)) from None
    if sys.stdin is None or sys.stdin.isatty():
        raise typer.BadParameter("pipe audio in, as with: arecord -f S16_LE -r 16000 | whisperjet live")
    check_before_download(choice.model, options)
    # Unbuffered: Python can't exit cleanly while another thread is blocked in a buffered read.
    chunks = iter(lambda: os.read(sys.stdin.fileno(), 1 << 16), b"")
    writer, line, kept, heard = WRITERS[format](layout), _PartialLine(), list[Segment](), False
    with choice.load(terminal) as model:
        stream = model.live(chunks, rate, channels=channels, pause=pause, partials=line.visible, **changed(options))
        terminal.close()
        terminal.write(writer.header)
        try:
            with _on_interrupt(stream.stop):
                for update in stream:
                    line.show("" if update.final else update.text)
                    terminal.write("".join(map(writer.add, update.segments)))
                    kept += update.segments if format == "json" else ()
                    heard = heard or bool(update.segments)
        finally:
            line.show("")
            terminal.write(writer.finish(Result(tuple(kept), stream.language, stream.duration, timings=stream.timings)))
    if not stream.duration:
        terminal.fail("the input is empty")
    elif not heard:
        terminal.note("no speech was found; if there was some, check --rate and --channels")


class _PartialLine:
    """The end of the partial text, on one line of a terminal's standard error."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self.visible = self._console.is_interactive

    def show(self, text: str) -> None:
        if not self.visible:
            return
        text = one_line(text)
        while text and cell_len(text) >= self._console.width:
            text = text[1:]
        self._console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))
        self._console.out(text, style="dim", end="", highlight=False)


@contextmanager
def _on_interrupt(stop: Callable[[], None]) -> Iterator[None]:
    """The first signal lets the last words finish. A second one has its usual effect."""

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def on_signal(*_: object) -> None:
        restore()
        stop()

    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in usual:
        signal.signal(number, on_signal)
    try:
        yield
    finally:
        restore()
