"""`whisperjet features`, `encode` and `decode`: one stage each, from file to file."""

from pathlib import Path
from typing import Annotated

import typer

from whisperjet.cli.flags import Group, changed
from whisperjet.cli.inputs import audio_of, require_file, require_writable
from whisperjet.cli.models import ModelFlags, check_before_download
from whisperjet.cli.terminal import Terminal
from whisperjet.cli.transcribe import Formats, LayoutFlags, chosen_formats
from whisperjet.options import Options
from whisperjet.transcribe.writers import render, write_text

ArrayFile = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The .npy or .npz file to write.")]
OutputDir = Annotated[
    Path | None, typer.Option("--output-dir", "-o", metavar="DIR", help="Write DIR/<stem>.<format>, and print nothing.")
]
WindowOptions = Annotated[Options, Group("Decoding", omit=("ranges", "track", "vad", "padding", "long_form"))]


def features(
    audio: Annotated[Path, typer.Argument(metavar="AUDIO", help="A recording of up to 30 s, or - for standard input.")],
    output: ArrayFile,
    choice: ModelFlags,
    terminal: Terminal,
) -> None:
    """Save a recording's log-mel features, n_mels x 3000."""
    from whisperjet.arrays import save_array

    _check(audio, output)
    with choice.load(terminal, only="encoder") as model:
        save_array(output, model.log_mel(audio_of(audio)), "features")


def encode(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="Features in .npy or .npz, or a recording of up to 30 s.")
    ],
    output: ArrayFile,
    choice: ModelFlags,
    terminal: Terminal,
) -> None:
    """Save the encoder's output, 1500 x width. The decoder is not loaded."""
    from whisperjet.arrays import SUFFIXES, load_array, save_array

    _check(source, output)
    mel = load_array(source, "features") if source.suffix.lower() in SUFFIXES else None
    with choice.load(terminal, only="encoder") as model:
        save_array(output, model.encode(model.log_mel(audio_of(source)) if mel is None else mel), "states")


def decode(
    source: Annotated[Path, typer.Argument(metavar="STATES", help="Encoder output in .npy or .npz, from any runtime.")],
    *,
    format: Formats = None,
    output_dir: OutputDir = None,
    choice: ModelFlags,
    options: WindowOptions,
    layout: LayoutFlags,
    terminal: Terminal,
) -> None:
    """Transcribe an encoder's output. The encoder is not loaded."""
    from whisperjet.arrays import load_array

    formats = chosen_formats(format, output_dir, layout)
    states = load_array(source, "states")
    check_before_download(choice.model, options)
    if output_dir:
        require_writable(output_dir)
    with choice.load(terminal, only="decoder") as model:
        result = model.decode(model.cross(states), **changed(options))
    for each in formats:
        text = render(result, each, layout, str(source))
        if output_dir:
            write_text(output_dir / f"{source.stem}.{each}", text)
        else:
            terminal.write(text)


def _check(source: Path, output: Path) -> None:
    from whisperjet.arrays import SUFFIXES

    if output.suffix.lower() not in SUFFIXES:
        raise typer.BadParameter("its name must end in .npy or .npz", param_hint="--output")
    require_file(source)
    if source.exists() and output.exists() and output.samefile(source):
        raise typer.BadParameter("it would overwrite the input", param_hint="--output")
