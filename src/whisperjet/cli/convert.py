"""`whisperjet convert`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import whisperjet
from whisperjet.cli.flags import changed
from whisperjet.cli.inputs import audio_of, find_inputs
from whisperjet.cli.models import SourceFlags, check_before_download
from whisperjet.cli.terminal import Terminal
from whisperjet.options import Options


def convert(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A size name, Hugging Face id, checkpoint or adapter.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to make.")],
    *,
    precision: Annotated[
        Literal["float32", "float16", "int8", "int4"], typer.Option(help="How the weights are stored.")
    ] = "int8",
    calibrate: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="AUDIO...", help="Recordings or folders like yours, to tune folding, which speeds up short clips."
        ),
    ] = None,
    language: Annotated[str | None, typer.Option(help="Store a default language.")] = None,
    timestamps: Annotated[bool, typer.Option(help="Turn off for a fine-tune that was trained without them.")] = True,
    origin: SourceFlags,
    terminal: Terminal,
) -> None:
    """Convert a checkpoint, and check the result."""
    # An option takes one value, so the rest of `--calibrate A B C` arrives as extra arguments.
    if context.args and not calibrate:
        raise typer.BadParameter(
            f"only one can be converted at a time, not {context.args[0]!r} too", param_hint="SOURCE"
        )
    recordings = find_inputs([*(calibrate or []), *map(Path, context.args)], terminal)
    if terminal.failed:
        return
    check_before_download(source, Options(language=language))
    folder = whisperjet.convert(
        source,
        output,
        precision=precision,
        calibrate=[audio_of(path) for path in recordings],
        language=language,
        timestamps=timestamps,
        progress=terminal,
        **changed(origin),
    )
    terminal.write(f"{folder}\n")
