"""`whisperjet export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import whisperjet
from whisperjet.cli.flags import changed
from whisperjet.cli.models import SourceFlags, check_before_download
from whisperjet.cli.terminal import Terminal
from whisperjet.options import Options


def export(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A size name, Hugging Face id, checkpoint or converted folder.")
    ],
    to: Annotated[
        Literal["onnx", "sherpa", "torchscript", "tensorrt", "triton"], typer.Option(help="The runtime to write for.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to make.")],
    *,
    precision: Annotated[
        str | None,
        typer.Option(
            help="float32, float16, int8 or int4. By default a quantised folder's own, "
            "or else float32 (float16 for TensorRT, int8 for Triton)."
        ),
    ] = None,
    language: Annotated[
        str | None, typer.Option(help="Store a language. By default the model's own, or else it is detected.")
    ] = None,
    task: Annotated[Literal["transcribe", "translate"], typer.Option(help="TorchScript's task.")] = "transcribe",
    origin: SourceFlags,
    terminal: Terminal,
) -> None:
    """Export a model to another runtime, and check the result."""
    check_before_download(model, Options(language=language, task=task))
    folder = whisperjet.export_model(
        model, output, to=to, precision=precision, language=language, task=task, progress=terminal, **changed(origin)
    )
    terminal.write(f"{folder}\n")
