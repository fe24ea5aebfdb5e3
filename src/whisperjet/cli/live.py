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

import whisperjet
from whisperjet.cli.flags import Group, changed
from whisperjet.cli.models import ModelFlags, check_before_download
from whisperjet.cli.terminal import Terminal
from whisperjet.cli.transcribe import LayoutFlags, chosen_formats
from whisperjet.errors import OptionError
from whisperjet.options import Options
from whisperjet.results import Result, Segment
from whisperjet.transcribe.subtitles import one_line
from whisperjet.transcribe.writers import WRITERS, Json, Writer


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
    line = _PartialLine()
    with choice.load(terminal) as model:
        stream = model.live(chunks, rate, channels=channels, pause=pause, partials=line.visible, **changed(options))
        terminal.close()
        with _on_interrupt(stream.stop):
            heard = _follow(stream, WRITERS[format](layout), line, terminal)
    if not stream.duration:
        terminal.fail("the input is empty")
    elif not heard:
        terminal.note("no speech was found; if there was some, check --rate and --channels")


def _follow(stream: "whisperjet.Live", writer: Writer, line: "_PartialLine", terminal: Terminal) -> bool:
    """Whether there was any text. The document is completed even if the input then fails, unless it gave no audio."""
    header, kept, heard = writer.header, list[Segment](), False
    try:
        for update in stream:
            line.show("" if update.final else update.text)
            if update.segments:
                terminal.write(header + "".join(map(writer.add, update.segments)))
                header, heard = "", True
                kept += update.segments if isinstance(writer, Json) else ()
    finally:
        line.show("")
        if stream.duration:
            result = Result(tuple(kept), stream.language, stream.duration, timings=stream.timings)
            terminal.write(header + writer.finish(result))
    return heard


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
