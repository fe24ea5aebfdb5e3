"""`whisperjet transcribe`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from whisperjet.cli.flags import Group, changed
from whisperjet.cli.models import ModelFlags, check_before_download
from whisperjet.cli.terminal import Terminal
from whisperjet.errors import AudioError
from whisperjet.options import Options
from whisperjet.results import Result, Segment
from whisperjet.transcribe.subtitles import Layout, one_line
from whisperjet.transcribe.writers import WRITERS

TASK = "Transcribing"

Formats = Annotated[
    list[str] | None,
    typer.Option(
        "--format",
        "-f",
        metavar="|".join(WRITERS),
        help="By default txt. Repeat it, list several with commas, or say all.",
    ),
]
LayoutFlags = Annotated[Layout, Group("Subtitles")]


def transcribe(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT", help="Recordings, folders or manifests, by path or URL; - is standard input."),
    ] = None,
    *,
    sample: Annotated[bool, typer.Option("--sample", help="Transcribe the clip that ships with whisperjet.")] = False,
    format: Formats = None,
    output_dir: Annotated[
        str | None,
        typer.Option("--output-dir", "-o", metavar="DIR", help="Write DIR/<stem>.<format>, skipping what is done."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace transcripts that were edited, and other files in their way.")
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="local|auto|HOST:PORT", help="Run on Ray, with an engine per GPU or node.")
    ] = None,
    choice: ModelFlags,
    options: Annotated[Options, Group("Transcription")],
    layout: LayoutFlags,
    terminal: Terminal,
) -> None:
    """Transcribe recordings."""
    from whisperjet.audio.sample import SAMPLE_PATH

    names = [str(SAMPLE_PATH)] * sample + (inputs or [])
    if not names:
        raise typer.BadParameter("name a recording or a folder, or try --sample", param_hint="INPUT")
    if not output_dir and (overwrite or ray or output_dir == ""):
        raise typer.BadParameter("name a folder, which --ray and --overwrite need", param_hint="--output-dir")
    formats = chosen_formats(format, output_dir, layout)
    check_before_download(choice.model, options)
    if output_dir is None:
        _print_all(names, formats[0], choice, options, layout, terminal)
        return
    job = {"formats": formats, "layout": layout, "overwrite": overwrite, "ray": ray}
    _write_all(names, output_dir, job | choice.keywords | changed(options), terminal)


def chosen_formats(flags: list[str] | None, output_dir: Path | str | None, layout: Layout) -> list[str]:
    names = [name.strip().lower() for flag in flags or ["txt"] for name in flag.split(",")]
    for name in sorted(set(names) - {*WRITERS, "all"}):
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(WRITERS)}", param_hint="--format")
    formats = [format for format in WRITERS if format in names or "all" in names]
    if len(formats) > 1 and output_dir is None:
        raise typer.BadParameter("several formats need --output-dir", param_hint="--format")
    if changed(layout) and not {"srt", "vtt"} & set(formats):
        raise typer.BadParameter("the subtitle flags need srt or vtt", param_hint="--format")
    return formats


class Printer:
    """One recording's transcript, on standard output as it grows."""

    def __init__(self, name: str, format: str, layout: Layout, terminal: Terminal, titled: bool = False) -> None:
        self._writer, self._terminal = WRITERS[format](layout, name), terminal
        # Nothing is printed for a recording until it has proved readable.
        self._header = f"==> {one_line(name)} <==\n" if titled else self._writer.header

    def add(self, segment: Segment) -> None:
        self._print(self._writer.add(segment))

    def finish(self, result: Result) -> None:
        self._print(self._writer.finish(result))

    def _print(self, text: str) -> None:
        self._terminal.write(self._header + text)
        self._header = ""


def _print_all(
    names: list[str], format: str, choice: ModelFlags, options: Options, layout: Layout, terminal: Terminal
) -> None:
    from whisperjet.archive.locations import locate
    from whisperjet.archive.reading import damage_problem, share_done, transcribe_each
    from whisperjet.archive.sources import find_sources
    from whisperjet.archive.tally import Failure

    locations = [source.location for source in find_sources(list(map(locate, names)), terminal.fail)]
    if not locations:
        return
    if (several := len(locations) > 1) and format not in ("txt", "json"):
        raise typer.BadParameter(f"{format} for several recordings needs --output-dir", param_hint="--format")
    with choice.load(terminal) as model:
        for index, transcription in transcribe_each(model, enumerate(locations), changed(options)):
            location = locations[index]
            printer = Printer(str(location), format, layout, terminal, titled=several and format == "txt")
            terminal.update(TASK, index, len(locations) if several else None)
            try:
                for segment in transcription:
                    printer.add(segment)
                    known = several or transcription.expected_duration
                    terminal.update(TASK, index + share_done(transcription), len(locations) if known else None)
                printer.finish(result := transcription.result())
            except AudioError as error:
                terminal.fail(Failure.of(location, error))
                continue
            if problem := damage_problem(result.damage):
                terminal.fail(Failure.of(location, problem))
            elif not result.text:
                terminal.note(str(Failure.of(location, "no speech was found")))


def _write_all(names: list[str], folder: str, keywords: dict[str, Any], terminal: Terminal) -> None:
    from whisperjet.archive import Tally, transcribe_archive
    from whisperjet.archive.locations import locate
    from whisperjet.archive.store import REPORT

    said = 0

    def watch(tally: Tally) -> None:
        nonlocal said
        for failure in tally.failures[said:]:
            terminal.fail(failure)
        said = len(tally.failures)
        if tally.files:
            terminal.status(TASK, tally.share, tally)

    tally = transcribe_archive(names, folder, **keywords, progress=terminal, watch=watch)
    if tally.files > 1 or tally.skipped:
        terminal.note(f"{tally}" + (f"; see {locate(folder) / REPORT}" if tally.failures else ""))
