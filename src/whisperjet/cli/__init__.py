"""The `whisperjet` command. Modules here import NumPy and the engine inside their commands, so help is instant."""

import io
import os
import sys
from contextlib import suppress
from typing import Annotated

import typer

from whisperjet.cli import bench, convert, evaluate, export, live, serve, stages, transcribe, verify
from whisperjet.cli.flags import register

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Its tables leave a few columns for each flag's help on a narrow terminal.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
register(app, "transcribe", transcribe.transcribe)
register(app, "live", live.live)
register(app, "serve", serve.serve)
register(app, "convert", convert.convert, allow_extra_args=True)
register(app, "verify", verify.verify)
register(app, "eval", evaluate.evaluate)
register(app, "export", export.export)
register(app, "bench", bench.bench)
register(app, "features", stages.features)
register(app, "encode", stages.encode)
register(app, "decode", stages.decode)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"whisperjet {version('whisperjet')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """A fast engine and toolkit for Whisper speech recognition."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="whisperjet")
    except SystemExit as ending:
        if ending.code and isinstance(ending.code, int):
            _leave_now(ending.code)
        raise


def _leave_now(status: int) -> None:
    """After an early end a reader's thread may be in native code or blocked on a pipe, where shutdown would abort."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
