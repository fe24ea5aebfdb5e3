"""`load`, and the model that it returns."""

import os
from pathlib import Path
from typing import Literal

from whisperjet.backends.choose import choose, make_runner, stored_precision
from whisperjet.backends.onnx.folder import is_export, open_export, unwrapped
from whisperjet.backends.onnx.runner import GraphRunner, open_runtime
from whisperjet.checkpoint import Checkpoint, cached_folder, open_folder
from whisperjet.checkpoint.location import locate
from whisperjet.conversion import Finisher
from whisperjet.engine.runner import Runner
from whisperjet.errors import OptionError
from whisperjet.model import Model
from whisperjet.progress import SILENT, Progress

__all__ = ["Model", "load"]


def load(
    model: str | os.PathLike[str] = "turbo",
    *,
    precision: str | None = None,
    device: str | None = None,
    backend: str | None = None,
    threads: int | None = None,
    memory: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    batch_size: int | None = None,
    static_batches: bool = False,
    only: Literal["encoder", "decoder"] | None = None,
    progress: Progress = SILENT,
) -> Model:
    """A size name, Hugging Face id, checkpoint, converted folder or export, ready to run.

    A source is converted on first use. For an ONNX export, `backend` is an execution provider.
    `memory` is the budget for the attention caches, in bytes, and `batch_size` the most windows in flight.
    With `only`, nothing is loaded ahead, so a process that uses one half never holds the other.
    """
    for name, value in (("threads", threads), ("memory", memory), ("batch_size", batch_size)):
        if value is not None and (not isinstance(value, int) or value < 1):
            raise OptionError(f"{name} must be a whole number above 0, not {value!r}")
    if only not in (None, "encoder", "decoder"):
        raise OptionError(f"only must be 'encoder' or 'decoder', not {only!r}")
    model = unwrapped(model)
    if is_export(os.path.expanduser(model)) and isinstance(location := locate(model, revision), Path):
        checkpoint, runner = _open_export(location, precision, device, backend, threads, memory)
    else:
        target = choose(device, backend, precision, threads, cache_dir)
        finish = Finisher(target, progress)
        checkpoint = open_folder(cached_folder(model, stored_precision(target), finish, revision, cache_dir, progress))
        runner, precision = make_runner(checkpoint, target, memory, progress), target.running(checkpoint)
    loaded = Model(checkpoint, runner, batch_size, static_batches, precision)
    if only is None:
        loaded.engine.call(runner.warm)
    return loaded


def _open_export(
    folder: Path,
    precision: str | None,
    device: str | None,
    backend: str | None,
    threads: int | None,
    memory: int | None,
) -> tuple[Checkpoint, Runner]:
    export = open_export(folder)
    if precision not in (None, export.checkpoint.precision):
        raise OptionError(f"{folder} was exported in {export.checkpoint.precision}; export again for {precision}")
    runtime = open_runtime(export, device and choose(device).device, backend, threads)
    return export.checkpoint, GraphRunner(export, runtime, memory)
