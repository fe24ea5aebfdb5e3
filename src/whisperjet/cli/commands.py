"""The commands. Their modules import NumPy and the engine only when they run, so help is instant."""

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

        typer.echo(f"whisperjet {version('whisperjet')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """A fast engine and toolkit for Whisper speech recognition."""
